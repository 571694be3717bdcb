//! Jobs of several processes: NCCL, and memory handles that pass between them.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use crate::common::get;
use crate::common::rank::*;
use rstar_emulator::abi::Code;
use rstar_emulator::abi::memory::*;
use rstar_emulator::abi::nccl::*;
use rstar_emulator::abi::nvml::*;
use rstar_emulator::abi::peer::*;
use rstar_emulator::abi::stream::*;
use rstar_emulator::driver::Handle;
use rstar_emulator::error::Status;

const NOT_READY: Code = Status::NotReady as Code;
const PATIENCE: Duration = Duration::from_millis(300);

fn gather_handles(rank: &Rank, world: Handle, ranks: usize, own: MemoryHandle) -> Vec<MemoryHandle> {
    rank.gather(world, ranks, &own.0).as_chunks().0.iter().copied().map(MemoryHandle).collect()
}

fn swap(rank: &Rank, world: Handle, [from, to]: [u64; 2], len: usize) {
    let (peer, stream) = (rank.index ^ 1, rank.stream);
    let codes = [
        ncclGroupStart(),
        ncclSend(from, len, UINT8, peer, world, stream),
        ncclRecv(to, len, UINT8, peer, world, stream),
        ncclGroupEnd(),
    ];
    assert_eq!(codes, [0, 0, 0, IN_PROGRESS]);
}

#[test]
fn ipc_handles_open_within_a_node_and_keep_the_data() {
    run_job(4, "--gpus-per-node 2", |rank| {
        let (world, own) = (rank.join(4), rank.index as usize);
        let arena = rank.upload(&[own as u8; 5]);
        let handles = gather_handles(&rank, world, 4, get(|handle| cuIpcGetMemHandle(handle, arena)));
        let refusals = [own, own ^ 2].map(|of| cuIpcOpenMemHandle_v2(None, handles[of], 1));
        assert_eq!(refusals, [Status::InvalidContext as Code, Status::InvalidValue as Code]);
        let peer = get(|address| cuIpcOpenMemHandle_v2(address, handles[own ^ 1], 1));
        assert_eq!(cuMemcpyDtoDAsync_v2(peer + 3, arena, 2, rank.stream), 0);
        rank.gather(world, 4, &[0]);
        assert_eq!(rank.download(arena, 5), [own, own, own, own ^ 1, own ^ 1].map(|byte| byte as u8));
    });
}

#[test]
fn fabric_handles_cross_nodes_and_work_without_peer_access() {
    run_job(2, "--fabric --gpus-per-node 1 --fault no-peer-access", |rank| {
        let mut fabric = FabricInfoV2 { version: 2 << 24 | 36, ..Default::default() };
        assert_eq!([nvmlInit_v2(), nvmlDeviceGetGpuFabricInfoV(Handle(1), Some(&mut fabric))], [0, 0]);
        assert!(fabric.state == 3 && fabric.cluster_uuid != [0; 16]);

        let (world, location) = (rank.join(2), Location { kind: 1, ordinal: rank.index });
        let properties = AllocationProperties { kind: 1, handle_types: 8, location, win32_metadata: 0, flags: [0; 8] };
        let len = get(|len| cuMemGetAllocationGranularity(len, Some(&properties), 0));
        let own = get(|memory| cuMemCreate(memory, len, Some(&properties), 0));
        let handles = gather_handles(&rank, world, 2, get(|handle| cuMemExportToShareableHandle(handle, own, 8, 0)));
        let peer = get(|memory| cuMemImportFromShareableHandle(memory, Some(&handles[rank.index as usize ^ 1]), 8));
        let [own, peer] = [own, peer].map(|memory| {
            let address = get(|address| cuMemAddressReserve(address, len, 0, 0, 0));
            assert_eq!(cuMemMap(address, len, 0, memory, 0), 0);
            // SAFETY: there is one description.
            assert_eq!(unsafe { cuMemSetAccess(address, len, &AccessDescription { location, flags: 3 }, 1) }, 0);
            address
        });
        assert_eq!(cuMemsetD8_v2(peer, rank.index as u8, 1), 0);
        rank.gather(world, 2, &[0]);
        assert_eq!(rank.download(own, 2), [rank.index as u8 ^ 1, 0xff]);
    });
}

