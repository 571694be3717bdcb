//! The target of a link. It is always relative, so that a folder can be published anywhere.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;

/// Holds nothing that HTML or Markdown would need to escape. Markdown links to the `.md` beside an `.html`.
#[derive(Clone, Serialize)]
pub struct Href(String);

impl Href {
    pub fn new(path: &str) -> Self {
        const ESCAPED: AsciiSet = NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'/');
        Self(utf8_percent_encode(path, &ESCAPED).to_string())
    }
}
