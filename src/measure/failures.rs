//! Which variants are not worth trying, given those that have failed. A hang costs a whole deadline.

use std::collections::BTreeSet;

use crate::record::result::{Failure, FailureKind};

/// A kernel is dropped once so many of its variants have hung.
const MOST_HANGS: usize = 2;

/// What is to be recorded for a variant in place of trying it.
pub fn foregone<'a>(known: impl Iterator<Item = &'a Failure>, kernel: &str, tile: &str) -> Option<Failure> {
    let own: Vec<_> = known.filter(|failure| failure.kernel == kernel).collect();
    if let Some(&same) = own.iter().find(|failure| failure.tile == tile) {
        return Some(same.clone());
    }
    let hung = own.iter().filter(|failure| failure.kind == FailureKind::Hang);
    let hung = Vec::from_iter(BTreeSet::from_iter(hung.map(|failure| failure.tile.as_str())));
    (hung.len() >= MOST_HANGS).then(|| Failure {
        kernel: kernel.into(),
        tile: tile.into(),
        kind: FailureKind::Dropped,
        detail: format!("its kernel hung with {}", hung.join(" and with ")),
    })
}
