//! Kernel outputs. `rstar doctor` runs each variant on ragged and empty experts, against the f64 reference.

use serde_json::Value;

use crate::harness::{Machine, items};

fn failures(options: &str, arguments: &str, code: i32) -> Vec<Value> {
    let report = Machine::new(options).rstar(&format!("doctor --json {arguments}")).exits(code).json();
    items(&report["devices"][0]["checks"]).iter().map(|check| check["failure"].clone()).collect()
}

#[test]
fn every_blackwell_tile_is_right_in_any_order_of_completion() {
    for order in ["copies-first", "math-first", "reversed"] {
        assert_eq!(failures(&format!("--gpu b200 --order {order}"), "", 0), vec![Value::Null; 16]);
    }
}

#[test]
fn every_hopper_tile_is_right_in_any_order_of_completion() {
    for order in ["copies-first", "math-first", "reversed"] {
        assert_eq!(failures(&format!("--gpu h100 --order {order}"), "", 0), vec![Value::Null; 5]);
    }
}

#[test]
fn one_tile_is_right_at_each_real_sm_count() {
    for sms in [148, 152] {
        assert_eq!(failures(&format!("--gpu b200 --sms {sms}"), "--tile 32x128", 0), vec![Value::Null; 2]);
    }
    for sms in [78, 114, 132] {
        assert_eq!(failures(&format!("--gpu h100 --sms {sms}"), "--tile 128x192-mw", 0), [Value::Null]);
    }
}

#[test]
fn a_wrong_swizzle_or_descriptor_in_the_emulator_fails_every_tile() {
    for (gpu, variants) in [("b200", 16), ("h100", 5)] {
        for fault in ["swizzle", "descriptor-offsets"] {
            let failures = failures(&format!("--gpu {gpu} --fault {fault}"), "", 1);
            assert!(failures.len() == variants && !failures.contains(&Value::Null), "{gpu} {fault}: {failures:?}");
        }
    }
}

#[test]
fn a_wrong_scale_column_in_the_emulator_fails_every_blackwell_tile() {
    assert_eq!(failures("--fault scale-column", "", 1), vec!["wrong_output"; 16]);
}

#[test]
fn a_shape_that_needs_padding_is_padded_and_says_so() {
    let config = "[gpu]\nexpert_size = { hidden = 360, intermediate = 88 }\nexperts = [3]\nrows = [21]\n\
                  token_tiles = [64]\nrounds = 1\nheat_ms = 0\nsettle_ms = 0";
    for (gpu, padded) in [("b200", "512×128"), ("h100", "384×128")] {
        let machine = Machine::new(&format!("--gpu {gpu}")).with_config(config);
        machine.sweep("").exits(3).says(&format!("the down GEMM is padded from 360×88 to {padded}"));
        let result = machine.result();
        assert_eq!((items(&result["points"]).len(), items(&result["failures"]).len()), (1, 0));
    }
}
