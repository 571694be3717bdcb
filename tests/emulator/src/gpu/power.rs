//! The faults `sinking-clock` and `ringing-clock`: a power cap, under which the SM clock follows the tensor cores' load.

use std::f64::consts::TAU;
use std::sync::Arc;

use crate::config::{Config, Fault};

pub struct PowerCap {
    config: Arc<Config>,
    gpu: usize,
    /// The share of the clock that full load takes away.
    depth: f64,
    time_constant_ns: f64,
    /// Zero for a clock that does not ring.
    radians_per_ns: f64,
    /// The share by which the clock is below its maximum.
    deficit: f64,
    /// The other coordinate of the spiral on which the deficit approaches its target.
    swing: f64,
}

impl PowerCap {
    /// `None` unless the fault is planted. Starting the driver takes so long that a new context finds the GPU cool.
    pub fn of(config: &Arc<Config>, gpu: usize) -> Option<Self> {
        config.faults.iter().find_map(|fault| match *fault {
            Fault::PowerCap { percent, time_constant_ms, period_ms } => Some(Self {
                config: Arc::clone(config),
                gpu,
                depth: percent as f64 / 100.0,
                time_constant_ns: time_constant_ms as f64 * 1e6,
                radians_per_ns: period_ms.map_or(0.0, |period| TAU / (period as f64 * 1e6)),
                deficit: 0.0,
                swing: 0.0,
            }),
            _ => None,
        })
    }

    /// The SM clock over its maximum.
    pub fn clock_share(&self) -> f64 {
        1.0 - self.deficit.max(0.0)
    }

    /// Lets `nanoseconds` pass, in which the tensor cores are busy for the share `load`.
    pub fn follow(&mut self, load: f64, nanoseconds: f64) {
        let target = self.depth * load;
        let distance = self.deficit - target;
        let decay = (-nanoseconds / self.time_constant_ns).exp();
        let (sine, cosine) = (self.radians_per_ns * nanoseconds).sin_cos();
        self.deficit = target + decay * (distance * cosine - self.swing * sine);
        self.swing = decay * (distance * sine + self.swing * cosine);
        self.config.machine.gpu(self.gpu).clock_deficit.set(1.0 - self.clock_share());
    }
}
