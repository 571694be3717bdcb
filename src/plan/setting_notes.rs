//! What a plan says of its precision and its network.

use std::collections::BTreeSet;

use super::communication::Interconnect;
use super::outcome::Row;
use super::planner::Planner;
use super::profile::Profile;
use super::serving::Collective;
use super::traffic::GroupTraffic;
use crate::spec::precision::Precision;
use crate::spec::traffic::Copies;

impl Planner {
    /// Where the plan is not at the checkpoint's own format: what it is at, and why.
    pub(super) fn precision_note(&self) -> Option<String> {
        let (model, planned) = (&self.model, self.precision);
        let (own, cause) = match (&model.foreign_format, model.precision) {
            (Some(foreign), _) => (foreign.clone(), ", which is none of rstar's formats, so".into()),
            (None, Some(own)) if own == planned => return None,
            (None, Some(own)) if self.machine.lacks.contains(&own) => {
                (own.to_string(), format!(", which {} lacks, so", self.machine.name))
            }
            (None, Some(own)) if self.profile.is_some() => (own.to_string(), ", which is not the profile's, so".into()),
            (None, Some(own)) => (own.to_string(), ", and".into()),
            (None, None) if self.profile.is_some() => return None,
            (None, None) => {
                return Some(format!(
                    "The model names no precision, so check that it is {planned}; --precision sets it."
                ));
            }
        };
        Some(format!("The checkpoint is {own}{cause} {planned} is planned in its place."))
    }

    pub(super) fn topology_note(&self) -> String {
        let machine = &self.machine;
        let domain = machine.domain.unwrap_or_default();
        match machine.nic_gbps {
            nic if machine.has_fitted_network => {
                let nic = nic.map(|nic| format!(", and never less than a NIC of {nic} needs"));
                format!(
                    "Groups beyond an NVLink domain of {domain} take the time of the links that were fitted across \
                     nodes{}. No group within it uses those links.",
                    nic.unwrap_or_default()
                )
            }
            Some(nic) => format!(
                "Tokens that leave an NVLink domain of {domain} take the NIC, at {nic} for each GPU; --domain and \
                 --nic-gbps describe another machine."
            ),
            None if !machine.has_link() => "No link is known, so the GPU serves alone; --link-gbps gives one.".into(),
            None => format!(
                "Only groups within the NVLink domain of {domain} are recommended; larger ones are timed as if on \
                 NVLink. --domain and --nic-gbps describe a larger machine."
            ),
        }
    }

    pub(super) fn traffic_notes(&self, rows: &[Row]) -> impl Iterator<Item = String> {
        let is_per_node =
            |row: &Row| GroupTraffic::of(self, self.step(row.tokens, row.ep, row.redundant)).copies == Copies::PerNode;
        let copies = match self.copies {
            _ if self.exchange == Collective::AllGather => {
                Some("Tokens are all-gathered and reduce-scattered, so each goes to every other GPU.")
            }
            Copies::PerNode => Some("A token crosses the NIC once for each NVLink domain, and reaches each GPU once."),
            Copies::PerGpu => Some("A token is sent once to each GPU, however many of its experts are there."),
            Copies::Usual if rows.iter().any(is_per_node) => Some(
                "In a prefill across NVLink domains, a token crosses the NIC once for each. Otherwise it is sent once to \
                 each expert; --dedup changes both.",
            ),
            Copies::Usual | Copies::PerExpert => None,
        };
        let is_narrower =
            self.precision == Precision::Bf16 && !Interconnect::of(self).dispatches_bf16 && self.dispatch.is_none();
        let dispatch = is_narrower.then_some("Dispatch stays FP8, as in the checkpoint; --dispatch bf16 changes that.");
        let pcie =
            self.machine.is_on_pcie.then_some("This GPU has no NVLink: what is said of NVLink holds for its PCIe.");
        [copies, dispatch, pcie].into_iter().flatten().map(String::from)
    }

    /// `None` for a plan from the peaks alone.
    pub(super) fn link_note(&self, rows: &[Row]) -> Option<String> {
        let joined = |names: BTreeSet<&str>| Vec::from_iter(names).join(" and ");
        let kernels = joined(rows.iter().filter_map(|row| row.times.link_kernel.as_deref()).collect());
        if kernels.is_empty() && self.profile.as_ref().is_some_and(Profile::includes_links) {
            let note =
                "The kernel's time includes dispatch and combine over NVLink, so no link time is added for them.";
            return Some(note.into());
        }
        let Some(links) = self.fitted_links() else {
            let note = "The profile has no links, so communication has no fixed cost and runs at the peak; --links \
                        adds a result that has them.";
            return self.profile.is_some().then(|| note.into());
        };
        let devices = joined(links.pairs.iter().map(|pair| pair.device.as_deref().unwrap_or("a GPU")).collect());
        let other = match &self.profile {
            Some(profile) if devices != profile.device => ", which is not the profile's GPU",
            None if devices != self.machine.name => ", which is not the GPU planned for",
            _ => "",
        };
        let kernels = if kernels.is_empty() { "no row uses them".into() } else { kernels };
        let hiding = links.hidden.first().filter(|_| rows.iter().any(|row| row.times.hidden_share.is_some()));
        let hiding = hiding.map(|timed| {
            format!(" As much of their time is hidden as {} hid in that run; --overlap hides all.", timed.kernel)
        });
        Some(format!("Links are {} ({kernels}), from {devices}{other}.{}", links.origin, hiding.unwrap_or_default()))
    }
}
