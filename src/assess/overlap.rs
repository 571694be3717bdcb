//! How much of its communication a fused kernel hides.

use std::collections::BTreeMap;

use crate::record::layer::{LayerPoint, PredictedFrom};
use crate::spec::units::Micros;

/// Such a layer's prediction is its time on one GPU plus that of the fitted links, so it holds all that is needed.
pub fn set_hidden_shares(layers: &mut [LayerPoint]) {
    let times: BTreeMap<_, _> = layers.iter().map(|point| (point.case.clone(), point.time_us)).collect();
    for point in layers {
        let serial = point.predicted_us.filter(|_| point.predicted_from == Some(PredictedFrom::OneGpu));
        let parts = serial.zip(times.get(&point.case.single_gpu()));
        point.hidden_share = parts.and_then(|(serial, &alone)| hidden_share(point.time_us, alone, serial - alone));
    }
}

/// Noise can put a time outside the range from full overlap to none, and so can a kernel that is slower than its parts.
fn hidden_share(on_peers: Micros, alone: Micros, links: Micros) -> Option<f64> {
    (links.0 > 0.0).then(|| (1.0 - (on_peers - alone) / links).clamp(0.0, 1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_share_runs_from_the_sum_of_the_parts_to_the_layer_alone() {
        let share = |on_peers, links| hidden_share(Micros(on_peers), Micros(100.0), Micros(links));
        assert_eq!(
            [150.0, 140.0, 110.0, 100.0, 98.0].map(|time| share(time, 40.0)),
            [0.0, 0.0, 0.75, 1.0, 1.0].map(Some)
        );
        assert_eq!(share(100.0, 0.0), None);
    }
}
