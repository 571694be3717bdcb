//! Nothing that was measured is lost or overwritten.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::harness::{Machine, Outcome, RSTAR, SHORT, TILE_16, TINY, assert_within, rounds, wait_until};

fn visits(journal: &str) -> Vec<Value> {
    let entries = journal.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    entries.map(|mut entry| entry["visit"].take()).filter(|visit| !visit.is_null()).collect()
}

#[test]
fn a_killed_run_resumes_where_it_stopped() {
    let mut machine = Machine::new("--pause-flag paused --fault pause=cuGraphUpload:85").with_config(SHORT);
    let mut run = machine.command("run sweep.toml --out out --kernel deepgemm").stderr(Stdio::null()).spawn().unwrap();
    wait_until("the run is under way", || machine.path("paused").exists());
    run.kill().unwrap();
    run.wait().unwrap();
    machine.change("");
    let kept = machine.journal();
    assert!((5..48).contains(&visits(&kept).len()), "{}", visits(&kept).len());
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
    // The supervisor, the worker that keeps NVML awake, and the one that hangs.
    assert_eq!(machine.processes().len(), 3);
    run.kill().unwrap();
    run.wait().unwrap();
    wait_until("the worker is gone", || machine.processes().is_empty());
}

#[test]
fn a_worker_whose_supervisor_died_before_it_started_takes_no_request() {
    let machine = Machine::new("");
    fs::write(machine.path("requests"), "{\"CountGpus\":{}}\n").unwrap();
    let worker = |supervisor: u32| {
        let mut worker = machine.command("worker");
        worker.env("RSTAR_SUPERVISOR", supervisor.to_string()).stdin(File::open(machine.path("requests")).unwrap());
        Outcome::from(worker.output().unwrap())
    };
    worker(std::process::id()).exits(0).says("{\"Ok\":1}");
    assert_eq!(worker(std::process::id() + 1).exits(2).stdout, "");
}

#[test]
fn a_named_worker_is_used_and_one_of_another_protocol_is_refused() {
    let machine = Machine::new("");
    let doctor_with = |script: &str| {
        fs::write(machine.path("worker"), format!("#!/bin/sh\n{script}\n")).unwrap();
        let mut doctor = machine.program("sh");
        let line = "chmod +x worker && RSTAR_WORKER=./worker exec \"$0\" doctor --only links";
        Outcome::from(doctor.args(["-c", line, RSTAR]).output().unwrap())
    };
    doctor_with(&format!("echo wrapped; exec '{RSTAR}' \"$@\"")).exits(0).says("worker: wrapped");
    doctor_with("read -r hello; echo 'rstar-reply {\"Ok\":99}'").exits(2).says("speaks protocol 99");
}

/// A finished run, with its result moved away.
fn finished() -> (Machine, Value) {
    let machine = Machine::new("").with_config(TINY);
    machine.sweep("").exits(3);
    let result = machine.result();
    fs::remove_file(machine.path("out/result.json")).unwrap();
    (machine, result)
}

#[test]
fn blank_lines_and_a_block_of_zeros_cost_only_the_steps_that_were_lost() {
    let (machine, _) = finished();
    let mut lines: Vec<_> = machine.journal().lines().map(str::to_owned).collect();
    // The zeros take the end of one visit, and stop right before the next.
    let (last, torn) = (lines.pop().unwrap(), lines.pop().unwrap());
    let journal = format!("{}\n\r\n{}{}{last}\n\0\0\0", lines.join("\n\n"), &torn[..40], "\0".repeat(4096));
    fs::write(machine.path("out/journal.jsonl"), journal).unwrap();
    machine.rstar("run --replay --out out").exits(1).says("ends 1 step(s) before").says("a block of zeros");
    assert_eq!(rounds(&machine.result()).len(), 3);
    machine.sweep("--resume").exits(3);
    assert_eq!(rounds(&machine.result()).len(), 4);
}

#[test]
fn a_journal_replays_from_a_read_only_folder_with_the_copies_that_really_rotated() {
    let (machine, result) = finished();
    let journal = machine.journal().replace("{\"weight_copies\":1}", "{\"weight_copies\":7}");
    fs::write(machine.path("out/journal.jsonl"), journal).unwrap();
    // Root may write anywhere, so it replays as nobody, with a binary that nobody can reach.
    assert!(Command::new("cp").arg(RSTAR).arg(machine.path("rstar")).status().unwrap().success());
    let set_mode = |name, mode| fs::set_permissions(machine.path(name), fs::Permissions::from_mode(mode)).unwrap();
    [("", 0o755), ("rstar", 0o755), ("out", 0o555), ("out/journal.jsonl", 0o444)]
        .into_iter()
        .for_each(|(name, mode)| set_mode(name, mode));
    let mut replay = Command::new(machine.path("rstar"));
    if fs::metadata(machine.path("out")).unwrap().uid() == 0 {
        replay.uid(65_534);
    }
    let output = replay.args(["run", "--replay", "--json", "--out"]).arg(machine.path("out")).output().unwrap();
    set_mode("out", 0o755);
    let point = Outcome::from(output).exits(3).says("is read-only").json()["points"][0].take();
    assert_eq!((&point["time_us"], &point["gemms"][0]["weight_copies"]), (&result["points"][0]["time_us"], &7.into()));
}
