//! The output of nccl-tests' `alltoall_perf`: the old layout, with no `root` column, and the current one.

use std::collections::BTreeSet;

use super::collector::Collector;
use super::link_tables::remote_share;
use super::table::{Rejection, bad, left_out};
use crate::record::caveat::CaveatKind;
use crate::record::link::{Direction, LinkOp};
use crate::record::source::Payload;
use crate::record::tables::{RowPosition, TransferKey};
use crate::spec::input::{InputError, excerpt};
use crate::spec::units::{Gbps, Micros};

/// The position of the `redop` column, after the size, the count and the type.
const REDUCTION: usize = 3;
const MOST_GPUS: f64 = (1 << 20) as f64;
const LARGEST_SIZE: f64 = 1e12;

/// What the comments above a table of times have said. One file may hold several runs.
#[derive(Default)]
pub struct Preamble {
    pub program: Option<String>,
    pub version: Option<String>,
    pub device: Option<String>,
    /// For a report that lists every host, but not every rank.
    pub stated_nodes: Option<u32>,
    /// Releases whose `Rank` lines have a group print `N/A` for the in-place check of an all-to-all.
    has_groups: bool,
    /// The host of each rank in the first rank's group.
    hosts: Vec<String>,
    group: Option<String>,
    /// Whether the `Rank` lines have ended, so that another starts a new run.
    has_all_ranks: bool,
    pub columns: Vec<String>,
}

pub fn is_log(text: &str) -> bool {
    text.lines().any(|line| is_header(&words(line)))
}

pub fn read(text: &str, collector: &mut Collector) -> Result<&'static str, InputError> {
    let mut preamble = Preamble::default();
    for (line, number) in text.lines().zip(1..) {
        let words = words(line);
        if words.len() > 2 && words[..2].iter().all(|word| word.parse::<u64>().is_ok()) {
            collector.take(RowPosition::Line(number), None, |collector| preamble.read_row(&words, collector))?;
        } else {
            collector.run += u32::from(is_header(&words) && collector.has_rows());
            preamble.learn(&words);
        }
    }
    Ok("nccl-tests log")
}

/// Without the comment mark, or the rank that a launcher can put before each line.
fn words(line: &str) -> Vec<&str> {
    let is_rank = |label: &str| label.trim().parse::<u32>().is_ok();
    let tagged = line.find("<stdout>:").map(|start| &line[..start + "<stdout>:".len()]);
    let bracketed = line.split_inclusive(']').next().filter(|label| {
        label.trim_start().strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).is_some_and(is_rank)
    });
    // A row is printed in three pieces, and these launchers label each piece.
    let pieces: Vec<_> = match tagged.or(bracketed) {
        Some(label) => line.split(label.trim_start()).collect(),
        None => vec![line.split_once(':').filter(|(label, _)| is_rank(label)).map_or(line, |(_, rest)| rest)],
    };
    pieces.into_iter().flat_map(|piece| piece.trim_start().trim_start_matches('#').split_whitespace()).collect()
}

fn is_header(words: &[&str]) -> bool {
    words.starts_with(&["size", "count"]) && words.contains(&"busbw")
}

impl Preamble {
    fn learn(&mut self, words: &[&str]) {
        match words {
            ["nccl-tests", "version", .., library] => {
                self.version = library.strip_prefix("nccl-library=").map(|code| format!("NCCL {}", excerpt(code)));
            }
            ["Collective", "test", "starting:", program] => self.program = Some(excerpt(program)),
            ["Collective", "test", "concluded:", ..] => *self = Self::default(),
            ["Rank", rest @ ..] if rest.contains(&"Pid") => {
                self.add_rank(rest);
                self.has_groups = rest.contains(&"Group");
                let bus = rest.iter().position(|word| word.ends_with(']'));
                self.device = bus.map(|bus| excerpt(&rest[bus + 1..].join(" ")));
            }
            _ if is_header(words) => {
                self.columns = words.iter().map(|&word| word.to_owned()).collect();
                self.has_all_ranks = true;
            }
            _ => {}
        }
    }

    fn add_rank(&mut self, words: &[&str]) {
        let after = |label: &str| words.windows(2).find(|pair| pair[0] == label).map(|pair| pair[1].to_owned());
        if std::mem::take(&mut self.has_all_ranks) || self.hosts.is_empty() {
            self.hosts = Vec::new();
            self.group = after("Group");
        }
        self.hosts.extend(after("on").filter(|_| after("Group") == self.group));
    }

    /// Where `Rank` lines are missing, a single host among the rest proves nothing.
    fn nodes(&self, gpus: u32) -> Option<u32> {
        let nodes = BTreeSet::from_iter(&self.hosts).len() as u32;
        self.stated_nodes.or((nodes > 1 || self.hosts.len() >= gpus as usize).then_some(nodes))
    }

