//! A result in the formats that planners and CI dashboards read.

mod aiconfigurator;
mod dashboards;
mod encode;
mod infersim;
mod points;
mod profile;

pub use self::encode::ExportError;
use super::privacy::publishable;
use crate::result::BenchResult;
use crate::result::choice::{FitFilter, Question};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ExportFormat {
    /// rstar's own JSON, which `rstar plan --profile` reads
    Profile,
    /// A systems YAML for NVIDIA's aisimulate or aiconfigurator
    #[value(alias = "aisimulate")]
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
    /// The result's caveats, and what the format leaves out.
    pub notes: Vec<String>,
}

impl ExportFormat {
    pub fn is_json(self) -> bool {
        matches!(self, Self::Profile | Self::GithubBenchmark | Self::Bencher)
    }
}

pub fn export(result: &BenchResult, format: ExportFormat, filter: FitFilter) -> Result<Export, ExportError> {
    let result = &publishable(result, None)?;
    let curves = filter.select(result)?;
    let headline = Question { filter, ..Question::default() }.curve_in(result)?;
    let headline =
        || headline.ok_or(ExportError::Unsuitable("it has link timings only, and this format needs GEMM timings"));
    let mut notes = Vec::from_iter(result.caveats().iter().map(|caveat| caveat.text.clone()));
    let text = match format {
        ExportFormat::Profile => profile::file(result, headline()?, &mut notes)?,
        ExportFormat::Aiconfigurator => aiconfigurator::system(result, headline()?, &mut notes)?,
        ExportFormat::Infersim => infersim::table(headline()?, &mut notes)?,
        ExportFormat::Csv => points::table(result, curves)?,
        ExportFormat::GithubBenchmark => dashboards::github_benchmark(result, &curves)?,
        ExportFormat::Bencher => dashboards::bencher(result, &curves)?,
    };
    if matches!(format, ExportFormat::Profile | ExportFormat::Infersim) && result.curves.len() > 1 {
        notes.push(format!("This is {}; --kernel and --precision choose another.", headline()?.fit.kernel));
    }
    Ok(Export { text, notes })
}
