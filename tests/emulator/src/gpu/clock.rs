//! Virtual time, which only work advances, and the pacing that keeps the host's clock from running ahead of it.

use std::time::{Duration, Instant};

/// The moment, on the host's clock, by which some work would have finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Completion {
    At(Instant),
    Never,
}

impl Completion {
    pub fn has_passed(self) -> bool {
        matches!(self, Self::At(moment) if moment <= Instant::now())
    }

    pub fn wait(self) {
        match self {
            Self::At(moment) => std::thread::sleep(moment.saturating_duration_since(Instant::now())),
            Self::Never => loop {
                std::thread::park();
            },
        }
    }
}

pub struct Clock {
    now_ns: f64,
    completion: Completion,
}

impl Clock {
    /// Not zero, so that a timestamp can be told from cleared memory.
    const START_NS: f64 = 1e9;

    pub fn new() -> Self {
        Self { now_ns: Self::START_NS, completion: Completion::At(Instant::now()) }
    }

    pub fn now_ns(&self) -> f64 {
        self.now_ns
    }

    /// When all the work submitted so far will be done.
    pub fn completion(&self) -> Completion {
        self.completion
    }

    /// Marks a submission: its work starts now, or when the work before it ends.
    pub fn submit(&mut self) {
        if let Completion::At(moment) = &mut self.completion {
            *moment = Instant::now().max(*moment);
        }
    }

    pub fn advance(&mut self, nanoseconds: f64) {
        self.now_ns += nanoseconds;
        if let Completion::At(moment) = &mut self.completion {
            *moment += Duration::from_nanos(nanoseconds.ceil() as u64);
        }
    }

    pub fn hang(&mut self) {
        self.completion = Completion::Never;
    }
}
