//! Virtual time, for the GPU and for the host that feeds it. Nothing here reads the real clock.

use super::power::PowerCap;
use crate::config::Config;
use crate::sm::CycleCounter;

/// The virtual time, in nanoseconds, by which some work has finished.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub enum Completion {
    At(f64),
    Never,
}

impl Completion {
    /// Blocks for ever on work that hangs. The caller must not hold the context.
    pub fn wait(self) {
        if self == Self::Never {
            loop {
                std::thread::park();
            }
        }
    }
}

pub struct Clock {
    /// When the work submitted so far ends.
    now_ns: f64,
    is_hung: bool,
    host_ns: f64,
    /// What the host takes from the end of a wait to its next submission.
    turnaround_ns: f64,
    has_waited: bool,
    highest_hertz: f64,
    cycles: f64,
    power_cap: Option<PowerCap>,
}

impl Clock {
    /// Not zero, so that a timestamp can be told from cleared memory.
    const START_NS: f64 = 1e9;

    pub fn new(config: &Config, power_cap: Option<PowerCap>) -> Self {
        Self {
            now_ns: Self::START_NS,
            is_hung: false,
            host_ns: Self::START_NS,
            turnaround_ns: config.host_ns,
            has_waited: false,
            highest_hertz: config.sm_hertz(),
            cycles: Self::START_NS * 1e-9 * config.sm_hertz(),
            power_cap,
        }
    }

    /// The SM clock over its maximum.
    pub fn sm_share(&self) -> f64 {
        self.power_cap.as_ref().map_or(1.0, PowerCap::clock_share)
    }

    pub fn cycle_counter(&self) -> CycleCounter {
        CycleCounter { at_ns: self.now_ns, cycles: self.cycles, hertz: self.highest_hertz * self.sm_share() }
    }

    pub fn now_ns(&self) -> f64 {
        self.now_ns
    }

    pub fn host_ns(&self) -> f64 {
        self.host_ns
    }

    /// When all the work submitted so far will be done.
    pub fn completion(&self) -> Completion {
        if self.is_hung { Completion::Never } else { Completion::At(self.now_ns) }
    }

    pub fn has_passed(&self, completion: Completion) -> bool {
        matches!(completion, Completion::At(moment) if moment <= self.host_ns)
    }

    /// The host is busy or asleep for this long, while the GPU works on.
    pub fn spend_on_host(&mut self, nanoseconds: f64) {
        self.host_ns += nanoseconds;
    }

    /// Moves the host on to `completion`, and returns it.
    pub fn wait_until(&mut self, completion: Completion) -> Completion {
        if let Completion::At(moment) = completion
            && moment > self.host_ns
        {
            self.host_ns = moment;
            self.has_waited = true;
        }
        completion
    }

    /// Marks a submission. If the work before it has ended, the GPU was idle until now, however short the gap.
    pub fn submit(&mut self) {
        if std::mem::take(&mut self.has_waited) {
            self.host_ns += self.turnaround_ns;
        }
        if self.host_ns > self.now_ns {
            self.advance(self.host_ns - self.now_ns, 0.0);
        }
    }

    /// Counts work that takes `total_ns`, and keeps the tensor cores busy for `matrix_ns` of that.
    pub fn advance(&mut self, total_ns: f64, matrix_ns: f64) {
        self.cycles = self.cycle_counter().at(self.now_ns + total_ns);
        self.now_ns += total_ns;
        if let Some(power_cap) = self.power_cap.as_mut().filter(|_| total_ns > 0.0) {
            power_cap.follow(matrix_ns / total_ns, total_ns);
        }
    }

    pub fn hang(&mut self) {
        self.is_hung = true;
    }
}
