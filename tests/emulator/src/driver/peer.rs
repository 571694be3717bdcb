//! Sharing memory with other processes: by IPC handles within a node, and by fabric handles across nodes.

use std::sync::Arc;

use super::{Context, Handle};
use crate::config::Fault;
use crate::error::{Result, Status, ensure};
use crate::memory::{SHAREABLE_BYTES, Segment, Shareable};

const IPC_HANDLE: [u8; 8] = *b"rstaripc";
const FABRIC_HANDLE: [u8; 8] = *b"rstarfab";

impl Context {
    pub fn ipc_handle(&mut self, base: u64) -> Result<[u8; SHAREABLE_BYTES]> {
        ensure!(!self.pooled.contains(&base), InvalidValue, "memory from cuMemAllocAsync has no IPC handle");
        Ok(self.gpu.memory.export(base)?.encode(IPC_HANDLE))
    }

    pub fn open_ipc_handle(&mut self, handle: &[u8; SHAREABLE_BYTES]) -> Result<u64> {
        self.outside_graphs(None, "opening an IPC handle")?;
        let (shareable, config) = (Shareable::decode(handle, IPC_HANDLE)?, self.config());
        ensure!(shareable.process != std::process::id(), InvalidContext, "a process cannot open its own IPC handle");
        let same_node = config.node_of(shareable.gpu) == config.node_of(self.gpu.index);
        ensure!(same_node, InvalidValue, "the IPC handle is of GPU {}, on another node", shareable.gpu);
        ensure!(!config.has(&Fault::NoPeerAccess), Status::PeerAccessUnsupported);
        self.gpu.memory.import(shareable)
    }

    pub fn create_fabric_memory(&mut self, len: u64) -> Result<Handle> {
        self.require_fabric()?;
        Ok(self.segments.insert(Arc::new(self.gpu.memory.create_segment(len)?)))
    }

    pub fn fabric_handle(&self, memory: Handle) -> Result<[u8; SHAREABLE_BYTES]> {
        Ok(self.segment(memory)?.shareable.encode(FABRIC_HANDLE))
    }

    pub fn import_fabric_handle(&mut self, handle: &[u8; SHAREABLE_BYTES]) -> Result<Handle> {
        self.require_fabric()?;
        Ok(self.segments.insert(Arc::new(Segment::open(Shareable::decode(handle, FABRIC_HANDLE)?)?)))
    }

    pub fn reserve_addresses(&mut self, len: u64, alignment: u64) -> Result<u64> {
        self.gpu.memory.reserve(len, alignment)
    }

    pub fn map(&mut self, address: u64, len: u64, memory: Handle) -> Result<()> {
        let segment = Arc::clone(self.segment(memory)?);
        ensure!(len == segment.len(), InvalidValue, "a mapping takes all {} bytes, not {len}", segment.len());
        self.gpu.memory.map(address, segment)
    }

    pub fn grant_access(&mut self, address: u64, len: u64) -> Result<()> {
        self.gpu.memory.grant_access(address, len)
    }

    pub fn unmap(&mut self, address: u64, len: u64) -> Result<()> {
        self.gpu.memory.unmap(address, len)
    }

    pub fn free_addresses(&mut self, address: u64, len: u64) -> Result<()> {
        self.gpu.memory.unreserve(address, len)
    }

    pub fn release(&mut self, memory: Handle) -> Result<()> {
        self.segments.remove(memory).map(|segment| self.gpu.memory.let_go(segment))
    }

    fn segment(&self, memory: Handle) -> Result<&Arc<Segment>> {
        self.segments.get(memory).map_err(|_| Status::InvalidValue.into())
    }

    fn require_fabric(&self) -> Result<()> {
        ensure!(self.config().fabric, Status::NotSupported);
        ensure!(!self.config().has(&Fault::NoImex), Status::NotPermitted);
        Ok(())
    }
}
