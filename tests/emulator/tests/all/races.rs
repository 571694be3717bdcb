//! The rules of the memory model, each on a small kernel that keeps it and one that breaks it.

use crate::common::{Rig, shape};
use rstar_emulator::config::{Config, Model, Order};
use rstar_emulator::driver::Shape;

const WAIT: &str = "griddepcontrol.wait;";

/// The failure, if any, of two dependent launches that run `body` with `%a` and `%b` swapped for the second.
fn dependent_failure(body: &str, in_graph: bool) -> Option<String> {
    let mut rig = Rig::new();
    let (function, a, b) = (rig.function(body), rig.allocate(256), rig.allocate(256));
    let shape = Shape { is_dependent: true, ..shape(1, 64) };
    let queue =
        |rig: &mut Rig| [[a, b], [b, a]].into_iter().for_each(|pair| rig.launch(function, shape, pair).unwrap());
    if in_graph {
        let graph = rig.graph(queue);
        rig.context.launch_graph(graph, rig.stream).unwrap();
    } else {
        queue(&mut rig);
    }
    rig.context.failure().map(ToString::to_string)
}

#[test]
fn a_dependent_launch_must_wait_before_it_touches_what_the_one_before_uses() {
    let (read, write) = ("ld.global.u32 %r0, [%b];", "st.global.u32 [%own], %r0;");
    let first_warp_waits = format!("setp.lt.u32 %p0, %t, 32; @%p0 {WAIT}");
    for in_graph in [false, true] {
        for right in [
            format!("griddepcontrol.launch_dependents; {WAIT} {read} {write}"),
            format!("{first_warp_waits} bar.sync 0; {read} {write}"),
            format!("ld.global.u32 %r1, [%a]; {read} {WAIT}"),
        ] {
            assert_eq!(dependent_failure(&right, in_graph), None, "{right}");
        }
        for (wrong, verb) in [
            (format!("{read} {WAIT} {write}"), "it reads"),
            (format!("{write} {WAIT} {read}"), "it writes"),
            (format!("{first_warp_waits} {read} {write}"), "it reads"),
        ] {
            let failure = dependent_failure(&wrong, in_graph).unwrap_or_default();
            assert!(failure.contains(verb) && failure.contains("before `griddepcontrol.wait`"), "{wrong}: {failure}");
        }
    }
}

/// The first two words of the output, or the failure.
fn outcome(order: Order, shape: Shape, body: &str) -> Result<Vec<u32>, String> {
    let mut rig = Rig::with(Config { order, ..Config::new(Model::H100) });
    rig.run(body, Shape { dynamic_shared_bytes: 8, ..shape }, 2, 0).map_err(|error| error.message)
}

#[track_caller]
fn assert_fails(outcome: Result<Vec<u32>, String>, cause: &str) {
    assert!(outcome.as_ref().is_err_and(|message| message.contains(cause)), "{outcome:?}");
}

#[test]
fn data_passes_between_blocks_only_by_a_release_and_an_acquire() {
    for order in [Order::CopiesFirst, Order::Reversed] {
        let pass = |raise: &str, look: &str, then: &str| {
            let body = format!(
                "mov.u32 %r0, %ctaid.x; setp.ne.u32 %p0, %r0, 0; @%p0 bra spin;
                st.global.u32 [%a], 5; {raise}.global.u32 [%a+4], 1; ret;
                spin: {look}.global.u32 %r1, [%a+4]; setp.eq.u32 %p1, %r1, 0; @%p1 bra spin; {then}
                ld.global.u32 %r1, [%a]; st.global.u32 [%a+4], %r1;"
            );
            outcome(order, shape(2, 1), &body)
        };
        assert_eq!(pass("st.release.gpu", "ld.acquire.gpu", ""), Ok(vec![5, 5]));
        assert_eq!(pass("fence.acq_rel.gpu; st.relaxed.gpu", "ld.relaxed.gpu", "fence.acq_rel.gpu;"), Ok(vec![5, 5]));
        assert_fails(pass("st.relaxed.gpu", "ld.acquire.gpu", ""), "data race");
        assert_fails(pass("st.release.cta", "ld.acquire.gpu", ""), "data race");
        assert_fails(pass("st.release.gpu", "ld.relaxed.gpu", ""), "data race");
    }
}

