//! Made-up results of a quick sweep on a B200, with planted rates and seeded noise.

use std::sync::LazyLock;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::Folder;

pub const SERIAL: &str = "GPU-0a1b2c3d-4e5f-6071-8293-a4b5c6d7e8f9";
pub const WEIGHTS: f64 = 3.0 * 5120.0 * 2304.0;
const ROWS: [u32; 13] = [1, 4, 16, 32, 64, 128, 192, 256, 384, 512, 1024, 2048, 4096];

/// The true figures of a run.
#[derive(Clone, Copy)]
pub struct Planted {
    pub tbps: f64,
    pub tflops: f64,
    pub t0_us: f64,
    pub link_gbps: f64,
    /// The deviation of each point in each round, and of each round as a whole.
    pub noise: (f64, f64),
}

pub const USUAL: Planted = Planted { tbps: 6.5, tflops: 3000.0, t0_us: 15.0, link_gbps: 600.0, noise: (0.0, 0.0) };

static FITTED: LazyLock<Value> = LazyLock::new(|| fitted(&USUAL.unfitted(&mut generator(0))));

/// `run` with its fits made again.
pub fn fitted(run: &Value) -> Value {
    let output = Folder::with("result.json", run.to_string()).command("fit result.json --json").output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
}

pub fn usual_run() -> Value {
    FITTED.clone()
}

/// The streams of neighbouring seeds are correlated, so the seed is scrambled first.
fn generator(seed: u64) -> Rng {
    Rng::with_seed(Rng::with_seed(seed).fork().u64(..))
}

fn normal(random: &mut Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}

fn median(mut rounds: [f64; 3]) -> f64 {
    rounds.sort_by(f64::total_cmp);
    rounds[1]
}

impl Planted {
    pub fn time(&self, rows: f64, experts: f64) -> f64 {
        let (read, arithmetic) = (WEIGHTS * 0.53125 / self.tbps / 1e6, 2.0 * WEIGHTS * rows / self.tflops / 1e6);
        self.t0_us + experts * (read.powi(3) + arithmetic.powi(3)).cbrt()
    }

    /// These timings under the usual run's fits, which a comparison uses only as its starting point.
    pub fn run(&self, seed: u64) -> Value {
        let (mut run, mut own) = (usual_run(), self.unfitted(&mut generator(seed)));
        (run["points"], run["communication"]) = (own["points"].take(), own["communication"].take());
        run
    }

    /// The same for a table, which has each point once.
    pub fn table(&self, seed: u64) -> String {
        let mut random = generator(seed);
        let mut line = |(rows, experts): (u32, u32)| {
            let time = self.time(rows.into(), experts.into()) * (1.0 + self.noise.0 * normal(&mut random));
            format!("{rows},{experts},{time}\n")
        };
        "rows_per_expert,experts,time_us\n".to_owned() + &grid().map(&mut line).collect::<String>()
    }

    fn unfitted(&self, random: &mut Rng) -> Value {
        let drift = [(); 3].map(|()| 1.0 + self.noise.1 * normal(random));
        let mut rounds = |time: f64| drift.map(|drift| time * drift * (1.0 + self.noise.0 * normal(random)));
        let mut points = Vec::new();
        for (kernel, slowness) in [("deepgemm", 1.0), ("native", 1.1)] {
            let time = |(rows, experts): (u32, u32)| slowness * self.time(rows.into(), experts.into());
            points.extend(grid().map(|place| point(kernel, place, rounds(time(place)))));
        }
        let cases = [2, 8].into_iter().flat_map(|gpus| ["dispatch", "combine"].map(|op| (gpus, op)));
        let cases = cases.flat_map(|case| [1, 4, 16, 64, 256, 1024, 4096, 32768].map(|tokens| (case, tokens)));
        let transfer = |((gpus, op), tokens): ((u32, &str), u32)| {
            let bytes = tokens * 5 * 5376;
            let round = |time| {
                json!({ "at_s": 0, "time_us": time, "samples": 9, "throttled_samples": 0, "launches_per_sample": 8,
                    "throttle_reasons": [] })
            };
            let times = rounds(12.0 + f64::from(bytes) / self.link_gbps / 1e3);
            json!({ "gpus": gpus, "hot": false, "tokens": tokens, "kernel": "native", "op": op, "bytes_out": bytes,
                "bytes_in": bytes, "local_bytes": 0, "copies_per_token": 5, "time_us": median(times), "rounds": times.map(round) })
        };
        let transfers: Vec<_> = cases.map(transfer).collect();
        let rank = |rank| json!({ "rank": rank, "node": 0, "gpu": "NVIDIA B200", "uuid": SERIAL, "transport": "fabric", "clique": "c0ffee/7" });
        // The read probe has 2.5 µs of fixed cost, and 7.2 TB/s.
        let read = |bytes: u64| json!({ "probe": { "read": bytes }, "amount": bytes, "time_us": 2.5 + bytes as f64 / 7.2e6, "rounds_us": [] });
        let matrix = json!({ "probe": "matrix", "amount": 4e12, "time_us": 1000, "rounds_us": [] });
        let mut run = setup();
        run["points"] = points.into();
        run["probes"] = (10..16).map(|power| read(1 << (2 * power))).chain([matrix]).collect();
        run["communication"] =
            json!({ "ranks": Vec::from_iter((0..8).map(rank)), "nccl": "2.28.9", "tenants": [], "points": transfers });
        run
    }
}

