//! One process a GPU, as a launcher starts them.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::harness::{Machine, Outcome, RSTAR, TINY, assert_within, items};
use crate::links::{link_names, short_with_links};

const TWO_NODES: &str = "--gpus 4 --gpus-per-node 2";

/// The result of four ranks under a real `mpirun`, or `None` where there is none.
fn under_mpirun(options: &str, message: &str) -> Option<Value> {
    if Command::new("mpirun").arg("--version").output().is_err() {
        assert!(std::env::var_os("CI").is_none(), "CI must have Open MPI's mpirun");
        std::io::stderr().write_all(b"skipped: mpirun is not installed\n").unwrap();
        return None;
    }
    let machine = Machine::new(&format!("{TWO_NODES} {options}")).with_config(&short_with_links());
    let mut mpirun = machine.program("mpirun");
    mpirun.args("--oversubscribe --bind-to none --mca oob_tcp_if_include lo --host 127.0.0.1:4 -np 4".split(' '));
    mpirun.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    let output = mpirun.args([RSTAR, "run", "sweep.toml", "--out", "out", "--json"]).stdin(Stdio::null()).output();
    // Output from any rank but 0 would spoil the JSON.
    let printed = Outcome::from(output.unwrap()).exits(0).says(message).json();
    assert_eq!((&printed, machine.processes()), (&machine.result(), Vec::new()));
    assert_within(&printed["fits"][0]["r_star"], 99.6, 0.1);
    Some(printed)
}

fn of_ranks(result: &Value, key: &str) -> Vec<Value> {
    items(&result["communication"]["ranks"]).iter().map(|rank| rank[key].clone()).collect()
}

#[test]
fn across_a_fabric_the_native_kernels_run_on_all_ranks() {
    let Some(result) = under_mpirun("--fabric --link-gbps 0.4", "links, round 1") else { return };
    assert_eq!(of_ranks(&result, "transport"), ["fabric"; 4]);
    assert!(of_ranks(&result, "clique").iter().all(Value::is_string));
    assert_eq!(link_names(&result).len(), 16);
    let position = link_names(&result).iter().position(|name| name == "native combine_dedup 4").unwrap();
    assert_within(&result["links"][position]["beta_gbps"], 0.4, 0.1);
}

#[test]
fn without_fabric_memory_only_nccl_crosses_nodes() {
    let Some(result) = under_mpirun("--fabric --fault no-imex", "nvidia-imex") else { return };
    assert_eq!(of_ranks(&result, "transport"), ["ipc", "ipc", "nccl_only", "nccl_only"]);
    let names = link_names(&result);
    let has = |name: &str| names.iter().any(|found| found == name);
    assert!(has("native dispatch 2") && has("nccl dispatch 4") && !has("native dispatch 4"), "{names:?}");
    assert_eq!((&result["domain"], &result["groups"][1]["kernel"]), (&json!(2), &json!("nccl")));
}

/// Starts one process for each of `arguments` as `torchrun` would, in a job of two ranks. Nothing stops the survivors.
fn by_hand(machine: &Machine, arguments: &[&str]) -> Vec<Outcome> {
    let start = |(rank, arguments): (usize, &&str)| machine.rank(rank, arguments).spawn().unwrap();
    let ranks: Vec<_> = arguments.iter().enumerate().map(start).collect();
    let outcomes = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap().into()).collect();
    assert_eq!(machine.processes(), [0; 0]);
    outcomes
}

#[test]
fn ranks_with_different_configs_are_refused_before_any_timing() {
    let machine = Machine::new("--gpus 2").with_config(&short_with_links());
    for rank in by_hand(&machine, &["", "--seed 2"]) {
        rank.exits(2).says("rank 1 has another config than rank 0");
    }
    assert!(!machine.journal().contains("visit"));
}

#[test]
fn two_ranks_on_one_gpu_are_refused() {
    let machine = Machine::new("--gpus 1").with_config(&short_with_links());
    by_hand(&machine, &["", ""]).remove(0).exits(2).says("Duplicate GPU").says("have a GPU each");
}

