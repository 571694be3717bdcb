//! The warnings about a slow kernel and a busy host.

use std::process::Command;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::runs::{Planted, USUAL, fitted, usual_run};
use crate::samples::RUN_RESULT;
use crate::support::{Folder, items, number, skip};

/// Each warning, up to the consequence that it draws.
fn findings(run: &Value) -> Vec<&str> {
    items(&run["warnings"]).iter().map(|warning| warning.as_str().unwrap().split(", so ").next().unwrap()).collect()
}

/// The probes reach 7.08 TB/s and 4,000 TFLOP/s, and native takes 1.1 × DeepGEMM's time.
#[test]
fn each_gpu_kernel_under_half_of_a_ceiling_is_named_once() {
    assert_eq!(findings(&usual_run()), [""; 0]);
    let one_slow = fitted(&Planted { tflops: 2100.0, ..USUAL }.run(0));
    assert_eq!(findings(&one_slow), ["kernel native reaches only 47% of the arithmetic ceiling"]);
    assert_eq!(fitted(&one_slow), one_slow);

    let mut both_slow = Planted { tbps: 3.0, tflops: 1020.0, ..USUAL }.run(0);
    // So low a plateau gives no fit, and thus no fixed cost to take off.
    let expected = [
        "kernel deepgemm reaches only 41% of the read ceiling and 25% of the arithmetic ceiling",
        "kernel native reaches only 37% of the read ceiling and 23% of the arithmetic ceiling",
    ];
    assert_eq!(findings(&fitted(&both_slow)), expected);

    // A sweep that stops below the knee says nothing about arithmetic.
    both_slow["points"].as_array_mut().unwrap().retain(|point| number(&point["rows_per_expert"]) <= 128.0);
    assert_eq!(findings(&fitted(&both_slow))[0], "kernel deepgemm reaches only 41% of the read ceiling");
}

/// The planted CPU run, whose threads waited for `core_wait_share` of the time. Its ceilings are `headroom` times its
/// own bandwidth and arithmetic rate.
fn cpu_run(core_wait_share: f64, headroom: [f64; 2]) -> Value {
    let mut run = RUN_RESULT.clone();
    for gemm in run["points"].as_array_mut().unwrap().iter_mut().flat_map(|it| it["gemms"].as_array_mut().unwrap()) {
        gemm["rounds"][0]["core_wait_share"] = json!(core_wait_share);
    }
    let [tbps, tflops] = ["tbps", "tflops"].map(|rate| number(&run["fits"][0][rate]));
    (run["ceilings"], run["warnings"]) =
        (json!({ "tbps": headroom[0] * tbps, "tflops": headroom[1] * tflops }), json!([]));
    fitted(&run)
}

#[test]
fn a_cpu_kernel_under_half_of_its_ceiling_is_named() {
    assert_eq!(findings(&cpu_run(0.0, [1.2, 1.2])), [""; 0]);
    assert_eq!(findings(&cpu_run(0.0, [1.2, 3.0])), ["kernel simd reaches only 33% of the arithmetic ceiling"]);
}

#[test]
fn a_busy_host_is_named_in_a_warning_and_first_in_a_refusal() {
    let refused = |run: &Value| run["fits"][0]["refused"].clone();
    let (idle, busy) = (cpu_run(0.05, [0.8, 0.8]), cpu_run(0.4, [0.8, 0.8]));
    assert_eq!((refused(&idle), findings(&idle).len()), (json!(["faster_than_peak", "fit_above_peak"]), 0));
    assert_eq!(refused(&busy), json!(["host_busy", "faster_than_peak", "fit_above_peak"]));
    let text = Folder::with("result.json", busy.to_string()).run("fit result.json", 3).stdout;
    assert!(String::from_utf8(text).unwrap().contains("No r* (host_busy)"));

    // Medians can hide the load, and then the fit stands.
    let unharmed = cpu_run(0.4, [1.2, 1.2]);
    let expected = "the host was busy: other work kept rstar's threads off their cores for 40% of the time";
    assert_eq!((refused(&unharmed), findings(&unharmed)), (json!([]), vec![expected]));
}

/// Threads and processes that it starts afterwards inherit its core.
fn pin_this_thread() {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
    let core = field("Cpus_allowed_list:").split([',', '-']).next().unwrap();
    let pinned = Command::new("taskset").args(["--cpu-list", "--pid", core, field("Pid:")]).output();
    assert!(pinned.unwrap().status.success());
}

/// More load only raises the wait, so a busy machine cannot fail this.
#[test]
fn a_real_run_that_shares_its_core_says_that_the_host_was_busy() {
    if !fs::exists("/proc/thread-self/schedstat").unwrap() {
        return skip("a run on a busy host", "this Linux keeps no scheduler statistics");
    }
    const CONFIG: &str = "[cpu]\nexpert_size = { hidden = 128, intermediate = 64 }\nexperts = [1]\nrows = [8]\nrounds = 1\n\
                  heat_ms = 0\nsettle_ms = 0\npoint_ms = 100\nsample_ms = 20\nrotate = false\n";
    let beside_a_spinning_thread = || {
        pin_this_thread();
        let run = thread::spawn(|| Folder::with("one.toml", CONFIG).json_with_exit("run one.toml --device cpu", 3));
        while !run.is_finished() {}
        run.join().unwrap()
    };
    let run = thread::spawn(beside_a_spinning_thread).join().unwrap();
    assert!(run["warnings"].to_string().contains("the host was busy"), "{}", run["warnings"]);
    // It is refused for its config, which the load cannot explain.
    assert!(!run["fits"][0]["refused"].to_string().contains("host_busy"), "{}", run["fits"][0]);
}
