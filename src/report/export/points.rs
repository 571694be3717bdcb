//! One CSV row for each point.

use serde::Serialize;

use super::encode::{ExportError, csv};
use crate::fit::curve::Timing;
use crate::record::fit::TimingScope;
use crate::record::point::TileChoice;
use crate::record::result::Origin;
use crate::report::escape::cell;
use crate::result::BenchResult;
use crate::result::curve::{KernelCurve, TimedPoint};
use crate::spec::config::Regime;
use crate::spec::model::Gemm;
use crate::spec::precision::Precision;
use crate::spec::routing::Routing;
use crate::spec::units::{Micros, Tbps, Tflops};

#[derive(Serialize)]
struct PointRow {
    origin: Origin,
    device: String,
    framework: Option<String>,
    kernel: String,
    precision: Precision,
    scope: TimingScope,
    regime: Option<Regime>,
    tiles: Option<TileChoice>,
    routing: String,
    hidden: Option<u32>,
    intermediate: Option<u32>,
    matrices: Option<u32>,
    layer_experts: Option<u32>,
    top_k: Option<u32>,
    ep: Option<f64>,
    experts: f64,
    rows_per_expert: f64,
    time_us: Micros,
    gate_up_us: Option<Micros>,
    down_us: Option<Micros>,
    tbps: Option<Tbps>,
    tflops: Option<Tflops>,
}

pub fn table(result: &BenchResult, mut curves: Vec<&KernelCurve>) -> Result<String, ExportError> {
    if let Some(reason) = result.disturbance() {
        return Err(ExportError::Refused(reason.to_string()));
    }
    if result.curves.is_empty() {
        return Err(ExportError::Unsuitable("it has link timings only, and this format needs GEMM timings"));
    }
    curves.retain(|curve| !curve.is_envelope);
    curves.sort_by_key(|curve| curve.position);
    let mut points =
        Vec::from_iter(curves.into_iter().flat_map(|curve| curve.points.iter().map(move |point| (curve, point))));
    points.sort_by_key(|(_, point)| point.routing != Routing::Even);
    csv(points.into_iter().map(row))
}

fn row((curve, point): (&KernelCurve, &TimedPoint)) -> PointRow {
    let (KernelCurve { fit, model, source, .. }, Timing { rows, experts, time, .. }) = (curve, point.timing);
    // Under one row per expert some experts are idle, so the weights that were read are not known.
    let rates = (rows >= 1.0 && curve.has_size()).then(|| curve.rates(&point.timing));
    let known = |size: u32| (!model.is_unknown()).then_some(size);
    PointRow {
        origin: curve.origin,
        device: cell(source.device.as_deref().unwrap_or_default()),
        framework: source.version.as_deref().map(cell),
        kernel: cell(&fit.kernel),
        precision: fit.precision,
        scope: fit.scope,
        regime: fit.series.map(|series| series.regime),
        tiles: fit.series.map(|series| series.tiles),
        routing: point.routing.to_string(),
        hidden: known(model.hidden),
        intermediate: known(model.intermediate),
        matrices: known(model.matrices),
        layer_experts: known(model.experts),
        top_k: known(model.top_k),
        ep: (!model.is_unknown()).then(|| curve.ep_for(experts)),
        experts,
        rows_per_expert: rows,
        time_us: time,
        gate_up_us: point.gemm_time(Gemm::GateUp),
        down_us: point.gemm_time(Gemm::Down),
        tbps: rates.map(|rates| rates.tbps),
        tflops: rates.map(|rates| rates.tflops * point.routing.load_imbalance(experts as u32, point.timing.rows)),
    }
}
