//! The driver's state in this process, and the way in to it from C.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock, Mutex, Once, OnceLock, PoisonError};

use super::Code;
use crate::config::{Config, Fault};
use crate::driver::{Completion, Context};
use crate::error::{Result, Status, ensure, error};
use crate::nccl::post;

static CONFIG: LazyLock<Result<Arc<Config>>> = LazyLock::new(|| Config::from_environment().map(Arc::new));
static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();

thread_local! {
    /// The ordinal of the device whose primary context is current.
    pub static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// A GPU that `CUDA_VISIBLE_DEVICES` lets this process see.
pub struct Device {
    pub physical_index: usize,
    /// The primary context, and how many times it is retained.
    primary: Mutex<Option<(Context, usize)>>,
}

impl Device {
    pub fn retain(&self) -> Result<()> {
        let config = config()?;
        let mut primary = self.primary.lock().unwrap_or_else(PoisonError::into_inner);
        primary.get_or_insert_with(|| (Context::new(Arc::clone(config), self.physical_index), 0)).1 += 1;
        Ok(())
    }

    pub fn release(&self) -> Result<()> {
        let mut primary = self.primary.lock().unwrap_or_else(PoisonError::into_inner);
        let (_, retained) = primary.as_mut().ok_or(Status::InvalidContext)?;
        *retained -= 1;
        primary.take_if(|(_, retained)| *retained == 0);
        Ok(())
    }
}

pub fn config() -> Result<&'static Arc<Config>> {
    CONFIG.as_ref().map_err(Clone::clone)
}

pub fn initialize() -> Result<()> {
    let config = config()?;
    ensure!(!config.has(&Fault::BrokenDriver), Status::SystemDriverMismatch);
    let visible = visible_indices(std::env::var("CUDA_VISIBLE_DEVICES").ok().as_deref(), config.gpus);
    ensure!(!visible.is_empty(), Status::NoDevice);
    let device = |physical_index| Device { physical_index, primary: Mutex::new(None) };
    DEVICES.get_or_init(|| {
        if config.has(&Fault::ColdStart) {
            config.machine.hold_driver();
        }
        visible.into_iter().map(device).collect()
    });
    Ok(())
}

/// As in CUDA, the list ends at the first entry that names no GPU.
fn visible_indices(list: Option<&str>, gpus: usize) -> Vec<usize> {
    let Some(list) = list else { return (0..gpus).collect() };
    list.split(',').map_while(|entry| entry.trim().parse().ok().filter(|index| *index < gpus)).collect()
}

pub fn devices() -> Result<&'static [Device]> {
    Ok(DEVICES.get().ok_or(Status::NotInitialized)?)
}

pub fn device(ordinal: impl TryInto<usize>) -> Result<&'static Device> {
    let devices = devices()?;
    Ok(ordinal.try_into().ok().and_then(|ordinal| devices.get(ordinal)).ok_or(Status::InvalidDevice)?)
}

fn without_unwinding<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(error!(Unknown, "the emulator itself failed")))
}

/// Runs the body of an exported function, and reports its error.
pub fn call(body: impl FnOnce() -> Result<()>) -> Code {
    without_unwinding(body).inspect_err(|error| error.print()).map_or_else(|error| error.status, |()| Status::Success)
        as Code
}

/// Runs `body` on the current context. What the emulator cannot model ends that context, so that it is not overlooked.
pub fn with_context<T>(body: impl FnOnce(&mut Context) -> Result<T>) -> Result<T> {
    devices()?;
    with_context_of(CURRENT.get().ok_or(Status::InvalidContext)?, body)
}

pub fn with_context_of<T>(ordinal: usize, body: impl FnOnce(&mut Context) -> Result<T>) -> Result<T> {
    let device = device(ordinal)?;
    let mut primary = device.primary.lock().unwrap_or_else(PoisonError::into_inner);
    let (context, _) = primary.as_mut().ok_or(Status::InvalidContext)?;
    context.check_health()?;
    context.spend_on_host(context.config().call_ns());
    without_unwinding(|| body(context)).map_err(|error| match error.status {
        // Without a message, it is the machine that lacks the feature.
        Status::NotSupported | Status::Unknown if !error.message.is_empty() => context.fail(error).into(),
        _ => error,
    })
}

pub fn call_in_context(body: impl FnOnce(&mut Context) -> Result<()>) -> Code {
    call(|| with_context(body))
}

/// Repeats `body` for as long as work before it waits for another rank. It waits without holding the context.
pub fn after_backlog<T>(mut body: impl FnMut(&mut Context) -> Result<T>) -> Result<T> {
    loop {
        let seen = post::deliveries();
        match with_context(&mut body) {
            Err(error) if error.status == Status::NotReady => post::await_delivery(seen),
            outcome => return outcome,
        }
    }
}

/// Runs the body of a call that blocks until its work is complete.
pub fn call_and_wait(body: impl FnMut(&mut Context) -> Result<Completion>) -> Code {
    call(|| after_backlog(body).map(Completion::wait))
}

/// Lets streams go on when a message arrives, whatever the program is doing.
pub fn work_in_background() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        std::thread::spawn(|| {
            loop {
                let seen = post::deliveries();
                for device in DEVICES.get().into_iter().flatten() {
                    if let Some((context, _)) = &mut *device.primary.lock().unwrap_or_else(PoisonError::into_inner) {
                        context.work_off_backlog();
                    }
                }
                post::await_delivery(seen);
            }
        });
    });
}

#[cfg(test)]
mod tests {
    use super::visible_indices;

    #[test]
    fn visible_devices_are_reordered_and_end_at_the_first_bad_entry() {
        assert_eq!(visible_indices(None, 3), [0, 1, 2]);
        assert_eq!(visible_indices(Some("2,0"), 3), [2, 0]);
        assert_eq!(visible_indices(Some("1,7,0"), 3), [1]);
        assert!(visible_indices(Some(""), 3).is_empty());
    }
}
