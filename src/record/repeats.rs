//! Whether several timings of one point may be merged into their median.

use super::tables::TablePoint;
use crate::spec::units::Micros;

/// A place, which is rows and experts or else bytes, and a time taken there.
pub type Sample = ([f64; 2], Micros);

/// Repeats disagree if any of these shares of the points is spread by more than the factor beside it.
#[derive(Clone, Copy)]
pub struct Agreement(&'static [(f64, f64)]);

/// The slowest and the fastest repeat of one point, by their positions among the samples.
#[derive(Clone, Copy)]
pub struct Spread {
    pub fastest: usize,
    pub slowest: usize,
    pub factor: f64,
}

impl Agreement {
    /// Nine in ten repeated points of NVIDIA's MoE tables are within 12%.
    pub const CURVE: Self = Self(&[(1.0 / 3.0, 1.1), (0.05, 1.25)]);
    /// Links are noisier: in NVIDIA's NCCL tables, a tenth of the sizes can be 50% apart.
    pub const LINK: Self = Self(&[(0.25, 1.25)]);

    pub fn holds(self, samples: &[Sample]) -> bool {
        let spreads = spreads(samples);
        let beyond = |factor| spreads.iter().filter(|spread| spread.factor > factor).count() as f64;
        self.0.iter().all(|&(share, factor)| beyond(factor) <= share * spreads.len() as f64)
    }

    /// The points whose repeats are too far apart to be merged without a word.
    pub fn exceptions(self, samples: &[Sample]) -> Vec<Spread> {
        spreads(samples).into_iter().filter(|spread| spread.factor > self.0[0].1).collect()
    }
}

pub fn of_points(points: &[TablePoint]) -> Vec<Sample> {
    points.iter().map(|point| ([point.rows_per_expert, point.experts], point.time_us)).collect()
}

pub fn of_transfers(transfers: &[(f64, Micros)]) -> Vec<Sample> {
    transfers.iter().map(|&(bytes, time)| ([bytes, 0.0], time)).collect()
}

/// One for each place. Of ten repeats or more, a tenth at each end is ignored, since a range grows with their number.
fn spreads(samples: &[Sample]) -> Vec<Spread> {
    // None of the figures is negative, so their bits sort as they do.
    let key = |(index, (place, time)): (usize, &Sample)| (place.map(f64::to_bits), time.0.to_bits(), index);
    let mut order: Vec<_> = samples.iter().enumerate().map(key).collect();
    order.sort_unstable();
    let places = order.chunk_by(|a, b| a.0 == b.0);
    let ends = places.map(|same| (same[same.len() / 10].2, same[same.len() - 1 - same.len() / 10].2));
    ends.map(|(fastest, slowest)| Spread { fastest, slowest, factor: samples[slowest].1 / samples[fastest].1 })
        .collect()
}
