//! Whole runs on GPUs whose true rates are known.

use serde_json::{Value, json};

use crate::harness::{Machine, SHORT, assert_within, items, number, rounds};

fn finds_planted(gpu: &str, precision: &str, gbps: f64, r_star: f64) -> Value {
    let bytes_per_weight = if precision == "fp8" { 1.0 } else { 0.53125 };
    let tflops = r_star * 2.0 / bytes_per_weight * gbps / 1e3;
    let machine = Machine::new(&format!("--gpu {gpu} --launch-us 3 --gbps {gbps} --tflops {tflops}"));
    let printed = machine
        .rstar(&format!("run emulated --kernel deepgemm --precision {precision} --out out --json"))
        .exits(0)
        .json();
    assert_eq!(printed, machine.result());

    let fit = &printed["fits"][0];
    assert_within(&fit["r_star"], r_star, 0.1);
    assert_within(&fit["tbps"], gbps / 1e3, 0.1);
    assert_within(&fit["tflops"], tflops, 0.1);
    assert_within(&fit["r_star_formula_device_clocks"], r_star, 0.01);
    assert!(number(&fit["interval"][0]) < r_star && r_star < number(&fit["interval"][1]), "{fit}");
    assert_eq!((&printed["origin"], &fit["refused"]), (&json!("emulated"), &json!([])));
    printed
}

#[test]
fn b200_with_r_star_40() {
    finds_planted("b200", "fp4-fp8", 6.0, 40.0);
}

#[test]
fn b200_with_r_star_150() {
    finds_planted("b200", "fp4-fp8", 3.0, 150.0);
}

#[test]
fn b200_in_fp8_with_r_star_70() {
    finds_planted("b200", "fp8", 5.0, 70.0);
}

#[test]
fn h100_with_r_star_90() {
    finds_planted("h100", "fp8", 5.0, 90.0);
}

#[test]
fn h100_with_r_star_150() {
    finds_planted("h100", "fp8", 3.0, 150.0);
}

#[test]
fn a_result_holds_every_point_and_what_it_takes_to_repeat_the_run() {
    let result = finds_planted("b200", "fp4-fp8", 4.0, 100.0);
    let fit = &result["fits"][0];
    assert_within(&fit["t0_us"], 2.0 * 3.0, 0.1);
    assert_within(&fit["r_star_formula"], 149.4, 0.001);
    assert_within(&fit["ep_min"], number(&fit["r_star"]) / 4.0, 1e-9);
    assert_within(&fit["ep_min_formula"], 37.35, 0.001);
    for text in ["/device/name", "/device/gpu/driver", "/build/nvcc", "/build/rstar", "/kernels/0/version", "/started"]
    {
        assert!(result.pointer(text).unwrap().as_str().is_some_and(|text| !text.is_empty()), "{text}");
    }
    assert_eq!((&result["schema"], &result["config"]["seed"]), (&json!(2), &json!(1)));

    assert_eq!(items(&result["points"]).len(), 24);
    for gemm in items(&result["points"]).iter().flat_map(|point| items(&point["gemms"])) {
        let (copies, rotated) = (number(&gemm["weight_copies"]), number(&gemm["rotated_bytes"]));
        assert!(rotated * (copies - 1.0) / copies >= 3.0 * number(&result["device"]["cache_bytes"]), "{gemm}");
        let samples: f64 = items(&gemm["rounds"]).iter().map(|round| number(&round["samples"])).sum();
        assert_eq!(items(&gemm["histogram_ns"]).iter().map(|bucket| number(&bucket[1])).sum::<f64>(), samples);
        assert!(items(&gemm["rounds"]).iter().all(|round| number(&round["launches_per_sample"]) % copies == 0.0));
    }
    let planted_mhz = 100.0 * 2.0 / 0.53125 * 4e3 / (4.0 * 16_384.0);
    rounds(&result).iter().for_each(|round| assert_within(&round["clock_mhz"], planted_mhz, 0.01));
}

#[test]
fn without_rotation_the_cache_flatters_and_the_fit_is_refused() {
    let config = include_str!("../../bench-configs/emulated.toml").replacen("[gpu]", "[gpu]\nrotate = false", 1);
    let machine = Machine::new("--gbps 4").with_config(&config);
    machine.sweep("").exits(3).says("weights_fit_l2");
    let result = machine.result();
    assert_eq!(
        (&result["fits"][0]["r_star"], &result["fits"][0]["refused"]),
        (&Value::Null, &json!(["weights_fit_l2"]))
    );
    let point = items(&result["points"]).iter().find(|point| point["experts"] == 4).unwrap();
    let gbps = 4.0 * 3.0 * 256.0 * 128.0 * 0.53125 / number(&point["time_us"]) / 1e3;
    assert!(gbps > 2.0 * 4.0, "{gbps} GB/s");
}

#[test]
fn a_threshold_under_hoppers_smallest_tile_is_only_an_upper_bound() {
    let machine = Machine::new("--gpu h100 --gbps 8 --tflops 0.592");
    machine.rstar("run emulated --kernel deepgemm --out out").exits(3).says("at most").says("tile_limited");
    let bound = number(&machine.result()["fits"][0]["r_star_upper_bound"]);
    assert!((37.0..80.0).contains(&bound), "{bound}");
}

#[test]
fn each_regime_and_the_production_tile_get_a_fit_of_their_own() {
    let machine = Machine::new("").with_config(&format!("{SHORT}production_tile = true"));
    machine.sweep("--regime burst,sustained").exits(0).says("burst, tuned tiles").says("emulated");
    let result = machine.result();
    let series: Vec<_> = items(&result["fits"]).iter().map(|fit| json!([fit["regime"], fit["tiles"]])).collect();
    assert_eq!(json!(series), json!([["sustained", "tuned"], ["sustained", "production"], ["burst", "tuned"]]));
    assert_within(&result["fits"][2]["r_star"], 99.6, 0.1);
    let held: Vec<_> = items(&result["points"]).iter().filter(|point| point["tiles"] == "production").collect();
    assert!(held.len() == 12 && held.iter().all(|point| point["gemms"][0]["tile"] == "256x128"));
    assert!(items(&result["fits"][1]["refused"]).contains(&json!("tile_limited")));
}
