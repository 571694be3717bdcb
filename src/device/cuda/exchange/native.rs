//! The host side of `kernels/alltoall/`: route, dispatch and combine.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaStream;

use super::areas::{Areas, Capacity, MOST_CHUNKS};
use super::routing::RoutingTable;
use crate::device::DeviceError;
use crate::device::cuda::buffer::Buffer;
use crate::device::cuda::built::built;
use crate::device::cuda::fill::Filler;
use crate::device::cuda::launch::{Function, argument};
use crate::device::cuda::layout::Scaled;
use crate::device::cuda::status::Named;
use crate::device::random::Stream;
use crate::spec::exchange::RowSizes;
use crate::spec::hardware::{RowLayout, Tile};
use crate::spec::traffic::Copies;
use crate::spec::workload::Work;

/// `kThreads` of `rows.cuh`. With one block an SM all blocks are resident, as the rendezvous needs.
pub const THREADS: u32 = 512;
const ROUTE_THREADS: u32 = 1024;
/// A chunk of fewer tokens would be on its way for less time than its fence takes.
const FEWEST_CHUNK_TOKENS: u32 = 64;
/// The bits of `Record::origin` that hold the rank.
pub const RANK_BITS: u32 = 10;

/// `Exchange` of `exchange.cuh`.
#[repr(C)]
struct ExchangeArguments {
    arena: u64,
    arenas: u64,
    deadline_ns: u64,
    areas: Areas,
    rank: u32,
    ranks: u32,
    experts: u32,
    top_k: u32,
    tokens: u32,
    value_vectors: u32,
    packed_vectors: u32,
    output_vectors: u32,
    scale_words: u32,
    group_rows: u32,
    layout: u32,
    tile_tokens: u32,
    is_dedup: u32,
    chunks: u32,
    chunk_tokens: u32,
    padding: u32,
}

pub struct AllToAll {
    stream: Arc<CudaStream>,
    /// A copy on this stream does not wait for the launches.
    side_stream: Arc<CudaStream>,
    route: Function,
    dispatch: Function,
    combine: Function,
    deadline: Duration,
}

/// One rank's part in an exchange.
pub struct Share {
    pub rank: u32,
    /// Of every rank in the group.
    pub arenas: Vec<Buffer>,
    pub routing: Rc<RoutingTable>,
}

/// An exchange that is ready to launch.
pub struct Launch {
    pub share: Share,
    pub sizes: RowSizes,
    pub copies: Copies,
    pub areas: Areas,
    /// How this rank's rows lie.
    pub rows: Work,
    kernels: Rc<AllToAll>,
    arguments: ExchangeArguments,
    _arena_table: Buffer,
}

/// Why the kernels cannot take an exchange, if so. `tokens` are those of the rank that has the most.
pub fn refusal(ranks: u32, experts: u32, top_k: u32, tokens: u32) -> Option<String> {
    let picks = u64::from(tokens) * u64::from(top_k);
    let limits = [
        ("ranks", ranks.into(), 1 << RANK_BITS),
        ("experts", experts.into(), 2048),
        ("experts for a token", top_k.into(), 32),
        ("picks of experts on a GPU", picks, 1 << (32 - RANK_BITS)),
    ];
    let (what, asked, most) = limits.into_iter().find(|(_, asked, most)| asked > most)?;
    Some(format!("rstar's dispatch and combine take up to {most} {what}, and this has {asked}"))
}

impl Share {
    pub fn own(&self) -> &Buffer {
        &self.arenas[self.rank as usize]
    }

    /// Every arena's address, in device memory. Each must have `bytes`.
    pub fn arena_table(&self, stream: &Arc<CudaStream>, bytes: u64) -> Result<Buffer, DeviceError> {
        Buffer::holding(stream, &self.arenas.iter().map(|arena| arena.span(0, bytes)).collect::<Result<Vec<_>, _>>()?)
    }
}

impl AllToAll {
    /// A kernel waits at most `deadline` for its peers.
    pub fn load(stream: &Arc<CudaStream>, sms: u32, deadline: Duration) -> Result<Rc<Self>, DeviceError> {
        let load = |kernel, blocks, threads| Function::of_portable(stream, kernel, blocks, threads)?.dependent();
        Ok(Rc::new(Self {
            stream: stream.clone(),
            side_stream: stream.context().new_stream().named("cuStreamCreate")?,
            route: load(&built()?.route, 1, ROUTE_THREADS)?,
            dispatch: load(&built()?.dispatch, sms, THREADS)?,
            combine: load(&built()?.combine, sms, THREADS)?,
            deadline,
        }))
    }

