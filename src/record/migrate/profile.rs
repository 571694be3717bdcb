//! Profiles of schema 1, which had a layout of their own.

use serde::Deserialize;
use serde_json::Value;

use super::setup::migrate_subject;
use crate::record::caveat::{Caveat, CaveatKind};
use crate::record::derived::ProbeCeilings;
use crate::record::fit::{Reason, TimingScope};
use crate::record::layer::HiddenShare;
use crate::record::link::{Direction, Link, LinkFit, LinkOp};
use crate::record::result::{Origin, StoredResult};
use crate::record::soundness::check_tables;
use crate::record::source::{Payload, Source, SweptRange};
use crate::record::tables::{ProfileSource, TableCurve, TablePoint, Tables, TransferKey, Transfers};
use crate::spec::catalogue::Datasheet;
use crate::spec::document::deserialize;
use crate::spec::field_error::{Checked, positive, require, within};
use crate::spec::model::Model;
use crate::spec::precision::Precision;
use crate::spec::traffic::Copies;
use crate::spec::units::Micros;

/// The row counts at which a profile without points is sampled.
const SAMPLED_ROWS: u32 = 16;

#[derive(Deserialize)]
struct OldProfile {
    origin: Origin,
    device: String,
    kernel: String,
    variant: Option<String>,
    precision: Precision,
    scope: TimingScope,
    model: Model,
    ceilings: ProbeCeilings,
    curve: Option<OldKnee>,
    #[serde(default)]
    refused: Vec<Reason>,
    #[serde(default)]
    untrusted: Vec<String>,
    #[serde(default)]
    partial: bool,
    #[serde(default)]
    without_peers: bool,
    links: Option<OldLinks>,
    domain: Option<u32>,
    datasheet: Option<Datasheet>,
    source: Option<ProfileSource>,
    #[serde(default)]
    timed: Vec<OldLayer>,
}

#[derive(Clone, Copy, Deserialize)]
pub struct OldKnee {
    pub r_star: f64,
    pub interval: (f64, f64),
    pub w_us: Micros,
    pub p: f64,
    pub t0_us: Micros,
    pub g_us: Micros,
    parameters: f64,
    swept: SweptRange,
}

#[derive(Deserialize)]
struct OldLayer {
    hidden: u32,
    intermediate: u32,
    matrices: u32,
    experts: u32,
    top_k: u32,
    parameters: f64,
    points: Vec<(f64, f64, Micros)>,
}

#[derive(Deserialize)]
struct OldLinks {
    pairs: Vec<OldPair>,
    #[serde(default)]
    hidden: Vec<HiddenShare>,
}

#[derive(Deserialize)]
struct OldPair {
    device: Option<String>,
    kernel: String,
    gpus: u32,
    nodes: Option<u32>,
    copies: Option<Copies>,
    #[serde(flatten)]
    payload: Payload,
    dispatch: LinkFit,
    combine: LinkFit,
    timed_bytes: Option<[(f64, f64); 2]>,
}

pub struct MigratedProfile {
    /// With its links fitted, and its curves not yet.
    pub result: StoredResult<Tables>,
    /// The curve that the profile is named for, by its position, and what was fitted to it.
    pub headline: usize,
    pub outcome: Result<OldKnee, Vec<Reason>>,
}

