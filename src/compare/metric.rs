//! The figures by which a kernel or a link is judged, and how each is read from timings.

use std::collections::{BTreeMap, BTreeSet};

use statrs::statistics::Statistics;

use crate::fit::curve::{Timing, median};
use crate::fit::link::median_by_size;
use crate::record::link::LinkFit;
use crate::record::point::TileChoice;
use crate::result::BenchResult;
use crate::result::curve::KernelCurve;
use crate::result::link::FittedLink;
use crate::spec::precision::Precision;
use crate::spec::threshold::PREFILL_TOKENS;
use crate::spec::units::Micros;

/// Rows per expert, and experts.
pub type RowsAndExperts = (f64, f64);

#[derive(Clone, Debug, PartialEq)]
pub struct Metric {
    pub key: &'static str,
    pub name: String,
    pub kind: MetricKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum MetricKind {
    Bandwidth,
    Arithmetic,
    LinkSpeed,
    FixedCost,
    /// The geometric mean of the raw times at these points.
    Time(Vec<RowsAndExperts>),
}

/// A kernel's curve or a link, in the form that is compared between results.
pub struct Track<'a> {
    /// Leaves out versions where it can, so that the same kernel has the same name in both results.
    pub name: String,
    pub device: &'a str,
    version: Option<String>,
    /// For a link, `rows` holds the bytes sent.
    pub timings: Vec<Timing>,
    pub rounds: Vec<Vec<Timing>>,
    /// `None` for a link.
    pub curve: Option<&'a KernelCurve>,
    decode_tokens: u32,
}

pub fn place(timing: &Timing) -> RowsAndExperts {
    (timing.rows, timing.experts)
}

pub fn tracks(result: &BenchResult) -> Vec<Track<'_>> {
    let kernels = result.curves.iter().filter(|curve| !curve.is_envelope);
    let kernels = kernels.map(|curve| Track::of_kernel(curve, result.decode_tokens));
    let mut tracks: Vec<_> = kernels.chain(result.links.iter().map(Track::of_link)).collect();
    tell_apart(&mut tracks);
    tracks
}

/// Tables may hold one kernel several times. Such tracks are named by their version, or else by their order.
fn tell_apart(tracks: &mut [Track]) {
    let mut namesakes = BTreeMap::<_, Vec<_>>::new();
    for track in tracks {
        namesakes.entry((track.device, track.name.clone())).or_default().push(track);
    }
    for mut same in namesakes.into_values().filter(|same| same.len() > 1) {
        same.sort_by_key(|track| track.curve.map(|curve| curve.position));
        let versions: BTreeSet<_> = same.iter().filter_map(|track| track.version.clone()).collect();
        let has_versions = versions.len() == same.len();
        for (number, track) in (1..).zip(same) {
            let mark = track.version.clone().filter(|_| has_versions).unwrap_or(format!("no. {number}"));
            track.name += &format!(" ({mark})");
        }
    }
}

impl Metric {
    fn new(key: &'static str, name: impl Into<String>, kind: MetricKind) -> Self {
        Self { key, name: name.into(), kind }
    }

    pub fn unit(&self) -> &'static str {
        match self.kind {
            MetricKind::Bandwidth => "TB/s",
            MetricKind::Arithmetic => "TFLOP/s",
            MetricKind::LinkSpeed => "GB/s",
            MetricKind::FixedCost | MetricKind::Time(_) => "µs",
        }
    }

    pub fn is_rate(&self) -> bool {
        matches!(self.kind, MetricKind::Bandwidth | MetricKind::Arithmetic | MetricKind::LinkSpeed)
    }
}

impl<'a> Track<'a> {
    fn of_kernel(curve: &'a KernelCurve, decode_tokens: u32) -> Self {
        let KernelCurve { fit, model, dtype, .. } = curve;
        let name = match fit.series {
            Some(series) if series.tiles == TileChoice::Production => format!("{} {dtype}, {series}", fit.kernel),
            Some(series) => format!("{} {dtype}, {}", fit.kernel, series.regime),
            None => format!("{} {dtype}, {}, {} of {}", fit.kernel, model.expert_size(), model.top_k, model.experts),
        };
        let (device, timings, rounds) = (curve.device(), curve.timings.clone(), curve.rounds.clone());
        Self { name, device, version: curve.variant(), timings, rounds, curve: Some(curve), decode_tokens }
    }

    fn of_link(found: &'a FittedLink) -> Self {
        let timings = |transfers: &Vec<(f64, Micros)>| {
            median_by_size(transfers.clone()).into_iter().map(|(bytes, time)| Timing::new(bytes, 1.0, time)).collect()
        };
        Self {
            name: format!("{}, EP{}", found.name(), found.link.gpus),
            device: found.source.device_name(),
            version: found.source.version.clone(),
            timings: timings(&found.transfers),
            rounds: found.rounds.iter().map(timings).collect(),
            curve: None,
            decode_tokens: 0,
        }
    }

    pub fn r_star(&self) -> Option<f64> {
        self.curve?.fit.r_star()
    }

    pub fn has_rounds(&self) -> bool {
        self.rounds.len() >= 2
    }

