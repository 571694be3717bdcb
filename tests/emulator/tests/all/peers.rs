//! Two GPUs that share memory by fabric handles: mapping, waiting, ordering and cost.

use std::time::{Duration, Instant};

use crate::common::{Rig, shape, status};
use rstar_emulator::config::{Config, Model};
use rstar_emulator::driver::GRANULARITY;
use rstar_emulator::error::Status;

const UNWRITTEN: u32 = u32::MAX;

/// Each block stores its number plus one to the peer's word of that number. `%r0` keeps the block's number.
const SEND: &str = "mov.u32 %r0, %ctaid.x; mad.wide.u32 %d0, %r0, 4, %a; add.u32 %r1, %r0, 1;
    setp.eq.u32 %p0, %t, 32; @%p0 st.global.cg.u32 [%d0], %r1; setp.ne.u32 %p0, %t, 0;";

/// Spins until the word at `%a` is 1 or `%b` nanoseconds have passed, and adds that word to the next.
const AWAIT: &str = "mov.u64 %d0, %globaltimer;
    spin: ld.acquire.sys.b32 %r0, [%a]; setp.eq.u32 %p0, %r0, 1; @%p0 bra done; nanosleep.u32 1000;
    mov.u64 %d1, %globaltimer; sub.s64 %d1, %d1, %d0; setp.le.u64 %p0, %d1, %b; @%p0 bra spin;
    done: red.add.u32 [%a+4], %r0;";

fn config(faults: &[&str]) -> Config {
    let faults = faults.iter().map(|fault| fault.parse().unwrap()).collect();
    Config { gpus: 2, gpus_per_node: 1, fabric: true, faults, ..Config::new(Model::B200) }
}

/// GPU 1's memory, at `there` for GPU 0 and at `here` for itself.
struct Pair {
    sender: Rig,
    there: u64,
    owner: Rig,
    here: u64,
}

impl Pair {
    fn new(faults: &[&str]) -> Self {
        Self::with(config(faults))
    }

    fn with(config: Config) -> Self {
        let [mut sender, mut owner] = [0, 1].map(|gpu| Rig::on_gpu(config.clone(), gpu));
        let created = owner.context.create_fabric_memory(GRANULARITY).unwrap();
        let imported = sender.context.import_fabric_handle(&owner.context.fabric_handle(created).unwrap()).unwrap();
        let [there, here] = [(&mut sender, imported), (&mut owner, created)].map(|(rig, memory)| {
            let address = rig.context.reserve_addresses(GRANULARITY, 0).unwrap();
            rig.context.map(address, GRANULARITY, memory).unwrap();
            rig.context.grant_access(address, GRANULARITY).unwrap();
            address
        });
        Self { sender, there, owner, here }
    }

    /// What the owner sees after three blocks have run `SEND` and then `signal`. `%b` points to a local counter.
    fn send(&mut self, signal: &str) -> Vec<u32> {
        let (function, counter) = (self.sender.function(&format!("{SEND} {signal}")), self.sender.upload(&[0; 4]));
        self.sender.launch(function, shape(3, 64), [self.there, counter]).unwrap();
        assert_eq!(self.sender.context.failure(), None);
        self.owner.words(self.here, 4)
    }
}

/// Thread 0 of each block counts itself, and that of the last block raises the flag.
fn last_block_signals(barrier: &str, count: &str, raise: &str) -> String {
    format!("{barrier} @%p0 ret; {count} setp.ne.u32 %p1, %r2, 2; @%p1 ret; {raise}")
}

#[test]
fn a_release_delivers_exactly_the_writes_that_come_before_it() {
    const BARRIER: &str = "bar.sync 0;";
    const CHAINED: &str = "atom.add.acq_rel.gpu.u32 %r2, [%b], 1;";
    const RELAXED: &str = "atom.global.add.u32 %r2, [%b], 1;";
    const RELEASE: &str = "st.release.sys.b32 [%a+12], 9;";
    let (all, last, none) = ([1, 2, 3, 9], [UNWRITTEN, UNWRITTEN, 3, 9], [UNWRITTEN, UNWRITTEN, UNWRITTEN, 9]);
    for (barrier, count, raise, expected) in [
        (BARRIER, CHAINED, RELEASE, all),
        (BARRIER, &format!("membar.gl; {RELAXED}"), "fence.sc.sys; st.volatile.global.u32 [%a+12], 9;", all),
        (BARRIER, RELAXED, RELEASE, last),
        (BARRIER, "atom.add.release.gpu.u32 %r2, [%b], 1;", RELEASE, last),
        (BARRIER, "atom.add.acq_rel.cta.u32 %r2, [%b], 1;", RELEASE, last),
        ("", CHAINED, RELEASE, none),
        (BARRIER, CHAINED, "st.relaxed.sys.b32 [%a+12], 9;", none),
        (BARRIER, CHAINED, "fence.acq_rel.gpu; st.relaxed.sys.b32 [%a+12], 9;", none),
    ] {
        let signal = last_block_signals(barrier, count, raise);
        assert_eq!(Pair::new(&[]).send(&signal), expected, "{signal}");
    }

    let correct = last_block_signals(BARRIER, CHAINED, RELEASE);
    assert_eq!(Pair::new(&["lost-writes=0"]).send(&correct), [UNWRITTEN; 4]);
    assert_eq!(Pair::new(&["lost-writes=1"]).send(&correct), all);
    let mut pair = Pair::new(&["missing-fence"]);
    assert_eq!(pair.send(&correct), none);
    pair.sender.run("", shape(1, 1), 1, 0).unwrap();
    assert_eq!(pair.owner.words(pair.here, 4), all);
}

