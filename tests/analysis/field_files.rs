//! `rstar fit` on the kinds of file that people have, with the faults that real ones have.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::runs::{Planted, USUAL};
use crate::support::{
    Folder, MOE_HEADER, assert_near, items, moe_lines, nccl_table, number, plain_table, planted_lines, planted_time,
    with_reference_data,
};

const B200: &str = "--gpu b200 --rotated";
/// For a table that gives neither its shape nor its precision.
const SIZED: &str = "--gpu b200 --rotated --model deepseek-v4.1-flash";
const H100: &str = "--gpu h100 --precision fp8 --model made-up/shape.json";
const HEADER: &str = "rows_per_expert,experts,time_us";

/// A scratch folder in which `made-up` holds the samples.
fn folder() -> Folder {
    let folder = Folder::new();
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/timings");
    std::os::unix::fs::symlink(samples, folder.path("made-up")).unwrap();
    folder
}

fn sample(name: &str) -> String {
    fs::read_to_string(folder().path(&format!("made-up/{name}"))).unwrap()
}

fn fit(name: &str, flags: &str) -> Value {
    folder().json(&format!("fit made-up/{name} {flags}"))
}

fn fit_text(table: impl AsRef<[u8]>, flags: &str, exit: i32) -> Value {
    let folder = folder();
    folder.write("table", table);
    folder.json_with_exit(&format!("fit table {flags}"), exit)
}

fn each(entries: &Value, key: &str) -> Value {
    items(entries).iter().map(|entry| entry[key].clone()).collect()
}

#[track_caller]
fn assert_noted(result: &Value, note: &str) {
    assert!(result["warnings"].to_string().contains(note), "no `{note}` in {}", result["warnings"]);
}

/// Each link's GPUs, nodes, α and β.
#[track_caller]
fn assert_links(result: &Value, expected: &[(u32, Option<u32>, f64, f64)]) {
    assert_eq!(items(&result["links"]).len(), expected.len(), "{}", result["links"]);
    for (link, &(gpus, nodes, alpha, beta)) in items(&result["links"]).iter().zip(expected) {
        assert_eq!(json!([link["gpus"], link["nodes"]]), json!([gpus, nodes]));
        assert_near(&link["alpha_us"], alpha, 0.005);
        assert_near(&link["beta_gbps"], beta, 0.005);
    }
}

#[test]
fn a_log_gives_its_all_to_alls_and_keeps_their_nodes_apart() {
    let (four, one, two) = ((4, Some(1), 14.0, 310.0), (8, Some(1), 14.0, 310.0), (8, Some(2), 40.0, 30.0));
    let mixed = fit("two_collectives.log", "");
    assert_links(&mixed, &[four]);
    assert_eq!(mixed["left_out"], json!({"another test than alltoall_perf (it ran all_reduce_perf)": 8}));
    assert_links(&fit("one_host.log", ""), &[one]);
    assert_links(&fit("two_hosts.log", ""), &[two]);
    assert_links(&fit("one_host_then_two_hosts.log", ""), &[one, two]);
    assert_links(&fit("bracket_rank_labels.log", ""), &[four]);
    assert_links(&fit_text(sample("bracket_rank_labels.log").replace("[0] ", "[1,0]<stdout>:"), "", 0), &[four]);

    let same_hosts = fit_text(sample("one_host_then_two_hosts.log").replace("node-1", "node-0"), "", 0);
    assert_links(&same_hosts, &[one, (8, Some(1), 40.0, 30.0)]);
    assert_eq!(each(&same_hosts["links"], "kernel"), json!(["NCCL (run 1)", "NCCL (run 2)"]));
}

#[test]
fn the_json_of_nccl_tests_is_read_like_its_log() {
    assert_links(&fit("nccl_report.json", ""), &[(4, None, 14.0, 310.0)]);
    let mut report: Value = serde_json::from_str(&sample("nccl_report.json")).unwrap();
    let rank = |host| json!({"rank": 0, "group": 0, "hostname": host, "device_info": "NVIDIA H200"});
    report["config"] = json!({"devices": [rank("a"), rank("b")]});
    let result = fit_text(report.to_string(), "", 0);
    assert_links(&result, &[(4, Some(2), 14.0, 310.0)]);
    assert_eq!(result["links"][0]["device"], "NVIDIA H200");
    for (old, new, cause) in
        [("alltoall_perf", "./build/all_gather_perf", "it ran all_gather_perf"), ("\"time", "\"cpu_time", "-C")]
    {
        Folder::with("log", report.to_string().replace(old, new)).rejects("fit log", cause);
    }
}

