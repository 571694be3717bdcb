//! Reads a `result.json` back, whichever command wrote it.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::SCHEMA;
use super::fit::Fit;
use super::imported::ImportedResult;
use super::result::{Origin, RESULT_FILE, RunResult};
use crate::spec::input::{InputError, read_data};

pub enum Stored {
    Run(Box<RunResult>),
    Imported(ImportedResult),
}

#[derive(Deserialize)]
struct Head {
    schema: u32,
    /// Left as text, since a newer schema may have origins that this one lacks.
    origin: String,
}

/// A result's folder stands for the result in it.
pub fn result_path(path: &Path) -> PathBuf {
    if path.is_dir() { path.join(RESULT_FILE) } else { path.to_owned() }
}

impl Stored {
    pub fn read(path: &Path) -> Result<Self, InputError> {
        let path = result_path(path);
        Self::parse(&read_data(&path)?).map_err(|error| error.within(path.display()))
    }

    pub fn parse(text: &str) -> Result<Self, InputError> {
        let Head { schema, origin } = serde_json::from_str(text).map_err(|error| {
            InputError(format!(
                "not a whole result.json ({error}); `rstar run` writes one, and so does `rstar fit TABLE --out DIR`"
            ))
        })?;
        if schema > SCHEMA {
            return Err(InputError(format!(
                "it has schema {schema}, and this rstar reads up to {SCHEMA}; update rstar"
            )));
        }
        let stored = match origin.as_str() {
            "imported" => serde_json::from_str(text).map(Self::Imported),
            _ => serde_json::from_str(text).map(Self::Run),
        };
        let checked = stored.map_err(|error| InputError(error.to_string())).and_then(Self::checked);
        checked.map_err(|cause| InputError(format!("the result is damaged ({cause}); write it again")))
    }

    pub fn fits(&self) -> Vec<&Fit> {
        match self {
            Self::Run(result) => result.fits.iter().collect(),
            Self::Imported(result) => result.fits.iter().map(|entry| &entry.fit).collect(),
        }
    }

    fn checked(mut self) -> Result<Self, InputError> {
        match &mut self {
            Self::Run(result) => {
                let setup = &result.measurement.setup;
                setup.model.validate()?;
                if setup.config.regimes.is_empty()
                    || setup.kernels.is_empty()
                    || setup.kernels.iter().any(|kernel| kernel.shape_multiple.weights() == 0)
                {
                    return Err(InputError("it has no power regime, or no kernel shape".into()));
                }
                if setup.device.is_emulated() {
                    result.origin = Origin::Emulated;
                }
            }
            Self::Imported(result) => {
                result.tables.curves.iter().try_for_each(|curve| curve.model.validate())?;
                if result.fits.iter().any(|fit| fit.curve >= result.tables.curves.len()) {
                    return Err(InputError("a fit has lost its curve".into()));
                }
            }
        }
        Ok(self)
    }
}
