//! Initialisation, errors, devices and contexts.

use std::ffi::{CStr, c_char, c_int, c_uint};

use super::gate::gate;
use super::process::{self, CURRENT, call, call_and_wait, config, device, devices};
use super::{Code, Out, put, put_text};
use crate::config::{BUS_WIDTH_BITS, Config, SHARED_BYTES_DEFAULT, uuid};
use crate::driver::{Context, Handle};
use crate::error::{Result, Status, ensure, unsupported};

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(flags: c_uint) -> Code {
    gate!(cuInit);
    call(|| {
        ensure!(flags == 0, InvalidValue, "cuInit takes no flags");
        process::initialize()
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> Code {
    gate!(cuDriverGetVersion);
    call(|| put(version, config()?.driver_version as c_int))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(code: Code, name: Out<*const c_char>) -> Code {
    gate!(cuGetErrorName);
    describe(Status::describe(code).map(|(name, _)| name), name)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(code: Code, text: Out<*const c_char>) -> Code {
    gate!(cuGetErrorString);
    describe(Status::describe(code).map(|(_, text)| text), text)
}

fn describe(text: Option<&'static CStr>, out: Out<*const c_char>) -> Code {
    call(|| {
        put(out, text.map_or(std::ptr::null(), CStr::as_ptr))?;
        text.map(drop).ok_or(Status::InvalidValue.into())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: Out<c_int>) -> Code {
    gate!(cuDeviceGetCount);
    call(|| put(count, devices()?.len() as c_int))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(handle: Out<c_int>, ordinal: c_int) -> Code {
    gate!(cuDeviceGet);
    call(|| device(ordinal).and_then(|_| put(handle, ordinal)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetName(name: *mut c_char, capacity: c_int, ordinal: c_int) -> Code {
    gate!(cuDeviceGetName);
    call(|| {
        device(ordinal)?;
        // SAFETY: the caller gives a buffer of that capacity.
        unsafe { put_text(name, capacity.max(0) as usize, &config()?.name) }.map(drop)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetUuid(out: Out<[u8; 16]>, ordinal: c_int) -> Code {
    gate!(cuDeviceGetUuid);
    call(|| put(out, uuid(device(ordinal)?.physical_index)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetUuid_v2(out: Out<[u8; 16]>, ordinal: c_int) -> Code {
    cuDeviceGetUuid(out, ordinal)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, ordinal: c_int) -> Code {
    gate!(cuDeviceTotalMem);
    call(|| device(ordinal).and_then(|_| put(bytes, config()?.memory_bytes as usize)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetAttribute(value: Out<c_int>, name: c_uint, ordinal: c_int) -> Code {
    gate!(cuDeviceGetAttribute);
    call(|| device(ordinal).and_then(|_| put(value, attribute(config()?, name)? as c_int)))
}

fn attribute(config: &Config, name: c_uint) -> Result<u32> {
    const MAX_THREADS_PER_BLOCK: c_uint = 1;
    const MAX_SHARED_MEMORY_PER_BLOCK: c_uint = 8;
    const WARP_SIZE: c_uint = 10;
    const CLOCK_RATE: c_uint = 13;
    const MULTIPROCESSOR_COUNT: c_uint = 16;
    const MEMORY_CLOCK_RATE: c_uint = 36;
    const GLOBAL_MEMORY_BUS_WIDTH: c_uint = 37;
    const L2_CACHE_SIZE: c_uint = 38;
    const COMPUTE_CAPABILITY_MAJOR: c_uint = 75;
    const COMPUTE_CAPABILITY_MINOR: c_uint = 76;
    const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_uint = 97;
    const MEMORY_POOLS_SUPPORTED: c_uint = 115;
    const HANDLE_TYPE_FABRIC_SUPPORTED: c_uint = 128;

    let kilohertz = |hertz: f64| (hertz / 1e3).round() as u32;
    Ok(match name {
        MAX_THREADS_PER_BLOCK => 1024,
        MAX_SHARED_MEMORY_PER_BLOCK => SHARED_BYTES_DEFAULT,
        WARP_SIZE => 32,
        CLOCK_RATE => kilohertz(config.sm_hertz()),
        MULTIPROCESSOR_COUNT => config.sms,
        MEMORY_CLOCK_RATE => kilohertz(config.memory_hertz()),
        GLOBAL_MEMORY_BUS_WIDTH => BUS_WIDTH_BITS,
        L2_CACHE_SIZE => config.l2_bytes as u32,
        COMPUTE_CAPABILITY_MAJOR => config.model.architecture() / 10,
        COMPUTE_CAPABILITY_MINOR => config.model.architecture() % 10,
        MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => config.model.shared_bytes_opt_in(),
        MEMORY_POOLS_SUPPORTED => 1,
        HANDLE_TYPE_FABRIC_SUPPORTED => config.fabric.into(),
        _ => return Err(unsupported!("device attribute {name}")),
    })
}

/// A primary context is known by its device's ordinal plus one, which leaves null for none.
fn context_handle(ordinal: Option<usize>) -> Handle {
    Handle(ordinal.map_or(0, |ordinal| ordinal + 1))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, ordinal: c_int) -> Code {
    gate!(cuDevicePrimaryCtxRetain);
    call(|| device(ordinal)?.retain().and_then(|()| put(context, context_handle(Some(ordinal as usize)))))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRelease_v2(ordinal: c_int) -> Code {
    gate!(cuDevicePrimaryCtxRelease);
    call(|| device(ordinal)?.release())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Code {
    gate!(cuCtxGetCurrent);
    call(|| devices().and_then(|_| put(context, context_handle(CURRENT.get()))))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: Handle) -> Code {
    gate!(cuCtxSetCurrent);
    call(|| {
        ensure!(context.0 <= devices()?.len(), Status::InvalidContext);
        CURRENT.set(context.0.checked_sub(1));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize() -> Code {
    gate!(cuCtxSynchronize);
    call_and_wait(Context::synchronize)
}