fn grid() -> impl Iterator<Item = (u32, u32)> {
    [6, 24, 96].into_iter().flat_map(|experts| ROWS.map(|rows| (rows, experts)))
}

fn point(kernel: &str, (rows, experts): (u32, u32), times: [f64; 3]) -> Value {
    let gemm = |name: &str, n: u32, k: u32, share: f64| {
        let round = |(index, time): (usize, &f64)| {
            json!({ "at_s": 20.0 * index as f64 + f64::from(rows + experts).log2(), "time_us": time * share, "samples": 9,
                "throttled_samples": u32::from(rows > 1024), "launches_per_sample": 8, "timer_ratio": 1,
                "clock_mhz": 1965 - rows / 20, "power_w": 600 + rows / 11, "throttle_reasons": [] })
        };
        json!({ "gemm": name, "shape": { "n": n, "k": k }, "tile": "16x128", "weight_copies": 8, "rotated_bytes": 1u64 << 32,
            "time_us": median(times) * share, "rounds": Vec::from_iter(times.iter().enumerate().map(round)), "histogram_ns": [] })
    };
    json!({ "kernel": kernel, "regime": "sustained", "tiles": "tuned", "routing": "even", "experts": experts,
        "ep": 384 / experts, "rows_per_expert": rows, "time_us": median(times),
        "gemms": [gemm("gate_up", 4608, 5120, 2.0 / 3.0), gemm("down", 5120, 2304, 1.0 / 3.0)] })
}

fn setup() -> Value {
    let kernel = |name| {
        json!({ "name": name, "version": "1.0", "precision": "fp4-fp8", "tiles": [{ "name": "16x128", "tokens": 16 }],
            "shape_multiple": { "n": 128, "k": 128 }, "largest_k": 32768, "compiled_shape": false, "even_only": false })
    };
    let catalogue: Value = toml::from_str(include_str!("../../src/spec/gpus.toml")).unwrap();
    json!({
        "schema": 1, "origin": "measured", "started": "2026-01-02T03:04:05Z", "duration_s": 60,
        "build": { "rstar": "0.1.0", "nvcc": "13.0.88" },
        "device": { "name": "NVIDIA B200", "processors": 148, "cache_bytes": 126_000_000, "memory_bytes": 180_000_000_000u64,
            "gpu": { "uuid": SERIAL, "compute_capability": [10, 0], "max_clock_mhz": 1965, "memory_tbps": 7.67, "cuda": "13.0",
                "driver": "580.65.06", "power_limit_w": 1000, "is_slice": false, "is_emulated": false } },
        "datasheet": catalogue["b200"],
        "model": moe_rstar::Model::find("deepseek-v4.1-flash").unwrap(),
        "precision": "fp4-fp8", "kernels": [kernel("deepgemm"), kernel("native")],
        "config_name": "quick", "config": { "rows": ROWS, "ep": [4, 16, 64] },
        "fits": [], "links": [], "groups": [], "probe_ceilings": {}, "slowdowns": [],
        "tenants": [], "failures": [], "faults": [], "warnings": [], "node": [], "uneven_points": [],
    })
}
