//! The kernels that `build.rs` compiled into this binary.

use std::fmt;

use crate::device::DeviceError;
use crate::spec::precision::Precision;

/// The kernels, or what the build lacked.
static BUILT: Result<Kernels, &str> = include!(concat!(env!("OUT_DIR"), "/kernels.rs"));

pub struct Kernels {
    pub nvcc: &'static str,
    pub nvcc_release: (u32, u32),
    /// The version, and a digest of the headers.
    pub deepgemm: &'static str,
    pub fill: Portable,
    pub stamp: Portable,
    pub dispatch: Portable,
    pub combine: Portable,
    pub variants: &'static [Variant],
}

/// A kernel that runs on any GPU from Ampere on.
pub struct Portable {
    pub entry: &'static str,
    pub blackwell: &'static [u8],
    pub hopper: &'static [u8],
    pub ptx: &'static str,
}

/// One instance of DeepGEMM's template. `build/variants.rs` explains the values.
pub struct Variant {
    pub architecture: Architecture,
    pub precision: Precision,
    pub sms: u32,
    pub tile: &'static str,
    pub tile_tokens: u32,
    pub tile_columns: u32,
    /// The values along K that share a scale.
    pub scale_block: u32,
    pub cluster: u32,
    pub threads: u32,
    pub stages: u32,
    pub shared_bytes: u32,
    pub largest_k: u32,
    pub entry: &'static str,
    pub cubin: &'static [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    Blackwell,
    Hopper,
}

impl Architecture {
    pub fn of(compute_capability: (u32, u32)) -> Option<Self> {
        match compute_capability {
            (10, _) => Some(Self::Blackwell),
            (9, 0) => Some(Self::Hopper),
            _ => None,
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Blackwell => "sm_100f",
            Self::Hopper => "sm_90a",
        })
    }
}

pub fn built() -> Result<&'static Kernels, DeviceError> {
    BUILT.as_ref().map_err(|missing| {
        DeviceError::Unusable(format!(
            "this rstar has no GPU kernels, because it was built without {missing}. Run `make build` in its source \
             folder, which installs what is missing, or build again with NVCC and DEEPGEMM_DIR set"
        ))
    })
}
