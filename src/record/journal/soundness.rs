//! What a journal must satisfy to be replayed, where no run's own setup vouches for it.

use serde_json::json;

use super::Entry;
use crate::record::setup::Setup;
use crate::record::soundness::check_figures;
use crate::spec::document::{Document, Flaw, within};
use crate::spec::units::Micros;

/// The journal names the line itself, and an empty document adds none.
fn describe(flaw: Flaw) -> String {
    Document::json("{}").map_or_else(|error| error, |document| document.error(flaw)).to_string()
}

pub fn check_setup(setup: &Setup) -> Result<(), String> {
    setup.model.validate().map_err(|error| error.to_string())?;
    let mut tiles = setup.kernels.iter().flat_map(|kernel| &kernel.tiles);
    let checked = check_figures(&json!(setup)).and_then(|()| setup.config.validate());
    checked.and_then(|()| tiles.try_for_each(|tile| within("tokens", tile.tokens, 1..=1 << 20))).map_err(describe)?;
    if setup.kernels.is_empty() { Err("it names no kernel".into()) } else { Ok(()) }
}

pub fn check_entry(entry: &Entry) -> Result<(), String> {
    let times = match entry {
        Entry::Visit(visit) => Some(&visit.samples.times_us),
        Entry::Probe { timed: Some((_, samples)), .. } => Some(&samples.times_us),
        Entry::LinkVisit(visit) => Some(&visit.times_us),
        _ => None,
    };
    if times.is_some_and(|times| times.is_empty() || times.iter().any(|&time| time <= Micros(0.0))) {
        return Err("`times_us` has no samples, or one that is not above 0".into());
    }
    check_figures(&json!(entry)).map_err(describe)
}
