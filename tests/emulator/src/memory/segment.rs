//! Memory that several processes map. It is a file with no name, so it goes when the last of them does.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::error::{Result, ensure, error};

/// The size of `CUipcMemHandle` and of `CUmemFabricHandle`.
pub const SHAREABLE_BYTES: usize = 64;
const WORD_BYTES: usize = 8;

/// What another process needs to open a segment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shareable {
    pub process: u32,
    pub gpu: usize,
    descriptor: u64,
    /// Tells the file from a later one with the same process id and descriptor.
    inode: u64,
    len: u64,
}

impl Shareable {
    /// `kind` tells the two kinds of handle from each other, and from noise.
    pub fn encode(self, kind: [u8; WORD_BYTES]) -> [u8; SHAREABLE_BYTES] {
        let Self { process, gpu, descriptor, inode, len } = self;
        let words = [u64::from_le_bytes(kind), process.into(), gpu as u64, descriptor, inode, len, 0, 0];
        std::array::from_fn(|byte| words[byte / WORD_BYTES].to_le_bytes()[byte % WORD_BYTES])
    }

    pub fn decode(bytes: &[u8; SHAREABLE_BYTES], kind: [u8; WORD_BYTES]) -> Result<Self> {
        ensure!(bytes.starts_with(&kind), InvalidValue, "this is not a memory handle of the right kind");
        let [process, gpu, descriptor, inode, len] =
            std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[1 + word]));
        Ok(Self { process: process as u32, gpu: gpu as usize, descriptor, inode, len })
    }
}

/// Every bit is stored inverted, so that pages which were never written read as poison.
pub struct Segment {
    map: MmapRaw,
    /// Others open the memory through its creator's descriptor.
    _file: Option<File>,
    pub shareable: Shareable,
}

impl Segment {
    pub fn create(gpu: usize, len: u64) -> Result<Self> {
        let create = || {
            let file = File::from(memfd_create("rstar-emulator", MemfdFlags::CLOEXEC)?);
            file.set_len(len.next_multiple_of(WORD_BYTES as u64))?;
            let (descriptor, inode) = (file.as_raw_fd() as u64, file.metadata()?.ino());
            let shareable = Shareable { process: std::process::id(), gpu, descriptor, inode, len };
            io::Result::Ok(Self { map: MmapRaw::map_raw(&file)?, _file: Some(file), shareable })
        };
        create().map_err(|cause| error!(OutOfMemory, "the host cannot share {len} bytes: {cause}"))
    }

    pub fn open(shareable: Shareable) -> Result<Self> {
        let path = format!("/proc/{}/fd/{}", shareable.process, shareable.descriptor);
        let open = || {
            ensure!(std::fs::metadata(&path)?.ino() == shareable.inode, io::ErrorKind::NotFound);
            MmapRaw::map_raw(&File::options().read(true).write(true).open(&path)?)
        };
        let map = open().map_err(|cause| error!(InvalidValue, "the handle's memory is gone: {cause}"))?;
        Ok(Self { map, _file: None, shareable })
    }

    pub fn len(&self) -> u64 {
        self.shareable.len
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the map is page-aligned, lives as long as `self`, and is only ever accessed as these atomics.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.map.len() / WORD_BYTES) }
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) {
        for (at, span) in word_spans(offset, into.len()) {
            let word = !self.words()[at / WORD_BYTES].load(Ordering::Acquire) >> (at % WORD_BYTES * 8);
            match span.len() {
                WORD_BYTES => into[span.start..][..WORD_BYTES].copy_from_slice(&word.to_le_bytes()),
                len => into[span].copy_from_slice(&word.to_le_bytes()[..len]),
            }
        }
    }

    pub fn write(&self, offset: u64, from: &[u8]) {
        for (at, span) in word_spans(offset, from.len()) {
            let part = &from[span];
            match part.try_into() {
                Ok(word) => self.words()[at / WORD_BYTES].store(!u64::from_le_bytes(word), Ordering::Release),
                Err(_) => {
                    let value = part.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte));
                    self.update(at as u64, part.len(), |_| value);
                }
            }
        }
    }

    /// Changes a value that lies within one word, and returns the old one.
    pub fn update(&self, offset: u64, len: usize, change: impl Fn(u64) -> u64) -> u64 {
        let (shift, mask) = (offset as usize % WORD_BYTES * 8, u64::MAX >> (64 - 8 * len));
        let value_in = |stored: u64| !stored >> shift & mask;
        let changed = |stored| Some(stored & !(mask << shift) | (!change(value_in(stored)) & mask) << shift);
        let word = &self.words()[offset as usize / WORD_BYTES];
        let (Ok(old) | Err(old)) = word.fetch_update(Ordering::AcqRel, Ordering::Acquire, changed);
        value_in(old)
    }
}

/// Cuts `len` bytes at `offset` where words end. Gives each piece's offset, and its span among those bytes.
fn word_spans(offset: u64, len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (start, at) = (done, offset as usize + done);
        done = len.min(done + WORD_BYTES - at % WORD_BYTES);
        (start < len).then_some((at, start..done))
    })
}
