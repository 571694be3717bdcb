//! The JSON that nccl-tests write with `-J`. Its rows pass the same checks as a log's.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::Value;

use super::collector::Collector;
use super::nccl_log::Preamble;
use crate::record::tables::RowPosition;
use crate::spec::document::deserialize;
use crate::spec::input::{InputError, excerpt};

/// Each column of a log, and where a result holds it.
const COLUMNS: [(&str, &str); 9] = [
    ("size", "/size"),
    ("count", "/count"),
    ("type", "/type"),
    ("redop", "/redop"),
    ("root", "/root"),
    ("time", "/out_of_place/time"),
    ("algbw", "/out_of_place/alg_bw"),
    ("busbw", "/out_of_place/bus_bw"),
    ("#wrong", "/out_of_place/nwrong"),
];

#[derive(Deserialize)]
struct NcclReport {
    nccl_version: u32,
    args: Vec<String>,
    #[serde(default)]
    config: NcclReportConfig,
}

#[derive(Default, Deserialize)]
struct NcclReportConfig {
    /// The first rank of each process.
    #[serde(default)]
    devices: Vec<ReportedRank>,
}

#[derive(Deserialize)]
struct ReportedRank {
    #[serde(default)]
    group: i64,
    hostname: String,
    device_info: Option<String>,
}

pub fn is_report(root: &Value) -> bool {
    root["results"].is_array()
        && root.get("schema").is_none()
        && ["nccl_version", "args"].iter().any(|key| root.get(key).is_some())
}

pub fn read(root: &Value, collector: &mut Collector) -> Result<&'static str, InputError> {
    let NcclReport { nccl_version, args, config } = deserialize(root)?;
    let (first, results) = (config.devices.first(), root["results"].as_array().into_iter().flatten());
    let in_group = config.devices.iter().filter(|rank| first.is_some_and(|first| first.group == rank.group));
    let hosts = BTreeSet::from_iter(in_group.map(|rank| &rank.hostname));
    let mut preamble = Preamble::default();
    preamble.program = args.first().and_then(|path| path.rsplit('/').next()).map(excerpt);
    preamble.version = Some(format!("NCCL {nccl_version}"));
    preamble.device = first.and_then(|rank| rank.device_info.as_deref()).map(excerpt);
    preamble.stated_nodes = first.map(|_| hosts.len() as u32);
    preamble.columns = COLUMNS.map(|(name, _)| name.to_owned()).into();
    for (result, number) in results.zip(1..) {
        if result.pointer("/out_of_place/cpu_time").is_some() {
            return Err(InputError("it has `cpu_time` in place of `time`; run without -C".into()));
        }
        let cells = COLUMNS.map(|(_, path)| match result.pointer(path) {
            Some(Value::String(text)) => text.trim().to_owned(),
            other => other.unwrap_or_default().to_string(),
        });
        let words = cells.each_ref().map(String::as_str);
        collector.take(RowPosition::Row(number), None, |collector| preamble.read_row(&words, collector))?;
    }
    Ok("nccl-tests JSON")
}
