//! Allocations, copies, fills and tensor maps.

use std::ffi::c_uint;

use super::gate::gate;
use super::process::{after_backlog, call, call_and_wait, call_in_context};
use super::{Code, Out, array, put};
use crate::driver::Handle;
use crate::error::ensure;
use crate::tensor_map::{ENCODED_BYTES, MAX_RANK, TiledArguments};

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Code {
    gate!(cuMemGetInfo);
    call_in_context(|context| {
        put(free, context.available_bytes() as usize).and(put(total, context.config().memory_bytes as usize))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: Out<u64>, len: usize) -> Code {
    gate!(cuMemAlloc);
    call_in_context(|context| put(address, context.allocate(len, None)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocAsync(address: Out<u64>, len: usize, stream: Handle) -> Code {
    gate!(cuMemAllocAsync);
    call_in_context(|context| put(address, if len == 0 { 0 } else { context.allocate(len, Some(stream))? }))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: u64) -> Code {
    gate!(cuMemFree);
    call(|| after_backlog(|context| context.free(address, None)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Code {
    gate!(cuMemFreeAsync);
    call_in_context(|context| context.free(address, Some(stream)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u8, len: usize) -> Code {
    gate!(cuMemcpyHtoD);
    // SAFETY: the caller gives `len` bytes.
    call(|| after_backlog(|context| context.copy_to_device(to, unsafe { array(from, len) }?, None)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, stream: Handle) -> Code {
    gate!(cuMemcpyHtoDAsync);
    // SAFETY: the caller gives `len` bytes.
    call_in_context(|context| context.copy_to_device(to, unsafe { array(from, len) }?, Some(stream)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, len: usize) -> Code {
    gate!(cuMemcpyDtoH);
    // SAFETY: the caller gives room for `len` bytes.
    unsafe { copy_to_host(to, from, len, None) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, stream: Handle) -> Code {
    gate!(cuMemcpyDtoHAsync);
    // SAFETY: the caller gives room for `len` bytes.
    unsafe { copy_to_host(to, from, len, Some(stream)) }
}

unsafe fn copy_to_host(to: *mut u8, from: u64, len: usize, stream: Option<Handle>) -> Code {
    call_and_wait(|context| {
        ensure!(!to.is_null(), InvalidValue, "the destination is null");
        // SAFETY: there is room for `len` bytes, and they are initialised before a slice is made of them.
        let to = unsafe {
            to.write_bytes(0, len);
            std::slice::from_raw_parts_mut(to, len)
        };
        context.copy_to_host(to, from, stream)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyDtoD_v2(to: u64, from: u64, len: usize) -> Code {
    gate!(cuMemcpyDtoD);
    call_in_context(|context| context.copy_on_device(to, from, len, None))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle) -> Code {
    gate!(cuMemcpyDtoDAsync);
    call_in_context(|context| context.copy_on_device(to, from, len, Some(stream)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8_v2(to: u64, value: u8, len: usize) -> Code {
    gate!(cuMemsetD8);
    call_in_context(|context| context.fill(to, value, len, None))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8Async(to: u64, value: u8, len: usize, stream: Handle) -> Code {
    gate!(cuMemsetD8Async);
    call_in_context(|context| context.fill(to, value, len, Some(stream)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuTensorMapEncodeTiled(
    map: Out<[u8; ENCODED_BYTES]>,
    data_type: c_uint,
    rank: c_uint,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    box_sizes: *const u32,
    element_strides: *const u32,
    interleave: c_uint,
    swizzle: c_uint,
    l2_promotion: c_uint,
    out_of_bounds_fill: c_uint,
) -> Code {
    gate!(cuTensorMapEncodeTiled);
    call_in_context(|context| {
        let (rank, aligned) = (rank as usize, map.as_ref().is_some_and(|map| map.as_ptr().addr().is_multiple_of(64)));
        ensure!(aligned, InvalidValue, "a tensor map must be aligned to 64 bytes");
        ensure!((1..=MAX_RANK).contains(&rank), InvalidValue, "a tensor cannot have {rank} dimensions");
        // SAFETY: the caller gives one entry for each dimension, and no stride for the first.
        let (sizes, strides, box_sizes, element_strides) = unsafe {
            (array(sizes, rank)?, array(strides, rank - 1)?, array(box_sizes, rank)?, array(element_strides, rank)?)
        };
        let arguments = TiledArguments {
            data_type,
            address,
            sizes,
            strides,
            box_sizes,
            element_strides,
            interleave,
            swizzle,
            l2_promotion,
            out_of_bounds_fill,
        };
        put(map, arguments.encode(context.config())?)
    })
}
