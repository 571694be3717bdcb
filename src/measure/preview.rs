//! Foretells a sweep without running it.

use super::grid::Grid;
use super::links::Crew;
use super::links::plan::LinkPlan;
use super::schedule::Schedule;
use crate::record::SCHEMA;
use crate::record::journal::GridPoint;
use crate::record::preview::{PlannedLinks, PlannedPoint, PlannedSeries, Preview};
use crate::spec::model::Gemm;
use crate::spec::routing::Routing;
use crate::spec::units::{Bytes, Micros};

pub fn preview(grid: &Grid, crew: Option<&Crew>) -> Preview {
    let schedule = Schedule::new(grid, &[]);
    let expected: Micros = schedule.remaining().iter().map(|step| schedule.planned_time(step)).sum();
    let planned = |&GridPoint { experts, rows, .. }| PlannedPoint {
        experts,
        ep: grid.setup.model.experts.div_ceil(experts),
        rows_per_expert: rows,
        weight_copies: Gemm::BOTH.map(|gemm| grid.copies(gemm, experts)),
    };
    let link_plan =
        crew.map(|crew| (LinkPlan::new(&grid.setup, crew.ranks(), grid.setup.usable_memory()), crew.ranks()));
    let dropped_exchanges = link_plan.as_ref().and_then(|(plan, _)| plan.dropped());
    Preview {
        schema: SCHEMA,
        setup: grid.setup.clone(),
        series: grid
            .setup
            .series()
            .into_iter()
            .map(|(kernel, series)| PlannedSeries { kernel: kernel.name.clone(), series })
            .collect(),
        uneven_points: grid.points.iter().filter(|point| point.routing != Routing::Even).count(),
        points: grid.points.iter().filter(|point| point.routing == Routing::Even).map(planned).collect(),
        memory_bytes: grid.workspace().bytes(),
        expected_s: expected.duration().as_secs_f64(),
        links: link_plan.map(|(plan, ranks)| links(plan, ranks)).filter(|links| !links.tokens.is_empty()),
        warnings: grid.warnings.iter().cloned().chain(dropped_exchanges).collect(),
    }
}

fn links(plan: LinkPlan, ranks: u32) -> PlannedLinks {
    let expected: Micros = plan.visits(ranks, true).iter().map(|(case, _)| plan.planned_time(case)).sum();
    let (memory_bytes, expected_s) = (Bytes(plan.areas().total()), expected.duration().as_secs_f64());
    PlannedLinks { group_sizes: plan.group_sizes, tokens: plan.tokens, memory_bytes, expected_s }
}
