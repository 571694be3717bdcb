//! The host side of the ceiling probes in `kernels/probe/`.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::buffer::Buffer;
use super::built::{Architecture, built};
use super::fill::Filler;
use super::launch::{Function, LaunchShape, argument};
use super::layout::Layout;
use crate::device::DeviceError;
use crate::spec::precision::Precision;

/// Reads device memory, 16 bytes a thread.
pub struct Reader {
    function: Function,
    checksums: Buffer,
}

impl Reader {
    const THREADS: u32 = 512;
    const BLOCKS_PER_SM: u32 = 2;
    pub const VECTOR_BYTES: u64 = 16;

    pub fn load(stream: &Arc<CudaStream>, sms: u32) -> Result<Self, DeviceError> {
        let blocks = sms * Self::BLOCKS_PER_SM;
        Ok(Self {
            function: Function::of_portable(stream, &built()?.read, blocks, Self::THREADS)?,
            checksums: Buffer::new(stream, u64::from(blocks * Self::THREADS / 32) * 4)?,
        })
    }

    /// Queues a read of `bytes` bytes of `pool`, from offset `slot` × `bytes`. `bytes` must be whole vectors.
    pub fn launch(&self, pool: &Buffer, slot: u32, bytes: u64) -> Result<(), DeviceError> {
        let (vectors, checksums) = (pool.span(u64::from(slot) * bytes, bytes)?, self.checksums.span(0, 0)?);
        let count = bytes / Self::VECTOR_BYTES;
        // SAFETY: these are the parameters of read.cu, which reads the span and writes a word for each warp.
        unsafe { self.function.launch(&mut [&vectors, &count, &checksums].map(argument)) }
    }
}

/// How many adjacent spans of `bytes` to read in turn, and the launches of one sample: at least `launches`, and enough
/// to read 3 × L2. `None` if the pool has too few spans to evict each before it is read again.
pub fn read_rotation(bytes: u64, pool_bytes: u64, cache_bytes: u64, launches: u32) -> Option<(u32, u32)> {
    let wanted = (3 * cache_bytes).div_ceil(bytes);
    let slots = wanted.min(pool_bytes / bytes);
    let launches = wanted.max(launches.into()).checked_next_multiple_of(slots)?;
    // A pool sized for 3 × L2 comes out smaller here, since its scales are not read and spans are whole.
    (2 * slots * bytes >= 5 * cache_bytes).then_some((slots.try_into().ok()?, launches.try_into().ok()?))
}

/// A pure tensor-core loop, with its operands.
pub struct Multiplier {
    function: Function,
    weights: Buffer,
    tokens: Buffer,
    /// Blackwell's scales, or the place for Hopper's results.
    extra: Buffer,
    rounds: u32,
    pub flops: f64,
}

impl Multiplier {
    const THREADS: u32 = 256;
    /// At least what either architecture's loop loads of one operand.
    const OPERAND_BYTES: u64 = 32 << 10;
    /// More than half of an SM's shared memory, so that every block has an SM to itself.
    const SHARED_BYTES: u32 = 128 << 10;

    /// `None` if the architecture has no loop in this precision.
    pub fn load(
        stream: &Arc<CudaStream>,
        sms: u32,
        architecture: Option<Architecture>,
        precision: Precision,
        layout: Layout,
    ) -> Result<Option<Self>, DeviceError> {
        let mut loops = built()?.matrix_loops.iter();
        let Some(kernel) = loops.find(|it| Some(it.architecture) == architecture && it.precision == precision) else {
            return Ok(None);
        };
        // Tying the rounds to the SM count gives about 300 µs on a B200 or an H100, and little work on an emulated GPU.
        let (cluster, tile_tokens, rounds) = match kernel.architecture {
            Architecture::Blackwell => (2, 256, 8 * sms),
            Architecture::Hopper => (1, 192, 6 * sms),
        };
        let grid = LaunchShape::filling(sms, cluster, Self::THREADS, Self::SHARED_BYTES);
        let filler = Filler::load(stream, sms)?;
        let random = |source, bytes| {
            let buffer = Buffer::new(stream, bytes)?;
            filler.fill(&buffer, 0, bytes, source).map(|()| buffer)
        };
        let step_k = f64::from(precision.step_k());
        Ok(Some(Self {
            function: Function::of_cubin(stream, &kernel.cubin.bytes(), kernel.entry, grid)?,
            weights: random(layout.weights(0).values, Self::OPERAND_BYTES)?,
            tokens: random(layout.tokens().values, Self::OPERAND_BYTES)?,
            extra: random(layout.tokens().scales, Self::OPERAND_BYTES.max(u64::from(sms * Self::THREADS) * 4))?,
            rounds,
            flops: 2.0 * f64::from(grid.blocks * 128 * tile_tokens) * step_k * f64::from(rounds),
        }))
    }

    pub fn launch(&self) -> Result<(), DeviceError> {
        let [weights, tokens, extra] = [&self.weights, &self.tokens, &self.extra].map(|buffer| buffer.span(0, 0));
        let (weights, tokens, extra) = (weights?, tokens?, extra?);
        let mut arguments = [argument(&weights), argument(&tokens), argument(&self.rounds), argument(&extra)];
        // SAFETY: these are the parameters of matrix_sm100.cu and matrix_sm90.cu, for which `load` sized the buffers.
        unsafe { self.function.launch(&mut arguments) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_rotate_through_three_caches_in_whole_turns() {
        assert_eq!(read_rotation(10, 1000, 100, 1), Some((30, 30)));
        assert_eq!(read_rotation(10, 1000, 100, 31), Some((30, 60)));
        assert_eq!(read_rotation(400, 1000, 100, 5), Some((1, 5)));
        assert_eq!(read_rotation(260, 320, 100, 1), Some((1, 2)));
    }

    #[test]
    fn a_read_that_leaves_the_pool_or_would_stay_cached_is_refused() {
        assert_eq!(read_rotation(1001, 1000, 100, 1), None);
        assert_eq!(read_rotation(10, 240, 100, 1), None);
    }
}
