//! What the smooth model misses, such as steps at tile edges, interpolated from the nearest timed points.

use nalgebra::{DMatrix, DVector};

use super::costs::Costs;
use super::work::{ExpertWork, TimedWork};

const NEIGHBOURS: usize = 12;
/// Lets two timings at one place differ, and is too small to move any other figure.
const NUGGET: f64 = 1e-6;

type Position = [f64; 8];

/// Logarithms, weighted by how fast a residual changes along each. Tiles make that fastest along the rows.
fn position(work: &ExpertWork) -> Position {
    let size = &work.size;
    [
        4.0 * work.rows.ln(),
        0.7 * work.touched.ln(),
        0.7 * (work.touched / work.held).ln(),
        f64::from(size.hidden).ln(),
        (size.parameters / f64::from(size.hidden)).ln(),
        0.7 * size.tokens_per_row().ln(),
        // Kernels are chosen by the share of the tokens that stay, and experts without a gate run others.
        0.7 * work.ep().ln(),
        size.matrices.into(),
    ]
}

fn squared_distance(a: &Position, b: &Position) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum()
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Residuals(Vec<(Position, f64)>);

impl Residuals {
    pub fn of(timed: &[TimedWork], costs: &Costs) -> Self {
        Self(timed.iter().map(|point| (position(&point.work), costs.residual(point))).collect())
    }

    /// Ordinary kriging with a linear variogram: exact at a timed point, a straight line between two, and level beyond.
    pub fn at(&self, work: &ExpertWork) -> f64 {
        let asked = position(work);
        let mut near: Vec<_> = self.0.iter().map(|known| (squared_distance(&known.0, &asked), known)).collect();
        if near.len() > NEIGHBOURS {
            near.select_nth_unstable_by(NEIGHBOURS, |a, b| a.0.total_cmp(&b.0));
            near.truncate(NEIGHBOURS);
        }
        // The last row and column make the weights sum to 1.
        let between = DMatrix::from_fn(near.len() + 1, near.len() + 1, |i, j| match (near.get(i), near.get(j)) {
            (Some(_), Some(_)) if i == j => -NUGGET,
            (Some((_, a)), Some((_, b))) => squared_distance(&a.0, &b.0).sqrt(),
            (None, None) => 0.0,
            _ => 1.0,
        });
        let to_asked = DVector::from_fn(near.len() + 1, |i, _| near.get(i).map_or(1.0, |neighbour| neighbour.0.sqrt()));
        // The system is singular only if there is no timed point.
        let weights = between.lu().solve(&to_asked);
        weights.map_or(0.0, |weights| near.iter().zip(&weights).map(|((_, known), weight)| weight * known.1).sum())
    }
}
