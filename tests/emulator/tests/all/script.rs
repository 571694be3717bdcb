//! The command line of `scripts/emulate`.

use std::path::Path;
use std::process::{Command, Output};

use rstar_emulator::config::Mode;

/// The script only links to the library, so any file can stand in for it.
fn emulate(arguments: &[&str]) -> Output {
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in.so");
    std::fs::write(&library, "").unwrap();
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/emulate"));
    script.args(arguments).env("RSTAR_EMULATOR_LIBRARY", library).env("RSTAR_EMULATOR_GPUS", "9").output().unwrap()
}

#[test]
fn the_command_gets_the_settings_and_the_libraries_and_gives_the_exit_code() {
    let report = r#"cd "${LD_LIBRARY_PATH%%:*}" && ls -L libcuda.so libnvidia-ml.so.1 &&
        echo $RSTAR_EMULATOR_LAUNCH_US $RSTAR_EMULATOR_FAULTS $RSTAR_EMULATOR_GPUS; exit 7"#;
    let output = emulate(&["--launch-us", "0.5", "--fault", "timer", "--fault", "hang=gemm", "--", "sh", "-c", report]);
    assert_eq!(String::from_utf8_lossy(&output.stdout), "libcuda.so\nlibnvidia-ml.so.1\n0.5 timer hang=gemm\n");
    assert_eq!(output.status.code(), Some(7));
}

#[test]
fn bad_usage_exits_with_2_and_names_the_cause() {
    for (arguments, named) in [
        (&["--gpu", "v100", "--", "true"][..], "v100"),
        (&["--log", "/", "--", "true"], "cannot append"),
        (&["--fault", "skip-wait=gemm", "--", "true"], "skip-wait=gemm"),
        (&["--fault", "gremlins", "--", "true"], "gremlins"),
        (&["--fault", "crash=", "--", "true"], "crash="),
        (&["--fault", "fail=cuInit:0", "--", "true"], "fail=cuInit:0"),
        (&["--fault", "lose=cuInit", "--", "true"], "needs --lost-flag"),
        (&["--gbps", "0.0", "--", "true"], "zero"),
        (&["--sms"], "--sms"),
        (&["true"], "after --"),
        (&["--"], "no command"),
        (&[], "no command"),
    ] {
        let output = emulate(arguments);
        assert_eq!(output.status.code(), Some(2), "{arguments:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(named), "{output:?}");
    }
}

#[test]
fn every_fault_in_the_help_is_known_to_the_script_and_to_the_library() {
    let help = String::from_utf8(emulate(&["--help"]).stdout).unwrap();
    let list = help.split_once("may be repeated:").unwrap().1.split_once("TEXT picks").unwrap().0;
    let faults: Vec<_> = list
        .split(',')
        .map(|fault| {
            fault
                .trim()
                .replace("=N", "=2")
                .replace(":N", ":2")
                .replace("PERCENT:MS", "20:500")
                .replace("PERIOD", "900")
        })
        .flat_map(|fault| match fault.strip_suffix("MODE") {
            Some(stem) => Mode::NAMES.map(|(mode, _)| format!("{stem}{mode}")).into(),
            None => vec![fault],
        })
        .collect();
    assert_eq!(faults.len(), 47);
    for fault in faults {
        assert!(fault.parse::<rstar_emulator::config::Fault>().is_ok(), "{fault}");
        assert!(
            emulate(&["--lost-flag", "lost", "--pause-flag", "paused", "--fault", &fault, "--", "true"])
                .status
                .success(),
            "{fault}"
        );
    }
}

#[test]
fn nccl_is_linked_under_its_versioned_name_unless_it_is_left_out() {
    let list = r#"ls "${LD_LIBRARY_PATH%%:*}" | grep nccl"#;
    assert_eq!(emulate(&["--", "sh", "-c", list]).stdout, b"libnccl.so.2\n");
    assert_eq!(emulate(&["--nccl", "none", "--", "sh", "-c", list]).stdout, b"");
}

#[test]
fn cublaslt_is_linked_only_on_request() {
    let list = r#"ls "${LD_LIBRARY_PATH%%:*}" | grep cublas"#;
    assert_eq!(emulate(&["--cublaslt", "--", "sh", "-c", list]).stdout, b"libcublasLt.so.13\n");
    assert_eq!(emulate(&["--", "sh", "-c", list]).stdout, b"");
}

#[test]
fn rstar_is_told_to_load_the_emulated_libraries_or_none() {
    let list =
        r#"for file in "$RSTAR_NCCL" "$RSTAR_CUBLASLT"; do basename "$(readlink "$file" || echo "no $file")"; done"#;
    assert_eq!(emulate(&["--", "sh", "-c", list]).stdout, b"stand-in.so\nlibcublasLt.so.13\n");
    assert_eq!(
        emulate(&["--nccl", "none", "--cublaslt", "--", "sh", "-c", list]).stdout,
        b"libnccl.so.2\nstand-in.so\n"
    );
}
