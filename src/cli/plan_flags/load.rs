//! The flags that say how tokens fall on the experts, and how the experts are placed.

use std::path::PathBuf;

use clap::value_parser;

use crate::import::expert_load;
use crate::plan::balance::{Balance, Redundant};
use crate::plan::planner::Planner;
use crate::spec::input::InputError;

const LOAD: &str = "Expert load and placement";

#[derive(clap::Args)]
pub struct LoadFlags {
    /// A real expert load: SGLang's dump, TensorRT-LLM's folder, or a CSV of layer, expert and tokens
    #[arg(long, value_name = "FILE", conflicts_with_all = ["hot", "lb"], help_heading = LOAD)]
    pub load: Option<PathBuf>,
    /// One expert gets this many times the mean load
    #[arg(long, value_name = "H", default_value_t = 1.0, help_heading = LOAD)]
    hot: f64,
    /// The busiest GPU's tokens over the mean, as you measured it
    #[arg(long, value_name = "X", value_parser = imbalance, conflicts_with = "hot", help_heading = LOAD)]
    lb: Option<f64>,
    /// How experts are placed [default: time for a placement and with --redundant or --target-tps, else none]
    #[arg(long, value_enum, value_name = "KIND", help_heading = LOAD)]
    balance: Option<Balance>,
    /// Spare slots in the whole group, or `auto` for the fastest count that fits [default: 0; auto with --target-tps]
    #[arg(long, value_name = "N", help_heading = LOAD)]
    redundant: Option<Redundant>,
    /// Expert groups, which EPLB keeps within nodes; 1 for its global form [default: the model's n_group]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), help_heading = LOAD)]
    groups: Option<u32>,
    /// Make the placement from this load, and judge it on --load
    #[arg(long, value_name = "FILE", help_heading = LOAD)]
    pub placed_from: Option<PathBuf>,
}

impl LoadFlags {
    /// The planners, of which there is at least one, have one model. With a target, the plan also chooses the placement.
    pub fn apply(&self, planners: &mut [Planner], usual: Balance, has_target: bool) -> Result<(), InputError> {
        let model = planners[0].model.clone();
        let read = |path: &Option<PathBuf>| path.as_deref().map(|path| expert_load::read(path, &model)).transpose();
        let (load, placed_from) = (read(&self.load)?, read(&self.placed_from)?);
        let is_skewed = load.is_some() || self.hot != 1.0;
        let has_spare_slots = matches!(self.redundant, Some(Redundant::AtLeast(1..)));
        let wants_placement = has_target || self.redundant.is_some() || placed_from.is_some();
        let balance = self.balance.unwrap_or(match (is_skewed, wants_placement) {
            (false, _) if !has_spare_slots => Balance::None,
            (_, true) => Balance::Time,
            (_, false) => usual,
        });
        let needs_load =
            self.balance.is_some_and(|asked| asked != Balance::None) || self.redundant == Some(Redundant::Auto);
        let cause = if needs_load && !is_skewed {
            Some("--balance and --redundant auto need to know each expert's load; pass --load".into())
        } else if placed_from.is_some() && load.is_none() {
            Some("--placed-from needs a load to judge the placement on; pass --load".into())
        } else {
            let uneven = self.groups.filter(|&groups| !model.experts.is_multiple_of(groups));
            uneven
                .map(|groups| format!("{} experts do not make {groups} equal groups; correct --groups", model.experts))
        };
        cause.map_or(Ok(()), |cause| Err(InputError(cause)))?;
        let unasked = if has_target && balance != Balance::None { Redundant::Auto } else { Redundant::AtLeast(0) };
        for planner in planners {
            planner.load = load.clone();
            planner.placed_from = placed_from.clone();
            planner.hot = self.hot;
            planner.lb = self.lb;
            planner.balance = balance;
            planner.redundant = self.redundant.unwrap_or(unasked);
            planner.model.expert_groups = self.groups.or(model.expert_groups);
        }
        Ok(())
    }
}

fn imbalance(text: &str) -> Result<f64, &'static str> {
    let fix = "give the busiest GPU's tokens over the mean, from 1 to 1000; SGLang's balancedness is its inverse";
    text.parse().ok().filter(|lb| (1.0..=1000.0).contains(lb)).ok_or(fix)
}
