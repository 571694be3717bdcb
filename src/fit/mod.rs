//! From timings to r*, its interval, or a refusal. Pure functions.

pub mod communication;
mod comparison;
pub mod curve;
pub mod entry;
pub mod finding;
pub mod gate;
pub mod imported;
pub mod interval;
pub mod knee;
mod link;
mod refusal;
pub mod run;
pub mod solver;
