//! Puts segments into a GPU's address range: its own allocations once exported, and those of other GPUs.

use std::sync::Arc;

use super::{ALIGNMENT, Allocation, Backing, GPU_ADDRESS_BITS, Memory, PAGE_BYTES, POISON, Page, Segment, Shareable};
use crate::error::{Result, Status, ensure, error};

/// The unit of `cuMemCreate` and `cuMemMap`.
pub const GRANULARITY: u64 = 2 << 20;
const HOST_PAGE_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    Private,
    /// On this GPU, where others can write it.
    Exposed,
    /// On another GPU.
    Peer,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    IpcExport,
    IpcImport,
    Mapped { accessible: bool },
}

pub struct Mapping {
    segment: Arc<Segment>,
    origin: Origin,
    loses_writes: bool,
}

impl Mapping {
    pub fn is_export(&self) -> bool {
        self.origin == Origin::IpcExport
    }

    pub fn segment(&self) -> Result<&Segment> {
        let accessible = self.origin != Origin::Mapped { accessible: false };
        ensure!(accessible, IllegalAddress, "the memory is mapped, but cuMemSetAccess has not granted access");
        Ok(&self.segment)
    }

    pub fn write(&self, offset: u64, from: &[u8]) -> Result<()> {
        let segment = self.segment()?;
        if !self.loses_writes {
            segment.write(offset, from);
        }
        Ok(())
    }

    pub fn fill(&self, offset: u64, len: usize, value: u8) -> Result<()> {
        let page = vec![value; len.min(PAGE_BYTES)];
        let mut starts = (0..len).step_by(PAGE_BYTES);
        starts.try_for_each(|done| self.write(offset + done as u64, &page[..(len - done).min(PAGE_BYTES)]))
    }

    pub fn update(&self, offset: u64, len: usize, change: impl Fn(u64) -> u64) -> Result<u64> {
        Ok(self.segment()?.update(offset, len, |old| if self.loses_writes { old } else { change(old) }))
    }
}

impl Memory {
    #[inline]
    pub fn sharing(&self, address: u64) -> Sharing {
        if !self.shares {
            return Sharing::Private;
        }
        match self.allocations.range(..=address).next_back().map(|(_, allocation)| &allocation.backing) {
            Some(Backing::Shared(mapping)) if mapping.segment.shareable.gpu == self.gpu => Sharing::Exposed,
            Some(Backing::Shared(_)) => Sharing::Peer,
            _ => Sharing::Private,
        }
    }

    /// Moves an allocation, with what it holds, to where other processes can map it.
    pub fn export(&mut self, base: u64) -> Result<Shareable> {
        let (gpu, allocation) = (self.gpu, self.allocated_at(base)?);
        let pages = match &mut allocation.backing {
            Backing::Pages(pages) => pages,
            Backing::Shared(mapping) => return Ok(mapping.segment.shareable),
        };
        let segment = Segment::create(gpu, allocation.len)?;
        for (page, offset) in pages.iter_mut().zip((0..).step_by(PAGE_BYTES)) {
            if !matches!(page, Page::Uniform(POISON)) {
                segment.write(offset, &page.bytes_mut()[..PAGE_BYTES.min((allocation.len - offset) as usize)]);
            }
        }
        let shareable = segment.shareable;
        self.install(base, Arc::new(segment), Origin::IpcExport);
        Ok(shareable)
    }

    /// Maps another process's allocation. A second call gives the same address.
    pub fn import(&mut self, shareable: Shareable) -> Result<u64> {
        let known = self.allocations.iter().find(|(_, allocation)| {
            matches!(&allocation.backing, Backing::Shared(mapping) if mapping.segment.shareable == shareable)
        });
        if let Some((base, _)) = known {
            return Ok(*base);
        }
        let segment = Segment::open(shareable)?;
        let base = self.take_addresses(segment.len(), ALIGNMENT);
        self.install(base, Arc::new(segment), Origin::IpcImport);
        Ok(base)
    }

    /// Memory that has no address yet.
    pub fn create_segment(&mut self, len: u64) -> Result<Segment> {
        ensure!(len.is_multiple_of(GRANULARITY), InvalidValue, "{len} bytes are not a multiple of the granularity");
        self.take_capacity(len)?;
        Segment::create(self.gpu, len)
    }

