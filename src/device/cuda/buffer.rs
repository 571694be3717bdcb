//! Device memory, with every host-side access checked against its bounds.

use std::sync::Arc;

use cudarc::driver::{CudaStream, result, sys};

use crate::device::{DeviceError, unplanned};
use crate::spec::units::Bytes;

/// From plain `cuMemAlloc`, as a serving stack's weights are, rather than from the stream-ordered pool.
pub struct Buffer {
    stream: Arc<CudaStream>,
    base: u64,
    len: u64,
}

impl Buffer {
    /// The length is rounded up to whole 64-bit words.
    pub fn new(stream: &Arc<CudaStream>, len: u64) -> Result<Self, DeviceError> {
        let len = len.max(1).next_multiple_of(8);
        // SAFETY: the memory is only ever read as bytes, so it need not be initialised.
        match unsafe { result::malloc_sync(len as usize) } {
            Ok(base) => Ok(Self { stream: stream.clone(), base, len }),
            Err(error) if error.0 == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(DeviceError::Unusable(format!(
                "the GPU has no room for another {}; stop what else uses it, or sweep fewer experts or rows",
                Bytes(len)
            ))),
            Err(error) => Err(error.into()),
        }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// The device address of `len` bytes at `offset`.
    pub fn span(&self, offset: u64, len: u64) -> Result<u64, DeviceError> {
        (offset + len <= self.len).then_some(self.base + offset).ok_or_else(|| unplanned("an access leaves its buffer"))
    }

    pub fn set(&self, len: u64, byte: u8) -> Result<(), DeviceError> {
        // SAFETY: the span is within this allocation, which outlives the stream's work (see `drop`).
        Ok(unsafe { result::memset_d8_async(self.span(0, len)?, byte, len as usize, self.stream.cu_stream()) }?)
    }

    pub fn write(&self, bytes: &[u8]) -> Result<(), DeviceError> {
        // SAFETY: the span is within this allocation, and `bytes` outlives the copy because of the wait below.
        unsafe { result::memcpy_htod_async(self.span(0, bytes.len() as u64)?, bytes, self.stream.cu_stream()) }?;
        Ok(self.stream.synchronize()?)
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), DeviceError> {
        let source = self.span(offset, bytes.len() as u64)?;
        // SAFETY: the span is within this allocation, and `bytes` outlives the copy because of the wait below.
        unsafe { result::memcpy_dtoh_async(bytes, source, self.stream.cu_stream()) }?;
        Ok(self.stream.synchronize()?)
    }

    /// Repeats the first `period` bytes to the end of the buffer.
    pub fn repeat(&self, period: u64) -> Result<(), DeviceError> {
        let mut filled = period;
        while filled < self.len {
            let len = filled.min(self.len - filled);
            let (target, source) = (self.span(filled, len)?, self.span(0, len)?);
            // SAFETY: both spans are within this allocation, and they are disjoint since `len <= filled`.
            unsafe { result::memcpy_dtod_async(target, source, len as usize, self.stream.cu_stream()) }?;
            filled += len;
        }
        Ok(())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // Either call fails only in a context that has already faulted, where nothing is left to save.
        _ = self.stream.synchronize();
        // SAFETY: `base` came from cuMemAlloc, is freed only here, and the one stream that used it is idle.
        _ = unsafe { result::free_sync(self.base) };
    }
}
