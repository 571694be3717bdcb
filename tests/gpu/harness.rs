use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use rayon::prelude::*;
use serde_json::Value;
use tempfile::TempDir;

pub const RSTAR: &str = env!("CARGO_BIN_EXE_rstar");

/// Parts of the mangled names of DeepGEMM's variants, by which the emulator picks one for a fault.
pub const TILE_16: &str = "Lj16ELj128ELj128E";
pub const TILE_64: &str = "Lj64ELj128ELj128E";

/// The `emulated` config with fewer points, for tests that are not about accuracy. Keys may be appended.
pub const SHORT: &str = "[gpu]
expert_size = { hidden = 256, intermediate = 128 }
experts = [2, 4]
rows = [1, 4, 16, 64, 128, 512]
token_tiles = [16, 64, 128]
rounds = 2
ranking_rounds = 0
heat_ms = 0
settle_ms = 0
point_ms = 1
idle_ms = 1
probes = false
";

/// One point and one exchange, for tests that need many runs. Its exit code is 3. Keys of `[gpu.links]` may be appended.
pub const TINY: &str = "[gpu]
expert_size = { hidden = 128, intermediate = 128 }
experts = [1]
rows = [1]
token_tiles = [16]
rotate = false
rounds = 2
heat_ms = 0
settle_ms = 0
point_ms = 1
sample_ms = 0.25
[gpu.links]
tokens = [1]
hot = 1
rounds = 1
samples = 1
sample_ms = 0.25
";

/// An emulated machine and a folder to work in.
pub struct Machine {
    options: String,
    folder: TempDir,
    /// Where its ranks meet.
    address: OnceLock<String>,
}

pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Machine {
    /// `options` are those of `scripts/emulate`, with a comma for a space within a value.
    pub fn new(options: &str) -> Self {
        Self { options: options.into(), folder: TempDir::new().unwrap(), address: OnceLock::new() }
    }

    pub fn change(&mut self, options: &str) {
        self.options = options.into();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes `sweep.toml`.
    pub fn with_config(self, text: &str) -> Self {
        fs::write(self.path("sweep.toml"), text).unwrap();
        self
    }

    pub fn program(&self, program: &str) -> Command {
        let library = Path::new(RSTAR).with_file_name("librstar_emulator.so");
        assert!(library.exists(), "run the tests with `make test`, which builds the emulator");
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/emulate"));
        command.args(self.options.split_whitespace().map(|word| word.replace(',', " "))).args(["--", program]);
        command.env("RSTAR_EMULATOR_LIBRARY", library).current_dir(&self.folder);
        // Compiling takes seconds for each kernel, so only `compiled.rs` does it.
        command.env("RSTAR_NVRTC", "none");
        // The tests may themselves run as a job on a GPU cluster.
        for inherited in ["CUDA_VISIBLE_DEVICES", "RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "NCCL_COMM_ID"] {
            command.env_remove(inherited);
        }
        // Tests look for whole phrases, which wrapping would break.
        command.env("COLUMNS", "1000");
        command
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(RSTAR);
        command.args(arguments.split_whitespace());
        command
    }

    pub fn rstar(&self, arguments: &str) -> Outcome {
        self.command(arguments).output().unwrap().into()
    }

    /// Runs `sweep.toml` into `out`, on DeepGEMM alone unless `arguments` name the kernels.
    pub fn sweep(&self, arguments: &str) -> Outcome {
        let kernel = if arguments.contains("--kernel") { "" } else { "--kernel deepgemm" };
        self.rstar(&format!("run sweep.toml --out out {kernel} {arguments}"))
    }

    /// One of two ranks that run `sweep.toml` into `out`, as `torchrun` would start it.
    pub fn rank(&self, rank: usize, arguments: &str) -> Command {
        let mut command = self.command(&format!("run sweep.toml --out out {arguments}"));
        command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
        command.envs([("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1")]);
        command
            .env("NCCL_COMM_ID", self.address.get_or_init(free_address))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    /// The lines of `--calls calls`: a function, and its count or `struck`.
    pub fn calls(&self) -> Vec<(String, String)> {
        let text = fs::read_to_string(self.path("calls")).unwrap_or_default();
        text.lines().filter_map(|line| line.split_once(' ')).map(|(call, count)| (call.into(), count.into())).collect()
    }

    pub fn result(&self) -> Value {
        serde_json::from_slice(&fs::read(self.path("out/result.json")).unwrap()).unwrap()
    }

    pub fn journal(&self) -> String {
        fs::read_to_string(self.path("out/journal.jsonl")).unwrap_or_default()
    }

    /// The ids of the live processes that work in this machine's folder.
    pub fn processes(&self) -> Vec<i32> {
        let folder = self.folder.path().canonicalize().unwrap();
        let here = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter(|entry| fs::read_link(entry.path().join("cwd")).is_ok_and(|cwd| cwd == folder));
        here.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }
}

/// Below the ports that Linux hands out, above those that rstar derives, and never the same twice.
fn free_address() -> String {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let first = 29_600 + (std::process::id() % 10) as u16 * 300;
    let addresses = std::iter::repeat_with(|| format!("127.0.0.1:{}", first + TAKEN.fetch_add(1, Ordering::Relaxed)));
    addresses.take(300).find(|address| TcpListener::bind(address).is_ok()).expect("no port is free")
}

/// Some runs wait for a deadline or for each other, so several share a core.
pub fn in_parallel<C: Sync, T: Send>(cases: &[C], run: impl Fn(&C) -> T + Sync) -> Vec<T> {
    let threads = rayon::ThreadPoolBuilder::new().num_threads(6).build().unwrap();
    threads.install(|| cases.par_iter().with_max_len(1).map(&run).collect())
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code().unwrap_or(-1), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Outcome {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}\n{}", self.stdout, self.stderr);
        assert!(!self.stderr.contains("panicked"), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no `{text}` in\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

#[track_caller]
pub fn items(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no array"))
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

#[track_caller]
pub fn assert_within(value: &Value, expected: f64, share: f64) {
    assert!((number(value) / expected - 1.0).abs() <= share, "{value} is not within {share} of {expected}");
}

/// Every round of every GEMM of every point.
pub fn rounds(result: &Value) -> Vec<&Value> {
    items(&result["points"])
        .iter()
        .flat_map(|point| items(&point["gemms"]))
        .flat_map(|gemm| items(&gemm["rounds"]))
        .collect()
}

#[track_caller]
pub fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(180);
    while !condition() {
        assert!(Instant::now() < deadline, "still waiting until {what}");
        std::thread::sleep(Duration::from_millis(3));
    }
}
