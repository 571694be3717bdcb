//! `rstar qualify` finds each planted violation of a timing assumption, and nothing on a sound GPU.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::{Machine, Outcome, TINY, assert_within, in_parallel, items, number, wait_until};

/// The `emulated` config with fewer points.
const CONFIG: &str = "[gpu]
expert_size = { hidden = 256, intermediate = 128 }
experts = [1, 2]
rows = [1, 4, 8, 32, 128, 640]
token_tiles = [16, 64]
rounds = 2
ranking_rounds = 0
heat_ms = 50
settle_ms = 0
point_ms = 5
";

fn check<'a>(found: &'a Value, name: &str) -> &'a Value {
    items(&found["checks"]).iter().find(|check| check["name"] == name).unwrap_or_else(|| panic!("no check {name}"))
}

fn with_verdict<'a>(found: &'a Value, verdict: &str) -> Vec<&'a str> {
    let checks = items(&found["checks"]).iter().filter(|check| check["verdict"] == verdict);
    checks.map(|check| check["name"].as_str().unwrap()).collect()
}

fn qualify(options: &str, config: &str, arguments: &str, code: i32) -> (Machine, Value) {
    let machine = Machine::new(options).with_config(config);
    let found = machine.rstar(&format!("qualify sweep.toml --out out --json {arguments}")).exits(code).json();
    (machine, found)
}

#[test]
fn a_sound_gpu_passes_and_leaves_a_folder_to_publish() {
    let (machine, found) = qualify("--gpu h100", CONFIG, "--precision fp8", 0);
    assert_eq!((&found["origin"], &found["partial"]), (&"emulated".into(), &false.into()));
    let passed = with_verdict(&found, "pass");
    for name in [
        "doctor",
        "r_star_repeatability",
        "settling",
        "settling_60_ms",
        "rotation",
        "nvml_clock",
        "timer",
        "settled_clock",
        "busy_share",
        "operands",
    ] {
        assert!(passed.contains(&name), "{}", check(&found, name));
    }
    for name in ["native_slowest", "native_mean", "native_read", "native_matrix", "sweep_time", "checking_time"] {
        assert!(check(&found, name)["verdict"] == "skipped" && number(&check(&found, name)["figure"]) > 0.0, "{name}");
    }
    assert!(number(&check(&found, "layer_prediction")["figure"]).abs() < 5.0, "{found}");
    assert!(["links_over_nccl", "links_of_ceiling"].iter().all(|name| check(&found, name)["figure"].is_null()));

    let files = walkdir::WalkDir::new(machine.path("out")).into_iter().flatten();
    for file in files.filter(|entry| entry.file_type().is_file()) {
        let text = fs::read_to_string(file.path()).unwrap();
        assert!(!text.contains("GPU-") && !text.contains(env!("CARGO_MANIFEST_DIR")), "{file:?}");
    }
    let stored = fs::read(machine.path("out/qualification.json")).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&stored).unwrap()["r_stars"], found["r_stars"]);
    assert_eq!(machine.result()["fits"][0]["r_star"], found["r_stars"][1]);
    machine.rstar("report out out/runs/sweep-3 --out edition").exits(0);
    machine.rstar("qualify sweep.toml --out out").exits(2).says("is not empty");
}

#[test]
fn a_clock_that_sinks_over_seconds_is_found_and_does_not_fool_the_sweep() {
    let (machine, found) = qualify("--fault sinking-clock=20:1000", CONFIG, "--precision fp4-fp8 --kernel deepgemm", 0);
    let error = |name| number(&check(&found, name)["figure"]);
    assert!(check(&found, "settling_60_ms")["verdict"] == "note" && error("settling_60_ms") < -3.0, "{found}");
    for name in ["settling", "settled_clock", "busy_share"] {
        assert_eq!(check(&found, name)["verdict"], "pass", "{}", check(&found, name));
    }
    // The planted rate is 1.5 TFLOP/s at the highest clock, and a fifth less under full load.
    assert_within(&machine.result()["fits"][0]["tflops"], 1.2, 0.05);
}

#[test]
fn it_goes_on_after_failures_and_names_each_false_assumption() {
    let faults = "--gpu h100 --fault sticky-cache --fault nvml-clock --fault wrong-output=native";
    let (_, found) = qualify(faults, CONFIG, "--precision fp8", 1);
    let failed = with_verdict(&found, "fail");
    assert!(["doctor", "run_failures", "rotation", "nvml_clock"].iter().all(|name| failed.contains(name)), "{found}");
    assert_within(&check(&found, "nvml_clock")["figure"], 100.0 / 9.0, 0.05);
    assert_eq!(check(&found, "replay_gaps")["verdict"], "pass");
}

