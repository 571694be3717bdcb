//! Parquet, a row at a time, so that a large table is never in memory whole.

use std::fs::File;
use std::io::Read;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;

use parquet::basic::Repetition;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::{Type, TypePtr};

use super::collector::Collector;
use super::layouts::TableLayout;
use super::table::{DecimalMark, TableCell, TableRow, column_name, too_many_rows};
use crate::record::tables::RowPosition;
use crate::spec::input::InputError;
use crate::spec::limits::{LARGEST_DATA_FILE, LONGEST_LINE, MOST_CELLS, MOST_ROWS};

pub fn is_parquet(path: &Path) -> bool {
    let mut magic = [0; 4];
    path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"PAR1"
}

pub fn read(file: File, collector: &mut Collector) -> Result<&'static str, InputError> {
    // The decoder panics on some damaged pages, and that is bad input like any other.
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| read_rows(file, collector)));
    panic::set_hook(hook);
    outcome.unwrap_or_else(|_| Err(unreadable("a page cannot be decoded")))
}

fn read_rows(file: File, collector: &mut Collector) -> Result<&'static str, InputError> {
    let file = SerializedFileReader::new(file).map_err(unreadable)?;
    // No layout has a list or a struct, and one row of those could hold any number of values.
    let schema = file.metadata().file_metadata().schema();
    let is_plain =
        |field: &&TypePtr| field.is_primitive() && field.get_basic_info().repetition() != Repetition::REPEATED;
    let fields: Vec<_> = schema.get_fields().iter().filter(is_plain).cloned().collect();
    let columns: Vec<_> = fields.iter().map(|field| column_name(field.name())).collect();
    let layout = TableLayout::of(&columns)?;
    check_counts(&file)?;
    let plain = Type::group_type_builder(schema.name()).with_fields(fields).build().map_err(unreadable)?;
    let mut text_bytes = 0;
    for (record, number) in file.get_row_iter(Some(plain)).map_err(unreadable)?.zip(1usize..) {
        let record = record.map_err(unreadable)?;
        // A dictionary lets a few bytes stand for a long text in every row.
        let row_bytes: usize = record.get_column_iter().map(|(_, field)| text_length(field)).sum();
        if row_bytes > LONGEST_LINE {
            return Err(InputError(format!(
                "row {number} holds over {} MiB of text; drop that column",
                LONGEST_LINE >> 20
            )));
        }
        text_bytes += row_bytes as u64;
        check_size(text_bytes)?;
        let cells = record.get_column_iter().map(|(_, field)| cell(field)).collect();
        let row = TableRow { columns: &columns, cells, mark: DecimalMark::Point };
        collector.take(RowPosition::Row(number), Some(&row), |collector| (layout.read)(&row, collector))?;
    }
    Ok(layout.name)
}

/// The decoder allocates as much as a page claims to hold, and a failed allocation cannot be caught.
fn check_counts(file: &SerializedFileReader<File>) -> Result<(), InputError> {
    let metadata = file.metadata();
    let rows = metadata.file_metadata().num_rows();
    if metadata.row_groups().iter().try_fold(0i64, |sum, group| sum.checked_add(group.num_rows())) != Some(rows) {
        return Err(unreadable("its row counts disagree"));
    }
    if rows > MOST_ROWS as i64 {
        return Err(too_many_rows());
    }
    if rows.saturating_mul(metadata.file_metadata().schema_descr().num_columns() as i64) > MOST_CELLS as i64 {
        return Err(InputError(format!("it has over {MOST_CELLS} cells; drop the columns that rstar does not read")));
    }
    let chunks = metadata.row_groups().iter().flat_map(|group| group.columns());
    check_size(chunks.fold(0, |sum: u64, chunk| sum.saturating_add(chunk.uncompressed_size().unsigned_abs())))?;
    let mut unpacked = 0;
    for index in 0..file.num_row_groups() {
        let group = file.get_row_group(index).map_err(unreadable)?;
        for column in 0..group.num_columns() {
            for page in group.get_column_page_reader(column).map_err(unreadable)? {
                let page = page.map_err(unreadable)?;
                if page.num_values() as usize > MOST_ROWS {
                    return Err(unreadable("a page claims more values than a table may have"));
                }
                unpacked += page.buffer().len() as u64;
                check_size(unpacked)?;
            }
        }
    }
    Ok(())
}

fn check_size(bytes: u64) -> Result<(), InputError> {
    let cause = || format!("it unpacks to over {} MiB; split it, or drop its long columns", LARGEST_DATA_FILE >> 20);
    if bytes > LARGEST_DATA_FILE { Err(InputError(cause())) } else { Ok(()) }
}

fn text_length(field: &Field) -> usize {
    match field {
        Field::Str(text) => text.len(),
        Field::Bytes(bytes) => bytes.len(),
        _ => 0,
    }
}

fn cell(field: &Field) -> TableCell<'_> {
    match *field {
        Field::Str(ref text) => TableCell::Text(text),
        Field::Bytes(ref bytes) => TableCell::Text(bytes.as_utf8().unwrap_or("bytes")),
        Field::Null => TableCell::Text(""),
        Field::Byte(number) => TableCell::Number(number.into()),
        Field::Short(number) => TableCell::Number(number.into()),
        Field::Int(number) => TableCell::Number(number.into()),
        Field::Long(number) => TableCell::Number(number as f64),
        Field::UByte(number) => TableCell::Number(number.into()),
        Field::UShort(number) => TableCell::Number(number.into()),
        Field::UInt(number) => TableCell::Number(number.into()),
        Field::ULong(number) => TableCell::Number(number as f64),
        Field::Float(number) => TableCell::Number(number.into()),
        Field::Double(number) => TableCell::Number(number),
        _ => TableCell::Text("neither text nor a number"),
    }
}

fn unreadable(cause: impl std::fmt::Display) -> InputError {
    InputError(format!("cannot read it as Parquet ({cause}); copy it again, or save it with Snappy or Zstd, or as CSV"))
}
