//! Nothing that was measured is lost or overwritten.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::process::Stdio;

use serde_json::Value;

use crate::harness::{Machine, Outcome, SHORT, TILE_16, assert_within, rounds, wait_until};

fn visits(journal: &str) -> Vec<Value> {
    let entries = journal.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    entries.map(|mut entry| entry["visit"].take()).filter(|visit| !visit.is_null()).collect()
}

#[test]
fn a_killed_run_resumes_where_it_stopped() {
    let machine = Machine::new("").with_config(SHORT);
    let mut run = machine.command("run sweep.toml --out out --kernel deepgemm").stderr(Stdio::null()).spawn().unwrap();
    wait_until("some points are measured", || machine.journal().matches("{\"visit\"").count() >= 5);
    run.kill().unwrap();
    run.wait().unwrap();
    let kept = machine.journal();
    assert!(!machine.path("out/result.json").exists());
    write!(OpenOptions::new().append(true).open(machine.path("out/journal.jsonl")).unwrap(), "{{\"visit\":{{\"ca")
        .unwrap();

    machine.sweep("").exits(2).says("--resume");
    machine.sweep("--resume --seed 2").exits(2).says("its config differs");
    machine.sweep("--resume").exits(0);
    assert!(machine.journal().starts_with(&kept));
    assert_eq!((visits(&machine.journal()).len(), rounds(&machine.result()).len()), (48, 48));
    assert_within(&machine.result()["fits"][0]["r_star"], 99.6, 0.1);
}

#[test]
fn rounds_visit_the_same_cases_in_different_orders_and_a_result_is_kept() {
    let mut machine = Machine::new("").with_config(SHORT);
    machine.sweep("").exits(0);
    let cases: Vec<_> = visits(&machine.journal()).iter().map(|visit| visit["case"].to_string()).collect();
    let (first, second) = cases.split_at(24);
    assert!(first != second && first.iter().all(|case| second.contains(case)));

    let result = machine.result();
    machine.sweep("").exits(2).says("already holds a run");
    machine.change("--gpu h100");
    machine.sweep("--resume").exits(2).says("its device differs");
    assert_eq!(machine.result(), result);
}

#[test]
fn a_folder_is_locked_and_a_hung_worker_dies_with_its_supervisor() {
    let machine = Machine::new(&format!("--fault hang={TILE_16}")).with_config(&format!("{SHORT}deadline_s = 600"));
    let mut run = machine.command("run sweep.toml --out out --kernel deepgemm").stderr(Stdio::null()).spawn().unwrap();
    // The tile that hangs is the second to be tried.
    wait_until("the first trial is done", || machine.journal().contains("{\"trial\""));
    machine.sweep("--resume").exits(2).says("another rstar is writing");
    assert_eq!(machine.processes().len(), 2);
    run.kill().unwrap();
    run.wait().unwrap();
    wait_until("the worker is gone", || machine.processes().is_empty());
}

#[test]
fn a_worker_whose_supervisor_died_before_it_started_takes_no_request() {
    let machine = Machine::new("");
    fs::write(machine.path("requests"), "\"CountGpus\"\n").unwrap();
    let worker = |supervisor: u32| {
        let mut worker = machine.command("worker");
        worker.env("RSTAR_SUPERVISOR", supervisor.to_string()).stdin(File::open(machine.path("requests")).unwrap());
        Outcome::from(worker.output().unwrap())
    };
    worker(std::process::id()).exits(0).says("{\"Ok\":1}");
    assert_eq!(worker(std::process::id() + 1).exits(2).stdout, "");
}
