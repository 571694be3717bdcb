//! Where the data comes from, and the commands that make the page again.

use std::collections::BTreeSet;

use super::input::ReportInput;
use super::options::{Neighbours, PageOptions, build};
use crate::record::result::Origin;
use crate::record::tables::TableFile;
use crate::report::document::Block;
use crate::report::parts::machine;
use crate::report::table::Table;
use crate::report::wording::{cell, only_if};
use crate::result::BenchResult;
use crate::result::choice::Question;

const MOST_NOTES: usize = 60;
/// The folder that the commands write.
const OUT: &str = "again";

pub fn blocks(input: &ReportInput, neighbours: &Neighbours) -> Vec<Block> {
    let (result, own) = (input.result, &input.result.provenance);
    let mut notes: Vec<_> =
        machine::failures(own).chain(result.notes().map(String::from)).chain(machine::left_out(own)).collect();
    if notes.len() > MOST_NOTES {
        let more = notes.split_off(MOST_NOTES).len();
        notes.push(format!("The data has {more} more."));
    }
    let files = Table::of(own.files.iter().take(MOST_NOTES))
        .column("File", path)
        .column("Package", |file| {
            cell(file.package.as_ref().map(|package| format!("{} {}", package.name, package.version)))
        })
        .column("Format", |file| &file.format)
        .column("Rows", |file| file.rows)
        .column("SHA-256", |file| cell(file.sha256.as_ref()));
    let run = machine::sources(result).into_iter().filter(|_| own.files.is_empty());
    let kernel = input.headline.filter(|curve| curve.origin == Origin::Imported).map(|curve| curve.fit.kernel.clone());
    let drawn = [("Kernel, as the table names it", cell(kernel)), ("Drawn by", build())];
    let (fit, flags) = (fit_commands(result), flags(input));
    let (lead, source) = match fit.is_empty() {
        true => ("Beside the data, this draws the page again:", format!("{} --out {OUT}", quoted(&neighbours.data))),
        false => ("This fits the timings and draws the page again:", OUT.into()),
    };
    vec![
        Block::Text(lead.into()),
        Block::Commands([fit, vec![format!("rstar report {source}{flags}")]].concat()),
        Block::Text(only_if(input.options.is_compact, "Without --compact, it draws more charts, and Markdown too.")),
        files.table.left_aligned().into(),
        Table::pairs(run.chain(drawn).take(MOST_NOTES)).into(),
        Block::List(notes),
    ]
}

fn path(file: &TableFile) -> &str {
    file.package.as_ref().map_or(&file.file, |package| &package.path)
}

/// Empty unless one `rstar fit` of known files gives the result.
fn fit_commands(result: &BenchResult) -> Vec<String> {
    let files = &result.provenance.files;
    let Some(first) =
        files.first().filter(|first| files.iter().all(|file| file.sha256.is_some() && file.flags == first.flags))
    else {
        return Vec::new();
    };
    let packages = BTreeSet::from_iter(
        files.iter().filter_map(|file| file.package.as_ref()).map(|package| (&package.name, &package.version)),
    );
    let install =
        |(name, version)| format!("pip install --no-deps --target . {}", quoted(&format!("{name}=={version}")));
    let paths = Vec::from_iter(files.iter().map(|file| quoted(path(file)))).join(" ");
    let flags: String = first.flags.iter().map(|(name, value)| flag(name, value.as_deref())).collect();
    packages.into_iter().map(install).chain([format!("rstar fit {paths}{flags} --out {OUT}")]).collect()
}

/// Those of `rstar report` that give this page.
fn flags(input: &ReportInput) -> String {
    let PageOptions { question, model_name, machine, is_compact } = input.options;
    let unasked = Question { model: question.model, ..Question::default() }.position_in(input.result);
    let is_usual = unasked.is_ok_and(|usual| usual == input.fit);
    let values = [
        ("fit", cell(input.fit.filter(|_| !is_usual))),
        ("model", cell(model_name)),
        ("gpus", cell(machine.gpus)),
        ("domain", cell(machine.domain)),
        ("nic-gbps", cell(machine.nic_gbps.map(|nic| format!("{}GB/s", nic.0)))),
        ("memory-gb", cell(machine.memory_bytes.map(|bytes| bytes.0 as f64 / 1e9))),
        ("reserve", cell(machine.reserve)),
    ];
    let given = values.iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| flag(name, Some(value)));
    given.chain(is_compact.then(|| flag("compact", None))).collect()
}

fn flag(name: &str, value: Option<&str>) -> String {
    format!(" {}{}", quoted(&format!("--{name}")), cell(value.map(|value| format!(" {}", quoted(value)))))
}

/// One word of a POSIX shell. A published text has no zero byte, which is all that cannot be quoted.
fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}
