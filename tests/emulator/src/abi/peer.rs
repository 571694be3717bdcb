//! IPC handles, and as much of virtual memory management as fabric handles need.

use std::ffi::{c_int, c_uint};

use super::gate::gate;
use super::process::{call, call_in_context, device};
use super::{Code, Out, array, put};
use crate::driver::{Context, GRANULARITY, Handle, SHAREABLE_BYTES};
use crate::error::{Result, Status, ensure, unsupported};

const LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
const ALLOCATION_PINNED: c_uint = 1;
const HANDLE_TYPE_FABRIC: c_uint = 8;
const LOCATION_DEVICE: c_uint = 1;
const GRANULARITY_RECOMMENDED: c_uint = 1;
const ACCESS_READ_WRITE: c_uint = 3;

/// `CUipcMemHandle` and `CUmemFabricHandle`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MemoryHandle(pub [u8; SHAREABLE_BYTES]);

/// `CUmemLocation`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    pub kind: c_uint,
    pub ordinal: c_int,
}

/// `CUmemAllocationProp`
#[repr(C)]
pub struct AllocationProperties {
    pub kind: c_uint,
    pub handle_types: c_uint,
    pub location: Location,
    pub win32_metadata: usize,
    pub flags: [u8; 8],
}

/// `CUmemAccessDesc`
#[repr(C)]
pub struct AccessDescription {
    pub location: Location,
    pub flags: c_uint,
}

impl Location {
    fn physical_index(self) -> Result<usize> {
        ensure!(self.kind != 0, InvalidValue, "the location has no type");
        ensure!(self.kind == LOCATION_DEVICE, unsupported!("a location of type {}", self.kind));
        Ok(device(self.ordinal)?.physical_index)
    }

    fn require_current(self, context: &Context) -> Result<()> {
        ensure!(self.physical_index()? == context.physical_index(), unsupported!("a location on another device"));
        Ok(())
    }
}

impl AllocationProperties {
    fn check(&self) -> Result<()> {
        ensure!(self.kind == ALLOCATION_PINNED, InvalidValue, "the allocation's type must be PINNED");
        ensure!(self.win32_metadata == 0, InvalidValue, "win32HandleMetaData must be null");
        ensure!(self.flags == [0; 8], unsupported!("an allocation with flags"));
        require_fabric_type(self.handle_types).and(self.location.physical_index().map(drop))
    }
}

fn require_fabric_type(handle_type: c_uint) -> Result<()> {
    ensure!(handle_type == HANDLE_TYPE_FABRIC, unsupported!("a handle of type {handle_type:#x}"));
    Ok(())
}

fn require_no_flags(flags: u64) -> Result<()> {
    ensure!(flags == 0, InvalidValue, "the flags must be zero");
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcGetMemHandle(handle: Out<MemoryHandle>, address: u64) -> Code {
    gate!(cuIpcGetMemHandle);
    call_in_context(|context| put(handle, MemoryHandle(context.ipc_handle(address)?)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcOpenMemHandle_v2(address: Out<u64>, handle: MemoryHandle, flags: c_uint) -> Code {
    gate!(cuIpcOpenMemHandle);
    call_in_context(|context| {
        ensure!(flags == LAZY_ENABLE_PEER_ACCESS, InvalidValue, "the flags must be LAZY_ENABLE_PEER_ACCESS");
        put(address, context.open_ipc_handle(&handle.0)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAllocationGranularity(
    bytes: Out<usize>,
    properties: Option<&AllocationProperties>,
    option: c_uint,
) -> Code {
    gate!(cuMemGetAllocationGranularity);
    call(|| {
        ensure!(option <= GRANULARITY_RECOMMENDED, InvalidValue, "there is no granularity {option}");
        properties.ok_or(Status::InvalidValue)?.check()?;
        put(bytes, GRANULARITY as usize)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemCreate(
    memory: Out<Handle>,
    len: usize,
    properties: Option<&AllocationProperties>,
    flags: u64,
) -> Code {
    gate!(cuMemCreate);
    call_in_context(|context| {
        let properties = properties.ok_or(Status::InvalidValue)?;
        require_no_flags(flags).and(properties.check()).and(properties.location.require_current(context))?;
        put(memory, context.create_fabric_memory(len as u64)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemExportToShareableHandle(
    handle: Out<MemoryHandle>,
    memory: Handle,
    handle_type: c_uint,
    flags: u64,
) -> Code {
    gate!(cuMemExportToShareableHandle);
    call_in_context(|context| {
        ensure!(handle_type == HANDLE_TYPE_FABRIC, InvalidValue, "the memory was created for fabric handles");
        require_no_flags(flags)?;
        put(handle, MemoryHandle(context.fabric_handle(memory)?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemImportFromShareableHandle(
    memory: Out<Handle>,
    handle: Option<&MemoryHandle>,
    handle_type: c_uint,
) -> Code {
    gate!(cuMemImportFromShareableHandle);
    call_in_context(|context| {
        require_fabric_type(handle_type)?;
        put(memory, context.import_fabric_handle(&handle.ok_or(Status::InvalidValue)?.0)?)
    })
}

/// The driver is free to ignore the hint.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemAddressReserve(address: Out<u64>, len: usize, alignment: usize, _hint: u64, flags: u64) -> Code {
    gate!(cuMemAddressReserve);
    call_in_context(|context| {
        require_no_flags(flags)?;
        put(address, context.reserve_addresses(len as u64, alignment as u64)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemMap(address: u64, len: usize, offset: usize, memory: Handle, flags: u64) -> Code {
    gate!(cuMemMap);
    call_in_context(|context| {
        ensure!(offset == 0, InvalidValue, "the offset must be zero");
        require_no_flags(flags)?;
        context.map(address, len as u64, memory)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemSetAccess(
    address: u64,
    len: usize,
    descriptions: *const AccessDescription,
    count: usize,
) -> Code {
    gate!(cuMemSetAccess);
    call_in_context(|context| {
        ensure!(count > 0, InvalidValue, "no access is described");
        // SAFETY: the caller gives `count` descriptions.
        for AccessDescription { location, flags } in unsafe { array(descriptions, count) }? {
            ensure!(*flags == ACCESS_READ_WRITE, unsupported!("access with flags {flags:#x}"));
            location.require_current(context)?;
        }
        context.grant_access(address, len as u64)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemUnmap(address: u64, len: usize) -> Code {
    gate!(cuMemUnmap);
    call_in_context(|context| context.unmap(address, len as u64))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAddressFree(address: u64, len: usize) -> Code {
    gate!(cuMemAddressFree);
    call_in_context(|context| context.free_addresses(address, len as u64))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRelease(memory: Handle) -> Code {
    gate!(cuMemRelease);
    call_in_context(|context| context.release(memory))
}
