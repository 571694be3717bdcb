//! Tokens a second, as `rstar plan --json` prints them.

use serde::Serialize;

use crate::spec::units::{Bytes, Micros};

/// One count of requests at one EP size.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ServingPoint {
    pub gpu: String,
    pub ep: u32,
    /// On each GPU.
    pub requests: u32,
    pub tokens: u32,
    pub redundant: u32,
    pub lb: f64,
    pub layer_us: Micros,
    pub step_us: Micros,
    pub user_tps: f64,
    pub gpu_tps: f64,
    pub cost_per_million_tokens: Option<f64>,
    /// Whether the experts and the requests' KV cache are within the budget, where that is known.
    pub fits: Option<bool>,
    pub reachable: bool,
    pub supported: bool,
}

/// The point with the most tokens a second for a GPU, of those that are possible and meet the target.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ServingAdvice {
    pub target_tps: Option<f64>,
    pub gpu: Option<String>,
    pub ep: Option<u32>,
    pub requests: Option<u32>,
    pub redundant: Option<u32>,
    pub step_us: Option<Micros>,
    pub user_tps: Option<f64>,
    pub gpu_tps: Option<f64>,
    pub cost_per_million_tokens: Option<f64>,
    pub reason: String,
}

/// step = `moe_layers` × a layer + `rest_us` + `rest_per_request_us` × requests.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct StepModel {
    pub moe_layers: u32,
    pub draft: u32,
    pub accepted: f64,
    pub rest_us: Micros,
    pub rest_per_request_us: Micros,
    /// False if the step is the MoE layers alone.
    pub counts_rest: bool,
    /// What the rest was fitted to.
    pub observed: Vec<ObservedStep>,
    pub kv_bytes_per_request: Option<Bytes>,
    pub price: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ObservedStep {
    pub ep: u32,
    pub requests: u32,
    pub user_tps: f64,
    pub fitted_user_tps: f64,
}

impl ServingPoint {
    pub fn is_possible(&self) -> bool {
        self.reachable && self.supported && self.fits != Some(false)
    }

    pub fn meets(&self, target_tps: Option<f64>) -> bool {
        self.is_possible() && target_tps.is_none_or(|target| self.user_tps >= target)
    }
}

impl ServingAdvice {
    pub fn of(point: Option<&ServingPoint>, target_tps: Option<f64>, reason: String) -> Self {
        Self {
            target_tps,
            gpu: point.map(|point| point.gpu.clone()),
            ep: point.map(|point| point.ep),
            requests: point.map(|point| point.requests),
            redundant: point.map(|point| point.redundant),
            step_us: point.map(|point| point.step_us),
            user_tps: point.map(|point| point.user_tps),
            gpu_tps: point.map(|point| point.gpu_tps),
            cost_per_million_tokens: point.and_then(|point| point.cost_per_million_tokens),
            reason,
        }
    }

    pub fn picks(&self, point: &ServingPoint) -> bool {
        (self.ep, self.requests) == (Some(point.ep), Some(point.requests))
    }
}

impl StepModel {
    pub fn step(&self, layer: Micros, requests: u32) -> Micros {
        layer * self.moe_layers.into() + self.rest_us + self.rest_per_request_us * requests.into()
    }

    pub fn user_tps(&self, step: Micros) -> f64 {
        self.accepted * 1e6 / step.0
    }

    /// The fit's largest error on the observed steps, as a share.
    pub fn largest_residual(&self) -> Option<f64> {
        self.observed.iter().map(|step| (step.fitted_user_tps / step.user_tps - 1.0).abs()).reduce(f64::max)
    }
}