    /// The fit's rates and fixed cost. A refused fit has none.
    pub fn fitted_metrics(&self) -> Vec<Metric> {
        let Some(KernelCurve { fit, .. }) = self.curve else {
            return vec![
                Metric::new("alpha_us", "Fixed cost α", MetricKind::FixedCost),
                Metric::new("beta_gbps", "Speed β", MetricKind::LinkSpeed),
            ];
        };
        let all = [
            fit.rates().map(|_| Metric::new("tbps", "Weight bandwidth", MetricKind::Bandwidth)),
            fit.rates().map(|_| Metric::new("tflops", "Arithmetic", MetricKind::Arithmetic)),
            (!fit.apparent_only).then(|| Metric::new("t0_us", "Fixed cost", MetricKind::FixedCost)),
        ];
        all.into_iter().flatten().filter(|_| fit.r_star().is_some()).collect()
    }

    /// The raw times at the decode and prefill points and near the knee, among `timings`.
    pub fn key_times(&self, timings: &[Timing]) -> Vec<Metric> {
        let Some(curve) = self.curve.filter(|_| !timings.is_empty()) else { return Vec::new() };
        let nearest = |rows_at: &dyn Fn(f64) -> f64| -> Vec<RowsAndExperts> {
            let distance = |timing: &Timing| (timing.rows / rows_at(timing.experts)).ln().abs();
            let curves = timings.chunk_by(|a, b| a.experts == b.experts);
            curves
                .filter_map(|same| same.iter().min_by(|a, b| distance(a).total_cmp(&distance(b))).map(place))
                .collect()
        };
        let step = |tokens: u32| nearest(&|experts| f64::from(tokens) * f64::from(curve.model.top_k) / experts);
        let knee = self.knee(timings);
        // The widest EP is judged alone, because fixed costs weigh most there. The others are averaged, since every
        // further figure is another chance of a false alarm.
        let mut widest = step(self.decode_tokens);
        let others = widest.split_off(1);
        let decode = if curve.fit.precision == Precision::F32 || curve.model.is_dense() || curve.model.is_unknown() {
            "Decode, fewest experts".into()
        } else {
            format!("Decode at EP{}", curve.ep_for(widest[0].1))
        };
        time_metrics([
            ("decode_us", decode.as_str(), widest),
            ("decode_others_us", "Decode at the other EPs", others),
            ("knee_us", "Near the knee", nearest(&|_| knee)),
            ("prefill_us", "Prefill", step(PREFILL_TOKENS)),
        ])
    }

    /// The time in which a fixed cost matters most: decode at the widest EP, or a link's smallest message.
    pub fn short_step(&self) -> Micros {
        let decode = self.key_times(&self.timings).into_iter().take(1).collect::<Vec<_>>();
        let decode = self.read(&decode, &self.timings).first().copied().map(Micros);
        decode.or(self.timings.first().map(|timing| timing.time)).unwrap_or_default()
    }

    /// The raw times below, near and above the knee. Each region needs enough points to show its noise without rounds.
    pub fn times_by_region(&self, timings: &[Timing]) -> Vec<Metric> {
        if self.curve.is_none() || timings.is_empty() {
            return Vec::new();
        }
        let knee = self.knee(timings);
        let between = |low: f64, high: f64| {
            let places: Vec<_> = timings.iter().filter(|t| (low..high).contains(&(t.rows / knee))).map(place).collect();
            if places.len() >= 3 { places } else { Vec::new() }
        };
        time_metrics([
            ("plateau_us", "Below the knee", between(0.0, 0.4)),
            ("knee_us", "Near the knee", between(0.4, 2.5)),
            ("tail_us", "Above the knee", between(2.5, f64::INFINITY)),
        ])
    }

    fn knee(&self, timings: &[Timing]) -> f64 {
        let known = self.curve.and_then(|curve| curve.fit.r_star().or(curve.fit.r_star_formula));
        known.unwrap_or_else(|| median(timings.iter().map(|timing| timing.rows)))
    }

    /// Each metric's value on `timings`, which are some or all of this track's. NaN where they do not give it.
    pub fn read(&self, metrics: &[Metric], timings: &[Timing]) -> Vec<f64> {
        let is_fitted = metrics.iter().any(|metric| !matches!(metric.kind, MetricKind::Time(_))) && !timings.is_empty();
        let curve = self.curve.filter(|_| is_fitted).and_then(|curve| {
            let model = curve.knee_model()?.refit(timings);
            Some((curve.rates(&Timing::new(model.r_star, 1.0, model.w)), model.t0))
        });
        let transfers = || timings.iter().map(|timing| (timing.rows, timing.time)).collect::<Vec<_>>();
        let line = (is_fitted && self.curve.is_none()).then(|| LinkFit::of(&transfers())).flatten();
        let value = |metric: &Metric| match &metric.kind {
            MetricKind::Bandwidth => curve.map(|(rates, _)| rates.tbps.0),
            MetricKind::Arithmetic => curve.map(|(rates, _)| rates.tflops.0),
            MetricKind::LinkSpeed => line.map(|line| line.beta_gbps.0),
            MetricKind::FixedCost => curve.map(|(_, t0)| t0.0).or(line.map(|line| line.alpha_us.0)),
            MetricKind::Time(places) => {
                Some(timings.iter().filter(|t| places.contains(&place(t))).map(|t| t.time.0).geometric_mean())
            }
        };
        metrics.iter().map(|metric| value(metric).unwrap_or(f64::NAN)).collect()
    }
}

fn time_metrics<const N: usize>(all: [(&'static str, &str, Vec<RowsAndExperts>); N]) -> Vec<Metric> {
    let timed = all.into_iter().filter(|(_, _, places)| !places.is_empty());
    timed.map(|(key, name, places)| Metric::new(key, name, MetricKind::Time(places))).collect()
}
