//! The state of the device through a run, and the GPUs of a node beside each other.

use crate::record::point::Round;
use crate::report::chart::{Axis, Chart, Colour, Form, Scale, thinned};
use crate::report::document::Block;
use crate::report::parts::machine::{conditions, node};
use crate::report::wording::{capital, cell, short_device};
use crate::result::BenchResult;
use crate::result::curve::TimedPoint;
use crate::spec::units::rounded;

const MOST_DOTS: usize = 300;

pub fn blocks(result: &BenchResult) -> Vec<Block> {
    let mut rounds: Vec<_> =
        result.kernel_curves().into_iter().flat_map(|curve| &curve.points).flat_map(TimedPoint::rounds).collect();
    rounds.sort_by(|a, b| a.at_s.total_cmp(&b.at_s));
    let gpu = result.gpu();
    let clock = trace(
        "clock",
        "MHz",
        &rounds,
        |round| round.clock_mhz.map(|clock| clock.0),
        gpu.map(|gpu| gpu.max_clock_mhz.0),
    );
    let power = trace("power", "W", &rounds, |round| round.sensors.power_w, gpu.and_then(|gpu| gpu.power_limit_w));
    let charts = [
        clock.captioned("The clock that the SMs really ran at, from their own cycle counter."),
        power.captioned("As NVML reports it, which lags the load."),
    ];
    let subtitle = format!(
        "{}: {}",
        capital(result.origin),
        cell(result.curves.first().map(|curve| short_device(curve.device())))
    );
    let conditions = Block::Lead("Through the run:".into(), conditions(&rounds));
    vec![conditions, Block::figures(charts.into_iter().flatten(), &subtitle), node(&result.extras.node).into()]
}

fn trace(name: &str, unit: &str, rounds: &[&Round], value: fn(&Round) -> Option<f64>, limit: Option<f64>) -> Chart {
    let title = format!("{} through the run", capital(name));
    let mut chart = Chart::new(name, title, Axis::new("Seconds", Scale::Linear), Axis::new(unit, Scale::Linear));
    for (index, (is_throttled, label)) in
        [(false, "a point in one round"), (true, "with throttled samples")].into_iter().enumerate()
    {
        let own = rounds.iter().filter(|round| (round.throttled_samples > 0) == is_throttled);
        let dots = own.filter_map(|round| Some((round.at_s, value(round)?)));
        chart.add(Form::Dots(thinned(dots.collect(), MOST_DOTS)), Colour::Series(index), label);
    }
    limit.into_iter().for_each(|at| chart.add(Form::Level(at), Colour::Ink, format!("limit {}", rounded(at))));
    chart
}