pub fn migrate(mut root: Value) -> Checked<MigratedProfile> {
    migrate_subject(&mut root);
    let old: OldProfile = deserialize(&root)?;
    old.curve.iter().try_for_each(OldKnee::check).map_err(|error| error.under("curve"))?;
    require(old.curve.is_some() || !old.refused.is_empty(), "curve", "is missing, and `refused` gives no reason")?;
    let curves = old.timed.iter().map(|layer| old.curve_of(layer)).collect();
    let mut tables = Tables { curves, source: old.source.clone(), ..Tables::default() };
    let mut caveats = Vec::from_iter(old.partial.then(Caveat::partial));
    let unsound = |name| Caveat::new(CaveatKind::Rows, format!("Unsound timings are not used: {name}."));
    caveats.extend(old.untrusted.iter().map(unsound));
    if let Some(knee) = old.curve.filter(|_| old.timed.is_empty()) {
        tables.curves.push(old.curve_of(&knee.sampled(&old.model)));
        let text = "The profile held a fitted curve and no timed points, so times have no range; export it again.";
        caveats.push(Caveat::new(CaveatKind::SampledCurve, text));
    }
    require(!tables.curves.is_empty(), "timed", "has too few points")?;
    let headline = tables.curves.iter().position(|curve| curve.model == old.model).unwrap_or_default();

    let mut links = Vec::new();
    for (link, points) in old.links.iter().flat_map(|links| &links.pairs).flat_map(OldPair::links) {
        tables.transfers.extend(TransferKey::of(&link).map(|operation| Transfers { operation, points }));
        links.push(link);
    }
    tables.hidden_shares = old.links.map(|links| links.hidden).unwrap_or_default();
    let result = StoredResult::new(old.origin, caveats, tables);
    let result = StoredResult { links, domain: old.domain, probe_ceilings: old.ceilings, ..result };
    check_tables(&result)?;
    Ok(MigratedProfile { result, headline, outcome: old.curve.ok_or(old.refused) })
}

impl OldProfile {
    fn curve_of(&self, layer: &OldLayer) -> TableCurve {
        let shape = Model::new("table", layer.experts, layer.top_k, layer.hidden, layer.intermediate);
        let shape = Model { matrices: layer.matrices, ..shape };
        let model = if self.model.has_layer_of(&shape) { self.model.clone() } else { shape };
        let source = Source { file: String::new(), device: Some(self.device.clone()), version: self.variant.clone() };
        let point = |&(rows_per_expert, experts, time_us): &_| TablePoint { rows_per_expert, experts, time_us };
        TableCurve {
            padded_parameters: Some(layer.parameters),
            datasheet: self.datasheet.clone(),
            without_peers: self.without_peers,
            points: layer.points.iter().map(point).collect(),
            ..TableCurve::new(source, self.kernel.clone(), self.precision, self.scope, model)
        }
    }
}

impl OldKnee {
    fn check(&self) -> Checked {
        let SweptRange { rows_per_expert: rows, experts } = self.swept;
        positive("swept", [rows.0, rows.1, experts.0, experts.1]).and(positive("w_us", [self.w_us.0]))?;
        within("r_star", self.r_star, self.interval.0.max(1e-9)..=self.interval.1).and(within("p", self.p, 1.0..=8.0))
    }

    fn sampled(&self, model: &Model) -> OldLayer {
        let SweptRange { rows_per_expert: (least, most), experts } = self.swept;
        let rows =
            (0..=SAMPLED_ROWS).map(|step| least * (most / least).powf(f64::from(step) / f64::from(SAMPLED_ROWS)));
        let point = |rows: f64, experts: f64| {
            let knee = (1.0 + (rows / self.r_star).powf(self.p)).powf(self.p.recip());
            (rows, experts, self.t0_us + self.g_us * rows + self.w_us * (experts * knee))
        };
        let points = rows.flat_map(|rows| [experts.0, experts.1].map(|experts| point(rows, experts))).collect();
        let &Model { hidden, intermediate, matrices, experts, top_k, .. } = model;
        OldLayer { hidden, intermediate, matrices, experts, top_k, parameters: self.parameters, points }
    }
}

impl OldPair {
    /// Each with the ends of its line, where the profile knew the sizes that were timed.
    fn links(&self) -> [(Link, Vec<(f64, Micros)>); 2] {
        [(0, Direction::Dispatch, self.dispatch), (1, Direction::Combine, self.combine)].map(
            |(side, direction, fit)| {
                let link = Link {
                    kernel: self.kernel.clone(),
                    op: LinkOp { is_dedup: self.copies == Some(Copies::PerGpu), ..LinkOp::plain(direction) },
                    gpus: self.gpus,
                    nodes: self.nodes,
                    fit,
                    source: Some(Source { file: String::new(), device: self.device.clone(), version: None }),
                    payload: self.payload,
                };
                let sizes = self.timed_bytes.into_iter().flat_map(|sizes| <[f64; 2]>::from(sizes[side]));
                (link, sizes.map(|bytes| (bytes, fit.alpha_us + fit.beta_gbps.time_for(bytes))).collect())
            },
        )
    }
}
