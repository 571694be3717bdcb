//! From timings to r*, its interval, or a refusal. Pure functions.

pub mod communication;
pub mod curve;
pub mod entry;
mod interval;
pub mod knee;
mod link;
mod refusal;
pub mod run;
mod solver;
