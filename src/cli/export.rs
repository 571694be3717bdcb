//! `rstar export`.

use std::path::PathBuf;

use super::{Exit, print, tell};
use crate::measure::MeasureError;
use crate::plan::profile::Wanted;
use crate::record::stored::{Stored, result_path};
use crate::report::export::{ExportError, Format, export};
use crate::report::folder::write_file;
use crate::spec::input::InputError;
use crate::spec::precision::Precision;

#[derive(clap::Args)]
pub struct Arguments {
    /// A folder of `rstar run` or `rstar fit --out`, or its result.json
    result: PathBuf,
    #[arg(long, value_enum, ignore_case = true)]
    format: Format,
    /// Write to this file [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Take the fits whose kernel's name contains this
    #[arg(long)]
    kernel: Option<String>,
    /// Take the fits of this precision
    #[arg(long)]
    precision: Option<Precision>,
}

pub fn run(arguments: &Arguments, json: bool) -> Result<Exit, MeasureError> {
    let Arguments { result, format, out, .. } = arguments;
    let (stored, wanted) =
        (Stored::read(result)?, Wanted { precision: arguments.precision, kernel: arguments.kernel.as_deref() });
    wanted.check(&stored.fits()).map_err(|error| error.within(result.display()))?;
    out.iter().try_for_each(|out| super::spare_results(out, [result_path(result)]))?;
    let export = match export(&stored, *format, wanted) {
        Ok(export) => export,
        Err(refusal @ ExportError::Refused(_)) => {
            tell(&format!("{}: {refusal}", result.display()));
            return Ok(Exit::Inconclusive);
        }
        Err(error) => return Err(InputError(error.to_string()).within(result.display()).into()),
    };
    export.notes.iter().for_each(|note| tell(&format!("note: {note}")));
    if let Some(out) = out {
        write_file(out, &export.text)?;
        tell(&format!("Wrote {}", out.display()));
    }
    if json && !format.is_json() {
        print(&serde_json::json!({ "text": export.text, "notes": export.notes }), true, ToString::to_string)?;
    } else if json || out.is_none() {
        print(&export.text, false, |text| text.trim_end().to_owned())?;
    }
    Ok(Exit::Done)
}
