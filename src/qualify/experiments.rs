//! Small runs that each change one thing about the sweep, and so test one assumption.

use crate::measure::request::RunRequest;
use crate::record::point::{Point, Series, TileChoice};
use crate::record::preview::Preview;
use crate::record::result::RunResult;
use crate::record::setup::Setup;
use crate::spec::config::{Regime, Sweep, SweepScope};
use crate::spec::exchange::LinkSweep;
use crate::spec::hardware::{Kernel, Role};

pub const SERIES: Series = Series { regime: Regime::Sustained, tiles: TileChoice::Tuned };

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Experiment {
    /// Heavy points, each after 3 s of its own load.
    LongSettling,
    /// The same points shuffled among light ones, after 60 ms and with no heating.
    ShortSettling,
    /// Light points with 12 × L2 of other data between two reads of a weight.
    LongRotation,
    /// The reference kernel as it is built in, with N and K at run time.
    Embedded,
    /// Light points in samples eight times as long, which have an eighth of the gaps between replays.
    LongSamples,
    /// Heavy points on operands that use every code alike.
    UniformOperands,
    /// Whole layers beside their GEMMs, and with two or more GPUs the links and the layers on peers.
    Layers,
}

/// The kernel that the experiments time.
pub fn subject(Setup { kernels, .. }: &Setup) -> &Kernel {
    kernels.iter().find(|kernel| kernel.role == Role::Reference).unwrap_or(&kernels[0])
}

/// What the experiments choose their points from.
pub struct SweepOutline<'a> {
    kernel: &'a Kernel,
    /// The experts and the rows of each point, in that order.
    points: Vec<(u32, u32)>,
    r_star: Option<f64>,
}

impl<'a> SweepOutline<'a> {
    pub fn of_result(sweep: &'a RunResult) -> Self {
        let kernel = subject(&sweep.measurement.setup);
        let points = points_of(sweep, kernel).map(|point| (point.experts, point.rows_per_expert)).collect();
        Self { kernel, points, r_star: sweep.headline_r_star() }
    }

    pub fn of_preview(Preview { setup, points, .. }: &'a Preview) -> Self {
        let points = points.iter().map(|point| (point.experts, point.rows_per_expert)).collect();
        Self { kernel: subject(setup), points, r_star: None }
    }
}

pub fn points_of<'a>(run: &'a RunResult, kernel: &'a Kernel) -> impl Iterator<Item = &'a Point> {
    run.measurement.points.iter().filter(|point| point.kernel == kernel.name && point.series == SERIES)
}

impl Experiment {
    /// The most valuable first.
    pub const ALL: [Self; 7] = [
        Self::LongSettling,
        Self::ShortSettling,
        Self::LongRotation,
        Self::UniformOperands,
        Self::Embedded,
        Self::LongSamples,
        Self::Layers,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::LongSettling => "long-settling",
            Self::ShortSettling => "short-settling",
            Self::LongRotation => "long-rotation",
            Self::Embedded => "embedded",
            Self::LongSamples => "long-samples",
            Self::UniformOperands => "uniform-operands",
            Self::Layers => "layers",
        }
    }

    /// `request` narrowed to a few of the points that `sweep` timed, or why the experiment does not apply.
    pub fn request(self, request: &RunRequest, sweep: &SweepOutline) -> Result<RunRequest, String> {
        let kernel = sweep.kernel;
        let curves: Vec<_> = sweep.points.chunk_by(|a, b| a.0 == b.0).collect();
        // With the fewest experts, the weights are closest to fitting in L2.
        let curve = curves.get(if self == Self::LongRotation { 0 } else { curves.len() / 2 });
        let curve = curve.ok_or_else(|| format!("the sweep has no sustained point of {}", kernel.name))?;
        let rows: Vec<_> = curve.iter().map(|&(_, rows)| rows).collect();
        let knee = sweep.r_star.map_or(rows.len() / 2, |knee| rows.partition_point(|&r| f64::from(r) < knee));
        let (light, heavy) = (ends_and_middle(&rows[..knee.div_ceil(2)]), ends_and_middle(&rows[knee..]));

        let base = Sweep {
            ep: Vec::new(),
            experts: vec![curve[0].0],
            regimes: vec![SERIES.regime],
            production_tile: false,
            probes: false,
            uneven: Default::default(),
            ..request.sweep.clone()
        };
        let both = [light.clone(), heavy.clone()].concat();
        let sweep = match self {
            Self::LongSettling => Sweep { rows: heavy, settle_ms: 3000.0, point_ms: 250.0, rounds: 1, ..base },
            Self::ShortSettling => Sweep { rows: both, settle_ms: 60.0, heat_ms: 0.0, ..base },
            Self::LongRotation => Sweep { rows: light, rotation_caches: 4.0 * base.rotation_caches, ..base },
            Self::UniformOperands => Sweep { rows: heavy, uniform_operands: !base.uniform_operands, ..base },
            Self::Embedded if !kernel.compiled_shape => return Err("the sweeps ran the embedded kernels too".into()),
            Self::Embedded => Sweep { rows: both, jit: false, ..base },
            Self::LongSamples => Sweep { rows: light, sample_ms: (8.0 * base.sample_ms).min(100.0), ..base },
            Self::Layers if kernel.role == Role::Baseline => return Err(format!("{} has no layer", kernel.name)),
            Self::Layers => {
                let (scope, links) =
                    (vec![SweepScope::Gemm, SweepScope::Layer], LinkSweep { hot: 1.0, ..base.links.clone() });
                Sweep { rows, scope, links, ..base }
            }
        };
        if sweep.rows.is_empty() {
            return Err("the sweep has no point on that side of the knee".into());
        }
        Ok(RunRequest {
            sweep,
            kernels: vec![kernel.name.clone()],
            precision: Some(kernel.precision),
            ..request.clone()
        })
    }
}

fn ends_and_middle(rows: &[u32]) -> Vec<u32> {
    let mut chosen =
        Vec::from_iter([rows.first(), rows.get(rows.len() / 2), rows.last()].into_iter().flatten().copied());
    chosen.dedup();
    chosen
}
