//! The command line on a machine without a GPU, and the CPU device.

use std::io::Write;
use std::process::Stdio;

use assert_cmd::Command;
use serde_json::Value;
use tempfile::TempDir;

const RSTAR: &str = env!("CARGO_BIN_EXE_rstar");

/// The exit code, standard output and standard error.
fn rstar(arguments: &str) -> (i32, String, String) {
    let folder = TempDir::new().unwrap();
    let mut command = Command::new(RSTAR);
    command.args(arguments.split_whitespace()).current_dir(&folder).env("RSTAR_CACHE_DIR", folder.path());
    let output = command.env_remove("COLUMNS").output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn dry_run(arguments: &str) -> Value {
    let (code, stdout, stderr) = rstar(&format!("run --dry-run --json {arguments}"));
    assert_eq!(code, 0, "{stderr}");
    serde_json::from_str(&stdout).unwrap()
}

#[test]
fn without_a_driver_a_plain_run_refuses_and_auto_takes_the_cpu_and_says_so_first() {
    if std::path::Path::new("/proc/driver/nvidia").exists() {
        return writeln!(std::io::stderr(), "skipped: this machine has an NVIDIA driver").unwrap();
    }
    let (code, _, stderr) = rstar("run");
    assert!(code == 2 && stderr.contains("no NVIDIA driver") && stderr.contains("--device cpu"), "{stderr}");
    let (code, stdout, stderr) = rstar("doctor --device auto");
    assert!(code == 0 && stdout.contains("simd  f32") && stderr.starts_with("No NVIDIA driver"), "{stdout}{stderr}");
}

#[test]
fn the_cpu_device_verifies_and_times_every_point() {
    let (code, stdout, stderr) = rstar("run emulated --device cpu --json");
    // Whether a fit comes out depends on what else the machine is doing.
    assert!(code == 0 || code == 3, "{stderr}");
    let result: Value = serde_json::from_str(&stdout).unwrap();
    let points = result["points"].as_array().unwrap();
    assert_eq!((points.len(), result["failures"].as_array().unwrap().len()), (21, 0));
    assert!(points.iter().all(|point| point["time_us"].as_f64().unwrap() > 0.0));
    let ceiling = |name: &str| result["ceilings"][name].as_f64().unwrap();
    assert!(stderr.contains("report.html"), "{stderr}");
    assert_eq!(result["origin"], "measured");
    assert_eq!(result["fits"][0]["r_star_formula"], 2.0 * ceiling("tflops") / ceiling("tbps"));
}

#[test]
fn the_quick_sweep_is_planned_within_a_minute_on_every_gpu() {
    for gpu in ["b200", "gb200", "b300", "gb300", "h100", "h100-pcie", "h200", "h800", "h20"] {
        let plan = dry_run(&format!("--gpu {gpu}"));
        assert!(plan["expected_s"].as_f64().unwrap() < 60.0, "{gpu}: {}", plan["expected_s"]);
        // The two largest launches are left out. H20's threshold is so low that two whole row counts are.
        assert_eq!(plan["points"].as_array().unwrap().len(), if gpu == "h20" { 36 } else { 40 });
    }
}

#[test]
fn an_h100_with_every_library_is_planned_to_meet_qualifys_time_goals() {
    let quick = dry_run("--gpu h100");
    let kernels = Vec::from_iter(quick["kernels"].as_array().unwrap().iter().map(|kernel| &kernel["name"]));
    assert_eq!(kernels, ["deepgemm", "native", "cublaslt"]);
    assert!(quick["expected_s"].as_f64().unwrap() <= 50.0, "{}", quick["expected_s"]);

    let plan: Value = serde_json::from_str(&rstar("qualify --dry-run --gpu h100 --json").1).unwrap();
    assert!(plan["stages"].as_array().unwrap().iter().all(|stage| stage["expected_s"].as_f64() > Some(0.0)), "{plan}");
    // Even two cores, at 4 s for each kernel, compile in the time that is left.
    let compiling_s = plan["compiles"]["kernels"].as_f64().unwrap() * 4.0 / 2.0;
    assert!(plan["expected_s"].as_f64().unwrap() + compiling_s <= 480.0, "{plan}");
}

#[test]
fn a_dry_run_for_another_gpu_needs_none_of_its_libraries() {
    assert_eq!(dry_run("--gpu a100")["kernels"][0]["name"], "cublaslt");
}

#[test]
fn a_dry_run_lists_points_memory_and_time() {
    let (code, stdout, _) = rstar("run --dry-run --gpu b200");
    assert_eq!(code, 0);
    // The first table holds a digest of DeepGEMM's headers, which a user may replace.
    // The time to compile, which comes last, depends on the host's cores.
    let (stable, _) = stdout.split_once("\n\n").unwrap().1.split_once(" before the first sweep, about ").unwrap();
    insta::assert_snapshot!(stable);
    assert_eq!(dry_run("--gpu b200 --no-jit")["compiles"], Value::Null);
}

#[test]
fn a_model_with_few_experts_still_gets_three_expert_counts() {
    let plan = dry_run("--gpu h100 --model mixtral-8x7b");
    let mut counts: Vec<_> = plan["points"].as_array().unwrap().iter().map(|point| point["experts"].clone()).collect();
    counts.dedup();
    assert_eq!(counts, [1, 2, 4]);
}

#[test]
fn bad_names_exit_2_and_suggest_the_nearest() {
    for (arguments, expected) in [
        ("run quik", "did you mean `quick`?"),
        ("run --model deepseek-v33", "did you mean `deepseek-v3`?"),
        ("run --precision fp4fp8", "did you mean `fp4-fp8`?"),
        ("run --device cudo", "did you mean `cuda`?"),
        ("run --dry-run --gpu b2000", "did you mean `b200`?"),
        ("run missing.toml", "cannot read missing.toml"),
        ("run --device cpu --precision fp8", "--precision f32"),
        ("run --device cpu --resume --out nowhere", "holds no run to resume"),
    ] {
        let (code, _, stderr) = rstar(arguments);
        assert!(code == 2 && stderr.contains(expected), "{arguments}: {stderr}");
    }
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = std::process::Command::new(RSTAR);
    let output =
        command.args(["run", "--dry-run", "--gpu", "b200"]).stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}

#[test]
fn the_version_names_the_compiler_and_the_kernels_of_the_build() {
    let (_, version, _) = rstar("--version");
    assert!(version.starts_with(concat!("rstar ", env!("CARGO_PKG_VERSION"))), "{version}");
    let nvcc = &dry_run("--gpu b200")["build"]["nvcc"];
    for expected in
        [&format!("nvcc {}", nvcc.as_str().unwrap()), "native for sm_90a: fp8", "deepgemm for sm_100f: fp4-fp8"]
    {
        assert!(version.contains(expected), "{version}");
    }
}

#[test]
fn bash_completes_commands_and_values_but_not_the_hidden_worker() {
    let (_, script, _) = rstar("completions bash");
    let complete = |line: &str| {
        let call = "COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _rstar rstar \"${COMP_WORDS[-1]}\" \"${COMP_WORDS[-2]}\"";
        let program = format!("{script}\nCOMP_WORDS=(rstar {line}); {call}; echo ${{COMPREPLY[@]}}");
        String::from_utf8(Command::new("bash").write_stdin(program).output().unwrap().stdout).unwrap()
    };
    assert_eq!(
        ["comp", "export r --format ai", "w"].map(complete),
        ["compare completions\n", "aiconfigurator\n", "\n"]
    );
}

#[test]
fn no_color_turns_colour_off() {
    for arguments in ["--help", "run --no-such-flag"] {
        let is_coloured = |no_color: &str| {
            let mut command = Command::new(RSTAR);
            let output = command
                .args(arguments.split(' '))
                .env("CLICOLOR_FORCE", "1")
                .env("NO_COLOR", no_color)
                .output()
                .unwrap();
            [output.stdout, output.stderr].concat().contains(&0x1b)
        };
        assert_eq!((is_coloured(""), is_coloured("1")), (true, false), "{arguments}");
    }
}
