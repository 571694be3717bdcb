//! Tensor-core products in each format: their values, their cost, their modes and their replay.

use std::path::Path;

use crate::common::{Rig, status};
use rstar_emulator::config::{Config, Model};
use rstar_emulator::driver::Shape;
use rstar_emulator::error::Status;
use serde_json::{Value, json};

const ROUNDS: u32 = 100;
const FLOPS_PER_US: f64 = 1e4;
const SHAPE: Shape =
    Shape { grid: [1; 3], block: [128, 1, 1], cluster: [1; 3], dynamic_shared_bytes: 512, is_dependent: false };
/// M = 128 and N = 16, in an instruction descriptor.
const TILE: u32 = 8 << 24 | 2 << 17;
const UE8M0: u32 = 1 << 23;
const MXF4: (&str, u32) = ("kind::mxf4.block_scale.block32", TILE | UE8M0 | 1 << 7 | 1 << 10);

/// Fills the first 128 bytes of shared memory with the word at `%b`, and the next 128 with the scales 1, 2, 4 and 8.
/// `%d0` and `%d1` describe them, with no offsets, so that all rows are alike.
fn operands(version: u64) -> String {
    format!(
        "ld.global.u32 %r6, [%b]; and.b32 %r4, %t, 31; mov.u32 %r5, dynamic; mad.lo.s32 %r4, %r4, 4, %r5;
        st.shared.u32 [%r4], %r6; st.shared.u32 [%r4+128], 0x8281807f; shr.u32 %r5, %r5, 4; cvt.u64.u32 %d0, %r5;
        or.b64 %d0, %d0, {version}; add.u64 %d1, %d0, 8; mov.u32 %r4, 0; fence.proxy.async; bar.sync 0;"
    )
}

fn repeated(product: &str) -> String {
    format!(
        "again: setp.ne.u32 %p0, %r4, 0; {product} add.u32 %r4, %r4, 1; setp.lt.u32 %p0, %r4, {ROUNDS}; @%p0 bra again;"
    )
}

fn wgmma(form: &str, flags: &str) -> String {
    let product = format!("wgmma.mma_async.sync.aligned.m64n8{form} {{%r0, %r1, %r2, %r3}}, %d0, %d0, %p0, {flags};");
    format!(
        "{} wgmma.fence.sync.aligned; {} wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        st.global.u32 [%own], %r0;",
        operands(0),
        repeated(&product)
    )
}

fn tcgen05((kind, descriptor): (&str, u32)) -> String {
    let scales = if kind.contains("block_scale") { "[%r7+16], [%r7+16]," } else { "" };
    format!(
        "setp.eq.u32 %p1, %t, 0; setp.lt.u32 %p2, %t, 32; @%p1 mbarrier.init.shared::cta.b64 [dynamic+256], 1;
        @%p2 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [dynamic+264], 32; {}
        ld.shared.u32 %r7, [dynamic+264]; @%p1 tcgen05.cp.cta_group::1.32x128b.warpx4 [%r7+16], %d1; {}
        @%p1 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [dynamic+256];
        spin: mbarrier.try_wait.parity.shared::cta.b64 %p0, [dynamic+256], 0; @!%p0 bra spin;
        tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r0}}, [%r7]; st.global.u32 [%own], %r0; bar.sync 0;
        @%p2 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r7, 32;",
        operands(1 << 46),
        repeated(&format!("@%p1 tcgen05.mma.cta_group::1.{kind} [%r7], %d0, %d0, {descriptor}, {scales} %p0;"))
    )
}

