//! `rstar fit`, `rstar plan` and the library behind them. Nothing here needs a GPU or the emulator.

mod formats;
mod peaks;
mod profiles;
mod properties;
mod published;
mod support;
