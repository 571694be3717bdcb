//! Whichever call to the driver, NVML, NCCL or cuBLASLt fails, a run ends in time and says so.
//! The calls are those that the emulator sees rstar make, so a new one is tested without being listed here.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Stdio;

use crate::harness::{Machine, Outcome, TINY, in_parallel, wait_until};

/// With so few points, a run that goes well has no r*.
const INCONCLUSIVE: i32 = 3;

/// A run goes on without these, and notes what it lacks.
const DISPENSABLE: [&str; 10] = [
    "nvml",
    "cuIpc",
    "cuMemGetAllocationGranularity",
    "cuMemCreate",
    "cuMemExportToShareableHandle",
    "cuMemImportFromShareableHandle",
    "cuMemAddressReserve",
    "cuMemMap",
    "cuMemSetAccess",
    "ncclGetVersion",
];

/// These free something or describe another error, so their failure may pass unnoticed.
const CLEAN_UP: [&str; 10] = [
    "cuMemFree",
    "cuMemUnmap",
    "cuMemAddressFree",
    "cuMemRelease",
    "cuModuleUnload",
    "cuEventDestroy",
    "cuStreamDestroy",
    "cuDevicePrimaryCtxRelease",
    "cublasLtMatrixLayoutDestroy",
    "cuGetErrorString",
];

/// cudarc makes these within other calls, or reports them at the next one. The report then names that call.
const INDIRECT: [&str; 3] = ["cuCtxGetCurrent", "cuGraphDestroy", "cuGraphExecDestroy"];

#[derive(Clone)]
struct Scenario {
    options: String,
    config: String,
    /// Whether two ranks are launched.
    is_job: bool,
}

struct Run {
    outcome: Outcome,
    result: Option<String>,
    /// With the highest power of two that any process counted to.
    calls: BTreeMap<String, u32>,
    struck: BTreeSet<String>,
}

impl Scenario {
    fn new(options: &str) -> Self {
        Self { options: format!("--gpu h100 --sms 2 {options}"), config: TINY.into(), is_job: false }
    }

    fn with(&self, fault: &str) -> Self {
        Self { options: format!("{} --fault {fault}", self.options), ..self.clone() }
    }

    fn run(&self) -> Run {
        let machine = Machine::new(&format!("{} --calls calls", self.options)).with_config(&self.config);
        let mut follower = self.is_job.then(|| machine.rank(1, "").stderr(Stdio::null()).spawn().unwrap());
        let mut command = if self.is_job { machine.rank(0, "") } else { machine.command("run sweep.toml --out out") };
        let outcome = Outcome::from(command.output().unwrap());
        // As a launcher does.
        follower.iter_mut().for_each(|rank| rank.kill().and(rank.wait().map(drop)).unwrap());
        wait_until("no process is left", || machine.processes().is_empty());

        let result = fs::read_to_string(machine.path("out/result.json")).ok();
        assert_eq!(result.is_some(), !machine.journal().is_empty(), "{}: {}", self.options, outcome.stderr);
        let mut run = Run { outcome, result, calls: BTreeMap::new(), struck: BTreeSet::new() };
        for (call, count) in machine.calls() {
            match count.parse::<u32>() {
                Ok(count) => _ = run.calls.entry(call).and_modify(|most| *most = count.max(*most)).or_insert(count),
                Err(_) => _ = run.struck.insert(call),
            }
        }
        run
    }
}

impl Run {
    /// The terminal, and the result where the run got as far as having a folder, both say `text`.
    fn reports(&self, text: &str) -> bool {
        match &self.result {
            Some(result) => result.contains(text) && self.outcome.stdout.contains(text),
            None => self.outcome.stderr.contains(text),
        }
    }

    /// `usual` is the exit code without the failure of `call`.
    fn handles(&self, call: &str, usual: i32, is_job: bool) -> bool {
        let (code, is_vital) = (self.outcome.code, is_job && call == "ncclGetVersion");
        let stops_for = |text| [1, 2].contains(&code) && self.reports(text);
        !self.outcome.stderr.contains("panicked")
            && !self.outcome.stdout.contains("panicked")
            && match call {
                _ if CLEAN_UP.contains(&call) => code == usual || stops_for("CUDA_ERROR_UNKNOWN"),
                _ if INDIRECT.contains(&call) => stops_for("CUDA_ERROR_UNKNOWN"),
                _ if DISPENSABLE.iter().any(|start| call.starts_with(start)) && !is_vital => {
                    code == usual && self.reports(call)
                }
                _ => stops_for(call),
            }
    }
}

