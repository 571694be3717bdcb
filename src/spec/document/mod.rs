//! A TOML or JSON file as a tree of values, whose flaws are reported by line and field.

mod flaw;
mod json;
mod toml;

use serde::de::DeserializeOwned;
use serde_json::Value;

use self::flaw::field_in;
pub use self::flaw::{Flaw, item_in, within};
use super::input::InputError;

pub struct Document {
    /// Keys are in lower case. NaN and the infinities are strings, so that no number is taken from them.
    pub root: Value,
    text: String,
    /// Parses the text again to find a field, since only an error needs its line.
    find_line: fn(text: &str, field: &str) -> Option<usize>,
}

impl Document {
    pub fn toml(text: &str) -> Result<Self, InputError> {
        let text = toml::with_decimal_points(&without_paste_marks(text))?;
        Ok(Self { root: toml::parse(&text)?, text, find_line: toml::find_line })
    }

    /// Takes JSON5, because Python writes a bare `Infinity`, and people leave comments and trailing commas.
    pub fn json(text: &str) -> Result<Self, InputError> {
        let text = without_paste_marks(text);
        Ok(Self { root: json::parse(&text)?, text, find_line: json::find_line })
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T, InputError> {
        serde_path_to_error::deserialize(&self.root).map_err(|error| self.error(Flaw::of_serde(&error)))
    }

    /// A field that the file leaves out gets the line of the table that should hold it.
    pub fn error(&self, flaw: Flaw) -> InputError {
        let field = &flaw.field;
        if field.is_empty() {
            return InputError(flaw.to_string());
        }
        let parents = field.rmatch_indices(['.', '[']).map(|(end, _)| &field[..end]);
        let line = [field.as_str()].into_iter().chain(parents).find_map(|field| (self.find_line)(&self.text, field));
        let place = line.map(|line| format!("line {line}: ")).unwrap_or_default();
        InputError(format!("{place}{flaw}"))
    }
}

/// Whether `text` opens as a JSON object does.
pub fn is_json(text: &str) -> bool {
    let is_preamble = |line: &&str| line.is_empty() || line.starts_with("//") || is_fence(line);
    let first = text.lines().map(str::trim).find(|line| !is_preamble(line));
    first.is_some_and(|line| line.starts_with('{') || line.starts_with("/*"))
}

fn is_fence(line: &str) -> bool {
    line.starts_with("```")
}

/// Without what a chat or a word processor adds. Every line keeps its number.
fn without_paste_marks(text: &str) -> String {
    let mut plain = text.split('\n').map(|line| if is_fence(line) { "" } else { line }).collect::<Vec<_>>().join("\n");
    // Beside straight quotes, curly ones may be part of a string.
    if !plain.contains('"') {
        plain = plain.replace(['“', '”', '„'], "\"");
    }
    plain
}

/// A key that is one word has no letter case. Any other is data, such as a reason in a result's `left_out`.
fn key_name(written: &str) -> String {
    let key = written.trim();
    if key.contains(' ') { written.to_owned() } else { key.to_ascii_lowercase() }
}

/// `8.0` serves where a count is wanted.
fn number(value: f64) -> Value {
    const LARGEST_EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    match value {
        _ if !value.is_finite() => value.to_string().into(),
        _ if value.fract() == 0.0 && value.abs() < LARGEST_EXACT => (value as i64).into(),
        _ => value.into(),
    }
}

fn given_twice(field: &str) -> String {
    format!("`{}` is given twice, with different values; remove one", field.escape_debug())
}
