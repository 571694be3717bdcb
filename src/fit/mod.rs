//! From timings to r*, its interval, or a refusal. Pure functions.

pub mod curve;
mod interval;
pub mod knee;
mod refusal;
pub mod run;
mod solver;
