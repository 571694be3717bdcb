//! The host side of `kernels/probe/fill.cu`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::buffer::Buffer;
use super::built::built;
use super::launch::{Function, argument};
use crate::device::DeviceError;
use crate::device::random::{Distribution, Format, Stream};

const THREADS: u32 = 256;
const BLOCKS_PER_SM: u32 = 8;

pub struct Filler {
    stream: Arc<CudaStream>,
    function: Function,
    /// Each is uploaded on first use.
    palettes: RefCell<HashMap<(Format, Distribution), Buffer>>,
}

impl Filler {
    pub fn load(stream: &Arc<CudaStream>, sms: u32) -> Result<Self, DeviceError> {
        let function = Function::of_portable(stream, &built()?.fill, sms * BLOCKS_PER_SM, THREADS)?;
        Ok(Self { stream: stream.clone(), function, palettes: RefCell::default() })
    }

    /// Writes the first `bytes` of `source`, rounded up to whole words, at `start`.
    pub fn fill(&self, buffer: &Buffer, start: u64, bytes: u64, source: Stream) -> Result<(), DeviceError> {
        let words = bytes.div_ceil(8);
        let (address, palette) = (buffer.span(start, words * 8)?, self.palette_address(source)?);
        let palette_mask = source.palette().len() as u64 - 1;
        let wide =
            [address, words, palette, palette_mask, source.key, source.format.sign_bits(), source.exponent_drop()];
        let block_shift = source.block_shift();
        let mut arguments = Vec::from_iter(wide.iter().map(argument).chain([argument(&block_shift)]));
        // SAFETY: these are the kernel's parameters. It reads within the palette, and writes the span checked above.
        unsafe { self.function.launch(&mut arguments) }
    }

    fn palette_address(&self, source: Stream) -> Result<u64, DeviceError> {
        match self.palettes.borrow_mut().entry((source.format, source.distribution)) {
            Entry::Occupied(known) => known.get().span(0, 0),
            Entry::Vacant(place) => place.insert(Buffer::holding(&self.stream, source.palette())?).span(0, 0),
        }
    }
}