#[test]
fn an_mbarrier_passes_on_what_another_warp_acquired_unless_it_is_relaxed() {
    let pass = |arrive: &str, wait: &str| {
        let body = format!(
            "mov.u32 %r0, %ctaid.x; setp.ne.u32 %p0, %r0, 0; @%p0 bra reader;
            st.global.u32 [%a], 5; bar.sync 0; st.release.gpu.global.u32 [%a+4], 1; ret;
            reader: mbarrier.init.shared::cta.b64 [dynamic], 32; bar.sync 0; setp.ge.u32 %p0, %t, 32; @%p0 bra second;
            spin: ld.acquire.gpu.global.u32 %r1, [%a+4]; setp.eq.u32 %p1, %r1, 0; @%p1 bra spin;
            mbarrier.arrive{arrive}.shared::cta.b64 _, [dynamic]; ret;
            second: mbarrier.try_wait.parity{wait}.shared::cta.b64 %p1, [dynamic], 0; @!%p1 bra second;
            ld.global.u32 %r1, [%a]; st.global.u32 [%a+4], %r1;"
        );
        outcome(Order::CopiesFirst, shape(2, 33), &body)
    };
    assert_eq!(pass("", ""), Ok(vec![5, 5]));
    assert_fails(pass(".relaxed.cta", ""), "data race");
    assert_fails(pass("", ".relaxed.cta"), "data race");
}

#[test]
fn the_order_decides_which_block_and_which_warpgroup_is_last() {
    let last = |order| {
        let body = "mov.u32 %r0, %ctaid.x; shr.u32 %r1, %t, 7; st.global.v2.u32 [%a], {%r0, %r1};";
        outcome(order, shape(3, 384), body).unwrap()
    };
    assert_eq!([Order::CopiesFirst, Order::Reversed, Order::Starve(1)].map(last), [[2, 2], [0, 0], [2, 1]]);
}

#[test]
fn a_block_must_outlive_the_arrivals_from_another() {
    let arrive = |then: &str| {
        let body = format!(
            "mbarrier.init.shared::cta.b64 [dynamic], 1; barrier.cluster.arrive; barrier.cluster.wait;
            mov.u32 %r0, %cluster_ctarank; xor.b32 %r0, %r0, 1; mov.u32 %r1, dynamic;
            mapa.shared::cluster.u32 %r1, %r1, %r0; mbarrier.arrive.shared::cluster.b64 _, [%r1]; {then}"
        );
        outcome(Order::CopiesFirst, Shape { cluster: [2, 1, 1], ..shape(2, 1) }, &body)
    };
    assert!(arrive("spin: mbarrier.try_wait.parity.shared::cta.b64 %p1, [dynamic], 0; @!%p1 bra spin;").is_ok());
    assert!(arrive("barrier.cluster.arrive; barrier.cluster.wait;").is_ok());
    assert_fails(arrive("barrier.cluster.arrive.relaxed; barrier.cluster.wait;"), "in a block that has exited");
    assert_fails(arrive(""), "in a block that has exited");
}

/// 384 threads start with 168 registers each.
#[test]
fn warps_can_take_only_the_registers_that_others_give_up() {
    let share = |fewer: u32, more: u32| {
        let body = format!(
            "setp.lt.u32 %p0, %t, 256; @%p0 setmaxnreg.inc.sync.aligned.u32 {more};
            @!%p0 setmaxnreg.dec.sync.aligned.u32 {fewer};"
        );
        outcome(Order::CopiesFirst, shape(1, 384), &body)
    };
    assert!(share(40, 232).is_ok() && share(24, 240).is_ok());
    assert_fails(share(48, 232), "registers that its block does not have");
}
