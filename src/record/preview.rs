//! What `rstar run --dry-run` foretells.

use serde::Serialize;

use super::point::Series;
use super::setup::Setup;
use crate::spec::units::Bytes;

#[derive(Debug, Serialize)]
pub struct Preview {
    pub schema: u32,
    #[serde(flatten)]
    pub setup: Setup,
    pub series: Vec<Series>,
    pub points: Vec<PlannedPoint>,
    pub memory_bytes: Bytes,
    /// An estimate, for a sweep in which no point stops early.
    pub expected_s: f64,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct PlannedPoint {
    pub experts: u32,
    pub ep: u32,
    pub rows_per_expert: u32,
    /// For the gate-and-up GEMM, then the down GEMM.
    pub weight_copies: [u32; 2],
}
