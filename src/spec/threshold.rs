//! The threshold by formula: the rows per expert at which arithmetic takes as long as reading the weights.

use serde::{Deserialize, Serialize};

use super::model::{Gemm, Model};
use super::precision::Precision;
use super::units::{Micros, Tbps, Tflops};

/// Tokens per GPU and step, where the user gives none.
pub const DECODE_TOKENS: u32 = 256;
pub const PREFILL_TOKENS: u32 = 32_768;
/// A step of more tokens than this on each GPU is prefill.
pub const LARGEST_DECODE: u32 = 2048;

/// A memory bandwidth and an arithmetic rate, peak or achieved.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    /// Memory bandwidth.
    pub tbps: Tbps,
    /// Dense arithmetic.
    pub tflops: Tflops,
}

impl Rates {
    /// r* = bytes per weight / 2 × FLOP/s ÷ bytes/s.
    pub fn threshold(self, precision: Precision) -> f64 {
        precision.bytes_per_weight() / 2.0 * self.tflops.0 / self.tbps.0
    }

    /// r* when each row also moves its inputs and outputs through memory, as two separate GEMMs do.
    /// `None` where that traffic alone outlasts the arithmetic, so that no row count is compute-bound.
    pub fn threshold_with_activations(self, precision: Precision, model: &Model) -> Option<f64> {
        let traffic = |gemm| {
            let shape = model.shape(gemm);
            f64::from(shape.k) * precision.bytes_per_input() + f64::from(shape.n) * precision.bytes_per_output()
        };
        self.threshold_with_traffic(precision, model, Gemm::BOTH.map(traffic).iter().sum())
    }

    /// The same for a fused layer, which passes only the quantised activation from one GEMM to the other.
    pub fn threshold_with_fused_activations(self, precision: Precision, model: &Model) -> Option<f64> {
        let (hidden, intermediate) = (f64::from(model.hidden), f64::from(model.intermediate));
        let inputs = (hidden + 2.0 * intermediate) * precision.bytes_per_input();
        self.threshold_with_traffic(precision, model, inputs + hidden * precision.bytes_per_output())
    }

    fn threshold_with_traffic(self, precision: Precision, model: &Model, bytes_per_row: f64) -> Option<f64> {
        let row_traffic = self.tbps.time_for(bytes_per_row);
        let gain_per_row = self.tflops.time_for(2.0 * model.parameters()).0 - row_traffic.0;
        let weight_read = self.tbps.time_for(model.parameters() * precision.bytes_per_weight());
        (gain_per_row > 0.0).then(|| weight_read.0 / gain_per_row)
    }

    /// The least time in which `weights` can be read once and applied to `rows` rows each.
    pub(crate) fn roofline(self, precision: Precision, weights: f64, rows: f64) -> Micros {
        self.tbps.time_for(weights * precision.bytes_per_weight()).max(self.tflops.time_for(2.0 * weights * rows))
    }

    /// The better of each rate.
    pub(crate) fn max(self, other: Self) -> Self {
        Self { tbps: self.tbps.max(other.tbps), tflops: self.tflops.max(other.tflops) }
    }
}

/// The EP size at which `tokens` per GPU give each expert `r_star` rows, from r = EP·T·k / N.
pub fn smallest_ep(r_star: f64, model: &Model, tokens: u32) -> f64 {
    r_star * f64::from(model.experts) / (f64::from(model.top_k) * f64::from(tokens))
}

#[cfg(test)]
mod tests {
    use super::super::catalogue::Catalogue;
    use super::super::model::DEFAULT_MODEL;
    use super::*;

    fn peak(gpu: &str, precision: Precision) -> Rates {
        Catalogue::load(None).unwrap().get(gpu).unwrap().peak(precision).unwrap()
    }

    #[test]
    fn reproduces_the_known_thresholds() {
        use Precision::{Fp4, Fp4Fp8, Fp8};
        let known =
            [("h20", Fp8, 37), ("b200", Fp4Fp8, 149), ("h200", Fp8, 206), ("b200", Fp8, 281), ("h100", Fp8, 295)];
        for (gpu, precision, expected) in known.into_iter().chain([("b200", Fp4, 299)]) {
            assert_eq!(peak(gpu, precision).threshold(precision).round(), f64::from(expected), "{gpu} {precision}");
        }
    }

    #[test]
    fn activations_raise_the_threshold_until_there_is_none() {
        let (mut model, precision) = (Model::find(DEFAULT_MODEL).unwrap(), Precision::Fp4Fp8);
        let b200 = peak("b200", precision);
        assert_eq!(b200.threshold_with_activations(precision, &model).unwrap().round(), 190.0);
        assert_eq!(b200.threshold_with_fused_activations(precision, &model).unwrap().round(), 178.0);
        (model.hidden, model.intermediate) = (256, 128);
        assert_eq!(b200.threshold_with_activations(precision, &model), None);
    }

    #[test]
    fn reproduces_the_known_smallest_eps() {
        let model = Model::find(DEFAULT_MODEL).unwrap();
        let known = [("b200", Precision::Fp4Fp8, 37.4), ("h100", Precision::Fp8, 73.8), ("h20", Precision::Fp8, 9.25)];
        for (gpu, precision, expected) in known {
            let ep = smallest_ep(peak(gpu, precision).threshold(precision), &model, 256);
            assert!((ep - expected).abs() < 0.05, "{gpu}: {ep}");
        }
    }
}
