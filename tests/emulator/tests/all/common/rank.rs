//! Runs a test as a job of several processes, each with one GPU and a non-blocking communicator.

use std::mem::MaybeUninit;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rstar_emulator::abi::Code;
use rstar_emulator::abi::device::*;
use rstar_emulator::abi::memory::*;
use rstar_emulator::abi::nccl::*;
use rstar_emulator::abi::stream::*;
use rstar_emulator::driver::Handle;

use super::get;

pub const IN_PROGRESS: Code = Outcome::InProgress as Code;
pub const UINT8: u32 = 1;

/// Runs the calling test again in one process for each rank. There, it runs `body` and does not return.
pub fn job(ranks: usize, options: &str, body: impl FnOnce(Rank)) -> Vec<ExitStatus> {
    in_processes(ranks, &format!("--gpus 4 {options}"), |rank| body(Rank::new(rank as i32)))
}

/// For a test of the C functions, whose state and options belong to the process.
pub fn alone(options: &str, body: impl FnOnce()) {
    assert!(in_processes(1, options, |_| body()).iter().all(ExitStatus::success), "{options}");
}

fn in_processes(ranks: usize, options: &str, body: impl FnOnce(usize)) -> Vec<ExitStatus> {
    if let Ok(rank) = std::env::var("EMULATOR_TEST_RANK") {
        // A test may ask for several machines, and this process is on one of them.
        if std::env::var("EMULATOR_TEST_OPTIONS").unwrap() != options {
            return Vec::new();
        }
        body(rank.parse().unwrap());
        std::process::exit(0);
    }
    // The test binary holds the emulator, so any file can stand in for the library.
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in.so");
    std::fs::write(&library, "").unwrap();
    let test = std::thread::current().name().unwrap().to_owned();
    let start = |rank: usize| {
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/emulate"));
        script.args(["--host-us", "0"]).args(options.split_whitespace()).args(["--", "timeout", "60"]);
        script.arg(std::env::current_exe().unwrap()).args(["--exact", &test, "--nocapture"]).stdout(Stdio::null());
        script.env("RSTAR_EMULATOR_LIBRARY", &library).env("EMULATOR_TEST_RANK", rank.to_string());
        script.env("EMULATOR_TEST_OPTIONS", options);
        script.env("NCCL_COMM_ID", format!("{test}-{}:1", std::process::id())).spawn().unwrap()
    };
    let processes: Vec<_> = (0..ranks).rev().map(start).collect();
    processes.into_iter().rev().map(|mut process| process.wait().unwrap()).collect()
}

pub fn run_job(ranks: usize, options: &str, body: impl FnOnce(Rank)) {
    let statuses = job(ranks, options, body);
    assert!(statuses.iter().all(ExitStatus::success), "{statuses:?}");
}

/// Repeats `ask` while it gives `busy`, for at most `patience`, and returns its last answer.
pub fn keep_asking(busy: Code, patience: Duration, ask: impl Fn() -> Code) -> Code {
    let began = Instant::now();
    loop {
        match ask() {
            code if code == busy && began.elapsed() < patience => std::thread::sleep(Duration::from_millis(1)),
            code => return code,
        }
    }
}

pub fn state(communicator: Handle) -> Code {
    get(|state| ncclCommGetAsyncError(communicator, state))
}

pub fn settle(communicator: Handle) {
    assert_eq!(keep_asking(IN_PROGRESS, Duration::MAX, || state(communicator)), 0);
}

pub fn non_blocking() -> CommunicatorConfig {
    CommunicatorConfig {
        size: size_of::<CommunicatorConfig>(),
        magic: 0xcafe_beef,
        version: 22501,
        blocking: 0,
        grid: [i32::MIN; 3],
        net_name: std::ptr::null(),
        split_share: i32::MIN,
    }
}

pub struct Rank {
    pub index: i32,
    pub stream: Handle,
}

impl Rank {
    fn new(index: i32) -> Self {
        assert_eq!(cuInit(0), 0);
        assert_eq!(cuCtxSetCurrent(get(|context| cuDevicePrimaryCtxRetain(context, index))), 0);
        Self { index, stream: get(|stream| cuStreamCreate(stream, 1)) }
    }

    pub fn begin_joining(&self, ranks: i32) -> Handle {
        let (mut world, id) = (MaybeUninit::uninit(), get(|id| ncclGetUniqueId(id)));
        assert_eq!(ncclCommInitRankConfig(Some(&mut world), ranks, id, self.index, Some(&non_blocking())), IN_PROGRESS);
        // SAFETY: the handle is written at once.
        unsafe { world.assume_init() }
    }

    pub fn join(&self, ranks: i32) -> Handle {
        let world = self.begin_joining(ranks);
        settle(world);
        world
    }

    pub fn upload(&self, bytes: &[u8]) -> u64 {
        let address = get(|address| cuMemAlloc_v2(address, bytes.len()));
        // SAFETY: the length is the slice's.
        assert_eq!(unsafe { cuMemcpyHtoD_v2(address, bytes.as_ptr(), bytes.len()) }, 0);
        address
    }

    pub fn download(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: the length is the vector's.
        assert_eq!(unsafe { cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr(), address, len, self.stream) }, 0);
        bytes
    }

    pub fn gather(&self, communicator: Handle, ranks: usize, own: &[u8]) -> Vec<u8> {
        let (from, to) = (self.upload(own), self.upload(&own.repeat(ranks)));
        assert_eq!(ncclGroupStart(), 0);
        for peer in 0..ranks {
            let place = to + (peer * own.len()) as u64;
            assert_eq!(ncclSend(from, own.len(), UINT8, peer as i32, communicator, self.stream), 0);
            assert_eq!(ncclRecv(place, own.len(), UINT8, peer as i32, communicator, self.stream), 0);
        }
        assert_eq!(ncclGroupEnd(), IN_PROGRESS);
        settle(communicator);
        self.download(to, ranks * own.len())
    }

    pub fn graph(&self, queue: impl FnOnce()) -> Handle {
        assert_eq!(cuStreamBeginCapture_v2(self.stream, 1), 0);
        queue();
        let graph = get(|graph| cuStreamEndCapture(self.stream, graph));
        get(|executable| cuGraphInstantiateWithFlags(executable, graph, 0))
    }

    pub fn microseconds(&self, queue: impl FnOnce()) -> f32 {
        let [start, end] = [(); 2].map(|()| get(|event| cuEventCreate(event, 0)));
        assert_eq!(cuEventRecord(start, self.stream), 0);
        queue();
        assert_eq!([cuEventRecord(end, self.stream), cuEventSynchronize(end)], [0, 0]);
        get(|milliseconds| cuEventElapsedTime(milliseconds, start, end)) * 1e3
    }
}
