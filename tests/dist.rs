//! What `make dist` and `make wheel` ship must start on RHEL 8, and in a container that has only the C library.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

const RSTAR: &str = env!("CARGO_BIN_EXE_rstar");
const NEWEST_GLIBC: [u32; 3] = [2, 28, 0];
const GLIBC_FILES: [&str; 7] =
    ["libc.so", "libm.so", "libdl.so", "libpthread.so", "librt.so", "libutil.so", "ld-linux"];

fn dist() -> PathBuf {
    let path = Path::new(RSTAR).with_file_name("rstar-dist");
    assert!(path.exists(), "run the tests with `make test`, which takes this binary out of the wheel");
    path
}

fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The libraries and symbol versions that `binary` needs and the oldest supported glibc lacks.
fn unportable_needs(binary: &Path) -> BTreeSet<String> {
    let listing =
        stdout(Command::new("readelf").args(["--wide", "--dynamic", "--version-info"]).arg(binary).env("LC_ALL", "C"));
    let words_after = |label| listing.split(label).skip(1).filter_map(|rest| rest.split([' ', ']']).next());
    let (libraries, versions): (Vec<_>, Vec<_>) =
        (words_after("Shared library: [").collect(), words_after("Name: ").collect());
    assert!(libraries.contains(&"libc.so.6") && !versions.is_empty(), "readelf's output was not understood: {listing}");

    let is_old_enough = |version: &str| {
        let numbers = version.strip_prefix("GLIBC_").unwrap_or(version).split('.').map(str::parse);
        numbers.collect::<Result<Vec<u32>, _>>().is_ok_and(|numbers| numbers[..] <= NEWEST_GLIBC[..])
    };
    let foreign = libraries.into_iter().filter(|library| !GLIBC_FILES.iter().any(|file| library.starts_with(file)));
    foreign.chain(versions.into_iter().filter(|version| !is_old_enough(version))).map(String::from).collect()
}

#[test]
fn the_dist_binary_needs_nothing_but_glibc_2_28() {
    assert_eq!(unportable_needs(&dist()), BTreeSet::new());
}

#[test]
fn the_check_objects_to_an_ordinary_link() {
    assert!(unportable_needs(Path::new(RSTAR)).contains("libgcc_s.so.1"));
}

#[test]
fn the_dist_binary_is_this_build_and_starts_workers_and_loads_libraries() {
    assert_eq!(stdout(Command::new(dist()).arg("--version")), stdout(Command::new(RSTAR).arg("--version")));
    // `make test` puts NCCL into .toolchain/.
    let report = stdout(Command::new(dist()).args(["doctor", "--device", "cpu", "--json"]).env_remove("RSTAR_NCCL"));
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert!(report["nccl"].is_string(), "{report}");
}

#[test]
fn the_wheel_gives_a_fresh_environment_the_command_and_the_typed_package() {
    let wheels = std::fs::read_dir(Path::new(RSTAR).with_file_name("wheel")).expect("`make test` builds the wheel");
    let wheel = wheels.flatten().next().unwrap().path();
    let folder = tempfile::tempdir().unwrap();
    let scripts = folder.path().join("bin");
    stdout(Command::new("python3").args(["-m", "venv"]).arg(folder.path()));
    let installed = |program: &str, arguments: &[&str]| {
        stdout(Command::new(scripts.join(program)).args(arguments).current_dir(&folder).env_clear())
    };
    installed("pip", &["install", "--no-index", wheel.to_str().unwrap()]);

    assert_eq!(unportable_needs(&scripts.join("rstar")), BTreeSet::new());
    assert_eq!(installed("rstar", &["--version"]), stdout(Command::new(RSTAR).arg("--version")));
    let program = "import importlib.resources, rstar
files = importlib.resources.files(rstar)
print(rstar.plan(gpu='b200', tokens=[256])['advice'][0]['recommended_ep'], (files / 'py.typed').is_file())
print('MIT License' in (files / 'NOTICES.txt').read_text())";
    assert_eq!(installed("python", &["-c", program]), "8 True\nTrue\n");
}
