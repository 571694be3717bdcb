//! Seeded random operands of which any element can be computed alone. `kernels/probe/fill.cu` is the device's half.

use std::collections::HashSet;

pub use super::number_format::Format;
use super::number_format::{E2M1_PAIRS, E4M3_VALUES};
pub use super::palette::Distribution;
use super::palette::{PALETTE_WORDS, palette};

/// Blocks of a palette in a random order, with a random sign for each value.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub key: u64,
    pub format: Format,
    pub distribution: Distribution,
    halvings: u32,
}

fn split_mix(key: u64, index: u64) -> u64 {
    let z = key.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

impl Stream {
    /// `number` tells the streams of one seed apart.
    pub fn new(seed: u64, number: u64, format: Format) -> Self {
        Self { key: split_mix(seed, number), format, distribution: Distribution::FloatRows, halvings: 0 }
    }

    pub fn drawn_from(self, distribution: Distribution) -> Self {
        Self { distribution, ..self }
    }

    /// Each value over 2 to the power of `halvings`, in a format with an exponent to spare.
    pub fn halved(self, halvings: u32) -> Self {
        Self { halvings, ..self }
    }

    pub fn palette(self) -> &'static [u64] {
        palette(self.format, self.distribution)
    }

    /// The base-2 logarithm of the words that are taken from the palette together: those that share a scale.
    pub fn block_shift(self) -> u32 {
        self.format.largest().map_or(0, |_| (self.format.bytes(self.distribution.block_len()) / 8).ilog2())
    }

    /// What is subtracted from each word to halve its values.
    pub fn exponent_drop(self) -> u64 {
        u64::from(self.halvings) * self.format.exponent_units()
    }

    /// `len` bytes from `offset`, as they lie in memory.
    pub fn bytes(self, offset: u64, len: u64) -> Vec<u8> {
        let words = (offset / 8..(offset + len).div_ceil(8)).flat_map(|word| self.word(word).to_le_bytes());
        words.skip(offset as usize % 8).take(len as usize).collect()
    }

    pub fn word(self, index: u64) -> u64 {
        let shift = self.block_shift();
        let first = split_mix(!self.key, index >> shift) << shift;
        let magnitudes = self.palette()[(first | index & ((1 << shift) - 1)) as usize % PALETTE_WORDS];
        (magnitudes - self.exponent_drop()) | (split_mix(self.key, index) & self.format.sign_bits())
    }

    pub fn value(self, element: u64) -> f64 {
        let bit = element * self.format.bits();
        self.format.decode(self.word(bit / 64) >> (bit % 64))
    }

    /// The same values as [`Self::values`], with one hash for each word. The range must be whole 64-bit words.
    pub fn row(self, first: u64, count: u64) -> Vec<f32> {
        let words = self.format.bytes(first) / 8..self.format.bytes(first + count) / 8;
        let words = words.map(|index| self.word(index).to_le_bytes());
        let (mut row, pairs, e4m3) = (vec![0.0; count as usize], &*E2M1_PAIRS, &*E4M3_VALUES);
        match self.format {
            Format::E2m1 => row.as_chunks_mut::<16>().0.iter_mut().zip(words).for_each(|(values, bytes)| {
                values.copy_from_slice(bytes.map(|byte| pairs[usize::from(byte)]).as_flattened());
            }),
            Format::E4m3 => row.as_chunks_mut::<8>().0.iter_mut().zip(words).for_each(|(values, bytes)| {
                *values = bytes.map(|byte| e4m3[usize::from(byte)]);
            }),
            Format::Bf16 => row.as_chunks_mut::<4>().0.iter_mut().zip(words).for_each(|(values, bytes)| {
                *values = std::array::from_fn(|at| f32::from_le_bytes([0, 0, bytes[2 * at], bytes[2 * at + 1]]));
            }),
            _ => row.iter_mut().zip(self.values(first, count)).for_each(|(slot, value)| *slot = value as f32),
        }
        row
    }

    pub fn values(self, first: u64, count: u64) -> impl Iterator<Item = f64> {
        (first..first + count).map(move |element| self.value(element))
    }
}

/// Whether a few KiB of operands use many byte values. Zeros and small integers draw less power, and run faster.
pub fn is_varied(bytes: &[u8]) -> bool {
    bytes.iter().collect::<HashSet<_>>().len() >= 64
}

#[cfg(test)]
mod tests {
    use float8::F8E4M3;
    use statrs::statistics::Statistics;

    use super::Distribution::*;
    use super::*;

