//! What NCCL does between processes: forming teams of ranks, and moving bytes within them.

mod exchange;
pub mod post;
mod rendezvous;
mod team;

use std::ffi::CStr;

pub use self::exchange::{Exchange, Transfer};
pub use self::rendezvous::{Rendezvous, UniqueId};
pub use self::team::Team;

/// `ncclResult_t`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Outcome {
    Success = 0,
    UnhandledCudaError = 1,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    InProgress = 7,
}

impl Outcome {
    pub fn describe(code: u32) -> &'static CStr {
        match code {
            0 => c"no error",
            1 => c"unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
            2 => c"unhandled system error (run with NCCL_DEBUG=INFO for details)",
            3 => c"internal error - please report this issue to the NCCL developers",
            4 => c"invalid argument (run with NCCL_DEBUG=WARN for details)",
            5 => c"invalid usage (run with NCCL_DEBUG=WARN for details)",
            6 => c"remote process exited or there was a network error",
            7 => c"NCCL operation in progress",
            _ => c"unknown result code",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub outcome: Outcome,
    pub message: String,
}

pub type Answer<T = ()> = Result<T, Failure>;

impl From<crate::error::Error> for Failure {
    fn from(error: crate::error::Error) -> Self {
        failure!(UnhandledCudaError, "CUDA failure {:?} {error}", error.status)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        failure!(SystemError, "{error}")
    }
}

/// A [`Failure`] of the named outcome, with a formatted message.
macro_rules! failure {
    ($outcome:ident, $($message:tt)+) => {
        $crate::nccl::Failure { outcome: $crate::nccl::Outcome::$outcome, message: format!($($message)+) }
    };
}

pub(crate) use failure;
