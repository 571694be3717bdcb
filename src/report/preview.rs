//! A dry run in the terminal.

use std::time::Duration;

use super::{heading, list, text_table};
use crate::record::preview::{PlannedPoint, Preview};
use crate::spec::hardware::Kernel;

pub fn render(preview: &Preview) -> String {
    let setup = &preview.setup;
    let row = |same: &[PlannedPoint]| {
        let rows = list(same.iter().map(|point| point.rows_per_expert));
        vec![same[0].ep.to_string(), same[0].experts.to_string(), list(same[0].weight_copies), rows]
    };
    let header = ["EP", "experts", "weight copies", "rows per expert"].map(String::from).to_vec();
    let points =
        text_table([header].into_iter().chain(preview.points.chunk_by(|a, b| a.experts == b.experts).map(row)));
    let series: Vec<_> =
        preview.series.iter().map(|planned| format!("{}, {}", planned.kernel, planned.series)).collect();
    let about = |seconds: f64| humantime::format_duration(Duration::from_secs(seconds.ceil() as u64));
    let expected = about(preview.expected_s);
    let links = preview.links.iter().map(|links| {
        let (sizes, tokens, time) = (list(&links.group_sizes), list(&links.tokens), about(links.expected_s));
        ("Links", format!("EP {sizes} at {tokens} tokens; {} a GPU, and about {time} more", links.memory_bytes))
    });
    let tiles = |kernel: &Kernel| format!("{}: {}", kernel.name, list(kernel.tiles.iter().map(|tile| &tile.name)));
    let (even, uneven, rounds) = (preview.points.len(), preview.uneven_points, setup.config.rounds);
    let totals = [
        ("Points", format!("{even} even and {uneven} uneven, each two GEMMs in {rounds} rounds")),
        ("Fits", series.join("\n")),
        ("Tiles", setup.kernels.iter().map(tiles).collect::<Vec<_>>().join("\n")),
        ("Memory", format!("{} of {}", preview.memory_bytes, setup.device.memory_bytes)),
        ("Expected time", format!("about {expected} (an estimate; steady points stop early)")),
    ];
    format!(
        "{}\n\n{points}\n\n{}",
        heading(setup),
        text_table(totals.into_iter().chain(links).map(|(name, value)| vec![name.into(), value]))
    )
}
