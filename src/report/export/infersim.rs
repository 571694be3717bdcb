//! InferSim's grouped-GEMM table, which it reads by position.

use serde::Serialize;

use super::points::gemm_time;
use super::{ExportError, csv};
use crate::fit::finding::Finding;
use crate::record::fit::Reason;
use crate::record::point::Point;
use crate::record::stored::Stored;
use crate::report::list;
use crate::spec::model::Gemm;
use crate::spec::units::{Micros, Tflops};

/// InferSim rounds a share to three decimals, and then divides by it.
const LEAST_SHARE: f64 = 0.0005;

#[derive(Serialize)]
struct Row {
    num_experts: u32,
    num_gpus: u32,
    num_local_experts: u32,
    topk: u32,
    hidden_size: u32,
    intermediate_size: u32,
    batch_size_per_gpu: u64,
    tokens_per_expert: u32,
    up_proj_us: Micros,
    up_mfu: f64,
    down_proj_us: Micros,
    down_mfu: f64,
}

pub fn table(stored: &Stored, finding: &Finding, notes: &mut Vec<String>) -> Result<String, ExportError> {
    let (fit, model) = (finding.fit, finding.model);
    let result = stored.as_run().ok_or(ExportError::Unsuitable(
        "InferSim wants each of the two GEMMs apart, and a table times them together; export a result of `rstar run`",
    ))?;
    let peak = fit.peak.ok_or(ExportError::Unsuitable(
        "InferSim wants shares of the GPU's peak, and this GPU has no datasheet; run again with --catalogue",
    ))?;
    // Raw times need no knee, but they must be true.
    let is_untrue =
        |reason: &Reason| reason.spoils_timings() || matches!(reason, Reason::WeightsFitL2 | Reason::FasterThanPeak);
    if fit.refused.iter().any(is_untrue) {
        return Err(ExportError::Refused(list(&fit.refused)));
    }
    let row = |point: &Point| {
        let rows = f64::from(point.experts) * f64::from(point.rows_per_expert);
        let timed = |gemm| {
            let time = gemm_time(point, gemm)?;
            let share = Tflops::of(2.0 * rows * model.shape(gemm).weights() as f64, time) / peak.tflops;
            Some((time, share))
        };
        let ((up_proj_us, up_mfu), (down_proj_us, down_mfu)) = (timed(Gemm::GateUp)?, timed(Gemm::Down)?);
        Some(Row {
            num_experts: model.experts,
            num_gpus: point.ep,
            num_local_experts: point.experts,
            topk: model.top_k,
            hidden_size: model.hidden,
            intermediate_size: model.intermediate,
            batch_size_per_gpu: (rows / f64::from(model.top_k)).round().max(1.0) as u64,
            tokens_per_expert: point.rows_per_expert,
            up_proj_us,
            up_mfu,
            down_proj_us,
            down_mfu,
        })
    };
    // A finding's timings are those of its fastest kernel at each point, where it is `best`.
    let is_own = |point: &&Point| {
        let own = (f64::from(point.rows_per_expert), f64::from(point.experts), point.time_us);
        Some(point.series) == fit.series
            && (point.kernel == fit.kernel || finding.is_envelope())
            && finding.timings.iter().any(|timing| (timing.rows, timing.experts, timing.time) == own)
    };
    let mut rows: Vec<_> = result.measurement.points.iter().filter(is_own).filter_map(row).collect();
    // Its lookup for prefill needs rising batches.
    rows.sort_by_key(|row| (row.num_gpus, row.batch_size_per_gpu, row.tokens_per_expert));
    let tiny = rows.iter().filter(|row| row.up_mfu.min(row.down_mfu) < LEAST_SHARE).count();
    notes
        .extend((tiny > 0).then(|| {
            format!("{tiny} rows have an MFU under {LEAST_SHARE}, which InferSim reads as 0 and cannot use.")
        }));
    csv(rows)
}
