//! Parquet, a row at a time, so that a large table is never in memory whole.

use std::fs::File;
use std::io::Read;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;

use super::collector::Collector;
use super::layouts::Layout;
use super::table::{Cell, DecimalMark, Row, column_name};
use crate::spec::input::InputError;

pub fn is_parquet(path: &Path) -> bool {
    let mut magic = [0; 4];
    path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"PAR1"
}

pub fn read(path: &Path, collector: &mut Collector) -> Result<&'static str, InputError> {
    // The decoder panics on some damaged pages, and that is bad input like any other.
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| read_rows(path, collector)));
    panic::set_hook(hook);
    outcome.unwrap_or_else(|_| Err(unreadable("a page cannot be decoded")))
}

fn read_rows(path: &Path, collector: &mut Collector) -> Result<&'static str, InputError> {
    let file = SerializedFileReader::new(File::open(path).map_err(unreadable)?).map_err(unreadable)?;
    let fields = file.metadata().file_metadata().schema().get_fields();
    let columns: Vec<_> = fields.iter().map(|field| column_name(field.name())).collect();
    let layout = Layout::of(&columns)?;
    for (record, number) in file.get_row_iter(None).map_err(unreadable)?.zip(1usize..) {
        let record = record.map_err(unreadable)?;
        let cells = record.get_column_iter().map(|(_, field)| cell(field)).collect();
        let row = Row { columns: &columns, cells, mark: DecimalMark::Point };
        let taken = collector.take(|collector| (layout.read)(&row, collector));
        taken.map_err(|error| error.within(format!("row {number}")))?;
    }
    Ok(layout.name)
}

fn cell(field: &Field) -> Cell<'_> {
    match *field {
        Field::Str(ref text) => Cell::Text(text),
        Field::Bytes(ref bytes) => Cell::Text(bytes.as_utf8().unwrap_or("bytes")),
        Field::Null => Cell::Text(""),
        Field::Byte(number) => Cell::Number(number.into()),
        Field::Short(number) => Cell::Number(number.into()),
        Field::Int(number) => Cell::Number(number.into()),
        Field::Long(number) => Cell::Number(number as f64),
        Field::UByte(number) => Cell::Number(number.into()),
        Field::UShort(number) => Cell::Number(number.into()),
        Field::UInt(number) => Cell::Number(number.into()),
        Field::ULong(number) => Cell::Number(number as f64),
        Field::Float(number) => Cell::Number(number.into()),
        Field::Double(number) => Cell::Number(number),
        _ => Cell::Text("neither text nor a number"),
    }
}

fn unreadable(cause: impl std::fmt::Display) -> InputError {
    InputError(format!("cannot read it as Parquet ({cause}); copy it again, or save it with Snappy or Zstd, or as CSV"))
}
