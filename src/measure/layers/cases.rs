//! The whole layers that a config asks of some kernels.

use std::collections::BTreeSet;

use crate::measure::adapter::work::AdapterWork;
use crate::measure::extent::{expert_counts, rotated_copies, swept_rows};
use crate::measure::memory;
use crate::record::fit::TimingScope;
use crate::record::layer::{LayerCase, LayerKernel};
use crate::record::setup::Setup;
use crate::spec::routing::Routing;
use crate::spec::units::Micros;
use crate::spec::workload::RankWork;

/// Only foretells the time of a sweep.
const USUAL_EFFICIENCY: f64 = 0.5;

#[derive(Clone)]
pub struct LayerCases<'a> {
    pub setup: &'a Setup,
    pub kernels: Vec<&'a LayerKernel>,
    /// False where one device plays one rank of each EP size.
    pub on_peers: bool,
}

impl<'a> LayerCases<'a> {
    /// All that the config asks of the built-in kernels. The suite picks those that run, and their tiles.
    pub fn built_in(setup: &'a Setup, on_peers: bool) -> Self {
        let kernels = setup.layer_kernels.iter().filter(|kernel| kernel.adapter.is_none());
        Self { setup, kernels: kernels.collect(), on_peers }
    }

    /// One for each adapter, which is a process of its own.
    pub fn of_adapters(setup: &'a Setup) -> Vec<Self> {
        let adapters = setup.layer_kernels.iter().filter(|kernel| kernel.adapter.is_some());
        adapters.map(|kernel| Self { setup, kernels: vec![kernel], on_peers: false }).collect()
    }

    pub fn is_adapter(&self) -> bool {
        self.kernels.iter().any(|kernel| kernel.adapter.is_some())
    }

    pub fn all(&self) -> BTreeSet<LayerCase> {
        let too_large = self.too_large();
        self.asked().into_iter().filter(|case| !too_large.contains(case)).collect()
    }

    /// Names the points that do not fit, if there are any.
    pub fn dropped(&self) -> Option<String> {
        let too_large = self.too_large();
        let places = BTreeSet::from_iter(too_large.iter().map(|case| (case.experts, case.rows / case.experts)));
        let places = Vec::from_iter(places.iter().map(|(experts, rows)| format!("{experts}×{rows}"))).join(", ");
        let kernel = &too_large.first()?.kernel;
        Some(format!("these points of {kernel} (experts×rows) do not fit in memory, and are left out: {places}"))
    }

    /// An adapter keeps the weights of every expert count, so counts are taken from the smallest up while they fit.
    fn too_large(&self) -> BTreeSet<LayerCase> {
        if !self.is_adapter() {
            return BTreeSet::new();
        }
        let value_bytes = if self.setup.device.gpu.is_some() { 2.0 } else { 4.0 };
        let mut cases = Vec::from_iter(self.asked());
        cases.sort_by_key(|case| case.experts);
        let (mut free, mut largest, mut too_large) = (memory::budget(self.setup).0 as f64, 0.0, BTreeSet::new());
        for same in cases.chunk_by(|a, b| a.experts == b.experts) {
            let works = Vec::from_iter(same.iter().map(|case| AdapterWork::of(&self.work(case))));
            let left = free - works[0].weight_bytes(value_bytes);
            let has_room = left >= largest;
            for (case, work) in same.iter().zip(works) {
                match work.activation_bytes(value_bytes) {
                    bytes if has_room && bytes <= left => (free, largest) = (left, largest.max(bytes)),
                    _ => _ = too_large.insert(case.clone()),
                }
            }
        }
        too_large
    }

    fn asked(&self) -> BTreeSet<LayerCase> {
        let (Setup { model, config, .. }, mut cases) = (self.setup, BTreeSet::new());
        let load = config.layer_load();
        for kernel in &self.kernels {
            for (ep, experts) in self.groups(kernel) {
                for each in swept_rows(self.setup, kernel.precision, experts) {
                    // A built-in kernel takes whole tokens. One too many would put each expert just past a tile's edge.
                    let whole = (each * experts / model.top_k).max(experts.div_ceil(model.top_k));
                    let rows = if kernel.adapter.is_some() { each * experts } else { whole * model.top_k };
                    let tokens = rows.div_ceil(model.top_k);
                    let (kernel, on_peers) = (&kernel.name, self.on_peers);
                    let case = |routing| LayerCase {
                        kernel: kernel.clone(),
                        ep,
                        on_peers,
                        experts,
                        rows,
                        tokens,
                        routing,
                        tile: None,
                        stage: None,
                    };
                    let real = load.iter().filter(|_| config.uneven.covers(each));
                    let uneven = config
                        .uneven
                        .routings_at(each)
                        .chain(real.filter_map(|load| Routing::of_load(load, experts, rows / experts)));
                    cases.extend(uneven.chain([Routing::Even]).map(case));
                }
            }
        }
        cases
    }

    /// Each EP size, with the experts of one rank.
    fn groups(&self, kernel: &LayerKernel) -> Vec<(u32, u32)> {
        let (Setup { model, config, .. }, counts) = (self.setup, expert_counts(self.setup));
        let share = |divisor: u32| model.experts.div_ceil(divisor);
        // A config that gives experts for each device gives them for peers too, so long as a token finds its top-k.
        let on_peers = kernel.peer_groups.iter().map(|&ep| match config.experts.iter().max() {
            Some(&experts) => (ep, experts.max(model.top_k.div_ceil(ep))),
            None => (ep, share(ep)),
        });
        if self.on_peers {
            return on_peers.collect();
        }
        // What the links add to a fused kernel shows only beside the same rank without them.
        let twins = on_peers.filter(|_| kernel.scope == TimingScope::Fused);
        counts.into_iter().map(|experts| (share(experts), experts)).chain(twins).collect()
    }

    /// `case` must be one of these.
    pub fn work(&self, case: &LayerCase) -> RankWork {
        let LayerCase { kernel, ep, on_peers, experts, rows, tokens, routing, .. } = case.clone();
        let precision = self.setup.layer_kernel(&kernel).expect("the suite takes its kernels from the setup").precision;
        let (mut model, seed) = (self.setup.model.clone(), self.setup.config.seed);
        if on_peers && experts != model.experts.div_ceil(ep) {
            model.experts = experts * ep;
        }
        let copies = rotated_copies(self.setup, f64::from(experts) * model.parameters() * precision.bytes_per_weight());
        let load = self.setup.config.layer_load().filter(|_| matches!(routing, Routing::Load { .. }));
        RankWork {
            kernel,
            model,
            precision,
            ep,
            on_peers,
            experts,
            rows,
            tokens,
            routing,
            load,
            tiles: None,
            stage: None,
            copies,
            seed,
        }
    }

    /// The time of one launch, and the launches of one turn through the weights' copies.
    pub fn guess(&self, case: &LayerCase) -> (Micros, u32) {
        let RankWork { model, precision, experts, rows, copies, .. } = self.work(case);
        let (weights, rows) = (f64::from(experts) * model.parameters(), f64::from(rows) / f64::from(experts));
        let launch = self.setup.guessed_peak(precision).roofline(precision, weights, rows) * USUAL_EFFICIENCY.recip();
        (launch, if self.setup.device.gpu.is_some() { copies } else { 1 })
    }
}
