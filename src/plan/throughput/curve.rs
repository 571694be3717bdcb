//! Each EP's curve of tokens a second for a GPU against those for a user, and the point to take.

use std::collections::BTreeSet;

use super::demand::Demand;
use super::outcome::{ServingAdvice, ServingPoint, StepModel};
use crate::plan::basis::Basis;
use crate::plan::memory::ExpertMemory;
use crate::plan::outcome::Row;
use crate::plan::planner::Planner;
use crate::spec::units::rounded;

const USUAL_REQUESTS: [u32; 6] = [8, 16, 32, 64, 128, 256];
/// The search for the most requests that meet a target ends here.
const MOST_SEARCHED: u32 = 4096;

impl Planner {
    /// By EP and then by requests, with the rows of the counts that all EPs have.
    pub(in crate::plan) fn serve(
        &self,
        demand: &Demand,
        model: &StepModel,
        eps: &[u32],
    ) -> (Vec<ServingPoint>, Vec<Row>) {
        let asked = if demand.requests.is_empty() { &USUAL_REQUESTS[..] } else { &demand.requests };
        let is_open = demand.requests.is_empty() && (demand.target_tps.is_some() || demand.kv_per_request.is_some());
        let (mut points, mut rows) = (Vec::new(), Vec::new());
        for &ep in eps {
            let at = |requests: u32| self.serving_point(demand, model, ep, requests);
            let (mut own, own_rows): (Vec<_>, Vec<_>) = BTreeSet::from_iter(asked).into_iter().copied().map(at).unzip();
            if is_open {
                own.extend(most_that_meet(&own, demand.target_tps, |requests| at(requests).0));
                own.sort_by_key(|point| point.requests);
            }
            points.extend(own);
            rows.extend(own_rows);
        }
        (points, rows)
    }

    fn serving_point(&self, demand: &Demand, model: &StepModel, ep: u32, requests: u32) -> (ServingPoint, Row) {
        let row = self.row(demand.tokens(requests), ep, demand.kv(requests));
        let step_us = model.step(row.times.layer_us, requests);
        let (user_tps, gpu_tps) = (model.user_tps(step_us), model.user_tps(step_us) * f64::from(requests));
        let point = ServingPoint {
            gpu: self.machine.name.clone(),
            ep,
            requests,
            tokens: row.tokens,
            redundant: row.redundant,
            lb: row.lb,
            layer_us: row.times.layer_us,
            step_us,
            user_tps,
            gpu_tps,
            cost_per_million_tokens: demand.price.map(|price| price * 1e6 / (3600.0 * gpu_tps)),
            fits: ExpertMemory::of(self).fits(row.experts_per_gpu, demand.kv(requests)),
            reachable: row.reachable,
            supported: row.supported,
        };
        (point, row)
    }

    pub(in crate::plan) fn advise_serving(
        &self,
        points: &[ServingPoint],
        target: Option<f64>,
        model: &StepModel,
    ) -> ServingAdvice {
        let most = |among: &dyn Fn(&ServingPoint) -> bool, rate: fn(&ServingPoint) -> f64| {
            points
                .iter()
                .filter(|point| among(point))
                .reduce(|best, point| if rate(point) > rate(best) { point } else { best })
        };
        let pick = most(&|point| point.meets(target), |point| point.gpu_tps);
        let verdict = match (pick, most(&ServingPoint::is_possible, |point| point.user_tps)) {
            (Some(pick), _) => format!("take {}, where {}", setting(pick), rates(pick)),
            (None, Some(fastest)) => {
                format!("out of reach; the nearest is {}, where {}", setting(fastest), rates(fastest))
            }
            (None, None) => "nothing listed fits in memory and has the GPUs, links and timings that it needs".into(),
        };
        let aim = target.map_or("For the most tokens a second".into(), |target| {
            format!("For {target} tokens a second for each user")
        });
        let emulated = if self.origin() == Basis::Emulated { ", emulated" } else { "" };
        let scope = if model.counts_rest { "" } else { ", counting only the MoE layers" };
        ServingAdvice::of(pick, target, format!("{aim}{emulated}{scope}: {verdict}."))
    }
}

/// By bisection, to within a request or 2%. `None` if that is one of `known`, which is sorted, or if no count will do.
fn most_that_meet(
    known: &[ServingPoint],
    target: Option<f64>,
    at: impl Fn(u32) -> ServingPoint,
) -> Option<ServingPoint> {
    let mut low = known.iter().rfind(|point| point.meets(target)).map_or(0, |point| point.requests);
    let mut high = known.iter().map(|point| point.requests).find(|&requests| requests > low);
    let mut best = None;
    while high.map_or(low < MOST_SEARCHED, |high| high - low > (low / 50).max(1)) {
        let point = at(high.map_or(2 * low, |high| low.midpoint(high)));
        if point.meets(target) {
            low = point.requests;
            best = Some(point);
        } else {
            high = Some(point.requests);
            // Where not even one request will do, that point shows how far off the target is.
            best = best.or((point.requests == 1).then_some(point));
        }
    }
    best
}

pub fn setting(&ServingPoint { ep, requests, redundant, .. }: &ServingPoint) -> String {
    let redundant = if redundant > 0 { format!(" and {redundant} redundant experts") } else { String::new() };
    format!("EP{ep} with {requests} request{} per GPU{redundant}", if requests == 1 { "" } else { "s" })
}

pub fn rates(point: &ServingPoint) -> String {
    let cost = point.cost_per_million_tokens.map(|cost| format!(", at {} for a million", rounded(cost)));
    let (user, gpu) = (rounded(point.user_tps), rounded(point.gpu_tps));
    format!("a user gets {user} tokens a second and a GPU makes {gpu}{}", cost.unwrap_or_default())
}
