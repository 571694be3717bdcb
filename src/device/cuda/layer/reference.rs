//! The whole layer on the CPU, for one token at a time, and how far a correct kernel may be from it.
//!
//! The reference does not quantise the activations, so it holds for any order of scaling and rounding. It bounds what
//! quantising can do to each of them instead.

use std::collections::BTreeMap;

use rayon::prelude::*;

use crate::device::cuda::exchange::routing::{RoutingTable, Token};
use crate::device::{Output, Reference};
use crate::spec::model::{Gemm, Model};
use crate::spec::precision::{Dtype, Precision};

/// These two are in `kernels/layer/swiglu.cu` as well.
pub const CLAMP: f64 = 10.0;
const SMALLEST_MAXIMUM: f64 = 1e-4;

/// Every gate and up column of a token's experts must be computed, but only this many of the output's are.
const CHECKED_COLUMNS: u32 = 256;
/// Terms err by at most their bounds, with random signs. So their sum errs by this many times the bounds' root sum of
/// squares with a chance under 10⁻⁷ (Hoeffding), and by less than that root on average.
const MOST_DEVIATIONS: f64 = 6.0;

/// A layer's inputs, with their scales applied.
pub trait LayerOperands: Sync {
    /// With the sizes that the kernel runs.
    fn model(&self) -> &Model;

    fn token(&self, token: Token) -> Vec<f32>;

    /// The weights of one output column, for an expert of the routing table. The gate's columns come before those of up.
    fn weights(&self, gemm: Gemm, expert: u32, column: u32) -> Vec<f32>;
}

/// SwiGLU, with DeepSeek's clamp. An expert without a gate has a squared ReLU.
pub fn activate(gate: Option<f64>, up: f64) -> f64 {
    let up = up.clamp(-CLAMP, CLAMP);
    up * gate.map(|gate| gate.min(CLAMP)).map_or(up.max(0.0), |gate| gate / (1.0 + (-gate).exp()))
}

/// The most by which quantising `values` to `precision`'s activations moves each of them.
pub fn quantising_bounds(values: &[f64], precision: Precision) -> Vec<f64> {
    let format = precision.format();
    let bounds = values.chunks(format.scales.block().unwrap_or(1) as usize).flat_map(|block| {
        // A scale that is a power of two may be up to twice what the block's largest value needs.
        let largest = block.iter().fold(SMALLEST_MAXIMUM, |largest, value| value.abs().max(largest));
        block.iter().map(move |value| match format.tokens {
            Dtype::E2m1 => (value.abs() / 5.0).max(largest / 12.0).min(value.abs()),
            Dtype::E4m3 => (value.abs() / 16.0).max(largest / 448.0 / 512.0),
            _ => value.abs() / 256.0,
        })
    });
    bounds.collect()
}

/// One expert's activations for one token, and how far a kernel's may be from each.
fn activations(operands: &dyn LayerOperands, precision: Precision, token: &[f32], expert: u32) -> (Vec<f32>, Vec<f32>) {
    let Model { intermediate, matrices, .. } = *operands.model();
    let product =
        |column| Reference::of_dot(token, &operands.weights(Gemm::GateUp, expert, column)).judge(0.0, precision);
    let activation = |column: u32| {
        let (gate, up) = ((matrices == 3).then(|| product(column)), product((matrices - 2) * intermediate + column));
        let at = |gate_side: f64, up_side: f64| {
            let moved = |output: Output, side: f64| output.expected + side * output.tolerance;
            activate(gate.map(|gate| moved(gate, gate_side)), moved(up, up_side))
        };
        let exact = at(0.0, 0.0);
        (exact, (at(1.0, 0.0) - exact).hypot(at(0.0, 1.0) - exact))
    };
    let (values, from_gemm): (Vec<_>, Vec<_>) = (0..intermediate).into_par_iter().map(activation).unzip();
    let bounds = quantising_bounds(&values, precision)
        .into_iter()
        .zip(from_gemm)
        .map(|(quantising, gemm)| quantising.hypot(gemm) as f32);
    (values.iter().map(|&value| value as f32).collect(), bounds.collect())
}

