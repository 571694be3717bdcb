//! Holds a load until the SM clock has settled under it.

use statrs::statistics::{Data, Median, Statistics};

use super::process::WorkerError;
use super::sampler::{Pace, Recording};
use crate::record::point::Heating;
use crate::spec::units::{Mhz, Micros};

/// A capped clock can ring for seconds, and is still for a moment at each turn. So it must be steady for this long.
pub const STEADY_TIME: Micros = Micros(1e6);
/// That time is cut into so many windows, whose mean clocks must agree.
const WINDOWS: usize = 4;
/// A clock that moves by less than this share in a second has settled. If it settles with a time constant of 3 s or
/// less, it is then within 1% of where it ends.
const STEADY_PER_SECOND: f64 = 0.003;
/// Ringing dies out within this time. A clock that still swings, around a mean that stays, is as steady as it gets.
const RINGING_TIME: Micros = Micros(3e6);
const BATCH_TIME: Micros = Micros(50_000.0);
const LONGEST_HEATING: Micros = Micros(12e6);

/// The length of a batch, and the SM clock in it.
type ClockReading = (Micros, f64);

/// Holds the load for `pace.settle`, and then until the SM clock is steady. `None` where there is no clock to wait for:
/// the device tells none, or the load is not `is_heavy` and no cap holds the clock down.
pub fn heat(
    case: &mut dyn Recording,
    launch: Micros,
    pace: Pace,
    is_heavy: bool,
) -> Result<Option<Heating>, WorkerError> {
    let (_, mut batch) = pace.start(case, launch)?;
    let (mut held, mut readings) = (Micros(0.0), Vec::new());
    loop {
        held = held + batch.host_time;
        readings.extend(batch.clock.map(|clock| (batch.host_time, clock.0)));
        if held >= pace.settle {
            // A load that is not kept up between batches, as that of the links, has no clock to settle to.
            let is_capped = pace.ahead.0 > 0.0 && !batch.sensors.throttle_reasons.is_empty();
            let Some(&(_, first)) = readings.first().filter(|_| is_heavy || is_capped) else { return Ok(None) };
            let steady = steady_clock(&readings);
            if steady.is_some() || held > LONGEST_HEATING {
                let latest = || windows(&readings, STEADY_TIME).next().map_or(first, mean_clock);
                return Ok(Some(Heating {
                    held_s: held.0 / 1e6,
                    first_clock_mhz: Mhz(first),
                    settled_clock_mhz: Mhz(steady.unwrap_or_else(latest)),
                    is_steady: steady.is_some(),
                }));
            }
        }
        let length = if held < pace.settle { Micros((pace.settle - held).0.min(BATCH_TIME.0)) } else { BATCH_TIME };
        let sample = batch.host_time * (batch.times.len() as f64).recip();
        batch = case.replay(pace.batch(length, sample))?;
    }
}

/// The clock that `readings` have settled to, if they have.
fn steady_clock(readings: &[ClockReading]) -> Option<f64> {
    let window_time = STEADY_TIME * (WINDOWS as f64).recip();
    let latest: Vec<_> = windows(readings, window_time).take(WINDOWS).collect();
    if latest.len() < WINDOWS {
        return None;
    }
    let means: Vec<_> = latest.iter().copied().map(mean_clock).collect();
    let count: usize = latest.iter().map(|window| window.len()).sum();
    let drift = STEADY_PER_SECOND * (STEADY_TIME - window_time).0 / 1e6 * means.iter().mean();
    // By chance alone, four means span about two standard errors.
    let chance = 2.0 * jitter(&readings[readings.len() - count..]) / (count as f64 / WINDOWS as f64).sqrt();
    if Statistics::max(&means) - Statistics::min(&means) <= drift + chance {
        return Some(means.iter().mean());
    }
    let mut spells = windows(readings, RINGING_TIME).map(mean_clock);
    let (last, before) = spells.next().zip(spells.next())?;
    ((last / before - 1.0).abs() <= STEADY_PER_SECOND).then_some(last)
}

/// Runs of readings that each last for `time` or more, from the latest back.
fn windows(mut readings: &[ClockReading], time: Micros) -> impl Iterator<Item = &[ClockReading]> {
    std::iter::from_fn(move || {
        let mut covered = Micros(0.0);
        let start = readings.iter().rposition(|&(length, _)| {
            covered = covered + length;
            covered >= time
        })?;
        readings.split_off(start..)
    })
}

fn mean_clock(readings: &[ClockReading]) -> f64 {
    let cycles: f64 = readings.iter().map(|(length, clock)| length.0 * clock).sum();
    cycles / readings.iter().map(|(length, _)| length.0).sum::<f64>()
}

/// The deviation of one reading from a smooth course, since a power cap moves the clock to and fro in steps of about 1%.
fn jitter(readings: &[ClockReading]) -> f64 {
    /// Of a second difference of normal noise: its median size over the noise's deviation.
    const MEDIAN_BEND: f64 = 1.65;
    let bends = readings.array_windows().map(|[(_, a), (_, b), (_, c)]| (a - 2.0 * b + c).abs());
    Data::new(Vec::from_iter(bends)).median() / MEDIAN_BEND
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use super::*;
    use crate::measure::sampler::tests::{pace, scripted};

    /// `clock` gives the share of 1,000 MHz after so many samples, each of about a millisecond.
    fn heating_of(clock: impl Fn(f64) -> f64) -> Heating {
        let mut device = scripted(|replay| 10.0 / clock(f64::from(replay)));
        heat(&mut device, Micros(10.0), pace(500.0), true).unwrap().unwrap()
    }

    #[test]
    fn heating_lasts_until_the_clock_is_steady_and_says_if_it_never_is() {
        assert!((1.0..1.2).contains(&heating_of(|_| 1.0).held_s));
        let sinking = heating_of(|ms| 0.8 + 0.2 * (-ms / 1000.0).exp());
        assert!(sinking.is_steady && (800.0..804.0).contains(&sinking.settled_clock_mhz.0), "{sinking:?}");
        assert!(!heating_of(|ms| 1.0 / (1.0 + ms / 10_000.0)).is_steady);
    }

    #[test]
    fn a_clock_that_rings_by_5_percent_is_waited_out_whatever_its_period_and_phase() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (period, phase) = (500.0 + 2500.0 * random.f64(), TAU * random.f64());
            let ringing = heating_of(|ms| 1.0 + 0.05 * (-ms / 1000.0).exp() * (TAU * ms / period + phase).cos());
            assert!(ringing.is_steady && (990.0..1010.0).contains(&ringing.settled_clock_mhz.0), "{ringing:?}");
        }
    }

    #[test]
    fn a_clock_that_only_jitters_or_swings_for_good_does_not_hold_the_run_up() {
        for seed in 0..100 {
            let step = |ms: f64| f64::from(fastrand::Rng::with_seed(seed << 32 | ms as u64).i32(-1..=1));
            let jittery = heating_of(|ms| 1.0 + 0.01 * step(ms));
            assert!(jittery.is_steady && jittery.held_s < 4.0, "{jittery:?}");
        }
        let swinging = heating_of(|ms| 1.0 + 0.02 * (TAU * ms / 1100.0).sin());
        assert!(swinging.is_steady && swinging.held_s < 7.0, "{swinging:?}");
    }

    #[test]
    fn a_light_load_under_no_cap_is_held_only_as_long_as_asked() {
        assert_eq!(heat(&mut scripted(|_| 10.0), Micros(10.0), pace(100.0), false).unwrap(), None);
    }
}
