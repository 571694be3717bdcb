//! What all readers of user input share: the error, file reading and "did you mean".

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

/// A thousand times any real config.
const LARGEST_FILE: u64 = 16 << 20;
/// Ten times the largest published table as CSV.
const LARGEST_DATA_FILE: u64 = 400 << 20;

/// Bad input. The text names the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InputError(pub(crate) String);

impl InputError {
    pub(crate) fn unknown<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let known: Vec<_> = known.into_iter().collect();
        let hint = nearest(name, &known).map(|near| format!("did you mean `{near}`? ")).unwrap_or_default();
        Self(format!("unknown {what} `{}`; {hint}the choices are {}", name.escape_debug(), known.join(", ")))
    }

    #[must_use]
    pub(crate) fn within(self, source: impl std::fmt::Display) -> Self {
        Self(format!("{source}: {}", self.0))
    }
}

fn nearest<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    let scored = known.iter().map(|&candidate| (strsim::jaro_winkler(&name.to_lowercase(), candidate), candidate));
    scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}

/// Reads UTF-8, or whatever a byte-order mark announces.
pub fn read_text(path: &Path) -> Result<String, InputError> {
    read_text_up_to(path, LARGEST_FILE)
}

/// The same for timings and results, which may be far larger than a config.
pub fn read_data(path: &Path) -> Result<String, InputError> {
    read_text_up_to(path, LARGEST_DATA_FILE)
}

fn read_text_up_to(path: &Path, largest: u64) -> Result<String, InputError> {
    let failure = |cause: String| InputError(format!("cannot read {}: {cause}", path.display()));
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(largest + 1).read_to_end(&mut bytes))
        .map_err(|error| failure(error.to_string()))?;
    if bytes.len() as u64 > largest {
        return Err(failure(format!("it is over {} MiB; check that it is the right file", largest >> 20)));
    }
    // A stray legacy byte is harmless in a comment, and anywhere else the parser names its line.
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

pub fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T, InputError> {
    toml::from_str(text).map_err(|error| {
        // serde lists the known keys after the unknown one, each in backticks.
        let mut quoted = error.message().split('`').skip(1).step_by(2);
        let mistyped = quoted.next().filter(|_| error.message().starts_with("unknown"));
        let hint = mistyped.and_then(|name| nearest(name, &quoted.collect::<Vec<_>>()));
        let hint = hint.map(|near| format!("\ndid you mean `{near}`?")).unwrap_or_default();
        InputError(format!("{}{hint}", error.to_string().trim_end()))
    })
}