/// Checks one product's value and its K, and that it costs what FP8 does, also in a replay on other data.
/// Returns the modes in the log.
fn check(name: &str, model: Model, body: &str, ones: u32, (value, depth): (u32, u32)) -> Value {
    let log = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.jsonl"));
    std::fs::write(&log, "").unwrap();
    let mut rig =
        Rig::with(Config { flops_per_second: FLOPS_PER_US * 1e6, log: Some(log.clone()), ..Config::new(model) });
    let (function, out, data) = (rig.function(body), rig.allocate(512), rig.upload(&u64::from(ones).to_le_bytes()));
    let direct_us = rig.time(|rig| rig.launch(function, SHAPE, [out, data]).unwrap());
    let graph = rig.graph(|rig| rig.launch(function, SHAPE, [out, data + 4]).unwrap());
    let replay_us = rig.time_replay(graph);
    assert_eq!(rig.words(out, 128), [((ROUNDS * value) as f32).to_bits(); 128]);

    let flops_per_k = 2 * ROUNDS * if model == Model::H100 { 64 * 8 } else { 128 * 16 };
    let expected_us = 2.0 + f64::from(flops_per_k * 32) / FLOPS_PER_US;
    assert!([direct_us, replay_us].iter().all(|us| (us - expected_us).abs() < 0.6), "{direct_us} and {replay_us} µs");
    // A second line would not parse.
    let mut line: Value = serde_json::from_str(&std::fs::read_to_string(log).unwrap()).unwrap();
    assert_eq!(line["flops"], flops_per_k * depth);
    line["modes"].take()
}

#[test]
fn bf16_runs_at_half_the_planted_rate() {
    let operand = "Bf16 swizzle=none leading=0 stride=0";
    let modes = check("wgmma", Model::H100, &wgmma("k16.f32.bf16.bf16", "1, 1, 0, 0"), 0x3f80_3f80, (16, 16));
    assert_eq!(modes, json!([format!("wgmma A({operand}) B({operand})")]));
    let modes =
        check("f16", Model::B200, &tcgen05(("kind::f16", TILE | 1 << 4 | 1 << 7 | 1 << 10)), 0x3f80_3f80, (16, 16));
    let copy = "tcgen05.cp 32x128b.warpx4 cta_group::1 swizzle=none leading=0 stride=0";
    let product = format!("tcgen05.mma F16 cta_group::1 M=128 A({operand}) B({operand})");
    assert_eq!(modes, json!([copy, "tcgen05.ld 32x32b", product]));
}

#[test]
fn a_wgmma_ends_only_after_its_whole_warpgroup_has_issued_it() {
    let body = wgmma("k16.f32.bf16.bf16", "1, 1, 0, 0");
    let body = body.replace("wgmma.fence", "setp.ge.u32 %p1, %t, 96; @%p1 ret; wgmma.fence");
    let mut rig = Rig::with(Config::new(Model::H100));
    let data = rig.allocate(4);
    let stuck = rig.run(&body, SHAPE, 128, data).unwrap_err();
    assert!(stuck.message.contains("waits for the other warps of its warpgroup"), "{stuck}");
}

#[test]
fn fp8_takes_one_scale_a_step() {
    let body = tcgen05(("kind::mxf8f6f4.block_scale", TILE | UE8M0 | 1 << 4 | 3 << 29));
    check("mxf8", Model::B200, &body, 0x3838_3838, (32 * 2 * 8, 32));
}

#[test]
fn fp4_takes_two_scales_a_step_and_runs_at_twice_the_planted_rate() {
    check("mxf4", Model::B200, &tcgen05((MXF4.0, MXF4.1 | 2 << 29)), 0x2222_2222, (32 * 4 + 32 * 8 * 2, 64));
}

#[test]
fn forms_that_are_illegal_or_not_modelled_stop_the_kernel() {
    let outcome = |model, body: String| {
        let mut rig = Rig::with(Config::new(model));
        let data = rig.allocate(4);
        status(rig.run(&body, SHAPE, 128, data))
    };
    assert_eq!(outcome(Model::B200, tcgen05((MXF4.0, MXF4.1 | 1 << 4))), Status::IllegalInstruction);
    assert_eq!(outcome(Model::B200, tcgen05((MXF4.0, MXF4.1 | 1 << 31))), Status::NotSupported);
    assert_eq!(outcome(Model::B200, tcgen05(("kind::f16", TILE | 1 << 4))), Status::NotSupported);
    assert_eq!(outcome(Model::H100, wgmma("k16.f32.bf16.bf16", "1, 1, 0, 1")), Status::NotSupported);
    assert_eq!(outcome(Model::H100, wgmma("k32.f32.bf16.bf16", "1, 1, 0, 0")), Status::NotSupported);
}
