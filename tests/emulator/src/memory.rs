//! One GPU's global memory: bounds-checked, poisoned when fresh, and free to the host until it is written.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::error::{Error, Result, Status, ensure, error};

/// All ones is a NaN in every float format that has one, and -1 as an index.
pub const POISON: u8 = 0xff;

const PAGE_BYTES: usize = 64 << 10;
/// Each GPU has an address range of its own, so an address names its owner.
const GPU_ADDRESS_BITS: u32 = 44;
/// Unmapped space after each allocation, so that an overrun does not land in the next.
const GUARD_BYTES: u64 = 1 << 20;
const ALIGNMENT: u64 = 256;

#[derive(Clone)]
enum Page {
    Uniform(u8),
    Bytes(Box<[u8]>),
}

impl Page {
    fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Uniform(value) => {
                *self = Self::Bytes(vec![*value; PAGE_BYTES].into());
                self.bytes_mut()
            }
        }
    }
}

struct Allocation {
    len: u64,
    pages: Vec<Page>,
}

pub struct Memory {
    gpu: usize,
    available: u64,
    /// Addresses are never reused, so a dangling pointer always faults.
    next_address: u64,
    allocations: BTreeMap<u64, Allocation>,
    frees: u64,
}

impl Memory {
    pub fn new(gpu: usize, capacity: u64) -> Self {
        let next_address = (gpu as u64 + 1) << GPU_ADDRESS_BITS;
        Self { gpu, available: capacity, next_address, allocations: BTreeMap::new(), frees: 0 }
    }

    pub fn available(&self) -> u64 {
        self.available
    }

    /// How many allocations have been freed. A bounds check holds for as long as this does not change.
    pub fn frees(&self) -> u64 {
        self.frees
    }

    pub fn allocate(&mut self, len: u64) -> Result<u64> {
        ensure!(len > 0, InvalidValue, "an allocation cannot be empty");
        self.available = self.available.checked_sub(len).ok_or(Status::OutOfMemory)?;
        let base = self.next_address;
        self.next_address += len.next_multiple_of(ALIGNMENT) + GUARD_BYTES;
        let pages = vec![Page::Uniform(POISON); (len as usize).div_ceil(PAGE_BYTES)];
        self.allocations.insert(base, Allocation { len, pages });
        Ok(base)
    }

    pub fn free(&mut self, base: u64) -> Result<()> {
        let allocation = self.allocations.remove(&base);
        self.available += allocation.ok_or_else(|| error!(InvalidValue, "{base:#x} does not start an allocation"))?.len;
        self.frees += 1;
        Ok(())
    }

    /// The addresses of the allocation that holds `address`.
    pub fn allocation_at(&self, address: u64) -> Option<Range<u64>> {
        let (&base, allocation) = self.allocations.range(..=address).next_back()?;
        (address - base < allocation.len).then_some(base..base + allocation.len)
    }

    pub fn check(&self, address: u64, len: usize) -> Result<()> {
        self.locate(address, len).map(drop)
    }

    pub fn read(&self, address: u64, mut into: &mut [u8]) -> Result<()> {
        let (base, allocation) = self.locate(address, into.len())?;
        for (page, span) in page_spans(address - base, into.len()) {
            let (head, tail) = into.split_at_mut(span.len());
            match &allocation.pages[page] {
                Page::Uniform(value) => head.fill(*value),
                Page::Bytes(bytes) => head.copy_from_slice(&bytes[span]),
            }
            into = tail;
        }
        Ok(())
    }

    pub fn write(&mut self, address: u64, mut from: &[u8]) -> Result<()> {
        let (offset, pages) = self.pages_mut(address, from.len())?;
        for (page, span) in page_spans(offset, from.len()) {
            let (head, tail) = from.split_at(span.len());
            pages[page].bytes_mut()[span].copy_from_slice(head);
            from = tail;
        }
        Ok(())
    }

    pub fn fill(&mut self, address: u64, len: usize, value: u8) -> Result<()> {
        let (offset, pages) = self.pages_mut(address, len)?;
        for (page, span) in page_spans(offset, len) {
            match span.len() {
                PAGE_BYTES => pages[page] = Page::Uniform(value),
                _ => pages[page].bytes_mut()[span].fill(value),
            }
        }
        Ok(())
    }

    pub fn copy(&mut self, to: u64, from: u64, len: usize) -> Result<()> {
        let mut buffer = vec![0; len.min(PAGE_BYTES)];
        for done in (0..len).step_by(PAGE_BYTES) {
            let chunk = &mut buffer[..(len - done).min(PAGE_BYTES)];
            self.read(from + done as u64, chunk)?;
            self.write(to + done as u64, chunk)?;
        }
        Ok(())
    }

    fn locate(&self, address: u64, len: usize) -> Result<(u64, &Allocation)> {
        match self.allocations.range(..=address).next_back() {
            Some((&base, allocation)) if (address - base).saturating_add(len as u64) <= allocation.len => {
                Ok((base, allocation))
            }
            _ => Err(self.out_of_bounds(address, len)),
        }
    }

    fn pages_mut(&mut self, address: u64, len: usize) -> Result<(u64, &mut [Page])> {
        let (base, _) = self.locate(address, len)?;
        let allocation = self.allocations.get_mut(&base).expect("the allocation was just located");
        Ok((address - base, &mut allocation.pages))
    }

    #[cold]
    fn out_of_bounds(&self, address: u64, len: usize) -> Error {
        let cause = match self.allocations.range(..=address).next_back() {
            _ if address >> GPU_ADDRESS_BITS != self.gpu as u64 + 1 => format!("are not memory of GPU {}", self.gpu),
            Some((base, allocation)) => format!("overrun the allocation of {} bytes at {base:#x}", allocation.len),
            None => "are not allocated".into(),
        };
        error!(IllegalAddress, "{len} bytes at {address:#x} {cause}")
    }
}

/// Cuts `len` bytes at `offset` into pages, and the span within each.
fn page_spans(offset: u64, len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let (start, end) = (offset as usize, offset as usize + len);
    (start / PAGE_BYTES..end.div_ceil(PAGE_BYTES)).map(move |page| {
        let first = page * PAGE_BYTES;
        (page, start.saturating_sub(first)..(end - first).min(PAGE_BYTES))
    })
}