#[test]
fn what_holds_no_timings_is_refused_for_what_it_is() {
    folder().rejects("fit made-up/huge_cell.parquet --gpu b200", "row 1 holds over 1 MiB of text");
    folder().rejects("fit made-up/expert_load.json", "this is an expert load");
}

#[test]
fn repeats_that_disagree_are_split_by_what_tells_them_apart() {
    let table = sample("two_backends.csv");
    let unlabelled = table.replace("backend,", "").replace("deepgemm,", "");
    let cases = [
        (table.clone(), ["deepgemm", "triton"]),
        (table.replace("backend", "impl"), ["impl deepgemm", "impl triton"]),
        (unlabelled.replacen("triton,", &format!("{HEADER}\n"), 1).replace("triton,", ""), ["run 1", "run 2"]),
    ];
    for (table, kernels) in cases {
        let fits = &fit_text(table, B200, 0)["fits"];
        assert_eq!(each(fits, "kernel"), json!(kernels));
        assert_near(&fits[0]["r_star"], 123.0, 0.005);
        assert_near(&fits[1]["r_star"], 40.9, 0.005);
        assert_eq!(fits[0]["tile_edge"], Value::Null);
    }
    let refused = fit_text(unlabelled.replace("triton,", ""), B200, 3);
    assert_eq!(refused["fits"][0]["refused"], json!(["repeats_disagree"]));
    assert_noted(&refused, "(table, line 37) and 27839.4 µs (table, line 73)");

    let once = fit_text(plain_table() + &format!("1,24,{}\n", 1.3 * planted_time(1.0, 24.0)), B200, 0);
    assert_noted(&once, "(table, line 41). Repeats disagree at 1 point(s), where the median is taken");
}

#[test]
fn a_tables_own_gpu_shape_and_precision_are_used() {
    for (name, flags) in [("two_gpus.csv", SIZED), ("own_shape.csv", B200)] {
        let result = fit(name, flags);
        let [fit] = items(&result["fits"]) else { panic!("{name} is not one curve") };
        assert_near(&fit["tbps"], 6.5, 0.005);
    }
    assert_near(&fit("two_gpus.csv", B200)["fits"][0]["r_star"], 123.0, 0.005);
    assert_eq!(each(&fit("two_gpus.csv", "--gpu h100 --precision fp4-fp8")["curves"], "device"), json!(["H100"]));
    let spelled = fit_text(sample("own_shape.csv").replace("fp8", "w8a8"), &format!("{B200} --precision fp8"), 0);
    assert_near(&spelled["fits"][0]["tbps"], 6.5, 0.005);
    assert_noted(&spelled, "`dtype` rstar does not know are taken for fp8");
    folder().rejects("fit made-up/two_gpus.csv --gpu h200", "--gpu B200, H100");
    folder().rejects("fit made-up/own_shape.csv --gpu b200 --model qwen3-235b", "--shape 7168x2048");
}

#[test]
fn a_knee_at_a_tiles_edge_is_only_an_upper_bound() {
    let flags = H100.replace("h100", "h20");
    for (name, flags, tile) in [("tile128.csv", B200, 128), ("tile_steps.csv", &flags, 64)] {
        let fit = &fit_text(sample(name), flags, 3)["fits"][0];
        assert_eq!(json!([fit["tile_edge"], fit["r_star"], fit["refused"][0]]), json!([tile, null, "tile_limited"]));
        assert_near(&fit["r_star_upper_bound"], tile.into(), 0.25);
    }
    let printed = folder().run(&format!("fit made-up/tile_steps.csv {flags}"), 3).stdout;
    assert!(String::from_utf8(printed).unwrap().contains("a usual tile of 64 rows"));
    // A round knee is taken for an edge only where the formula's is far lower.
    for (gpu, read_us, tile, exit) in [("h20", 40.0, json!(128), 3), ("h100", 16.0, Value::Null, 0)] {
        let lines = planted_lines(|r, e, _| format!("{r},{e},{}", 20.0 + read_us * e * (r / 120.0).hypot(1.0)));
        let flags = format!("--gpu {gpu} --precision fp8 --model deepseek-v4.1-flash");
        assert_eq!(fit_text(format!("{HEADER}\n{lines}"), &flags, exit)["fits"][0]["tile_edge"], tile);
    }
}

