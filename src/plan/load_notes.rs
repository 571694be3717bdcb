//! What a plan says of its expert load, its placement and its steps.

use std::collections::BTreeSet;

use super::balance::eplb::Hierarchy;
use super::balance::{Balance, Redundant};
use super::outcome::Row;
use super::planner::Planner;
use super::throughput::outcome::StepModel;
use crate::spec::expert_load::{ExpertLoad, LayerLoad};
use crate::spec::units::{Bytes, rounded};

/// A fit that misses an observed step by more than this share gets a word of doubt.
const POOR_FIT: f64 = 0.1;

fn named(eps: impl Iterator<Item = u32>) -> Option<String> {
    BTreeSet::from_iter(eps).iter().map(|ep| format!("EP{ep}")).reduce(|list, next| format!("{list}, {next}"))
}

impl Planner {
    pub(super) fn load_notes(&self, rows: &[Row]) -> Vec<String> {
        let mut notes = Vec::from_iter(self.load.iter().map(|load| self.skew_note(load)));
        notes.extend(
            self.lb.map(|lb| {
                format!("The busiest GPU gets {lb} × the mean, as --lb says, or all rows where that is less.")
            }),
        );
        let hierarchical = named(rows.iter().map(|row| row.ep).filter(|&ep| self.hierarchy(ep) != Hierarchy::GLOBAL));
        notes.extend(self.load.as_ref().map(|_| match (self.balance, hierarchical) {
            (Balance::None, _) => "Experts are placed in order; --balance places them by their load.".into(),
            (Balance::Eplb, None) => "Experts are placed by EPLB, in its global form.".into(),
            (Balance::Eplb, Some(eps)) => format!(
                "Experts are placed by EPLB, which at {eps} keeps each group of experts on one node; --groups 1 makes it \
                 global. The traffic that this saves is counted only where a token crosses to a node once."
            ),
            (Balance::Time, eps) => format!(
                "Experts are placed for the least predicted time at each token count{}.",
                if eps.is_some() { ", with no group of experts kept on one node" } else { "" }
            ),
        }));
        if self.load.is_some() && self.balance != Balance::None && self.placed_from.is_none() {
            let note = "The placement is judged on the load that it was made from, which flatters it; --placed-from \
                        makes it from another.";
            notes.push(note.into());
        }
        notes.extend(self.twin_note(rows));
        if let Redundant::AtLeast(asked) = self.redundant {
            let others = named(rows.iter().filter(|row| row.redundant != asked).map(|row| row.ep));
            notes.extend(
                others.map(|eps| {
                    format!("All GPUs have as many slots, so the redundant experts are not {asked} at {eps}.")
                }),
            );
        }
        notes
    }

    /// With many spare slots on few GPUs, EPLB can park them on hot experts, where `time` must read more cold ones.
    fn twin_note(&self, rows: &[Row]) -> Option<String> {
        let is_compared = self.balance == Balance::Time && self.placed_from.is_none();
        let mut eplb = is_compared.then(|| Self { balance: Balance::Eplb, ..self.clone() })?;
        let losses = rows.iter().filter(|row| row.redundant > 0).map(|row| {
            eplb.redundant = Redundant::AtLeast(row.redundant);
            (row.ep, row.times.layer_us / eplb.row(row.tokens, row.ep, Bytes(0)).times.layer_us - 1.0)
        });
        let losses = Vec::from_iter(losses.filter(|&(_, loss)| loss > 1e-9));
        Some(format!(
            "At {} a layer takes up to {}% longer than under EPLB, which puts an expert on one GPU twice. Fewer \
             redundant experts may be faster than either.",
            named(losses.iter().map(|loss| loss.0))?,
            rounded(100.0 * losses.iter().map(|loss| loss.1).fold(0.0, f64::max))
        ))
    }

    fn skew_note(&self, load: &ExpertLoad) -> String {
        let (model, layers) = (&self.model, load.layers.len());
        let hottest = Vec::from_iter(load.layers.values().map(LayerLoad::hottest));
        let of_model = model.moe_layers.filter(|&count| count as usize > layers && self.hot == 1.0);
        let sample =
            of_model.map(|count| format!(" The load has {layers} of the {count} MoE layers, which stand for all."));
        format!(
            "A layer's hottest expert gets {} × the mean, on average. Each layer takes as long as its slowest GPU. Loads \
             are means over time, so single steps are less even.{}",
            rounded(hottest.iter().sum::<f64>() / layers as f64),
            sample.unwrap_or_default()
        )
    }
}

pub(super) fn step_notes(step: &StepModel) -> Vec<String> {
    let (fixed, per_request, layers) = (rounded(step.rest_us.0), rounded(step.rest_per_request_us.0), step.moe_layers);
    let sum = format!("A step is {layers} MoE layers, and {fixed} µs plus {per_request} µs a request for all else");
    let mut notes = vec![match step.largest_residual() {
        _ if !step.counts_rest => "Only the MoE layers are counted, so a deployment gets fewer tokens a second; \
                                   --rest-us and --rest-per-request-us, or --observed, add attention and all else."
            .into(),
        None => format!("{sum}."),
        Some(residual) => format!(
            "{sum}, which fits the {} observed steps within {:.1}%{}. They are taken to have this plan's load and balancing.",
            step.observed.len(),
            100.0 * residual,
            if residual > POOR_FIT { ": too loosely to rely on" } else { "" }
        ),
    }];
    notes.push(match step.kv_bytes_per_request {
        Some(bytes) => format!("Each request's {bytes} of KV cache must fit beside the experts, outside the reserve."),
        None => "The KV cache does not limit the requests; --kv-gb-per-request makes it do so.".into(),
    });
    notes
}
