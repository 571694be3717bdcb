//! What single instructions compute. The expected values follow the PTX ISA's definitions.

use crate::common::{Rig, failure_of, shape};
use rstar_emulator::driver::Shape;
use rstar_emulator::error::Status;

/// `%r0` of each thread, after `body`.
fn results(body: &str, threads: u32) -> Vec<u32> {
    Rig::new().run(&format!("{body} st.global.u32 [%own], %r0;"), shape(1, threads), threads as usize, 0).unwrap()
}

/// A whole warp and a part of one take different paths through the interpreter.
fn assert_computes(cases: &[(&str, u32)]) {
    for (body, expected) in cases {
        assert_eq!(results(body, 33), [*expected; 33], "{body}");
    }
}

#[test]
fn integers() {
    assert_computes(&[
        ("add.s32 %r1, -1, 3; shr.u32 %r0, %r1, 1;", 1),
        ("shr.s32 %r0, -16, 2;", -4i32 as u32),
        ("shr.s32 %r0, -16, 99;", u32::MAX),
        ("shl.b32 %r0, 1, 32;", 0),
        ("mul.hi.u32 %r0, -1, -1;", 0xffff_fffe),
        ("mul.hi.s32 %r0, -1, 2;", u32::MAX),
        ("mul.hi.u64 %d0, -1, -1; cvt.u32.u64 %r0, %d0;", 0xffff_fffe),
        ("mul.wide.s32 %d0, -2, 3; mov.b64 {%r1, %r0}, %d0;", u32::MAX),
        ("mad.lo.s32 %r0, 6, 7, -2;", 40),
        ("div.s32 %r0, -7, 2;", -3i32 as u32),
        ("rem.u32 %r0, -7, 10;", 9),
        ("min.s32 %r0, -1, 1;", u32::MAX),
        ("min.u32 %r0, -1, 1;", 1),
        ("abs.s32 %r0, -5;", 5),
        ("cvt.s32.s8 %r0, 0x180;", -128i32 as u32),
        ("cvt.sat.u8.s32 %r0, 300;", 255),
    ]);
}

#[test]
fn bits() {
    assert_computes(&[
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x6a;", 0x6a),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x8741;", 0xff77_4411),
        ("bfe.u32 %r0, 0xabcd, 4, 8;", 0xbc),
        ("bfe.s32 %r0, 0xabcd, 4, 8;", 0xffff_ffbc),
        ("bfi.b32 %r0, 0xf12, 0xabcd, 4, 8;", 0xa12d),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33;", 3),
        ("shf.r.clamp.b32 %r0, 5, 9, 40;", 9),
        ("popc.b32 %r0, -1;", 32),
        ("clz.b32 %r0, 1;", 31),
        ("brev.b32 %r0, 6;", 0x6000_0000),
        ("bfind.s32 %r0, -5;", 2),
        ("bfind.shiftamt.u32 %r0, 5;", 29),
        ("fns.b32 %r0, 0xaaaaaaaa, 3, 1;", 3),
        ("fns.b32 %r0, 0xaaaaaaaa, 2, 3;", 7),
        ("fns.b32 %r0, 0xaaaaaaaa, 2, -1;", 1),
        ("fns.b32 %r0, 0xaaaaaaaa, 2, -2;", u32::MAX),
        ("fns.b32 %r0, 0xaaaaaaaa, 2, 0;", u32::MAX),
        ("mov.b16 %h0, -2; mov.b16 %h1, 1; mov.b32 %r0, {%h0, %h1};", 0x1_fffe),
    ]);
}

#[test]
fn comparisons() {
    assert_computes(&[
        ("setp.lt.s32 %p0, -1, 0; selp.b32 %r0, 7, 8, %p0;", 7),
        ("setp.lt.u32 %p0|%p1, -1, 0; selp.b32 %r0, 7, 8, %p1;", 7),
        ("setp.eq.s32 %p0, 1, 1; setp.eq.and.s32 %p1, 1, 1, !%p0; selp.b32 %r0, 7, 8, %p1;", 8),
        ("setp.ne.f32 %p0, 0f7fc00000, 0f00000000; selp.b32 %r0, 7, 8, %p0;", 8),
        ("setp.neu.f32 %p0, 0f7fc00000, 0f00000000; selp.b32 %r0, 7, 8, %p0;", 7),
    ]);
}

