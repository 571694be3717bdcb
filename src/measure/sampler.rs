//! Times one prepared case: briefly, or until its median is stable.

use statrs::statistics::{Data, Median, OrderStatistics};

use super::process::WorkerError;
use crate::device::{Batch, Replays};
use crate::record::entry::Samples;
use crate::record::result::FailureKind;
use crate::spec::config::{Regime, Sweep};
use crate::spec::units::{Mhz, Micros};

const FEWEST_FOR_STABILITY: usize = 8;
/// The relative half-width of the median's 95% interval at which it counts as stable.
const STABLE: f64 = 0.002;
const MOST_LAUNCHES: f64 = 4096.0;
/// No batch is longer, unless one sample is. So a deadline need not depend on the length of a step.
const LONGEST_BATCH: Micros = Micros(100_000.0);
/// The work that is left in a GPU's queue after a batch. It covers the reply, the journal and the next request.
const AHEAD: Micros = Micros(4_000.0);

/// A prepared case on its ranks.
pub trait Recording {
    /// Makes one sample out of at least `launches` launches, and returns how many it took.
    fn record(&mut self, launches: u32) -> Result<u32, WorkerError>;
    fn replay(&mut self, replays: Replays) -> Result<Batch, WorkerError>;
    /// Leaves the device idle for `time`.
    fn rest(&mut self, time: Micros) -> Result<(), WorkerError>;
}

#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// The least length of a sample.
    pub sample: Micros,
    pub fewest_samples: u32,
    /// The load that is run and thrown away first.
    pub settle: Micros,
    /// Sampling stops after this long, even if the median is not stable.
    pub budget: Micros,
    /// The rest before each sample, in the burst regime.
    pub idle: Option<Micros>,
    /// The load that stays queued after each batch, so that the GPU is never idle. Zero where it may be.
    pub ahead: Micros,
}

impl Pace {
    /// For a point whose time `kernels` kernels share.
    pub fn of(config: &Sweep, regime: Regime, kernels: usize) -> Self {
        let is_sustained = regime == Regime::Sustained;
        let holds_load = is_sustained && (config.heat_ms > 0.0 || config.settle_ms > 0.0);
        Self {
            sample: Micros::from_millis(config.sample_ms),
            fewest_samples: 3,
            settle: Micros::from_millis(if is_sustained { config.settle_ms } else { 0.0 }),
            budget: Micros::from_millis(config.point_ms / kernels.max(1) as f64),
            idle: (!is_sustained).then(|| Micros::from_millis(config.idle_ms)),
            ahead: if holds_load { AHEAD } else { Micros(0.0) },
        }
    }

    /// A batch that lasts for `length`, where a sample takes `sample`. It has at least one.
    pub fn batch(self, length: Micros, sample: Micros) -> Replays {
        // Both counts together stay within what a timer takes.
        let most = Replays::MOST / 4;
        let ahead = if self.ahead.0 > 0.0 { count(self.ahead, sample).min(most) } else { 0 };
        Replays { samples: count(Micros(length.0.min(LONGEST_BATCH.0)), sample).min(3 * most - 1), ahead }
    }

    /// Records a sample of `case` and runs it once. Returns the launches in it, and that batch.
    /// `launch` is a guess at one launch.
    pub fn start(self, case: &mut dyn Recording, launch: Micros) -> Result<(u32, Batch), WorkerError> {
        let launches = case.record(count(self.sample, launch))?;
        Ok((launches, case.replay(self.batch(Micros(0.0), launch * f64::from(launches)))?))
    }
}

/// How many of `each` fill `total`: at least one.
fn count(total: Micros, each: Micros) -> u32 {
    (total / each).ceil().clamp(1.0, MOST_LAUNCHES) as u32
}

pub fn median(times: &[Micros]) -> Micros {
    Micros(Data::new(times.iter().map(|time| time.0).collect::<Vec<_>>()).median())
}

/// A first figure for one launch, by which samples are sized.
pub fn launch_time(case: &mut dyn Recording, sample: Micros) -> Result<Micros, WorkerError> {
    let mut launches = case.record(1)?;
    // The first replay also warms the instruction and activation caches.
    let mut time = *case.replay(Replays { samples: 2, ahead: 0 })?.times.last().unwrap_or(&sample);
    if time < sample {
        launches = case.record(launches * count(sample, time).min(MOST_LAUNCHES as u32 / launches).max(1))?;
        time = median(&case.replay(Replays { samples: 1, ahead: 0 })?.times);
    }
    Ok(time * f64::from(launches).recip())
}

/// `launch` is a guess at one launch, which sizes the sample.
pub fn sample(case: &mut dyn Recording, launch: Micros, pace: Pace) -> Result<Samples, WorkerError> {
    let (launches, first) = pace.start(case, launch)?;
    // Batches are sized by the host's clock, so that a wrong device timer cannot stretch the run.
    let replay = first.host_time;
    let (mut settling, mut settled) = (vec![first], replay);
    while settled < pace.settle {
        let batch = case.replay(pace.batch(pace.settle - settled, replay))?;
        settled = settled + batch.host_time;
        settling.push(batch);
    }

    let replays = pace.batch(if pace.idle.is_some() { Micros(0.0) } else { pace.budget * 0.25 }, replay);
    let (mut batches, mut times, mut spent) = (Vec::new(), Vec::new(), Micros(0.0));
    while times.len() < pace.fewest_samples as usize || (spent < pace.budget && !is_stable(&times)) {
        if let Some(idle) = pace.idle {
            case.rest(idle)?;
        }
        let batch = case.replay(replays)?;
        spent = spent + batch.host_time + pace.idle.unwrap_or_default();
        times.extend(&batch.times);
        batches.push(batch);
    }
    Ok(Samples { busy_share: busy_share(settling.iter().chain(&batches)), ..summarise(&batches, launches)? })
}

