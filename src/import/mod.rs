//! Other tools' timings, told apart by their content and turned into records.

mod collector;
mod delimited;
mod layouts;
mod link_tables;
mod moe_tables;
mod nccl_log;
mod parquet;
pub mod selection;
mod table;

use std::path::Path;

use self::collector::Collector;
use self::selection::Selection;
use crate::record::imported::Tables;
use crate::record::result::RunResult;
use crate::record::stored::{Stored, result_path};
use crate::spec::input::{InputError, read_data};

/// What a file turned out to hold.
pub enum Content {
    Run(Box<RunResult>),
    Tables(Tables),
}

pub fn read(path: &Path, selection: &Selection) -> Result<Content, InputError> {
    let path = result_path(path);
    let mut collector = Collector::new(path.display().to_string(), selection);
    let content = if parquet::is_parquet(&path) {
        parquet::read(&path, &mut collector).map(|format| Content::Tables(collector.finish(format)))
    } else {
        parse(&read_data(&path)?, collector)
    };
    let with_gpus = content.and_then(|content| match content {
        Content::Tables(tables) => selection.name_gpus(tables).map(Content::Tables),
        run @ Content::Run(_) => Ok(run),
    });
    with_gpus.map_err(|error| error.within(path.display()))
}

/// Whether `path` is a Hugging Face `config.json`, which gives a shape and no timings.
pub fn is_model(path: &Path) -> bool {
    let has = |text: &str, key: &str| text.contains(&format!("\"{key}\""));
    // A pipe can be read only once, so it is not looked into.
    path.is_file()
        && !parquet::is_parquet(path)
        && read_data(path).is_ok_and(|text| is_json(&text) && has(&text, "hidden_size") && !has(&text, "schema"))
}

fn is_json(text: &str) -> bool {
    text.trim_start().starts_with('{')
}

fn parse(text: &str, mut collector: Collector) -> Result<Content, InputError> {
    if is_json(text) {
        return Ok(match Stored::parse(text)? {
            Stored::Run(result) => Content::Run(result),
            Stored::Imported(result) => Content::Tables(result.tables),
        });
    }
    if text.trim().is_empty() {
        return Err(InputError("the file is empty".into()));
    }
    if text.contains('\0') {
        return Err(InputError("this is neither text nor Parquet; unpack it, or save it as CSV".into()));
    }
    let text = &console::strip_ansi_codes(text).replace("\r\n", "\n").replace('\r', "\n");
    let read = if nccl_log::is_log(text) { nccl_log::read } else { delimited::read };
    let format = read(text, &mut collector)?;
    Ok(Content::Tables(collector.finish(format)))
}