/// Fails each call of `scenario` that is wanted, and then each that rstar makes only after another has failed.
/// `from` picks the first call to fail, given how many are made. Returns the calls that did fail.
fn fail_each(scenario: Scenario, is_wanted: fn(&str) -> bool, from: fn(u32) -> u32) -> BTreeSet<String> {
    let (mut seen, mut failed, mut mishandled) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
    let mut runs = vec![(scenario.run(), scenario)];
    while !runs.is_empty() {
        let mut cases = Vec::new();
        for (run, scenario) in &runs {
            for (call, &count) in run.calls.iter().filter(|&(call, _)| is_wanted(call) && seen.insert(call.clone())) {
                cases.push((call.clone(), run.outcome.code, scenario.with(&format!("fail={call}:{}", from(count)))));
            }
        }
        runs = Vec::new();
        for (run, (call, usual, scenario)) in
            in_parallel(&cases, |(.., scenario)| scenario.run()).into_iter().zip(cases)
        {
            if run.struck.contains(&call) && failed.insert(call.clone()) && !run.handles(&call, usual, scenario.is_job)
            {
                let Outcome { code, stdout, stderr } = &run.outcome;
                mishandled.push(format!("{}: exit {code}\n{stdout}\n{stderr}", scenario.options));
            }
            runs.push((run, scenario));
        }
    }
    assert!(mishandled.is_empty(), "{}", mishandled.join("\n\n"));
    failed
}

#[track_caller]
fn assert_includes(failed: &BTreeSet<String>, calls: &str) {
    assert!(calls.split(' ').all(|call| failed.contains(call)), "{failed:?}");
}

#[test]
fn each_call_of_a_gemm_sweep_may_fail_from_the_start() {
    let scenario = Scenario::new("--cublaslt --fault numa-memory");
    assert_eq!(scenario.run().outcome.code, INCONCLUSIVE);
    let failed = fail_each(scenario, |_| true, |_| 1);
    assert_includes(&failed, "cuInit cuGraphLaunch cublasLtMatmul nvmlInit nvmlDeviceGetPowerUsage cuGetErrorString");
}

#[test]
fn each_call_of_a_gemm_sweep_may_fail_midway() {
    let failed = fail_each(Scenario::new("--cublaslt"), |call| !call.starts_with("nvml"), |count| count);
    assert_includes(&failed, "cuGraphUpload cuMemcpyDtoHAsync cuTensorMapEncodeTiled cublasLtMatmul");
}

#[test]
fn each_call_between_the_gpus_of_a_node_may_fail() {
    let is_for_links = |call: &str| call.starts_with("nccl") || call.starts_with("cuIpc");
    let failed = fail_each(Scenario::new("--gpus 3"), is_for_links, |_| 1);
    assert_includes(&failed, "ncclCommInitRankConfig ncclCommSplit ncclSend cuIpcOpenMemHandle");
}

/// A job measures its links first, so here the ranks are the first to meet each failure.
#[test]
fn each_call_of_a_job_on_a_fabric_may_fail() {
    let job = Scenario { is_job: true, ..Scenario::new("--gpus 2 --fabric") };
    let failed = fail_each(job, |call| !call.starts_with("nvml") || call.contains("Fabric"), |_| 1);
    assert_includes(&failed, "ncclGetUniqueId cuMemCreate cuMemRelease cuIpcGetMemHandle cuMemFree");
}

fn impatient(options: &str) -> Scenario {
    let config = TINY.replace("[gpu.links]", "deadline_s = 5\n[gpu.links]\nstart_s = 5");
    Scenario { config, ..Scenario::new(options) }
}

#[test]
fn a_call_that_never_returns_or_crashes_ends_the_run_at_its_deadline_but_nvml_does_not() {
    let cases = [
        ("", "stall=cuInit", 1, "hung while starting: no answer within 20 s"),
        ("", "stall=cuGraphLaunch", 1, "hung while being set up: no answer within 20 s"),
        ("", "stall=cuGraphUpload:4", 1, "no answer within 5 s (down GEMM"),
        ("", "abort=cuMemAlloc", 1, "the worker died (signal: 6"),
        ("", "stall=nvmlDeviceGetTemperature", INCONCLUSIVE, "NVML hung: no answer within 5 s"),
        ("", "abort=nvmlInit", INCONCLUSIVE, "NVML faulted: the worker died"),
        ("--gpus 2", "stall=ncclCommInitRankConfig", 1, "NCCL is not timed: rank 0, 1: no answer within 10 s"),
        ("--gpus 2", "stall=ncclSend", 1, "nccl links stopped at"),
    ];
    let runs = in_parallel(&cases, |(options, fault, ..)| impatient(options).with(fault).run());
    for (run, (_, fault, code, text)) in runs.into_iter().zip(cases) {
        assert!(run.reports(text), "{fault}: {}\n{}", run.outcome.stdout, run.outcome.stderr);
        run.outcome.exits(code);
    }
}

/// rstar aborts a communicator only when a rank is late inside NCCL.
#[test]
fn aborting_a_communicator_may_fail() {
    let mut machine = Machine::new("--gpus 2 --fault stall=ncclCommInitRankConfig").with_config(&impatient("").config);
    let mut late = machine.rank(1, "").stderr(Stdio::null()).spawn().unwrap();
    machine.change("--gpus 2 --fault fail=ncclCommAbort");
    let outcome = Outcome::from(machine.rank(0, "").output().unwrap());
    late.kill().and(late.wait()).unwrap();
    outcome.exits(2).says("not every rank arrived within 5 s, and then ncclCommAbort gave");
}