    /// Dispatch will lay rows out for a GEMM with `tile`. This resets the rank's epochs, so all ranks must have planned
    /// before any launches.
    pub fn plan(
        self: &Rc<Self>,
        share: Share,
        sizes: RowSizes,
        tile: &Tile,
        copies: Copies,
    ) -> Result<Launch, DeviceError> {
        let Share { rank, ref routing, .. } = share;
        let (ranks, experts, most_tokens) = (routing.gpus(), routing.experts(), routing.most_tokens());
        refusal(ranks, experts, routing.top_k, most_tokens)
            .map_or(Ok(()), |cause| Err(DeviceError::Unusable(cause)))?;
        let ((areas, bytes), rows) = (Capacity::of(routing, tile).areas(sizes), routing.work_on(rank, tile));
        let arena_table = share.arena_table(&self.stream, bytes)?;
        // Padding rows stay zero from here on, as they are in the timed GEMMs.
        share.own().set(areas.outputs, 0)?;
        share.own().write(areas.picks, bytemuck::cast_slice(routing.table(rank)))?;
        share.own().write(areas.weights, bytemuck::cast_slice(&routing.weights(rank)))?;
        let chunk_tokens = most_tokens.div_ceil(if ranks > 1 { MOST_CHUNKS } else { 1 }).max(FEWEST_CHUNK_TOKENS);
        let arguments = ExchangeArguments {
            arena: share.own().span(0, bytes)?,
            arenas: arena_table.span(0, 0)?,
            deadline_ns: self.deadline.as_nanos() as u64,
            areas,
            rank,
            ranks,
            experts,
            top_k: routing.top_k,
            tokens: routing.tokens(rank),
            value_vectors: sizes.value_bytes / 16,
            packed_vectors: sizes.record_bytes() / 16 - 1,
            output_vectors: sizes.output_bytes / 16,
            scale_words: sizes.scale_words,
            group_rows: rows.group_rows() as u32,
            layout: match tile.layout {
                RowLayout::Contiguous => 0,
                RowLayout::Masked => 1,
                RowLayout::Psum => 2,
            },
            tile_tokens: tile.tokens,
            is_dedup: (copies == Copies::PerGpu).into(),
            chunks: most_tokens.div_ceil(chunk_tokens).max(1),
            chunk_tokens,
            padding: 0,
        };
        Ok(Launch { share, sizes, copies, areas, rows, kernels: self.clone(), arguments, _arena_table: arena_table })
    }
}

impl Launch {
    /// Where the kernels keep the number of this rank's records.
    pub const RECORD_COUNT: u64 = 4;

    /// Writes this rank's tokens.
    pub fn feed(&self, filler: &Filler, tokens: Scaled<Stream>) -> Result<(), DeviceError> {
        let fill = |area, row_bytes: u32, source| {
            filler.fill(self.share.own(), area, u64::from(self.arguments.tokens) * u64::from(row_bytes), source)
        };
        fill(self.areas.token_values, self.sizes.value_bytes, tokens.values)?;
        fill(self.areas.token_scales, 4 * self.sizes.scale_words, tokens.scales)
    }

    pub fn route(&self) -> Result<(), DeviceError> {
        self.launch(&self.kernels.route)
    }

    /// It follows a route.
    pub fn dispatch(&self) -> Result<(), DeviceError> {
        self.launch(&self.kernels.dispatch)
    }

    /// It follows a dispatch.
    pub fn combine(&self) -> Result<(), DeviceError> {
        self.launch(&self.kernels.combine)
    }

    fn launch(&self, kernel: &Function) -> Result<(), DeviceError> {
        // SAFETY: this is the one parameter of each kernel. Every arena was found to hold the areas, which were sized
        // from the same tables that the ranks route by.
        unsafe { kernel.launch(&mut [argument(&self.arguments)]) }
    }

    /// Fails if a launch that has ended gave up on a peer. It waits for none.
    pub fn check_signals(&self) -> Result<(), DeviceError> {
        let mut status = [0; 4];
        self.share.own().read_on(&self.kernels.side_stream, 0, &mut status)?;
        let Some(late_peer) = u32::from_le_bytes(status).checked_sub(1) else { return Ok(()) };
        Err(DeviceError::Fault(format!(
            "no signal from rank {late_peer} within {:.0} s: that rank has stopped, or its peer writes do not arrive",
            self.kernels.deadline.as_secs_f64()
        )))
    }
}
