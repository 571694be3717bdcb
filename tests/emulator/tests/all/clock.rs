//! The virtual clock. At the default rates a launch costs 2 µs, and 4,000 bytes cost 1 µs.

use crate::common::{Rig, shape, status};
use rstar_emulator::config::{Config, Fault, Model};
use rstar_emulator::driver::{Handle, Shape};
use rstar_emulator::error::Status;

const COPY_BYTES: u64 = 64_000;
const COPIES: u64 = 100;

/// 250 threads read as many rounds of 4,000 bytes from `%a` as the word at `%b` says.
const READ: &str = "ld.global.u32 %r4, [%b]; mad.wide.u32 %d0, %t, 16, %a;
    again: ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%d0]; add.u64 %d0, %d0, 4000;
    sub.u32 %r4, %r4, 1; setp.ne.u32 %p0, %r4, 0; @%p0 bra again;";

/// Events tick every half microsecond, and a line of the table may miss too.
fn assert_near(actual: f64, expected: f64) {
    assert!((actual - expected).abs() <= 0.6, "{actual} µs, not {expected}");
}

struct Reader {
    rig: Rig,
    function: Handle,
    pool: u64,
    rounds: u64,
}

impl Reader {
    fn new() -> Self {
        let mut rig = Rig::new();
        let (function, pool) = (rig.function(READ), rig.allocate((COPIES * COPY_BYTES) as usize));
        Self { rounds: rig.upload(&16u32.to_le_bytes()), rig, function, pool }
    }

    /// A graph of one launch for each of these copies, replayed once to warm the cache.
    fn graph(&mut self, copies: impl Iterator<Item = u64>) -> Handle {
        let graph = self.rig.graph(|rig| {
            for copy in copies {
                rig.launch(self.function, shape(1, 250), [self.pool + copy * COPY_BYTES, self.rounds]).unwrap();
            }
        });
        self.rig.time_replay(graph);
        graph
    }
}

#[test]
fn a_cold_read_runs_at_the_planted_bandwidth_and_a_warm_one_is_free() {
    let Reader { mut rig, function, pool, rounds } = Reader::new();
    for expected in [2.0 + 16.0, 2.0] {
        assert_near(rig.time(|rig| rig.launch(function, shape(1, 250), [pool, rounds]).unwrap()), expected);
    }
}

#[test]
fn only_a_rotation_larger_than_the_cache_reaches_memory() {
    let mut reader = Reader::new();
    let (wide, narrow) = (reader.graph(0..COPIES), reader.graph((0..COPIES).map(|copy| copy % 50)));
    assert_near(reader.rig.time_replay(narrow), 100.0 * 2.0);
    reader.rig.time_replay(wide);
    assert_near(reader.rig.time_replay(wide), 100.0 * 18.0);
}

#[test]
fn a_sticky_cache_keeps_a_quarter_of_a_rotation_of_3_times_its_size_and_none_of_12_times() {
    for (mib, share) in [(12, 0.75), (48, 1.0)] {
        let mut rig = Rig::with(Config { faults: vec![Fault::StickyCache], ..Config::new(Model::B200) });
        let (pool, mut host) = (rig.allocate(mib << 20), vec![0; mib << 20]);
        let mut read = |rig: &mut Rig| _ = rig.context.copy_to_host(&mut host, pool, None).unwrap();
        rig.time(&mut read);
        assert_near(rig.time(read), 2.0 + share * (mib << 20) as f64 / 4e3);
    }
}

#[test]
fn a_replay_is_counted_again_when_what_steers_it_changes() {
    let mut reader = Reader::new();
    let graph = reader.graph(0..COPIES);
    reader.rig.context.copy_to_device(reader.rounds, &12u32.to_le_bytes(), None).unwrap();
    reader.rig.time_replay(graph);
    assert_near(reader.rig.time_replay(graph), 100.0 * 14.0);
}

