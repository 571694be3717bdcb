//! A result's fits beside the timings behind them, alike whether rstar ran them or imported them.

use super::curve::Timing;
use super::solver::Shape;
use super::{communication, imported, run};
use crate::record::fit::{Fit, Reason};
use crate::record::imported::{ImportedFit, ImportedLink, ImportedResult, Scope, Transfers};
use crate::record::link::Link;
use crate::record::result::{Origin, RunResult};
use crate::record::stored::Stored;
use crate::spec::catalogue::Datasheet;
use crate::spec::model::Model;
use crate::spec::threshold::Rates;
use crate::spec::units::Micros;

const UNNAMED: &str = "unnamed GPU";

/// One kernel's curve.
pub struct Finding<'a> {
    pub fit: &'a Fit,
    /// Where its table had it, which unlike the order of fits does not depend on the timings.
    pub position: usize,
    pub origin: Origin,
    pub device: &'a str,
    pub datasheet: Option<&'a Datasheet>,
    /// The framework of an imported curve, or the series of a run.
    pub variant: Option<String>,
    /// The precision as its source names it.
    pub dtype: &'a str,
    pub scope: Scope,
    pub model: &'a Model,
    /// One timed expert's weights, padding included.
    pub parameters: f64,
    pub low_plateau: bool,
    /// Whether its run stopped early.
    pub is_partial: bool,
    /// The timings that count, by expert count and then by rows.
    pub timings: Vec<Timing>,
    /// The same for each round. A table has no rounds.
    pub rounds: Vec<Vec<Timing>>,
}

/// One operation's line at one group size.
pub struct LinkFinding<'a> {
    pub link: &'a Link,
    pub device: &'a str,
    /// The framework of an imported link.
    pub version: Option<&'a str>,
    /// The kernel and the operation, and what was sent where a table says so.
    pub name: String,
    /// The bytes that leave one GPU, and the time.
    pub transfers: Vec<(f64, Micros)>,
    pub rounds: Vec<Vec<(f64, Micros)>>,
}

impl Stored {
    pub fn origin(&self) -> Origin {
        match self {
            Self::Run(result) => result.origin,
            Self::Imported(result) => result.origin,
        }
    }

    pub fn as_run(&self) -> Option<&RunResult> {
        if let Self::Run(result) = self { Some(result) } else { None }
    }

    pub fn is_partial(&self) -> bool {
        self.as_run().is_some_and(|result| result.measurement.partial)
    }

    /// Why none of its timings can be trusted.
    pub fn disturbance(&self) -> Option<Reason> {
        self.fits().into_iter().flat_map(|fit| &fit.refused).copied().find(|reason| reason.spoils_timings())
    }

    /// Whose an import's timings are, where that was said.
    pub fn credit(&self) -> Option<&str> {
        if let Self::Imported(result) = self { result.tables.credit.as_deref() } else { None }
    }

    /// The headline comes first.
    pub fn findings(&self) -> Vec<Finding<'_>> {
        match self {
            Self::Run(result) => result.fits.iter().map(|fit| Finding::of_run(result, fit)).collect(),
            Self::Imported(result) => result.fits.iter().map(|entry| Finding::of_table(result, entry)).collect(),
        }
    }

    pub fn link_findings(&self) -> Vec<LinkFinding<'_>> {
        match self {
            Self::Run(result) => result.links.iter().map(|link| LinkFinding::of_run(result, link)).collect(),
            Self::Imported(result) => result.links.iter().map(|entry| LinkFinding::of_table(result, entry)).collect(),
        }
    }
}

impl<'a> Finding<'a> {
    fn of_run(result: &'a RunResult, fit: &'a Fit) -> Self {
        let setup = &result.measurement.setup;
        let (timings, rounds) = run::timings_behind(&result.measurement, fit);
        let plateau = fit.tbps.zip(result.probe_ceilings.read_tbps).map(|(own, ceiling)| own / ceiling);
        Self {
            fit,
            position: 0,
            origin: result.origin,
            device: &setup.device.name,
            datasheet: setup.datasheet.as_ref(),
            variant: fit.series.map(|series| series.to_string()),
            dtype: fit.precision.name(),
            scope: Scope::Gemm,
            model: &setup.model,
            parameters: setup.padded_parameters(),
            low_plateau: plateau.is_some_and(|share| share < run::LOW_PLATEAU),
            is_partial: result.measurement.partial,
            timings,
            rounds,
        }
    }

