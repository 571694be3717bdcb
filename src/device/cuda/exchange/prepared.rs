//! One exchange, ready to launch on one rank: how to run it, and what it must leave behind.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::areas::Blocks;
use super::checks::{self, OutputCheck};
use super::native::{Launch, Share, THREADS};
use super::packed::Packed;
use crate::device::DeviceError;
use crate::device::cuda::buffer::Buffer;
use crate::device::cuda::built::built;
use crate::device::cuda::fill::Filler;
use crate::device::cuda::launch::{Function, argument};
use crate::device::cuda::layout::Scaled;
use crate::device::cuda::nccl::{Communicator, PeerSpan};
use crate::device::random::{Format, Stream};
use crate::spec::exchange::{Operation, Volume};

const CHECKED_BLOCK_BYTES: u64 = 4096;

/// Names the data of one run of an exchange. It differs in each iteration, so a stale or an early row cannot pass.
#[derive(Clone, Copy)]
pub struct Iteration {
    pub seed: u64,
    pub number: u32,
}

pub trait Prepared {
    /// Makes what the launches rest on. All ranks must have prepared, since it may need them.
    fn prime(&self) -> Result<(), DeviceError> {
        Ok(())
    }

    fn feed(&self, filler: &Filler, iteration: Iteration) -> Result<(), DeviceError>;

    fn launch(&self) -> Result<(), DeviceError>;

    /// Fails if a launch that has ended gave up on a peer.
    fn check_signals(&self) -> Result<(), DeviceError> {
        Ok(())
    }

    fn check(&self, iteration: Iteration) -> OutputCheck;
}

impl Iteration {
    fn sent_by(self, rank: u32, format: Format) -> Stream {
        Stream::new(self.seed, (u64::from(self.number) + 1) << 32 | u64::from(rank) << 8 | format as u64, format)
    }

    fn tokens(self, rank: u32) -> Scaled<Stream> {
        Scaled { values: self.sent_by(rank, Format::E4m3), scales: self.sent_by(rank, Format::ExponentScale) }
    }

    /// Compares both ends of block `to` of `arena` with what `sender` had at `from`.
    fn check_block(self, sender: u32, from: u64, arena: &Buffer, to: PeerSpan) -> OutputCheck {
        let len = to.len.min(CHECKED_BLOCK_BYTES);
        for at in [0, to.len - len] {
            if arena.items::<u8>(to.offset + at, len as usize)? != self.tokens(sender).values.bytes(from + at, len) {
                return Ok(Some(format!("byte {at} of the block from rank {sender} is wrong")));
            }
        }
        Ok(None)
    }
}

/// A native dispatch includes its route. A combine rests on one of each, which are not timed.
pub struct NativeExchange {
    pub launch: Launch,
    pub op: Operation,
    pub is_primed: Cell<bool>,
}

impl Prepared for NativeExchange {
    fn prime(&self) -> Result<(), DeviceError> {
        if !self.op.is_dispatch() && !self.is_primed.replace(true) {
            self.launch.route()?;
            self.launch.dispatch()?;
        }
        Ok(())
    }

    fn feed(&self, filler: &Filler, iteration: Iteration) -> Result<(), DeviceError> {
        let Launch { share, areas, sizes, rows, .. } = &self.launch;
        if self.op.is_dispatch() {
            return self.launch.feed(filler, iteration.tokens(share.rank));
        }
        // A rank without rows writes one all the same, so that all ranks do alike between two launches.
        let bytes = rows.padded_rows().max(1) * u64::from(sizes.output_bytes);
        filler.fill(share.own(), areas.outputs, bytes, iteration.sent_by(share.rank, Format::Bf16))
    }

    fn launch(&self) -> Result<(), DeviceError> {
        if self.op.is_dispatch() {
            self.launch.route().and_then(|()| self.launch.dispatch())
        } else {
            self.launch.combine()
        }
    }

    fn check_signals(&self) -> Result<(), DeviceError> {
        self.launch.check_signals()
    }

