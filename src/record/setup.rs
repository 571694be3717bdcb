//! The circumstances of a run: all that is needed to repeat it.

use serde::{Deserialize, Serialize};

use super::point::{Series, TileChoice};
use crate::spec::catalogue::Datasheet;
use crate::spec::config::Sweep;
use crate::spec::hardware::{Hardware, Kernel};
use crate::spec::model::{Gemm, GemmShape, Model};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub build: Build,
    pub device: Hardware,
    pub datasheet: Option<Datasheet>,
    pub model: Model,
    pub kernel: Kernel,
    pub config_name: String,
    pub config: Sweep,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Build {
    pub rstar: String,
    pub commit: Option<String>,
    pub nvcc: Option<String>,
    pub deepgemm: Option<String>,
}

impl Setup {
    /// The shape that is really run.
    pub fn padded_shape(&self, gemm: Gemm) -> GemmShape {
        self.model.shape(gemm).padded_to(self.kernel.shape_multiple)
    }

    /// The weights that one expert really holds, padding included.
    pub fn padded_parameters(&self) -> f64 {
        Gemm::BOTH.map(|gemm| self.padded_shape(gemm).weights() as f64).iter().sum()
    }

    /// The series to measure, headline first. The production tile is held in the first regime only.
    pub fn series(&self) -> Vec<Series> {
        let mut regimes = self.config.regimes.clone();
        regimes.sort();
        let mut series: Vec<_> = regimes.iter().map(|&regime| Series { regime, tiles: TileChoice::Tuned }).collect();
        if self.config.production_tile && self.kernel.production_tokens.is_some() {
            series.insert(1, Series { regime: regimes[0], tiles: TileChoice::Production });
        }
        series
    }

    /// The first part in which points taken under `other` would not be comparable with these.
    pub fn first_difference(&self, other: &Self) -> Option<&'static str> {
        let parts = [
            ("device", self.device == other.device),
            ("model", self.model == other.model),
            ("kernel or precision", self.kernel == other.kernel),
            ("config", self.config == other.config),
            ("build of rstar", self.build == other.build),
        ];
        parts.into_iter().find(|(_, is_same)| !is_same).map(|(part, _)| part)
    }
}
