//! The figures by which a kernel or a link is judged, and how each is read from timings.

use std::collections::{BTreeMap, BTreeSet};

use statrs::statistics::Statistics;

use crate::fit::curve::{Timing, distinct, median};
use crate::fit::finding::{Finding, LinkFinding, ep_for};
use crate::record::link::LinkFit;
use crate::record::point::TileChoice;
use crate::record::stored::Stored;
use crate::spec::precision::Precision;
use crate::spec::threshold::{DECODE_TOKENS, PREFILL_TOKENS};
use crate::spec::units::Micros;

/// Rows per expert, and experts.
pub type Place = (f64, f64);

#[derive(Clone, Debug, PartialEq)]
pub struct Measure {
    pub key: &'static str,
    pub name: String,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Bandwidth,
    Arithmetic,
    LinkSpeed,
    FixedCost,
    /// The geometric mean of the raw times at these places.
    Time(Vec<Place>),
}

/// A kernel's curve or a link, as something to follow from one result to the next.
pub struct Track<'a> {
    /// Free of versions where it can be, so that it names the same thing in both results.
    pub name: String,
    pub device: &'a str,
    version: Option<String>,
    /// A link's bytes stand in the place of rows.
    pub timings: Vec<Timing>,
    pub rounds: Vec<Vec<Timing>>,
    /// `None` for a link.
    pub finding: Option<Finding<'a>>,
    decode_tokens: u32,
}

pub fn place(timing: &Timing) -> Place {
    (timing.rows, timing.experts)
}

pub fn tracks(stored: &Stored) -> Vec<Track<'_>> {
    let decode_tokens = stored.as_run().map_or(DECODE_TOKENS, |run| run.measurement.setup.config.decode_tokens);
    let kernels = stored.findings().into_iter().filter(|finding| !finding.is_envelope());
    let kernels = kernels.map(|finding| Track::of_kernel(finding, decode_tokens));
    let mut tracks: Vec<_> = kernels.chain(stored.link_findings().into_iter().map(Track::of_link)).collect();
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
        same.sort_by_key(|track| track.finding.as_ref().map(|finding| finding.position));
        let versions: BTreeSet<_> = same.iter().filter_map(|track| track.version.clone()).collect();
        let has_versions = versions.len() == same.len();
        for (number, track) in (1..).zip(same) {
            let mark = track.version.clone().filter(|_| has_versions).unwrap_or(format!("no. {number}"));
            track.name += &format!(" ({mark})");
        }
    }
}

impl Measure {
    fn new(key: &'static str, name: impl Into<String>, kind: Kind) -> Self {
        Self { key, name: name.into(), kind }
    }

    pub fn unit(&self) -> &'static str {
        match self.kind {
            Kind::Bandwidth => "TB/s",
            Kind::Arithmetic => "TFLOP/s",
            Kind::LinkSpeed => "GB/s",
            Kind::FixedCost | Kind::Time(_) => "µs",
        }
    }

    pub fn is_rate(&self) -> bool {
        matches!(self.kind, Kind::Bandwidth | Kind::Arithmetic | Kind::LinkSpeed)
    }
}

impl<'a> Track<'a> {
    fn of_kernel(finding: Finding<'a>, decode_tokens: u32) -> Self {
        let Finding { fit, model, dtype, device, .. } = finding;
        let name = match fit.series {
            Some(series) if series.tiles == TileChoice::Production => format!("{} {dtype}, {series}", fit.kernel),
            Some(series) => format!("{} {dtype}, {}", fit.kernel, series.regime),
            None => {
                let (hidden, intermediate) = (model.hidden, model.intermediate);
                format!("{} {dtype}, {hidden}x{intermediate}, {} of {}", fit.kernel, model.top_k, model.experts)
            }
        };
        let (timings, rounds) = (finding.timings.clone(), finding.rounds.clone());
        Self { name, device, version: finding.variant.clone(), timings, rounds, finding: Some(finding), decode_tokens }
    }

    fn of_link(found: LinkFinding<'a>) -> Self {
        let timings = |transfers: &Vec<(f64, Micros)>| {
            let time_at = |bytes| Micros(median(transfers.iter().filter(|own| own.0 == bytes).map(|own| own.1.0)));
            let sizes = distinct(transfers.iter().map(|(bytes, _)| *bytes));
            sizes.into_iter().map(|bytes| Timing::new(bytes, 1.0, time_at(bytes))).collect()
        };
        Self {
            name: format!("{}, EP{}", found.name, found.link.gpus),
            device: found.device,
            version: found.version.map(String::from),
            timings: timings(&found.transfers),
            rounds: found.rounds.iter().map(timings).collect(),
            finding: None,
            decode_tokens: 0,
        }
    }

    pub fn r_star(&self) -> Option<f64> {
        self.finding.as_ref()?.fit.r_star
    }

    pub fn has_rounds(&self) -> bool {
        self.rounds.len() >= 2
    }

