//! The headline curve: its points, its fit, and how well the two agree.

use std::io;

use super::wording::{self, cell, range, share};
use crate::fit::curve::Timing;
use crate::fit::finding::Finding;
use crate::record::comparison::ProbeCeilings;
use crate::record::stored::Stored;
use crate::report::chart::palette::MOST_SERIES;
use crate::report::chart::{Axis, Chart, Colour, Form, Scale, sampled, thinned};
use crate::report::document::Block;
use crate::report::knee::curve_details;
use crate::spec::threshold::Rates;
use crate::spec::units::rounded;

/// More dots than this on one curve would only overlap.
const MOST_DOTS: usize = 80;

pub fn rows_axis() -> Axis {
    Axis::new("Rows per expert", Scale::Doubling)
}

pub fn blocks(stored: &Stored, finding: &Finding, subtitle: &str) -> io::Result<Vec<Block>> {
    let ceilings = stored.as_run().map(|result| result.probe_ceilings).unwrap_or_default();
    let curves = Curves { finding, groups: thinned(finding.by_experts().collect(), MOST_SERIES) };
    let bandwidth =
        curves.rate("bandwidth", "Weight bandwidth", "TB/s", |rates| rates.tbps.0, ceilings.read_tbps.map(|c| c.0));
    let arithmetic =
        curves.rate("arithmetic", "Arithmetic", "TFLOP/s", |rates| rates.tflops.0, ceilings.matrix_tflops.map(|c| c.0));
    let charts = [curves.time(), curves.collapsed(), bandwidth, arithmetic, curves.residuals()];
    let details = finding.fit.details.iter().flat_map(curve_details);
    let repeats =
        finding.fit.repeatability.map(|within| ("Over rounds", format!("r* repeats within {} (95%)", range(within))));
    Ok(vec![
        against_peaks(finding, ceilings),
        Block::figures(charts.into_iter().flatten(), subtitle)?,
        Block::table(&["", ""], details.chain(repeats).map(|(name, value)| vec![name.into(), value])),
    ])
}

fn against_peaks(finding: &Finding, ceilings: ProbeCeilings) -> Block {
    let fit = finding.fit;
    let row = |name: &str, rates: Option<Rates>, r_star: Option<f64>| {
        let (tbps, tflops) = rates.map(|rates| (rates.tbps, rates.tflops)).unzip();
        let of_peak = rates.zip(fit.peak).filter(|(own, peak)| own != peak);
        let shares = of_peak
            .map(|(own, peak)| format!("{} and {}", share(own.tbps / peak.tbps), share(own.tflops / peak.tflops)));
        r_star.map(|r_star| vec![name.into(), rounded(r_star), cell(tbps), cell(tflops), cell(shares)])
    };
    let probed = ceilings.read_tbps.zip(ceilings.matrix_tflops).map(|(tbps, tflops)| Rates { tbps, tflops });
    let rows = [
        row("Fitted", fit.tbps.zip(fit.tflops).map(|(tbps, tflops)| Rates { tbps, tflops }), fit.r_star),
        row("Ceilings, by probe", probed, probed.map(|rates| rates.threshold(fit.precision))),
        row("Formula, by the device's clocks", fit.peak_device_clocks, fit.r_star_formula_device_clocks),
        row("Formula", fit.peak, fit.r_star_formula),
        row("Formula, with activation traffic", fit.peak, fit.r_star_formula_with_activations),
    ];
    Block::table(&["", "r*", "Bandwidth", "Arithmetic", "Of the peaks"], rows.into_iter().flatten())
}

struct Curves<'a> {
    finding: &'a Finding<'a>,
    /// The timings of each expert count that is shown.
    groups: Vec<&'a [Timing]>,
}

fn rows_swept(timings: &[Timing]) -> (f64, f64) {
    timings.iter().fold((f64::MAX, f64::MIN), |(low, high), timing| (low.min(timing.rows), high.max(timing.rows)))
}