    pub fn reserve(&mut self, len: u64, alignment: u64) -> Result<u64> {
        ensure!(len > 0 && len.is_multiple_of(HOST_PAGE_BYTES), InvalidValue, "{len} bytes are not whole pages");
        ensure!(alignment == 0 || alignment.is_power_of_two(), InvalidValue, "an alignment cannot be {alignment}");
        let room = ((self.gpu as u64 + 2) << GPU_ADDRESS_BITS).saturating_sub(self.next_address);
        ensure!(len.saturating_add(alignment) < room, Status::OutOfMemory);
        let base = self.take_addresses(len, alignment.max(GRANULARITY));
        self.reservations.push(base..base + len);
        Ok(base)
    }

    pub fn map(&mut self, base: u64, segment: Arc<Segment>) -> Result<()> {
        let end = base.saturating_add(segment.len());
        ensure!(base.is_multiple_of(GRANULARITY), InvalidValue, "{base:#x} is not a multiple of the granularity");
        let reserved = self.reservations.iter().any(|range| range.start <= base && end <= range.end);
        ensure!(reserved, InvalidValue, "{base:#x} to {end:#x} is not reserved");
        let vacant = self.allocations.range(..end).next_back().is_none_or(|(start, other)| start + other.len <= base);
        ensure!(vacant, InvalidValue, "{base:#x} to {end:#x} is already mapped");
        self.install(base, segment, Origin::Mapped { accessible: false });
        Ok(())
    }

    pub fn grant_access(&mut self, base: u64, len: u64) -> Result<()> {
        let end = base.saturating_add(len);
        let (mut reached, mut mappings) = (base, Vec::new());
        for (start, allocation) in self.allocations.range_mut(base..end) {
            if let Backing::Shared(mapping @ Mapping { origin: Origin::Mapped { .. }, .. }) = &mut allocation.backing
                && *start == reached
            {
                reached += allocation.len;
                mappings.push(mapping);
            }
        }
        if len == 0 || reached != end {
            return Err(error!(InvalidValue, "{base:#x} to {end:#x} is not a run of whole mappings"));
        }
        mappings.into_iter().for_each(|mapping| mapping.origin = Origin::Mapped { accessible: true });
        Ok(())
    }

    pub fn unmap(&mut self, base: u64, len: u64) -> Result<()> {
        let segment =
            match self.allocations.get(&base).filter(|allocation| allocation.len == len).map(|found| &found.backing) {
                Some(Backing::Shared(Mapping { segment, origin: Origin::Mapped { .. }, .. })) => Arc::clone(segment),
                _ => return Err(error!(InvalidValue, "{len} bytes at {base:#x} are not one whole mapping")),
            };
        self.allocations.remove(&base);
        self.generation += 1;
        self.let_go(segment);
        Ok(())
    }

    pub fn unreserve(&mut self, base: u64, len: u64) -> Result<()> {
        let range = base..base.saturating_add(len);
        ensure!(self.reservations.contains(&range), InvalidValue, "{len} bytes at {base:#x} are not one reservation");
        ensure!(self.allocations.range(range.clone()).next().is_none(), InvalidValue, "{base:#x} is still mapped");
        self.reservations.retain(|reserved| *reserved != range);
        Ok(())
    }

    /// The GPU's own memory comes back with this process's last hold on it.
    pub fn let_go(&mut self, segment: Arc<Segment>) {
        let own = Arc::into_inner(segment).filter(|segment| segment.shareable.gpu == self.gpu);
        self.available += own.map_or(0, |segment| segment.len());
    }

    fn install(&mut self, base: u64, segment: Arc<Segment>, origin: Origin) {
        let (len, loses_writes) = (segment.len(), self.loses_peer_writes && segment.shareable.gpu != self.gpu);
        let backing = Backing::Shared(Mapping { segment, origin, loses_writes });
        self.allocations.insert(base, Allocation { len, backing });
        (self.shares, self.generation) = (true, self.generation + 1);
    }
}