    /// What the fit gives. A refused one gives nothing.
    pub fn fitted_measures(&self) -> Vec<Measure> {
        let Some(Finding { fit, .. }) = &self.finding else {
            return vec![
                Measure::new("alpha_us", "Fixed cost α", Kind::FixedCost),
                Measure::new("beta_gbps", "Speed β", Kind::LinkSpeed),
            ];
        };
        let all = [
            Some(Measure::new("tbps", "Weight bandwidth", Kind::Bandwidth)),
            Some(Measure::new("tflops", "Arithmetic", Kind::Arithmetic)),
            (!fit.apparent_only).then(|| Measure::new("t0_us", "Fixed cost", Kind::FixedCost)),
        ];
        all.into_iter().flatten().filter(|_| fit.r_star.is_some()).collect()
    }

    /// The raw times at the decode and prefill points and near the knee, among `timings`.
    pub fn landmarks(&self, timings: &[Timing]) -> Vec<Measure> {
        let Some(finding) = self.finding.as_ref().filter(|_| !timings.is_empty()) else { return Vec::new() };
        let nearest = |rows_at: &dyn Fn(f64) -> f64| -> Vec<Place> {
            let distance = |timing: &Timing| (timing.rows / rows_at(timing.experts)).ln().abs();
            let curves = timings.chunk_by(|a, b| a.experts == b.experts);
            curves
                .filter_map(|same| same.iter().min_by(|a, b| distance(a).total_cmp(&distance(b))).map(place))
                .collect()
        };
        let step = |tokens: u32| nearest(&|experts| f64::from(tokens) * f64::from(finding.model.top_k) / experts);
        let knee = self.knee(timings);
        // The widest EP stands alone because fixed costs weigh most there. Means keep the rest from raising false alarms.
        let mut widest = step(self.decode_tokens);
        let others = widest.split_off(1);
        let decode = if finding.fit.precision == Precision::F32 || finding.is_dense() {
            "Decode, fewest experts".into()
        } else {
            format!("Decode at EP{}", ep_for(finding.model, widest[0].1))
        };
        time_measures([
            ("decode_us", decode.as_str(), widest),
            ("decode_others_us", "Decode at the other EPs", others),
            ("knee_us", "Near the knee", nearest(&|_| knee)),
            ("prefill_us", "Prefill", step(PREFILL_TOKENS)),
        ])
    }

    /// The time that a fixed cost bears on most: decode at the widest EP, or a link's smallest message.
    pub fn short_step(&self) -> Micros {
        let decode = self.landmarks(&self.timings).into_iter().take(1).collect::<Vec<_>>();
        let decode = self.read(&decode, &self.timings).first().copied().map(Micros);
        decode.or(self.timings.first().map(|timing| timing.time)).unwrap_or_default()
    }

    /// The raw times over stretches of the curve, each with enough points to show its noise without rounds.
    pub fn stretches(&self, timings: &[Timing]) -> Vec<Measure> {
        if self.finding.is_none() || timings.is_empty() {
            return Vec::new();
        }
        let knee = self.knee(timings);
        let between = |low: f64, high: f64| {
            let places: Vec<_> = timings.iter().filter(|t| (low..high).contains(&(t.rows / knee))).map(place).collect();
            if places.len() >= 3 { places } else { Vec::new() }
        };
        time_measures([
            ("plateau_us", "Below the knee", between(0.0, 0.4)),
            ("knee_us", "Near the knee", between(0.4, 2.5)),
            ("tail_us", "Above the knee", between(2.5, f64::INFINITY)),
        ])
    }

    fn knee(&self, timings: &[Timing]) -> f64 {
        let known = self.finding.as_ref().and_then(|finding| finding.fit.r_star.or(finding.fit.r_star_formula));
        known.unwrap_or_else(|| median(timings.iter().map(|timing| timing.rows)))
    }

    /// Each measure's value on `timings`, which are some or all of this track's. NaN where they do not give it.
    pub fn read(&self, measures: &[Measure], timings: &[Timing]) -> Vec<f64> {
        let is_fitted = measures.iter().any(|measure| !matches!(measure.kind, Kind::Time(_))) && !timings.is_empty();
        let curve = self.finding.as_ref().filter(|_| is_fitted).and_then(|finding| {
            let shape = finding.shape()?.refit(timings);
            Some((finding.rates(&Timing::new(shape.r_star, 1.0, shape.w)), shape.t0))
        });
        let transfers = || timings.iter().map(|timing| (timing.rows, timing.time)).collect::<Vec<_>>();
        let line = (is_fitted && self.finding.is_none()).then(|| LinkFit::of(&transfers())).flatten();
        let value = |measure: &Measure| match &measure.kind {
            Kind::Bandwidth => curve.map(|(rates, _)| rates.tbps.0),
            Kind::Arithmetic => curve.map(|(rates, _)| rates.tflops.0),
            Kind::LinkSpeed => line.map(|line| line.beta_gbps.0),
            Kind::FixedCost => curve.map(|(_, t0)| t0.0).or(line.map(|line| line.alpha_us.0)),
            Kind::Time(places) => {
                Some(timings.iter().filter(|t| places.contains(&place(t))).map(|t| t.time.0).geometric_mean())
            }
        };
        measures.iter().map(|measure| value(measure).unwrap_or(f64::NAN)).collect()
    }
}

fn time_measures<const N: usize>(all: [(&'static str, &str, Vec<Place>); N]) -> Vec<Measure> {
    let timed = all.into_iter().filter(|(_, _, places)| !places.is_empty());
    timed.map(|(key, name, places)| Measure::new(key, name, Kind::Time(places))).collect()
}
