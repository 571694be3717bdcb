//! The memory that a GPU's experts take.

use super::planner::Planner;
use crate::spec::precision::Precision;
use crate::spec::units::Bytes;

impl Planner {
    /// Of a routed expert. An NVFP4 checkpoint keeps its finer scales where it is served with BF16 activations.
    pub(super) fn bytes_per_weight(&self) -> f64 {
        let is_nvfp4 = self.precision == Precision::Fp4Bf16 && self.model.precision == Some(Precision::Nvfp4);
        if is_nvfp4 { Precision::Nvfp4 } else { self.precision }.bytes_per_weight()
    }

    /// The bytes of one layer's shared experts and of `slots` routed ones. Shared experts never go below FP8, nor below
    /// the activations.
    pub(super) fn layer_weights(&self, slots: u32) -> f64 {
        let routed = self.bytes_per_weight();
        let shared = routed.max(self.precision.bytes_per_input()).max(1.0);
        (f64::from(slots) * routed + self.model.shared_experts * shared) * self.model.parameters()
    }

    /// Those of all MoE layers.
    pub(super) fn weight_bytes(&self, slots: u32) -> Option<Bytes> {
        self.model.moe_layers.map(|layers| Bytes((f64::from(layers) * self.layer_weights(slots)) as u64))
    }

    /// Whether the experts of all layers and `kv` are within the budget, where that is known.
    pub(super) fn fits(&self, slots: u32, kv: Bytes) -> Option<bool> {
        Some(self.weight_bytes(slots)?.0.saturating_add(kv.0) <= self.machine.budget()?.0)
    }
}
