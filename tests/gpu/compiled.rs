//! DeepGEMM as it is deployed. These compile it with the real NVRTC, and run the cubins on the emulator.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Machine, Outcome, SHORT, TINY, assert_within, items};

pub const NVRTC: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/.toolchain/nvrtc/lib/libnvrtc.so.13");
pub const SHARED_CACHE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/kernels");

pub fn rstar(machine: &Machine, nvrtc: &str, cache: &str, arguments: &str) -> Outcome {
    machine.command(arguments).env("RSTAR_NVRTC", nvrtc).env("RSTAR_CACHE_DIR", cache).output().unwrap().into()
}

/// `doctor` runs the tile on ragged and empty experts, in each precision that has it.
#[track_caller]
fn assert_right(options: &str, arguments: &str, precisions: usize) {
    let report = rstar(&Machine::new(options), NVRTC, SHARED_CACHE, &format!("doctor --json {arguments}"));
    let report = report.exits(0).says("NVRTC 13.0 compiles DeepGEMM").json();
    let failures = Vec::from_iter(items(&report["devices"][0]["checks"]).iter().map(|check| &check["failure"]));
    assert_eq!(failures, vec![&Value::Null; precisions]);
}

#[test]
fn blackwell_is_right_in_both_layouts_and_every_precision() {
    assert_right("--gpu b200", "--tile 16x128-masked", 4);
    assert_right("--gpu b200", "--tile 256x128-psum", 4);
}

#[test]
fn hopper_is_right_in_both_layouts_with_each_multicast_and_output_swizzle() {
    for tile in [
        "16x128-masked",
        "64x192-mw-masked",
        "128x112-mt-masked",
        "128x160-mw-psum",
        "64x160-mt-masked",
        "128x256-psum",
    ] {
        assert_right("--gpu h100", &format!("--tile {tile}"), 1);
    }
}

#[test]
fn both_layouts_are_right_in_other_orders_of_completion() {
    for order in ["math-first", "reversed", "starve=0", "starve=1"] {
        assert_right(&format!("--gpu b200 --order {order}"), "--precision fp8 --tile 16x128-masked", 1);
        assert_right(&format!("--gpu b200 --order {order}"), "--precision fp8 --tile 256x128-psum", 1);
    }
    for order in ["reversed", "starve=0", "starve=1", "starve=2"] {
        assert_right(&format!("--gpu h100 --order {order}"), "--tile 128x112-mt-masked", 1);
        assert_right(&format!("--gpu h100 --order {order}"), "--tile 128x160-mw-psum", 1);
    }
}

#[test]
fn a_tile_is_right_at_a_real_sm_count() {
    assert_right("--gpu b200 --sms 148", "--precision fp4-fp8 --tile 16x128-masked", 1);
    assert_right("--gpu h100 --sms 78", "--tile 64x144-masked", 1);
}

fn last_round_s(result: &Value) -> Option<f64> {
    let gemms = items(&result["points"]).iter().flat_map(|point| items(&point["gemms"]));
    gemms.flat_map(|gemm| items(&gemm["rounds"])).filter_map(|round| round["at_s"].as_f64()).reduce(f64::max)
}

#[test]
fn a_run_compiles_once_times_productions_tile_says_how_and_replays_without_nvrtc() {
    // No build has DeepGEMM for 6 SMs.
    let machine = Machine::new("--sms 6").with_config(&TINY.replace("rows = [1]", "rows = [1, 300]"));
    let run = |out| rstar(&machine, NVRTC, "cache", &format!("run sweep.toml --kernel deepgemm --out {out}")).exits(3);
    run("out").says("compiling kernels").says("by NVRTC 13.0; masked and psum layouts; dependent launch on");
    let result = machine.result();
    // Rounds are stamped from the start of the run, so they include the seconds of compiling that the duration omits.
    assert!(result["duration_s"].as_f64() < last_round_s(&result), "{}", result["duration_s"]);
    let production = items(&result["points"]).iter().filter(|point| point["tiles"] == "production");
    assert_eq!(Vec::from_iter(production.map(|point| &point["gemms"][0]["tile"])), ["256x128-masked", "256x128-psum"]);
    let kernel = &result["kernels"][0];
    assert_eq!(
        json!([kernel["compiled_shape"], kernel["compiler"], kernel["dependent_launch"]]),
        json!([true, "NVRTC 13.0", true])
    );
    assert!(!items(&kernel["shortlists"]).is_empty());
    assert!(!run("again").stderr.contains("compiling"));

    fs::remove_file(machine.path("out/result.json")).unwrap();
    rstar(&machine, "absent.so", "empty", "run --replay --out out").exits(3);
    assert_eq!(machine.result()["points"], result["points"]);
}

#[test]
fn without_nvrtc_or_with_no_jit_the_embedded_kernel_runs_and_the_result_says_so() {
    for (nvrtc, flag, warns) in [("absent.so", "", true), (NVRTC, "--no-jit", false)] {
        let machine = Machine::new("").with_config(TINY);
        let run = rstar(&machine, nvrtc, "cache", &format!("run sweep.toml --kernel deepgemm --out out {flag}"));
        let run = run.exits(3).says("; contiguous layout; dependent launch on");
        assert_eq!(
            run.stderr.contains("NVRTC does not load (RSTAR_NVRTC: absent.so: cannot open"),
            warns,
            "{}",
            run.stderr
        );
        assert_eq!(machine.result()["kernels"][0]["compiled_shape"], false);
        assert!(!machine.path("cache").exists());
    }
}

/// Without a gate both GEMMs have one shape, and each expert count and tile is one kernel to compile.
#[test]
fn the_compiled_deepgemm_recovers_a_planted_r_star() {
    let model = r#"{"model_type": "ungated", "num_local_experts": 4, "num_experts_per_tok": 2, "hidden_size": 256,
                    "intermediate_size": 256, "num_hidden_layers": 1, "mlp_hidden_act": "relu2"}"#;
    let config = SHORT.replace("[16, 64, 128]", "[64, 128]");
    let machine = Machine::new("--gbps 4 --tflops 1.6").with_config(&config);
    fs::write(machine.path("config.json"), model).unwrap();
    let arguments = "run sweep.toml --kernel deepgemm --model config.json --out out --json";
    let result = rstar(&machine, NVRTC, SHARED_CACHE, arguments).exits(0).json();
    assert_eq!(json!([result["kernels"][0]["compiler"], result["fits"][0]["tiles"]]), json!(["NVRTC 13.0", "tuned"]));
    assert_within(&result["fits"][0]["r_star"], 0.53125 / 2.0 * 1600.0 / 4.0, 0.1);
}