#[test]
fn a_replay_that_only_moves_pointers_and_data_is_charged_but_not_run() {
    let mut rig = Rig::new();
    let function = rig.function("ld.global.u32 %r0, [%b]; st.global.u32 [%own], %r0;");
    let (out, values) = (rig.allocate(8), rig.upload(&[1, 0, 0, 0, 2, 0, 0, 0]));
    rig.launch(function, shape(1, 1), [out, values]).unwrap();
    let graph = rig.graph(|rig| rig.launch(function, shape(1, 1), [out + 4, values + 4]).unwrap());
    assert_near(rig.time_replay(graph), 2.0);
    assert_eq!(rig.words(out, 2), [1, u32::MAX]);
}

#[test]
fn a_grid_stride_read_of_varied_data_is_counted_once_for_a_whole_pool() {
    const WINDOW_BYTES: u64 = 1 << 20;
    const WINDOWS: u64 = 12;
    let body = format!(
        "mov.u32 %r4, %ctaid.x; mad.lo.s32 %r4, %r4, 256, %t; mul.wide.u32 %d0, %r4, 16; mov.u32 %r5, 0;
        again: add.u64 %d1, %b, %d0; ld.global.nc.L1::no_allocate.v4.u32 {{%r0, %r1, %r2, %r3}}, [%d1];
        xor.b32 %r5, %r5, %r0; add.u64 %d0, %d0, 16384; setp.lt.u64 %p0, %d0, {WINDOW_BYTES}; @%p0 bra again;
        st.global.u32 [%own], %r5;"
    );
    let mut rig = Rig::with(Config { bytes_per_second: 1e11, ..Config::new(Model::B200) });
    let data: Vec<_> = (0..(WINDOWS * WINDOW_BYTES / 4) as u32).flat_map(u32::to_le_bytes).collect();
    let (function, pool, sums) = (rig.function(&body), rig.upload(&data), rig.allocate(1024));
    rig.launch(function, shape(4, 256), [sums, pool]).unwrap();
    rig.context.copy_to_device(sums, &[0xff; 1024], None).unwrap();
    let graph = rig.graph(|rig| {
        (0..WINDOWS)
            .for_each(|window| rig.launch(function, shape(4, 256), [sums, pool + window * WINDOW_BYTES]).unwrap());
    });
    rig.time_replay(graph);
    assert_near(rig.time_replay(graph), WINDOWS as f64 * (2.0 + WINDOW_BYTES as f64 / 1e5));
    assert_eq!(rig.words(sums, 256), [u32::MAX; 256]);
}

#[test]
fn a_replay_with_atomics_runs_every_time() {
    let mut rig = Rig::new();
    let (function, counter) = (rig.function("red.global.add.u32 [%a], 1;"), rig.upload(&[0; 4]));
    let graph = rig.graph(|rig| rig.launch(function, shape(1, 1), [counter, 0]).unwrap());
    (0..3).for_each(|_| rig.context.launch_graph(graph, rig.stream).unwrap());
    assert_eq!(rig.words(counter, 1), [3]);
}

#[test]
fn a_replay_still_faults_out_of_bounds_or_after_a_free() {
    let Reader { mut rig, function, pool, rounds } = Reader::new();
    let graph = rig.graph(|rig| {
        for offset in [0, (COPIES - 1) * COPY_BYTES + 16] {
            rig.launch(function, shape(1, 250), [pool + offset, rounds]).unwrap();
        }
    });
    rig.context.launch_graph(graph, rig.stream).unwrap();
    assert_eq!(status(rig.context.synchronize()), Status::IllegalAddress);

    let mut reader = Reader::new();
    let graph = reader.graph([0, 1].into_iter());
    reader.rig.context.free(reader.pool, None).unwrap();
    reader.rig.context.launch_graph(graph, reader.rig.stream).unwrap();
    assert_eq!(status(reader.rig.context.synchronize()), Status::IllegalAddress);
}