    pub fn read_row(&self, words: &[&str], collector: &mut Collector) -> Result<(), Rejection> {
        let cells = self.cells(words);
        let figure = |column: &str, nth: usize| {
            let position = self.columns.iter().enumerate().filter(|(_, name)| *name == column).nth(nth)?.0;
            cells.get(position)?.parse::<f64>().ok().filter(|figure| figure.is_finite())
        };
        self.check_test(&cells)?;
        let [Some(size), Some(count), Some(time), Some(algbw), Some(busbw)] =
            ["size", "count", "time", "algbw", "busbw"].map(|column| figure(column, 0))
        else {
            return Err(Rejection::Incomplete("a line cut short, or broken by other output".into()));
        };
        if figure("root", 0).is_some_and(|root| root >= 0.0) {
            return other_test("it has a root");
        }
        // In a log that does not name its test, only the in-place check tells an all-to-all from an all-gather.
        if self.program.is_none() && self.has_groups && figure("#wrong", 1).is_some() {
            return other_test("it checks its in-place output, which alltoall_perf never does");
        }
        if self.program.is_none() {
            collector.warn(CaveatKind::Assumed, "The log does not name its test; it is read as alltoall_perf.");
        }
        if size == 0.0 {
            return left_out("size 0");
        }
        if figure("#wrong", 0).or(figure("error", 0)).is_some_and(|wrong| wrong > 0.0) {
            return left_out("wrong output (`#wrong` or `error` is not 0)");
        }
        // `Rank` lines can be cut off or cover several groups, while `count` is always one peer's share of `size`.
        let gpus = size / count / element_bytes(cells[2])?;
        if gpus.fract() != 0.0 || !(1.0..=MOST_GPUS).contains(&gpus) || size > LARGEST_SIZE {
            return bad(format!("`size` is {size} and `count` is {count}, which no all-to-all of {} gives", cells[2]));
        }
        let (time, gpus) = (Micros(time), gpus as u32);
        let share = remote_share(gpus)?;
        // A bandwidth is printed to two decimals or five digits, and a long time to as few as two digits.
        let agrees = |ours: f64, printed: f64, slack: f64| (ours - printed).abs() <= 0.011 + slack * printed;
        if time.0 <= 0.0 || !agrees(Gbps::of(size, time).0, algbw, 0.05) {
            return Err(Rejection::Incomplete("a time that disagrees with the bandwidth beside it".into()));
        }
        if !agrees(algbw * share, busbw, 1e-3) {
            let sign = format!("busbw is not algbw × {share:.3}, as it would be on {gpus} GPUs");
            return bad(format!("this is not an all-to-all ({sign}); run alltoall_perf"));
        }
        let source = collector.source(self.device.clone(), self.version.clone());
        let (kernel, op, payload) = ("NCCL".into(), LinkOp::plain(Direction::Both), Payload::default());
        collector.add_transfer(
            TransferKey { source, kernel, payload, op, gpus, nodes: self.nodes(gpus) },
            size * share,
            time,
        );
        Ok(())
    }

    /// One word for each column, where the old layout leaves the reduction blank.
    fn cells<'a>(&self, words: &[&'a str]) -> Vec<&'a str> {
        let mut cells = words.to_vec();
        if words.get(REDUCTION).is_none_or(|word| word.parse::<f64>().is_ok()) {
            cells.insert(REDUCTION, "none");
        }
        cells
    }

    fn check_test(&self, cells: &[&str]) -> Result<(), Rejection> {
        if let Some(program) = self.program.as_ref().filter(|program| !program.contains("alltoall_")) {
            return other_test(&format!("it ran {program}"));
        }
        if !self.columns.iter().any(|name| name == "time") {
            return bad("no `time` column comes before it; keep the log's header, and run without -C".into());
        }
        if self.columns.get(REDUCTION).is_none_or(|name| name != "redop") {
            return other_test("it has no `redop` column");
        }
        match cells[REDUCTION] {
            op @ ("sum" | "prod" | "max" | "min" | "avg" | "mulsum") => other_test(&format!("it reduces with {op}")),
            _ => Ok(()),
        }
    }
}

fn other_test(sign: &str) -> Result<(), Rejection> {
    left_out(format!("another test than alltoall_perf ({sign})"))
}

fn element_bytes(name: &str) -> Result<f64, Rejection> {
    match name {
        "int8" | "uint8" | "f8e4m3" | "f8e5m2" => Ok(1.0),
        "half" | "bfloat16" => Ok(2.0),
        "int32" | "uint32" | "float" => Ok(4.0),
        "int64" | "uint64" | "double" => Ok(8.0),
        other => left_out(format!("element type `{}`, which rstar does not know", excerpt(other))),
    }
}
