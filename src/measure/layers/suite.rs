//! The whole layers that a config asks of some kernels, as a suite.

use std::collections::{BTreeMap, BTreeSet};

use crate::measure::adapter::work::AdapterWork;
use crate::measure::extent::{expert_counts, rotated_copies, swept_rows};
use crate::measure::protocol::Workload;
use crate::measure::sampler::Pace;
use crate::measure::suite::{Suite, Turn};
use crate::record::case::Case;
use crate::record::fit::TimingScope;
use crate::record::layer::{LayerCase, LayerKernel};
use crate::record::setup::Setup;
use crate::spec::config::{Regime, Sweep};
use crate::spec::routing::Routing;
use crate::spec::units::Micros;
use crate::spec::workload::RankWork;

/// Only foretells the time of a sweep.
const USUAL_EFFICIENCY: f64 = 0.5;

/// Its kernels share their workers, and take their turn at a point together.
pub struct LayerSuite<'a> {
    setup: &'a Setup,
    pub kernels: Vec<&'a LayerKernel>,
    /// False where one device plays one rank of each EP size.
    on_peers: bool,
}

impl<'a> LayerSuite<'a> {
    /// All that the config asks of the built-in kernels. `BuiltInLayers` picks those that run, and their tiles.
    pub fn built_in(setup: &'a Setup, on_peers: bool) -> Self {
        let kernels = setup.layer_kernels.iter().filter(|kernel| kernel.adapter.is_none());
        Self { setup, kernels: kernels.collect(), on_peers }
    }

    /// One for each adapter, which is a process of its own.
    pub fn of_adapters(setup: &'a Setup) -> Vec<Self> {
        let adapters = setup.layer_kernels.iter().filter(|kernel| kernel.adapter.is_some());
        adapters.map(|kernel| Self { setup, kernels: vec![kernel], on_peers: false }).collect()
    }

    pub fn cases(&self, regime: Regime) -> BTreeSet<LayerCase> {
        let too_large = self.too_large();
        self.asked(regime).into_iter().filter(|case| !too_large.contains(case)).collect()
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
        if self.kernels.iter().all(|kernel| kernel.adapter.is_none()) {
            return BTreeSet::new();
        }
        let (share, value_bytes) = if self.setup.device.gpu.is_some() { (0.9, 2.0) } else { (0.5, 4.0) };
        let mut cases = Vec::from_iter(self.asked(self.setup.regimes()[0]));
        cases.sort_by_key(|case| case.experts);
        let (mut free, mut largest, mut too_large) =
            (share * self.setup.usable_memory().0 as f64, 0.0, BTreeSet::new());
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

    /// Uneven routings are timed in the first regime only.
    fn asked(&self, regime: Regime) -> BTreeSet<LayerCase> {
        let (Setup { model, config, .. }, mut cases) = (self.setup, BTreeSet::new());
        let (is_first, load) = (regime == self.setup.regimes()[0], config.layer_load());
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
                    cases.extend(uneven.filter(|_| is_first).chain([Routing::Even]).map(case));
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

    /// `case` must be one of this suite's.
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

    fn work_of(&self, case: &Case) -> RankWork {
        let Case::Layer(case) = case else { unreachable!("it is no layer") };
        self.work(case)
    }
}

impl Suite for LayerSuite<'_> {
    fn config(&self) -> &Sweep {
        &self.setup.config
    }

    fn regimes(&self) -> Vec<(Regime, String)> {
        let name = if let [only] = self.kernels[..] { only.name.as_str() } else { "layers" };
        self.setup.regimes().into_iter().map(|regime| (regime, format!("{name}, {regime}"))).collect()
    }

    fn rounds(&self) -> u32 {
        self.setup.config.rounds
    }

    fn turns(&self, regime: Regime, can_run: &dyn Fn(&Case) -> bool) -> Vec<Turn> {
        let mut turns = BTreeMap::<_, Turn>::new();
        for case in self.cases(regime) {
            let (place, case) = ((case.experts, case.rows, case.routing), Case::Layer(case));
            turns.entry(place).or_default().extend(can_run(&case).then(|| vec![case]));
        }
        turns.into_values().collect()
    }

    fn pace(&self, regime: Regime) -> Pace {
        Pace::of(&self.setup.config, regime, self.kernels.len())
    }

    fn workload(&self, case: &Case) -> Workload {
        Workload::Adapter(AdapterWork::of(&self.work_of(case)))
    }

    fn guess(&self, case: &Case) -> (Micros, u32) {
        let RankWork { model, precision, experts, rows, copies, .. } = self.work_of(case);
        let (weights, rows) = (f64::from(experts) * model.parameters(), f64::from(rows) / f64::from(experts));
        let launch = self.setup.guessed_peak(precision).roofline(precision, weights, rows) * USUAL_EFFICIENCY.recip();
        // A GPU's sample holds whole turns through the copies.
        (launch, if self.setup.device.gpu.is_some() { copies } else { 1 })
    }

    /// Each layer has buffers and inputs of its own.
    fn idles_between_turns(&self) -> bool {
        true
    }

    /// A CPU has no clock to settle, and its rounds must be spread over the whole run.
    fn flops(&self, case: &Case) -> f64 {
        let (Case::Layer(case), Some(_)) = (case, &self.setup.device.gpu) else { return 0.0 };
        2.0 * self.setup.model.parameters() * f64::from(case.rows)
    }
}
