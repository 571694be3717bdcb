//! Tensor maps, and the copies that use them.

use crate::common::{Rig, byte_map, shape, status};
use rstar_emulator::config::{Config, Model, Order};
use rstar_emulator::driver::Shape;
use rstar_emulator::error::{Result, Status};
use rstar_emulator::tensor_map::TiledArguments;

const WAIT: &str = "{ spin: mbarrier.try_wait.parity.shared::cta.b64 %p1, [dynamic+2048], 0; @!%p1 bra spin; }";
const STORE: &str = "@%p0 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%b, {0, 8}], [dynamic];
    cp.async.bulk.commit_group;";
const AWAIT_STORES: &str = "cp.async.bulk.wait_group.read 0;";
const COPY_OUT: &str = "mov.u32 %r1, dynamic; mad.lo.s32 %r1, %t, 4, %r1;
    ld.shared.u32 %r0, [%r1]; st.global.u32 [%own], %r0;";

/// Thread 0 loads the boxes that start at these rows, all to one place.
fn loads(rows: &[u32]) -> String {
    let load = |row| {
        format!(
            "@%p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
            [dynamic], [%b, {{0, {row}}}], [dynamic+2048];"
        )
    };
    format!(
        "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared::cta.b64 [dynamic+2048], 1; {}
        @%p0 mbarrier.arrive.expect_tx.shared::cta.b64 _, [dynamic+2048], {}; bar.sync 0;",
        rows.iter().map(load).collect::<String>(),
        1024 * rows.len()
    )
}