fn outcomes(found: &Value) -> Vec<&str> {
    items(&found["stages"]).iter().map(|stage| stage["outcome"].as_str().unwrap()).collect()
}

#[test]
fn a_host_too_slow_to_keep_the_gpu_busy_is_found() {
    let (_, found) = qualify("--gpu h100 --host-us 20000", CONFIG, "--precision fp8 --kernel deepgemm", 1);
    assert_eq!(check(&found, "busy_share")["verdict"], "fail", "{found}");
}

#[test]
fn a_kernel_that_hangs_is_dropped_after_two_tries_and_costs_no_r_star() {
    let config = format!("{CONFIG}deadline_s = 10");
    let (machine, found) = qualify("--gpu h100 --fault hang=native --log launches", &config, "--precision fp8", 1);
    assert!(outcomes(&found).iter().all(|outcome| *outcome == "finished"), "{found}");
    items(&found["r_stars"]).iter().for_each(|r_star| assert_within(r_star, 120.0, 0.1));
    let launches = fs::read_to_string(machine.path("launches")).unwrap();
    assert_eq!(launches.lines().filter(|launch| launch.contains("\"native_")).count(), 2);
    let failures = machine.result()["failures"].take();
    assert_eq!(Vec::from_iter(items(&failures).iter().map(|failure| &failure["kind"])), ["hang", "dropped"]);
}

#[test]
fn the_reference_kernels_r_star_is_on_disk_before_another_kernel_is_launched() {
    let machine = Machine::new("--gpu h100 --cublaslt --fault hang=native --log launches --calls calls");
    let machine = machine.with_config(&format!("{CONFIG}deadline_s = 600"));
    let mut run =
        machine.command("qualify sweep.toml --out out --precision fp8").stderr(Stdio::null()).spawn().unwrap();
    let launches = || fs::read_to_string(machine.path("launches")).unwrap_or_default();
    wait_until("native is launched", || launches().contains("\"native_"));
    run.kill().and(run.wait()).unwrap();
    assert_eq!(machine.result()["fits"][0]["kernel"], "deepgemm");
    assert_within(&machine.result()["fits"][0]["r_star"], 120.0, 0.1);
    assert!(!launches().contains("\"matrix_") && machine.calls().iter().all(|(call, _)| call != "cublasLtMatmul"));
}

/// The hang outlasts any `--within`, and a run that ignored that would outlast the test.
#[test]
fn within_is_a_deadline_even_for_a_stage_that_hangs() {
    let (started, config) = (Instant::now(), format!("{CONFIG}deadline_s = 3600"));
    let (machine, found) = qualify("--gpu h100 --fault hang=native", &config, "--precision fp8 --within 60", 3);
    assert!(number(&found["duration_s"]) < 60.0 && started.elapsed() < Duration::from_secs(120));
    let outcomes = outcomes(&found);
    assert_eq!((outcomes[0], outcomes[outcomes.len() - 1]), ("finished", "skipped"));
    assert_eq!(outcomes.iter().filter(|outcome| **outcome == "cut_short").count(), 1, "{outcomes:?}");
    assert_eq!(json!([found["partial"], check(&found, "doctor")["verdict"]]), json!([true, "skipped"]));
    assert_within(&found["r_stars"][0], 120.0, 0.1);
    assert_eq!(machine.result()["fits"][0]["r_star"], found["r_stars"][0]);
    wait_until("no worker is left", || machine.processes().is_empty());
}

#[test]
fn a_second_timer_must_agree_within_three_percent() {
    const FOREIGN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/adapters/foreign");
    // A program stands in for PyTorch, and reports a bandwidth. The emulated GPU has 4 GB/s.
    let cases = [(FOREIGN, "4", "pass"), (FOREIGN, "3.8", "fail"), ("absent", "4", "skipped")];
    in_parallel(&cases, |&(python, gbps, verdict)| {
        let machine = Machine::new("--gpu a100 --cublaslt").with_config(TINY);
        let mut command = machine.command("qualify sweep.toml --out out --json");
        let found =
            Outcome::from(command.envs([("RSTAR_PYTHON", python), ("PLANTED_GBPS", gbps)]).output().unwrap()).json();
        assert_eq!(check(&found, "pytorch_timer")["verdict"], verdict, "{}", check(&found, "pytorch_timer"));
    });
}

#[test]
fn what_cannot_start_is_refused_and_leaves_no_folder() {
    let cases = [
        ("", "--device cpu", "one GPU"),
        ("", "--kernel x", "no such kernel"),
        ("--fault broken-driver", "", "driver"),
    ];
    in_parallel(&cases, |(options, arguments, cause)| {
        let machine = Machine::new(options).with_config(TINY);
        machine.rstar(&format!("qualify sweep.toml --out out {arguments}")).exits(2).says(cause);
        assert!(!machine.path("out").exists());
    });
}
