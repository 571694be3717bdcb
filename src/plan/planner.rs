//! The question that a plan answers.

use super::machine::Machine;
use super::outcome::{Basis, Plan};
use super::profile::Profile;
use crate::record::SCHEMA;
use crate::spec::input::InputError;
use crate::spec::model::Model;
use crate::spec::precision::Precision;
use crate::spec::threshold::{DECODE_TOKENS, PREFILL_TOKENS};
use crate::spec::traffic::{Copies, combine_bytes, dispatch_bytes};

const USUAL_EPS: [u32; 7] = [2, 4, 8, 16, 32, 64, 128];

/// A model, a machine and a load. Make one with [`Planner::new`], and change its fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Planner {
    /// The model to serve.
    pub model: Model,
    /// The format of its routed experts.
    pub precision: Precision,
    /// The GPUs to serve it on.
    pub machine: Machine,
    /// Tokens per GPU and step; 32,768 and 256 unless changed.
    pub tokens: Vec<u32>,
    /// The EP sizes to compare. If empty: 2, 4, … 128, or every divisor of the experts up to the machine's GPUs.
    pub eps: Vec<u32>,
    /// How often a token goes to a GPU that holds several of its experts.
    pub copies: Copies,
    /// One expert gets this many times the mean load.
    pub hot: f64,
    /// Fitted times, which then decide in place of the peaks.
    pub profile: Option<Profile>,
    /// With a profile, whether communication runs beside the experts. From peaks it always does.
    pub overlap: bool,
}

impl Planner {
    /// Prefill and decode under even routing, from the peaks.
    pub fn new(model: Model, precision: Precision, machine: Machine) -> Self {
        let (tokens, eps) = (vec![PREFILL_TOKENS, DECODE_TOKENS], Vec::new());
        Self {
            model,
            precision,
            machine,
            tokens,
            eps,
            copies: Copies::PerExpert,
            hot: 1.0,
            profile: None,
            overlap: false,
        }
    }

    /// Times one layer at each token count and EP size, and picks an EP for each token count.
    pub fn plan(&self) -> Result<Plan, InputError> {
        let mut settled = self.clone();
        settled.machine.domain = self.machine.domain.or(self.profile.as_ref().and_then(|profile| profile.domain));
        settled.validate()?;
        Ok(settled.answer())
    }

    fn answer(&self) -> Plan {
        let Self { model, precision, machine, profile, .. } = self.clone();
        let eps = self.candidates();
        let (mut rows, mut advice) = (Vec::new(), Vec::new());
        for (index, &tokens) in self.tokens.iter().enumerate() {
            if !self.tokens[..index].contains(&tokens) {
                let own: Vec<_> = eps.iter().map(|&ep| self.row(tokens, ep)).collect();
                advice.push(self.advise(tokens, &own));
                rows.extend(own);
            }
        }
        Plan {
            schema: SCHEMA,
            origin: self.origin(),
            scaled: profile.as_ref().is_some_and(|profile| !profile.model.has_expert_of(&model)),
            r_star: self.r_star(),
            r_star_formula: machine.peak.threshold(precision),
            r_star_formula_with_activations: machine.peak.threshold_with_activations(precision, &model),
            r_star_formula_with_fused_activations: machine.peak.threshold_with_fused_activations(precision, &model),
            dispatch_bytes: dispatch_bytes(&model),
            combine_bytes: combine_bytes(&model),
            budget_bytes: machine.budget(),
            not_timed: self.not_timed(),
            notes: self.notes(&rows),
            model,
            precision,
            machine,
            profile,
            rows,
            advice,
        }
    }

    pub(super) fn origin(&self) -> Basis {
        match &self.profile {
            Some(profile) if profile.is_emulated() => Basis::Emulated,
            Some(profile) => profile.origin,
            None => self.machine.peak_basis,
        }
    }

    pub(super) fn r_star(&self) -> f64 {
        self.profile.as_ref().map_or(self.machine.peak.threshold(self.precision), |profile| profile.r_star)
    }

    fn candidates(&self) -> Vec<u32> {
        let experts = self.model.experts;
        let mut eps = match self.machine.gpus {
            _ if !self.eps.is_empty() => self.eps.clone(),
            Some(gpus) => (1..=gpus.min(experts)).filter(|&ep| experts.is_multiple_of(ep)).collect(),
            None => USUAL_EPS.map(|ep| ep.min(experts)).to_vec(),
        };
        eps.sort_unstable();
        eps.dedup();
        eps
    }

    fn validate(&self) -> Result<(), InputError> {
        self.model.validate()?;
        self.machine.validate()?;
        let Model { experts, top_k, .. } = self.model;
        // At this load an expert gets every token.
        let hottest = f64::from(experts) / f64::from(top_k);
        let cause = if self.tokens.is_empty() || self.tokens.contains(&0) {
            "give at least one token count, and none of 0".into()
        } else if let Some(ep) = self.eps.iter().find(|ep| !(1..=experts).contains(ep)) {
            format!("{experts} experts cannot be spread over {ep} GPUs; give an EP from 1 to {experts}")
        } else if !(1.0..=hottest).contains(&self.hot) {
            format!(
                "with top {top_k} of {experts}, a hot expert gets from 1 to {hottest} times the mean, not {:?}",
                self.hot
            )
        } else if let Some(profile) = self.profile.as_ref().filter(|profile| profile.precision != self.precision) {
            format!("the profile is for {}, and rates do not carry over to {}", profile.precision, self.precision)
        } else {
            return Ok(());
        };
        Err(InputError(cause))
    }
}
