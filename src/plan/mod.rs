//! The EP model: one MoE layer on the busiest GPU of a group, from peaks or from timings. It reads no files.

pub mod advice;
pub mod balance;
pub mod basis;
mod communication;
pub mod deployment;
mod evaluate;
mod hidden;
pub mod inputs;
mod layer;
pub mod links;
mod load_notes;
pub mod machine;
mod memory;
mod notes;
pub mod outcome;
pub mod overrides;
mod placed;
pub mod planner;
pub mod predict;
pub mod profile;
mod redundancy;
pub mod serving;
mod setting_notes;
mod slot_times;
pub mod throughput;
mod times;
mod traffic;
