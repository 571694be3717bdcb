//! The speed of rstar's own kernel against the fastest other one.

use super::series::{comparable_kernels, fastest};
use crate::record::derived::NativeSpeed;
use crate::record::point::{Point, Series, TileChoice};
use crate::record::result::Measurement;
use crate::spec::hardware::Role;

pub fn native_speed(run: &Measurement) -> Option<NativeSpeed> {
    let series = Series { regime: *run.setup.regimes().first()?, tiles: TileChoice::Tuned };
    let (native, others): (Vec<_>, Vec<_>) =
        comparable_kernels(run).into_iter().partition(|kernel| kernel.role == Role::Native);
    let others = fastest(run, &others, series);
    let ratio = |(place, native): ((u32, u32), &Point)| Some((place.0, others.get(&place)?.time_us / native.time_us));
    let ratios: Vec<_> = fastest(run, &native, series).into_iter().filter_map(ratio).collect();
    let mean =
        |ratios: &[(u32, f64)]| statrs::statistics::Statistics::geometric_mean(ratios.iter().map(|(_, ratio)| ratio));
    let by_rows = ratios.chunk_by(|a, b| a.0 == b.0).map(|same| (same[0].0, mean(same))).collect();
    (!ratios.is_empty() && run.tenants.is_empty()).then(|| NativeSpeed { by_rows, geometric_mean: mean(&ratios) })
}
