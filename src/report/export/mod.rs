//! A result in the formats that planners and CI dashboards read.

mod aiconfigurator;
mod dashboards;
mod infersim;
mod points;

use std::io;

use super::privacy::publishable;
use crate::fit::finding::Finding;
use crate::plan::profile::{Profile, Wanted};
use crate::plan::profile_file::ProfileFile;
use crate::record::result::Origin;
use crate::record::stored::Stored;
use crate::report::{PARTIAL, list};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// rstar's own JSON, which `rstar plan --profile` reads
    Profile,
    /// A systems YAML for NVIDIA's aiconfigurator
    Aiconfigurator,
    /// InferSim's grouped-GEMM CSV
    Infersim,
    /// One row for each point
    Csv,
    /// JSON for github-action-benchmark's customBiggerIsBetter
    GithubBenchmark,
    /// Bencher Metric Format
    Bencher,
}

pub struct Export {
    pub text: String,
    /// What the file cannot say for itself.
    pub notes: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    /// The result is of a kind that this format cannot hold.
    #[error("{0}")]
    Unsuitable(&'static str),
    /// The figures that the format needs were refused.
    #[error("it has no figure to export ({0}); `rstar fit` says why")]
    Refused(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Format {
    pub fn is_json(self) -> bool {
        matches!(self, Self::Profile | Self::GithubBenchmark | Self::Bencher)
    }
}

pub fn export(stored: &Stored, format: Format, wanted: Wanted) -> Result<Export, ExportError> {
    let stored = &publishable(stored)?;
    let findings = stored.findings();
    let headline = || wanted.headline(&findings).ok_or(ExportError::Unsuitable("it times no experts, only links"));
    let mut notes = Vec::new();
    let text = match format {
        Format::Profile => profile(stored, headline()?)?,
        Format::Aiconfigurator => aiconfigurator::system(stored, headline()?, &mut notes)?,
        Format::Infersim => infersim::table(stored, headline()?, &mut notes)?,
        Format::Csv => points::table(stored, wanted)?,
        Format::GithubBenchmark => dashboards::github_benchmark(stored, wanted)?,
        Format::Bencher => dashboards::bencher(stored, wanted)?,
    };
    if matches!(format, Format::Profile | Format::Infersim) && findings.len() > 1 {
        notes.push(format!("This is {}; --kernel and --precision choose another.", headline()?.fit.kernel));
    }
    notes.extend(stored.is_partial().then(|| PARTIAL.into()));
    if stored.origin() == Origin::Emulated {
        notes.push("These figures are emulated, and say nothing about a real GPU.".into());
    }
    Ok(Export { text, notes })
}

fn profile(stored: &Stored, headline: &Finding) -> Result<String, ExportError> {
    let profile = Profile::of(headline).ok_or_else(|| ExportError::Refused(list(&headline.fit.refused)))?;
    json(&ProfileFile::new(profile.with_links_of(stored), headline.fit.peak, stored))
}

fn json(document: &impl serde::Serialize) -> Result<String, ExportError> {
    Ok(serde_json::to_string_pretty(document).map_err(io::Error::from)? + "\n")
}

/// The header comes from the rows' field names.
fn csv<T: serde::Serialize>(rows: impl IntoIterator<Item = T>) -> Result<String, ExportError> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    rows.into_iter().try_for_each(|row| writer.serialize(row)).map_err(io::Error::from)?;
    let bytes = writer.into_inner().map_err(|error| error.into_error())?;
    let text = String::from_utf8_lossy(&bytes).into_owned();
    if text.is_empty() { Err(ExportError::Refused("no point was timed".into())) } else { Ok(text) }
}
