//! All-to-all among the GPUs of one node.

use serde_json::{Value, json};

use crate::harness::{Machine, SHORT, TINY, assert_within, items, number};

/// Few GEMM points and few exchanges. Keys of `[gpu.links]` may be appended.
pub fn short_with_links() -> String {
    format!(
        "{SHORT}deadline_s = 20\n[gpu.links]\ntokens = [1, 16, 256]\nhot = 1\nrounds = 1\nsamples = 1\nsample_ms = 0.25\n"
    )
}

/// Each fitted link of a result, as `kernel op gpus`.
pub fn link_names(result: &Value) -> Vec<String> {
    let name = |link: &Value| {
        format!("{} {} {}", link["kernel"].as_str().unwrap(), link["op"].as_str().unwrap(), link["gpus"])
    };
    items(&result["links"]).iter().map(name).collect()
}

fn checks(options: &str, code: i32) -> Vec<Value> {
    let report = Machine::new(options).rstar("doctor --only links --json").exits(code).json();
    items(&report["links"]["checks"]).to_vec()
}

#[test]
fn dispatch_and_combine_are_exact_with_empty_ranks_one_expert_and_a_late_rank() {
    for (gpu, gpus) in [("b200", 2), ("h100", 4), ("b200", 8)] {
        let checks = checks(&format!("--gpu {gpu} --gpus {gpus}"), 0);
        let native = checks.iter().filter(|check| check["kernel"] == "native" && check["gpus"] == gpus);
        let scenarios: Vec<_> = native.map(|check| &check["scenario"]).collect();
        assert_eq!(scenarios, ["uniform", "empty ranks", "one expert", "late rank"]);
        assert!(checks.len() == 8 && checks.iter().all(|check| check["failure"].is_null()), "{checks:?}");
    }
}

#[test]
fn a_kernel_without_its_fence_fails_the_check() {
    let checks = checks("--gpus 2 --fault missing-fence", 1);
    assert_eq!((&checks[0]["kernel"], &checks[0]["failure"]), (&json!("native"), &json!("wrong_output")));
}

#[test]
fn four_gpus_find_the_planted_link() {
    let machine = Machine::new("--gpus 4 --link-gbps 0.3 --link-us 150 --launch-us 2 --steady");
    machine.rstar("run emulated --kernel deepgemm --out out").exits(0).says("peer memory by ipc");
    let result = machine.result();
    assert_eq!((items(&result["links"]).len(), &result["domain"]), (2 * 2 * 4 * 2, &json!(4)));
    for link in items(&result["links"]).iter().filter(|link| link["kernel"] == "native") {
        // A dispatch first sends its counts, in a launch of its own.
        let launches = if link["op"].as_str().unwrap().starts_with("dispatch") { 2.0 } else { 1.0 };
        assert_within(&link["alpha_us"], launches * 152.0, 0.1);
        assert_within(&link["beta_gbps"], 0.3, 0.1);
    }

    let plan = machine.rstar("plan --profile out --ep 4 --tokens 256 --json").exits(0).json();
    assert_eq!(json!([plan["origin"], plan["rows"][0]["link_kernel"]]), json!(["emulated", "native"]));

    let group = &result["groups"][1];
    assert_within(&group["ceiling_gbps"], 0.3, 0.1);
    for (copies, formula) in items(&group["copies"]).iter().zip([4.5, 2.466]) {
        assert_within(&copies["formula"], formula, 0.001);
        assert_within(&copies["measured"], formula, 0.05);
    }
    let (step, tflops) = (&group["steps"][0], number(&result["fits"][0]["tflops"]));
    let (bytes, operations) = (256.0 * 4.5 * (512.0 + 512.0), 256.0 * 7.0 * 2.0 * 3.0 * 256.0 * 128.0);
    assert_within(&step["comm_over_compute"], (3.0 * 152e-6 + bytes / 0.3e9) / (operations / tflops / 1e12), 0.1);
    assert_within(&step["comm_over_compute_formula"], (bytes / 900e9) / (operations / 4.5e15), 0.001);

    let points = items(&result["communication"]["points"]);
    let point = |hot: bool, kernel: &str| {
        let case = json!([4, 256, "dispatch", hot, kernel]);
        points.iter().find(|p| json!([p["gpus"], p["tokens"], p["op"], p["hot"], p["kernel"]]) == case).unwrap()
    };
    assert_eq!(point(false, "native")["bytes_out"], point(false, "nccl")["bytes_out"]);
    assert_within(&point(false, "native")["local_bytes"], 256.0 * 1.5 * 512.0, 0.15);
    assert!(number(&point(true, "native")["bytes_in"]) > number(&point(false, "native")["bytes_in"]));
}

#[test]
fn one_gpu_says_that_links_were_not_measured() {
    for (options, arguments) in [("", ""), ("--gpus 2", "--device cuda:1")] {
        let machine = Machine::new(options).with_config(SHORT);
        machine.sweep(arguments).exits(0).says("links were not measured");
        assert_eq!(machine.result()["links"], json!([]));
    }
}

