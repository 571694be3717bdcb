//! Waits for tensor copies: planted bugs, deadlines, and the log of what a launch used.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::common::{Rig, byte_map, shape, status};
use rstar_emulator::config::{Config, Model};
use rstar_emulator::driver::{Handle, Shape};
use rstar_emulator::error::{Result, Status};
use rstar_emulator::tensor_map::TiledArguments;
use serde_json::{Value, json};

const POISON: u32 = u32::MAX;
/// The tensor has 12 rows of 32 words that count up from 1, so these start its two boxes of 8 rows.
const FIRST_WORDS: [u32; 2] = [1, 257];
const LOAD: &str = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes";
const TEST: &str = "mbarrier.try_wait.parity.shared::cta.b64 %p1, [dynamic+2048], %r1;";

fn plain_wait() -> String {
    format!("{{ spin: {TEST} @!%p1 bra spin; }}")
}

/// A wait that does `when_late` once the clock has gone on by `limit`.
fn bounded_wait(clock: &str, limit: u64, when_late: &str) -> String {
    format!(
        "{{ mov.u64 %d0, {clock}; spin: {TEST} @%p1 bra done;
        mov.u64 %d1, {clock}; sub.u64 %d1, %d1, %d0; setp.le.u64 %p2, %d1, {limit}; @%p2 bra spin;
        {when_late} done: }}"
    )
}

/// Loads each box in turn, announcing this many bytes, waits, and writes its first word out.
fn two_stages(bytes: u32, wait: &str) -> String {
    let stage = |index: u32| {
        format!(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [dynamic+2048], {bytes};
            {LOAD} [dynamic+{0}], [%map, {{0, {1}}}], [dynamic+2048]; mov.u32 %r1, {index}; {wait}
            ld.shared.u32 %r0, [dynamic+{0}]; st.global.u32 [%out+{2}], %r0;",
            1024 * index,
            8 * index,
            4 * index
        )
    };
    format!("mbarrier.init.shared::cta.b64 [dynamic+2048], 1; {} {}", stage(0), stage(1))
}

/// A kernel of one thread a block, whose parameters are a pointer, a map that it uses, and one that it does not.
struct Pipeline {
    rig: Rig,
    function: Handle,
    out: u64,
    map: [u8; 128],
    blocks: u32,
}

impl Pipeline {
    fn new(faults: &[&str], log: Option<&Path>, body: &str) -> Result<Self> {
        let (faults, log) = (faults.iter().map(|fault| fault.parse().unwrap()).collect(), log.map(Into::into));
        let mut rig = Rig::with(Config { faults, log, driver_version: 13020, ..Config::new(Model::H100) });
        let source = format!(
            ".version 8.0 .target sm_90a .address_size 64 .extern .shared .align 1024 .b8 dynamic[];
            .entry pipeline(.param .u64 out, .param .align 64 .b8 map[128], .param .align 64 .b8 spare[128]) {{
                .reg .pred %p<3>; .reg .b32 %r<4>; .reg .b64 %out, %map, %d<2>;
                ld.param.u64 %out, [out]; mov.b64 %map, map; cvta.param.u64 %map, %map; {body} ret;
            }}"
        );
        let module = rig.context.load_module(source.as_bytes())?;
        let tensor = rig.upload(&(1..=12 * 32u32).flat_map(u32::to_le_bytes).collect::<Vec<_>>());
        let map = TiledArguments { data_type: 9, swizzle: 3, ..byte_map(tensor, &[64, 12], &[128], &[64, 8]) };
        let (function, map) = (rig.context.function(module, "pipeline")?, map.encode(rig.context.config())?);
        Ok(Self { out: rig.upload(&[0; 8]), rig, function, map, blocks: 1 })
    }

    fn launcher(&self) -> impl Fn(&mut Rig) + use<> {
        let Self { function, out, map, blocks, .. } = *self;
        let shape = Shape { dynamic_shared_bytes: 2056, cluster: [blocks, 1, 1], ..shape(blocks, 1) };
        move |rig| rig.context.launch(function, shape, &[&out.to_le_bytes(), &map, &map], rig.stream).unwrap()
    }

    fn run(&mut self) -> Result<Vec<u32>> {
        self.launcher()(&mut self.rig);
        self.rig.context.failure().cloned().map_or_else(|| Ok(self.rig.words(self.out, 2)), Err)
    }

    /// The time of a replay, and what it writes.
    fn replay(&mut self) -> (f64, Vec<u32>) {
        self.rig.context.copy_to_device(self.out, &[0; 8], None).unwrap();
        let launch = self.launcher();
        let graph = self.rig.graph(|rig| (0..100).for_each(|_| launch(rig)));
        (self.rig.time_replay(graph), self.rig.words(self.out, 2))
    }
}

fn run(faults: &[&str], body: &str) -> Result<Vec<u32>> {
    Pipeline::new(faults, None, body)?.run()
}

fn fresh_log(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, "").unwrap();
    path
}

