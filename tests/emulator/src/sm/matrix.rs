//! What both generations of tensor core share: descriptors of K-major operands, their decoding, and the product.

use std::fmt::{self, Display, Formatter};
use std::ops::Range;
use std::sync::LazyLock;

use super::float::widen;
use super::shared::{SharedMemory, in_block, swizzle, swizzle_name};
use crate::config::{Config, Fault, Model};
use crate::error::{Result, ensure, unsupported};
use crate::ptx::instruction::{Element, Narrow};

/// One multiplication takes this many chunks of 16 bytes from each row.
const CHUNKS_PER_ROW: usize = 2;

static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| std::array::from_fn(|code| widen(Narrow::E4m3, code as u16)));
static E5M2: LazyLock<[f32; 256]> = LazyLock::new(|| std::array::from_fn(|code| widen(Narrow::E5m2, code as u16)));
/// The two values of each byte, the low nibble first.
static E2M1_PAIRS: LazyLock<[[f32; 2]; 256]> = LazyLock::new(|| {
    let value =
        |code: usize| [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code & 7] * if code & 8 == 0 { 1.0 } else { -1.0 };
    std::array::from_fn(|byte| [value(byte), value(byte >> 4)])
});

/// The swizzle, the two byte offsets and the start address, which have the same place in both generations.
const KNOWN_FIELDS: u64 = 0xc000_3fff_3fff_3fff;

/// Where a matrix lies in shared memory. Its rows come in groups of eight.
#[derive(Clone, Copy)]
pub struct Descriptor {
    start: u32,
    /// From one chunk of a row to the next, when there is no swizzle.
    leading_offset: u32,
    /// From one group of rows to the next.
    stride_offset: u32,
    swizzle_bits: u32,
}

impl Descriptor {
    pub fn decode(bits: u64, config: &Config) -> Result<Self> {
        let version = if config.model == Model::B200 { 1 << 46 } else { 0 };
        ensure!(bits & !KNOWN_FIELDS == version, unsupported!("the matrix descriptor {bits:#018x}"));
        let field = |shift: u32| ((bits >> shift) as u32 & 0x3fff) << 4;
        let (leading, stride) = if config.has(&Fault::DescriptorOffsets) { (32, 16) } else { (16, 32) };
        let swizzle_bits = [0, 3, 2, 1][(bits >> 62) as usize];
        Ok(Self { start: field(0), leading_offset: field(leading), stride_offset: field(stride), swizzle_bits })
    }

    /// Reads 16 bytes of one row, from the block of this rank.
    #[inline]
    pub fn chunk(&self, shared: &SharedMemory, rank: u32, row: u32, chunk: u32) -> Result<[u8; 16]> {
        let row_start = self.start + row / 8 * self.stride_offset + row % 8 * (16 << self.swizzle_bits);
        let step = if self.swizzle_bits == 0 { self.leading_offset } else { 16 };
        shared.read(in_block(swizzle(row_start + chunk * step, self.swizzle_bits), rank))
    }
}

/// The layout, without the address.
impl Display for Descriptor {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        let Self { leading_offset, stride_offset, swizzle_bits, .. } = *self;
        write!(formatter, "swizzle={} leading={leading_offset} stride={stride_offset}", swizzle_name(swizzle_bits))
    }
}

#[derive(Clone, Copy)]
pub struct Operand {
    pub descriptor: Descriptor,
    pub element: Element,
}

impl Display for Operand {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        write!(formatter, "{:?} {}", self.element, self.descriptor)
    }
}

impl Operand {
    /// The values of these rows, one row after another.
    pub fn rows(&self, shared: &SharedMemory, rank: u32, rows: Range<usize>) -> Result<Vec<f32>> {
        let depth = self.element.depth();
        let mut matrix = vec![0.0; rows.len() * depth];
        for (row, values) in rows.zip(matrix.chunks_exact_mut(depth)) {
            for (chunk, values) in (0..).zip(values.chunks_exact_mut(depth / CHUNKS_PER_ROW)) {
                widen_chunk(self.element, self.descriptor.chunk(shared, rank, row as u32, chunk)?, values);
            }
        }
        Ok(matrix)
    }
}

/// Decodes as many values as there is room for, which leaves out the gap of a padded format.
#[inline]
fn widen_chunk(element: Element, bytes: [u8; 16], values: &mut [f32]) {
    match element {
        Element::E4m3 | Element::E5m2 => {
            let table = if matches!(element, Element::E5m2) { &*E5M2 } else { &*E4M3 };
            values.iter_mut().zip(bytes).for_each(|(value, byte)| *value = table[usize::from(byte)]);
        }
        Element::E2m1 | Element::E2m1Padded => {
            let pairs = &*E2M1_PAIRS;
            values.as_chunks_mut().0.iter_mut().zip(bytes).for_each(|(two, byte)| *two = pairs[usize::from(byte)]);
        }
        Element::Bf16 => {
            let codes = bytes.as_chunks().0.iter().map(|code| u16::from_le_bytes(*code));
            values.iter_mut().zip(codes).for_each(|(value, code)| *value = widen(Narrow::Bf16, code));
        }
    }
}

/// The row and the column, in a tile of 16 rows, that a lane holds in one of its registers.
#[inline]
pub fn fragment_position(register: usize, lane: usize) -> (usize, usize) {
    (lane / 4 + register / 2 % 2 * 8, register / 4 * 8 + lane % 4 * 2 + register % 2)
}

/// Sets `d` to `a × bᵀ`, or adds that to it, and returns the operations counted.
/// `a` and `b` are stored in rows of `k`, and `d` column by column.
pub fn multiply(a: &[f32], b: &[f32], k: usize, d: &mut [f32], accumulate: bool) -> u64 {
    let (m, n) = (a.len() / k, b.len() / k);
    assert_eq!(d.len(), m * n);
    let (a, b, kept) = (a.as_ptr(), b.as_ptr(), f32::from(u8::from(accumulate)));
    // SAFETY: with these strides `a` spans m × k floats, `b` n × k, and `d`, which is borrowed uniquely, m × n.
    unsafe {
        matrixmultiply::sgemm(m, k, n, 1.0, a, k as isize, 1, b, 1, k as isize, kept, d.as_mut_ptr(), 1, m as isize)
    };
    2 * (m * n * k) as u64
}
