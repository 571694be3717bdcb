//! What a report says: the answer first, then the evidence.

mod answer;
mod curve;
mod explorer;
pub mod index;
mod kernels;
mod links;
mod planning;
mod provenance;
mod sensors;
mod step_charts;
mod wording;

use std::io;

use self::planning::Planning;
use super::document::Document;
use crate::plan::profile::Wanted;
use crate::record::stored::Stored;
use crate::spec::model::Model;

#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// Which fit leads the report.
    pub wanted: Wanted<'a>,
    /// The model to choose an EP for.
    pub model: Option<&'a Model>,
}

pub fn report(stored: &Stored, options: Options) -> io::Result<Document> {
    let findings = stored.findings();
    let headline = options.wanted.headline(&findings);
    let planning = headline.and_then(|headline| Planning::new(stored, headline, options.model));
    let subtitle = headline.map_or(wording::capital(stored.origin()), wording::subtitle);

    let mut page = answer::first_screen(stored, headline, planning.as_ref());
    if let Some(headline) = headline {
        page.add("The curve", curve::blocks(stored, headline, &subtitle)?);
        page.add("Kernels", kernels::blocks(stored, &findings, headline)?);
    }
    if let Some(planning) = &planning {
        page.add("Which EP to take", planning.blocks(stored)?);
    }
    page.add("Links", links::blocks(stored)?);
    if let Some(result) = stored.as_run() {
        page.add("Clock, power and GPUs", sensors::blocks(&result.measurement, &subtitle)?);
    }
    page.add("Where the data comes from", provenance::blocks(stored));
    Ok(page)
}
