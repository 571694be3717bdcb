//! CSV, as programs and spreadsheets of any locale write it.

use csv::{Reader, ReaderBuilder, StringRecord, Trim};

use super::collector::Collector;
use super::layouts::Layout;
use super::table::{Cell, DecimalMark, Place, Row, column_name};
use crate::spec::input::{InputError, is_comma_decimal};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// How far down the header may be, below a title or comments.
const HEADER_LINES: usize = 100;

struct Header {
    /// Counted from 0.
    line: usize,
    delimiter: u8,
    columns: Vec<String>,
}

pub fn read(text: &str, collector: &mut Collector) -> Result<&'static str, InputError> {
    let Header { line: header_line, delimiter, mut columns } = find_header(text);
    let width = columns.len();
    columns.truncate(columns.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1));
    let layout = Layout::of(&columns)?;
    let body = text.splitn(header_line + 2, '\n').nth(header_line + 1).unwrap_or_default();
    let mark = decimal_mark(body, delimiter);
    for record in reader(body, delimiter).records() {
        let record = record.map_err(|error| InputError(format!("not valid CSV: {error}")))?;
        if holds_no_data(&record, &columns) {
            continue;
        }
        let place = || Place::Line(header_line + 1 + line_of(&record, body));
        if record.len() < columns.len() || record.iter().skip(width).any(|cell| !cell.is_empty()) {
            let (cells, wanted) = (record.len(), width);
            let cause = format!(
                "the header has {wanted} cells, and this row {cells}; look for a decimal comma, a note or a row cut short"
            );
            return Err(InputError(cause).within(place()));
        }
        let row = Row { columns: &columns, cells: record.iter().map(Cell::Text).collect(), mark };
        collector.take(&place, |collector| (layout.read)(&row, collector))?;
    }
    Ok(layout.name)
}

fn reader(text: &str, delimiter: u8) -> Reader<&[u8]> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All).from_reader(text.as_bytes())
}

/// Counted from 1. A record's own position lies before the empty lines that lead up to it.
fn line_of(record: &StringRecord, body: &str) -> usize {
    record.position().map_or(1, |position| {
        let rest = &body.as_bytes()[position.byte() as usize..];
        position.line() as usize + rest.iter().take_while(|&&byte| byte == b'\n').count()
    })
}

/// The first line, and the delimiter, that give the most columns of a known layout.
fn find_header(text: &str) -> Header {
    let mut best = (0, Header { line: 0, delimiter: b',', columns: Vec::new() });
    for (line, written) in text.lines().take(HEADER_LINES).enumerate() {
        for delimiter in DELIMITERS {
            let cells = reader(written, delimiter).records().next().and_then(Result::ok).unwrap_or_default();
            let columns: Vec<_> = cells.iter().map(column_name).collect();
            let known = Layout::known_columns(&columns);
            if known > best.0 {
                best = (known, Header { line, delimiter, columns });
            }
        }
    }
    best.1
}

/// An empty row, a comment, a Markdown fence, or the header again where files were joined.
fn holds_no_data(record: &StringRecord, columns: &[String]) -> bool {
    // A spreadsheet's `#DIV/0!` and `#N/A` are no comments.
    let is_comment = |cell: &str| cell.starts_with('#') && (cell.contains(' ') || record.len() < columns.len());
    record.iter().all(str::is_empty)
        || is_comment(&record[0])
        || record[0].starts_with("```")
        || record.iter().take(columns.len()).map(column_name).eq(columns.iter().map(String::as_str))
}

/// A comma, if some cell can be read in no other way.
fn decimal_mark(body: &str, delimiter: u8) -> DecimalMark {
    let may_hold_commas = delimiter != b',' || body.contains('"');
    if may_hold_commas && reader(body, delimiter).records().flatten().any(|row| row.iter().any(is_comma_decimal)) {
        DecimalMark::Comma
    } else {
        DecimalMark::Point
    }
}
