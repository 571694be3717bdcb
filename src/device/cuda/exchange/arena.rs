//! One allocation for each rank, laid out alike on all of them, that peers can map and write.

use std::mem::zeroed;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUmemAllocationHandleType};
use cudarc::driver::{CudaStream, DriverError};

use super::routing::row_bound;
use crate::device::DeviceError;
use crate::device::cuda::buffer::Buffer;
use crate::spec::exchange::{Traffic, Transport};

/// Where the parts of an arena start. `Control` of `kernels/alltoall/rendezvous.cuh` is at 0.
#[derive(Clone, Copy, Debug)]
pub struct Areas {
    /// The size of the source, of each receive half, and at most of the result.
    pub rows_bytes: u64,
}

impl Areas {
    pub const ARRIVALS: u64 = 256;
    /// The control words and the arrival flags of up to 16,320 ranks.
    pub const HEADER: u64 = 64 << 10;

    pub fn holding(traffic: &Traffic) -> Self {
        let row_bytes = u64::from(traffic.dispatch_bytes.max(traffic.combine_bytes));
        Self { rows_bytes: (row_bound(traffic) * row_bytes).next_multiple_of(256) }
    }

    pub fn source(self) -> u64 {
        Self::HEADER
    }

    pub fn receive(self, half: u32) -> u64 {
        self.source() + (1 + u64::from(half)) * self.rows_bytes
    }

    pub fn result(self) -> u64 {
        self.receive(2)
    }

    pub fn total(self) -> u64 {
        self.result() + self.rows_bytes
    }
}

/// An IPC or a fabric handle; both are 64 opaque bytes.
type Handle = [u8; 64];

pub struct Arena {
    pub areas: Areas,
    transport: Transport,
    rank: u32,
    own: Buffer,
    /// Of ranks 0, 1, … as far as they could be mapped. Mappings last until the process ends.
    peers: Vec<Buffer>,
    pub handle: Vec<u8>,
}

fn refusal(what: &'static str, fix: &'static str) -> impl Fn(DriverError) -> DeviceError {
    move |error| DeviceError::Unusable(format!("{what} ({:?}); {fix}", error.0))
}

impl Arena {
    pub fn new(stream: &Arc<CudaStream>, rank: u32, areas: Areas, transport: Transport) -> Result<Self, DeviceError> {
        let (own, handle) = match transport {
            Transport::NcclOnly => (Buffer::new(stream, areas.total())?, Vec::new()),
            Transport::Ipc => {
                let own = Buffer::new(stream, areas.total())?;
                let handle = export_ipc(own.span(0, 0)?);
                (
                    own,
                    handle
                        .map_err(refusal("GPU memory cannot be shared", "CUDA IPC does not work under MIG or WSL"))?
                        .into(),
                )
            }
            Transport::Fabric => {
                let fix = "see that nvidia-imex runs, and that the job can open /dev/nvidia-caps-imex-channels";
                let (own, handle) = create_fabric(stream, areas.total()).map_err(refusal("no fabric memory", fix))?;
                (own, handle.into())
            }
        };
        Ok(Self { areas, transport, rank, own, peers: Vec::new(), handle })
    }

    pub fn own(&self) -> &Buffer {
        &self.own
    }

    pub fn of_rank(&self, rank: u32) -> Option<&Buffer> {
        self.peers.get(rank as usize)
    }

    /// Maps the arenas of ranks 0, 1, … in turn. At the first that fails, returns its rank and the cause.
    pub fn map_peers(&mut self, stream: &Arc<CudaStream>, handles: &[Vec<u8>]) -> Option<(u32, String)> {
        for (rank, handle) in (0..).zip(handles) {
            match self.map(stream, rank, handle) {
                Ok(peer) => self.peers.push(peer),
                Err(error) => return Some((rank, error.to_string())),
            }
        }
        None
    }