#[test]
fn floats() {
    assert_computes(&[
        // (1 + 2^-23)² - (1 + 2^-22) is 2^-46 only if the product is not rounded.
        ("fma.rn.f32 %r0, 0f3f800001, 0f3f800001, 0fbf800002;", (127 - 46) << 23),
        ("mul.ftz.f32 %r0, 0f00000001, 0f4b000000;", 0),
        ("add.sat.f32 %r0, 0f3f800000, 0f3f800000;", 1f32.to_bits()),
        ("cvt.rn.f32.s32 %r0, -3;", (-3f32).to_bits()),
        ("cvt.rni.s32.f32 %r0, 0f40200000;", 2),
        ("cvt.rzi.u32.f32 %r0, 0fc0200000;", 0),
        ("cvt.rn.bf16x2.f32 %r0, 0f3f808000, 0f3f818000;", 0x3f80_3f82),
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 0f47000000, 0fbf800000; cvt.u32.u16 %r0, %h0;", 0x7eb8),
        ("mov.b16 %h0, 0x3c00; cvt.f32.f16 %r0, %h0;", 1f32.to_bits()),
    ]);
}

#[test]
fn pairs_and_mixed_precision() {
    // The halves are (1, 2) and (3, -5), the lower first.
    let pair =
        |op, halves| format!("{op}.rn.f32x2 %d0, 0x400000003f800000, 0xc0a0000040400000; mov.b64 {halves}, %d0;");
    assert_computes(&[
        (&pair("add", "{%r0, %r1}"), 4f32.to_bits()),
        (&pair("add", "{%r1, %r0}"), (-3f32).to_bits()),
        (&pair("mul", "{%r0, %r1}"), 3f32.to_bits()),
        (&pair("mul", "{%r1, %r0}"), (-10f32).to_bits()),
        ("min.bf16x2 %r0, 0x3f80c000, 0x4000bf80;", 0x3f80_c000),
        ("max.bf16x2 %r0, 0x3f80c000, 0x4000bf80;", 0x4000_bf80),
        ("min.bf16x2 %r0, 0x7fc00000, 0x40008000;", 0x4000_8000),
        ("max.bf16x2 %r0, 0x7fc04000, 0xffc07fc0;", 0x7fff_4000),
        // The sum keeps bits that BF16 lacks.
        ("mov.b16 %h0, 0x4000; add.rn.f32.bf16 %r0, %h0, 0f3f800002;", 0x4040_0001),
    ]);
}

#[test]
fn each_launch_has_another_grid_id_even_in_a_graph() {
    let mut rig = Rig::new();
    let (function, out) = (rig.function("mov.u64 %d0, %gridid; st.global.u32 [%a], %d0;"), rig.allocate(4));
    let graph = rig.graph(|rig| rig.launch(function, shape(2, 1), [out, 0]).unwrap());
    let ids = [(); 3].map(|()| {
        rig.time_replay(graph);
        rig.words(out, 1)[0]
    });
    assert_eq!(ids, [0, 1, 2]);
}

#[test]
fn a_bulk_store_clears_just_its_bytes() {
    let body = ".shared .align 8 .b8 table[32]; st.bulk.weak.shared::cta [table+8], 16, 0;
        mov.u32 %r1, table; mad.lo.s32 %r1, %t, 8, %r1; ld.shared.u32 %r0, [%r1];";
    assert_eq!(results(body, 4), [u32::MAX, 0, 0, u32::MAX]);
}

/// The expected places are those of CUTLASS's `Copy_Traits<SM100_U8x4_STSM_T>`.
#[test]
fn a_matrix_of_bytes_is_stored_transposed() {
    let body = ".shared .align 16 .b8 table[128]; mov.u32 %r1, table; mad.lo.s32 %r2, %t, 16, %r1;
        mad.lo.s32 %r3, %t, 0x04040404, 0x03020100; stmatrix.sync.aligned.m16n8.x1.trans.shared.b8 [%r2], {%r3};
        mad.lo.s32 %r1, %t, 4, %r1; ld.shared.u32 %r0, [%r1];";
    let stored: Vec<_> = results(body, 32).into_iter().flat_map(u32::to_le_bytes).collect();
    for (lane, byte) in (0..32).flat_map(|lane| (0..4).map(move |byte| (lane, byte))) {
        assert_eq!(usize::from(stored[lane % 4 * 32 + lane / 4 + byte % 2 * 16 + byte / 2 * 8]), 4 * lane + byte);
    }
}

