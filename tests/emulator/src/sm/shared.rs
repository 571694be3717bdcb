//! The shared memory of a cluster. As on hardware, an address is a block's rank above 24 bits of offset.

use std::ops::Range;

use crate::error::{Result, ensure};
use crate::memory::POISON;
use crate::ptx::SHARED_RESERVED_BYTES;

const RANK_SHIFT: u32 = 24;

pub fn rank_of(address: u32) -> u32 {
    address >> RANK_SHIFT
}

/// The same offset, in the block of another rank.
pub fn in_block(address: u32, rank: u32) -> u32 {
    rank << RANK_SHIFT | address & ((1 << RANK_SHIFT) - 1)
}

/// The ranks that a multicast mask names.
pub fn ranks_in(mask: u16) -> impl Iterator<Item = u32> {
    (0..u16::BITS).filter(move |rank| mask >> rank & 1 == 1)
}

/// Permutes 16-byte chunks: the low `bits` of a chunk's index are XORed with those of its 128-byte line.
#[inline]
pub fn swizzle(address: u32, bits: u32) -> u32 {
    address ^ (address >> 7 & ((1 << bits) - 1)) << 4
}

pub fn swizzle_name(bits: u32) -> &'static str {
    ["none", "32B", "64B", "128B"][bits as usize]
}

pub struct SharedMemory {
    blocks: usize,
    bytes_per_block: usize,
    bytes: Vec<u8>,
}

impl SharedMemory {
    pub fn new(blocks: u32, bytes_per_block: u32) -> Self {
        let (blocks, bytes_per_block) = (blocks as usize, bytes_per_block as usize);
        Self { blocks, bytes_per_block, bytes: vec![POISON; blocks * bytes_per_block] }
    }

    #[inline]
    pub fn slice(&self, address: u32, len: usize) -> Result<&[u8]> {
        self.locate(address, len).map(|range| &self.bytes[range])
    }

    #[inline]
    pub fn slice_mut(&mut self, address: u32, len: usize) -> Result<&mut [u8]> {
        self.locate(address, len).map(|range| &mut self.bytes[range])
    }

    #[inline]
    pub fn read<const N: usize>(&self, address: u32) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.slice(address, N)?);
        Ok(bytes)
    }

    #[inline]
    pub fn write(&mut self, address: u32, bytes: &[u8]) -> Result<()> {
        self.slice_mut(address, bytes.len()).map(|slice| slice.copy_from_slice(bytes))
    }

    #[inline]
    fn locate(&self, address: u32, len: usize) -> Result<Range<usize>> {
        let (rank, size) = (rank_of(address) as usize, self.bytes_per_block);
        let offset = in_block(address, 0).wrapping_sub(SHARED_RESERVED_BYTES) as usize;
        ensure!(rank < self.blocks, IllegalAddress, "shared address {address:#x} is outside the cluster");
        ensure!(
            offset + len <= size,
            IllegalAddress,
            "shared address {address:#x} is outside the block's {size} bytes"
        );
        Ok(rank * size + offset..rank * size + offset + len)
    }
}
