//! Records as text, pages and charts for people, and as files for other tools.

mod chart;
mod communication;
mod comparison;
pub mod diagnosis;
mod document;
pub mod escape;
pub mod export;
pub mod folder;
pub mod gate;
pub mod imported;
mod knee;
pub mod page;
pub mod plan;
pub mod preview;
pub mod privacy;
pub mod result;

use comfy_table::{CellAlignment, Table, presets};

use crate::record::setup::Setup;

pub const PARTIAL: &str =
    "The run did not finish, so these figures rest on a part of its points; --resume goes on with it.";

/// A table without rules. Columns from `first_number` on are right-aligned.
fn table(rows: impl IntoIterator<Item = Vec<String>>, first_number: usize) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    table.column_iter_mut().skip(first_number).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt()
}

/// A table whose cells are all text.
fn text_table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    table(rows, usize::MAX)
}

/// Named pairs of figures. A row with neither is dropped.
fn side_by_side<'a>(rows: impl IntoIterator<Item = (&'a str, Option<String>, Option<String>)>) -> String {
    let filled = rows.into_iter().filter(|(_, left, right)| left.is_some() || right.is_some());
    text_table(filled.map(|(name, left, right)| vec![name.into(), left.unwrap_or_default(), right.unwrap_or_default()]))
}

fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn heading(Setup { device, model, precision, kernels, config_name, .. }: &Setup) -> String {
    let kernels = list(kernels.iter().map(|kernel| format!("{} ({})", kernel.name, kernel.version)));
    format!("{device}\n{model}\n{precision}, config {config_name}: {kernels}")
}

fn header(names: &[&str]) -> Vec<String> {
    names.iter().copied().map(String::from).collect()
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn signed_percent(share: f64) -> String {
    format!("{:+.1}%", 100.0 * share).replace("-0.0%", "+0.0%").replace('-', "−")
}
