//! The state of the GPUs that outlasts a process, and that NVML shows to every process of one emulation.
//!
//! It lives in a file that `scripts/emulate` holds open. Without one, each process has a state of its own.

use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, memfd_create};

const MAX_GPUS: usize = 1000;
/// How long ECC scrubbing keeps the GPUs busy after a cold start.
const SCRUBBING: Duration = Duration::from_secs(3);

/// A number that all processes share. It starts at zero.
#[derive(Debug)]
#[repr(transparent)]
pub struct Shared(AtomicU64);

impl Shared {
    pub fn get(&self) -> f64 {
        f64::from_bits(self.0.load(Ordering::Relaxed))
    }

    pub fn set(&self, value: f64) {
        self.0.store(value.to_bits(), Ordering::Relaxed);
    }
}

#[repr(C)]
pub struct GpuState {
    pub launches: Shared,
    /// The share by which the SM clock is below its maximum.
    pub clock_deficit: Shared,
    /// How many more times NVML shows the memory of the last process that launched on it.
    pub readings_until_free: Shared,
}

#[repr(C)]
struct State {
    scrubbing_until_ns: Shared,
    gpus: [GpuState; MAX_GPUS],
}

#[derive(Debug, Default)]
pub struct Machine {
    path: Option<PathBuf>,
    file: OnceLock<(File, MmapRaw)>,
    /// This process's holds on the kernel driver. While there are any, it has a shared lock on the file.
    holds: Mutex<usize>,
}

/// The host's time, which is the same in every process.
fn wall_ns() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as f64
}

impl Machine {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self { path, ..Self::default() }
    }

    fn file(&self) -> &(File, MmapRaw) {
        let open = || {
            let file = match &self.path {
                Some(path) => File::options().read(true).write(true).open(path)?,
                None => memfd_create("rstar-emulator", MemfdFlags::CLOEXEC)?.into(),
            };
            file.set_len(size_of::<State>() as u64)?;
            MmapRaw::map_raw(&file).map(|map| (file, map))
        };
        self.file.get_or_init(|| open().expect("the command that scripts/emulate started should still be running"))
    }

    fn state(&self) -> &State {
        // SAFETY: the map is page-aligned, as long as a `State`, and lives as long as `self`. A `State` is all atomics.
        unsafe { &*self.file().1.as_ptr().cast() }
    }

    pub fn gpu(&self, index: usize) -> &GpuState {
        &self.state().gpus[index]
    }

    /// Keeps the kernel driver loaded, as CUDA and NVML do while they are initialised. Returns whether nobody did before.
    pub fn hold_driver(&self) -> bool {
        let (file, mut holds) = (&self.file().0, self.holds.lock().unwrap_or_else(PoisonError::into_inner));
        *holds += 1;
        let is_first = *holds == 1 && !matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        file.lock_shared().expect("the file is open");
        is_first
    }

    pub fn release_driver(&self) {
        let mut holds = self.holds.lock().unwrap_or_else(PoisonError::into_inner);
        *holds -= 1;
        if *holds == 0 {
            self.file().0.unlock().expect("the file is open");
        }
    }

    pub fn start_scrubbing(&self) {
        self.state().scrubbing_until_ns.set(wall_ns() + SCRUBBING.as_nanos() as f64);
    }

    pub fn is_scrubbing(&self) -> bool {
        wall_ns() < self.state().scrubbing_until_ns.get()
    }
}
