//! Samples one case until its median is stable or its time is spent.

use std::thread;

use serde::{Deserialize, Serialize};
use statrs::statistics::{Data, Median, OrderStatistics};

use crate::device::{Batch, Device, DeviceError};
use crate::record::journal::Samples;
use crate::spec::units::{Mhz, Micros};
use crate::spec::workload::{Probe, Work};

pub const FEWEST_SAMPLES: u32 = 3;
const FEWEST_FOR_STABILITY: usize = 8;
/// The relative half-width of the median's 95% interval at which it counts as stable.
const STABLE: f64 = 0.002;
const MOST_LAUNCHES: f64 = 4096.0;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pace {
    /// The least length of a sample.
    pub sample: Micros,
    /// The load that is run and thrown away first.
    pub settle: Micros,
    pub budget: Micros,
    /// The rest before each sample, in the burst regime.
    pub idle: Option<Micros>,
}

/// How many of `each` fill `total`: at least one.
pub fn count(total: Micros, each: Micros) -> u32 {
    (total / each).ceil().clamp(1.0, MOST_LAUNCHES) as u32
}

pub fn median(times: &[Micros]) -> Micros {
    Micros(Data::new(times.iter().map(|time| time.0).collect::<Vec<_>>()).median())
}

impl Samples {
    pub fn median(&self) -> Micros {
        median(&self.times_us)
    }
}

/// The time of one launch, from a pass just long enough to rank tiles.
pub fn trial(device: &mut dyn Device, work: &Work, sample: Micros) -> Result<Micros, DeviceError> {
    let launches = device.record(work, 1)?;
    // The first replay also warms the instruction and activation caches.
    let rough = *device.replay(2)?.times.last().unwrap_or(&sample);
    if rough >= sample {
        return Ok(rough * f64::from(launches).recip());
    }
    let launches = device.record(work, launches * count(sample, rough).min(MOST_LAUNCHES as u32 / launches).max(1))?;
    Ok(median(&device.replay(FEWEST_SAMPLES)?.times) * f64::from(launches).recip())
}

/// `launch` is a guess at one launch, which sizes the sample.
pub fn sample(device: &mut dyn Device, work: &Work, launch: Micros, pace: Pace) -> Result<Samples, DeviceError> {
    let launches = device.record(work, count(pace.sample, launch))?;
    sample_recorded(device, launches, pace)
}

/// The bytes or operations of one launch, and its samples. `None` where the device has no such probe.
pub fn sample_probe(device: &mut dyn Device, probe: Probe, pace: Pace) -> Result<Option<(f64, Samples)>, DeviceError> {
    let Some((launches, _)) = device.record_probe(probe, 1)? else { return Ok(None) };
    let launch = median(&device.replay(2)?.times) * f64::from(launches).recip();
    let Some((launches, amount)) = device.record_probe(probe, count(pace.sample, launch))? else { return Ok(None) };
    Ok(Some((amount, sample_recorded(device, launches, pace)?)))
}

fn sample_recorded(device: &mut dyn Device, launches: u32, pace: Pace) -> Result<Samples, DeviceError> {
    // Batches are sized by the host's clock, so that a wrong device timer cannot stretch the run.
    let replay = device.replay(1)?.host_time;
    let mut settled = replay;
    while settled < pace.settle {
        settled = settled + device.replay(count(pace.settle - settled, replay))?.host_time;
    }

    let batch_size = if pace.idle.is_some() { 1 } else { count(pace.budget * 0.25, replay) };
    let (mut batches, mut times, mut spent) = (Vec::new(), Vec::new(), Micros(0.0));
    while times.len() < FEWEST_SAMPLES as usize || (spent < pace.budget && !is_stable(&times)) {
        if let Some(idle) = pace.idle {
            thread::sleep(idle.duration());
        }
        let batch = device.replay(batch_size)?;
        spent = spent + batch.host_time + pace.idle.unwrap_or_default();
        times.extend(&batch.times);
        batches.push(batch);
    }
    summarise(&batches, launches)
}

