//! `rstar compare`.

use std::fs;

use rayon::prelude::*;
use serde_json::{Value, json};

use crate::runs::{Planted, SERIAL, USUAL, fitted, usual_run};
use crate::support::{Folder, assert_near, items, nccl_table, planted_time};

const NOISY: Planted = Planted { noise: (0.01, 0.0), ..USUAL };
const SLOW_READS: Planted = Planted { tbps: 0.95 * USUAL.tbps, ..NOISY };

fn pair(base: &Value, new: &Value) -> Folder {
    let folder = Folder::with("base.json", base.to_string());
    folder.write("new.json", new.to_string());
    folder
}

fn figure<'a>(comparison: &'a Value, subject: &str, key: &str) -> &'a Value {
    let is_it = |own: &&Value| own["subject"].as_str().unwrap().starts_with(subject) && own["figure"] == key;
    items(&comparison["figures"]).iter().find(is_it).unwrap_or_else(|| panic!("no {key} of {subject} in {comparison}"))
}

/// Runs seeded trials of each loss and of no change. `RSTAR_TRIALS` multiplies their number.
fn check_rates(name: &str, usual: Planted, store: impl Fn(&Planted, u64) -> Value + Sync) {
    let scale = std::env::var("RSTAR_TRIALS").map_or(1, |scale| scale.parse().unwrap());
    let cases = [
        ("bandwidth", Planted { tbps: 0.95 * usual.tbps, ..usual }, 40),
        ("compute", Planted { tflops: 0.95 * usual.tflops, ..usual }, 40),
        ("fixed cost", Planted { t0_us: usual.t0_us + 5.0, ..usual }, 40),
        ("unchanged", usual, 120),
    ];
    for (case, (loss, changed, trials)) in (0..).zip(cases) {
        let trial = |index: u64| {
            let seed = (case << 32) + 2 * index;
            pair(&store(&usual, seed), &store(&changed, seed + 1))
                .command("compare base.json new.json")
                .output()
                .unwrap()
        };
        let exits: Vec<_> =
            (0..trials * scale).into_par_iter().map(|index| trial(index).status.code().unwrap()).collect();
        let share = |code| exits.iter().filter(|&&exit| exit == code).count() as f64 / exits.len() as f64;
        println!(
            "{name}, {loss}: {} trials, {:.2}% worse, {:.2}% inconclusive",
            exits.len(),
            100.0 * share(1),
            100.0 * share(3)
        );
        assert!(if loss == "unchanged" { share(0) > 0.99 } else { share(1) >= 0.95 }, "{name}, {loss}");
    }
}

#[test]
fn trials_with_noise_at_each_point_flag_losses_and_pass_unchanged_runs() {
    check_rates("noise at each point", NOISY, Planted::run);
}

#[test]
fn trials_with_noise_in_whole_rounds_do_so_too() {
    check_rates("noise in whole rounds", Planted { noise: (0.0, 0.01), ..USUAL }, Planted::run);
}

#[test]
fn trials_on_tables_which_have_no_rounds_do_so_too() {
    let fit = "fit t.csv --gpu b200 --model deepseek-v4.1-flash";
    let import = |planted: &Planted, seed| Folder::with("t.csv", planted.table(seed)).json(fit);
    check_rates("tables", NOISY, import);
}

#[test]
fn each_loss_is_put_down_to_its_own_figure() {
    let verdicts = |new: Planted, exit| {
        let comparison = pair(&NOISY.run(1), &new.run(2)).json_with_exit("compare base.json new.json", exit);
        let keys =
            [("deepgemm", "tbps"), ("deepgemm", "tflops"), ("deepgemm", "t0_us"), ("native dispatch", "beta_gbps")];
        keys.map(|(subject, key)| figure(&comparison, subject, key)["verdict"].as_str().unwrap().to_owned())
    };
    assert_eq!(verdicts(SLOW_READS, 1), ["worse", "same", "same", "same"]);
    assert_eq!(verdicts(Planted { tflops: 3300.0, ..NOISY }, 0), ["same", "better", "same", "same"]);
    assert_eq!(verdicts(Planted { t0_us: 20.0, ..NOISY }, 1), ["same", "same", "worse", "same"]);
    assert_eq!(verdicts(Planted { link_gbps: 540.0, ..NOISY }, 1), ["same", "same", "same", "worse"]);
}

