//! What the flags of `rstar report` ask of a page, and where the page lies among others.

use crate::plan::overrides::MachineOverrides;
use crate::record::result::RESULT_FILE;
use crate::report::href::Href;
use crate::result::choice::Question;
use crate::spec::commit::commit;

pub const REPORT: &str = "report";
pub const INDEX: &str = "index";
pub const METHOD: &str = "method";

#[derive(Clone, Copy, Default)]
pub struct PageOptions<'a> {
    pub question: Question<'a>,
    /// What `--model` calls the question's model.
    pub model_name: Option<&'a str>,
    pub machine: MachineOverrides,
    /// Whether to write only HTML, with only the charts that the answer rests on.
    pub is_compact: bool,
}

/// The files that a report links to.
pub struct Neighbours {
    /// The way to the result's folder, and the result's name in it.
    pub to_data: &'static str,
    pub data: String,
    /// The way to the folder of the index, if there is one. The method lies beside the index, or else beside the report.
    pub to_index: Option<&'static str>,
    /// The result's other reports, each with the position of its fit.
    pub others: Vec<(usize, Href)>,
}

impl Default for Neighbours {
    fn default() -> Self {
        Self { to_data: "", data: RESULT_FILE.into(), to_index: None, others: Vec::new() }
    }
}

pub fn page_in(folder: &str, name: &str) -> Href {
    Href::new(&format!("{folder}{name}.html"))
}

pub fn build() -> String {
    let commit = commit().map_or("built outside a checkout".into(), |commit| format!("commit {commit}"));
    format!("rstar {}, {commit}", env!("CARGO_PKG_VERSION"))
}

pub fn footer() -> String {
    format!("Drawn by {}.", build())
}
