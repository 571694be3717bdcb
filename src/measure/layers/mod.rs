//! Whole MoE layers, from built-in kernels and from adapters.

mod cases;
pub mod kernels;
pub mod suite;
pub mod sweep;
mod tiles;