#[test]
fn a_thread_reads_its_own_held_write() {
    let mut pair = Pair::new(&[]);
    let body = "st.global.u32 [%b], 5; ld.global.u32 %r0, [%b]; st.global.u32 [%a], %r0;";
    assert_eq!(pair.sender.run(body, shape(1, 1), 1, pair.there).unwrap(), [5]);
}

#[test]
fn a_bulk_copy_reads_a_peer_and_its_store_is_held_until_a_release() {
    for (release, expected) in [("fence.acq_rel.sys;", 0x0707_0707), ("", UNWRITTEN)] {
        let Pair { mut sender, there, mut owner, here } = Pair::new(&[]);
        owner.context.fill(here, 7, 32, None).unwrap();
        let body = format!(
            ".shared .align 16 .b8 stage[40]; mbarrier.init.shared::cta.b64 [stage+32], 1;
            cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [stage], [%b], 32, [stage+32];
            mbarrier.arrive.expect_tx.shared::cta.b64 _, [stage+32], 32;
            spin: mbarrier.try_wait.parity.shared::cta.b64 %p1, [stage+32], 0; @!%p1 bra spin;
            cp.async.bulk.global.shared::cta.bulk_group [%a], [stage], 16;
            cp.async.bulk.global.shared::cta.bulk_group [%b+32], [stage+16], 16;
            cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; {release}"
        );
        assert_eq!(sender.run(&body, shape(1, 1), 5, there).unwrap()[3..], [0x0707_0707, 0]);
        assert_eq!(owner.words(here + 44, 2), [expected, UNWRITTEN]);
    }
}

#[test]
fn a_steady_replay_pays_the_link_and_runs_again_only_after_its_memory_is_written() {
    let Pair { there, mut sender, .. } = Pair::with(Config { steady: true, ..config(&[]) });
    let function = sender.function("st.global.u32 [%own], %t; red.add.u32 [%b], 1;");
    let (counter, other) = (sender.upload(&[0; 8]), sender.allocate(4));
    let graph = sender.graph(|rig| rig.launch(function, shape(1, 1000), [there, counter]).unwrap());
    for (written, runs) in [(other, 1), (other, 1), (counter + 4, 2), (other, 2)] {
        sender.context.fill(written, 0, 4, None).unwrap();
        assert!((sender.time_replay(graph) - 110.0).abs() < 0.6);
        assert_eq!(sender.words(counter, 1), [1000 * runs]);
    }
    let fill_of_no_rows = sender.function("");
    sender.launch(fill_of_no_rows, shape(1, 1), [counter, 0]).unwrap();
    sender.time_replay(graph);
    assert_eq!(sender.words(counter, 1), [3000]);
}

#[test]
fn resident_blocks_wait_for_each_other_and_more_of_them_deadlock() {
    let body = "setp.ne.u32 %p0, %t, 0; @%p0 ret; red.add.u32 [%a], 1; mov.u32 %r1, %nctaid.x;
        spin: ld.acquire.gpu.u32 %r0, [%a]; setp.lt.u32 %p0, %r0, %r1; @%p0 bra spin;";
    assert_eq!(Rig::new().run(body, shape(8, 1024), 1, 0).unwrap(), [8]);
    assert!(Rig::new().run(body, shape(9, 1024), 1, 0).unwrap_err().message.starts_with("test: deadlock"));
}

#[test]
fn waiting_for_a_peer_is_free_and_ends_with_its_flag() {
    let Pair { mut sender, there, mut owner, here } = Pair::new(&[]);
    owner.context.fill(here, 0, 8, None).unwrap();
    let function = owner.function(AWAIT);
    let late = std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(100));
        sender.run("st.release.sys.b32 [%b], 1;", shape(1, 1), 1, there).unwrap();
    });
    let microseconds = owner.time(|rig| rig.launch(function, shape(4, 1), [here, 60_000_000_000]).unwrap());
    late.join().unwrap();
    assert_eq!(owner.words(here, 2), [1, 4]);
    assert!(microseconds < 4.0, "{microseconds}");
}

