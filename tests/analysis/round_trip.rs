//! Whatever `rstar fit` and `rstar export` write, rstar reads back unchanged. `tests/gpu/round_trip.rs` has the runs.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::Value;

use crate::support::{Folder, planted_lines};

/// Names that look like syntax, numbers or keys of the files that they end up in.
fn name() -> impl Strategy<Value = String> {
    let awkward =
        ["NaN", "1e999", "```", "“B200”", "a\\", "\"", "//", "rstar-profile", "hidden_size", "a\u{2028}b", "=1"];
    prop_oneof![prop::sample::select(awkward.to_vec()).prop_map(String::from), "x\\PC{0,12}"]
}

/// Usually 1, and otherwise anything in the range of powers of ten that a table's cells allow.
fn scale(powers: std::ops::RangeInclusive<i32>) -> impl Strategy<Value = f64> {
    prop_oneof![3 => Just(1.0), 1 => powers.prop_map(|power| 10f64.powi(power))]
}

prop_compose! {
    fn curve_table()(
        (device, kernel, precision) in (name(), name(), name()),
        (row_scale, expert_scale, time_scale) in (scale(-9..=8), scale(-9..=10), scale(-9..=7)),
        sharpness in prop_oneof![3 => Just(1.0), 1 => 0.0..1.2f64],
    ) -> String {
        let [device, kernel, precision] = [device, kernel, precision].map(|name| name.replace('"', "\"\""));
        let lines = planted_lines(|rows, experts, time| {
            let (rows, experts, time) = (rows * row_scale, experts * expert_scale, time.powf(sharpness) * time_scale);
            format!("{rows:e},{experts:e},{time:e},\"{device}\",\"{kernel}\",fp8")
        });
        format!("rows_per_expert,experts,time_us,device,kernel,precision\n{lines}1,1,1,a,b,\"{precision}\"\n")
    }
}

prop_compose! {
    fn link_table()(
        nodes in prop_oneof![1..64u32, 1..=1u32 << 20],
        (token_scale, time_scale) in (scale(-9..=8), scale(-9..=8)),
        fixed_cost in prop_oneof![Just(0.0), 0.0..50.0f64],
    ) -> String {
        let line = |tokens: f64| {
            let time = (fixed_cost + tokens) * time_scale;
            format!("{nodes},4096,{:e},8,256,{time:e},{time:e}\n", tokens * token_scale)
        };
        let header = "node_num,hidden_size,num_token,num_topk,num_experts,dispatch_avg_t_us,combine_avg_t_us";
        format!("{header}\n{}", [1.0, 16.0, 256.0, 4096.0].map(line).concat())
    }
}

#[test]
fn every_imported_result_and_profile_reads_back() {
    const CASES: u32 = 40;
    const PEAKS: &str = "--tbps 8 --tflops 4500 --link-gbps 900 --model deepseek-v3";
    let (results, profiles) = (Cell::new(0), Cell::new(0));
    let round_trip = |(curves, links): (String, String)| {
        let folder = Folder::with("curves.csv", curves);
        folder.write("links.csv", links);
        let fitted =
            folder.command("fit curves.csv links.csv --gpus-per-node 8 --model deepseek-v3 --json").output().unwrap();
        let exit = fitted.status.code().unwrap();
        if exit == 2 {
            return Ok(());
        }
        folder.write("result.json", &fitted.stdout);
        let written: Value = serde_json::from_slice(&fitted.stdout).unwrap();
        prop_assert_eq!(&folder.json_with_exit("fit result.json", exit), &written);
        results.set(results.get() + 1);
        if folder.command("export result.json --format profile --out profile.json").ok().is_ok() {
            let rows = |file: &str| folder.json(&format!("plan --profile {file} {PEAKS}"))["rows"].clone();
            prop_assert_eq!(rows("profile.json"), rows("result.json"));
            profiles.set(profiles.get() + 1);
        }
        Ok(())
    };
    let cases = std::env::var("RSTAR_FUZZ_CASES").map_or(CASES, |cases| cases.parse().unwrap());
    let config = Config { cases, rng_seed: RngSeed::Fixed(2304), failure_persistence: None, ..Config::default() };
    TestRunner::new(Config { max_shrink_iters: 16, ..config }).run(&(curve_table(), link_table()), round_trip).unwrap();
    assert!(results.get() >= cases * 3 / 4 && profiles.get() >= cases / 4, "{results:?} and {profiles:?} were written");
}
