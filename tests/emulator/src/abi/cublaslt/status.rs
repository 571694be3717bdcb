//! `cublasStatus_t`, and how a call's failure becomes one.

use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::abi::Code;
use crate::abi::process::with_context;
use crate::error::{Error, Status, error};

const NOT_INITIALIZED: Code = 1;
const INVALID_VALUE: Code = 7;
const EXECUTION_FAILED: Code = 13;
const INTERNAL_ERROR: Code = 14;
const NOT_SUPPORTED: Code = 15;

pub enum Failure {
    /// What the real library does not support either. A caller may go on after it.
    Refused(&'static str),
    Error(Error),
}

pub type Answer<T> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// Runs the body of an exported function, and reports its failure.
pub fn call(body: impl FnOnce() -> Answer<()>) -> Code {
    let panicked = |_| Err(error!(Unknown, "the emulator itself failed").into());
    match catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked) {
        Ok(()) => 0,
        Err(Failure::Refused(reason)) => {
            eprintln!("rstar-emulator: cuBLASLt: {reason}");
            NOT_SUPPORTED
        }
        Err(Failure::Error(error)) => report(error),
    }
}

fn report(error: Error) -> Code {
    let status = error.status;
    if !error.message.is_empty() {
        let error = error.within("cuBLASLt");
        // What the emulator cannot model ends the context, which prints it, so that it is not taken for a refusal.
        if status != Status::NotSupported || with_context(|context| Ok(context.fail(error.clone()))).is_err() {
            error.print();
        }
    }
    match status {
        Status::NotInitialized | Status::InvalidContext => NOT_INITIALIZED,
        Status::InvalidValue | Status::InvalidHandle => INVALID_VALUE,
        Status::NotSupported => NOT_SUPPORTED,
        Status::Unknown => INTERNAL_ERROR,
        _ => EXECUTION_FAILED,
    }
}

pub fn name(code: Code) -> &'static CStr {
    match code {
        0 => c"CUBLAS_STATUS_SUCCESS",
        NOT_INITIALIZED => c"CUBLAS_STATUS_NOT_INITIALIZED",
        3 => c"CUBLAS_STATUS_ALLOC_FAILED",
        INVALID_VALUE => c"CUBLAS_STATUS_INVALID_VALUE",
        8 => c"CUBLAS_STATUS_ARCH_MISMATCH",
        11 => c"CUBLAS_STATUS_MAPPING_ERROR",
        EXECUTION_FAILED => c"CUBLAS_STATUS_EXECUTION_FAILED",
        INTERNAL_ERROR => c"CUBLAS_STATUS_INTERNAL_ERROR",
        NOT_SUPPORTED => c"CUBLAS_STATUS_NOT_SUPPORTED",
        16 => c"CUBLAS_STATUS_LICENSE_ERROR",
        _ => c"<unknown>",
    }
}
