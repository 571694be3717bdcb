//! Number formats, named weights first and activations second.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::input::InputError;

/// The formats of a GEMM's weights and activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "&str", try_from = "String")]
#[non_exhaustive]
pub enum Precision {
    /// MXFP4 weights and MXFP8 activations.
    Fp4Fp8,
    /// FP8 throughout.
    Fp8,
    /// MXFP4 throughout.
    Fp4,
    /// NVFP4 throughout.
    Nvfp4,
    /// BF16 throughout.
    Bf16,
    /// The CPU device's format.
    F32,
}

impl Precision {
    const ALL: [Self; 6] = [Self::Fp4Fp8, Self::Fp8, Self::Fp4, Self::Nvfp4, Self::Bf16, Self::F32];

    /// The name used on the command line and in results.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fp4Fp8 => "fp4-fp8",
            Self::Fp8 => "fp8",
            Self::Fp4 => "fp4",
            Self::Nvfp4 => "nvfp4",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
        }
    }

    /// Bytes per weight, block scales included.
    pub fn bytes_per_weight(self) -> f64 {
        match self {
            Self::Fp4Fp8 | Self::Fp4 => 0.5 + 1.0 / 32.0,
            Self::Nvfp4 => 0.5 + 1.0 / 16.0,
            Self::Fp8 => 1.0,
            Self::Bf16 => 2.0,
            Self::F32 => 4.0,
        }
    }

    /// Bytes per input activation, without scales.
    pub(crate) fn bytes_per_input(self) -> f64 {
        match self {
            Self::Fp4 | Self::Nvfp4 => 0.5,
            Self::Fp4Fp8 | Self::Fp8 => 1.0,
            Self::Bf16 => 2.0,
            Self::F32 => 4.0,
        }
    }

    pub(crate) fn bytes_per_output(self) -> f64 {
        if self == Self::F32 { 4.0 } else { 2.0 }
    }
}

impl FromStr for Precision {
    type Err = InputError;

    fn from_str(name: &str) -> Result<Self, InputError> {
        let found = Self::ALL.into_iter().find(|precision| precision.name().eq_ignore_ascii_case(name.trim()));
        found.ok_or_else(|| InputError::unknown("precision", name, Self::ALL.map(Self::name)))
    }
}

impl TryFrom<String> for Precision {
    type Error = InputError;

    fn try_from(name: String) -> Result<Self, InputError> {
        name.parse()
    }
}

impl From<Precision> for &str {
    fn from(precision: Precision) -> Self {
        precision.name()
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
