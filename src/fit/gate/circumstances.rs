//! What differs between two results beside their timings.

use std::collections::{BTreeMap, BTreeSet};

use crate::record::gate::Difference;
use crate::record::result::Measurement;
use crate::record::stored::Stored;

/// Each circumstance, with every value that a result has for it.
#[derive(Default)]
struct Facts(BTreeMap<String, BTreeSet<String>>);

impl Facts {
    fn add(&mut self, what: &str, value: Option<impl ToString>) {
        self.0.entry(what.into()).or_default().extend(value.map(|value| value.to_string()));
    }

    /// The circumstances that both have, and whose values `differ`.
    fn against(&self, new: &Self, differ: fn(&BTreeSet<String>, &BTreeSet<String>) -> bool) -> Vec<Difference> {
        let text = |values: &BTreeSet<String>| match values.len() {
            0 => "unknown".into(),
            1..=3 => Vec::from_iter(values.iter().cloned()).join("; "),
            count => format!("{count} different ones"),
        };
        let difference = |(what, before): (&String, _)| {
            let after = new.0.get(what).filter(|after| differ(before, after))?;
            Some(Difference { what: what.clone(), base: text(before), new: text(after) })
        };
        self.0.iter().filter_map(difference).collect()
    }
}

/// The differences that make a comparison meaningless: what the two results have no value in common for.
pub fn mismatches(base: &Stored, new: &Stored) -> Vec<Difference> {
    subject(base).against(&subject(new), BTreeSet::is_disjoint)
}

/// The differences that may explain a verdict.
pub fn changes(base: &Stored, new: &Stored) -> Vec<Difference> {
    let mut changes = environment(base).against(&environment(new), |before, after| before != after);
    if let Some((before, after)) = base.as_run().zip(new.as_run()) {
        let (before, after) = (&before.measurement.setup, &after.measurement.setup);
        let [one, other] = [before, after].map(|setup| setup.device.gpu.as_ref().map(|gpu| &gpu.uuid));
        // A published result has no serial, and a comparison prints none.
        let is_other_card = one.zip(other).is_some_and(|(a, b)| a != b && !a.is_empty() && !b.is_empty());
        let unnamed = [("card", is_other_card), ("bench config", before.config != after.config)];
        let differs = |what: &str| Difference { what: what.into(), base: "one".into(), new: "another".into() };
        changes.extend(unnamed.into_iter().filter(|(_, has_changed)| *has_changed).map(|(what, _)| differs(what)));
    }
    changes
}

fn subject(stored: &Stored) -> Facts {
    let mut facts = Facts::default();
    facts.add("origin", Some(stored.origin()));
    stored.link_findings().iter().for_each(|found| facts.add("GPU", Some(found.device)));
    for finding in stored.findings() {
        let model = finding.model;
        let gate = if model.matrices == 2 { ", no gate" } else { "" };
        let shape = format!("{}x{}, {} of {}{gate}", model.hidden, model.intermediate, model.top_k, model.experts);
        facts.add("GPU", Some(finding.device));
        facts.add("model", Some(shape));
        facts.add("precision", Some(finding.fit.precision));
        finding.fit.series.iter().for_each(|series| facts.add("power regime", Some(series.regime)));
    }
    // Slices of one GPU, and hosts with one kind of CPU, may share a name.
    stored.as_run().iter().for_each(|run| facts.add("SMs or threads", Some(run.measurement.setup.device.processors)));
    facts
}

fn environment(stored: &Stored) -> Facts {
    let mut facts = Facts::default();
    match stored {
        Stored::Run(result) => describe_run(&result.measurement, &mut facts),
        Stored::Imported(result) => {
            let curves = result.tables.curves.iter().map(|curve| &curve.source);
            for source in curves.chain(result.links.iter().map(|link| &link.source)) {
                facts.add("framework", source.version.as_ref());
            }
        }
    }
    facts
}

fn describe_run(Measurement { setup, communication, .. }: &Measurement, facts: &mut Facts) {
    if let Some(gpu) = &setup.device.gpu {
        facts.add("driver", gpu.driver.as_ref());
        facts.add("CUDA of the driver", Some(&gpu.cuda));
        facts.add("power limit", gpu.power_limit_w.map(|watts| format!("{watts} W")));
        facts.add("highest clock", Some(gpu.max_clock_mhz));
        facts.add("memory clock × bus width", Some(gpu.memory_tbps));
    }
    setup.kernels.iter().for_each(|kernel| facts.add(&format!("{} kernel", kernel.name), Some(&kernel.version)));
    facts.add("rstar", Some(&setup.build.rstar));
    facts.add("rstar's commit", setup.build.commit.as_ref());
    facts.add("nvcc", setup.build.nvcc.as_ref());
    facts.add("NCCL", communication.as_ref().and_then(|found| found.roster.nccl.as_ref()));
    facts.add("GPUs in the links", Some(communication.as_ref().map_or(0, |found| found.roster.ranks.len())));
}
