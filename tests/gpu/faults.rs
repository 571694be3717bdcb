//! One bad kernel variant, or a disturbed GPU, must neither stop a run nor slip into its figures.

use serde_json::{Value, json};

use crate::harness::{Machine, SHORT, TILE_16, TILE_64, TINY, assert_within, items, rounds};

fn survives(fault: &str, tile: &str, kind: &str) {
    let machine = Machine::new(&format!("--fault {fault}")).with_config(&format!("{SHORT}deadline_s = 10"));
    machine.sweep("").exits(1).says(&format!("FAILED: deepgemm {tile}"));
    let result = machine.result();
    let failures: Vec<_> =
        items(&result["failures"]).iter().map(|failure| json!([failure["tile"], failure["kind"]])).collect();
    assert_eq!(failures, [json!([tile, kind])]);
    assert_eq!(rounds(&result).len(), 12 * 2 * 2);
    assert!(items(&result["points"]).iter().flat_map(|point| items(&point["gemms"])).all(|gemm| gemm["tile"] != tile));
    assert_within(&result["fits"][0]["r_star"], 99.6, 0.1);
    assert_eq!(machine.processes(), [0; 0]);
}

#[test]
fn a_variant_with_wrong_output_is_failed_and_the_others_finish() {
    survives(&format!("wrong-output={TILE_16}"), "16x128", "wrong_output");
}

#[test]
fn a_variant_that_faults_is_failed_and_the_others_finish() {
    survives(&format!("crash={TILE_64}"), "64x128", "fault");
}

#[test]
fn a_variant_that_hangs_is_failed_and_the_others_finish() {
    survives(&format!("hang={TILE_16}"), "16x128", "hang");
}

#[test]
fn a_variant_that_faults_after_it_was_chosen_is_replaced() {
    survives(&format!("replay-crash={TILE_16}"), "16x128", "fault");
}

#[test]
fn when_every_variant_fails_there_is_a_result_without_points() {
    let machine = Machine::new("--fault crash=sm100_fp8").with_config(SHORT);
    machine.sweep("").exits(1);
    let result = machine.result();
    assert_eq!((items(&result["failures"]).len(), &result["points"]), (3, &json!([])));
    assert_eq!(result["fits"][0]["refused"], json!(["too_few_points"]));
}

fn refused_for(fault: &str, reason: &str) -> Value {
    let machine = Machine::new(&format!("--fault {fault}")).with_config(SHORT);
    machine.sweep("").exits(3).says(reason);
    let result = machine.result();
    assert_eq!((&result["fits"][0]["refused"][0], &result["fits"][0]["r_star"]), (&json!(reason), &Value::Null));
    assert_eq!(items(&result["points"]).len(), 12);
    result
}

#[test]
fn another_tenant_makes_the_run_inconclusive() {
    let tenants = refused_for("tenant", "gpu_shared")["tenants"].take();
    assert_eq!(json!([tenants[0]["seen"], tenants[1]["seen"]]), json!(["before", "after"]));
}

#[test]
fn memory_that_a_grace_host_keeps_is_no_tenant_unless_a_process_holds_it() {
    let mut machine = Machine::new("--fault numa-memory").with_config(TINY);
    assert_eq!(machine.sweep("--json").exits(3).json()["tenants"], json!([]));
    machine.change("--fault numa-memory --fault tenant");
    let tenant = machine.rstar("doctor --only links --json").exits(0).json()["devices"][0]["tenant"].take();
    assert_eq!(tenant["memory_bytes"], 20_000_000_000_u64);
}

#[test]
fn events_that_disagree_with_the_host_clock_are_refused() {
    assert!(items(&refused_for("timer", "timer_mismatch")["fits"][0]["refused"]).contains(&json!("faster_than_peak")));
}

#[test]
fn throttled_samples_are_labelled_and_kept() {
    let machine = Machine::new("--fault throttle").with_config(SHORT);
    machine.sweep("").exits(0).says("samples throttled (board_limit, sw_power_cap)");
    // The average over a second still reads 500 W.
    machine.rstar("fit out").exits(0).says(", 1000 W");
    assert!(rounds(&machine.result()).iter().all(|round| round["throttled_samples"] == round["samples"]));
}

#[test]
fn a_run_goes_on_without_nvml_and_says_what_it_cannot_see() {
    for fault in ["no-nvml", "nvml-refuses"] {
        let machine = Machine::new(&format!("--fault {fault}")).with_config(SHORT);
        machine.sweep("").exits(0).says("NVML gives no readings");
        assert!(rounds(&machine.result()).iter().all(|round| round["power_w"].is_null()));
    }
}

#[test]
fn a_gpu_that_rstar_itself_restarted_has_no_tenant() {
    let machine = Machine::new("--fault cold-start").with_config(TINY);
    assert_eq!(machine.sweep("--json").exits(3).json()["tenants"], json!([]));
}

#[test]
fn a_user_can_overrule_the_tenant_check_on_the_record() {
    let machine = Machine::new("--fault tenant").with_config(SHORT);
    machine.sweep("--ignore-tenants").exits(0);
    let result = machine.result();
    assert_within(&result["fits"][0]["r_star"], 99.6, 0.1);
    assert_eq!((&result["config"]["ignore_tenants"], items(&result["ignored_tenants"]).len()), (&json!(true), 2));
    machine.rstar("fit out").exits(0).says("overruled");
}

#[test]
fn memory_that_is_slow_to_come_back_from_rstars_own_worker_is_no_tenant() {
    let machine = Machine::new("--fault slow-free=20").with_config(TINY);
    assert_eq!(machine.sweep("--json").exits(3).json()["tenants"], json!([]));
}

#[test]
fn a_tenant_that_comes_during_the_run_is_still_seen() {
    let machine =
        Machine::new("--fault late-tenant=0").with_config(&TINY.replace("[gpu.links]", "deadline_s = 5\n[gpu.links]"));
    assert_eq!(machine.sweep("--json").exits(3).json()["tenants"][0]["seen"], "after");
}
