//! Machines that are not what rstar hoped for.

use serde_json::Value;

use crate::harness::{Machine, Outcome, SHORT, TINY, assert_within, items, rounds};

#[test]
fn an_old_driver_is_told_the_version_needed() {
    Machine::new("--driver 12040").rstar("run").exits(2).says("CUDA up to 12.4").says("driver 580");
}

#[test]
fn a_broken_driver_is_an_error_even_for_auto() {
    let machine = Machine::new("--fault broken-driver");
    let outcome = machine.rstar("run --device auto").exits(2).says("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH");
    assert!(!outcome.stderr.contains("CPU"));
    machine.rstar("doctor").exits(2).says("sm_100f").says("does not start");
}

#[test]
fn what_a_gpu_cannot_do_names_the_fix() {
    Machine::new("--sms 120").rstar("run --kernel deepgemm").exits(2).says("RSTAR_SM_COUNTS=120");
    Machine::new("").rstar("run --device cuda:3").exits(2).says("sees 1 GPU");
    Machine::new("--gpu h100").rstar("run --precision fp4-fp8").exits(2).says("--precision fp8");
}

#[test]
fn nvml_samples_the_gpu_that_cuda_runs_on() {
    let machine = Machine::new("--gpus 3").with_config(SHORT);
    let output = machine.command("run sweep.toml --out out").env("CUDA_VISIBLE_DEVICES", "2").output().unwrap();
    Outcome::from(output).exits(0);
    // The emulated GPUs are at 40 °C plus their index.
    assert!(rounds(&machine.result()).iter().all(|round| round["temperature_c"] == 42));
}

#[test]
fn an_unlisted_gpu_or_a_slice_is_measured_without_a_formula() {
    for name in ["NVIDIA,B200X", "NVIDIA,B200,MIG,1g.23gb"] {
        let machine = Machine::new(&format!("--name {name}")).with_config(SHORT);
        machine.sweep("").exits(0).says("no formula");
        let fit = machine.result()["fits"][0].take();
        assert_within(&fit["r_star"], 99.6, 0.1);
        assert_eq!(fit["r_star_formula"], Value::Null);
    }
}

#[test]
fn points_that_do_not_fit_in_memory_are_named_and_left_out() {
    let machine = Machine::new("--memory-mb 36").with_config(&SHORT.replace("128, 512]", "128, 512, 65536]"));
    machine.sweep("").exits(0).says("left out: 2×65536, 4×65536");
    assert_eq!(items(&machine.result()["points"]).len(), 12);
}

#[test]
fn a_sweep_is_cut_to_the_memory_that_is_free_and_a_resumed_run_keeps_its_points() {
    let config = TINY.replace("rows = [1]", "rows = [1, 131072]").replace("tokens = [1]", "tokens = [1, 8192]");
    let mut machine = Machine::new("--gpus 2 --memory-mb 200 --fault held-memory=160").with_config(&config);
    let dropped = ["left out: 1×131072", "exchanges of [8192] tokens do not fit"];
    machine.sweep("--dry-run").exits(0).says(dropped[0]);
    assert!(machine.sweep("--dry-run --json").json()["warnings"].to_string().contains(dropped[1]));
    let stderr = machine.sweep("").exits(3).stderr;
    assert!(dropped.iter().all(|note| stderr.split_once("Sweeping").unwrap().0.contains(note)), "{stderr}");

    let result = machine.result();
    machine.change("--gpus 2 --memory-mb 200");
    machine.sweep("--resume").exits(3).says(dropped[0]);
    assert_eq!((&machine.result()["points"], items(&result["points"]).len()), (&result["points"], 1));
    assert_eq!(items(&machine.sweep("--dry-run --json").json()["points"]).len(), 2);
}

#[test]
fn a_named_model_is_timed_in_its_checkpoints_precision_or_not_at_all() {
    let dry_run =
        |gpu: &str, flags: &str| Machine::new(&format!("--gpu {gpu}")).rstar(&format!("run --dry-run --json {flags}"));
    for (gpu, flags, precision) in [
        ("b200", "", "fp4-fp8"),
        ("h100", "", "fp8"),
        ("b200", "--model deepseek-v3", "fp8"),
        ("h100", "--model qwen3-235b", "bf16"),
        ("h100", "--model qwen3-235b --precision fp8", "fp8"),
    ] {
        assert_eq!(dry_run(gpu, flags).exits(0).json()["precision"], precision, "{gpu} {flags}");
    }
    for (gpu, flags, own, other) in [
        ("h100", "--model deepseek-v4-pro", "fp4-fp8", "fp8 or bf16"),
        ("b200", "--model kimi-k2.5", "int4-bf16", "fp4-fp8 or"),
        ("h100", "--model qwen3-235b --kernel native", "bf16", "fp8"),
        ("h100", "--model deepseek-v3 --device cpu", "fp8", "f32"),
    ] {
        let refusal = dry_run(gpu, flags).exits(2).says(&format!("are in {own}"));
        refusal.says(&format!("--precision {other}")).says("--adapter");
    }
}