#[test]
fn an_asynchronous_store_lands_with_its_bytes_on_the_mbarrier() {
    let body = "mbarrier.init.shared::cta.b64 [dynamic+8], 1; barrier.cluster.arrive; barrier.cluster.wait;
        mov.u32 %r0, %cluster_ctarank; xor.b32 %r1, %r0, 1; mov.u32 %r2, dynamic; mapa.shared::cluster.u32 %r2, %r2, %r1;
        st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.u32 [%r2], {9, %r0}, [%r2+8];
        mbarrier.arrive.expect_tx.shared::cta.b64 _, [dynamic+8], 8; ld.shared.u32 %r3, [dynamic+4];
        spin: mbarrier.try_wait.parity.shared::cta.b64 %p1, [dynamic+8], 0; @!%p1 bra spin;
        ld.shared.u32 %r4, [dynamic+4]; mad.wide.u32 %d0, %r0, 8, %a; st.global.v2.u32 [%d0], {%r3, %r4};";
    let pair = Shape { cluster: [2, 1, 1], dynamic_shared_bytes: 16, ..shape(2, 1) };
    assert_eq!(Rig::new().run(body, pair, 4, 0).unwrap(), [u32::MAX, 1, u32::MAX, 0]);
}

#[test]
fn warp_collectives() {
    let lanes = |value: fn(u32) -> u32| (0..32).map(value).collect::<Vec<_>>();
    assert_eq!(results("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", 32), lanes(|lane| lane ^ 5));
    assert_eq!(results("shfl.sync.up.b32 %r0, %t, 2, 0, -1;", 32), lanes(|lane| lane.checked_sub(2).unwrap_or(lane)));
    assert_eq!(results("shfl.sync.idx.b32 %r0, %t, 3, 0x181f, -1;", 32), lanes(|lane| lane / 8 * 8 + 3));
    assert_eq!(results("setp.lt.u32 %p0, %t, 3; vote.sync.ballot.b32 %r0, %p0, -1;", 32), [7; 32]);
    assert_eq!(results("redux.sync.add.u32 %r0, %t, -1;", 32), [496; 32]);
    assert_eq!(results("elect.sync _|%p0, -1; selp.u32 %r0, 1, 0, %p0;", 32).iter().sum::<u32>(), 1);
}

#[test]
fn diverged_lanes_meet_again_at_a_shuffle() {
    let triangle = "mov.u32 %r1, 0; mov.u32 %r2, %t;
        again: setp.eq.u32 %p0, %r2, 0; @%p0 bra done; add.u32 %r1, %r1, %r2; sub.u32 %r2, %r2, 1; bra again;
        done: shfl.sync.idx.b32 %r0, %r1, 31, 31, -1;";
    assert_eq!(results(triangle, 32), [496; 32]);
}

#[test]
fn each_thread_has_its_own_local_memory_behind_a_generic_address() {
    let body = ".local .align 4 .b8 depot[8]; mov.u64 %d0, depot; cvta.local.u64 %d0, %d0;
        st.u32 [%d0+4], %t; ld.local.u32 %r0, [depot+4];";
    assert_eq!(results(body, 40), (0..40).collect::<Vec<_>>());
}

#[test]
fn a_generic_address_tells_its_space() {
    let body = ".local .align 4 .b8 depot[4]; mov.u64 %d0, depot; cvta.local.u64 %d0, %d0;
        setp.eq.u32 %p0, %t, 0; selp.u64 %d0, %d0, %a, %p0; isspacep.local %p1, %d0; isspacep.global %p2, %d0;
        selp.u32 %r0, 1, 0, %p1; @%p2 add.u32 %r0, %r0, 2;";
    assert_eq!(results(body, 2), [1, 2]);
}

#[test]
fn a_barrier_orders_the_warps_that_have_not_exited() {
    let mirror = ".shared .align 4 .b8 table[256]; setp.ge.u32 %p0, %t, 64; @%p0 ret;
        mov.u32 %r1, table; mad.lo.s32 %r2, %t, 4, %r1; st.shared.u32 [%r2], %t;
        bar.sync 0; mad.lo.s32 %r2, %t, -4, %r1; ld.shared.u32 %r0, [%r2+252];";
    assert_eq!(results(mirror, 96)[..64], (0..64).rev().collect::<Vec<_>>());
}

#[test]
fn a_block_reads_the_shared_memory_of_its_peer() {
    let body = "mov.u32 %r0, %cluster_ctarank; mov.u32 %r1, %ctaid.x; st.shared.u32 [dynamic], %r1;
        barrier.cluster.arrive; barrier.cluster.wait;
        xor.b32 %r0, %r0, 1; mov.u32 %r2, dynamic; mapa.shared::cluster.u32 %r2, %r2, %r0;
        ld.shared::cluster.u32 %r3, [%r2]; mad.wide.u32 %d0, %r1, 4, %a; st.global.u32 [%d0], %r3;
        barrier.cluster.arrive; barrier.cluster.wait;";
    let pairs = Shape { cluster: [2, 1, 1], dynamic_shared_bytes: 4, ..shape(4, 1) };
    assert_eq!(Rig::new().run(body, pairs, 4, 0).unwrap(), [1, 0, 3, 2]);
}

