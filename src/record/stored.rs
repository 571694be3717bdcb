//! Reads a `result.json` back, whichever command wrote it.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::caveat::{Caveat, CaveatKind, add_new};
use super::fit::{Fit, FitOutcome, OutcomeKeys};
use super::link::LinkFit;
use super::result::{Measurement, Origin, RESULT_FILE, RESULT_SCHEMA, RunResult, StoredResult};
use super::setup::Setup;
use super::soundness;
use super::tables::Tables;
use crate::spec::document::{check_spelling, deserialize, parse_strict_json};
use crate::spec::field_error::{Checked, FieldError, each, within};
use crate::spec::input::InputError;

/// The `format` of an exported profile.
pub const PROFILE_FORMAT: &str = "rstar-profile";

pub const EXPERT_LOAD: &str = "this is an expert load, which counts each expert's tokens and holds no timings; \
                               pass it to `--load` of `rstar plan`, `rstar place` or `rstar run`";

/// What a result's fits were made from.
#[derive(Clone, Serialize)]
#[serde(untagged)]
pub enum Timings {
    Run(Box<Measurement>),
    Tables(Box<Tables>),
}

#[derive(Deserialize)]
struct Head {
    schema: u32,
}

/// The parts of a result that serde would otherwise read without their paths.
#[derive(Deserialize)]
struct Entries<F> {
    fits: Vec<F>,
    #[expect(dead_code, reason = "read only for its errors")]
    links: Vec<LinkFit>,
}

/// Names the field at fault, if it is in a fit or a link.
fn check_entries(root: &Value) -> Checked {
    each("fits", deserialize::<Entries<OutcomeKeys>>(root)?.fits, |keys| FitOutcome::try_from(keys).map(drop))?;
    deserialize::<Entries<Fit>>(root).map(drop)
}

fn not_a_result(cause: impl std::fmt::Display) -> InputError {
    InputError(format!(
        "not a valid result.json ({cause}); `rstar run` writes one, and `rstar fit` makes one from a table"
    ))
}

pub fn parse_result(text: &str) -> Result<Value, InputError> {
    parse_strict_json(text).map_err(not_a_result)
}

/// Comes before any other check, since a newer schema may differ in anything.
pub fn schema_of(root: &Value) -> Result<u32, InputError> {
    if root.get("logical_count").is_some() {
        return Err(InputError(EXPERT_LOAD.into()));
    }
    let Head { schema } = deserialize(root).map_err(not_a_result)?;
    if schema > RESULT_SCHEMA {
        let cause = format!("it has schema {schema}, and this rstar reads up to {RESULT_SCHEMA}; update rstar");
        return Err(InputError(cause));
    }
    within("schema", schema, 1..=RESULT_SCHEMA)?;
    Ok(schema)
}

pub fn damaged(cause: FieldError) -> InputError {
    InputError(format!("{cause}. The result is damaged: undo the edit, or write it again"))
}

/// Given a folder, the path of its `result.json`.
pub fn result_path(path: &Path) -> PathBuf {
    if path.is_dir() { path.join(RESULT_FILE) } else { path.to_owned() }
}

impl StoredResult<Timings> {
    /// Of the present schema. Whatever this returns has passed the checks of [`soundness`].
    pub fn from_json(root: &Value) -> Checked<Self> {
        let is_tables = root["origin"] == "imported" || root.get("curves").is_some();
        if is_tables { tables(root).map(Self::from) } else { run(root).map(Self::from) }
    }
}

impl From<RunResult> for StoredResult<Timings> {
    fn from(result: RunResult) -> Self {
        result.map(|run| Timings::Run(Box::new(run)))
    }
}

impl From<StoredResult<Tables>> for StoredResult<Timings> {
    fn from(result: StoredResult<Tables>) -> Self {
        result.map(|tables| Timings::Tables(Box::new(tables)))
    }
}

fn run(root: &Value) -> Checked<RunResult> {
    // serde loses the path inside a flattened part, so after a failure the parts are read alone.
    let in_parts = || deserialize::<Setup>(root).and(deserialize::<Measurement>(root)).and(check_entries(root));
    let mut result: RunResult = deserialize(root).map_err(|error| in_parts().err().unwrap_or(error))?;
    check_spelling(root, &result).and_then(|()| soundness::check_run(&result))?;
    let of_measuring = result.caveats.iter().filter(|caveat| caveat.kind == CaveatKind::Measuring);
    result.measurement.warnings = of_measuring.map(|caveat| caveat.text.clone()).collect();
    add_new(&mut result.caveats, result.measurement.partial.then(Caveat::partial));
    let origin = if result.measurement.setup.device.is_emulated() { Origin::Emulated } else { result.origin };
    Ok(result.with_origin(origin))
}

fn tables(root: &Value) -> Checked<StoredResult<Tables>> {
    let in_parts = || deserialize::<Tables>(root).and(check_entries(root));
    let mut result: StoredResult<Tables> = deserialize(root).map_err(|error| in_parts().err().unwrap_or(error))?;
    check_spelling(root, &result.around(result.measurement.without_points()))?;
    soundness::check_tables(&result)?;
    result.measurement.caveats.clone_from(&result.caveats);
    let origin = result.origin;
    Ok(result.with_origin(origin))
}