#[test]
fn quick_has_the_rows_that_an_h20_needs() {
    let (table, flags) = (sample("h20_quick_rows.csv"), "--gpu h20 --rotated");
    assert_eq!(fit_text(&table, flags, 3)["fits"][0]["refused"], json!(["no_plateau"]));
    let quick: Value = toml::from_str(include_str!("../../bench-configs/quick.toml")).unwrap();
    assert!(items(&quick["gpu"]["rows"]).contains(&json!(2)));
    let at_two = table.lines().filter_map(|line| line.strip_prefix("1,")).map(|rest| format!("2,{rest}\n"));
    assert!(number(&fit_text(table.clone() + &at_two.collect::<String>(), flags, 0)["fits"][0]["r_star"]) < 40.0);
}

#[test]
fn a_few_bad_points_are_named_and_set_aside_and_more_are_refused() {
    let result = fit("half_idle_at_one_row.csv", H100);
    assert_near(&result["fits"][0]["r_star"], 200.0, 0.005);
    assert_noted(&result, "half_idle_at_one_row.csv, line 38 is set aside: r = 1 at 48 experts");
    let spoilt = |count: usize| {
        let is_bad = |rows, experts| [(8.0, 24.0), (512.0, 96.0)][..count].contains(&(rows, experts));
        format!(
            "{HEADER}\n{}",
            planted_lines(|r, e, time| format!("{r},{e},{}", if is_bad(r, e) { 1.8 * time } else { time }))
        )
    };
    assert_near(&fit_text(spoilt(1), B200, 0)["fits"][0]["r_star"], 100.0, 1e-3);
    let refused = &fit_text(spoilt(2), B200, 3)["fits"][0];
    assert_eq!((&refused["refused"], items(&refused["stray_points"]).len()), (&json!(["poor_fit"]), 2));
}

#[test]
fn a_link_that_follows_no_line_is_refused_and_one_bad_size_is_set_aside() {
    let table = |slowness: fn(i32) -> f64| {
        let line = |power| {
            let elements = 2f64.powi(power);
            format!("B200,alltoall,NCCL,half,2,{elements},{}\n", slowness(power) * (10.0 + elements / 400e3) / 1e3)
        };
        format!("{}\n{}", nccl_table().lines().next().unwrap(), (8..30).map(line).collect::<String>())
    };
    let result = fit_text(table(|power| if power == 12 { 9.0 } else { 1.0 }), "", 0);
    assert_links(&result, &[(2, Some(1), 10.0, 400.0)]);
    assert_noted(&result, "set aside, since 4096 bytes take");
    assert_noted(&fit_text(table(|power| if power % 2 == 0 { 3.0 } else { 1.0 }), "", 3), "do not follow one line");
}

#[test]
fn infersims_tables_and_deepgemms_lines_are_read() {
    for (name, within) in [("grouped_gemm_columns.csv", 0.005), ("perf_lines.log", 0.02)] {
        for flags in [H100, "--gpu h100"] {
            let result = fit(name, flags);
            let [fit] = items(&result["fits"]) else { panic!("{name} is not one curve") };
            assert_near(&fit["r_star"], 200.0, within);
            assert_eq!(json!([fit["shape"], fit["scope"], result["left_out"]]), json!(["6144x2304", "gemm", {}]));
        }
    }
    let newer = sample("perf_lines.log").replace("1D2D", "1D2D, psum=0").replace(" us |", " us (max: 999 us) |");
    let result = fit_text(format!("Testing:\n > Perf (m=1, n=8, k=8, 1D1D): 9 us\n{newer}"), H100, 0);
    assert_near(&result["fits"][0]["r_star"], 200.0, 0.02);
    assert_eq!(result["fits"][0]["kernel"], "DeepGEMM 1D2D, psum=0");
}

