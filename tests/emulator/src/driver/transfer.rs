//! Allocations, copies and fills. Without a stream, a call is the synchronous kind.

use super::graph::Work;
use super::{Completion, Context, DEFAULT_STREAM, Handle};
use crate::error::{Error, Result, Status, ensure, unsupported};

impl Context {
    pub fn available_bytes(&self) -> u64 {
        self.gpu.memory.available()
    }

    pub fn allocate(&mut self, len: usize, stream: Option<Handle>) -> Result<u64> {
        self.outside_graphs(stream, "allocating")?;
        self.gpu.memory.allocate(len as u64)
    }

    pub fn free(&mut self, address: u64, stream: Option<Handle>) -> Result<()> {
        self.outside_graphs(stream, "freeing")?;
        if address == 0 { Ok(()) } else { self.gpu.memory.free(address) }
    }

    pub fn copy_to_device(&mut self, to: u64, from: &[u8], stream: Option<Handle>) -> Result<()> {
        self.outside_graphs(stream, "copying from the host")?;
        self.gpu.clock.submit();
        self.gpu.memory.write(to, from).map_err(bad_argument)?;
        self.gpu.charge_transfer(None, Some(to), from.len());
        Ok(())
    }

    /// Host memory is pageable here, so even the asynchronous kind returns only when the copy is complete.
    pub fn copy_to_host(&mut self, to: &mut [u8], from: u64, stream: Option<Handle>) -> Result<Completion> {
        self.outside_graphs(stream, "copying to the host")?;
        self.gpu.clock.submit();
        self.gpu.memory.read(from, to).map_err(bad_argument)?;
        self.gpu.charge_transfer(Some(from), None, to.len());
        Ok(self.gpu.clock.completion())
    }

    pub fn copy_on_device(&mut self, to: u64, from: u64, len: usize, stream: Option<Handle>) -> Result<()> {
        self.gpu.memory.check(to, len).and(self.gpu.memory.check(from, len)).map_err(bad_argument)?;
        self.enqueue(stream.unwrap_or(DEFAULT_STREAM), Work::Copy { to, from, len })
    }

    pub fn fill(&mut self, to: u64, value: u8, len: usize, stream: Option<Handle>) -> Result<()> {
        self.gpu.memory.check(to, len).map_err(bad_argument)?;
        self.enqueue(stream.unwrap_or(DEFAULT_STREAM), Work::Fill { to, len, value })
    }

    fn outside_graphs(&mut self, stream: Option<Handle>, action: &str) -> Result<()> {
        self.check_health()?;
        let Some(stream) = stream else { return self.forbid_unsafe_call(action) };
        ensure!(!self.is_capturing(stream)?, unsupported!("{action} within a graph"));
        Ok(())
    }
}

/// The driver checks these ranges on the host, so the context survives.
fn bad_argument(error: Error) -> Error {
    Error { status: Status::InvalidValue, ..error }
}
