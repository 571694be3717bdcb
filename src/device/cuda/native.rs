//! The arguments of the native GEMM kernels.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::buffer::Buffer;
use super::built::Architecture;
use super::gemm::Gemm;
use super::launch::argument;
use crate::device::DeviceError;

/// The size of `Partials` in `kernels/gemm/native/partials.cuh`.
pub const PARTIALS_BYTES: u64 = 65_664;
/// The output leaves at most this many rows at a time.
const STORE_ROWS: u32 = 16;

/// Where the blocks that share a tile hand on their sums. Each launch leaves it ready for the next.
pub struct Partials(pub Buffer);

impl Partials {
    pub fn new(stream: &Arc<CudaStream>, sms: u32) -> Result<Self, DeviceError> {
        let buffer = Buffer::new(stream, u64::from(sms) * PARTIALS_BYTES)?;
        buffer.set(buffer.len(), 0).map(|()| Self(buffer))
    }
}

/// Queues one launch on copy `copy` of the weights.
pub fn launch(gemm: &Gemm, partials: &Partials, copy: u32) -> Result<(), DeviceError> {
    let (variant, shape) = (gemm.variant, gemm.shape());
    if shape[0] == 0 {
        return Ok(());
    }
    let row_experts = gemm.row_experts()?;
    let partials = partials.0.span(0, u64::from(gemm.function.blocks()) * PARTIALS_BYTES)?;
    let maps = [
        gemm.tokens(variant.tile_tokens / variant.cluster)?,
        gemm.weights(copy)?,
        gemm.output(variant.tile_tokens.min(STORE_ROWS))?,
        gemm.token_scales()?,
    ];
    let mut arguments = vec![argument(&row_experts)];
    arguments.extend(shape.iter().map(argument).chain([argument(&partials)]).chain(maps.iter().map(argument)));

    let (scales_map, scales_address);
    arguments.push(match variant.architecture {
        Architecture::Blackwell => {
            scales_map = gemm.weight_scales(copy)?;
            argument(&scales_map)
        }
        Architecture::Hopper => {
            scales_address = gemm.weight_scales_address(copy)?;
            argument(&scales_address)
        }
    });
    // SAFETY: these are the parameters of kernels/gemm/native_sm100.cu or native_sm90.cu, and each span was checked.
    unsafe { gemm.function.launch(&mut arguments) }
}
