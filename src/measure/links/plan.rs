//! The exchanges that a config asks of a number of GPUs.

use std::collections::BTreeSet;

use crate::device::cuda::exchange::Areas;
use crate::record::communication::LinkCase;
use crate::record::setup::Setup;
use crate::spec::exchange::{Exchange, LinkKernel, Operation, Traffic};
use crate::spec::units::{Bytes, Gbps, Micros};

/// The rest of a GPU's memory is for NCCL's buffers and the driver.
const MEMORY_SHARE: f64 = 0.8;
/// Used only to foretell the time of a sweep.
const USUAL_LINK: Gbps = Gbps(300.0);
const VISIT_OVERHEAD: Micros = Micros(10_000.0);

pub struct LinkPlan<'a> {
    setup: &'a Setup,
    /// 2, 4, 8, … and the number of ranks itself.
    pub group_sizes: Vec<u32>,
    pub tokens: Vec<u32>,
    dropped_tokens: Vec<u32>,
}

impl<'a> LinkPlan<'a> {
    pub fn new(setup: &'a Setup, ranks: u32, memory: Bytes) -> Self {
        // Every rank of a group must hold an expert.
        let largest = ranks.min(setup.model.experts);
        let sizes: BTreeSet<_> =
            (1..u32::BITS).map(|power| largest.min(1 << power)).filter(|&size| size >= 2).collect();
        let mut plan =
            Self { setup, group_sizes: sizes.into_iter().collect(), tokens: Vec::new(), dropped_tokens: Vec::new() };
        let fits = |&tokens: &u32| plan.areas_for(tokens).total() as f64 <= MEMORY_SHARE * memory.0 as f64;
        (plan.tokens, plan.dropped_tokens) = setup.config.links.tokens.iter().copied().partition(fits);
        plan
    }

    /// Names the exchanges that do not fit, if there are any.
    pub fn dropped(&self) -> Option<String> {
        let tokens = &self.dropped_tokens;
        (!tokens.is_empty())
            .then(|| format!("exchanges of {tokens:?} tokens do not fit in GPU memory, and are left out"))
    }

    fn traffic(&self, gpus: u32, tokens: u32, hot: bool) -> Traffic {
        let uniform = Traffic::uniform(&self.setup.model, gpus, tokens, self.setup.config.seed);
        if hot { Traffic { hot: self.setup.config.links.hot, ..uniform } } else { uniform }
    }

    pub fn exchange(&self, &LinkCase { gpus, hot, tokens, kernel, op }: &LinkCase) -> Exchange {
        Exchange { kernel, op, traffic: self.traffic(gpus, tokens, hot) }
    }

    fn areas_for(&self, tokens: u32) -> Areas {
        let sizes = self.group_sizes.iter().map(|&gpus| Areas::holding(&self.traffic(gpus, tokens, true)).rows_bytes);
        Areas { rows_bytes: sizes.max().unwrap_or(0) }
    }

    pub fn areas(&self) -> Areas {
        self.areas_for(self.tokens.iter().copied().max().unwrap_or(0))
    }

    /// Each visit with its round. Cases that share a routing table stay together, since a large one is slow to make.
    pub fn visits(&self, reach: u32, has_nccl: bool) -> Vec<(LinkCase, u32)> {
        let links = &self.setup.config.links;
        let routings = if links.hot > 1.0 { &[false, true][..] } else { &[false] };
        let sizes = self.group_sizes.iter().flat_map(|&gpus| self.tokens.iter().map(move |&tokens| (gpus, tokens)));
        let mut tables: Vec<_> =
            sizes.flat_map(|(gpus, tokens)| routings.iter().map(move |&hot| (gpus, tokens, hot))).collect();
        let mut random = fastrand::Rng::with_seed(self.setup.config.seed);
        let mut visits = Vec::new();
        for round in 0..links.rounds {
            random.shuffle(&mut tables);
            if round == 0 {
                // A small transfer among all ranks comes first, so that a broken link shows at once.
                tables.sort_by_key(|&(gpus, tokens, _)| {
                    (Some(&tokens), Some(&gpus)) != (self.tokens.first(), self.group_sizes.last())
                });
            }
            for &(gpus, tokens, hot) in &tables {
                let kernels = [(LinkKernel::Native, gpus <= reach), (LinkKernel::Nccl, has_nccl)].into_iter();
                let kernels = kernels.filter_map(|(kernel, can_run)| can_run.then_some(kernel));
                let mut pairs: Vec<_> =
                    kernels.flat_map(|kernel| Operation::ALL_TO_ALL.map(|op| (kernel, op))).collect();
                if gpus <= reach && !hot && Some(&tokens) == self.tokens.last() {
                    pairs.push((LinkKernel::Native, Operation::PeerCopy));
                }
                random.shuffle(&mut pairs);
                visits
                    .extend(pairs.into_iter().map(|(kernel, op)| (LinkCase { gpus, hot, tokens, kernel, op }, round)));
            }
        }
        visits
    }

    pub fn planned_time(&self, case: &LinkCase) -> Micros {
        let (links, traffic) = (&self.setup.config.links, self.traffic(1, case.tokens, false));
        let launch =
            USUAL_LINK.time_for(f64::from(case.tokens) * f64::from(traffic.top_k) * traffic.row_bytes(case.op) as f64);
        VISIT_OVERHEAD + launch.max(Micros::from_millis(links.sample_ms)) * f64::from(links.samples + 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure::doctor::this_build;
    use crate::spec::catalogue::Catalogue;
    use crate::spec::config::Config;
    use crate::spec::model::Model;
    use crate::spec::precision::Precision;

    fn setup(model: &str) -> Setup {
        let device = Catalogue::load(None).unwrap().get("gb200").unwrap().as_hardware();
        Setup {
            build: this_build(),
            precision: Precision::Fp8,
            kernels: Vec::new(),
            device,
            free_memory_bytes: None,
            datasheet: None,
            model: Model::find(model).unwrap(),
            config_name: String::new(),
            config: Config::find("quick").unwrap().sweep(true).unwrap(),
        }
    }

    #[test]
    fn a_rack_of_72_and_a_job_of_256_fit_their_gpus() {
        let setup = setup("deepseek-v4.1-flash");
        let rack = LinkPlan::new(&setup, 72, setup.device.memory_bytes);
        assert_eq!((rack.group_sizes, rack.tokens.last()), (vec![2, 4, 8, 16, 32, 64, 72], Some(&32_768)));
        let job = LinkPlan::new(&setup, 256, setup.device.memory_bytes);
        assert_eq!((job.group_sizes.last(), job.dropped_tokens.len()), (Some(&256), 0));
        assert_eq!(LinkPlan::new(&setup, 8, Bytes(4 << 30)).dropped_tokens, [32_768]);
    }

    #[test]
    fn no_group_has_more_gpus_than_experts() {
        let setup = setup("mixtral-8x7b");
        assert_eq!(LinkPlan::new(&setup, 72, setup.device.memory_bytes).group_sizes, [2, 4, 8]);
    }

    #[test]
    fn native_kernels_stay_within_reach_and_the_smallest_transfer_is_first() {
        let setup = setup("deepseek-v4.1-flash");
        let visits = LinkPlan::new(&setup, 16, setup.device.memory_bytes).visits(8, true);
        let widest = |kernel| visits.iter().filter(|(case, _)| case.kernel == kernel).map(|(case, _)| case.gpus).max();
        assert_eq!((widest(LinkKernel::Native), widest(LinkKernel::Nccl)), (Some(8), Some(16)));
        assert_eq!((visits[0].0.gpus, visits[0].0.tokens), (16, 1));
    }
}