#[test]
fn device_all_names_the_slow_gpu() {
    let machine = Machine::new("--gpus 3 --fault slow=1").with_config(&format!("{SHORT}[gpu.links]\ntokens = []"));
    machine.sweep("--device all").exits(0).says("More than 5% off the median: cuda:1\n");
    assert_within(&machine.result()["node"][1]["off_median"], -0.1, 0.1);
    assert!(machine.path("out/cuda2/result.json").exists());
}

fn kernels_timed(options: &str, message: &str) -> Vec<Value> {
    let machine = Machine::new(&format!("--gpus 2 {options}")).with_config(&short_with_links());
    machine.sweep("").exits(0).says(message);
    items(&machine.result()["links"]).iter().map(|link| link["kernel"].clone()).collect()
}

#[test]
fn without_peer_access_nccl_alone_is_timed() {
    assert_eq!(kernels_timed("--fault no-peer-access", "from rank 0 to rank 1, no peer access"), ["nccl"; 4]);
}

#[test]
fn with_a_missing_or_old_nccl_the_native_kernels_alone_are_timed() {
    assert_eq!(kernels_timed("--nccl 22501", "NCCL 2.25.1 is too old, as rstar needs 2.26.2"), ["native"; 4]);
    assert_eq!(kernels_timed("--nccl none", "NCCL was not found"), ["native"; 4]);
}

#[test]
fn a_link_kernel_that_faults_does_not_cost_the_other_its_points() {
    for (fault, survivor) in [("crash=combine", "nccl"), ("fail=ncclRecv", "native")] {
        let machine = Machine::new(&format!("--gpus 2 --fault {fault}")).with_config(TINY);
        machine.sweep("").exits(1).says("links stopped at");
        let result = machine.result();
        let points = items(&result["communication"]["points"]).iter();
        assert_eq!(points.filter(|point| point["kernel"] == survivor && point["op"] != "peer_copy").count(), 4);
    }
}

#[test]
fn writes_that_never_arrive_end_at_the_deadline_and_name_the_rank() {
    let machine = Machine::new("--gpus 2 --nccl none --fault lost-writes=1").with_config(&short_with_links());
    machine.sweep("").exits(1).says("of 1 tokens on 2 GPUs").says("no signal from rank 1 within 10 s");
    assert_within(&machine.result()["fits"][0]["r_star"], 99.6, 0.1);
    assert_eq!(machine.processes(), [0; 0]);
}

#[test]
fn a_rank_that_dies_is_named_and_the_run_resumes_with_its_points() {
    let mut machine = Machine::new("--gpus 2 --fault dies=1").with_config(&short_with_links());
    machine.sweep("").exits(1).says("rank 1: the worker died");
    let kept = items(&machine.result()["communication"]["points"]).to_vec();
    assert!(!kept.is_empty() && machine.processes().is_empty());

    machine.change("--gpus 2");
    machine.sweep("--resume").exits(0);
    let result = machine.result();
    assert!(kept.iter().all(|point| items(&result["communication"]["points"]).contains(point)));
    assert_eq!(link_names(&result).len(), 8);
}

#[test]
fn exchanges_are_checked_through_a_graph_as_they_are_timed() {
    assert!(checks("--gpus 2 --fault fail=cuGraphLaunch", 1).iter().all(|check| check["failure"] == "fault"));
}

#[test]
fn links_are_heated_and_carry_clocks_throttle_reasons_and_timer_ratios() {
    let config = TINY.replace("heat_ms = 0", "heat_ms = 10");
    let machine = Machine::new("--gpus 2 --fault throttle").with_config(&config);
    assert_eq!(machine.sweep("").exits(3).stderr.matches("heating,").count(), 2);
    for point in items(&machine.result()["communication"]["points"]) {
        let round = &point["rounds"][0];
        assert!(number(&round["timer_ratio"]) > 0.0 && number(&round["clock_mhz"]) > 0.0, "{round}");
        assert_eq!(round["throttle_reasons"], json!(["board_limit", "sw_power_cap"]));
    }
}

#[test]
fn a_timer_that_disagrees_with_the_host_leaves_links_unfitted() {
    let machine = Machine::new("--gpus 2 --fault timer --steady")
        .with_config(&TINY.replace("tokens = [1]", "tokens = [1, 16, 64]"));
    machine.sweep("").exits(3).says("No link was fitted: the GPU's timer disagrees");
    assert_eq!((&machine.result()["links"], &machine.result()["groups"]), (&json!([]), &json!([])));
}

#[test]
fn a_link_whose_time_hardly_grows_is_refused_by_name_with_its_bound() {
    let machine = Machine::new("--gpus 2 --nccl none --link-gbps 50");
    let said = machine.with_config(&TINY.replace("tokens = [1]", "tokens = [1, 4, 16]")).sweep("").exits(3);
    said.says("native dispatch on 2 GPUs: refused, since its time only goes from").says("It carries at least");
}
