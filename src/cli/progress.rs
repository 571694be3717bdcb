//! The progress bar. Where standard error is no terminal, it is a line for each phase.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::tell;
use crate::measure::schedule::Step;
use crate::measure::sweep::Progress;
use crate::spec::units::Micros;

const TICKS: u64 = 1000;

pub struct Bar {
    bar: ProgressBar,
    rounds: u32,
    started: Instant,
    phase: String,
    /// The planned and the real time of the visits so far. Their ratio corrects the time left.
    planned: Micros,
    taken: Micros,
    /// When the visit under way began, and the time that was planned from then on.
    visit: Option<(Instant, Micros)>,
}

impl Bar {
    pub fn new(rounds: u32) -> Self {
        let style = ProgressStyle::with_template("{bar:30} {percent:>3}%  {msg}").expect("the template is valid");
        let bar = ProgressBar::new(TICKS).with_style(style).with_finish(ProgressFinish::AndClear);
        // A head start of one second keeps the first few visits from swinging the estimate.
        let (planned, taken) = (Micros(1e6), Micros(1e6));
        Self { bar, rounds, started: Instant::now(), phase: String::new(), planned, taken, visit: None }
    }
}

impl Progress for Bar {
    fn starting(&mut self, step: &Step, left: Micros) {
        if let Some((began, left_then)) = self.visit.take().filter(|(_, left_then)| *left_then > left) {
            self.planned = self.planned + (left_then - left);
            self.taken = self.taken + began.elapsed().into();
        }
        self.visit = matches!(step, Step::Visit { .. }).then(|| (Instant::now(), left));
        let (elapsed, left) = (Micros::from(self.started.elapsed()), left * (self.taken / self.planned));

        let phase = match step {
            Step::Trial(_) => "verifying and choosing tiles".into(),
            Step::Heat(_) => "heating".into(),
            Step::Rest => "cooling".into(),
            Step::Ceilings { .. } => return,
            Step::Visit { regime, round, .. } => format!("{regime}, round {} of {}", round + 1, self.rounds),
        };
        let message =
            format!("{phase}, {} left", humantime::format_duration(Duration::from_secs(left.duration().as_secs() + 1)));
        if self.bar.is_hidden() && phase != self.phase {
            tell(&message);
        }
        self.phase = phase;
        self.bar.set_position((elapsed / (elapsed + left) * TICKS as f64) as u64);
        self.bar.set_message(message);
    }

    fn warn(&mut self, warning: &str) {
        self.bar.suspend(|| tell(&format!("warning: {warning}")));
    }
}
