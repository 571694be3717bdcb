//! Turns what a run measured into its result. It lies above `plan/`, whose predictions the result holds.

mod layers;
mod overlap;

use self::layers::predictions;
use self::overlap::set_hidden_shares;
use crate::fit::run::fit_run;
use crate::fit::tables::fit_tables;
use crate::record::result::{Measurement, Origin, RunResult, StoredResult};
use crate::record::stored::Timings;
use crate::result::BenchResult;

/// With the headline first.
pub fn assess(measurement: Measurement) -> RunResult {
    let mut result = fit_run(measurement);
    let view = BenchResult::new(result.clone());
    result.fits = view.fits().into_iter().cloned().collect();
    for (point, predicted) in result.measurement.layers.iter_mut().zip(predictions(&view)) {
        (point.predicted_us, point.predicted_from) = predicted.unzip();
    }
    set_hidden_shares(&mut result.measurement.layers);
    result
}

/// Fits a stored result again from its points. A run's profile lacks the clocks and tiles for that, and stays as it is.
pub fn refit(stored: StoredResult<Timings>) -> StoredResult<Timings> {
    match stored.measurement {
        Timings::Run(run) => assess(*run).with_origin(stored.origin).into(),
        Timings::Tables(tables) if stored.origin == Origin::Imported => fit_tables(*tables).into(),
        Timings::Tables(_) => stored,
    }
}