impl Curves<'_> {
    /// From the narrowest EP on.
    fn coloured(&self) -> impl Iterator<Item = (Colour, &[Timing])> {
        self.groups.iter().rev().enumerate().map(|(index, timings)| (Colour::Series(index), *timings))
    }

    fn add_dots(&self, chart: &mut Chart, value: impl Fn(&Timing) -> f64) {
        for (colour, timings) in self.coloured() {
            let dots = thinned(timings.iter().map(|timing| (timing.rows, value(timing))).collect(), MOST_DOTS);
            chart.add(Form::Dots(dots), colour, wording::group(self.finding, timings[0].experts));
        }
    }

    /// A chart over rows, with r*'s interval behind whatever is drawn on it.
    fn start(&self, name: &str, title: &str, y: Axis) -> Chart {
        let mut chart = Chart::new(name, title, rows_axis(), y);
        self.finding
            .fit
            .interval
            .into_iter()
            .for_each(|(low, high)| chart.add(Form::Band(low, high), Colour::Grid, ""));
        chart
    }

    fn add_thresholds(&self, chart: &mut Chart) {
        let fit = self.finding.fit;
        for (r_star, colour, name) in [(fit.r_star, Colour::Ink, "r*"), (fit.r_star_formula, Colour::Peak, "formula")] {
            r_star.into_iter().for_each(|at| chart.add(Form::Upright(at), colour, format!("{name} {}", rounded(at))));
        }
    }

    /// The least time that the peaks allow for `experts`, as its two straight lines.
    fn roofline(&self, (low, high): (f64, f64), experts: f64) -> Form {
        let Finding { fit, parameters, .. } = self.finding;
        let corners = |peak: Rates| {
            let at = |rows| (rows, peak.roofline(fit.precision, experts * parameters, rows).0);
            [low, peak.threshold(fit.precision).max(low).min(high), high].map(at).to_vec()
        };
        Form::Dashes(fit.peak.map(corners).unwrap_or_default())
    }

    fn time(&self) -> Option<Chart> {
        let mut chart = self.start("time", "Time against rows per expert", Axis::new("Time, µs", Scale::Log));
        for (colour, timings) in self.coloured() {
            let (swept, experts) = (rows_swept(timings), timings[0].experts);
            chart.add(self.roofline(swept, experts), colour, "");
            if let Some(shape) = self.finding.shape() {
                chart.add(Form::Line(sampled(swept, |rows| shape.time(rows, experts).0)), colour, "");
            }
        }
        self.add_dots(&mut chart, |timing| timing.time.0);
        self.add_thresholds(&mut chart);
        let fit = self.finding.fit;
        let fitted = if fit.r_star.is_some() { " Solid lines are the fit, and the band is r*'s interval." } else { "" };
        let roofline = if fit.peak.is_some() { " Dashed lines are the roofline of the peaks." } else { "" };
        chart.captioned(format!("Dots are timings.{fitted}{roofline}"))
    }

    fn collapsed(&self) -> Option<Chart> {
        let shape = self.finding.shape().filter(|_| self.groups.len() >= 2)?;
        let mut chart = self.start(
            "collapsed",
            "One curve, once the fixed cost is removed",
            Axis::new("Time per expert, µs", Scale::Log),
        );
        let (swept, overhead) = (rows_swept(&self.finding.timings), |rows| shape.time(rows, 0.0));
        chart.add(Form::Line(sampled(swept, |rows| (shape.time(rows, 1.0) - overhead(rows)).0)), Colour::Ink, "");
        chart.add(self.roofline(swept, 1.0), Colour::Muted, "");
        self.add_dots(&mut chart, |timing| (timing.time - overhead(timing.rows)).0 / timing.experts);
        self.add_thresholds(&mut chart);
        chart.captioned(format!(
            "Each timing less {} and {:.3} µs a row, over its number of experts. Left in, that cost would move each \
             EP's knee by a different amount.",
            shape.t0, shape.g.0
        ))
    }

    fn rate(&self, name: &str, title: &str, unit: &str, part: fn(Rates) -> f64, ceiling: Option<f64>) -> Option<Chart> {
        let fit = self.finding.fit;
        let mut chart = self.start(name, &format!("{title} achieved"), Axis::new(unit, Scale::Linear));
        self.add_dots(&mut chart, |timing| part(self.finding.rates(timing)));
        let fitted = fit.tbps.zip(fit.tflops).map(|(tbps, tflops)| part(Rates { tbps, tflops }));
        let levels = [
            (fitted, Colour::Ink, "fit"),
            (ceiling, Colour::Muted, "probe"),
            (fit.peak.map(part), Colour::Peak, "peak"),
        ];
        for (level, colour, name) in levels {
            level.into_iter().for_each(|at| chart.add(Form::Level(at), colour, format!("{name} {}", rounded(at))));
        }
        chart.captioned("Each point's work over its whole time. The fitted rate leaves the fixed cost out, so points can stay well below it.")
    }

    fn residuals(&self) -> Option<Chart> {
        let shape = self.finding.shape()?;
        let mut chart = self.start("residuals", "Residuals", Axis::new("Timed over fitted, %", Scale::Linear));
        chart.add(Form::Level(0.0), Colour::Ink, "");
        self.add_dots(&mut chart, |timing| 100.0 * (timing.time / shape.time(timing.rows, timing.experts) - 1.0));
        chart.captioned("Above zero, the kernel was slower than the fit. Steps often mark a change of tile.")
    }
}
