//! Sets a run's kernels against each other, against its ceilings, and against uneven routing.

use std::collections::BTreeMap;

use super::curve::{Curve, Timing};
use super::solver::Shape;
use crate::record::comparison::{Gap, NativeSpeed, ProbeCeilings, Slowdown};
use crate::record::fit::Fit;
use crate::record::point::{Point, Series, TileChoice};
use crate::record::result::Measurement;
use crate::record::setup::Setup;
use crate::spec::hardware::Kernel;
use crate::spec::model::Gemm;
use crate::spec::threshold::Rates;
use crate::spec::units::{Tbps, Tflops};
use crate::spec::workload::Probe;

const NATIVE: &str = "native";

pub fn probe_ceilings(run: &Measurement) -> ProbeCeilings {
    let probes = |is_matrix| {
        run.probes.iter().filter(move |point| (point.probe == Probe::Matrix) == is_matrix && run.tenants.is_empty())
    };
    ProbeCeilings {
        read_tbps: probes(false).map(|point| Tbps::of(point.amount, point.time_us)).reduce(Tbps::max),
        matrix_tflops: probes(true).map(|point| Tflops::of(point.amount, point.time_us)).reduce(Tflops::max),
    }
}

/// The kernels that do the precision's own arithmetic.
pub fn comparable_kernels(run: &Measurement) -> Vec<&Kernel> {
    run.setup.kernels.iter().filter(|kernel| kernel.other_arithmetic.is_none()).collect()
}

/// The fastest of `kernels` at each row count and expert count.
pub fn fastest<'a>(run: &'a Measurement, kernels: &[&Kernel], series: Series) -> BTreeMap<(u32, u32), &'a Point> {
    let is_wanted = |point: &&Point| point.series == series && kernels.iter().any(|kernel| kernel.name == point.kernel);
    let mut best = BTreeMap::<_, &Point>::new();
    for point in run.points.iter().filter(is_wanted) {
        let holder = best.entry((point.rows_per_expert, point.experts)).or_insert(point);
        if point.time_us < holder.time_us {
            *holder = point;
        }
    }
    best
}

pub fn native_speed(run: &Measurement) -> Option<NativeSpeed> {
    let series = Series { regime: *run.setup.regimes().first()?, tiles: TileChoice::Tuned };
    let (native, others): (Vec<_>, Vec<_>) =
        comparable_kernels(run).into_iter().partition(|kernel| kernel.name == NATIVE);
    let others = fastest(run, &others, series);
    let ratio = |(place, own): ((u32, u32), &Point)| Some((place.0, others.get(&place)?.time_us / own.time_us));
    let ratios: Vec<_> = fastest(run, &native, series).into_iter().filter_map(ratio).collect();
    let mean =
        |ratios: &[(u32, f64)]| statrs::statistics::Statistics::geometric_mean(ratios.iter().map(|(_, ratio)| ratio));
    let by_rows = ratios.chunk_by(|a, b| a.0 == b.0).map(|same| (same[0].0, mean(same))).collect();
    (!ratios.is_empty() && run.tenants.is_empty()).then(|| NativeSpeed { by_rows, geometric_mean: mean(&ratios) })
}

pub fn slowdowns(run: &Measurement) -> Vec<Slowdown> {
    let place = |point: &Point| (point.kernel.clone(), point.series, point.experts, point.rows_per_expert);
    let slowdown = |uneven: &Point| {
        let even = run.points.iter().find(|even| place(even) == place(uneven))?;
        Some(Slowdown {
            kernel: uneven.kernel.clone(),
            routing: uneven.routing,
            experts: uneven.experts,
            rows_per_expert: uneven.rows_per_expert,
            slowdown: uneven.time_us / even.time_us,
            lb: uneven.routing.load_imbalance(uneven.experts),
        })
    };
    run.uneven_points.iter().filter(|_| run.tenants.is_empty()).filter_map(slowdown).collect()
}

pub fn gap(setup: &Setup, curve: &Curve, fit: &Fit, ceilings: ProbeCeilings) -> Option<Gap> {
    let ceilings = Rates { tbps: ceilings.read_tbps?, tflops: ceilings.matrix_tflops? };
    let (r_star, formula) = (fit.r_star?, fit.r_star_formula?);
    let hardware = ceilings.threshold(setup.precision) / formula;
    let activations = ideal_r_star(setup, curve, ceilings, true) / ideal_r_star(setup, curve, ceilings, false);
    Some(Gap { hardware, activations, kernel: r_star / (formula * hardware * activations) })
}

/// What the fit would find, on the same points, for a kernel that always runs at one of the ceilings.
/// Activations reach memory only where they and one launch's weights outgrow the cache.
fn ideal_r_star(setup: &Setup, curve: &Curve, ceilings: Rates, moves_activations: bool) -> f64 {
    let precision = setup.precision;
    let gemm_time = |gemm, Timing { rows, experts, .. }| {
        let shape = setup.padded_shape(gemm);
        let weights = experts * shape.weights() as f64;
        let per_row =
            f64::from(shape.k) * precision.bytes_per_input() + f64::from(shape.n) * precision.bytes_per_output();
        let all_bytes = weights * precision.bytes_per_weight() + experts * rows * per_row;
        let spills = moves_activations && all_bytes > setup.device.cache_bytes.0 as f64;
        ceilings.roofline(precision, weights, rows).max(ceilings.tbps.time_for(if spills { all_bytes } else { 0.0 }))
    };
    let ideal = |timing| Timing { time: Gemm::BOTH.into_iter().map(|gemm| gemm_time(gemm, timing)).sum(), ..timing };
    Shape::fit(&curve.usable().into_iter().map(ideal).collect::<Vec<_>>()).r_star
}
