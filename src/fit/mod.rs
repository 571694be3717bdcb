//! From timings to r*, its interval, or a refusal. Pure functions.

pub mod communication;
mod comparison;
pub mod curve;
pub mod entry;
pub mod imported;
mod interval;
pub mod knee;
mod link;
mod refusal;
pub mod run;
pub mod solver;