/// By the notch of a box plot (McGill, Tukey and Larsen).
fn is_stable(times: &[Micros]) -> bool {
    let mut data = Data::new(times.iter().map(|time| time.0).collect::<Vec<_>>());
    let half_width = 1.57 * data.interquartile_range() / (times.len() as f64).sqrt();
    times.len() >= FEWEST_FOR_STABILITY && half_width <= STABLE * data.median()
}

fn summarise(batches: &[Batch], launches: u32) -> Result<Samples, DeviceError> {
    let labelled = || batches.iter().flat_map(|batch| batch.times.iter().map(move |&time| (time, &batch.sensors)));
    if labelled().any(|(time, _)| !time.0.is_normal() || time.0 < 0.0) {
        return Err(DeviceError::Fault("the device's timer did not advance during a sample".into()));
    }
    let throttled = labelled().enumerate().filter(|(_, (_, sensors))| !sensors.throttle_reasons.is_empty());
    let clocks: Vec<_> = batches.iter().filter_map(|batch| batch.clock.map(|clock| clock.0)).collect();
    let mut sensors = batches.last().map(|batch| batch.sensors.clone()).unwrap_or_default();
    sensors.throttle_reasons = batches.iter().flat_map(|batch| batch.sensors.throttle_reasons.clone()).collect();
    sensors.throttle_reasons.sort();
    sensors.throttle_reasons.dedup();
    Ok(Samples {
        launches_per_sample: launches,
        times_us: labelled().map(|(time, _)| time * f64::from(launches).recip()).collect(),
        throttled: throttled.map(|(index, _)| index).collect(),
        timer_ratio: labelled().map(|(time, _)| time).sum::<Micros>()
            / batches.iter().map(|batch| batch.host_time).sum(),
        clock_mhz: (!clocks.is_empty()).then(|| Mhz(Data::new(clocks).median())),
        sensors,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Output;
    use crate::spec::hardware::Tile;
    use crate::spec::model::GemmShape;
    use crate::spec::threshold::Rates;
    use crate::spec::workload::Cell;

    /// A device on which the time of a launch is a function of the replays so far.
    struct Scripted {
        launch_us: fn(u32) -> f64,
        launches: u32,
        replays: u32,
    }

    impl Device for Scripted {
        fn run_once(&mut self, _: &Work, _: &[Cell]) -> Result<Vec<Output>, DeviceError> {
            unreachable!("sampling does not verify")
        }

        fn record(&mut self, _: &Work, launches: u32) -> Result<u32, DeviceError> {
            self.launches = launches;
            Ok(launches)
        }

        fn replay(&mut self, samples: u32) -> Result<Batch, DeviceError> {
            let replays = self.replays..self.replays + samples;
            self.replays = replays.end;
            let times: Vec<_> = replays.map(|replay| Micros((self.launch_us)(replay)) * self.launches.into()).collect();
            Ok(Batch { host_time: times.iter().copied().sum::<Micros>() + Micros(1.0), times, ..Batch::default() })
        }

        fn ceilings(&mut self) -> Option<Rates> {
            None
        }
    }

    fn sample_of(launch_us: fn(u32) -> f64, settle_ms: f64) -> Result<Samples, DeviceError> {
        let tile = Tile { name: String::new(), tokens: 1 };
        let work = Work { kernel: String::new(), shape: GemmShape { n: 1, k: 1 }, rows: vec![1], tile, copies: 1 };
        let (settle, budget) = (Micros::from_millis(settle_ms), Micros::from_millis(100.0));
        let pace = Pace { sample: Micros(1000.0), settle, budget, idle: None };
        sample(&mut Scripted { launch_us, launches: 0, replays: 0 }, &work, Micros(10.0), pace)
    }

    #[test]
    fn a_steady_case_stops_early_and_a_noisy_one_spends_its_budget() {
        let steady = sample_of(|_| 10.0, 0.0).unwrap();
        assert_eq!((steady.launches_per_sample, steady.times_us.len(), steady.median()), (100, 25, Micros(10.0)));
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
        assert!(matches!(sample_of(|_| 0.0, 0.0), Err(DeviceError::Fault(_))));
    }
}
