//! The C functions of the CUDA driver, NVML, NCCL and cuBLASLt, under their exported names.
//!
//! # Safety
//!
//! Each function has the contract that its header gives it: a pointer is null, or valid for what it names.

#![expect(clippy::missing_safety_doc, reason = "all of the functions share the contract above")]

pub mod cublaslt;
pub mod device;
mod gate;
pub mod launch;
pub mod memory;
pub mod nccl;
pub mod nvml;
pub mod peer;
mod process;
pub mod stream;

use std::ffi::c_char;
use std::mem::MaybeUninit;

use crate::error::{Result, ensure};

/// `CUresult`
pub type Code = u32;

/// A pointer that the caller wants filled in, and may have left null.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Lets `pause_ns` pass on the current context's virtual host clock, and returns its reading in nanoseconds.
/// It is 0 without a sound context. That this function exists tells a program that it is not on real hardware.
#[unsafe(no_mangle)]
pub extern "C" fn rstar_emulated_host_clock(pause_ns: u64) -> u64 {
    let reading = process::with_context(|context| {
        context.spend_on_host(pause_ns as f64);
        Ok(context.host_ns() as u64)
    });
    reading.unwrap_or(0)
}

fn put<T>(out: Out<T>, value: T) -> Result<()> {
    out.ok_or(crate::error::Status::InvalidValue)?.write(value);
    Ok(())
}

/// # Safety
///
/// `start` is null, or points to `len` values that outlive `'a`.
unsafe fn array<'a, T>(start: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    ensure!(!start.is_null(), InvalidValue, "an array is null");
    // SAFETY: it is not null, and the caller promises the rest.
    Ok(unsafe { std::slice::from_raw_parts(start, len) })
}

/// Writes as much of `text` as fits, and a terminator. Returns whether that was all of it.
///
/// # Safety
///
/// `buffer` is null, or has room for `capacity` bytes.
unsafe fn put_text(buffer: *mut c_char, capacity: usize, text: &str) -> Result<bool> {
    ensure!(!buffer.is_null() && capacity > 0, InvalidValue, "there is no room for the text");
    let len = text.len().min(capacity - 1);
    // SAFETY: `len + 1` bytes are within the capacity.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr().cast(), len);
        buffer.add(len).write(0);
    }
    Ok(len == text.len())
}