/// Every row of both operands is the same 16 ones, as the descriptor has no offsets. 100 products accumulate.
const MULTIPLY: &str =
    "and.b32 %r4, %t, 31; mov.u32 %r5, dynamic; mad.lo.s32 %r5, %r4, 4, %r5; st.shared.u32 [%r5], 0x38383838;
        fence.proxy.async; bar.sync 0; mov.u32 %r4, 0; mov.u32 %r5, dynamic; shr.u32 %r5, %r5, 4; cvt.u64.u32 %d0, %r5;
        wgmma.fence.sync.aligned;
        again: setp.ne.u32 %p0, %r4, 0;
        wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%r0, %r1, %r2, %r3}, %d0, %d0, %p0, 1, 1;
        add.u32 %r4, %r4, 1; setp.lt.u32 %p0, %r4, 100; @%p0 bra again;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; st.global.u32 [%own], %r3;";
const MULTIPLY_FLOPS: f64 = 100.0 * 2.0 * 64.0 * 8.0 * 32.0;

#[test]
fn matrix_operations_run_at_the_planted_rate() {
    let mut rig = Rig::with(Config { flops_per_second: 1e10, ..Config::new(Model::H100) });
    let (function, out) = (rig.function(MULTIPLY), rig.allocate(512));
    let shape = Shape { dynamic_shared_bytes: 128, ..shape(1, 128) };
    assert_near(rig.time(|rig| rig.launch(function, shape, [out, 0]).unwrap()), 2.0 + MULTIPLY_FLOPS / 1e4);
    assert_eq!(rig.words(out, 128), [3200f32.to_bits(); 128]);
}

#[test]
fn a_capped_clock_sinks_under_load_with_its_time_constant_and_recovers_when_idle() {
    let faults = vec!["sinking-clock=20:50".parse().unwrap()];
    let config = Config { flops_per_second: 1e10, launch_ns: 0.0, faults, ..Config::new(Model::H100) };
    let highest_hertz = config.sm_hertz();
    let mut rig = Rig::with(config);
    let stamp = rig.function("mov.u64 %d0, %clock64; st.global.u32 [%a], %d0;");
    let (multiply, out, stamps) = (rig.function(MULTIPLY), rig.allocate(512), rig.allocate(8));
    let graph = rig.graph(|rig| {
        rig.launch(stamp, shape(1, 1), [stamps, 0]).unwrap();
        let block = Shape { dynamic_shared_bytes: 128, ..shape(1, 128) };
        (0..1000).for_each(|_| rig.launch(multiply, block, [out, 0]).unwrap());
        rig.launch(stamp, shape(1, 1), [stamps + 4, 0]).unwrap();
    });
    for _ in 0..2 {
        // The work done by time t is the integral of 0.8 + 0.2 exp(-t / 50 ms).
        let ms = rig.time_replay(graph) / 1e3;
        let full_speed_ms = 1000.0 * MULTIPLY_FLOPS / 1e7;
        assert!((0.8 * ms + 10.0 * (1.0 - (-ms / 50.0).exp()) - full_speed_ms).abs() < 0.5, "{ms} ms");
        let cycles = rig.words(stamps, 2);
        assert!((f64::from(cycles[1] - cycles[0]) / highest_hertz * 1e3 - full_speed_ms).abs() < 0.1, "{cycles:?}");
        rig.context.spend_on_host(1e9);
    }
}

