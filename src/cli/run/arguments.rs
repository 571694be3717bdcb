//! The flags of `rstar run`, and the setup that they ask for.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::cli::tell;
use crate::device::{self, cuda};
use crate::measure::MeasureError;
use crate::measure::doctor::this_build;
use crate::measure::grid::Grid;
use crate::measure::scout::Scout;
use crate::record::journal::Journal;
use crate::record::setup::Setup;
use crate::spec::catalogue::Catalogue;
use crate::spec::config::{Config, Regime, Sweep};
use crate::spec::hardware::{DeviceChoice, DeviceId, Hardware, Kernel};
use crate::spec::input::InputError;
use crate::spec::model::{DEFAULT_MODEL, Model};
use crate::spec::precision::Precision;

const DRY_RUN_GPU: &str = "b200";

#[derive(clap::Args)]
pub struct Arguments {
    /// quick, standard, full, emulated, or the path of a TOML file
    #[arg(default_value = "quick")]
    config: String,
    /// cuda (GEMMs on the first GPU, links among all), all (GEMMs on every GPU too), cuda:N (that GPU alone), cpu,
    /// or auto (cuda, or the CPU where no NVIDIA driver is installed)
    #[arg(long, default_value = "cuda")]
    pub device: DeviceChoice,
    /// A built-in model, or a Hugging Face config.json or its folder [default: deepseek-v4.1-flash]
    #[arg(long)]
    model: Option<String>,
    /// fp4-fp8, fp8, fp4 or bf16, weights first [default: the first of fp4-fp8, fp8 and bf16 that the GPU has]
    #[arg(long)]
    precision: Option<Precision>,
    /// The GEMMs to time: deepgemm, native, cublaslt [default: all that fit]
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<String>,
    /// Power regimes, in place of the config's
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    regime: Vec<Regime>,
    /// Seed for the data and the order of points, in place of the config's
    #[arg(long)]
    seed: Option<u64>,
    /// A TOML file of GPUs to add to the catalogue, or to correct in it
    #[arg(long, value_name = "FILE")]
    catalogue: Option<PathBuf>,
    /// The folder for result.json and the journal [default: a new one under rstar-results/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Go on with the interrupted run in --out
    #[arg(long, requires = "out")]
    pub resume: bool,
    /// Measure nothing, and write the result that the journal in --out holds. This needs no GPU
    #[arg(long, requires = "out", conflicts_with_all = ["config", "device", "model", "precision", "kernel", "regime", "seed", "catalogue", "resume", "dry_run"])]
    replay: bool,
    /// List the points, memory and expected time, and measure nothing
    #[arg(long, conflicts_with = "resume")]
    pub dry_run: bool,
    /// With --dry-run, plan for this GPU of the catalogue rather than the one installed
    #[arg(long, requires = "dry_run", conflicts_with = "device")]
    gpu: Option<String>,
}

/// What the flags and their files ask for, on any device of one kind.
pub struct Order<'a> {
    pub arguments: &'a Arguments,
    config_name: String,
    sweep: Sweep,
    catalogue: Catalogue,
    model: Model,
}

impl Arguments {
    pub fn folder_to_replay(&self) -> Option<&Path> {
        self.out.as_deref().filter(|_| self.replay)
    }

    pub fn folder(&self, id: DeviceId) -> PathBuf {
        let name = format!("{}-{id}", humantime::format_rfc3339_seconds(SystemTime::now())).replace(':', "");
        self.out.clone().unwrap_or_else(|| Path::new("rstar-results").join(name))
    }

