//! Foretells a sweep without running it.

use super::grid::{Grid, GridPoint};
use super::schedule::Schedule;
use crate::record::SCHEMA;
use crate::record::preview::{PlannedPoint, Preview};
use crate::spec::model::Gemm;
use crate::spec::units::Micros;

pub fn preview(grid: &Grid) -> Preview {
    let schedule = Schedule::new(grid, &[]);
    let expected: Micros = schedule.remaining().iter().map(|step| schedule.planned_time(step)).sum();
    let planned = |&GridPoint { experts, rows }| PlannedPoint {
        experts,
        ep: grid.setup.model.experts.div_ceil(experts),
        rows_per_expert: rows,
        weight_copies: Gemm::BOTH.map(|gemm| grid.copies(gemm, experts)),
    };
    Preview {
        schema: SCHEMA,
        setup: grid.setup.clone(),
        series: grid.setup.series(),
        points: grid.points.iter().map(planned).collect(),
        memory_bytes: grid.workspace().bytes(),
        expected_s: expected.duration().as_secs_f64(),
        warnings: grid.warnings.clone(),
    }
}