/// Describes what is wrong with `found` as the layer's output for `token`, if anything is.
pub fn judge(
    operands: &dyn LayerOperands,
    routing: &RoutingTable,
    precision: Precision,
    token: Token,
    found: &[f32],
) -> Option<String> {
    let (input, hidden) = (operands.token(token), operands.model().hidden);
    // An expert that is picked twice errs alike both times, so it is one term.
    let mut weights = BTreeMap::new();
    for pick in routing.picks(token) {
        *weights.entry(routing.table(token.rank)[pick]).or_insert(0.0) += f64::from(routing.weight(token.rank, pick));
    }
    let term = |(expert, weight)| (expert, weight, activations(operands, precision, &input, expert));
    let picks: Vec<(u32, f64, _)> = weights.into_iter().map(term).collect();
    let output = |column: u32| {
        let (mut expected, mut squares) = (0.0, 0.0);
        for (expert, weight, (values, bounds)) in &picks {
            let weights = operands.weights(Gemm::Down, *expert, column);
            let own = Reference::of_dot(values, &weights).judge(0.0, precision);
            expected += weight * own.expected;
            squares += weight * weight * (Reference::of_dot(bounds, &weights).squares + own.tolerance.powi(2));
        }
        (column, Output { value: found[column as usize].into(), expected, tolerance: squares.sqrt() })
    };
    // An odd step meets every lane of a vector.
    let columns = (0..hidden).rev().step_by((hidden / CHECKED_COLUMNS) as usize | 1);
    let outputs: Vec<_> = Vec::from_iter(columns).into_par_iter().map(output).collect();

    let deviation = |(_, output): &(u32, Output)| ((output.value - output.expected) / output.tolerance).abs();
    let mean_square = outputs.iter().map(|output| deviation(output).powi(2)).sum::<f64>() / outputs.len() as f64;
    let worst @ (column, Output { value, expected, tolerance }) =
        outputs.iter().max_by(|a, b| deviation(a).total_cmp(&deviation(b)))?;
    let is_right = mean_square <= 1.0 && deviation(worst) <= MOST_DEVIATIONS;
    (!is_right).then(|| {
        format!(
            "the layer's output for token {} is off by {:.1} times what rounding explains; column {column} is \
             {value:.4e}, not {expected:.4e} ± {tolerance:.1e}",
            token.index,
            mean_square.sqrt()
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::cuda::layer::inputs::{SeededLayer, SeededOperands};
    use crate::spec::exchange::Traffic;
    use crate::spec::tables::target::Architecture;

    const TOKEN: Token = Token { rank: 1, index: 0 };

    /// The layer in plain f64, with each activation cut to E4M3's three bits of mantissa.
    fn layer(operands: &SeededOperands, activate: impl Fn(f64, f64) -> f64, picks: usize) -> Vec<f32> {
        let dot = |left: &[f32], gemm, expert, column| {
            left.iter().zip(operands.weights(gemm, expert, column)).map(|(&a, b)| f64::from(a * b)).sum::<f64>()
        };
        let (input, mut sums) = (operands.token(TOKEN), vec![0.0; 128]);
        for pick in operands.routing.picks(TOKEN).take(picks) {
            let expert = operands.routing.table(TOKEN.rank)[pick];
            let exact =
                |at| activate(dot(&input, Gemm::GateUp, expert, at), dot(&input, Gemm::GateUp, expert, 128 + at));
            let rounded = |at| f32::from_bits(((exact(at) as f32).to_bits() + (1 << 19)) >> 20 << 20);
            let activations = Vec::from_iter((0..128).map(rounded));
            for (sum, column) in sums.iter_mut().zip(0..) {
                *sum +=
                    operands.routing.weight(TOKEN.rank, pick) * dot(&activations, Gemm::Down, expert, column) as f32;
            }
        }
        sums
    }

    #[test]
    fn rounding_passes_and_a_lost_expert_or_another_activation_does_not() {
        let model = Model::new("small", 16, 6, 128, 128);
        let routing = RoutingTable::of_traffic(&Traffic::uniform(&model, 2, 1, 3));
        let seeded = SeededLayer::new(model, Some(Architecture::Blackwell), Precision::Fp4Fp8, 3);
        let operands =
            SeededOperands { layer: &seeded, routing: &routing, iteration: 0, stored_at: |_, _, at| (at, at) };
        let is_right = |found: Vec<f32>| judge(&operands, &routing, Precision::Fp4Fp8, TOKEN, &found).is_none();
        let swiglu = |gate: f64, up: f64| gate.min(10.0) / (1.0 + (-gate.min(10.0)).exp()) * up.clamp(-10.0, 10.0);
        assert!(is_right(layer(&operands, swiglu, 6)));
        assert!(!is_right(layer(&operands, swiglu, 5)));
        assert!(!is_right(layer(&operands, |gate, up| swiglu(up, gate), 6)));
        assert!(!is_right(layer(&operands, |gate, up| 1.15 * swiglu(gate, up), 6)));
        let mut with_nan = layer(&operands, swiglu, 6);
        with_nan[77] = f32::NAN;
        assert!(!is_right(with_nan));
    }
}