    fn of_table(result: &'a ImportedResult, entry: &'a ImportedFit) -> Self {
        let curve = &result.tables.curves[entry.curve];
        Self {
            fit: &entry.fit,
            position: entry.curve,
            origin: result.origin,
            device: curve.source.device.as_deref().unwrap_or(UNNAMED),
            datasheet: curve.datasheet.as_ref(),
            variant: curve.source.version.clone(),
            dtype: &curve.dtype,
            scope: curve.scope,
            model: &curve.model,
            parameters: curve.model.parameters(),
            low_plateau: entry.low_plateau,
            is_partial: false,
            timings: imported::curve(curve).usable(),
            rounds: Vec::new(),
        }
    }

    /// Whether this is the fastest kernel at each point, rather than a kernel.
    pub fn is_envelope(&self) -> bool {
        self.fit.series.is_some() && self.fit.kernel == run::BEST
    }

    pub fn is_dense(&self) -> bool {
        self.model.matrices == 1
    }

    pub fn expert_bytes(&self) -> f64 {
        self.parameters * self.fit.precision.bytes_per_weight()
    }

    /// The fitted curve, unless it was refused.
    pub fn shape(&self) -> Option<Shape> {
        let (fit, details) = (self.fit, self.fit.details.as_ref()?);
        let w = fit.tbps?.time_for(self.expert_bytes());
        Some(Shape { w, r_star: fit.r_star?, p: details.p, t0: fit.t0_us?, g: details.g_us })
    }

    /// The rates at which one timing got through its weights and its arithmetic.
    pub fn rates(&self, timing: &Timing) -> Rates {
        timing.rates(self.parameters, self.fit.precision)
    }

    /// The timings of each expert count, from the fewest experts on.
    pub fn by_experts(&self) -> impl DoubleEndedIterator<Item = &[Timing]> {
        self.timings.chunk_by(|a, b| a.experts == b.experts)
    }
}

/// The smallest EP size that leaves a GPU no more than `experts`.
pub fn ep_for(model: &Model, experts: f64) -> f64 {
    (f64::from(model.experts) / experts - 1e-9).ceil()
}

impl<'a> LinkFinding<'a> {
    fn of_run(result: &'a RunResult, link: &'a Link) -> Self {
        let all = result.measurement.communication.iter().flat_map(|found| &found.points);
        let points: Vec<_> = all.filter(|point| communication::is_behind(point, link)).collect();
        let in_round = |round| -> Option<Vec<_>> {
            points.iter().map(|point| Some((point.volume.bytes_out as f64, *point.rounds_us.get(round)?))).collect()
        };
        let rounds = points.first().map_or(0, |point| point.rounds_us.len());
        Self {
            link,
            device: &result.measurement.setup.device.name,
            version: None,
            name: format!("{} {}", link.kernel, link.op),
            transfers: points.iter().map(|point| (point.volume.bytes_out as f64, point.time_us)).collect(),
            rounds: (0..rounds).filter_map(in_round).collect(),
        }
    }

    fn of_table(result: &'a ImportedResult, ImportedLink { link, source, payload }: &'a ImportedLink) -> Self {
        let is_own = |Transfers { operation, .. }: &&Transfers| {
            (operation.gpus, &operation.payload, &operation.op, &operation.kernel, &operation.source)
                == (link.gpus, payload, &link.op, &link.kernel, source)
        };
        let transfers = result.tables.transfers.iter().find(is_own).map(|found| found.points.clone());
        let name = [format!("{} {}", link.kernel, link.op)].into_iter().chain(payload.descriptions());
        Self {
            link,
            device: source.device.as_deref().unwrap_or(UNNAMED),
            version: source.version.as_deref(),
            name: name.collect::<Vec<_>>().join(", "),
            transfers: transfers.unwrap_or_default(),
            rounds: Vec::new(),
        }
    }
}
