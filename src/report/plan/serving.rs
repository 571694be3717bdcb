//! Tokens a second and their cost: of one plan, and of several side by side.

use crate::plan::advice::phase;
use crate::plan::outcome::{Plan, Row};
use crate::plan::throughput::comparison::PlanComparison;
use crate::plan::throughput::outcome::ServingPoint;
use crate::report::document::{Block, Document};
use crate::report::table::Table;
use crate::report::wording::{cell, only_if, ratio, short_device};
use crate::spec::units::rounded;

/// Nothing for a plan without requests.
pub fn curve(plan: &Plan) -> Vec<Block> {
    let Some(advice) = &plan.serving_advice else { return Vec::new() };
    let verdict = |point: &ServingPoint| match (point.reachable, point.fits) {
        (false, _) => "beyond",
        (_, Some(false)) => "too big",
        _ if !point.supported => "untimed",
        _ if advice.picks(point) => "take",
        _ if !point.meets(advice.target_tps) => "slow",
        _ => "",
    };
    let is_uneven = plan.serving.iter().any(|point| point.lb != 1.0);
    let has_spares = plan.serving.iter().any(|point| point.redundant > 0);
    let table = Table::of(&plan.serving)
        .column("", verdict)
        .column("EP", |point| point.ep)
        .column("Requests", |point| point.requests)
        .wide("Tokens", |point| point.tokens)
        .column("Redundant", |point| only_if(has_spares, point.redundant))
        .wide("Imbalance", |point| only_if(is_uneven, ratio(point.lb)))
        .wide("Layer µs", |point| rounded(point.layer_us.0))
        .column("Step ms", |point| rounded(point.step_us.0 / 1e3))
        .column("User", |point| rounded(point.user_tps))
        .column("GPU", |point| rounded(point.gpu_tps))
        .column("Cost/M", |point| cell(point.cost_per_million_tokens.map(rounded)));
    let marks = [
        ("too big", "Too big: the experts and the KV cache do not fit in memory."),
        ("beyond", "Beyond: the machine has no group of GPUs that large."),
        ("untimed", "Untimed: a profile of one EP size would flatter this one."),
        ("slow", "Slow: a user gets less than the target."),
    ];
    let used = marks.iter().filter(|(mark, _)| plan.serving.iter().any(|point| verdict(point) == *mark));
    let title = "Tokens a second for a user and for a GPU, by requests per GPU:";
    vec![
        Block::Text(title.into()),
        table.table.into(),
        Block::List(used.map(|(_, meaning)| (*meaning).into()).collect()),
    ]
}

/// The GPU, with what else tells two plans of it apart.
pub fn plan_name(plan: &Plan) -> String {
    let kernel = cell(plan.profile.as_ref().map(|profile| format!(", {}", profile.fit.kernel)));
    format!("{}, {}{kernel}", short_device(&plan.machine.name), plan.precision)
}

pub fn comparison(PlanComparison { plans, serving_advice, notes, .. }: &PlanComparison) -> Document {
    let mut document = Document::default();
    document.add("", serving_advice.iter().map(|advice| Block::Text(advice.reason.clone())));
    document.add("", [Table::pairs([("Model", plans[0].model.to_string())])]);
    if serving_advice.is_some() {
        document.add("Each one's pick, with tokens a second for a user and for a GPU:", picks(plans));
    }
    for (index, advice) in plans[0].advice.iter().enumerate().filter(|_| !plans[0].is_serving_only) {
        document.add(format!("{}, each one's pick:", phase(advice.tokens)), [layers(plans, index)]);
    }
    let is_common = |note: &String| plans.iter().all(|plan| plan.notes.contains(note));
    let common = plans[0].notes.iter().filter(|note| is_common(note)).cloned();
    let own = plans.iter().flat_map(|plan| {
        plan.notes.iter().filter(|note| !is_common(note)).map(|note| format!("{}: {note}", plan_name(plan)))
    });
    document.add("Assumptions:", [Block::List(notes.iter().cloned().chain(common).chain(own).collect())]);
    document
}

fn picks(plans: &[Plan]) -> [Block; 2] {
    let of = |figure: fn(&ServingPoint) -> String| move |plan: &Plan| cell(plan.serving_pick().map(figure));
    let has_spares = plans.iter().filter_map(Plan::serving_pick).any(|pick| pick.redundant > 0);
    let table = Table::of(plans)
        .column("", plan_name)
        .wide("Rates", |plan| plan.origin)
        .column("EP", of(|pick| pick.ep.to_string()))
        .column("Requests", of(|pick| pick.requests.to_string()))
        .column("Redundant", |plan| only_if(has_spares, of(|pick| pick.redundant.to_string())(plan)))
        .column("User", of(|pick| rounded(pick.user_tps)))
        .column("GPU", of(|pick| rounded(pick.gpu_tps)))
        .column("Price", |plan| cell(plan.step.as_ref().and_then(|step| step.price)))
        .column("Cost/M", of(|pick| cell(pick.cost_per_million_tokens.map(rounded))));
    let reason =
        |plan: &Plan| Some(format!("{} ({}). {}", plan_name(plan), plan.origin, plan.serving_advice.as_ref()?.reason));
    [table.table.into(), Block::List(plans.iter().filter_map(reason).collect())]
}

/// For the token count of each plan's advice number `index`.
fn layers(plans: &[Plan], index: usize) -> Table {
    let of = |figure: fn(&Row) -> String| {
        move |plan: &Plan| {
            let advice = &plan.advice[index];
            cell(
                plan.rows
                    .iter()
                    .find(|row| (row.tokens, Some(row.ep)) == (advice.tokens, advice.recommended_ep))
                    .map(figure),
            )
        }
    };
    Table::of(plans)
        .column("", plan_name)
        .column("Rates", |plan| plan.origin)
        .column("r*", |plan| rounded(plan.r_star))
        .column("EP", |plan| plan.advice[index].recommended_ep.map_or("none".into(), |ep| ep.to_string()))
        .column("Layer µs", of(|row| rounded(row.times.layer_us.0)))
        .column("Slowest", of(|row| row.times.bottleneck.to_string()))
        .table
}