#[test]
fn sleeping_advances_the_timer_and_the_cycle_counter() {
    let body = "mov.u64 %d0, %globaltimer; mov.u64 %d1, %clock64; nanosleep.u32 500000;
        mov.u64 %d2, %globaltimer; mov.u64 %d3, %clock64; sub.u64 %d2, %d2, %d0; sub.u64 %d3, %d3, %d1;
        st.global.u32 [%a], %d2; st.global.u32 [%a+4], %d3;";
    let words = Rig::new().run(body, shape(1, 1), 2, 0).unwrap();
    let (nanoseconds, cycles) = (f64::from(words[0]), f64::from(words[1]));
    assert_near(nanoseconds / 1e3, 500.0);
    let flops_per_second = cycles / nanoseconds * 1e9 * 4.0 * 16384.0;
    assert!((flops_per_second / 1.5e12 - 1.0).abs() < 1e-3, "{flops_per_second}");
}

#[test]
fn synchronising_takes_the_virtual_time_even_when_the_events_lie() {
    let mut rig = Rig::with(Config { launch_ns: 50e6, faults: vec![Fault::Timer], ..Config::new(Model::B200) });
    let function = rig.function("");
    let started_ns = rig.context.host_ns();
    assert_near(rig.time(|rig| rig.launch(function, shape(1, 1), [0, 0]).unwrap()), 1000.0);
    assert_near((rig.context.host_ns() - started_ns) / 1e3, 50_000.0);
}

#[test]
fn the_gpu_idles_while_the_host_turns_round_unless_work_is_queued() {
    for (queued, expected_us) in [(0, 1000.0 + 200.0 + 1000.0), (1, 3.0 * 1000.0)] {
        let mut rig = Rig::on_host(Config { launch_ns: 1e6, ..Config::new(Model::B200) }, 0);
        let (function, event) = (rig.function(""), rig.context.create_event(true));
        let launch = |rig: &mut Rig| rig.launch(function, shape(1, 1), [0, 0]).unwrap();
        let microseconds = rig.time(|rig| {
            launch(rig);
            rig.context.record_event(event, rig.stream).unwrap();
            (0..queued).for_each(|_| launch(rig));
            let completion = rig.context.event_completion(event).unwrap().unwrap();
            rig.context.wait_until(completion).wait();
            launch(rig);
        });
        assert_near(microseconds, expected_us);
    }
}

/// The SM clock over its maximum after each launch of 41 µs at full load, with `gap_ns` of idleness before each.
fn clock_shares(fault: &str, gap_ns: f64, launches: usize) -> Vec<f64> {
    let faults = vec![fault.parse().unwrap()];
    let config = Config { flops_per_second: 8e10, launch_ns: 0.0, faults, ..Config::new(Model::H100) };
    let (machine, mut rig) = (config.machine.clone(), Rig::with(config));
    let (multiply, out) = (rig.function(MULTIPLY), rig.allocate(512));
    let block = Shape { dynamic_shared_bytes: 128, ..shape(1, 128) };
    let graph = rig.graph(|rig| rig.launch(multiply, block, [out, 0]).unwrap());
    let share_after_launch = |_| {
        rig.context.spend_on_host(gap_ns);
        rig.time_replay(graph);
        1.0 - machine.gpu(0).clock_deficit.get()
    };
    (0..launches).map(share_after_launch).collect()
}

#[test]
fn every_gap_cools_a_capped_gpu_however_short() {
    let settled = |gap_ns| *clock_shares("sinking-clock=20:10", gap_ns, 3000).last().unwrap();
    assert!((settled(0.0) - 0.8).abs() < 1e-3);
    // A launch then takes 50 µs, so the GPU is busy for 10 parts in 11.
    assert!((settled(5e3) - (1.0 - 0.2 * 10.0 / 11.0)).abs() < 1e-3, "{}", settled(5e3));
}

#[test]
fn a_ringing_clock_overshoots_by_its_decay_over_half_a_period_and_then_settles() {
    let shares = clock_shares("ringing-clock=20:20:10", 0.0, 4000);
    let lowest = shares.iter().copied().fold(1.0, f64::min);
    assert!((lowest - (0.8 - 0.2 * (-0.25f64).exp())).abs() < 2e-3, "{lowest}");
    assert!((shares.last().unwrap() - 0.8).abs() < 1e-3);
}
