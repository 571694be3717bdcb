//! What is wrong with one field of a document.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use crate::spec::input::{InputError, excerpt};

#[derive(Debug)]
pub struct Flaw {
    /// Such as `gpu.rows[2]`. Empty for the whole document.
    pub(super) field: String,
    /// Goes on from the field's name: "is 0; it must be …".
    pub(super) cause: String,
}

impl Flaw {
    pub fn new(field: impl Into<String>, cause: impl Into<String>) -> Self {
        Self { field: field.into(), cause: cause.into() }
    }

    #[must_use]
    pub fn under(self, parent: &str) -> Self {
        Self { field: field_in(parent, &self.field), ..self }
    }

    /// Puts serde's message in a user's words.
    pub(super) fn of_serde(error: &serde_path_to_error::Error<serde_json::Error>) -> Self {
        let field = if error.path().iter().len() == 0 { String::new() } else { error.path().to_string() };
        let message = error.inner().to_string();
        // serde quotes the name at fault first, and then the known ones.
        let mut quoted = message.split('`').skip(1).step_by(2);
        let name = quoted.next().unwrap_or_default();
        let mismatch = ["invalid type: ", "invalid value: "].iter().find_map(|start| message.strip_prefix(start));
        let cause = if let Some((found, wanted)) = mismatch.and_then(|rest| rest.rsplit_once(", expected ")) {
            format!("has {}; it must be {}", excerpt(in_plain_words(found)), in_plain_words(wanted))
        } else if message.starts_with("unknown field") {
            format!("is an {}", InputError::unknown("key", name, quoted))
        } else if message.starts_with("unknown variant") {
            format!("has an {}", InputError::unknown("value", name, quoted))
        } else if message.starts_with("missing field") {
            format!("has no `{name}`; add it")
        } else {
            format!("cannot be read: {message}")
        };
        Self { field, cause }
    }
}

impl Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.field.as_str() {
            "" => write!(f, "it {}", self.cause),
            field => write!(f, "`{}` {}", field.escape_debug(), self.cause),
        }
    }
}

fn in_plain_words(kind: &str) -> &str {
    match kind {
        "u32" => "a whole number from 0 to 4294967295, without quotes",
        "u64" | "usize" => "a whole number that is not negative, without quotes",
        "f64" => "a finite number, without quotes or a unit",
        "a boolean" => "true or false, without quotes",
        "sequence" | "a sequence" => "a list in brackets",
        "map" | "a map" => "a table of keys",
        _ if kind.starts_with("struct ") => "a table of keys",
        _ => kind.strip_prefix("floating point ").or(kind.strip_prefix("integer ")).unwrap_or(kind),
    }
}

pub fn field_in(parent: &str, key: &str) -> String {
    let dot = if parent.is_empty() || key.is_empty() || key.starts_with('[') { "" } else { "." };
    format!("{parent}{dot}{key}")
}

pub fn item_in(list: &str, index: usize) -> String {
    format!("{list}[{index}]")
}

pub fn within<T: PartialOrd + Display>(field: &str, value: T, range: RangeInclusive<T>) -> Result<(), Flaw> {
    if range.contains(&value) {
        return Ok(());
    }
    let value = excerpt(&value.to_string());
    Err(Flaw::new(field, format!("is {value}; it must be from {} to {}", range.start(), range.end())))
}
