//! Turns the driver's status codes into errors that name the call.

use cudarc::driver::{CudaStream, DriverError};

use crate::device::DeviceError;

pub trait Named<T> {
    /// `call` is the driver function that gave this result. It may also report an error left by earlier work.
    fn named(self, call: &str) -> Result<T, DeviceError>;
}

impl<T> Named<T> for Result<T, DriverError> {
    fn named(self, call: &str) -> Result<T, DeviceError> {
        self.map_err(|error| DeviceError::Fault(explain(call, error)))
    }
}

pub fn explain(call: &str, error: DriverError) -> String {
    let meaning = error.error_string().map(|text| format!(" ({})", text.to_string_lossy())).unwrap_or_default();
    format!("{call} gave {:?}{meaning}", error.0)
}

/// For a call that fails because of how the machine is set up.
pub fn refusal(what: &str, fix: &str) -> impl Fn(DeviceError) -> DeviceError {
    move |cause| DeviceError::Unusable(format!("{what}: {cause}; {fix}"))
}

pub fn wait_for(stream: &CudaStream) -> Result<(), DeviceError> {
    stream.synchronize().named("cuStreamSynchronize")
}
