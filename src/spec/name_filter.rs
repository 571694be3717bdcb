//! The rule by which `--kernel` matches, in every command that reads timings.

/// A whole name, in any letter case, or else a part of one.
pub struct NameFilter {
    wanted: String,
    is_whole: bool,
}

impl NameFilter {
    /// `names` are all that are on offer. One's whole name does not also select those that contain it.
    pub fn new<'a>(wanted: Option<&str>, mut names: impl Iterator<Item = &'a str>) -> Self {
        let wanted = wanted.unwrap_or_default().to_lowercase();
        let is_whole = !wanted.is_empty() && names.any(|name| name.to_lowercase() == wanted);
        Self { wanted, is_whole }
    }

    pub fn matches(&self, name: &str) -> bool {
        let name = name.to_lowercase();
        if self.is_whole { name == self.wanted } else { name.contains(&self.wanted) }
    }
}
