//! Reads a result or a profile of any release. It lies above `plan/` and `assess/`, which read no files.

use std::path::Path;

use serde_json::Value;

use crate::assess::refit;
use crate::fit::solver::KneeModel;
use crate::fit::tables::{curve, fit_tables, table_entry};
use crate::plan::profile::Profile;
use crate::record::fit::Refusal;
use crate::record::migrate;
use crate::record::migrate::profile::MigratedProfile;
use crate::record::result::{RESULT_SCHEMA, StoredResult};
use crate::record::stored::{PROFILE_FORMAT, Timings, damaged, parse_result, result_path, schema_of};
use crate::record::tables::Tables;
use crate::result::BenchResult;
use crate::result::choice::{FitFilter, Question};
use crate::spec::input::{InputError, read_data};
use crate::spec::model::Model;
use crate::spec::precision::Precision;

impl BenchResult {
    /// A `result.json` or its folder, or an exported profile.
    pub fn read(path: &Path) -> Result<Self, InputError> {
        let path = result_path(path);
        let root = parse_result(&read_data(&path)?);
        root.and_then(stored_result).map(Self::new).map_err(|error| error.within(path.display()))
    }
}

pub fn stored_result(mut root: Value) -> Result<StoredResult<Timings>, InputError> {
    if schema_of(&root)? == RESULT_SCHEMA {
        StoredResult::from_json(&root).map_err(damaged)
    } else if root["format"] == PROFILE_FORMAT {
        migrate::profile::migrate(root).map(|profile| fitted_profile(profile).into()).map_err(damaged)
    } else {
        migrate::result::migrate(&mut root);
        StoredResult::from_json(&root).map(refit).map_err(damaged)
    }
}

/// Its headline keeps the knee that it was stored with, since the profile lacks some of what that was fitted from.
fn fitted_profile(MigratedProfile { mut result, headline, outcome }: MigratedProfile) -> StoredResult<Tables> {
    let table = &result.measurement.curves[headline];
    let (points, mut others) = (curve(table), result.measurement.clone());
    let timings = points.usable();
    let outcome = outcome.map_err(Refusal::of).and_then(|old| {
        let model = KneeModel { w: old.w_us, r_star: old.r_star, p: old.p, t0: old.t0_us, g: old.g_us };
        if timings.is_empty() { points.fit() } else { Ok(points.knee(&timings, &model, old.interval)) }
    });
    result.fits.push(table_entry(table, &points, headline, outcome));
    others.curves[headline].points.clear();
    let other_fits = fit_tables(others).fits.into_iter();
    result.fits.extend(other_fits.filter(|fit| fit.of_table.as_ref().is_some_and(|table| table.curve != headline)));
    result
}

impl Profile {
    /// Reads an exported profile, or a `result.json` or its folder. Of a result's kernels at `precision`, it takes the
    /// one that the command would for `model`.
    pub fn read(path: &Path, model: &Model, precision: Precision) -> Result<Self, InputError> {
        let result = BenchResult::read(path)?;
        let filter = FitFilter { precision: Some(precision), kernel: None };
        let curve = Question { filter, model: Some(model), ..Question::default() }.curve_in(&result);
        let profile = curve.ok().flatten().and_then(|curve| Self::of(&result, curve));
        profile.ok_or_else(|| InputError(format!("it has too few sound timings at {precision}")).within(path.display()))
    }
}
