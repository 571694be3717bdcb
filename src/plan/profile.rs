//! What a plan takes from a result: one fitted curve, and the links.

use std::path::Path;

use serde::Serialize;

use super::links::Links;
use super::outcome::Basis;
use crate::fit::solver::Shape;
use crate::record::fit::Fit;
use crate::record::imported::{ImportedFit, ImportedResult, Scope, Swept};
use crate::record::result::RunResult;
use crate::record::stored::Stored;
use crate::spec::catalogue::Datasheet;
use crate::spec::input::InputError;
use crate::spec::model::Model;
use crate::spec::precision::Precision;
use crate::spec::threshold::Rates;
use crate::spec::units::Micros;

/// A kernel's fitted curve on one GPU, with any fitted links.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Profile {
    pub(crate) origin: Basis,
    pub(crate) device: String,
    pub(crate) kernel: String,
    /// The framework of an imported curve, or the series of a run.
    pub(crate) variant: Option<String>,
    pub(crate) precision: Precision,
    pub(crate) scope: Scope,
    /// The shape that was timed.
    pub(crate) model: Model,
    pub(crate) r_star: f64,
    pub(crate) interval: (f64, f64),
    #[serde(flatten)]
    pub(crate) achieved: Rates,
    pub(crate) t0_us: Micros,
    g_us: Micros,
    p: f64,
    pub(crate) apparent_only: bool,
    swept: Swept,
    pub(crate) links: Option<Links>,
    /// The NVLink domain of the machine that a live run was on.
    pub(crate) domain: Option<u32>,
    /// One timed expert's weights, padding included.
    #[serde(skip)]
    parameters: f64,
    #[serde(skip)]
    pub(crate) datasheet: Option<Datasheet>,
}

/// Which of a result's fits to take.
#[derive(Clone, Copy, Default)]
pub struct Wanted<'a> {
    pub precision: Option<Precision>,
    pub kernel: Option<&'a str>,
}

impl Wanted<'_> {
    pub fn matches(&self, fit: &Fit) -> bool {
        self.precision.is_none_or(|precision| precision == fit.precision)
            && self.kernel.is_none_or(|kernel| fit.kernel.to_lowercase().contains(&kernel.to_lowercase()))
    }
}

impl Profile {
    /// From a `result.json` or its folder: the fit at `precision` whose expert is nearest to `model`'s.
    pub fn read(path: &Path, model: &Model, precision: Precision) -> Result<Self, InputError> {
        let found = Self::choose(&Stored::read(path)?, model, Wanted { precision: Some(precision), kernel: None });
        found.ok_or_else(|| InputError(format!("it has no r* at {precision}")).within(path.display()))
    }

    /// `None` if every fit that is wanted was refused.
    pub(crate) fn choose(stored: &Stored, model: &Model, wanted: Wanted) -> Option<Self> {
        let profile = match stored {
            Stored::Run(result) => {
                result.fits.iter().filter(|fit| wanted.matches(fit)).find_map(|fit| Self::of_run(result, fit))
            }
            Stored::Imported(result) => {
                let fits = result.fits.iter().filter(|entry| wanted.matches(&entry.fit));
                let distance = |profile: &Self| (profile.parameters / model.parameters()).ln().abs();
                // The model's own shape, then a true knee, then the nearest size, then the fastest arithmetic.
                let rank = |own: &Self| {
                    (!own.model.has_expert_of(model), own.apparent_only, distance(own), -own.achieved.tflops.0)
                };
                let profiles = fits.filter_map(|entry| Self::of_table(result, entry));
                profiles.reduce(|best, next| if rank(&next) < rank(&best) { next } else { best })
            }
        };
        profile.map(|profile| profile.with_links_of(stored))
    }

    /// Keeps its own links and domain only where `stored` has none.
    pub(crate) fn with_links_of(self, stored: &Stored) -> Self {
        let domain = if let Stored::Run(result) = stored { result.domain } else { None };
        Self { links: Links::of(stored).or(self.links), domain: domain.or(self.domain), ..self }
    }

    fn of_run(result: &RunResult, fit: &Fit) -> Option<Self> {
        let setup = &result.measurement.setup;
        let points = result.measurement.points.iter().filter(|point| Some(point.series) == fit.series);
        let swept = Swept::of(points.map(|point| (point.rows_per_expert.into(), point.experts.into())))?;
        Some(Self {
            origin: result.origin.into(),
            device: setup.device.name.clone(),
            variant: fit.series.map(|series| series.to_string()),
            parameters: setup.padded_parameters(),
            datasheet: setup.datasheet.clone(),
            ..Self::of_fit(fit, &setup.model, swept)?
        })
    }

    fn of_table(result: &ImportedResult, entry: &ImportedFit) -> Option<Self> {
        let curve = &result.tables.curves[entry.curve];
        Some(Self {
            device: curve.source.device.clone().unwrap_or_default(),
            variant: curve.source.version.clone(),
            scope: curve.scope,
            datasheet: curve.datasheet.clone(),
            ..Self::of_fit(&entry.fit, &curve.model, entry.swept?)?
        })
    }

    fn of_fit(fit: &Fit, model: &Model, swept: Swept) -> Option<Self> {
        let details = fit.details.as_ref()?;
        let (r_star, achieved) = (fit.r_star?, Rates { tbps: fit.tbps?, tflops: fit.tflops? });
        [r_star, achieved.tbps.0, achieved.tflops.0, details.p].iter().all(|&figure| figure > 0.0).then_some(Self {
            origin: Basis::Imported,
            device: String::new(),
            kernel: fit.kernel.clone(),
            variant: None,
            precision: fit.precision,
            scope: Scope::Gemm,
            model: model.clone(),
            r_star,
            interval: fit.interval?,
            achieved,
            t0_us: fit.t0_us?,
            g_us: details.g_us,
            p: details.p,
            apparent_only: fit.apparent_only,
            swept,
            links: None,
            domain: None,
            parameters: model.parameters(),
            datasheet: None,
        })
    }

    /// The fitted curve, with the time to read an expert scaled to `model`'s. Rates and overheads stay.
    pub(super) fn curve(&self, model: &Model) -> Shape {
        let parameters = if self.model.has_expert_of(model) { self.parameters } else { model.parameters() };
        let w = self.achieved.tbps.time_for(parameters * self.precision.bytes_per_weight());
        Shape { w, r_star: self.r_star, p: self.p, t0: self.t0_us, g: self.g_us }
    }

    pub(super) fn basis(&self, model: &Model, rows: f64, experts: f64) -> Basis {
        match (self.model.has_expert_of(model), self.swept.holds(rows, experts)) {
            (_, false) => Basis::Extrapolated,
            (false, true) => Basis::Scaled,
            (true, true) => self.origin,
        }
    }

    pub(super) fn is_emulated(&self) -> bool {
        self.origin == Basis::Emulated || self.links.as_ref().is_some_and(|links| links.origin == Basis::Emulated)
    }
}
