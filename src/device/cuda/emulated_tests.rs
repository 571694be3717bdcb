//! What `Gpu` does that no command shows alone. Each test runs itself again under the emulator.

use std::any::Any;
use std::process::Command;
use std::{env, thread};

use super::buffer::Buffer;
use super::layout::Scaled;
use super::native::{Open, PARTIALS_BYTES};
use super::operands::check_variety;
use super::{Gpu, describe, kernels};
use crate::device::{Device, Output, Replays};
use crate::spec::hardware::{Kernel, Role, Tile};
use crate::spec::model::GemmShape;
use crate::spec::precision::Precision;
use crate::spec::units::Bytes;
use crate::spec::workload::{Cell, Probe, Work, Workspace};

/// Runs `test` on each of `machines`, which are options of `scripts/emulate`.
fn on_emulated(machines: &[&str], test: impl FnOnce()) {
    if env::var_os("RSTAR_EMULATOR_GPU").is_some() {
        return test();
    }
    let program = env::current_exe().unwrap();
    let library = program.parent().unwrap().with_file_name("librstar_emulator.so");
    for machine in machines {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/emulate"));
        command.args(machine.split(' ')).arg("--").arg(&program).args(["--exact", thread::current().name().unwrap()]);
        let output =
            command.env("RSTAR_EMULATOR_LIBRARY", &library).env_remove("CUDA_VISIBLE_DEVICES").output().unwrap();
        let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        assert!(stdout.contains("ok. 1 passed"), "{machine}:\n{stdout}\n{stderr}");
    }
}

/// A GPU with one pool of `experts` experts, of 64 Ki weights each.
fn open(precision: Precision, experts: u32) -> Gpu {
    let (shape, tile) = (GemmShape { n: 256, k: 256 }, Tile::new("", 16));
    let work = Work { kernel: String::new(), shape, rows: vec![1], tile, copies: experts };
    Gpu::open(0, &Workspace::holding(precision, 1, [work]), false).unwrap()
}

/// Bytes or FLOPs a second, once the cache has settled.
fn rate(gpu: &mut Gpu, probe: Probe) -> Option<f64> {
    let (launches, amount) = gpu.record_probe(probe, 2).unwrap()?;
    let sample = gpu.replay(Replays { samples: 2, ahead: 0 }).unwrap().times[1];
    Some(f64::from(launches) * amount / (sample.0 * 1e-6))
}

#[track_caller]
fn assert_near(rate: Option<f64>, planted: f64) {
    assert!(rate.is_some_and(|rate| (rate / planted - 1.0).abs() < 0.02), "{rate:?} is not {planted}");
}

#[test]
fn the_read_probe_finds_the_planted_bandwidth_at_any_size_within_the_pool() {
    on_emulated(&["--gpu b200 --gbps 3", "--gpu h100 --gbps 3", "--gpu a100 --gbps 3"], || {
        for (precision, experts) in [(Precision::Fp8, 200), (Precision::Bf16, 100)] {
            let mut gpu = open(precision, experts);
            assert_near(rate(&mut gpu, Probe::Read(Bytes(1_000_003))), 3e9);
            assert_near(rate(&mut gpu, Probe::Read(Bytes(11 << 20))), 3e9);
            assert_eq!(rate(&mut gpu, Probe::Read(Bytes(7 << 20))), None);
            assert_eq!(rate(&mut gpu, Probe::Read(Bytes(13 << 20))), None);
        }
    });
}

#[test]
fn the_matrix_probe_finds_the_planted_rate_in_each_precision_that_has_a_loop() {
    on_emulated(&["--gpu b200 --tflops 1", "--gpu h100 --tflops 1", "--gpu a100 --tflops 1"], || {
        let offered: Vec<_> =
            kernels(&describe(0).unwrap(), false).unwrap().iter().map(|kernel| kernel.precision).collect();
        let speeds = [(Precision::Fp4Fp8, 1.0), (Precision::Fp8, 1.0), (Precision::Fp4, 2.0), (Precision::Bf16, 0.5)];
        for (precision, speed) in speeds {
            let rate = rate(&mut open(precision, 1), Probe::Matrix);
            if offered.contains(&precision) { assert_near(rate, speed * 1e12) } else { assert_eq!(rate, None) }
        }
    });
}

/// Checks one cell of each row, that at least `helpers` blocks wrote partial sums, and that every flag is down again.
fn assert_right_when_cut_along_k(kernel: &Kernel, tokens: u32, k: u32, rows: Vec<u32>, helpers: usize) {
    let shape = GemmShape { n: 128, k }.padded_to(kernel.shape_multiple);
    let tile = kernel.tiles.iter().find(|tile| tile.tokens == tokens).unwrap().clone();
    let case = format!("{} {} on {rows:?}", kernel.precision, tile.name);
    let work = Work { kernel: kernel.name.clone(), shape, rows, tile, copies: 2 };
    let cells_of = |(expert, &rows)| (0..rows).map(move |row| Cell { expert, row, column: row * 37 % shape.n });
    let cells: Vec<_> = (0..).zip(&work.rows).flat_map(cells_of).collect();
    let mut gpu = Gpu::open(0, &Workspace::holding(kernel.precision, 1, [work.clone()]), false).unwrap();
    assert!(gpu.run_once(&work, &cells).unwrap().iter().all(Output::is_right), "{case}");

    let runner: &dyn Any = &*gpu.runners[&work.kernel];
    let partials = &runner.downcast_ref::<Open>().unwrap().partials.0;
    let mut bytes = vec![0; partials.len() as usize];
    partials.read(0, &mut bytes).unwrap();
    let blocks = bytes.chunks(PARTIALS_BYTES as usize).map(|block| block.split_at(block.len() - 128));
    let (sums, flags): (Vec<_>, Vec<_>) = blocks.unzip();
    let is_used = |bytes: &&&[u8]| bytes.iter().any(|&byte| byte != 0);
    assert!(sums.iter().filter(is_used).count() >= helpers, "{case}");
    assert_eq!(flags.iter().filter(is_used).count(), 0, "{case}");
}