#[test]
fn a_rank_that_never_arrives_ends_the_wait_with_the_address() {
    let machine = Machine::new("--gpus 2").with_config(&format!("{}start_s = 2", short_with_links()));
    by_hand(&machine, &[""])
        .remove(0)
        .exits(2)
        .says("did not meet at 127.0.0.1:")
        .says("Rank 0 of 2 waits up to 2 s")
        .says("not every rank arrived within 2 s; absent: {1}");
    assert!(!machine.path("out").exists());
}

#[test]
fn a_rank_that_finds_no_rank_0_gives_up_at_its_deadline() {
    let machine = Machine::new("--gpus 2").with_config(&format!("{TINY}start_s = 1"));
    Outcome::from(machine.rank(1, "").output().unwrap()).exits(2).says("rank 0 did not answer within 1 s");
}

#[test]
fn fabric_memory_that_cannot_be_shared_makes_room_for_ipc() {
    // An arena takes over half of the memory.
    let machine = Machine::new("--gpus 2 --fabric --memory-mb 40 --fault fail=cuMemImportFromShareableHandle");
    let machine = machine.with_config(TINY);
    by_hand(&machine, &["", ""]).remove(0).exits(3).says("peer memory by ipc");
}

#[test]
fn a_job_cannot_do_without_a_recent_nccl() {
    let machine = Machine::new("--gpus 2 --gpu h100 --nccl 21403").with_config(&short_with_links());
    by_hand(&machine, &[""]).remove(0).exits(2).says("NCCL 2.14.3 is too old, as rstar needs 2.26.2");
}

#[test]
fn when_a_rank_dies_midway_rank_0_writes_what_it_has() {
    let machine = Machine::new("--gpus 2 --fault dies=1").with_config(&short_with_links());
    let mut ranks = by_hand(&machine, &["", ""]);
    ranks.remove(1).exits(1).says("rank 1: the worker died");
    ranks.remove(0).exits(1).says("FAILED: links stopped");
    assert!(!items(&machine.result()["communication"]["points"]).is_empty());
}

#[test]
fn nvidias_nccl_loads_under_its_versioned_name_with_every_symbol() {
    let folder = std::path::Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.toolchain/nccl/lib"));
    assert!(folder.join("libnccl.so.2").exists() && !folder.join("libnccl.so").exists(), "`make test` installs NCCL");
    let mut doctor = Command::new(RSTAR);
    doctor.args(["doctor", "--device", "cpu", "--json"]).env("LD_LIBRARY_PATH", folder).env_remove("RSTAR_NCCL");
    assert_eq!(Outcome::from(doctor.output().unwrap()).exits(0).json()["nccl"], "2.28.9");
}

#[test]
fn a_launchers_leftover_variables_stop_no_run_that_needs_no_other_rank() {
    let machine = Machine::new("").with_config(TINY);
    assert!(
        !items(&Outcome::from(machine.rank(1, "--dry-run --json").output().unwrap()).exits(0).json()["points"])
            .is_empty()
    );
    Outcome::from(machine.rank(1, "").env_remove("LOCAL_RANK").output().unwrap()).exits(3).says("Wrote");
    let machine =
        machine.with_config("[cpu]\nexpert_size = { hidden = 256, intermediate = 128 }\nexperts = [1]\nrows = [1]");
    Outcome::from(machine.rank(1, "--device cpu --dry-run").output().unwrap()).exits(0).says("threads");
}

#[test]
fn a_late_tenant_on_another_ranks_gpu_reaches_rank_0() {
    let machine = Machine::new("--gpus 2 --fault late-tenant=1");
    let machine = machine.with_config(&TINY.replace("[gpu.links]", "deadline_s = 8\n[gpu.links]"));
    by_hand(&machine, &["", ""]).remove(0).exits(3);
    let tenants = machine.result()["communication"]["tenants"].take();
    assert_eq!((items(&tenants).len(), &tenants[0][0], &tenants[0][1]["seen"]), (1, &json!(1), &json!("after")));
}
