//! What it takes to repeat a result, and what was left out of it.

use super::wording::cell;
use crate::record::imported::{ImportedResult, TableFile};
use crate::record::result::Measurement;
use crate::record::stored::Stored;
use crate::report::document::Block;
use crate::report::list;

const MOST_NOTES: usize = 60;

pub fn blocks(stored: &Stored) -> Vec<Block> {
    let (rows, notes) = match stored {
        Stored::Run(result) => of_run(&result.measurement),
        Stored::Imported(result) => of_tables(result),
    };
    let rows = rows.into_iter().filter(|(_, value)| !value.is_empty()).take(MOST_NOTES);
    let notes: Vec<_> = failures(stored).into_iter().chain(notes).collect();
    let more = notes.len().checked_sub(MOST_NOTES + 1).map(|more| format!("result.json has {} more.", more + 1));
    vec![
        Block::table(&["", ""], rows.map(|(name, value)| vec![name, value])),
        Block::List(notes.into_iter().take(MOST_NOTES).chain(more).collect()),
    ]
}

pub fn failures(stored: &Stored) -> Vec<String> {
    let Some(run) = stored.as_run().map(|result| &result.measurement) else { return Vec::new() };
    run.what_failed().map(|cause| format!("Failed: {cause}")).collect()
}

fn of_run(run: &Measurement) -> (Vec<(String, String)>, Vec<String>) {
    let (setup, gpu) = (&run.setup, run.setup.device.gpu.as_ref());
    let commit = cell(setup.build.commit.as_ref().map(|commit| format!(" at {commit}")));
    let nvcc = cell(setup.build.nvcc.as_ref().map(|nvcc| format!(", nvcc {nvcc}")));
    let rows = [
        ("Device", setup.device.to_string()),
        ("Driver", cell(gpu.map(|gpu| list(gpu.driver.clone().into_iter().chain([format!("CUDA {}", gpu.cuda)]))))),
        ("Power limit", cell(gpu.and_then(|gpu| gpu.power_limit_w).map(|watts| format!("{watts} W")))),
        ("Model", setup.model.to_string()),
        ("Kernels", list(setup.kernels.iter().map(|kernel| format!("{} ({})", kernel.name, kernel.version)))),
        ("Config", format!("{}, {} rounds, seed {}", setup.config_name, setup.config.rounds, setup.config.seed)),
        ("Started", format!("{}, and took {:.0} s", run.started, run.duration_s)),
        ("Build", format!("rstar {}{commit}{nvcc}", setup.build.rstar)),
    ];
    let notes = run.tenants.iter().map(ToString::to_string).chain(run.warnings.clone());
    (rows.map(|(name, value)| (name.into(), value)).into(), notes.collect())
}

fn of_tables(result: &ImportedResult) -> (Vec<(String, String)>, Vec<String>) {
    let describe = |file: &TableFile| {
        let curve = result.tables.curves.iter().find(|curve| curve.source.file == file.file);
        let parts = [
            Some(file.format.clone()),
            curve.and_then(|curve| curve.source.version.clone()),
            Some(format!("{} rows", file.rows)),
        ];
        (file.file.clone(), list(parts.into_iter().flatten()))
    };
    let files = result.tables.files.iter().map(describe);
    let left_out = result.tables.left_out.0.iter().chain(&result.unfitted.0);
    let left_out = left_out.map(|(reason, rows)| format!("{rows} rows left out: {reason}."));
    (files.collect(), result.tables.warnings.iter().cloned().chain(left_out).collect())
}
