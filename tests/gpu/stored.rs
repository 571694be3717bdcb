//! Every version must open what schema 1 stored. The files in `tests/fixtures/schema-1/` are never made anew.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::harness::{Machine, assert_within, items, number};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/schema-1").join(name)
}

fn stored(name: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(name)).unwrap()).unwrap()
}

/// A machine with a copy of this fixture in its folder `out`.
fn holding(options: &str, name: &str) -> Machine {
    let (machine, fixture) = (Machine::new(options), fixture(name));
    fs::create_dir(machine.path("out")).unwrap();
    fs::copy(&fixture, machine.path("out").join(fixture.file_name().unwrap())).unwrap();
    machine
}

/// All that `old` holds must be in `new`, which may have more keys. `skipped` are keys that may differ.
#[track_caller]
fn assert_kept(old: &Value, new: &Value, place: &str, skipped: &[&str]) {
    match old {
        Value::Object(fields) => {
            let kept = fields.iter().filter(|(key, _)| !skipped.contains(&key.as_str()));
            kept.for_each(|(key, inner)| assert_kept(inner, &new[key], &format!("{place}/{key}"), skipped));
        }
        Value::Array(list) => {
            assert_eq!(list.len(), items(new).len(), "{place}");
            list.iter().zip(items(new)).for_each(|(old, new)| assert_kept(old, new, place, skipped));
        }
        // A solver's last digits depend on the platform.
        Value::Number(_) => {
            assert!((number(old) - number(new)).abs() <= 1e-3 * number(old).abs() + 1e-6, "{place}: {new}")
        }
        _ => assert_eq!(old, new, "{place}"),
    }
}

/// The residuals and the sharpness of a knee with no noise are ill-determined, and are computed anew.
const DERIVED: &str = "details";

#[test]
fn a_stored_run_is_fitted_whole_and_planned_from() {
    let (machine, old) = (holding("", "run/result.json"), stored("run/result.json"));
    assert_kept(&old, &machine.rstar("fit out --json").exits(0).json(), "", &[DERIVED]);
    let plan = machine.rstar("plan --profile out --ep 2 --tokens 256 --json").exits(0).json();
    assert_within(&plan["r_star"], number(&old["fits"][0]["r_star"]), 1e-3);
    assert_eq!(json!([plan["origin"], plan["rows"][0]["link_kernel"]]), json!(["emulated", "native"]));
}

#[test]
fn a_stored_import_is_fitted_whole_and_planned_from() {
    let (machine, old) = (holding("", "imported/result.json"), stored("imported/result.json"));
    assert_kept(&old, &machine.rstar("fit out --json").exits(0).json(), "", &[DERIVED]);
    let plan = machine.rstar("plan --profile out --json").exits(0).json();
    assert_within(&plan["r_star"], number(&old["fits"][0]["r_star"]), 1e-3);
}

#[test]
fn a_stored_profile_plans_as_its_run_does_and_that_run_can_still_be_published() {
    let (profile, run) = (holding("", "profile.json"), holding("", "run/result.json"));
    let command =
        |source: &str| format!("plan --profile {source} --model model.json --ep 2,4 --tokens 4,64,256 --json");
    let model = r#"{"num_experts": 8, "num_experts_per_tok": 2, "hidden_size": 256, "intermediate_size": 128}"#;
    [&profile, &run].into_iter().for_each(|machine| fs::write(machine.path("model.json"), model).unwrap());
    let from_curve = profile.rstar(&command("out/profile.json")).exits(0).json();
    let from_points = run.rstar(&command("out")).exits(0).json();
    // The stored profile has no points, so it gives its curve. The run gives what it timed, which is near that curve.
    let curve = |key: &str| number(&stored("profile.json")["curve"][key]);
    for (row, timed) in items(&from_curve["rows"]).iter().zip(items(&from_points["rows"])) {
        let knee = (1.0 + (number(&row["rows_per_expert"]) / curve("r_star")).powf(curve("p"))).powf(1.0 / curve("p"));
        assert_within(
            &row["experts_us"],
            curve("t0_us") + number(&row["experts_per_gpu"]) * curve("w_us") * knee,
            1e-3,
        );
        assert_within(&row["layer_us"], number(&timed["layer_us"]), 0.05);
    }
    // A profile drops the layers of a model whose experts were resized. This one has no record of what was timed.
    let unknown = ["moe_layers", "nodes", "timed_domain", "timed_bytes", "timed"];
    assert_kept(&from_points["profile"], &from_curve["profile"], "", &unknown);
    assert_kept(&stored("profile.json"), &run.rstar("export out --format profile").exits(0).json(), "", &[]);
    run.rstar("report out --out public").exits(0);
    run.rstar("compare public out --kernel deepgemm").exits(0);
}

