//! The driver's checks: memory, modules, launches, capture, and the faults that are planted in kernels.

use std::sync::Arc;

use crate::common::{Rig, module, shape, status};
use rstar_emulator::config::{Config, Model};
use rstar_emulator::driver::{CaptureMode, Completion, Context, DEFAULT_STREAM, Shape};
use rstar_emulator::error::Status;

const STORE_THREAD: &str = "st.global.u32 [%own], %t;";

fn with_fault(fault: &str) -> Rig {
    Rig::with(Config { faults: vec![fault.parse().unwrap()], ..Config::new(Model::B200) })
}

#[test]
fn memory_is_poisoned_finite_and_addressed_with_64_bits() {
    let mut rig = Rig::new();
    let huge = rig.allocate(15 << 30);
    assert_eq!(status(rig.context.allocate(2 << 30, None)), Status::OutOfMemory);

    let (function, far) = (rig.function(STORE_THREAD), huge + (9 << 30) - 4);
    rig.launch(function, shape(1, 2), [far, 0]).unwrap();
    assert_eq!(rig.words(far, 3), [0, 1, u32::MAX]);
    assert_eq!(rig.words(far - (8 << 30), 1), [u32::MAX]);

    rig.context.free(huge, None).unwrap();
    assert_eq!(rig.context.available_bytes(), 16 << 30);
    assert_eq!(status(rig.context.free(huge, None)), Status::InvalidValue);
}

#[test]
fn copies_and_fills_cross_pages_and_stay_in_bounds() {
    let mut rig = Rig::new();
    let [from, to] = [(); 2].map(|()| rig.allocate(200_000));
    rig.context.fill(from + 4, 7, 199_992, None).unwrap();
    rig.context.copy_on_device(to, from, 200_000, None).unwrap();
    let words = rig.words(to, 50_000);
    assert_eq!([words[0], words[49_999]], [u32::MAX; 2]);
    assert!(words[1..49_999].iter().all(|word| *word == 0x0707_0707));

    assert_eq!(status(rig.context.copy_on_device(to + 1, from, 200_000, None)), Status::InvalidValue);
    assert_eq!(status(rig.context.synchronize()), Status::Success);
}

#[test]
fn touching_another_gpus_memory_is_a_sticky_fault() {
    let foreign = Context::new(Arc::new(Config::new(Model::B200)), 1).allocate(4, None).unwrap();
    let mut rig = Rig::new();
    let function = rig.function(STORE_THREAD);
    rig.allocate(4);
    assert_eq!(status(rig.launch(function, shape(1, 1), [foreign, 0])), Status::Success);
    assert!(rig.context.failure().unwrap().message.ends_with("not memory of GPU 0"));
    assert_eq!(status(rig.context.synchronize()), Status::IllegalAddress);
    assert_eq!(status(rig.context.allocate(4, None)), Status::IllegalAddress);
}

#[test]
fn a_module_must_suit_the_gpu_and_the_driver() {
    let load = |model, from: &str, to: &str| {
        let mut rig = Rig::with(Config { driver_version: 12090, ..Config::new(model) });
        status(rig.context.load_module(module("").replace(from, to).as_bytes()))
    };
    assert_eq!(load(Model::B200, "sm_90", "sm_100f"), Status::Success);
    assert_eq!(load(Model::B200, "sm_90", "sm_90a"), Status::InvalidPtx);
    assert_eq!(load(Model::H100, "sm_90", "sm_100"), Status::InvalidPtx);
    assert_eq!(load(Model::H100, "8.0", "9.0"), Status::UnsupportedPtxVersion);
    assert_eq!(
        [load(Model::H100, "8.0", "8.8"), load(Model::H100, "8.0", "8.9")],
        [Status::Success, Status::UnsupportedPtxVersion]
    );
    assert_eq!(load(Model::H100, ".visible", ".invisible"), Status::InvalidPtx);
    assert_eq!(load(Model::H100, "}", ""), Status::InvalidPtx);
}

#[test]
fn an_unloaded_module_takes_its_functions_with_it() {
    let mut rig = Rig::new();
    let module = rig.context.load_module(module("").as_bytes()).unwrap();
    assert_eq!(status(rig.context.function(module, "other")), Status::NotFound);
    let function = rig.context.function(module, "test").unwrap();
    rig.context.unload_module(module).unwrap();
    assert_eq!(status(rig.launch(function, shape(1, 1), [0, 0])), Status::InvalidHandle);
}

#[test]
fn launch_shapes_are_checked() {
    let mut rig = Rig::new();
    let function = rig.function("");
    for (shape, expected) in [
        (shape(0, 32), Status::InvalidValue),
        (Shape { block: [64, 32, 1], ..shape(1, 1) }, Status::InvalidValue),
        (Shape { cluster: [2, 1, 1], ..shape(3, 32) }, Status::InvalidClusterSize),
        (Shape { cluster: [16, 1, 1], ..shape(16, 32) }, Status::InvalidClusterSize),
        (Shape { cluster: [8, 1, 1], ..shape(16, 32) }, Status::Success),
    ] {
        assert_eq!(status(rig.launch(function, shape, [0, 0])), expected, "{shape:?}");
    }
}

