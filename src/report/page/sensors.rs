//! The state of the device through a run, and the GPUs of a node beside each other.

use std::io;

use super::wording::cell;
use crate::record::communication::NodeGpu;
use crate::record::point::{Point, Round};
use crate::record::result::Measurement;
use crate::report::chart::{Axis, Chart, Colour, Form, Scale, thinned};
use crate::report::document::Block;
use crate::report::result::conditions;
use crate::spec::units::rounded;

const MOST_DOTS: usize = 300;

pub fn blocks(run: &Measurement, subtitle: &str) -> io::Result<Vec<Block>> {
    let mut rounds: Vec<_> = run.points.iter().chain(&run.uneven_points).flat_map(Point::rounds).collect();
    rounds.sort_by(|a, b| a.at_s.total_cmp(&b.at_s));
    let gpu = run.setup.device.gpu.as_ref();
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
    // Every kernel's visits are shown, so the headline's name is left out.
    let subtitle = subtitle.split(',').next().unwrap_or_default();
    Ok(vec![
        Block::Text(cell(conditions(&rounds).map(|seen| format!("Through the run: {seen}.")))),
        Block::figures(charts.into_iter().flatten(), subtitle)?,
        Block::table(
            &["GPU", "r*", "At the fewest rows", "At the most rows", "Off the median", ""],
            run.node.iter().map(node_row),
        ),
    ])
}

fn trace(name: &str, unit: &str, rounds: &[&Round], value: fn(&Round) -> Option<f64>, limit: Option<f64>) -> Chart {
    let title = format!("{} through the run", super::wording::capital(name));
    let mut chart = Chart::new(name, title, Axis::new("Seconds", Scale::Linear), Axis::new(unit, Scale::Linear));
    for (index, (is_throttled, label)) in [(false, "a visit"), (true, "with throttled samples")].into_iter().enumerate()
    {
        let own = rounds.iter().filter(|round| (round.throttled_samples > 0) == is_throttled);
        let dots = own.filter_map(|round| Some((round.at_s, value(round)?)));
        chart.add(Form::Dots(thinned(dots.collect(), MOST_DOTS)), Colour::Series(index), label);
    }
    limit.into_iter().for_each(|at| chart.add(Form::Level(at), Colour::Ink, format!("limit {}", rounded(at))));
    chart
}

fn node_row(gpu: &NodeGpu) -> Vec<String> {
    vec![
        gpu.device.clone(),
        cell(gpu.r_star.map(rounded)),
        cell(gpu.plateau_tbps),
        cell(gpu.tail_tflops),
        cell(gpu.off_median.map(crate::report::signed_percent)),
        cell(gpu.is_outlier.then_some("outlier")),
    ]
}