fn native_kernels() -> impl Iterator<Item = Kernel> {
    kernels(&describe(0).unwrap(), false).unwrap().into_iter().filter(|kernel| kernel.role == Role::Native)
}

/// K is longer than the 32 steps whose scales Hopper fetches at once, and ends within a word of Blackwell's FP8 scales.
/// The SM counts leave a last wave of one tile for four clusters, and of three tiles for five.
#[test]
fn native_is_right_when_clusters_share_long_tiles_and_lowers_its_flags() {
    on_emulated(&["--gpu b200 --sms 8", "--gpu b200 --sms 11", "--gpu h100 --sms 4", "--gpu h100 --sms 5"], || {
        let rows = if describe(0).unwrap().processors.is_multiple_of(2) { &[9, 0, 16, 1, 20][..] } else { &[9, 0, 20] };
        native_kernels().for_each(|kernel| assert_right_when_cut_along_k(&kernel, 16, 35 * 128, rows.to_vec(), 3));
    });
}

/// Of three clusters, all share one tile of 18 steps. A last wave of one tile of 9 steps is too small for that, and is
/// pooled with the wave before it.
#[test]
fn native_is_right_when_large_tiles_are_cut_along_k() {
    on_emulated(&["--gpu b200 --sms 6", "--gpu h100 --sms 6"], || {
        let kernel = native_kernels().find(|kernel| kernel.precision == Precision::Fp8).unwrap();
        for tokens in kernel.tiles.iter().map(|tile| tile.tokens).filter(|&tokens| tokens >= 128) {
            assert_right_when_cut_along_k(&kernel, tokens, 18 * 128, vec![0, tokens - 1], 2);
            assert_right_when_cut_along_k(&kernel, tokens, 9 * 128, vec![tokens + 5, 0, 2 * tokens], 2);
        }
    });
}

#[test]
fn padding_rows_are_zero_and_get_their_values_back_when_other_work_uses_them() {
    on_emulated(&["--gpu b200"], || {
        let (shape, tile) = (GemmShape { n: 256, k: 256 }, Tile::new("", 16));
        let work =
            |rows: &[u32]| Work { kernel: String::new(), shape, rows: rows.into(), tile: tile.clone(), copies: 1 };
        let mut gpu = Gpu::open(0, &Workspace::holding(Precision::Fp8, 1, [work(&[16, 32])]), false).unwrap();
        let mut tokens_for = |rows: &[u32]| {
            let mut bytes = vec![0; 48 * 256];
            gpu.operands.route(&work(rows)).unwrap();
            gpu.operands.tokens.values.read(0, &mut bytes).unwrap();
            bytes
        };
        let filled = tokens_for(&[16, 32]);
        for (rows, padding) in [([3, 17], [3..16, 33..48]), ([30, 1], [30..32, 33..48]), ([16, 32], [0..0, 0..0])] {
            let mut expected = filled.clone();
            padding.into_iter().for_each(|rows| expected[rows.start * 256..rows.end * 256].fill(0));
            assert!(tokens_for(&rows) == expected, "{rows:?}");
        }
    });
}

#[test]
fn operands_that_read_back_constant_are_a_fault() {
    on_emulated(&["--gpu b200"], || {
        let gpu = open(Precision::Fp8, 1);
        let weights = &gpu.operands.weights[0].values;
        assert_eq!(check_variety(weights), Ok(()));
        weights.set(weights.len(), 0x38).unwrap();
        assert!(check_variety(weights).is_err());
    });
}

/// Only the last expert of the last copy has rows and weights. The rest stays unwritten, and so NaN and free of cost.
#[test]
fn weights_beyond_4_gib_are_found_within_a_launch_and_between_copies() {
    on_emulated(&["--gpu b200", "--gpu h100"], || {
        let (shape, experts) = (GemmShape { n: 256, k: 4096 }, 4100);
        let in_fp8 = kernels(&describe(0).unwrap(), false)
            .unwrap()
            .into_iter()
            .filter(|kernel| kernel.precision == Precision::Fp8);
        for kernel in in_fp8 {
            let one = Work { kernel: kernel.name, shape, rows: vec![3], tile: kernel.tiles[0].clone(), copies: 1 };
            let mut gpu = Gpu::open(0, &Workspace::holding(Precision::Fp8, 1, [one.clone()]), false).unwrap();
            let Scaled { values, scales } = &mut gpu.operands.weights[0];
            assert!((experts - 1) * values.len() > 1 << 32);
            for expert in [values, scales] {
                let pool = Buffer::new(&gpu.stream, 2 * experts * expert.len()).unwrap();
                pool.copy_from(pool.len() - expert.len(), expert, 0, expert.len()).unwrap();
                *expert = pool;
            }
            gpu.workspace.pools[0].experts = 2 * experts;

            let work = Work { rows: [vec![0; experts as usize - 1], vec![3]].concat(), copies: 2, ..one };
            let cells = [(0, 0), (2, 255)].map(|(row, column)| Cell { expert: experts as u32 - 1, row, column });
            assert!(gpu.run_once(&work, &cells).unwrap().iter().all(Output::is_right), "{}", work.kernel);
        }
    });
}
