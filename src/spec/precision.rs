//! Precisions as text, and which stands in for which. Their table is `build/tables/precision.rs`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, de};

use super::input::InputError;
pub use super::tables::precision::{Dtype, Precision};

impl Precision {
    /// This one, then those that a checkpoint in it is served in where the GPU lacks it. 4-bit weights stay 4-bit, and
    /// are widened as they are read.
    pub(crate) fn and_stand_ins(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |precision| match precision {
            Self::Fp4 | Self::Nvfp4 | Self::Fp4Fp8 => Some(Self::Fp4Bf16),
            Self::Fp8 | Self::Fp8Tensor => Some(Self::Bf16),
            Self::Fp4Bf16 | Self::Int4Bf16 | Self::Bf16 | Self::F32 | Self::Unknown => None,
        })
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

serde_plain::derive_serialize_from_display!(Precision);

impl<'de> Deserialize<'de> for Precision {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match String::deserialize(deserializer)? {
            name if name == Self::Unknown.name() => Ok(Self::Unknown),
            name => name.parse().map_err(de::Error::custom),
        }
    }
}