#[test]
fn atomics_count_every_thread_once() {
    let body = "atom.global.add.u32 %r0, [%a], 1; red.global.max.u32 [%a+4], %r0; atom.global.inc.u32 %r1, [%a+8], 6;
        red.global.add.f32 [%a+12], 0f3f000000;";
    assert_eq!(Rig::new().run(body, shape(3, 100), 4, 0).unwrap(), [300, 299, 300 % 7, 150f32.to_bits()]);
}

#[test]
fn lanes_of_one_warp_can_share_a_spin_lock() {
    let body = "lock: atom.acquire.gpu.global.cas.b32 %r0, [%a], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra lock;
        ld.volatile.global.u32 %r1, [%a+4]; add.u32 %r1, %r1, 1; st.global.u32 [%a+4], %r1;
        atom.release.gpu.global.exch.b32 %r0, [%a], 0;";
    assert_eq!(Rig::new().run(body, shape(1, 64), 2, 0).unwrap(), [0, 64]);
}

#[test]
fn anything_unknown_stops_the_kernel_and_is_named() {
    for (body, named) in [
        ("frobnicate.b32 %r0, %r1;", "`frobnicate.b32` (PTX line 14): this opcode is not emulated"),
        ("add.rz.f32 %r0, %r1, %r2;", "the modifier `.rz`"),
        ("add.f64 %d0, %d1, %d2;", "64-bit floats"),
        ("add.s32 %r0, %r1;", "this list of operands"),
        ("mov.u32 %r0, %envreg3;", "`%envreg3`"),
        ("mov.u32 %r16, 0;", "`%r16`"),
        ("tcgen05.cp.cta_group::1.32x128b.warpx4 [0], 0x2400000000000;", "the matrix descriptor"),
        ("tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [0], 0, 0, 0x8822000, [0], [0], %p0;", "0x08822000"),
    ] {
        let error = failure_of(body, 1);
        assert_eq!(error.status, Status::NotSupported, "{body}");
        assert!(error.message.contains(named), "{error}");
    }
}

#[test]
fn an_unknown_instruction_that_is_never_reached_does_no_harm() {
    assert_eq!(results("bra past; frobnicate; past: mov.u32 %r0, 5;", 1), [5]);
}

#[test]
fn bad_accesses_fault() {
    for (body, expected) in [
        ("st.global.u32 [%own+4], %t;", Status::IllegalAddress),
        ("ld.global.u32 %r0, [%own+-4];", Status::IllegalAddress),
        ("ld.global.u32 %r0, [%b];", Status::IllegalAddress),
        ("ld.global.v2.u32 {%r0, %r1}, [%a+4];", Status::MisalignedAddress),
        ("st.shared.u32 [dynamic+1024], %t;", Status::IllegalAddress),
        ("mbarrier.arrive.shared::cta.b64 _, [dynamic];", Status::IllegalInstruction),
        ("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r0}, [0];", Status::IllegalAddress),
        ("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [dynamic], 32;", Status::LaunchFailed),
        ("wgmma.fence.sync.aligned;", Status::IllegalInstruction),
        ("st.bulk.weak.shared::cta [dynamic], 12, 0;", Status::IllegalInstruction),
        ("st.bulk.weak.shared::cta [dynamic], 1032, 0;", Status::IllegalAddress),
        ("cp.async.bulk.global.shared::cta.bulk_group [%a+8], [dynamic], 16;", Status::MisalignedAddress),
        ("cp.async.bulk.global.shared::cta.bulk_group [%a], [dynamic], 24;", Status::IllegalInstruction),
        ("cp.async.bulk.global.shared::cta.bulk_group [%a], [dynamic], 144;", Status::IllegalAddress),
        ("trap;", Status::LaunchFailed),
    ] {
        assert_eq!(failure_of(body, 32).status, expected, "{body}");
    }
}

#[test]
fn a_deadlock_report_says_who_waits_for_what() {
    let body = "setp.ge.u32 %p0, %t, 32; @%p0 bra second;
        mbarrier.init.shared::cta.b64 [dynamic], 3;
        spin: mbarrier.try_wait.parity.shared::cta.b64 %p1, [dynamic], 0; @!%p1 bra spin;
        second: bar.sync 2, 64;";
    let error = failure_of(body, 64);
    assert_eq!(error.status, Status::LaunchFailed);
    let lines: Vec<_> = error.message.lines().collect();
    assert_eq!(lines[0], "test: deadlock");
    assert!(lines[1].contains("warp 0") && lines[1].ends_with("lacks 3 of 3 arrivals and 0 bytes"), "{error}");
    assert!(lines[2].contains("warp 1") && lines[2].ends_with("barrier 2, which has 1 of 2 warps"), "{error}");
}