#[test]
fn a_kernels_deadline_follows_the_wall_clock_and_the_wait_leaves_the_core_idle() {
    let running_time = || {
        let statistics = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
        let ticks = statistics.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
        Duration::from_millis(10 * ticks.map(|field| field.parse::<u64>().unwrap()).sum::<u64>())
    };
    let Pair { mut owner, here, .. } = Pair::new(&[]);
    let (function, began, ran_before) = (owner.function(AWAIT), Instant::now(), running_time());
    owner.launch(function, shape(4, 32), [here, 500_000_000]).unwrap();
    assert!((0.49..3.0).contains(&began.elapsed().as_secs_f64()), "{:?}", began.elapsed());
    assert!(running_time() - ran_before < Duration::from_millis(250));
    assert_eq!(owner.context.failure(), None);
}

#[test]
fn peer_traffic_pays_the_latency_and_the_link_and_runs_in_every_replay() {
    let Pair { mut sender, there, mut owner, here } = Pair::new(&[]);
    let source = sender.upload(&[7; 50_000]);
    let copy = |rig: &mut Rig| rig.context.copy_on_device(there, source, 50_000, Some(rig.stream)).unwrap();
    let graph = sender.graph(copy);
    for microseconds in [sender.time(copy), sender.time_replay(graph)] {
        assert!((microseconds - 202.0).abs() < 0.6, "{microseconds}");
    }
    assert_eq!(owner.words(here + 49_996, 2), [0x0707_0707, UNWRITTEN]);

    // The launch on private memory is one whose cost a replay could otherwise reuse.
    let function = sender.function("st.global.u32 [%own], %t; fence.acq_rel.sys;");
    sender.launch(function, shape(1, 1000), [source, 0]).unwrap();
    let graph = sender.graph(|rig| rig.launch(function, shape(1, 1000), [there, 0]).unwrap());
    for _ in 0..2 {
        owner.context.fill(here, 0, 4000, None).unwrap();
        assert!((sender.time_replay(graph) - 110.0).abs() < 0.6);
        assert_eq!(owner.words(here, 1000), (0..1000).collect::<Vec<_>>());
    }
}

#[test]
fn a_slow_gpu_takes_a_ninth_longer() {
    let [healthy, slow] = [0, 1].map(|gpu| {
        let mut rig = Rig::on_gpu(config(&["slow=1"]), gpu);
        let address = rig.allocate(40 << 20);
        rig.time(|rig| rig.context.fill(address, 0, 40 << 20, None).unwrap())
    });
    assert!((healthy / slow - 0.9).abs() < 1e-3);
}

#[test]
fn fabric_memory_needs_a_fabric_and_every_step_of_mapping() {
    assert_eq!(status(Rig::new().context.create_fabric_memory(GRANULARITY)), Status::NotSupported);
    assert_eq!(status(Rig::with(config(&["no-imex"])).context.create_fabric_memory(GRANULARITY)), Status::NotPermitted);

    let Rig { mut context, .. } = Rig::with(config(&[]));
    let memory = context.create_fabric_memory(GRANULARITY).unwrap();
    let (address, local) = (context.reserve_addresses(2 * GRANULARITY, 0).unwrap(), context.allocate(8, None).unwrap());
    context.map(address, GRANULARITY, memory).unwrap();
    let (ipc_handle, pooled) = (context.ipc_handle(local).unwrap(), context.create_stream(false));
    let pooled = context.allocate(8, Some(pooled)).unwrap();
    let refusals = [
        status(context.create_fabric_memory(4096)),
        status(context.reserve_addresses(GRANULARITY, 3)),
        status(context.map(address, GRANULARITY, memory)),
        status(context.map(address + 2 * GRANULARITY, GRANULARITY, memory)),
        status(context.grant_access(address, 2 * GRANULARITY)),
        status(context.fill(address, 0, 4, None)),
        status(context.free(address, None)),
        status(context.ipc_handle(address)),
        status(context.ipc_handle(pooled)),
        status(context.import_fabric_handle(&ipc_handle)),
    ];
    assert_eq!(refusals, [Status::InvalidValue; 10]);
    assert_eq!(status(context.open_ipc_handle(&ipc_handle)), Status::InvalidContext);
    context.grant_access(address, GRANULARITY).unwrap();
    assert_eq!(status(context.fill(address, 0, 4, None)), Status::Success);
    assert_eq!(status(context.free(local, None)), Status::NotSupported);
}

#[test]
fn fabric_memory_comes_back_with_its_last_mapping_or_handle() {
    let Rig { mut context, .. } = Rig::with(config(&[]));
    let whole = context.available_bytes();
    let (memory, address) =
        (context.create_fabric_memory(GRANULARITY).unwrap(), context.reserve_addresses(GRANULARITY, 0).unwrap());
    context.map(address, GRANULARITY, memory).and_then(|()| context.release(memory)).unwrap();
    assert_eq!(status(context.free_addresses(address, GRANULARITY)), Status::InvalidValue);
    assert_eq!(context.available_bytes(), whole - GRANULARITY);
    context.unmap(address, GRANULARITY).and_then(|()| context.free_addresses(address, GRANULARITY)).unwrap();
    assert_eq!((context.available_bytes(), status(context.unmap(address, GRANULARITY))), (whole, Status::InvalidValue));
}
