//! One CSV row for each point.

use serde::Serialize;

use super::{ExportError, csv};
use crate::fit::finding::ep_for;
use crate::plan::profile::Wanted;
use crate::record::imported::{ImportedCurve, ImportedPoint, Scope};
use crate::record::point::{Point, TileChoice};
use crate::record::result::{Origin, RunResult};
use crate::record::stored::Stored;
use crate::report::escape::cell;
use crate::spec::config::Regime;
use crate::spec::model::{Gemm, Model};
use crate::spec::precision::Precision;
use crate::spec::routing::Routing;
use crate::spec::units::{Micros, Tbps, Tflops};

#[derive(Serialize)]
struct Row {
    origin: Origin,
    device: String,
    framework: Option<String>,
    kernel: String,
    precision: Precision,
    scope: Scope,
    regime: Option<Regime>,
    tiles: Option<TileChoice>,
    routing: String,
    hidden: u32,
    intermediate: u32,
    matrices: u32,
    layer_experts: u32,
    top_k: u32,
    ep: f64,
    experts: f64,
    rows_per_expert: f64,
    time_us: Micros,
    gate_up_us: Option<Micros>,
    down_us: Option<Micros>,
    tbps: Option<Tbps>,
    tflops: Option<Tflops>,
}

pub fn table(stored: &Stored, wanted: Wanted) -> Result<String, ExportError> {
    if let Some(reason) = stored.disturbance() {
        return Err(ExportError::Refused(reason.to_string()));
    }
    match stored {
        Stored::Run(result) => {
            let (run, precision) = (&result.measurement, result.measurement.setup.precision);
            let points = run.points.iter().chain(&run.uneven_points);
            csv(points.filter(|point| wanted.admits(&point.kernel, precision)).map(|point| of_run(result, point)))
        }
        Stored::Imported(result) if result.tables.curves.is_empty() => {
            Err(ExportError::Unsuitable("it times no experts, only links"))
        }
        Stored::Imported(result) => {
            let curves = result.tables.curves.iter().filter(|curve| wanted.admits(&curve.kernel, curve.precision));
            csv(curves.flat_map(|curve| curve.points.iter().map(move |point| of_table(curve, point))))
        }
    }
}

pub fn gemm_time(point: &Point, gemm: Gemm) -> Option<Micros> {
    point.gemms.iter().find(|timing| timing.gemm == gemm).map(|timing| timing.time_us)
}

fn of_run(result: &RunResult, point: &Point) -> Row {
    let setup = &result.measurement.setup;
    let timed = ImportedPoint {
        rows_per_expert: point.rows_per_expert.into(),
        experts: point.experts.into(),
        time_us: point.time_us,
    };
    let row = Row::new(&setup.model, setup.padded_parameters(), setup.precision, &timed);
    Row {
        origin: result.origin,
        device: cell(&setup.device.name),
        kernel: cell(&point.kernel),
        regime: Some(point.series.regime),
        tiles: Some(point.series.tiles),
        routing: point.routing.to_string(),
        gate_up_us: gemm_time(point, Gemm::GateUp),
        down_us: gemm_time(point, Gemm::Down),
        tflops: row.tflops.map(|rate| rate * point.routing.load_imbalance(point.experts)),
        ..row
    }
}

fn of_table(curve: &ImportedCurve, point: &ImportedPoint) -> Row {
    Row {
        device: cell(curve.source.device.as_deref().unwrap_or_default()),
        framework: curve.source.version.as_deref().map(cell),
        kernel: cell(&curve.kernel),
        scope: curve.scope,
        ..Row::new(&curve.model, curve.model.parameters(), curve.precision, point)
    }
}

impl Row {
    fn new(model: &Model, parameters: f64, precision: Precision, point: &ImportedPoint) -> Self {
        let ImportedPoint { rows_per_expert, experts, time_us } = *point;
        // Under one row some experts are idle, and nothing says how many weights were read.
        let weights = (rows_per_expert >= 1.0).then_some(experts * parameters);
        Self {
            origin: Origin::Imported,
            device: String::new(),
            framework: None,
            kernel: String::new(),
            precision,
            scope: Scope::Gemm,
            regime: None,
            tiles: None,
            routing: Routing::Even.to_string(),
            hidden: model.hidden,
            intermediate: model.intermediate,
            matrices: model.matrices,
            layer_experts: model.experts,
            top_k: model.top_k,
            ep: ep_for(model, experts),
            experts,
            rows_per_expert,
            time_us,
            gate_up_us: None,
            down_us: None,
            tbps: weights.map(|weights| Tbps::of(weights * precision.bytes_per_weight(), time_us)),
            tflops: weights.map(|weights| Tflops::of(2.0 * weights * rows_per_expert, time_us)),
        }
    }
}
