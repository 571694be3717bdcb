//! Lets a run that is told to stop, or is out of time, first write what it has.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::{flag, low_level};

use crate::device::DeviceError;

/// The longest that any wait goes without a look at the signals.
pub const LATENCY: Duration = Duration::from_millis(50);

/// The last signal received, or 0.
static RECEIVED: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

static END: OnceLock<Instant> = OnceLock::new();
/// Stands for the signal in the error of a wait that was cut off by [`stop_at`].
pub const TIME_LIMIT: &str = "the time limit of --within";

/// From `end` on, every wait for a worker fails.
pub fn stop_at(end: Instant) {
    END.get_or_init(|| end);
}

/// From now on, Ctrl-C and SIGTERM make every wait for a worker fail. If a handler cannot be set, its signal still
/// ends the process, and the journal keeps the points.
pub fn watch() {
    for signal in [SIGINT, SIGTERM] {
        _ = flag::register_usize(signal, Arc::clone(&RECEIVED), signal as usize);
    }
    // With any handler, a file that outgrows `ulimit -f` is a write error like a full disk.
    _ = flag::register(SIGXFSZ, Arc::new(AtomicBool::new(false)));
}

fn received() -> Option<c_int> {
    Some(RECEIVED.load(Ordering::SeqCst) as c_int).filter(|&signal| signal != 0)
}

pub fn check() -> Result<(), DeviceError> {
    check_signals()?;
    let is_late = END.get().is_some_and(|end| *end <= Instant::now());
    if is_late { Err(DeviceError::Interrupted(TIME_LIMIT.into())) } else { Ok(()) }
}

pub fn check_signals() -> Result<(), DeviceError> {
    let name = |signal| low_level::signal_name(signal).unwrap_or("a signal");
    received().map_or(Ok(()), |signal| Err(DeviceError::Interrupted(name(signal).into())))
}

pub fn sleep(time: Duration) -> Result<(), DeviceError> {
    let started = Instant::now();
    while let Some(left) = time.checked_sub(started.elapsed()) {
        check()?;
        thread::sleep(left.min(LATENCY));
    }
    Ok(())
}

/// Returns `outcome`, unless a signal was received. Its error is then told, and the process ends by that signal, so
/// that a shell script around it stops too.
pub fn reraise_signal<T, E>(outcome: Result<T, E>, tell: impl Fn(&E)) -> Result<T, E> {
    if let Some(signal) = received() {
        _ = outcome.as_ref().inspect_err(|error| tell(error));
        _ = low_level::emulate_default_handler(signal);
    }
    outcome
}
