//! The top-k tables of a whole group, and the routing weights. Every rank makes the same ones from the seed.
//!
//! A kernel is given only its own rank's. The host uses the others to size buffers and to check outputs.

use std::ops::Range;

use crate::device::random::{Format, Stream};
use crate::spec::exchange::Traffic;
use crate::spec::expert_load::LayerLoad;
use crate::spec::hardware::Tile;
use crate::spec::model::GemmShape;
use crate::spec::placement::owner_in_order;
use crate::spec::routing::Routing;
use crate::spec::traffic::Copies;
use crate::spec::workload::{RankWork, Work};

/// Routing weights lie between this and twice as much, so that no expert's share of a sum is too small to miss.
const SMALLEST_WEIGHT: f64 = 0.125;

/// A token, by the rank that owns it and its position there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub rank: u32,
    pub index: u32,
}

pub struct RoutingTable {
    pub top_k: u32,
    seed: u64,
    /// For each rank, `top_k` experts for each token.
    picks: Vec<Vec<u32>>,
    /// For each expert.
    rows: Vec<u32>,
}

impl RoutingTable {
    fn new(experts: u32, top_k: u32, seed: u64, picks: Vec<Vec<u32>>) -> Self {
        let mut rows = vec![0; experts as usize];
        picks.iter().flatten().for_each(|&expert| rows[expert as usize] += 1);
        Self { top_k, seed, picks, rows }
    }

    fn drawn(load: &LayerLoad, top_k: u32, tokens: &[u32], seed: u64) -> Self {
        let draw = |(rank, &tokens)| load.draw(top_k, tokens, Stream::new(seed, rank, Format::Float).key);
        Self::new(load.experts(), top_k, seed, (0..).zip(tokens).map(draw).collect())
    }

    pub fn of_traffic(traffic: &Traffic) -> Self {
        Self::drawn(&traffic.load, traffic.top_k, &traffic.tokens, traffic.seed)
    }

    /// Where one GPU plays a rank, the table has that one rank and its experts.
    pub fn of_layer(work: &RankWork) -> Self {
        let (experts, top_k) = (work.model.experts, work.model.top_k);
        let load = match (work.routing, &work.load) {
            _ if !work.on_peers => return Self::single_gpu(work),
            (Routing::Random, _) => LayerLoad::even(experts),
            (Routing::Hot(times), _) => LayerLoad::hot(experts, times.into()),
            (Routing::Load { .. }, Some(load)) => load.clone(),
            _ => return Self::dealt(work),
        };
        Self::drawn(&load, top_k, &vec![work.tokens; work.ep as usize], work.seed)
    }

    /// Even routing: picks go round the ranks, and round each rank's experts.
    fn dealt(work: &RankWork) -> Self {
        let (experts, top_k) = (work.model.experts, work.model.top_k);
        let mut order = Vec::from_iter(0..experts);
        order.sort_by_key(|&expert| expert - first_expert(owner_in_order(expert, experts, work.ep), experts, work.ep));
        let mut turns = order.into_iter().cycle();
        let picks = (0..work.ep).map(|_| turns.by_ref().take((work.tokens * top_k) as usize).collect());
        Self::new(experts, top_k, work.seed, picks.collect())
    }

    /// The tokens are as many as give the rank's experts their rows. One picks an expert twice only where that expert has
    /// more rows than there are tokens, as when the rank has fewer than `top_k` experts.
    fn single_gpu(work: &RankWork) -> Self {
        let (top_k, mut rows) = (work.model.top_k, work.rows_by_expert());
        let total: u32 = rows.iter().sum();
        let tokens = total.div_ceil(top_k).max(1);
        (0..tokens * top_k - total).for_each(|spare| rows[(spare % work.experts) as usize] += 1);
        let sorted: Vec<_> = (0..).zip(rows).flat_map(|(expert, rows)| (0..rows).map(move |_| expert)).collect();
        let picks = (0..tokens * top_k).map(|pick| sorted[(pick % top_k * tokens + pick / top_k) as usize]);
        Self::new(work.experts, top_k, work.seed, vec![picks.collect()])
    }

    pub fn gpus(&self) -> u32 {
        self.picks.len() as u32
    }

    pub fn experts(&self) -> u32 {
        self.rows.len() as u32
    }

    pub fn tokens(&self, rank: u32) -> u32 {
        self.table(rank).len() as u32 / self.top_k
    }

    pub fn most_tokens(&self) -> u32 {
        (0..self.gpus()).map(|rank| self.tokens(rank)).max().unwrap_or(0)
    }

    /// `[token][slot]`: the experts that one rank's tokens pick.
    pub fn table(&self, rank: u32) -> &[u32] {
        &self.picks[rank as usize]
    }

    /// The positions of a token's picks in its rank's table.
    pub fn picks(&self, token: Token) -> Range<usize> {
        let top_k = self.top_k as usize;
        token.index as usize * top_k..(token.index as usize + 1) * top_k
    }