    fn values(format: Format, distribution: Distribution) -> Vec<f64> {
        Stream::new(1, 0, format).drawn_from(distribution).values(0, 1 << 18).collect()
    }

    fn range(values: &[f64]) -> (f64, f64) {
        assert!(values.iter().all(|value| value.is_finite()));
        (values.min(), values.max())
    }

    #[test]
    fn values_are_finite_and_span_their_format() {
        for distribution in [FloatRows, Exponent32, Uniform] {
            assert_eq!(range(&values(Format::E2m1, distribution)), (-6.0, 6.0));
            assert_eq!(range(&values(Format::E4m3, distribution)), (-448.0, 448.0));
        }
        assert_eq!(range(&values(Format::ExponentScale, FloatRows)), (1.0 / 128.0, 1.0 / 16.0));
        let (low, high) = range(&values(Format::FloatScale, FloatRows));
        assert!((1.0 / 128.0..0.008).contains(&low) && (0.124..=0.125).contains(&high));
    }

    #[test]
    fn every_format_holds_gaussians() {
        // A unit Gaussian's largest of 128 is about 2.7, and of 128 × 128 about 4.1. Powers of two round up.
        for (format, distribution, deviation) in [
            (Format::E4m3, FloatRows, 448.0 / 2.7),
            (Format::E4m3, FloatSquares, 448.0 / 4.1),
            (Format::E4m3, Exponent128, 128.0),
            (Format::E4m3, Exponent32, 136.0),
            (Format::E2m1, Exponent32, 2.0),
            (Format::Bf16, FloatRows, 1.0),
            (Format::Float, FloatRows, 1.0),
        ] {
            let values = values(format, distribution);
            let moment = |power| values.iter().map(|value| value.powi(power)).mean();
            let (found, kurtosis) = (moment(2).sqrt(), moment(4) / moment(2).powi(2));
            let case = format!("{format:?} {distribution:?}: {found} {kurtosis}");
            assert!((found / deviation - 1.0).abs() < 0.05 && moment(1).abs() < 0.01 * found, "{case}");
            assert!((kurtosis - 3.0).abs() < 0.35, "{case}");
        }
    }

    #[test]
    fn each_block_reaches_the_top_of_its_format_as_its_scale_demands() {
        for (format, distribution, least) in
            [(Format::E4m3, FloatRows, 448.0), (Format::E4m3, Exponent128, 224.0), (Format::E2m1, Exponent32, 3.0)]
        {
            let values = values(format, distribution);
            let mut blocks = values.chunks(distribution.block_len() as usize);
            assert!(blocks.all(|block| block.iter().any(|value| value.abs() >= least)), "{distribution:?}");
        }
    }

    /// Hopper aligns each 32 products to the largest, and keeps 13 bits below it.
    #[test]
    fn hoppers_accumulator_loses_few_gaussian_products_and_half_of_the_uniform_ones() {
        let lost_share = |tokens, weights| {
            let factors = Stream::new(1, 1, Format::E4m3).drawn_from(weights).values(0, 1 << 18);
            let products = values(Format::E4m3, tokens).into_iter().zip(factors).map(|(a, b)| (a * b).abs());
            let products = Vec::from_iter(products);
            let lost = |step: &[f64]| step.iter().filter(|&&product| product < step.max() / 8192.0).count();
            products.chunks(32).map(lost).sum::<usize>() as f64 / products.len() as f64
        };
        assert!(lost_share(FloatRows, FloatSquares) < 0.005 && lost_share(Uniform, Uniform) > 0.45);
    }

    #[test]
    fn a_row_holds_the_same_values_as_its_elements() {
        for format in [Format::E2m1, Format::E4m3, Format::Bf16, Format::Float] {
            let stream = Stream::new(1, 0, format);
            assert!(stream.row(48, 4096).into_iter().map(f64::from).eq(stream.values(48, 4096)), "{format:?}");
        }
    }

    #[test]
    fn random_operands_are_varied_and_small_integers_are_not() {
        for format in [Format::E2m1, Format::E4m3] {
            let bytes: Vec<_> =
                (0..256).flat_map(|index| Stream::new(1, 0, format).word(index).to_le_bytes()).collect();
            assert!(is_varied(&bytes));
        }
        let integers: Vec<_> = (0..2048).map(|index| F8E4M3::from_f64(f64::from(index % 17 - 8)).to_bits()).collect();
        assert!(!is_varied(&integers) && !is_varied(&[0; 2048]));
    }
}
