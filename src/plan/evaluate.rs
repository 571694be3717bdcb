//! Checks a planner's inputs, and puts its plan together.

use super::balance::Balance;
use super::communication::Interconnect;
use super::load_notes::step_notes;
use super::outcome::Plan;
use super::planner::Planner;
use super::serving::Collective;
use crate::record::SCHEMA;
use crate::record::fit::TimingScope;
use crate::spec::expert_load::{ExpertLoad, LayerLoad};
use crate::spec::input::InputError;
use crate::spec::model::Model;
use crate::spec::units::Bytes;

const USUAL_EPS: [u32; 8] = [1, 2, 4, 8, 16, 32, 64, 128];
/// A rack is handed out in trays of this many GPUs.
const TRAY: u32 = 4;
/// Counts that were rounded may exceed what is possible by this factor.
const ROUNDED_COUNTS: f64 = 1.001;

impl Planner {
    /// Times one layer at each token count and EP size, and picks an EP for each token count.
    pub fn plan(&self) -> Result<Plan, InputError> {
        self.settled()?.answer()
    }

    /// Checked, and with what follows from the inputs filled in.
    pub(super) fn settled(&self) -> Result<Self, InputError> {
        let mut settled = Self { machine: self.machine.resolved(self.fitted_links())?, ..self.clone() };
        settled.validate()?;
        if settled.load.is_none() && self.balance != Balance::None {
            settled.load = Some(ExpertLoad::of_layer(LayerLoad::hot(self.model.experts, self.hot)));
        }
        Ok(settled)
    }

    fn answer(&self) -> Result<Plan, InputError> {
        let Self { model, precision, machine, profile, exchange, routing, overlap, balance, .. } = self.clone();
        let eps = self.candidates();
        let step = self.demand.as_ref().map(|demand| self.step_model(demand)).transpose()?;
        let served = self.demand.as_ref().zip(step.as_ref());
        let (serving, mut rows) = served.map(|(demand, step)| self.serve(demand, step, &eps)).unwrap_or_default();
        let serving_advice = served.map(|(demand, step)| self.advise_serving(&serving, demand.target_tps, step));
        if self.tokens.is_empty() {
            rows.sort_by_key(|row| row.tokens);
        } else {
            let distinct =
                self.tokens.iter().enumerate().filter(|(index, count)| !self.tokens[..*index].contains(count));
            rows =
                distinct.flat_map(|(_, &tokens)| eps.iter().map(move |&ep| self.row(tokens, ep, Bytes(0)))).collect();
        }
        let advice =
            rows.chunks(eps.len()).map(|same_tokens| self.advise(same_tokens[0].tokens, same_tokens)).collect();
        let [dispatch_bytes, combine_bytes] = Interconnect::of(self).copy_bytes();
        Ok(Plan {
            schema: SCHEMA,
            origin: self.origin(),
            scaled: profile.as_ref().is_some_and(|profile| !profile.predictor.has_expert_of(&model)),
            r_star: self.r_star(),
            r_star_formula: machine.peak.threshold(precision),
            r_star_formula_with_activations: machine.peak.threshold_with_activations(precision, &model),
            r_star_formula_with_fused_activations: machine.peak.threshold_with_fused_activations(precision, &model),
            dispatch_bytes,
            combine_bytes,
            budget_bytes: machine.budget(),
            not_timed: self.not_timed(),
            caveats: self.caveats(),
            notes: step.iter().flat_map(step_notes).chain(self.notes(&rows)).collect(),
            is_serving_only: self.tokens.is_empty(),
            model,
            precision,
            machine,
            profile,
            exchange,
            routing,
            overlap,
            rows,
            advice,
            balance,
            has_load: self.load.is_some(),
            serving,
            serving_advice,
            step,
        })
    }

    fn candidates(&self) -> Vec<u32> {
        let experts = self.model.experts;
        let mut eps = match self.machine.gpus {
            _ if !self.eps.is_empty() => self.eps.clone(),
            _ if !self.machine.has_link() => vec![1],
            Some(gpus) => {
                (1..=gpus.min(experts)).filter(|&ep| experts.is_multiple_of(ep) || self.fills(gpus, ep)).collect()
            }
            None => USUAL_EPS.map(|ep| ep.min(experts)).to_vec(),
        };
        eps.sort_unstable();
        eps.dedup();
        eps
    }

    /// Whether groups of `ep` use all of `gpus`, or all of an NVLink domain within them, in whole trays.
    fn fills(&self, gpus: u32, ep: u32) -> bool {
        let domain = self.machine.domain.filter(|&domain| domain <= gpus);
        domain.into_iter().chain([gpus]).any(|whole| ep.is_multiple_of(TRAY) && whole.is_multiple_of(ep))
    }

    fn validate(&self) -> Result<(), InputError> {
        self.model.validate()?;
        let Model { experts, top_k, .. } = self.model;
        // At this load an expert gets every token.
        let hottest = f64::from(experts) / f64::from(top_k);
        let cause = if self.tokens.is_empty() && self.demand.is_none() || self.tokens.contains(&0) {
            "give at least one token count, and only counts above 0".into()
        } else if let Some(ep) = self.eps.iter().find(|ep| !(1..=experts).contains(ep)) {
            format!("{experts} experts cannot be spread over {ep} GPUs; give an EP from 1 to {experts}")
        } else if self.eps.iter().any(|&ep| ep > 1) && !self.machine.has_link() {
            format!("{} has no link speed, so only EP1 can be planned; give one with --link-gbps", self.machine.name)
        } else if !(1.0..=hottest).contains(&self.hot) {
            format!(
                "with top {top_k} of {experts}, a hot expert gets from 1 to {hottest} times the mean, not {:?}",
                self.hot
            )
        } else if let Some(found) =
            self.load.as_ref().map(ExpertLoad::hottest).filter(|&found| found > ROUNDED_COUNTS * hottest)
        {
            format!(
                "with top {top_k} of {experts}, no expert can get over {hottest:.1} times the mean, and the load has one at \
                 {found:.1}; check that it is this model's, and holds every expert's count"
            )
        } else if let Some((load, other)) = self.load.as_ref().zip(self.placed_from.as_ref())
            && !load.layers.keys().eq(other.layers.keys())
        {
            "the load and the one that it is placed from do not have the same layers".into()
        } else if let Some(profile) = self.profile.as_ref().filter(|profile| profile.fit.precision != self.precision) {
            format!(
                "the profile timed {}, and its rates do not carry over to {}",
                profile.fit.precision, self.precision
            )
        } else if self.exchange == Collective::AllGather
            && self.profile.iter().any(|profile| profile.timed_scope == TimingScope::Fused)
        {
            "the profile's kernel does its own all-to-all, so it cannot follow an all-gather; plan an all-to-all".into()
        } else {
            return Ok(());
        };
        Err(InputError(cause))
    }
}