/// Runs 256 threads with `%b` a map, in swizzled boxes of 8 rows, of 12 rows of 32 words that count up from 1.
/// Returns the kernel's output and the tensor.
fn run(config: Config, clears_bit: bool, body: &str) -> Result<(Vec<u32>, Vec<u32>)> {
    let mut rig = Rig::with(config);
    let tensor = rig.upload(&(1..=12 * 32u32).flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    let mut map = TiledArguments { swizzle: 3, ..byte_map(tensor, &[128, 12], &[128], &[128, 8]) }
        .encode(rig.context.config())?;
    if clears_bit {
        map[8 + 21 / 8] &= !(1 << (21 % 8));
    }
    let map = rig.upload(&map);
    let output = rig.run(body, Shape { dynamic_shared_bytes: 2056, ..shape(1, 256) }, 256, map)?;
    Ok((output, rig.words(tensor, 12 * 32)))
}

fn output(order: Order, body: &str) -> Vec<u32> {
    run(Config { order, ..Config::new(Model::H100) }, true, body).unwrap().0
}

#[test]
fn a_load_swizzles_chunks_and_fills_rows_past_the_end_with_zeros() {
    let shared = output(Order::CopiesFirst, &format!("{} {WAIT} {COPY_OUT}", loads(&[8])));
    let first_of_each_chunk: Vec<_> = shared.iter().copied().step_by(4).collect();
    assert_eq!(first_of_each_chunk[..8], [257, 261, 265, 269, 273, 277, 281, 285]);
    assert_eq!(first_of_each_chunk[24..32], [365, 361, 357, 353, 381, 377, 373, 369]);
    assert_eq!(shared[128..], [0; 128]);
}

#[test]
fn a_kernel_that_does_not_wait_reads_poison() {
    assert_eq!(output(Order::CopiesFirst, &format!("{} {COPY_OUT} {WAIT}", loads(&[0]))), [u32::MAX; 256]);
}

#[test]
fn the_order_decides_a_race_between_loads() {
    let body = format!("{} {WAIT} {COPY_OUT}", loads(&[0, 4]));
    assert_eq!([Order::CopiesFirst, Order::Reversed].map(|order| output(order, &body)[0]), [129, 1]);
}

#[test]
fn a_store_reads_shared_memory_only_when_it_is_waited_for() {
    let store_then_overwrite = |wait: &str| {
        let body = format!("{} {WAIT} {STORE} {wait} @%p0 st.shared.u32 [dynamic], 777; {AWAIT_STORES}", loads(&[0]));
        run(Config::new(Model::H100), true, &body).unwrap().1.split_off(8 * 32)
    };
    assert_eq!(store_then_overwrite(AWAIT_STORES), (1..=128).collect::<Vec<_>>());
    assert_eq!(store_then_overwrite("cp.async.bulk.wait_group.read 1;")[..2], [777, 2]);
}

#[test]
fn a_store_needs_a_proxy_fence_after_the_write_and_a_wait_before_exit() {
    let failure = |lax_exit: &str, fence: &str, wait: &str| {
        let body = format!(
            "setp.eq.u32 %p0, %t, 0; setp.eq.u32 %p2, %t, 32; @%p2 st.shared.u32 [dynamic+1020], 7;
            {fence} bar.sync 0; {STORE} {wait}"
        );
        let config = Config { lax_exit: lax_exit.into(), ..Config::new(Model::H100) };
        run(config, true, &body).err().map_or(String::new(), |error| error.message)
    };
    let fence = "@%p2 fence.proxy.async;";
    assert_eq!([failure("other", fence, AWAIT_STORES), failure("test", fence, "")], ["", ""]);
    assert_eq!(failure("other", "bar.sync 0; @%p0 fence.proxy.async;", AWAIT_STORES), "");
    let rewritten = "bar.sync 0; @%p2 st.shared.u32 [dynamic+1020], 8; bar.warp.sync -1; @%p0 fence.proxy.async;";
    assert!(failure("other", fence, "").contains("exits with a tensor store pending"));
    for wrong in ["", rewritten, "@%p0 fence.proxy.async;", "@%p2 fence.proxy.async.global;", "@%p2 fence.acq_rel.gpu;"]
    {
        assert!(failure("other", wrong, AWAIT_STORES).contains("has not run `fence.proxy.async`"), "{wrong}");
    }
}

#[test]
fn a_map_of_four_dimensions_with_the_64_byte_swizzle() {
    let mut rig = Rig::with(Config { driver_version: 13020, ..Config::new(Model::B200) });
    // Each chunk of 16 bytes starts with its own index.
    let tensor = rig.upload(&(0..4 * 8 * 2 * 3u128).flat_map(u128::to_le_bytes).collect::<Vec<_>>());
    let map = byte_map(tensor, &[64, 8, 2, 3], &[64, 512, 1024], &[64, 8, 1, 1]);
    let map = TiledArguments { swizzle: 2, element_strides: &[1; 4], ..map }.encode(rig.context.config()).unwrap();
    let map = rig.upload(&map);
    let body = format!(
        "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared::cta.b64 [dynamic+2048], 1;
        @%p0 cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes
            [dynamic], [%b, {{0, 0, 1, 2}}], [dynamic+2048];
        @%p0 mbarrier.arrive.expect_tx.shared::cta.b64 _, [dynamic+2048], 512; bar.sync 0; {WAIT} {COPY_OUT}"
    );
    let shared = rig.run(&body, Shape { dynamic_shared_bytes: 2056, ..shape(1, 128) }, 128, map).unwrap();
    let chunks: Vec<_> = shared.iter().step_by(4).map(|index| index - 5 * 32).collect();
    assert_eq!(chunks[..16], [0, 1, 2, 3, 4, 5, 6, 7, 9, 8, 11, 10, 13, 12, 15, 14]);
    assert_eq!(chunks[16..], [18, 19, 16, 17, 22, 23, 20, 21, 27, 26, 25, 24, 31, 30, 29, 28]);
}

#[test]
fn old_drivers_break_small_maps_unless_the_host_clears_a_bit() {
    let outcome = |driver_version, clears_bit| {
        status(run(
            Config { driver_version, ..Config::new(Model::B200) },
            clears_bit,
            &format!("{} {WAIT}", loads(&[0])),
        ))
    };
    assert_eq!(outcome(13010, false), Status::IllegalAddress);
    assert_eq!(outcome(13010, true), Status::Success);
    assert_eq!(outcome(13020, false), Status::Success);

    let second_word =
        |rows| byte_map(0, &[128, rows], &[128], &[128, 8]).encode(&Config::new(Model::B200)).unwrap()[8..16].to_vec();
    assert_eq!([second_word(1023), second_word(1024)], [(1u64 << 21).to_le_bytes(), [0; 8]]);
}

#[test]
fn encoding_checks_its_arguments() {
    let good = || byte_map(0x1000, &[256, 64], &[256], &[128, 8]);
    let fp4 = || TiledArguments { data_type: 14, swizzle: 3, ..good() };
    let encode = |arguments: &TiledArguments, model| status(arguments.encode(&Config::new(model)));
    assert_eq!([encode(&good(), Model::H100), encode(&fp4(), Model::B200)], [Status::Success; 2]);
    assert_eq!(encode(&fp4(), Model::H100), Status::InvalidValue);
    assert_eq!(encode(&TiledArguments { element_strides: &[1, 2], ..good() }, Model::B200), Status::NotSupported);

    for bad in [
        TiledArguments { data_type: 16, ..good() },
        TiledArguments { address: 0x1008, ..good() },
        TiledArguments { sizes: &[256, 0], ..good() },
        TiledArguments { sizes: &[256, (1 << 32) + 1], ..good() },
        TiledArguments { strides: &[264], ..good() },
        TiledArguments { strides: &[128], ..good() },
        TiledArguments { strides: &[1 << 40], ..good() },
        TiledArguments { box_sizes: &[128, 257], ..good() },
        TiledArguments { box_sizes: &[24, 8], ..good() },
        TiledArguments { element_strides: &[1, 9], ..good() },
        TiledArguments { interleave: 1, ..good() },
        TiledArguments { swizzle: 2, ..good() },
        TiledArguments { l2_promotion: 4, ..good() },
        TiledArguments { out_of_bounds_fill: 1, ..good() },
        TiledArguments { address: 0x1010, ..fp4() },
        TiledArguments { sizes: &[192, 64], ..fp4() },
        TiledArguments { strides: &[144], ..fp4() },
        TiledArguments { box_sizes: &[64, 8], ..fp4() },
        TiledArguments { swizzle: 6, ..fp4() },
    ] {
        assert_eq!(encode(&bad, Model::B200), Status::InvalidValue, "{bad:?}");
    }
}