    /// Files and names are checked before the driver is started, which can take seconds.
    pub fn order(&self, is_gpu: bool) -> Result<Order<'_>, MeasureError> {
        let config = Config::find(&self.config)?;
        let mut sweep = config.sweep(is_gpu)?;
        let catalogue = Catalogue::load(self.catalogue.as_deref())?;
        let mut model = Model::find(self.model.as_deref().unwrap_or(DEFAULT_MODEL))?;
        sweep.expert_size = sweep.expert_size.filter(|_| self.model.is_none());
        if let Some(size) = sweep.expert_size {
            model = Model {
                name: format!("{} with resized experts", model.name),
                hidden: size.hidden,
                intermediate: size.intermediate,
                ..model
            };
        }
        sweep.seed = self.seed.unwrap_or(sweep.seed);
        if !self.regime.is_empty() {
            sweep.regimes = Vec::from_iter(self.regime.iter().copied().collect::<BTreeSet<_>>());
        }
        Ok(Order { arguments: self, config_name: config.name, sweep, catalogue, model })
    }

    fn hardware(&self, id: DeviceId, catalogue: &Catalogue, scout: &mut Scout) -> Result<Hardware, MeasureError> {
        if id != DeviceId::Cpu {
            cuda::built::built()?;
            if let Some(key) = &self.gpu {
                return Ok(catalogue.get(key)?.as_hardware());
            }
            if self.dry_run && !cuda::is_installed() {
                tell(&format!(
                    "No NVIDIA driver is installed, so this plans for a {DRY_RUN_GPU}; --gpu names another."
                ));
                return Ok(catalogue.get(DRY_RUN_GPU)?.as_hardware());
            }
        }
        Ok(scout.describe(id)?)
    }

    /// All that fit, at the precision asked for or else the default.
    fn choose_kernels(&self, device: &Hardware) -> Result<Vec<Kernel>, MeasureError> {
        let offered = device::kernels(device)?;
        let is_named = |kernel: &&Kernel| {
            self.kernel.is_empty() || self.kernel.iter().any(|name| name.eq_ignore_ascii_case(&kernel.name))
        };
        let precision = self.precision.or(offered.iter().find(is_named).map(|kernel| kernel.precision));
        let chosen: Vec<_> =
            offered.iter().filter(is_named).filter(|kernel| Some(kernel.precision) == precision).cloned().collect();
        if !chosen.is_empty()
            && self.kernel.iter().all(|name| chosen.iter().any(|kernel| name.eq_ignore_ascii_case(&kernel.name)))
        {
            return Ok(chosen);
        }
        let choices =
            offered.iter().map(|kernel| format!("use --kernel {} --precision {}", kernel.name, kernel.precision));
        let lines = Vec::from_iter(choices.chain(device::absent_kernels(device, None))).join("\n  ");
        Err(InputError(format!("rstar has no such kernel and precision for {}:\n  {lines}", device.name)).into())
    }
}

impl Order<'_> {
    pub fn scout(&self) -> Scout {
        Scout::new(Duration::from_secs_f64(self.sweep.deadline_s))
    }

    pub fn setup(&self, id: DeviceId, scout: &mut Scout) -> Result<Setup, MeasureError> {
        let device = self.arguments.hardware(id, &self.catalogue, scout)?;
        let is_whole_gpu = device.gpu.as_ref().is_some_and(|gpu| !gpu.is_slice);
        let kernels = self.arguments.choose_kernels(&device)?;
        Ok(Setup {
            build: this_build(),
            datasheet: self.catalogue.by_driver_name(&device.name).filter(|_| is_whole_gpu).cloned(),
            precision: kernels[0].precision,
            kernels,
            device,
            free_memory_bytes: None,
            model: self.model.clone(),
            config_name: self.config_name.clone(),
            config: self.sweep.clone(),
        })
    }

    /// The points that fit the memory that is free now, or that was when the run in `folder` began.
    pub fn grid(&self, mut setup: Setup, id: DeviceId, folder: &Path, mut scout: Scout) -> Result<Grid, MeasureError> {
        if let (DeviceId::Cuda(gpu), true) = (id, setup.has_installed_gpu()) {
            let planned = self.arguments.resume.then(|| Journal::planned_free_memory(folder)).flatten();
            setup.free_memory_bytes = match planned.map_or_else(|| scout.free_memory(gpu), Ok) {
                // A GPU that another process holds can still be planned for.
                Err(_) if self.arguments.dry_run => None,
                free => Some(free?),
            };
        }
        let mut grid = Grid::new(setup)?;
        if self.arguments.kernel.is_empty() {
            grid.warnings.extend(device::absent_kernels(&grid.setup.device, Some(grid.setup.precision)));
        }
        Ok(grid)
    }
}
