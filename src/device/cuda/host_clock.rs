//! The host's clock, as a GPU's timer is checked against it. The emulator supplies a virtual one.

use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::sys;

/// Lets some nanoseconds pass, and returns the time in nanoseconds.
type VirtualClock = extern "C" fn(u64) -> u64;

/// Only the emulator exports this, so nothing that it produces can pass as measured.
static VIRTUAL_CLOCK: LazyLock<Option<VirtualClock>> = LazyLock::new(|| {
    // SAFETY: the driver has been started, and a library that has this symbol gives it this type.
    unsafe { sys::culib().get("rstar_emulated_host_clock").ok().map(|symbol| *symbol) }
});
static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The driver must have been started, here and below.
pub fn is_emulated() -> bool {
    VIRTUAL_CLOCK.is_some()
}

/// The time since some moment in this process.
pub fn now() -> Duration {
    VIRTUAL_CLOCK.map_or_else(|| ORIGIN.elapsed(), |clock| Duration::from_nanos(clock(0)))
}

pub fn sleep(time: Duration) {
    match *VIRTUAL_CLOCK {
        Some(clock) => _ = clock(time.as_nanos() as u64),
        None => thread::sleep(time),
    }
}
