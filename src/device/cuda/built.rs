//! The kernels that `build.rs` compiled into this binary.

use std::sync::LazyLock;

pub use super::blob::Blob;
use crate::device::DeviceError;
use crate::spec::precision::Precision;
use crate::spec::tables::deepgemm::Instance;
pub use crate::spec::tables::target::Architecture;

/// `None` if the build found no nvcc.
static BUILT: LazyLock<Option<Kernels>> = LazyLock::new(|| include!(concat!(env!("OUT_DIR"), "/kernels.rs")));

pub struct Kernels {
    pub nvcc: &'static str,
    pub nvcc_release: (u32, u32),
    /// The version, and a digest of the headers. `None` if the build did not find them.
    pub deepgemm: Option<&'static str>,
    pub headers: Option<Headers>,
    pub fill: Portable,
    pub stamp: Portable,
    pub read: Portable,
    pub gather: Portable,
    pub checksum: Portable,
    pub route: Portable,
    pub dispatch: Portable,
    pub combine: Portable,
    pub peer_copy: Portable,
    pub swiglu: Portable,
    pub variants: &'static [Variant],
    pub matrix_loops: &'static [MatrixLoop],
}

/// All that NVRTC needs to compile DeepGEMM.
pub struct Headers {
    pub digest: &'static str,
    /// Each name as it is included.
    pub names: &'static [&'static str],
    /// Their texts in that order, each ended by a NUL.
    pub texts: Blob,
}

/// A kernel that runs on any GPU from Ampere on.
pub struct Portable {
    pub entry: &'static str,
    pub blackwell: Blob,
    pub hopper: Blob,
    pub ptx: Blob,
}

/// A pure tensor-core loop.
pub struct MatrixLoop {
    pub architecture: Architecture,
    pub precision: Precision,
    pub entry: &'static str,
    pub cubin: Blob,
}

/// One GEMM kernel. `build/tables/deepgemm.rs` and `build/native.rs` explain the values.
pub struct Variant {
    /// The name of its backend.
    pub family: &'static str,
    pub architecture: Architecture,
    pub precision: Precision,
    /// `None` where the count is a run-time value.
    pub sms: Option<u32>,
    pub tile: &'static str,
    pub tile_tokens: u32,
    pub tile_columns: u32,
    pub cluster: u32,
    pub threads: u32,
    pub stages: u32,
    pub shared_bytes: u32,
    pub largest_k: u32,
    pub entry: &'static str,
    pub cubin: Blob,
}

impl Variant {
    pub fn of_deepgemm(instance: Instance, entry: &'static str, cubin: Blob) -> Self {
        let (Instance { architecture, precision, tile_tokens, tile_columns, .. }, pipeline) =
            (instance, instance.pipeline());
        Self {
            family: Instance::FAMILY,
            architecture,
            precision,
            sms: Some(instance.sms),
            tile: instance.tile_name().leak(),
            tile_tokens,
            tile_columns,
            cluster: instance.cluster(),
            threads: instance.threads(),
            stages: pipeline.stages,
            shared_bytes: pipeline.shared_bytes,
            largest_k: instance.largest_k(),
            entry,
            cubin,
        }
    }

    /// The weights that one SM's pipeline holds, as they are packed in memory and without their scales.
    pub fn weight_bytes_in_flight(&self) -> u32 {
        let row_bytes = self.precision.step_k() * self.precision.format().weights.bits() / 8;
        self.stages * self.tile_columns * row_bytes
    }
}

pub fn built() -> Result<&'static Kernels, DeviceError> {
    BUILT.as_ref().ok_or_else(|| {
        DeviceError::Unusable(
            "this rstar has no GPU kernels, because it was built without nvcc. Run `make build` in its source folder, \
             which installs what is missing, or build again with NVCC set"
                .into(),
        )
    })
}
