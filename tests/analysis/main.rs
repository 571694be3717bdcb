//! `rstar fit`, `rstar plan` and the library behind them. Nothing here needs a GPU or the emulator.

mod documents;
mod edited_results;
mod formats;
mod fuzz;
mod limits;
mod nccl_logs;
mod peaks;
mod profiles;
mod properties;
mod published;
mod samples;
mod support;