#[test]
fn both_rates_falling_is_worse_although_r_star_stays() {
    let slower = fitted(&Planted { tbps: 0.9 * USUAL.tbps, tflops: 0.9 * USUAL.tflops, ..USUAL }.run(0));
    let folder = pair(&usual_run(), &slower);
    let comparison = folder.json_with_exit("compare base.json new.json", 1);
    assert_near(&comparison["thresholds"][0]["new"], comparison["thresholds"][0]["base"].as_f64().unwrap(), 1e-3);
    assert_near(&figure(&comparison, "deepgemm", "tbps")["change"], -0.1, 0.01);
    folder.run("compare base.json new.json --tolerance 15%", 0);
}

#[test]
fn noise_drift_a_tenant_or_a_missing_kernel_is_inconclusive() {
    pair(&usual_run(), &Planted { noise: (0.0, 0.15), ..USUAL }.run(3)).run("compare base.json new.json", 3);

    let folder = pair(&usual_run(), &SLOW_READS.run(4));
    folder.write("fast.json", Planted { tbps: 6.8, ..USUAL }.run(0).to_string());
    folder.write("slow.json", Planted { tbps: 6.2, ..USUAL }.run(0).to_string());
    folder.run("compare base.json base.json base.json new.json", 1);
    folder.run("compare base.json fast.json slow.json new.json", 3);

    let mut shared = SLOW_READS.run(4);
    shared["tenants"] = json!([{ "seen": "after", "utilisation_percent": 80 }]);
    let comparison = pair(&usual_run(), &fitted(&shared)).json_with_exit("compare base.json new.json", 3);
    assert!(comparison["objections"].to_string().contains("something else was using the GPU"), "{comparison}");

    let mut fewer = usual_run();
    fewer["kernels"].as_array_mut().unwrap().pop();
    fewer["points"].as_array_mut().unwrap().retain(|point| point["kernel"] == "deepgemm");
    fewer["fits"] = json!([]);
    let folder = pair(&usual_run(), &fitted(&fewer));
    folder.run("compare base.json new.json", 3);
    folder.run("compare base.json new.json --kernel deepgemm", 0);
}

#[test]
fn a_failed_kernel_fails_the_gate_however_fast_the_rest_is() {
    let mut new = usual_run();
    new["failures"] = json!([{ "kernel": "native", "tile": "32x128", "kind": "wrong_output", "detail": "at row 3" }]);
    let comparison = pair(&usual_run(), &new).json_with_exit("compare base.json new.json", 1);
    assert_eq!(comparison["objections"][0]["detail"], "native 32x128 gave wrong output: at row 3");
}

#[test]
fn another_gpu_model_regime_or_origin_is_refused_unless_allowed() {
    let edits = [
        ("GPU: NVIDIA B200, against NVIDIA GB200", "NVIDIA B200", "NVIDIA GB200"),
        ("model: 5120x2304, 6 of 384, against", "\"top_k\":6", "\"top_k\":8"),
        ("power regime: sustained, against burst", "sustained", "burst"),
        ("origin: measured, against emulated", "\"is_emulated\":false", "\"is_emulated\":true"),
    ];
    for (cause, old, new) in edits {
        let folder = Folder::with("base.json", usual_run().to_string());
        folder.write("new.json", usual_run().to_string().replace(old, new));
        folder.rejects("compare base.json new.json", cause);
        assert!(folder.text("compare base.json new.json --allow-different").contains("0 worse"));
    }
}

#[test]
fn markdown_and_junit_hold_the_verdicts_and_what_else_changed() {
    let mut new = SLOW_READS.run(2);
    new["device"]["gpu"]["driver"] = json!("590.1 <b>|x");
    new["device"]["gpu"]["power_limit_w"] = json!(700);
    new["device"]["gpu"]["uuid"] = json!(SERIAL.replace("0a1b", "ffff"));
    new["kernels"][0]["version"] = json!("1.1");
    let folder = pair(&NOISY.run(1), &new);
    folder.write("summary.md", "earlier step\n");
    let mut command = folder.command("compare base.json new.json --markdown out/a.md --junit out/a.xml");
    command.env("GITHUB_STEP_SUMMARY", folder.path("summary.md")).assert().code(1);

    let read = |name| fs::read_to_string(folder.path(name)).unwrap();
    let markdown = read("out/a.md");
    assert_eq!(read("summary.md"), format!("earlier step\n\n{markdown}"));
    let changes = [
        "driver: 580.65.06 → 590.1 &lt;b&gt;\\|x",
        "power limit: 1000 W → 700 W",
        "deepgemm kernel: 1.0 → 1.1",
        "card:",
    ];
    for expected in changes.into_iter().chain(["| Weight bandwidth | WORSE |"]) {
        assert!(markdown.contains(expected) && !markdown.contains("GPU-"), "no {expected} in {markdown}");
    }
    let xml = read("out/a.xml");
    let xml = roxmltree::Document::parse(&xml).unwrap();
    let failures = xml.descendants().filter(|node| node.has_tag_name("failure")).count();
    assert_eq!(
        (failures, xml.root_element().attribute("failures")),
        (markdown.matches("WORSE").count(), Some(&*failures.to_string()))
    );
    folder.rejects("compare base.json new.json --junit base.json", "holds a result");
}