#[test]
fn files_of_one_kernel_make_one_curve() {
    let part = |is_in: fn(f64) -> bool| {
        format!(
            "{HEADER}\n{}",
            planted_lines(|r, e, time| if is_in(r) { format!("{r},{e},{time}") } else { String::new() })
        )
    };
    let folder = Folder::with("decode.csv", part(|rows| rows <= 64.0));
    folder.write("prefill.csv", part(|rows| rows >= 64.0));
    let result = folder.json("fit decode.csv prefill.csv --gpu b200 --out both");
    assert_eq!(items(&result["fits"]).len(), 1);
    assert_near(&result["fits"][0]["r_star"], 100.0, 1e-3);
    assert_eq!(folder.json("fit both"), result);

    let Some(folder) = with_reference_data("InferSim's tables") else { return };
    let result = folder.json(
        "fit data/field/infersim_h800_decode.csv data/field/infersim_h800_prefill.csv --gpu h800 --precision fp8",
    );
    let [fit] = items(&result["fits"]) else { panic!("not one curve") };
    for (key, expected) in [("r_star", 221.0), ("tbps", 2.96), ("tflops", 1313.0)] {
        assert_near(&fit[key], expected, 0.02);
    }
    assert_noted(&result, "decode.csv, line 2 is set aside");
}

#[test]
fn rows_that_stop_short_of_the_knee_bound_it_from_below() {
    for (most, least) in [(32.0, 20.0), (256.0, 75.0)] {
        let lines = planted_lines(|r, e, time| if r <= most { format!("{r},{e},{time}") } else { String::new() });
        let fit = &fit_text(format!("{HEADER}\n{lines}"), B200, 3)["fits"][0];
        assert_eq!(fit["refused"], json!(["knee_not_reached"]));
        assert!((least..100.0).contains(&number(&fit["r_star_lower_bound"])), "{fit}");
    }
}

#[test]
fn balanced_rows_that_are_slower_than_skewed_ones_are_refused() {
    let start = "NVIDIA B200,flow,w4a8_mxfp4_mxfp8,5120,2304,1";
    let table = |share: fn(f64) -> f64| {
        let skewed = planted_lines(|r, e, t| {
            format!("{start},power_law_1.2,6,384,{},{},{}", 384.0 / e, r * 64.0, share(e) * t / 1e3)
        });
        format!("{MOE_HEADER}\n{}{skewed}", moe_lines(&format!("{start},balanced")))
    };
    assert_eq!(fit_text(table(|_| 1.3), "", 0)["fits"][0]["details"]["points"], 39);
    assert_eq!(
        fit_text(table(|experts| if experts == 24.0 { 0.6 } else { 1.3 }), "", 0)["fits"][0]["details"]["points"],
        26
    );
    let folder = Folder::with("moe.csv", table(|_| 0.6));
    assert_eq!(folder.json_with_exit("fit moe.csv --out out", 3)["fits"][0]["refused"], json!(["slower_than_skewed"]));
    assert_eq!(folder.json_with_exit("fit out", 3)["fits"][0]["refused"], json!(["slower_than_skewed"]));
    folder.run("plan --profile out", 3);
    folder.run("export out --format csv", 3);
}

#[test]
fn one_slower_point_fails_the_gate_and_is_named() {
    let folder = folder();
    folder.run(&format!("fit made-up/gate_before.csv {B200} --out before"), 0);
    let gate = |base: &str, new: String| {
        folder.write("new.json", new);
        let figures = folder.json_with_exit(&format!("compare {base} new.json"), 1)["figures"].clone();
        Value::from_iter(
            items(&figures).iter().filter(|own| own["figure"] == "point_us").map(|own| own["name"].clone()),
        )
    };
    // Ten times slower, it is set aside by its own fit.
    for time in ["63.23", "632.3"] {
        let new = fit_text(sample("gate_one_point_slower.csv").replace("63.23", time), B200, 0);
        assert_eq!(gate("before", new.to_string()), json!(["r = 256 at 6 experts"]));
    }
    folder.run("compare new.json before", 0);
    folder.rejects("compare before before --kernel triton", "there is\n  unnamed");

    let noisy = Planted { noise: (0.01, 0.0), ..USUAL };
    folder.write("run.json", noisy.run(1).to_string());
    let mut run = noisy.run(2);
    let slow_down = |time: &mut Value| *time = json!(1.2 * number(time));
    slow_down(&mut run["points"][1]["time_us"]);
    for gemm in run["points"][1]["gemms"].as_array_mut().unwrap() {
        gemm["rounds"].as_array_mut().unwrap().iter_mut().for_each(|round| slow_down(&mut round["time_us"]));
    }
    assert_eq!(gate("run.json", run.to_string()), json!(["r = 4 at 6 experts"]));
}