#[test]
fn a_stored_journal_replays_to_its_runs_result() {
    let machine = holding("", "run/journal.jsonl");
    machine.rstar("run --replay --out out").exits(0);
    assert_kept(&stored("run/result.json"), &machine.result(), "", &[DERIVED, "duration_s"]);
}

fn lines(machine: &Machine) -> Vec<Value> {
    machine.journal().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn rewrite(machine: &Machine, lines: &[Value]) {
    fs::write(machine.path("out/journal.jsonl"), String::from_iter(lines.iter().map(|line| format!("{line}\n"))))
        .unwrap();
}

fn link_names(result: &Value) -> Vec<Value> {
    items(&result["links"]).iter().map(|link| json!([link["kernel"], link["op"]])).collect()
}

/// Points of two builds or methods must not mix. What an older one left unfinished still replays, with every point.
#[test]
fn a_stored_journal_is_resumed_by_its_own_build_only() {
    let config = fs::read_to_string(fixture("run/sweep.toml")).unwrap();
    let machine = holding("--gpus 2", "run/journal.jsonl").with_config(&config);
    let (mut lines, now) = (lines(&machine), machine.sweep("--dry-run --json").exits(0).json());
    lines.truncate(lines.len() - 5);
    for difference in ["build of rstar", "method of timing"] {
        rewrite(&machine, &lines);
        let kept = machine.journal();
        machine.sweep("--resume").exits(2).says(&format!("its {difference} differs"));
        assert_eq!(machine.journal(), kept);
        // Two builds from edited sources can have one name.
        lines[0]["setup"]["build"] = now["build"].clone();
    }
    machine.rstar("run --replay --out out").exits(1).says("before the run would have");
    let (old, replayed) = (stored("run/result.json"), machine.result());
    assert_kept(&old["points"], &replayed["points"], "", &[]);
    let link_points = |result: &Value| items(&result["communication"]["points"]).len();
    assert_eq!((link_points(&replayed), &replayed["method"]), (link_points(&old) - 5, &json!(1)));

    let own = Machine::new("--gpus 2").with_config(&config);
    own.sweep("").exits(0);
    let (whole, lines) = (own.result(), self::lines(&own));
    fs::remove_file(own.path("out/result.json")).unwrap();
    rewrite(&own, &lines[..lines.len() - 5]);
    let kept = own.journal();
    own.sweep("--resume").exits(0);
    let resumed = own.result();
    assert!(own.journal().starts_with(&kept) && resumed["points"] == whole["points"]);
    assert_eq!(link_points(&resumed), link_points(&old));
    assert_eq!(link_names(&resumed), link_names(&old));

    let verdict = own.rstar(&format!("compare {} out --json", fixture("run").display())).exits(3);
    let verdict = verdict.says("timed by method 1 and the new result by method 2").json();
    assert!(items(&verdict["figures"]).iter().all(|figure| figure["verdict"] == "inconclusive"), "{verdict}");
}

#[test]
fn a_damaged_or_newer_journal_is_refused_with_its_line_and_left_as_it_is() {
    let visit = lines(&holding("", "run/journal.jsonl")).iter().position(|line| line.get("visit").is_some()).unwrap();
    for (line, pointer, value, cause) in [
        (0, "/schema", json!(3), "reads up to 2"),
        (0, "/setup/config/rows", json!([]), "rows"),
        (0, "/setup/kernels/0/tiles/0/tokens", json!(0), "tokens"),
        (visit, "/visit/round", json!("first"), "invalid type"),
        (visit, "/visit/samples/times_us", json!([]), "no samples"),
        (visit, "/visit/samples/times_us/0", json!(-1), "times_us"),
    ] {
        let machine = holding("", "run/journal.jsonl");
        let mut lines = lines(&machine);
        *lines[line].pointer_mut(pointer).unwrap() = value;
        rewrite(&machine, &lines);
        let journal = machine.journal();
        machine.rstar("run --replay --out out").exits(2).says(&format!("line {}:", line + 1)).says(cause);
        assert!(machine.journal() == journal && !machine.path("out/result.json").exists());
    }
}
