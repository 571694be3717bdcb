//! How a kernel failed.

use derive_more::Display;
use serde::{Deserialize, Serialize};

/// A kernel variant that was taken out of the run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Display)]
#[display("{kernel} {tile} {kind}: {detail}")]
pub struct Failure {
    pub kernel: String,
    pub tile: String,
    pub kind: FailureKind,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    #[display("gave wrong output")]
    WrongOutput,
    #[display("faulted")]
    Fault,
    #[display("hung")]
    Hang,
    /// Not tried, since other variants of its kernel hung.
    #[display("was dropped")]
    Dropped,
}
