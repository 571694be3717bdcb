//! How far a profile misses its own timings when they are withheld from it.

use rayon::prelude::*;

use super::costs::Costs;
use super::nearby::Residuals;
use super::work::{ExpertWork, TimedWork, thinned};
use crate::fit::curve::distinct;

/// The share of the left-out errors that a range holds.
const COVERAGE: f64 = 0.9;
/// No range is narrower: timings repeat to about 1%.
const LEAST_ERROR: f64 = 0.01;
const FOLDS: usize = 8;
/// How many errors are taken of each kind.
const MOST_ERRORS: usize = 600;
/// Errors grow with the rows, so a range takes the third of them that is nearest in rows, and at least this many.
const FEWEST_ERRORS: usize = 30;

/// What a profile has not timed of the work that it is asked about, beside its row count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Untimed {
    /// Nothing else.
    Rows,
    /// The EP size, or this share of the group's tokens.
    Ep,
    Shape,
    /// The work lies outside all that was timed.
    Region,
}

/// For [`Untimed::Rows`], `Ep` and `Shape`: mean rows per expert in rising order, each with the size of an error in ln t.
/// Those of `Rows` are divided by their [`row_gap`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LeftOutErrors([Vec<(f64, f64)>; 3]);

impl LeftOutErrors {
    pub fn of(timed: &[TimedWork], least: &Costs, whole: &Costs) -> Self {
        // Nine parameters hardly notice a missing row count, so only the residuals go without it.
        let in_rows = errors(timed, ExpertWork::mean_rows, |_| *whole, row_gap);
        let refitted = |key| errors(timed, key, |kept| whole.refit(kept, least), |_, _| 1.0);
        Self([in_rows, refitted(ExpertWork::ep), refitted(|work| work.size.parameters)])
    }

    /// The factor either way within which the time of `work` should lie, at this [`row_gap`]. Where the profile has only
    /// one shape to leave out, the errors of an EP size stand in.
    pub fn factor(&self, work: &ExpertWork, untimed: Untimed, gap: f64) -> Option<f64> {
        let [in_rows, in_ep, in_shape] = self.0.each_ref().map(|errors| bound(errors, work.mean_rows()));
        let other = match untimed {
            Untimed::Rows => None,
            Untimed::Ep => in_ep,
            Untimed::Shape => in_shape.or(in_ep),
            Untimed::Region => in_ep.into_iter().chain(in_shape).reduce(f64::max),
        };
        Some((in_rows? * gap).max(other.unwrap_or(0.0)).max(LEAST_ERROR).exp())
    }
}

pub fn row_counts(timed: &[TimedWork]) -> Vec<f64> {
    distinct(timed.iter().map(|point| point.work.mean_rows()))
}

/// How far `work` is from the nearest of `row_counts`, as the root of a distance in ln r: the error of an interpolation
/// grows like a random walk.
pub fn row_gap(row_counts: &[f64], work: &ExpertWork) -> f64 {
    let next = row_counts.partition_point(|&rows| rows < work.mean_rows());
    let either_side = row_counts.iter().skip(next.saturating_sub(1)).take(2);
    either_side.map(|rows| (rows / work.mean_rows()).ln().abs()).fold(f64::INFINITY, f64::min).sqrt()
}

/// Withholds the timings that share a value of `key`, and predicts them from the rest. Errors are divided by `scale`.
fn errors(
    timed: &[TimedWork],
    key: fn(&ExpertWork) -> f64,
    fit: impl Fn(&[TimedWork]) -> Costs + Sync,
    scale: fn(&[f64], &ExpertWork) -> f64,
) -> Vec<(f64, f64)> {
    let values = distinct(timed.iter().map(|point| key(&point.work)));
    if values.len() < 2 {
        return Vec::new();
    }
    let fold_of = |point: &TimedWork| values.partition_point(|&value| value < key(&point.work)) % FOLDS;
    let in_fold = |fold| {
        let kept: Vec<_> = timed.iter().copied().filter(|point| fold_of(point) != fold).collect();
        let (costs, row_counts) = (fit(&kept), row_counts(&kept));
        let residuals = Residuals::of(&kept, &costs);
        let error = |point: &TimedWork| {
            (costs.residual(point) - residuals.at(&point.work)).abs() / scale(&row_counts, &point.work)
        };
        let asked = thinned(timed, MOST_ERRORS).filter(|point| fold_of(point) == fold);
        Vec::from_iter(asked.map(|point| (point.work.mean_rows(), error(point))))
    };
    let mut errors: Vec<_> = (0..values.len().min(FOLDS)).into_par_iter().flat_map_iter(in_fold).collect();
    errors.sort_by(|a, b| a.0.total_cmp(&b.0));
    errors
}

fn bound(errors: &[(f64, f64)], rows: f64) -> Option<f64> {
    let count = (errors.len() / 3).max(FEWEST_ERRORS).min(errors.len());
    let first = errors.partition_point(|error| error.0 < rows).saturating_sub(count / 2).min(errors.len() - count);
    let mut sizes: Vec<_> = errors[first..first + count].iter().map(|error| error.1).collect();
    let rank = ((COVERAGE * (count + 1) as f64).ceil() as usize).min(count).checked_sub(1)?;
    Some(*sizes.select_nth_unstable_by(rank, f64::total_cmp).1)
}