fn lines(log: &Path) -> Vec<Value> {
    std::fs::read_to_string(log).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_skipped_wait_reads_a_stage_before_it_has_landed() {
    let body = two_stages(1024, &plain_wait());
    assert_eq!(run(&["skip-wait=other:9"], &body).unwrap(), FIRST_WORDS);
    assert_eq!(run(&["skip-wait=pipe:1"], &(body.clone() + &plain_wait())).unwrap(), [FIRST_WORDS[0], POISON]);
    let late = run(&["skip-wait=pipe:1"], &body).unwrap_err();
    assert!(late.message.contains("in a block that has exited"), "{late}");
    let early = run(&["skip-wait=pipe:0"], &body).unwrap_err();
    assert!(early.message.contains("too many arrivals"), "{early}");
    let missing = run(&["skip-wait=pipe:2"], &body).unwrap_err();
    assert_eq!(missing.message, "skip-wait: there is no wait site 2; pipeline has 2");
}

#[test]
fn a_short_count_announces_half_of_the_bytes() {
    let [right, doubled] = [1024, 2048].map(|bytes| two_stages(bytes, &plain_wait()));
    assert_eq!(run(&["short-count=other"], &right).unwrap(), FIRST_WORDS);
    assert_eq!(run(&["short-count=pipe"], &doubled).unwrap(), FIRST_WORDS);
    let stuck = run(&["short-count=pipe"], &right).unwrap_err();
    assert!(stuck.message.contains("deadlock") && stuck.message.contains("-512 bytes"), "{stuck}");
}

#[test]
fn a_wait_that_traps_at_a_deadline_costs_and_replays_like_a_plain_one() {
    let replay = |wait: &str| {
        let mut pipeline = Pipeline::new(&[], None, &two_stages(1024, wait)).unwrap();
        assert_eq!(pipeline.run().unwrap(), FIRST_WORDS);
        pipeline.replay()
    };
    let (plain_us, _) = replay(&plain_wait());
    for clock in ["%globaltimer", "%clock64"] {
        for when_late in ["trap;", "st.global.u64 [%out], %d1; trap;"] {
            assert_eq!(replay(&bounded_wait(clock, 1 << 32, when_late)), (plain_us, vec![0, 0]));
        }
        // Here the time can change what a launch that ends well does.
        assert_eq!(replay(&bounded_wait(clock, 1 << 32, "")).1, FIRST_WORDS);
    }
}

#[test]
fn a_deadlock_in_a_bounded_wait_is_reported_unless_the_deadline_comes_first() {
    let stuck = |limit| run(&[], &two_stages(1040, &bounded_wait("%globaltimer", limit, "trap;"))).unwrap_err().message;
    let started = Instant::now();
    let report = stuck(60_000_000_000);
    assert!(report.contains("deadlock") && report.contains("0 of 1 arrivals and 16 bytes"), "{report}");
    assert!(started.elapsed() < Duration::from_secs(20));
    assert!(stuck(10_000).contains("the kernel trapped"));
}

#[test]
fn the_log_has_the_modes_and_the_bytes_in_bounds_of_each_launch_that_runs() {
    let log = fresh_log("copies.jsonl");
    let store = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {0, 8}], [dynamic+1024];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;";
    let body = format!("{0} {store} {1}", two_stages(1024, &plain_wait()), two_stages(1024, &plain_wait()));
    let mut pipeline = Pipeline::new(&[], Some(&log), &body).unwrap();
    pipeline.run().unwrap();
    pipeline.replay();
    let map = |parameter, loaded, stored| {
        json!({
            "parameter": parameter, "element_bits": 16, "sizes": [64, 12], "size_bytes": 1536,
            "loaded_bytes": loaded, "stored_bytes": stored,
        })
    };
    let modes = ["tensor load 2d BFLOAT16 swizzle=128B cta_group::1", "tensor store 2d BFLOAT16 swizzle=128B"];
    let line =
        json!({"entry": "pipeline", "flops": 0, "modes": modes, "tensor_maps": [map(1, 3072, 512), map(2, 0, 0)]});
    assert_eq!(lines(&log), std::slice::from_ref(&line));
    pipeline.run().unwrap();
    assert_eq!(lines(&log), [line.clone(), line]);
}

#[test]
fn the_log_counts_a_multicast_once() {
    let log = fresh_log("multicast.jsonl");
    let body = format!(
        "mbarrier.init.shared::cta.b64 [dynamic+2048], 1; barrier.cluster.arrive; barrier.cluster.wait;
        mbarrier.arrive.expect_tx.shared::cta.b64 _, [dynamic+2048], 1024;
        mov.u32 %r0, %cluster_ctarank; setp.eq.u32 %p0, %r0, 0;
        @%p0 {LOAD}.multicast::cluster [dynamic], [%map, {{0, 0}}], [dynamic+2048], 3; mov.u32 %r1, 0; {}",
        plain_wait()
    );
    Pipeline { blocks: 2, ..Pipeline::new(&[], Some(&log), &body).unwrap() }.run().unwrap();
    let line = &lines(&log)[0];
    assert_eq!(line["tensor_maps"][0]["loaded_bytes"], 1024);
    assert_eq!(line["modes"], json!(["tensor load 2d BFLOAT16 swizzle=128B cta_group::1 multicast"]));
}

#[test]
fn a_log_that_cannot_be_written_ends_the_context() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    assert_eq!(status(Pipeline::new(&[], Some(folder), "").unwrap().run()), Status::Unknown);
}
