//! What a plan assumed, and what it leaves out.

use super::advice::rows_text;
use super::basis::Basis;
use super::outcome::Row;
use super::planner::Planner;
use super::predict::broken::BrokenSeries;
use super::profile::Profile;
use super::serving::{Collective, TokenRouting};
use crate::record::fit::TimingScope;
use crate::spec::units::rounded;

/// A note names no more curves or series than this. The JSON has them all.
const MOST_NAMED: usize = 6;

impl Planner {
    pub(super) fn not_timed(&self) -> Vec<String> {
        let own: &[&str] = match self.profile.as_ref().map(|profile| profile.timed_scope) {
            None => &["fixed costs", "activation traffic", "routing", "permutation", "the activation function"],
            Some(TimingScope::Gemm) => &["routing", "permutation", "the activation function", "quantisation"],
            Some(TimingScope::Layer) => &["the router's GEMM"],
            Some(TimingScope::Dispatched | TimingScope::Fused) => &["routing"],
            Some(TimingScope::Unknown) => &["whatever the table did not time"],
        };
        own.iter().chain(&["attention and dense layers"]).map(|&work| work.to_owned()).collect()
    }

    pub(super) fn notes(&self, rows: &[Row]) -> Vec<String> {
        let (model, machine) = (&self.model, &self.machine);
        let mut notes = Vec::from_iter(self.precision_note());
        notes.extend(self.caveats().into_iter().map(|caveat| caveat.text));
        notes.extend(self.profile.iter().flat_map(|profile| self.profile_notes(profile, rows)));
        notes.extend(self.link_note(rows));
        notes.push(self.topology_note());
        if model.moe_layers.is_none() {
            notes.push("Memory is not checked: the model's config has no `num_hidden_layers`.".into());
        } else if machine.memory_bytes.is_none() {
            notes.push("Memory is not checked; give one GPU's with --memory-gb.".into());
        }
        notes.extend(self.traffic_notes(rows));
        notes.extend(self.load_notes(rows));
        let is_uneven = |row: &&Row| self.load.is_none() && !(model.experts + row.redundant).is_multiple_of(row.ep);
        if let Some(Row { ep, experts_per_gpu, .. }) = rows.iter().find(is_uneven) {
            notes.push(format!(
                "EP{ep} does not divide {} experts, so the busiest GPU holds {experts_per_gpu}, and the layer waits for it.",
                model.experts
            ));
        }
        if self.routing == TokenRouting::Random {
            notes.push(
                "Tokens draw their experts at random. Times are for the mean number of experts that get a row, and only \
                 their weights are read."
                    .into(),
            );
        } else if rows.iter().any(|row| row.touched_experts < f64::from(row.experts_per_gpu) - 1e-9) {
            notes.push(
                "Under one row per expert some experts are idle, and their weights are not read. --routing random \
                 leaves more of them idle."
                    .into(),
            );
        }
        notes
    }

    fn profile_notes(&self, profile: &Profile, rows: &[Row]) -> Vec<String> {
        let mut notes = Vec::from_iter(self.shape_note(profile));
        notes.extend(self.range_note(profile, rows));
        notes.extend(knee_note(profile));
        notes.extend(set_aside_notes(profile));
        notes.extend(self.exchange_note(profile));
        if !profile.predictor.has_several_eps() {
            notes.push(
                "The profile timed only one EP size, so it cannot tell the experts' time from costs that do not shrink \
                 with their number. No wider EP is picked; time a second size to compare them."
                    .into(),
            );
        }
        if self.model.shared_experts > 0.0 {
            notes.push("The shared experts were not timed; they are added at the achieved rates.".into());
        }
        notes
    }

    fn shape_note(&self, profile: &Profile) -> Option<String> {
        let own = self.model.expert_size();
        match profile.predictor.shapes {
            _ if profile.predictor.has_expert_of(&self.model) => None,
            1 => Some(format!(
                "Scaled: the profile timed {}, and this model's experts are {own}. The plan assumes the same achieved \
                 rates and fixed cost for both, and no range covers that assumption.",
                profile.model.expert_size()
            )),
            shapes => {
                Some(format!("Scaled: this model's experts are {own}, and are predicted from {shapes} other shapes."))
            }
        }
    }

    fn range_note(&self, profile: &Profile, rows: &[Row]) -> Option<String> {
        let predictor = &profile.predictor;
        let swept = predictor.swept(&predictor.size_of(&self.model));
        swept.filter(|_| rows.iter().any(|row| row.times.basis == Basis::Extrapolated)).map(|swept| {
            let [rows, experts] =
                [swept.rows_per_expert, swept.experts].map(|(low, high)| format!("{} to {}", rows_text(low), rows_text(high)));
            format!(
                "Extrapolated: the profile timed {rows} rows on {experts} experts, and a time outside that may miss its \
                 range."
            )
        })
    }

    fn exchange_note(&self, profile: &Profile) -> Option<String> {
        let note = match (self.exchange, profile.timed_scope) {
            (Collective::AllToAll, _) if profile.includes_group_routing && profile.predictor.has_several_eps() => {
                "The table timed one GPU routing all the group's tokens. Behind an all-to-all it routes only its own, so \
                 the fitted cost of the rest is taken off; --exchange allgather keeps it."
            }
            (Collective::AllGather, TimingScope::Gemm | TimingScope::Dispatched | TimingScope::Layer)
                if !profile.includes_group_routing =>
            {
                "After an all-gather each GPU routes and quantises all the group's tokens, which the profile did not time."
            }
            _ => return None,
        };
        Some(note.into())
    }
}

fn knee_note(profile: &Profile) -> Option<String> {
    let reasons = profile.fit.listed_reasons();
    let refusal = profile.fit.refusal()?;
    let bounds = [("at most", refusal.upper_bound), ("at least", refusal.lower_bound)];
    let bound =
        bounds.into_iter().find_map(|(side, bound)| Some(format!(" The kernel's own is {side} {}.", rounded(bound?))));
    let bound = bound.unwrap_or_default();
    Some(format!(
        "The profile has no r* ({reasons}). Times come from its timed points, and r* here is the formula's.{bound}"
    ))
}

fn set_aside_notes(profile: &Profile) -> impl Iterator<Item = String> {
    let series = |broken: &BrokenSeries| {
        format!("{} at EP{}, {:.1} × slower", broken.size.name(), rows_text(broken.ep), broken.slowdown)
    };
    let kinds = [
        ("Unsound timings", profile.untrusted.clone()),
        (
            "Broken series, which the kernel's other timings contradict,",
            profile.predictor.broken.iter().map(series).collect(),
        ),
    ];
    kinds.into_iter().filter(|(_, names)| !names.is_empty()).map(|(kind, mut names)| {
        if names.len() > MOST_NAMED {
            let more = names.split_off(MOST_NAMED).len();
            names.push(format!("and {more} more, which --json lists"));
        }
        format!("{kind} are not used: {}.", names.join("; "))
    })
}
