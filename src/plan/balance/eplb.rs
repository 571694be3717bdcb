//! DeepSeek's expert-parallel load balancer (EPLB), which evens out tokens. It may put an expert on one GPU twice.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::spec::expert_load::LayerLoad;
use crate::spec::placement::Placement;

/// For the hierarchical form. `nodes` divides both `groups` and the GPUs, and `groups` divides the experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hierarchy {
    pub groups: usize,
    pub nodes: usize,
}

impl Hierarchy {
    pub const GLOBAL: Self = Self { groups: 1, nodes: 1 };
}

/// Whole groups go to nodes. Each node then replicates its own experts, and hands the replicas to its GPUs.
pub fn place(load: &LayerLoad, gpus: usize, slots: usize, Hierarchy { groups, nodes }: Hierarchy) -> Placement {
    let (load, size) = (load.by_expert(), load.by_expert().len() / groups);
    let on_node = |groups: Vec<usize>| {
        let experts = Vec::from_iter(groups.iter().flat_map(|group| group * size..(group + 1) * size));
        let loads = Vec::from_iter(experts.iter().map(|&expert| load[expert]));
        let (replicas, counts) = replicate(&loads, gpus / nodes * slots, usize::MAX);
        let shares = Vec::from_iter(replicas.iter().map(|&expert| loads[expert] / counts[expert] as f64));
        let held = move |slots: Vec<usize>| slots.iter().map(|&slot| experts[replicas[slot]] as u32).collect();
        pack(&shares, gpus / nodes).into_iter().map(held)
    };
    let of_groups = Vec::from_iter(load.chunks(size).map(|group| group.iter().sum()));
    Placement(pack(&of_groups, nodes).into_iter().flat_map(on_node).collect())
}

/// Each spare slot goes to the expert with the most load for each replica, unless that has `most` already. Returns
/// each slot's expert, and each expert's replicas.
pub fn replicate(loads: &[f64], slots: usize, most: usize) -> (Vec<usize>, Vec<usize>) {
    let (mut replicas, mut counts) = (Vec::from_iter(0..loads.len()), vec![1; loads.len()]);
    let ranked =
        |expert: usize, count: usize| (count < most, (loads[expert] / count as f64).to_bits(), Reverse(expert));
    let mut shares = BinaryHeap::from_iter((0..loads.len()).map(|expert| ranked(expert, 1)));
    while let Some((_, _, Reverse(hottest))) = shares.pop().filter(|_| replicas.len() < slots) {
        replicas.push(hottest);
        counts[hottest] += 1;
        shares.push(ranked(hottest, counts[hottest]));
    }
    (replicas, counts)
}

/// The heaviest item first, each into the lightest bin that has room. All bins get as many items.
fn pack(weights: &[f64], bins: usize) -> Vec<Vec<usize>> {
    let (room, mut order) = (weights.len() / bins, Vec::from_iter(0..weights.len()));
    if room > 1 {
        order.sort_by(|&a, &b| weights[b].total_cmp(&weights[a]));
    }
    let mut packed = vec![Vec::with_capacity(room); bins];
    // Floats of 0 or more are ordered as their bits are.
    let mut open = BinaryHeap::from_iter((0..bins).map(|bin| Reverse((0.0_f64.to_bits(), bin))));
    for item in order {
        let Reverse((total, bin)) = open.pop().expect("the bins have room for every item");
        packed[bin].push(item);
        if packed[bin].len() < room {
            open.push(Reverse(((f64::from_bits(total) + weights[item]).to_bits(), bin)));
        }
    }
    packed
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The example in the README of deepseek-ai/EPLB: 16 slots on 8 GPUs, with 4 groups on 2 nodes.
    #[test]
    fn reproduces_deepseeks_example() {
        for (counts, expected) in [
            ([90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86], [5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1]),
            (
                [20, 107, 104, 64, 19, 197, 187, 157, 172, 86, 16, 27],
                [7, 10, 6, 8, 6, 11, 8, 9, 2, 4, 5, 1, 5, 0, 3, 1],
            ),
        ] {
            let load = LayerLoad::of_counts(&counts.map(f64::from)).unwrap();
            assert_eq!(Vec::from_iter(place(&load, 8, 2, Hierarchy { groups: 4, nodes: 2 }).slots()), expected);
        }
    }
}
