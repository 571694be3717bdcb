//! The memory that a GPU's experts take.

use super::planner::Planner;
use crate::spec::precision::Precision;
use crate::spec::units::Bytes;

pub(super) struct ExpertMemory {
    /// The bytes of one routed expert, and of a layer's shared ones.
    pub routed: f64,
    pub shared: f64,
    layers: Option<u32>,
    budget: Option<Bytes>,
}

impl ExpertMemory {
    pub fn of(planner: &Planner) -> Self {
        let Planner { model, precision, machine, .. } = planner;
        // An NVFP4 checkpoint keeps its finer scales where it is served with BF16 activations.
        let is_nvfp4 = *precision == Precision::Fp4Bf16 && model.precision == Some(Precision::Nvfp4);
        let routed = if is_nvfp4 { Precision::Nvfp4 } else { *precision }.bytes_per_weight();
        // Shared experts never go below FP8, nor below the activations.
        let shared = routed.max(precision.bytes_per_input()).max(1.0);
        Self {
            routed: routed * model.parameters(),
            shared: model.shared_experts * shared * model.parameters(),
            layers: model.moe_layers,
            budget: machine.budget(),
        }
    }

    /// Of all MoE layers, on a GPU with `slots` routed experts.
    pub fn bytes(&self, slots: u32) -> Option<Bytes> {
        let layer = f64::from(slots) * self.routed + self.shared;
        self.layers.map(|layers| Bytes((f64::from(layers) * layer) as u64))
    }

    /// Whether the experts of all layers and `kv` are within the budget, where that is known.
    pub fn fits(&self, slots: u32, kv: Bytes) -> Option<bool> {
        Some(self.bytes(slots)?.0.saturating_add(kv.0) <= self.budget?.0)
    }
}