/// `None` where the device does not tell its gaps.
fn busy_share<'a>(batches: impl Iterator<Item = &'a Batch> + Clone) -> Option<f64> {
    let busy: Micros = batches.clone().flat_map(|batch| batch.times.iter().copied()).sum();
    let idle: Micros = batches.map(|batch| batch.idle).sum::<Option<_>>()?;
    Some(busy / (busy + idle))
}

/// By the notch of a box plot (McGill, Tukey and Larsen).
fn is_stable(times: &[Micros]) -> bool {
    let mut data = Data::new(times.iter().map(|time| time.0).collect::<Vec<_>>());
    let half_width = 1.57 * data.interquartile_range() / (times.len() as f64).sqrt();
    times.len() >= FEWEST_FOR_STABILITY && half_width <= STABLE * data.median()
}

fn summarise(batches: &[Batch], launches: u32) -> Result<Samples, WorkerError> {
    let labelled = || batches.iter().flat_map(|batch| batch.times.iter().map(move |&time| (time, &batch.sensors)));
    if labelled().any(|(time, _)| !time.0.is_normal() || time.0 < 0.0) {
        return Err(WorkerError::Kernel(
            FailureKind::Fault,
            "the device's timer did not advance during a sample".into(),
        ));
    }
    let throttled = labelled().enumerate().filter(|(_, (_, sensors))| !sensors.throttle_reasons.is_empty());
    let clocks: Vec<_> = batches.iter().filter_map(|batch| batch.clock.map(|clock| clock.0)).collect();
    let mut sensors = batches.last().map(|batch| batch.sensors.clone()).unwrap_or_default();
    sensors.throttle_reasons = batches.iter().flat_map(|batch| batch.sensors.throttle_reasons.clone()).collect();
    sensors.throttle_reasons.sort();
    sensors.throttle_reasons.dedup();
    let host_time: Micros = batches.iter().map(|batch| batch.host_time).sum();
    Ok(Samples {
        launches_per_sample: launches,
        times_us: labelled().map(|(time, _)| time * f64::from(launches).recip()).collect(),
        throttled: throttled.map(|(index, _)| index).collect(),
        timer_ratio: Some(labelled().map(|(time, _)| time).sum::<Micros>() / host_time),
        clock_mhz: (!clocks.is_empty()).then(|| Mhz(Data::new(clocks).median())),
        busy_share: None,
        sensors,
    })
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// A device on which the time of a launch is a function of the replays so far. The clock is its inverse.
    pub struct Scripted<F> {
        launch_us: F,
        launches: u32,
        replays: u32,
    }

    pub fn scripted<F: Fn(u32) -> f64>(launch_us: F) -> Scripted<F> {
        Scripted { launch_us, launches: 0, replays: 0 }
    }

    impl<F: Fn(u32) -> f64> Recording for Scripted<F> {
        fn rest(&mut self, _: Micros) -> Result<(), WorkerError> {
            Ok(())
        }

        fn record(&mut self, launches: u32) -> Result<u32, WorkerError> {
            self.launches = launches;
            Ok(launches)
        }

        fn replay(&mut self, Replays { samples, .. }: Replays) -> Result<Batch, WorkerError> {
            let replays = self.replays..self.replays + samples;
            self.replays = replays.end;
            let times: Vec<_> = replays.map(|replay| Micros((self.launch_us)(replay)) * self.launches.into()).collect();
            let clock = Some(Mhz(10_000.0 / (self.launch_us)(self.replays)));
            Ok(Batch {
                host_time: times.iter().copied().sum::<Micros>() + Micros(1.0),
                times,
                clock,
                ..Batch::default()
            })
        }
    }

    pub fn pace(settle_ms: f64) -> Pace {
        let (settle, budget) = (Micros::from_millis(settle_ms), Micros::from_millis(100.0));
        Pace { sample: Micros(1000.0), fewest_samples: 3, settle, budget, idle: None, ahead: AHEAD }
    }

    fn sample_of(launch_us: fn(u32) -> f64, settle_ms: f64) -> Result<Samples, WorkerError> {
        sample(&mut scripted(launch_us), Micros(10.0), pace(settle_ms))
    }

    #[test]
    fn a_steady_case_stops_early_and_a_noisy_one_spends_its_budget() {
        let steady = sample_of(|_| 10.0, 0.0).unwrap();
        assert_eq!((steady.launches_per_sample, steady.times_us), (100, vec![Micros(10.0); 25]));
        assert_eq!(sample_of(|replay| 10.0 + f64::from(replay % 3), 0.0).unwrap().times_us.len(), 100);
    }

    #[test]
    fn the_settling_load_is_not_sampled() {
        let samples = sample_of(|replay| if replay < 20 { 8.0 } else { 10.0 }, 20.0).unwrap();
        assert!(samples.times_us.iter().all(|&time| time == Micros(10.0)));
    }

    #[test]
    fn a_launch_longer_than_the_budget_still_gets_three_samples() {
        assert!(sample_of(|_| 1e6, 0.0).unwrap().times_us.len() >= 3);
    }

    #[test]
    fn a_stopped_timer_is_a_fault() {
        assert!(matches!(sample_of(|_| 0.0, 0.0), Err(WorkerError::Kernel(FailureKind::Fault, _))));
    }
}
