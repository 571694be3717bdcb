//! Gathers a journal's visits into points.

use std::collections::HashMap;

use hdrhistogram::Histogram;

use super::grid::{Grid, GridPoint};
use super::sampler::median;
use super::schedule::Schedule;
use crate::record::journal::{Case, Entry, Visit};
use crate::record::point::{GemmTiming, Point, Round, Series};
use crate::spec::config::Regime;
use crate::spec::model::Gemm;
use crate::spec::units::{Bytes, Micros};

/// Every point that has a visit to both of its GEMMs. Visits to a variant that failed later do not count.
pub fn gather(grid: &Grid, journal: &[Entry]) -> Vec<Point> {
    let schedule = Schedule::new(grid, journal);
    let mut visits: HashMap<(Case, Regime), Vec<&Visit>> = HashMap::new();
    for entry in journal {
        if let Entry::Visit(visit) = entry {
            visits.entry((visit.case.clone(), visit.regime)).or_default().push(visit);
        }
    }
    let point = |series: Series, point: GridPoint| {
        let timing = |gemm| {
            let case = schedule.chosen(point, gemm, series.tiles)?;
            Some(gemm_timing(grid, &case, visits.get(&(case.clone(), series.regime))?))
        };
        let gemms: Vec<_> = Gemm::BOTH.into_iter().map(timing).collect::<Option<_>>()?;
        Some(Point {
            kernel: grid.setup.kernel.name.clone(),
            series,
            experts: point.experts,
            ep: grid.setup.model.experts.div_ceil(point.experts),
            rows_per_expert: point.rows,
            time_us: gemms.iter().map(|gemm| gemm.time_us).sum(),
            gemms,
        })
    };
    let pairs = grid.setup.series().into_iter().flat_map(|series| grid.points.iter().map(move |&at| (series, at)));
    pairs.filter_map(|(series, at)| point(series, at)).collect()
}

fn gemm_timing(grid: &Grid, case: &Case, visits: &[&Visit]) -> GemmTiming {
    let rounds: Vec<_> = visits.iter().map(|visit| round(visit)).collect();
    let copies = grid.copies(case.gemm, case.experts);
    GemmTiming {
        gemm: case.gemm,
        shape: grid.setup.padded_shape(case.gemm),
        tile: case.tile.clone(),
        weight_copies: copies,
        rotated_bytes: Bytes((f64::from(copies) * grid.weight_bytes(case.gemm, case.experts)) as u64),
        time_us: median(&rounds.iter().map(|round| round.time_us).collect::<Vec<_>>()),
        rounds,
        histogram_ns: histogram(visits.iter().flat_map(|visit| &visit.samples.times_us)),
    }
}

fn round(Visit { at_s, samples, .. }: &Visit) -> Round {
    Round {
        at_s: *at_s,
        time_us: samples.median(),
        samples: samples.times_us.len(),
        throttled_samples: samples.throttled.len(),
        launches_per_sample: samples.launches_per_sample,
        timer_ratio: samples.timer_ratio,
        clock_mhz: samples.clock_mhz,
        sensors: samples.sensors.clone(),
    }
}

fn histogram<'a>(times: impl Iterator<Item = &'a Micros>) -> Vec<(u64, u64)> {
    const HOUR_NS: u64 = 3_600_000_000_000;
    let mut histogram = Histogram::<u64>::new_with_max(HOUR_NS, 3).expect("these bounds are valid");
    for time in times {
        histogram.saturating_record((time.0 * 1e3).round() as u64);
    }
    let buckets = histogram.iter_recorded();
    buckets.map(|bucket| (histogram.median_equivalent(bucket.value_iterated_to()), bucket.count_at_value())).collect()
}