    fn map(&self, stream: &Arc<CudaStream>, rank: u32, handle: &[u8]) -> Result<Buffer, DeviceError> {
        let len = self.areas.total();
        let handle = Handle::try_from(handle).map_err(|_| DeviceError::Unusable("it shares no memory".into()))?;
        let fix = "`nvidia-smi topo -p2p w` must show OK for the pair, and a container must see both GPUs";
        let base = match self.transport {
            _ if rank == self.rank => self.own.span(0, len)?,
            Transport::Fabric => {
                import_fabric(stream, handle, len).map_err(refusal("no fabric access", "check nvidia-imex"))?
            }
            _ => import_ipc(handle).map_err(refusal("no peer access", fix))?,
        };
        // SAFETY: every rank's arena has this length, and stays mapped here for as long as this arena lives.
        Ok(unsafe { Buffer::borrowed(stream, base, len) })
    }
}

fn export_ipc(base: u64) -> Result<Handle, DriverError> {
    let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: `base` is the start of a live allocation, and the handle is ours to write.
    unsafe { sys::cuIpcGetMemHandle(&raw mut handle, base) }.result()?;
    Ok(bytemuck::cast(handle.reserved))
}

fn import_ipc(handle: Handle) -> Result<u64, DriverError> {
    let (mut base, handle) = (0, sys::CUipcMemHandle { reserved: bytemuck::cast(handle) });
    let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
    // SAFETY: the driver checks the handle, and `base` is ours to write.
    unsafe { sys::cuIpcOpenMemHandle_v2(&raw mut base, handle, flags) }.result()?;
    Ok(base)
}

const FABRIC: CUmemAllocationHandleType = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_FABRIC;

/// The properties of fabric memory on this GPU, and `len` rounded up to its granularity.
fn fabric_properties(stream: &CudaStream, len: u64) -> Result<(sys::CUmemAllocationProp, usize), DriverError> {
    // SAFETY: this is a plain C struct, and zero is a value of each of its enums.
    let mut properties: sys::CUmemAllocationProp = unsafe { zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = FABRIC;
    properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = stream.context().cu_device();
    let (mut granularity, option) = (1, sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    // SAFETY: both pointers are to live values.
    unsafe { sys::cuMemGetAllocationGranularity(&raw mut granularity, &raw const properties, option) }.result()?;
    Ok((properties, (len as usize).next_multiple_of(granularity)))
}

fn create_fabric(stream: &Arc<CudaStream>, len: u64) -> Result<(Buffer, Handle), DriverError> {
    let ((properties, size), mut memory, mut handle) = (fabric_properties(stream, len)?, 0, [0; 64]);
    // SAFETY: the pointers are to live values, and a fabric handle is 64 bytes.
    unsafe {
        sys::cuMemCreate(&raw mut memory, size, &raw const properties, 0).result()?;
        sys::cuMemExportToShareableHandle(handle.as_mut_ptr().cast(), memory, FABRIC, 0).result()?;
    }
    let base = map_fabric(memory, properties.location, size)?;
    // SAFETY: at least `len` bytes were just mapped there, and are never unmapped.
    Ok((unsafe { Buffer::borrowed(stream, base, len) }, handle))
}

fn import_fabric(stream: &CudaStream, mut handle: Handle, len: u64) -> Result<u64, DriverError> {
    let ((properties, size), mut memory) = (fabric_properties(stream, len)?, 0);
    // SAFETY: the pointers are to live values, and the driver checks the handle.
    unsafe { sys::cuMemImportFromShareableHandle(&raw mut memory, handle.as_mut_ptr().cast(), FABRIC) }.result()?;
    map_fabric(memory, properties.location, size)
}

fn map_fabric(
    memory: sys::CUmemGenericAllocationHandle,
    location: sys::CUmemLocation,
    size: usize,
) -> Result<u64, DriverError> {
    let access = sys::CUmemAccessDesc { location, flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
    let mut base = 0;
    // SAFETY: the range is reserved here for this mapping alone, and `memory` has exactly its size.
    unsafe {
        sys::cuMemAddressReserve(&raw mut base, size, 0, 0, 0).result()?;
        sys::cuMemMap(base, size, 0, memory, 0).result()?;
        sys::cuMemSetAccess(base, size, &raw const access, 1).result()?;
    }
    Ok(base)
}
