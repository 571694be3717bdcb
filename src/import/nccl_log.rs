//! The output of nccl-tests' `alltoall_perf`: the old layout, with no `root` column, and the current one.

use super::collector::Collector;
use super::link_tables::remote_share;
use super::table::{Rejection, bad, left_out};
use crate::record::imported::{Operation, Payload};
use crate::spec::input::InputError;
use crate::spec::units::{Gbps, Micros};

/// What the comments above a table of times have said. One file may hold several runs.
#[derive(Default)]
struct Preamble {
    program: Option<String>,
    version: Option<String>,
    device: Option<String>,
    gpus: u32,
    columns: Vec<String>,
}

pub fn is_log(text: &str) -> bool {
    text.lines().any(|line| is_header(&words(line)))
}

pub fn read(text: &str, collector: &mut Collector) -> Result<&'static str, InputError> {
    let mut preamble = Preamble::default();
    for (line, number) in text.lines().zip(1..) {
        let words = words(line);
        if words.len() > 2 && words[..2].iter().all(|word| word.parse::<u64>().is_ok()) {
            let taken = collector.take(|collector| preamble.read_row(&words, collector));
            taken.map_err(|error| error.within(format!("line {number}")))?;
        } else {
            preamble.learn(&words);
        }
    }
    Ok("nccl-tests log")
}

/// Without the comment mark, or the rank that mpirun and srun can put before each line.
fn words(line: &str) -> Vec<&str> {
    let is_label = |label: &str| label.ends_with("<stdout>") || label.trim().parse::<u32>().is_ok();
    let line = line.split_once(':').filter(|(label, _)| is_label(label)).map_or(line, |(_, rest)| rest);
    line.trim_start().trim_start_matches('#').split_whitespace().collect()
}

fn is_header(words: &[&str]) -> bool {
    words.starts_with(&["size", "count"]) && words.contains(&"busbw")
}

impl Preamble {
    fn learn(&mut self, words: &[&str]) {
        match words {
            ["nccl-tests", "version", .., library] => {
                self.version = library.strip_prefix("nccl-library=").map(|code| format!("NCCL {code}"));
            }
            ["Collective", "test", "starting:", program] => self.program = Some((*program).to_owned()),
            ["Collective", "test", "concluded:", ..] => *self = Self::default(),
            ["Using", "devices"] => self.gpus = 0,
            // Ranks that were split into groups exchange within their own.
            ["Rank", _, "Group", group, ..] if *group != "0" => {}
            ["Rank", rest @ ..] if rest.contains(&"Pid") => {
                self.gpus += 1;
                let bus = rest.iter().position(|word| word.ends_with(']'));
                self.device = bus.map(|bus| rest[bus + 1..].join(" ").replace(char::is_control, ""));
            }
            _ if is_header(words) => self.columns = words.iter().map(|&word| word.to_owned()).collect(),
            _ => {}
        }
    }

    fn read_row(&self, words: &[&str], collector: &mut Collector) -> Result<(), Rejection> {
        let other_test = |sign: String| bad(format!("this is no all-to-all ({sign}); run alltoall_perf"));
        let has = |column: &str| self.columns.iter().any(|name| name == column);
        match &self.program {
            Some(program) if !program.contains("alltoall_") => return other_test(format!("it ran {program}")),
            Some(_) => {}
            None => collector.warn("The log does not name its test; it is read as alltoall_perf.".into()),
        }
        if self.gpus == 0 || !has("time") {
            let cause = "no `Rank` lines or no `time` column come before it; keep the whole log, and run without -C";
            return bad(cause.into());
        }
        // The old layout leaves the reduction blank.
        let mut rest = &words[3..];
        match rest.first().copied() {
            Some("none") => rest = &rest[1..],
            Some(op @ ("sum" | "prod" | "max" | "min" | "avg" | "mulsum")) => {
                return other_test(format!("it reduces with {op}"));
            }
            _ => {}
        }
        let figures: Vec<f64> = rest.iter().map_while(|word| word.parse().ok()).collect();
        let (root, figures) = if has("root") { (figures.first(), figures.get(1..)) } else { (None, figures.get(..)) };
        let (Ok(size), Some(&[time, algbw, busbw, ref checks @ ..])) = (words[0].parse::<f64>(), figures) else {
            return left_out("a line cut short, or broken by other output");
        };
        if root.is_some_and(|&root| root >= 0.0) {
            return other_test("it has a root".into());
        }
        if size == 0.0 {
            return left_out("size 0");
        }
        if has("#wrong") && checks.first().is_some_and(|&wrong| wrong > 0.0) {
            return left_out("wrong output (`#wrong` is not 0)");
        }
        // The printed bandwidths have two decimals, and a long time as few as two digits.
        let agrees = |ours: f64, printed: f64| (ours - printed).abs() <= 0.011 + 0.05 * printed;
        let (time, share) = (Micros(time), remote_share(self.gpus)?);
        if !agrees(Gbps::of(size, time).0, algbw) || !time.0.is_finite() {
            return left_out("a time that disagrees with the bandwidth beside it");
        }
        if !agrees(algbw * share, busbw) {
            return other_test(format!("busbw is not algbw × {share:.3}, as it would be on {} GPUs", self.gpus));
        }
        let source = collector.source(self.device.clone(), self.version.clone());
        let (kernel, op, payload) = ("NCCL".into(), "alltoall".into(), Payload::default());
        collector.add_transfer(Operation { source, kernel, payload, op, gpus: self.gpus }, size * share, time);
        Ok(())
    }
}