#[test]
fn much_shared_memory_needs_opting_in() {
    let mut rig = Rig::new();
    let function = rig.function("");
    let using = |dynamic_shared_bytes| Shape { dynamic_shared_bytes, cluster: [2, 1, 1], ..shape(4, 32) };
    assert_eq!(status(rig.launch(function, using(48 << 10), [0, 0])), Status::Success);
    assert_eq!(status(rig.launch(function, using(49 << 10), [0, 0])), Status::InvalidValue);
    assert_eq!(status(rig.context.allow_dynamic_shared(function, 228 << 10)), Status::InvalidValue);
    rig.context.allow_dynamic_shared(function, 227 << 10).unwrap();
    assert_eq!(status(rig.launch(function, using(227 << 10), [0, 0])), Status::Success);
    assert_eq!(rig.context.max_active_clusters(function, using(227 << 10)), Ok(2));
}

#[test]
fn captured_work_waits_for_the_replay() {
    let mut rig = Rig::new();
    let (function, out) = (rig.function(STORE_THREAD), rig.allocate(8));
    let graph = rig.graph(|rig| rig.launch(function, shape(1, 2), [out, 0]).unwrap());
    assert_eq!(rig.words(out, 2), [u32::MAX; 2]);
    rig.context.launch_graph(graph, rig.stream).unwrap();
    assert_eq!(rig.words(out, 2), [0, 1]);
}

#[test]
fn a_forbidden_call_invalidates_the_capture() {
    type Call = fn(&mut Rig) -> Status;
    let calls: [(Call, Status); 5] = [
        (|rig| status(rig.context.synchronize_stream(rig.stream)), Status::CaptureUnsupported),
        (|rig| status(rig.context.synchronize()), Status::CaptureUnsupported),
        (|rig| status(rig.context.allocate(4, None)), Status::CaptureUnsupported),
        (|rig| status(rig.context.synchronize_stream(DEFAULT_STREAM)), Status::CaptureImplicit),
        (
            |rig| {
                let (other, event) = (rig.context.create_stream(false), rig.context.create_event(false));
                rig.context.record_event(event, other).unwrap();
                status(rig.context.wait_for_event(rig.stream, event))
            },
            Status::CaptureIsolation,
        ),
    ];
    for (call, expected) in calls {
        let mut rig = Rig::new();
        rig.stream = rig.context.create_stream(true);
        rig.context.begin_capture(rig.stream, CaptureMode::Global).unwrap();
        assert_eq!(call(&mut rig), expected);
        assert_eq!(status(rig.context.end_capture(rig.stream)), Status::CaptureInvalidated);
        assert_eq!(status(rig.context.synchronize_stream(rig.stream)), Status::Success);
    }
}

#[test]
fn a_capture_begins_once_and_not_on_the_default_stream() {
    let Rig { mut context, stream } = Rig::new();
    assert_eq!(status(context.begin_capture(DEFAULT_STREAM, CaptureMode::Global)), Status::CaptureUnsupported);
    assert_eq!(status(context.end_capture(stream)), Status::IllegalState);
    context.begin_capture(stream, CaptureMode::Relaxed).unwrap();
    assert_eq!(status(context.begin_capture(stream, CaptureMode::Relaxed)), Status::IllegalState);
    assert_eq!(status(context.allocate(4, None)), Status::Success);
    assert_eq!(status(context.end_capture(stream)), Status::Success);
}

#[test]
fn only_timed_and_recorded_events_give_a_time() {
    let mut rig = Rig::new();
    let [timed, untimed, unrecorded, captured] = [true, false, true, true].map(|timed| rig.context.create_event(timed));
    rig.context.record_event(timed, rig.stream).unwrap();
    rig.context.record_event(untimed, rig.stream).unwrap();
    rig.graph(|rig| rig.context.record_event(captured, rig.stream).unwrap());
    assert_eq!(
        [timed, untimed, unrecorded, captured].map(|end| status(rig.context.elapsed_ms(timed, end))),
        [Status::Success, Status::InvalidHandle, Status::InvalidHandle, Status::CapturedEvent]
    );
}

#[test]
fn kernel_faults_hit_only_the_entries_that_they_name() {
    let run = |fault| with_fault(fault).run(STORE_THREAD, shape(1, 2), 2, 0);
    assert_eq!(run("wrong-output=es"), Ok(vec![0x8000_8000, 0x8000_8001]));
    assert_eq!(status(run("crash=es")), Status::IllegalAddress);
    assert_eq!(run("crash=gemm"), Ok(vec![0, 1]));

    let mut rig = with_fault("hang=test");
    let function = rig.function("");
    rig.launch(function, shape(1, 1), [0, 0]).unwrap();
    assert_eq!(rig.context.synchronize(), Ok(Completion::Never));
}

#[test]
fn the_replay_crash_comes_after_forty_replays() {
    let mut rig = with_fault("replay-crash=test");
    let function = rig.function("");
    let graph = rig.graph(|rig| (0..3).for_each(|_| rig.launch(function, shape(1, 1), [0, 0]).unwrap()));
    let survived = (0..100).take_while(|_| {
        rig.context.launch_graph(graph, rig.stream).unwrap();
        rig.context.synchronize().is_ok()
    });
    assert_eq!(survived.count(), 40);
    assert_eq!(status(rig.context.synchronize()), Status::IllegalAddress);
}
