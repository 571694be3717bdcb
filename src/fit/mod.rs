//! From timings to r*, its interval, or a refusal. Pure functions.

mod ceilings;
pub mod communication;
pub mod curve;
mod entry;
pub mod imported;
pub mod interval;
mod knee;
pub mod layers;
pub mod link;
mod misfit;
mod native_speed;
mod notes;
mod refusal;
pub mod run;
pub mod series;
mod slowdown;
pub mod solver;
mod strays;
mod warnings;
