//! Dispatch and combine between GPUs.

use std::collections::BTreeSet;
use std::io;

use super::wording::{capital, cell, share, short_device};
use crate::fit::finding::LinkFinding;
use crate::record::link::Link;
use crate::record::stored::Stored;
use crate::report::chart::palette::MOST_SERIES;
use crate::report::chart::{Axis, Chart, Colour, Form, Scale, sampled, thinned};
use crate::report::communication::roster;
use crate::report::document::Block;
use crate::spec::units::rounded;

const MOST_CHARTS: usize = 4;
const MOST_LISTED: usize = 100;

pub fn blocks(stored: &Stored) -> io::Result<Vec<Block>> {
    let links = stored.link_findings();
    let sizes = Vec::from_iter(links.iter().map(|found| found.link.gpus).collect::<BTreeSet<_>>());
    let charts = thinned(sizes, MOST_CHARTS).into_iter().filter_map(|gpus| chart(stored, &links, gpus));
    let ranks = stored.as_run().and_then(|result| result.measurement.communication.as_ref());
    let rest = (links.len() > MOST_LISTED)
        .then(|| format!("The table shows {MOST_LISTED} of {}; result.json has them all.", links.len()));
    let header = ["Operation", "GPUs", "α, µs", "β, GB/s", "Best GB/s", "Median residual"];
    Ok(vec![
        Block::Text(cell(ranks.map(|found| roster(&found.roster) + "."))),
        Block::figures(charts, "")?,
        Block::table(&header, links.iter().take(MOST_LISTED).map(row)),
        Block::Text(cell(rest)),
    ])
}

fn row(LinkFinding { link: Link { gpus, fit, .. }, name, .. }: &LinkFinding) -> Vec<String> {
    let figures = [fit.alpha_us.0, fit.beta_gbps.0, fit.best_gbps.0].map(rounded);
    [name.clone(), gpus.to_string()].into_iter().chain(figures).chain([share(fit.residual_median)]).collect()
}

fn chart(stored: &Stored, links: &[LinkFinding], gpus: u32) -> Option<Chart> {
    let device = links.iter().find(|found| found.link.gpus == gpus)?.device;
    let mut shown: Vec<_> = links.iter().filter(|found| (found.link.gpus, found.device) == (gpus, device)).collect();
    let is_plain = |found: &&LinkFinding| !found.link.op.contains("_hot") && !found.link.op.contains("_dedup");
    if shown.iter().any(is_plain) {
        shown.retain(is_plain);
    }
    let (x, y) = (Axis::new("Bytes that leave one GPU", Scale::Log), Axis::new("Time, µs", Scale::Log));
    let mut chart = Chart::new(format!("links-ep{gpus}"), format!("Link time against bytes, {gpus} GPUs"), x, y);
    chart.subtitle = format!("{}: {}", capital(stored.origin()), short_device(device));
    for (index, found) in shown.into_iter().take(MOST_SERIES).enumerate() {
        let mut dots: Vec<_> =
            found.transfers.iter().filter(|(bytes, _)| *bytes > 0.0).map(|(bytes, time)| (*bytes, time.0)).collect();
        dots.sort_by(|a, b| a.0.total_cmp(&b.0));
        if let Some((first, last)) = dots.first().zip(dots.last()) {
            chart.add(
                Form::Line(sampled((first.0, last.0), |bytes| found.link.fit.time_for(bytes).0)),
                Colour::Series(index),
                "",
            );
        }
        chart.add(Form::Dots(thinned(dots, 40)), Colour::Series(index), &found.name);
    }
    chart.captioned("Dots are timings under even routing, and lines the fit t = α + bytes / β.")
}
