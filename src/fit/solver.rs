//! Least squares on ln t for  t(r, E) = t0 + g·r + E·w·(1 + (r/r*)^p)^(1/p).

use levenberg_marquardt::{LeastSquaresProblem, LevenbergMarquardt};
use nalgebra::{DMatrix, DVector, Dyn, Owned};

use super::curve::Timing;
use crate::record::fit::separates_fixed_cost;
use crate::spec::units::Micros;

/// The five parameters of the fitted curve.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KneeModel {
    /// The time to read one expert.
    pub w: Micros,
    pub r_star: f64,
    /// The sharpness of the knee.
    pub p: f64,
    /// The fixed cost.
    pub t0: Micros,
    /// The cost of each row that does not grow with the number of experts.
    pub g: Micros,
}

impl KneeModel {
    pub fn time(&self, rows: f64, experts: f64) -> Micros {
        self.t0 + self.g * rows + self.w * (experts * self.knee(rows))
    }

    /// The time per expert, in units of `w`.
    fn knee(&self, rows: f64) -> f64 {
        (1.0 + (rows / self.r_star).powf(self.p)).powf(1.0 / self.p)
    }

    pub fn relative_error(&self, timing: &Timing) -> f64 {
        (self.time(timing.rows, timing.experts) / timing.time - 1.0).abs()
    }

    /// The best fit from several starts. `timings` must not be empty.
    pub fn fit(timings: &[Timing]) -> Self {
        let least = |value: fn(&Timing) -> f64| Micros(timings.iter().map(value).fold(f64::INFINITY, f64::min));
        let (w, shortest) = (least(|t| t.time.0 / t.experts), least(|t| t.time.0));
        let start = |r_star| Self { w, r_star, p: 2.0, t0: shortest * 0.1, g: shortest * 1e-4 };
        let fits = [10.0, 30.0, 300.0].map(|r_star| KneeProblem::new(timings, &start(r_star)).solve());
        fits.into_iter()
            .reduce(|best, next| if next.1 < best.1 { next } else { best })
            .map_or(start(30.0), |best| best.0)
    }

    /// Fits other timings, starting from this fit.
    pub fn refit(&self, timings: &[Timing]) -> Self {
        KneeProblem::new(timings, self).solve().0
    }
}

const P_BOUNDS: (f64, f64) = (1.0, 8.0);
const LN_R_STAR_BOUNDS: (f64, f64) = (0.0, 14.0);
/// The gradient of the mapping below is zero at a bound, where the solver would stick. A start is kept this far inside.
const MARGIN: f64 = 0.01;

/// Levenberg-Marquardt takes no bounds, so it works on unbounded x: w = eˣ, ln r* and p by a sine, t0 and g as squares.
/// Times are in units of the first timing's, which makes the fit independent of the unit.
struct KneeProblem<'a> {
    timings: &'a [Timing],
    unit: Micros,
    x: DVector<f64>,
}

/// The value within `bounds` that `x` stands for, and its derivative.
fn bounded(x: f64, (low, high): (f64, f64)) -> (f64, f64) {
    (low + (high - low) * (1.0 + x.sin()) / 2.0, (high - low) * x.cos() / 2.0)
}

fn unbounded(value: f64, (low, high): (f64, f64)) -> f64 {
    (2.0 * (value - low) / (high - low) - 1.0).clamp(MARGIN - 1.0, 1.0 - MARGIN).asin()
}

impl<'a> KneeProblem<'a> {
    fn new(timings: &'a [Timing], start: &KneeModel) -> Self {
        let unit = timings[0].time;
        let mut x =
            vec![(start.w / unit).ln(), unbounded(start.r_star.ln(), LN_R_STAR_BOUNDS), unbounded(start.p, P_BOUNDS)];
        if separates_fixed_cost(timings.iter().map(|timing| timing.experts)) {
            x.extend([(start.t0 / unit).sqrt().max(MARGIN), (start.g / unit).sqrt().max(MARGIN / 10.0)]);
        }
        Self { timings, unit, x: x.into() }
    }

    fn model(&self) -> KneeModel {
        let overhead = |index| self.unit * self.x.get(index).map_or(0.0, |x: &f64| x * x);
        KneeModel {
            w: self.unit * self.x[0].exp(),
            r_star: bounded(self.x[1], LN_R_STAR_BOUNDS).0.exp(),
            p: bounded(self.x[2], P_BOUNDS).0,
            t0: overhead(3),
            g: overhead(4),
        }
    }

    /// The fit and its cost.
    fn solve(self) -> (KneeModel, f64) {
        let (solved, report) = LevenbergMarquardt::new().with_tol(1e-10).with_scale_diag(false).minimize(self);
        let cost = report.objective_function;
        (solved.model(), if cost.is_nan() { f64::INFINITY } else { cost })
    }
}

impl LeastSquaresProblem<f64, Dyn, Dyn> for KneeProblem<'_> {
    type ResidualStorage = Owned<f64, Dyn>;
    type JacobianStorage = Owned<f64, Dyn, Dyn>;
    type ParameterStorage = Owned<f64, Dyn>;

    fn set_params(&mut self, x: &DVector<f64>) {
        self.x.copy_from(x);
    }

    fn params(&self) -> DVector<f64> {
        self.x.clone()
    }

    fn residuals(&self) -> Option<DVector<f64>> {
        let model = self.model();
        let residuals = self.timings.iter().map(|t| (model.time(t.rows, t.experts) / t.time).ln());
        Some(DVector::from_iterator(self.timings.len(), residuals))
    }

    fn jacobian(&self) -> Option<DMatrix<f64>> {
        let model = self.model();
        let (r_star_slope, p_slope) = (bounded(self.x[1], LN_R_STAR_BOUNDS).1, bounded(self.x[2], P_BOUNDS).1);
        let mut jacobian = DMatrix::zeros(self.timings.len(), self.x.len());
        for (mut row, timing) in jacobian.row_iter_mut().zip(self.timings) {
            let ln_ratio = (timing.rows / model.r_star).ln();
            let power = (model.p * ln_ratio).exp();
            let ln_knee = power.ln_1p() / model.p;
            let experts_time = model.w * (timing.experts * ln_knee.exp());
            let time = model.t0 + model.g * timing.rows + experts_time;
            let (experts_share, arithmetic_share) = (experts_time / time, power / (1.0 + power));
            row[0] = experts_share;
            row[1] = -experts_share * arithmetic_share * r_star_slope;
            row[2] = experts_share * (arithmetic_share * ln_ratio - ln_knee) / model.p * p_slope;
            if self.x.len() > 3 {
                row[3] = 2.0 * self.x[3] * (self.unit / time);
                row[4] = 2.0 * self.x[4] * (self.unit / time) * timing.rows;
            }
        }
        Some(jacobian)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_jacobian_matches_finite_differences() {
        let model = KneeModel { w: Micros(3.0), r_star: 100.0, p: 2.5, t0: Micros(20.0), g: Micros(0.05) };
        let timings = [(1.0, 2.0), (90.0, 8.0), (2000.0, 4.0)].map(|(r, e)| Timing::new(r, e, Micros(50.0)));
        let mut problem = KneeProblem::new(&timings, &model);
        let analytic = problem.jacobian().unwrap();
        let numeric = levenberg_marquardt::differentiate_numerically(&mut problem).unwrap();
        assert!((analytic - numeric).amax() < 1e-6);
    }
}
