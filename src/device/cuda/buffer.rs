//! Device memory, with every host-side access checked against its bounds.

use std::sync::Arc;

use cudarc::driver::{CudaStream, result, sys};
use half::bf16;

use super::status::{Named, wait_for};
use crate::device::{DeviceError, unplanned};
use crate::spec::units::Bytes;

/// From plain `cuMemAlloc`, as a serving stack's weights are, rather than from the stream-ordered pool.
pub struct Buffer {
    stream: Arc<CudaStream>,
    base: u64,
    len: u64,
    tenure: Tenure,
}

/// What dropping a buffer must do.
#[derive(PartialEq)]
enum Tenure {
    /// Wait for the stream, and free the memory.
    Owned,
    /// Wait for the stream, so that the memory can be unmapped.
    Borrowed,
    /// Nothing, since the whole waits.
    Part,
}

/// The driver queues a copy from pageable memory up to this size. For a larger one it may wait for the stream.
const LARGEST_QUEUED_WRITE: usize = 64 << 10;

impl Buffer {
    /// The length is rounded up to whole 64-bit words.
    pub fn new(stream: &Arc<CudaStream>, len: u64) -> Result<Self, DeviceError> {
        let len = len.max(1).next_multiple_of(8);
        // SAFETY: the memory is only ever read as bytes, so it need not be initialised.
        match unsafe { result::malloc_sync(len as usize) } {
            Ok(base) => Ok(Self { stream: stream.clone(), base, len, tenure: Tenure::Owned }),
            Err(error) if error.0 == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(DeviceError::Unusable(format!(
                "the GPU has no room for another {}; stop what else uses it, or sweep fewer experts or rows",
                Bytes(len)
            ))),
            Err(error) => Err(error).named("cuMemAlloc"),
        }
    }

    pub fn holding<T: bytemuck::Pod>(stream: &Arc<CudaStream>, items: &[T]) -> Result<Self, DeviceError> {
        let buffer = Self::new(stream, size_of_val(items) as u64)?;
        buffer.write(0, bytemuck::cast_slice(items)).map(|()| buffer)
    }

    /// # Safety
    /// `len` bytes at `base` must stay mapped in this context for as long as the result is used.
    pub unsafe fn borrowed(stream: &Arc<CudaStream>, base: u64, len: u64) -> Self {
        Self { stream: stream.clone(), base, len, tenure: Tenure::Borrowed }
    }

    /// # Safety
    /// This buffer's memory must outlive the result.
    pub unsafe fn part(&self, offset: u64, len: u64) -> Result<Self, DeviceError> {
        Ok(Self { stream: self.stream.clone(), base: self.span(offset, len)?, len, tenure: Tenure::Part })
    }

    pub fn never_freed(mut self) -> Self {
        self.tenure = Tenure::Borrowed;
        self
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// The device address of `len` bytes at `offset`.
    pub fn span(&self, offset: u64, len: u64) -> Result<u64, DeviceError> {
        (offset + len <= self.len).then_some(self.base + offset).ok_or_else(|| unplanned("an access leaves its buffer"))
    }

    pub fn set(&self, len: u64, byte: u8) -> Result<(), DeviceError> {
        self.set_at(0, len, byte)
    }

    pub fn set_at(&self, offset: u64, len: u64, byte: u8) -> Result<(), DeviceError> {
        // SAFETY: the span is within this allocation, which outlives the stream's work (see `drop`).
        unsafe { result::memset_d8_async(self.span(offset, len)?, byte, len as usize, self.stream.cu_stream()) }
            .named("cuMemsetD8Async")
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), DeviceError> {
        self.queue_write(offset, bytes)?;
        wait_for(&self.stream)
    }

    /// Writes in the order of the stream, and waits for nothing.
    pub fn queue_write(&self, offset: u64, bytes: &[u8]) -> Result<(), DeviceError> {
        let start = self.span(offset, bytes.len() as u64)?;
        for (target, piece) in (start..).step_by(LARGEST_QUEUED_WRITE).zip(bytes.chunks(LARGEST_QUEUED_WRITE)) {
            // SAFETY: the span is within this allocation, and the driver copies pageable memory before it returns.
            unsafe { result::memcpy_htod_async(target, piece, self.stream.cu_stream()) }.named("cuMemcpyHtoDAsync")?;
        }
        Ok(())
    }

    /// The two ranges must not overlap, or the bytes copied are undefined.
    pub fn copy_from(&self, offset: u64, source: &Self, source_offset: u64, len: u64) -> Result<(), DeviceError> {
        let (to, from) = (self.span(offset, len)?, source.span(source_offset, len)?);
        // SAFETY: both spans are within their allocations, which outlive the stream's work (see `drop`).
        unsafe { result::memcpy_dtod_async(to, from, len as usize, self.stream.cu_stream()) }.named("cuMemcpyDtoDAsync")
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), DeviceError> {
        self.read_on(&self.stream, offset, bytes)
    }

    /// Waits for the work of `stream` alone.
    pub fn read_on(&self, stream: &CudaStream, offset: u64, bytes: &mut [u8]) -> Result<(), DeviceError> {
        let source = self.span(offset, bytes.len() as u64)?;
        if !bytes.is_empty() {
            // SAFETY: the span is within this allocation, and `bytes` outlives the copy because of the wait below.
            unsafe { result::memcpy_dtoh_async(bytes, source, stream.cu_stream()) }.named("cuMemcpyDtoHAsync")?;
        }
        wait_for(stream)
    }

    pub fn items<T: bytemuck::Pod>(&self, offset: u64, count: usize) -> Result<Vec<T>, DeviceError> {
        let mut items = vec![T::zeroed(); count];
        self.read(offset, bytemuck::cast_slice_mut(&mut items)).map(|()| items)
    }

    /// One row of the BF16 matrix at `offset`.
    pub fn bf16_row(&self, offset: u64, row: u64, columns: u32) -> Result<Vec<f32>, DeviceError> {
        let bits = self.items::<u16>(offset + row * 2 * u64::from(columns), columns as usize)?;
        Ok(bits.into_iter().map(|bits| bf16::from_bits(bits).to_f32()).collect())
    }

    /// Repeats the first `period` bytes to the end of the buffer.
    pub fn repeat(&self, period: u64) -> Result<(), DeviceError> {
        let mut filled = period;
        while filled < self.len {
            let len = filled.min(self.len - filled);
            self.copy_from(filled, self, 0, len)?;
            filled += len;
        }
        Ok(())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // Either call fails only in a context that has already faulted, where nothing is left to save.
        if self.tenure != Tenure::Part {
            _ = self.stream.synchronize();
        }
        if self.tenure == Tenure::Owned {
            // SAFETY: `base` came from cuMemAlloc, is freed only here, and the streams that used it are idle.
            _ = unsafe { result::free_sync(self.base) };
        }
    }
}
