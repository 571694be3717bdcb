//! Gathers a journal's visits into points.

use std::collections::{BTreeMap, HashMap};

use hdrhistogram::Histogram;
use statrs::statistics::{Data, Median};

use super::grid::Grid;
use super::sampler::median;
use super::schedule::Schedule;
use crate::record::journal::{Case, Entry, GridPoint, Visit};
use crate::record::point::{GemmTiming, Point, ProbePoint, Round, Series};
use crate::spec::config::Regime;
use crate::spec::hardware::Kernel;
use crate::spec::model::Gemm;
use crate::spec::threshold::Rates;
use crate::spec::units::{Bytes, Micros, Tbps, Tflops};

/// Every point that has a visit to both of its GEMMs. Visits to a variant that failed later do not count.
pub fn gather(grid: &Grid, journal: &[Entry]) -> Vec<Point> {
    let schedule = Schedule::new(grid, journal);
    let mut visits: HashMap<(Case, Regime), Vec<&Visit>> = HashMap::new();
    for entry in journal {
        if let Entry::Visit(visit) = entry {
            visits.entry((visit.case.clone(), visit.regime)).or_default().push(visit);
        }
    }
    let point = |(kernel, series, point): (&Kernel, Series, GridPoint)| {
        let timing = |gemm| {
            let case = schedule.chosen(kernel, series, point, gemm)?;
            Some(gemm_timing(grid, &case, visits.get(&(case.clone(), series.regime))?))
        };
        let gemms: Vec<_> = Gemm::BOTH.into_iter().map(timing).collect::<Option<_>>()?;
        Some(Point {
            kernel: kernel.name.clone(),
            series,
            routing: point.routing,
            experts: point.experts,
            ep: grid.setup.model.experts.div_ceil(point.experts),
            rows_per_expert: point.rows,
            time_us: gemms.iter().map(|gemm| gemm.time_us).sum(),
            gemms,
        })
    };
    schedule.places().filter_map(point).collect()
}

pub fn gather_probes(journal: &[Entry]) -> Vec<ProbePoint> {
    let mut rounds = BTreeMap::<_, (f64, Vec<_>)>::new();
    for entry in journal {
        if let Entry::Probe { probe, timed: Some((amount, samples)), .. } = entry {
            rounds.entry(*probe).or_insert((*amount, Vec::new())).1.push(samples.median());
        }
    }
    let point = |(probe, (amount, rounds_us)): (_, (_, Vec<_>))| ProbePoint {
        probe,
        amount,
        time_us: median(&rounds_us),
        rounds_us,
    };
    rounds.into_iter().map(point).collect()
}

/// The median over rounds, as for any point.
pub fn gather_ceilings(journal: &[Entry]) -> Option<Rates> {
    let rounds =
        journal.iter().filter_map(|entry| if let Entry::Ceilings { rates, .. } = entry { Some(rates) } else { None });
    let (tbps, tflops): (Vec<_>, Vec<_>) = rounds.map(|rates| (rates.tbps.0, rates.tflops.0)).unzip();
    (!tbps.is_empty())
        .then(|| Rates { tbps: Tbps(Data::new(tbps).median()), tflops: Tflops(Data::new(tflops).median()) })
}

fn gemm_timing(grid: &Grid, case: &Case, visits: &[&Visit]) -> GemmTiming {
    let rounds: Vec<_> = visits.iter().map(|visit| round(visit)).collect();
    let copies = grid.copies(case.gemm, case.point.experts);
    GemmTiming {
        gemm: case.gemm,
        shape: grid.setup.padded_shape(case.gemm),
        tile: case.tile.clone(),
        weight_copies: copies,
        rotated_bytes: Bytes((f64::from(copies) * grid.weight_bytes(case.gemm, case.point.experts)) as u64),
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