    /// The routing weight at position `pick` of a rank's table.
    pub fn weight(&self, rank: u32, pick: usize) -> f32 {
        (SMALLEST_WEIGHT + Stream::new(!self.seed, rank.into(), Format::FloatScale).value(pick as u64)) as f32
    }

    /// Laid out as [`Self::table`] is.
    pub fn weights(&self, rank: u32) -> Vec<f32> {
        (0..self.table(rank).len()).map(|pick| self.weight(rank, pick)).collect()
    }

    pub fn owner(&self, expert: u32) -> u32 {
        owner_in_order(expert, self.experts(), self.gpus())
    }

    pub fn experts_on(&self, rank: u32) -> Range<u32> {
        first_expert(rank, self.experts(), self.gpus())..first_expert(rank + 1, self.experts(), self.gpus())
    }

    /// The rows of a rank's experts as a GEMM with `tile` lays them out. The caller fills in the rest.
    pub fn work_on(&self, rank: u32, tile: &Tile) -> Work {
        let rows = self.experts_on(rank).map(|expert| self.rows[expert as usize]).collect();
        Work { kernel: String::new(), shape: GemmShape { n: 0, k: 0 }, rows, tile: tile.clone(), copies: 1 }
    }

    /// `[token's rank][expert's rank]`: the copies that travel between the two.
    pub fn copy_counts(&self, copies: Copies) -> Vec<Vec<u64>> {
        let counts_from = |picks: &Vec<u32>| {
            let (mut counts, mut last_token) = (vec![0; self.picks.len()], vec![None; self.picks.len()]);
            for (token, experts) in picks.chunks(self.top_k as usize).enumerate() {
                for to in experts.iter().map(|&expert| self.owner(expert) as usize) {
                    let is_first = last_token[to].replace(token) != Some(token);
                    counts[to] += u64::from(is_first || copies == Copies::PerExpert);
                }
            }
            counts
        };
        self.picks.iter().map(counts_from).collect()
    }
}

fn first_expert(rank: u32, experts: u32, gpus: u32) -> u32 {
    (u64::from(rank) * u64::from(experts)).div_ceil(gpus.into()) as u32
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::spec::model::{DEFAULT_MODEL, Model};
    use crate::spec::precision::Precision;

    fn traffic(gpus: u32, tokens: u32) -> Traffic {
        Traffic::uniform(&Model::find(DEFAULT_MODEL).unwrap(), gpus, tokens, 7)
    }

    fn layer(ep: u32, on_peers: bool, tokens: u32, routing: Routing) -> RoutingTable {
        RoutingTable::of_layer(&RankWork {
            kernel: String::new(),
            model: Model::find(DEFAULT_MODEL).unwrap(),
            precision: Precision::Fp8,
            ep,
            on_peers,
            experts: 384 / ep,
            rows: 6 * tokens,
            tokens,
            routing,
            load: None,
            tiles: None,
            stage: None,
            copies: 1,
            seed: 7,
        })
    }

    fn picks_differ(routing: &RoutingTable) -> bool {
        routing.picks.iter().flat_map(|table| table.chunks(6)).all(|picks| BTreeSet::from_iter(picks).len() == 6)
    }

    #[test]
    fn every_expert_is_on_its_owner_at_any_group_size() {
        for gpus in [2, 72, 128, 384] {
            let routing = RoutingTable::of_traffic(&traffic(gpus, 1));
            let owners = (0..gpus).flat_map(|rank| routing.experts_on(rank).map(move |_| rank));
            assert!(owners.eq((0..384).map(|expert| routing.owner(expert))));
        }
    }

    #[test]
    fn copies_per_token_agree_with_both_formulas() {
        let routing = RoutingTable::of_traffic(&traffic(4, 20_000));
        for copies in Copies::BOTH {
            let leaving = routing.copy_counts(copies)[0][1..].iter().sum::<u64>() as f64 / 20_000.0;
            assert!((leaving / copies.per_token(6, 4) - 1.0).abs() < 0.01, "{leaving}");
        }
    }

    #[test]
    fn the_hot_expert_gets_its_multiple_of_the_mean() {
        let times = f64::from(layer(4, true, 20_000, Routing::Hot(10)).rows[0]) / (4.0 * 20_000.0 * 6.0 / 384.0);
        assert!((times - 10.0).abs() < 0.3, "{times}");
    }

    #[test]
    fn even_routing_gives_every_expert_and_every_link_the_same() {
        let routing = layer(8, true, 16, Routing::Even);
        assert!(routing.rows == [2; 384] && picks_differ(&routing));
        assert_eq!(routing.copy_counts(Copies::PerExpert), [[12; 8]; 8]);
    }

    #[test]
    fn a_rank_on_one_gpu_has_the_rows_of_a_real_one() {
        let even = layer(32, false, 64, Routing::Even);
        assert!(even.rows == [32; 12] && even.tokens(0) == 64 && picks_differ(&even));
        assert_eq!(layer(128, false, 64, Routing::Even).rows, [128; 3]);
        let hot = layer(64, false, 64, Routing::Hot(10));
        assert_eq!((hot.tokens(0), hot.rows), (160, vec![640, 64, 64, 64, 64, 64]));
    }
}
