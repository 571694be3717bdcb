//! Which EP to take, by the same model and defaults as `rstar plan`.

use std::io;

use super::wording::{capital, cell, short_device};
use super::{explorer, step_charts};
use crate::fit::finding::Finding;
use crate::plan::advice::{phase, rows_text};
use crate::plan::machine::Machine;
use crate::plan::outcome::{Advice, Basis, Plan, Row};
use crate::plan::planner::Planner;
use crate::plan::profile::Profile;
use crate::plan::profile_file::whole_model;
use crate::record::stored::Stored;
use crate::report::document::Block;
use crate::report::list;
use crate::spec::model::{DEFAULT_MODEL, Model};
use crate::spec::threshold::PREFILL_TOKENS;
use crate::spec::units::{Gbps, rounded};

/// A 400 Gb/s NIC for each GPU. rstar does not measure it.
const USUAL_NIC: Gbps = Gbps(50.0);

pub struct Planning {
    pub planner: Planner,
    pub plan: Plan,
}

/// One way in which the GPUs may be connected.
pub struct Network {
    /// For file names.
    pub key: &'static str,
    pub name: String,
    pub planner: Planner,
}

impl Planning {
    /// `None` where the GPU's peaks or its link are not known.
    pub fn new(stored: &Stored, headline: &Finding, model: Option<&Model>) -> Option<Self> {
        let model = model.or(whole_model(stored)).cloned().or_else(|| Model::find(DEFAULT_MODEL).ok())?;
        let precision = headline.fit.precision;
        let mut planner = Planner::new(model, precision, Machine::of(headline.datasheet?, precision).ok()?);
        planner.profile = Profile::of(headline).map(|profile| profile.with_links_of(stored));
        if let Some(result) = stored.as_run() {
            planner.tokens = vec![PREFILL_TOKENS, result.measurement.setup.config.decode_tokens];
        }
        // Advice that only a larger NVLink domain than the machine's could follow is of no use.
        let is_confined = planner.profile.as_ref().is_some_and(|profile| profile.domain.is_some());
        let is_guessed = !is_confined && planner.machine.usual_domain.is_some();
        let pick = |advice: &Advice| if is_guessed { advice.usual_domain_ep } else { advice.recommended_ep };
        if (is_confined || is_guessed) && planner.plan().ok()?.advice.iter().all(|advice| pick(advice).is_none()) {
            planner.machine.nic_gbps = Some(USUAL_NIC);
        }
        Some(Self { plan: planner.plan().ok()?, planner })
    }

    /// What the advice rests on, in a sentence.
    pub fn basis(&self) -> String {
        let model = &self.plan.model.name;
        let rates = match (&self.plan.profile, self.plan.scaled) {
            (None, _) => "from the datasheet alone, since there is no r*",
            (Some(_), true) => "whose experts have another shape and are given this kernel's rates",
            (Some(_), false) => "from this curve",
        };
        let nic = |nic| format!(" It does not fit in one NVLink domain, so NICs of {nic} are assumed beyond it.");
        format!("For {model}, {rates}.{}", cell(self.planner.machine.nic_gbps.map(nic)))
    }

    pub fn subtitle(&self, basis: Basis) -> String {
        let Plan { model, machine, precision, .. } = &self.plan;
        format!("{} rates: {} on {}, {precision}", capital(basis), model.name, short_device(&machine.name))
    }

    /// Every power of two that the model's experts allow, up to 128.
    pub fn eps(&self) -> Vec<u32> {
        (1..=7).map(|power| 1 << power).filter(|&ep| ep <= self.plan.model.experts).collect()
    }

    /// One NVLink domain, and the GPU's usual domains joined by NICs.
    pub fn networks(&self) -> [Network; 2] {
        let with = |domain, nic_gbps| {
            let machine = Machine { domain: Some(domain), nic_gbps, ..self.planner.machine.clone() };
            Planner { machine, eps: self.eps(), ..self.planner.clone() }
        };
        let machine = &self.plan.machine;
        let domain = machine.domain.filter(|_| machine.nic_gbps.is_some()).or(machine.usual_domain).unwrap_or(8);
        [
            Network { key: "nvlink", name: "all on NVLink".into(), planner: with(u32::MAX, None) },
            Network {
                key: "nic",
                name: format!("{:.0} GB/s NIC beyond {domain} GPUs", USUAL_NIC.0),
                planner: with(domain, Some(USUAL_NIC)),
            },
        ]
    }

    pub fn blocks(&self, stored: &Stored) -> io::Result<Vec<Block>> {
        let mut blocks = Vec::from_iter(explorer::data(self).map(Block::Explorer));
        blocks.extend(self.plan.advice.iter().rev().map(|advice| self.steps(advice)));
        blocks.push(Block::figures(step_charts::all(self, stored), &self.subtitle(self.plan.origin))?);
        let not_timed = format!("No time here includes {}.", list(&self.plan.not_timed));
        blocks.push(Block::Text("These times come from a model of one MoE layer on the busiest GPU. The flags below are those of rstar plan.".into()));
        blocks.push(Block::List(self.plan.notes.iter().cloned().chain([not_timed]).collect()));
        Ok(blocks)
    }

    fn steps(&self, advice: &Advice) -> Block {
        let row = |row: &Row| {
            let times = &row.times;
            let verdict = match (row.fits, row.reachable) {
                (Some(false), _) => "does not fit",
                (_, false) => "beyond the domain",
                _ if advice.recommended_ep == Some(row.ep) => "take",
                _ => "",
            };
            vec![
                format!("EP{}{}", row.ep, if verdict.is_empty() { String::new() } else { format!(": {verdict}") }),
                rows_text(row.rows_per_expert),
                rounded(times.compute_us.0),
                rounded(times.weight_read_us.0),
                cell((times.comm_basis != Basis::InKernel).then(|| rounded(times.comm_us.0))),
                rounded(times.layer_us.0),
                cell(self.plan.profile.as_ref().map(|_| rounded(row.peak.layer_us.0))),
                times.bottleneck.to_string(),
                crate::report::plan::basis(times),
            ]
        };
        let phase = phase(advice.tokens);
        let header =
            [&phase, "Rows", "Compute µs", "Weights µs", "Comm µs", "Layer µs", "At peak µs", "Slowest", "From"];
        Block::table(&header, self.plan.rows.iter().filter(|row| row.tokens == advice.tokens).map(row))
    }
}
