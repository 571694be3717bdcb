//! The figures that `rstar compare` judges, for dashboards that plot them over commits.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{ExportError, json};
use crate::fit::gate::measure::{Kind, Measure, Track, tracks};
use crate::fit::interval::repeatability;
use crate::plan::profile::Wanted;
use crate::record::result::Origin;
use crate::record::stored::Stored;
use crate::report::list;
use crate::spec::units::rounded;

/// A figure, and its 95% interval over rounds.
#[derive(Serialize)]
struct Value {
    value: f64,
    lower_value: f64,
    upper_value: f64,
}

/// One kernel or link.
struct Benchmark {
    name: String,
    r_star: Option<Value>,
    figures: Vec<(Measure, Value)>,
}

#[derive(Serialize)]
struct Entry {
    name: String,
    unit: &'static str,
    value: f64,
    range: String,
}

/// Bigger must be better throughout. Times become steps a second, and r* and the fixed costs are left out.
pub fn github_benchmark(stored: &Stored, wanted: Wanted) -> Result<String, ExportError> {
    let mut entries = Vec::new();
    for Benchmark { name, figures, .. } in benchmarks(stored, wanted)? {
        for (measure, own) in figures.into_iter().filter(|(measure, _)| measure.kind != Kind::FixedCost) {
            let all = [own.value, own.lower_value, own.upper_value];
            let (unit, [value, one_end, other_end]) =
                if measure.is_rate() { (measure.unit(), all) } else { ("steps/s", all.map(|micros| 1e6 / micros)) };
            let range = format!("± {}", rounded((one_end - other_end).abs() / 2.0));
            entries.push(Entry { name: format!("{name}: {}", measure.name), unit, value, range });
        }
    }
    json(&entries)
}

pub fn bencher(stored: &Stored, wanted: Wanted) -> Result<String, ExportError> {
    let entry = |Benchmark { name, r_star, figures }| {
        let figures = figures.into_iter().map(|(measure, value): (Measure, _)| (measure.key.replace('_', "-"), value));
        (name, figures.chain(r_star.map(|value| ("r-star".into(), value))).collect::<BTreeMap<_, _>>())
    };
    json(&benchmarks(stored, wanted)?.into_iter().map(entry).collect::<BTreeMap<_, _>>())
}

/// Only what was fitted: a refused curve's times may be untrue.
fn benchmarks(stored: &Stored, wanted: Wanted) -> Result<Vec<Benchmark>, ExportError> {
    let is_wanted =
        |track: &&Track| track.finding.as_ref().is_none_or(|own| wanted.matches(own.fit) && own.fit.r_star.is_some());
    let all: Vec<_> = tracks(stored).iter().filter(is_wanted).map(|track| benchmark(track, stored.origin())).collect();
    let reasons: BTreeSet<_> =
        stored.fits().into_iter().flat_map(|fit| &fit.refused).map(ToString::to_string).collect();
    if all.is_empty() { Err(ExportError::Refused(list(reasons))) } else { Ok(all) }
}

fn benchmark(track: &Track, origin: Origin) -> Benchmark {
    let measures = [track.fitted_measures(), track.landmarks(&track.timings)].concat();
    let by_round: Vec<_> = track.rounds.iter().map(|round| track.read(&measures, round)).collect();
    let fit = track.finding.as_ref().map(|finding| finding.fit);
    let figure = |(index, (measure, read)): (usize, (Measure, f64))| {
        // A refit ends within a hair of the stored figure, and the two should not differ at all.
        let stored = fit.and_then(|fit| match measure.kind {
            Kind::Bandwidth => fit.tbps.map(|rate| rate.0),
            Kind::Arithmetic => fit.tflops.map(|rate| rate.0),
            Kind::FixedCost => fit.t0_us.map(|time| time.0),
            Kind::LinkSpeed | Kind::Time(_) => None,
        });
        let value = stored.unwrap_or(read);
        let rounds: Vec<_> = by_round.iter().map(|values| values[index]).collect();
        let spread = repeatability(&rounds).map(|(low, high)| (high / low).sqrt()).filter(|spread| spread.is_finite());
        let spread = spread.unwrap_or(1.0);
        value.is_finite().then(|| (measure, Value { value, lower_value: value / spread, upper_value: value * spread }))
    };
    let values = track.read(&measures, &track.timings);
    let r_star = fit.and_then(|fit| fit.r_star.zip(fit.interval));
    let origin = if origin == Origin::Measured { String::new() } else { format!("{origin} ") };
    Benchmark {
        name: format!("{origin}{}, {}", track.device, track.name),
        r_star: r_star.map(|(value, (lower_value, upper_value))| Value { value, lower_value, upper_value }),
        figures: measures.iter().cloned().zip(values).enumerate().filter_map(figure).collect(),
    }
}