#[test]
fn a_machine_without_peer_access_or_a_fabric_says_so_and_goes_on() {
    run_job(2, "--fault no-peer-access", |rank| {
        let (world, arena) = (rank.join(2), rank.upload(&[1]));
        let peer =
            gather_handles(&rank, world, 2, get(|handle| cuIpcGetMemHandle(handle, arena)))[rank.index as usize ^ 1];
        assert_eq!(cuIpcOpenMemHandle_v2(None, peer, 1), Status::PeerAccessUnsupported as Code);
        assert_eq!(cuMemImportFromShareableHandle(None, Some(&peer), 8), Status::NotSupported as Code);
        assert_eq!(rank.gather(world, 2, &[rank.index as u8]), [0, 1]);
    });
}

#[test]
fn a_split_orders_ranks_by_key_and_leaves_out_those_with_no_colour() {
    run_job(4, "", |rank| {
        let (world, mut child) = (rank.join(4), Handle(1));
        let (place, color) = (&raw mut child, [5, 5, 6, -1][rank.index as usize]);
        // SAFETY: `child` outlives the split.
        let child = unsafe {
            assert_eq!((ncclCommSplit(world, color, -rank.index, place, None), *place), (IN_PROGRESS, Handle(0)));
            settle(world);
            *place
        };
        let expected: &[u8] = [&[1, 0][..], &[1, 0], &[2], &[]][rank.index as usize];
        assert_eq!(child == Handle(0), expected.is_empty());
        if !expected.is_empty() {
            settle(child);
            assert_eq!(rank.gather(child, expected.len(), &[rank.index as u8]), expected);
        }
    });
}

#[test]
fn a_group_reaches_the_stream_only_when_polled_and_runs_in_every_replay() {
    run_job(2, "--link-gbps 0.25 --link-us 50", |rank| {
        const LEN: usize = 1 << 20;
        let (world, buffers) = (rank.join(2), [(); 2].map(|()| rank.upload(&vec![0; LEN])));
        assert_eq!(rank.microseconds(|| swap(&rank, world, buffers, LEN)), 0.0);
        assert_eq!(ncclSend(buffers[0], 1, UINT8, 0, world, rank.stream), Outcome::InvalidArgument as Code);
        settle(world);

        let graph = rank.graph(|| {
            swap(&rank, world, buffers, LEN);
            settle(world);
        });
        for round in [10, 20] {
            assert_eq!(cuMemsetD8Async(buffers[0], round + rank.index as u8, LEN, rank.stream), 0);
            let microseconds = rank.microseconds(|| assert_eq!(cuGraphLaunch(graph, rank.stream), 0));
            assert!((microseconds - (2.0 + 100.0 + LEN as f32 / 200.0)).abs() < 0.6, "{microseconds}");
            assert!(rank.download(buffers[1], LEN) == vec![round + (rank.index as u8 ^ 1); LEN]);
        }
    });
}

#[test]
fn counts_must_match() {
    run_job(2, "", |rank| {
        let (world, buffer) = (rank.join(2), rank.upload(&[0; 8]));
        assert_eq!(ncclSend(buffer, 1, UINT8, rank.index, world, rank.stream), Outcome::InvalidUsage as Code);
        swap(&rank, world, [buffer, buffer + 4], 1 + rank.index as usize);
        settle(world);
        assert_eq!(cuStreamSynchronize(rank.stream), Status::LaunchFailed as Code);
    });
}

#[test]
fn init_stays_in_progress_while_a_rank_is_absent() {
    run_job(2, "", |rank| {
        let world = rank.begin_joining(3);
        assert_eq!(keep_asking(IN_PROGRESS, PATIENCE, || state(world)), IN_PROGRESS);
        assert_eq!(ncclCommAbort(world), 0);
    });
}

#[test]
fn a_rank_that_dies_hangs_the_others_stream_until_it_aborts() {
    let statuses = job(2, "--fault dies=1", |rank| {
        let (world, buffer) = (rank.join(2), rank.upload(&[0; 2]));
        let graph = rank.graph(|| {
            swap(&rank, world, [buffer, buffer + 1], 1);
            settle(world);
        });
        for _ in 0..164 {
            assert_eq!([cuGraphLaunch(graph, rank.stream), cuStreamSynchronize(rank.stream)], [0, 0]);
        }
        assert_eq!([cuGraphLaunch(graph, rank.stream), cuGraphLaunch(graph, rank.stream)], [0, 0]);
        assert_eq!(keep_asking(NOT_READY, PATIENCE, || cuStreamQuery(rank.stream)), NOT_READY);
        assert_eq!([state(world), ncclCommAbort(world), cuStreamSynchronize(rank.stream)], [0; 3]);
    });
    assert_eq!((statuses[0].code(), statuses[1].signal()), (Some(0), Some(9)));
}
