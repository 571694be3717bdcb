//! Measures all-to-all between GPUs: on one node with a worker for each, or on many as one rank of a job.

pub mod checks;
mod earlier;
pub mod job;
mod meeting;
pub mod plan;
mod points;
mod reach;
pub mod sweep;
mod team;

pub use earlier::Earlier;
pub use points::gather;
pub use team::Crew;