    fn check(&self, iteration: Iteration) -> OutputCheck {
        if self.op.is_dispatch() {
            return checks::dispatch(&self.launch, |rank| iteration.tokens(rank));
        }
        let width = u64::from(self.launch.sizes.output_bytes / 2);
        checks::combine(&self.launch, |rank, row| Ok(iteration.sent_by(rank, Format::Bf16).row(row * width, width)))
    }
}

pub struct NcclExchange {
    pub stream: Arc<CudaStream>,
    pub group: Rc<Communicator>,
    pub arena: Buffer,
    pub rank: u32,
    pub packed: Packed,
    pub blocks: Blocks,
}

impl Prepared for NcclExchange {
    fn feed(&self, filler: &Filler, iteration: Iteration) -> Result<(), DeviceError> {
        let Volume { bytes_out, local_bytes, .. } = self.packed.volume(self.rank);
        filler.fill(&self.arena, 0, bytes_out + local_bytes, iteration.tokens(self.rank).values)
    }

    fn launch(&self) -> Result<(), DeviceError> {
        let (sends, receives) = (self.packed.sends(self.rank), self.packed.receives(self.rank, self.blocks));
        self.group.all_to_all(&self.stream, &self.arena, &sends, &receives)
    }

    fn check(&self, iteration: Iteration) -> OutputCheck {
        let blocks = (0..).zip(self.packed.receives(self.rank, self.blocks)).filter(|(_, block)| block.len > 0);
        let check = |(sender, block)| {
            iteration.check_block(sender, self.packed.sends(sender)[self.rank as usize].offset, &self.arena, block)
        };
        blocks.map(check).find_map(Result::transpose).transpose()
    }
}

/// Each rank writes as many bytes as a combine returns to it, in equal blocks for all its peers.
pub struct PeerCopy {
    share: Share,
    blocks: Blocks,
    block_bytes: u64,
    kernel: Function,
    arena_table: Buffer,
}

impl PeerCopy {
    pub fn new(
        stream: &Arc<CudaStream>,
        sms: u32,
        share: Share,
        blocks: Blocks,
        row_bytes: u64,
    ) -> Result<Self, DeviceError> {
        let picks = u64::from(share.routing.most_tokens()) * u64::from(share.routing.top_k);
        let block_bytes = picks * row_bytes / u64::from(share.routing.gpus() - 1) / 16 * 16;
        let kernel = Function::of_portable(stream, &built()?.peer_copy, sms, THREADS)?;
        Ok(Self { arena_table: share.arena_table(stream, 2 * blocks.receive)?, share, blocks, block_bytes, kernel })
    }

    pub fn bytes(&self) -> u64 {
        self.block_bytes * u64::from(self.share.routing.gpus() - 1)
    }
}

impl Prepared for PeerCopy {
    fn feed(&self, filler: &Filler, iteration: Iteration) -> Result<(), DeviceError> {
        filler.fill(self.share.own(), 0, self.bytes(), iteration.tokens(self.share.rank).values)
    }

    fn launch(&self) -> Result<(), DeviceError> {
        let addresses = [self.share.own().span(0, self.bytes())?, self.arena_table.span(0, 0)?, self.blocks.receive];
        let counts = [(self.block_bytes / 16) as u32, self.share.rank, self.share.routing.gpus()];
        // SAFETY: these are the parameters of peer_copy.cu, and every arena was found to hold both areas.
        unsafe {
            self.kernel.launch(&mut [addresses.each_ref().map(argument), counts.each_ref().map(argument)].concat())
        }
    }

    /// Nobody signals, so each rank reads back what it wrote itself.
    fn check(&self, iteration: Iteration) -> OutputCheck {
        let Share { rank, ref arenas, .. } = self.share;
        let check = |block: usize| {
            let (from, peer) = (block as u64 * self.block_bytes, &arenas[(rank as usize + 1 + block) % arenas.len()]);
            iteration.check_block(
                rank,
                from,
                peer,
                PeerSpan { offset: self.blocks.receive + from, len: self.block_bytes },
            )
        };
        (0..arenas.len() - 1).map(check).find_map(Result::transpose).transpose()
    }
}
