//! Allocations, copies and fills. Without a stream, a call is the synchronous kind.

use super::backlog::Step;
use super::graph::Work;
use super::{Completion, Context, DEFAULT_STREAM, Handle};
use crate::error::{Error, Result, Status, ensure, unsupported};

/// A larger copy from pageable memory makes the host wait for the stream.
const LARGEST_QUEUED_UPLOAD: usize = 64 << 10;

impl Context {
    pub fn available_bytes(&self) -> u64 {
        self.gpu.memory.available()
    }

    pub fn allocate(&mut self, len: usize, stream: Option<Handle>) -> Result<u64> {
        self.outside_graphs(stream, "allocating")?;
        let address = self.gpu.memory.allocate(len as u64)?;
        self.pooled.extend(stream.map(|_| address));
        Ok(address)
    }

    pub fn free(&mut self, address: u64, stream: Option<Handle>) -> Result<()> {
        self.outside_graphs(stream, "freeing")?;
        if address == 0 {
            return Ok(());
        }
        self.pooled.remove(&address);
        if stream.is_some() && !self.backlog.is_empty() {
            self.submit([Step::Free(address)]);
            return Ok(());
        }
        self.require_no_backlog()?;
        self.gpu.memory.free(address)
    }

    pub fn copy_to_device(&mut self, to: u64, from: &[u8], stream: Option<Handle>) -> Result<()> {
        self.outside_graphs(stream, "copying from the host")?;
        stream.into_iter().for_each(|stream| self.note_work(stream));
        if stream.is_some() && !self.backlog.is_empty() {
            self.gpu.memory.check(to, from.len()).map_err(bad_argument)?;
            self.submit([Step::Upload { to, bytes: from.to_vec() }]);
            return Ok(());
        }
        self.require_no_backlog()?;
        if stream.is_none() || from.len() > LARGEST_QUEUED_UPLOAD {
            _ = self.wait_until(self.gpu.clock.completion());
        }
        self.upload(to, from)
    }

    pub(super) fn upload(&mut self, to: u64, from: &[u8]) -> Result<()> {
        self.gpu.clock.submit();
        self.gpu.memory.write(to, from).map_err(bad_argument)?;
        self.gpu.charge_transfer(None, Some(to), from.len());
        Ok(())
    }

    /// Host memory is pageable here, so even the asynchronous kind returns only when the copy is complete.
    pub fn copy_to_host(&mut self, to: &mut [u8], from: u64, stream: Option<Handle>) -> Result<Completion> {
        self.outside_graphs(stream, "copying to the host")?;
        self.require_no_backlog()?;
        self.gpu.memory.read(from, to).map_err(bad_argument)?;
        if stream.is_some_and(|stream| self.runs_aside(stream)) {
            return Ok(Completion::At(self.host_ns()));
        }
        self.gpu.clock.submit();
        self.gpu.charge_transfer(Some(from), None, to.len());
        Ok(self.wait_until(self.gpu.clock.completion()))
    }

    pub fn copy_on_device(&mut self, to: u64, from: u64, len: usize, stream: Option<Handle>) -> Result<()> {
        self.gpu.memory.check(to, len).and(self.gpu.memory.check(from, len)).map_err(bad_argument)?;
        self.enqueue(stream.unwrap_or(DEFAULT_STREAM), Work::Copy { to, from, len })
    }

    pub fn fill(&mut self, to: u64, value: u8, len: usize, stream: Option<Handle>) -> Result<()> {
        self.gpu.memory.check(to, len).map_err(bad_argument)?;
        self.enqueue(stream.unwrap_or(DEFAULT_STREAM), Work::Fill { to, len, value })
    }

    pub(super) fn outside_graphs(&mut self, stream: Option<Handle>, action: &str) -> Result<()> {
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
