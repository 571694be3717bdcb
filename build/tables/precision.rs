//! The table of number formats. Code asks a precision for these facts, and does not match on its name.

use super::pipeline::STEP_BYTES;

/// The formats of a GEMM's weights and activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// MXFP4 weights and MXFP8 activations.
    Fp4Fp8,
    /// FP8 throughout, with a scale for each block.
    Fp8,
    /// MXFP4 throughout.
    Fp4,
    /// NVFP4 throughout.
    Nvfp4,
    /// BF16 throughout.
    Bf16,
    /// The CPU device's format.
    F32,
    /// MXFP4 weights and BF16 activations, as in gpt-oss. rstar has no kernel for it.
    Fp4Bf16,
    /// INT4 weights and BF16 activations, as in Kimi K2.5. rstar has no kernel for it.
    Int4Bf16,
    /// FP8 throughout, with one scale for each tensor or channel. rstar has no kernel for it.
    Fp8Tensor,
    /// That of a table which does not name its own.
    Unknown,
}

/// The type of one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Int4,
    E2m1,
    E4m3,
    Bf16,
    F32,
}

/// How values share scales along K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    None,
    /// DeepSeek's FP8 recipe: one for 128 values. They are too few to count among the weights' bytes.
    Per128,
    /// OCP microscaling: an exponent byte for 32 values.
    Mx,
    /// NVFP4: an E4M3 byte for 16 values.
    Nv,
    /// INT4: a BF16 scale for 32 values.
    Group32,
}

/// One row of the table.
#[derive(Clone, Copy)]
pub struct NumberFormat {
    pub name: &'static str,
    pub weights: Dtype,
    /// The activations' type is also the one whose tensor-core rate applies.
    pub tokens: Dtype,
    pub output: Dtype,
    pub scales: Scales,
}

impl Precision {
    pub(crate) const ALL: [Self; 9] = [
        Self::Fp4Fp8,
        Self::Fp8,
        Self::Fp8Tensor,
        Self::Fp4,
        Self::Nvfp4,
        Self::Fp4Bf16,
        Self::Int4Bf16,
        Self::Bf16,
        Self::F32,
    ];

    pub(crate) fn format(self) -> NumberFormat {
        use Dtype::{Bf16, E2m1, E4m3, F32, Int4};
        let (name, weights, tokens, output, scales) = match self {
            Self::Fp4Fp8 => ("fp4-fp8", E2m1, E4m3, Bf16, Scales::Mx),
            Self::Fp8 => ("fp8", E4m3, E4m3, Bf16, Scales::Per128),
            Self::Fp4 => ("fp4", E2m1, E2m1, Bf16, Scales::Mx),
            Self::Nvfp4 => ("nvfp4", E2m1, E2m1, Bf16, Scales::Nv),
            Self::Fp4Bf16 => ("fp4-bf16", E2m1, Bf16, Bf16, Scales::Mx),
            Self::Int4Bf16 => ("int4-bf16", Int4, Bf16, Bf16, Scales::Group32),
            Self::Bf16 => ("bf16", Bf16, Bf16, Bf16, Scales::None),
            Self::Fp8Tensor => ("fp8-tensor", E4m3, E4m3, Bf16, Scales::None),
            Self::Unknown => ("unknown", F32, F32, F32, Scales::None),
            Self::F32 => ("f32", F32, F32, F32, Scales::None),
        };
        NumberFormat { name, weights, tokens, output, scales }
    }

    /// The name used on the command line and in results.
    pub fn name(self) -> &'static str {
        self.format().name
    }

    /// Bytes per weight, block scales included.
    pub fn bytes_per_weight(self) -> f64 {
        let NumberFormat { weights, scales, .. } = self.format();
        let scale_bytes = match scales {
            Scales::None | Scales::Per128 => 0.0,
            Scales::Mx | Scales::Nv => 1.0,
            Scales::Group32 => 2.0,
        };
        weights.bytes() + scales.block().map_or(0.0, |block| scale_bytes / f64::from(block))
    }

    /// Bytes per input activation, without scales.
    pub(crate) fn bytes_per_input(self) -> f64 {
        self.format().tokens.bytes()
    }

    pub(crate) fn bytes_per_output(self) -> f64 {
        self.format().output.bytes()
    }

    /// As in the names of entry points.
    pub(crate) fn label(self) -> String {
        self.name().replace('-', "")
    }

    /// The values along K that one pipeline stage holds.
    pub(crate) fn step_k(self) -> u32 {
        STEP_BYTES * 8 / self.format().tokens.bits()
    }

    /// The 32-bit words of scales that Blackwell stages for each row in one step.
    pub(crate) fn scale_words(self) -> u32 {
        self.format().scales.block().map_or(0, |block| self.step_k().div_ceil(4 * block))
    }
}

impl Dtype {
    pub fn bits(self) -> u32 {
        match self {
            Self::Int4 | Self::E2m1 => 4,
            Self::E4m3 => 8,
            Self::Bf16 => 16,
            Self::F32 => 32,
        }
    }

    pub fn bytes(self) -> f64 {
        f64::from(self.bits()) / 8.0
    }
}

impl Scales {
    /// The values along K that share one scale.
    pub fn block(self) -> Option<u32> {
        match self {
            Self::None => None,
            Self::Per128 => Some(128),
            Self::Mx | Self::Group32 => Some(32),
            Self::Nv => Some(16),
        }
    }
}