/// Fits `base` and `new`, which are tables, and compares them.
fn compare_tables(base: &str, new: &str, exit: i32) -> Value {
    compare_tables_of("--gpu b200", base, new, exit)
}

fn compare_tables_of(flags: &str, base: &str, new: &str, exit: i32) -> Value {
    let command = format!("fit t.csv --rotated --model deepseek-v4.1-flash {flags}");
    let fit = |table| Folder::with("t.csv", table).json(&command);
    pair(&fit(base), &fit(new)).json_with_exit("compare base.json new.json", exit)
}

#[test]
fn what_could_not_be_compared_does_not_pass() {
    let table = USUAL.table(0);
    let without_an_ep: String = table.split_inclusive('\n').filter(|line| !line.contains(",6,")).collect();
    assert!(compare_tables(&table, &without_an_ep, 3)["objections"].to_string().contains("lacks points"));
    compare_tables(&without_an_ep, &table, 0);

    let other_sizes = |line: &str| match line.split_once("half,8,") {
        Some((start, rest)) => format!("{start}half,8,{}", rest.replacen(',', "0,", 1)),
        None => line.to_owned(),
    };
    let links: String = nccl_table().split_inclusive('\n').map(other_sizes).collect();
    assert!(compare_tables(&nccl_table(), &links, 3)["objections"].to_string().contains("EP8 has too few points"));
}

#[test]
fn a_few_microseconds_in_a_long_step_count_where_noise_cannot_explain_them() {
    let slow = Planted { tbps: 1.0, tflops: 400.0, ..USUAL };
    let slow_gpu = "--gpu h100 --precision fp8";
    let comparison = compare_tables_of(slow_gpu, &slow.table(0), &Planted { t0_us: 20.0, ..slow }.table(0), 1);
    assert!(figure(&comparison, "unnamed", "t0_us")["change"].as_f64().unwrap() < 0.025, "{comparison}");
    compare_tables_of(slow_gpu, &slow.table(0), &Planted { t0_us: 17.0, ..slow }.table(0), 0);
}

#[test]
fn curves_of_one_name_are_each_paired_with_their_own() {
    let folder = Folder::with("a.csv", USUAL.table(0));
    folder.write("b.csv", Planted { tbps: 4.0, ..USUAL }.table(0));
    folder.run("fit a.csv b.csv --gpu b200 --out both", 0);
    assert_eq!(folder.json("compare both both")["verdict"], "same");
    assert_eq!(folder.json("export both --format bencher").as_object().unwrap().len(), 2);
}

#[test]
fn a_gpu_that_newly_lags_its_node_fails_the_gate() {
    let mut new = usual_run();
    new["node"] = json!([{ "device": "cuda:1", "off_median": -0.08, "is_outlier": true }]);
    let folder = pair(&usual_run(), &new);
    folder.run("compare base.json new.json", 1);
    folder.run("compare new.json new.json", 0);
}

#[test]
fn sweeps_that_have_no_r_star_are_compared_by_their_times() {
    let folder = Folder::new();
    let sweep = |name: &str, slowdown: &dyn Fn(f64, f64) -> f64| {
        let points =
            [24.0, 48.0, 96.0].into_iter().flat_map(|experts| (0..6).map(move |power| (2f64.powi(power), experts)));
        let lines =
            points.map(|(r, experts)| format!("{r},{experts},{}\n", planted_time(r, experts) * slowdown(r, experts)));
        folder.write("t.csv", "rows_per_expert,experts,time_us\n".to_owned() + &lines.collect::<String>());
        folder.run(&format!("fit t.csv --gpu b200 --out {name}"), 3);
    };
    sweep("base", &|_, _| 1.0);
    sweep("all", &|_, _| 1.1);
    folder.run("compare base base", 0);
    folder.run("compare base all", 1);
    for (name, factor) in [("little", 1.4), ("much", 3.0)] {
        sweep(name, &|r, experts| if (r, experts) == (8.0, 48.0) { factor } else { 1.0 });
        let comparison = folder.json_with_exit(&format!("compare base {name}"), 1);
        assert_eq!(figure(&comparison, "", "point_us")["name"], "r = 8 at 48 experts");
    }
}
