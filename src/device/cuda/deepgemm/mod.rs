//! DeepGEMM's m-grouped kernels as a backend: compiled for the problem where NVRTC loads, and otherwise the embedded ones.

mod arguments;
mod compiled;
mod heuristic;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use self::heuristic::{layout_at, production_token_tiles};
use super::backend::{Backend, Context, GemmRunner, Launcher, TileChoices};
use super::built::{Architecture, Blob, Variant, built};
use super::embedded::{self, Loaded};
use super::jit::{CompileJob, Compiler};
use super::launch::Function;
use super::operands::Operands;
use crate::device::DeviceError;
use crate::spec::hardware::{Hardware, Kernel, Role, RowLayout, Tile};
use crate::spec::model::GemmShape;
use crate::spec::precision::Precision;
use crate::spec::tables::deepgemm::Instance;
use crate::spec::tables::target::EMULATED_SMS;
use crate::spec::workload::Work;

pub use compiled::compiler;

pub struct DeepGemm;

impl DeepGemm {
    /// The embedded kernels of a GPU like this one. Every build has them for the emulator's SM count.
    fn embedded_at_any_sm_count(&self, hardware: &Hardware) -> Vec<Kernel> {
        self.kernels(&Hardware { processors: EMULATED_SMS, ..hardware.clone() }, false)
    }
}

impl Backend for DeepGemm {
    fn name(&self) -> &'static str {
        Instance::FAMILY
    }

    fn kernels(&self, hardware: &Hardware, jit: bool) -> Vec<Kernel> {
        let Some(architecture) = embedded::architecture(hardware) else { return Vec::new() };
        let fewest_mma_rows = match architecture {
            // Tokens lie along M, which `wgmma` fixes at 64.
            Architecture::Hopper => 64,
            Architecture::Blackwell => 0,
        };
        if let Some(Ok(compiler)) = jit.then(|| compiler(hardware)).flatten() {
            let compiled = |kernel: Kernel| Kernel {
                tiles: compiled::sample_tiles(architecture, kernel.precision),
                largest_k: compiled::LARGEST_K,
                fewest_mma_rows,
                compiled_shape: true,
                compiler: Some(compiler.clone()),
                ..kernel
            };
            return self.embedded_at_any_sm_count(hardware).into_iter().map(compiled).collect();
        }
        let version = built().ok().and_then(|kernels| kernels.deepgemm).unwrap_or_default();
        let production_tokens = Some(production_token_tiles(architecture, RowLayout::Masked)[0]);
        let kernels = embedded::kernels(self.name(), Role::Reference, version, hardware);
        kernels.into_iter().map(|kernel| Kernel { production_tokens, fewest_mma_rows, ..kernel }).collect()
    }

    fn absence(&self, hardware: &Hardware, _: Option<Precision>, jit: bool) -> Option<String> {
        let Hardware { name, processors, .. } = hardware;
        let cause = if !self.kernels(hardware, jit).is_empty() {
            return None;
        } else if let Some(note) = embedded::wrong_architecture(self.name(), hardware) {
            return Some(note);
        } else if !processors.is_multiple_of(2) {
            format!("it needs an even number of SMs, and {name} has {processors}")
        } else if built().ok()?.deepgemm.is_none() {
            "this rstar was built without its headers; run `make build` in the source folder, or build again with \
             DEEPGEMM_DIR set"
                .into()
        } else {
            format!(
                "it must be compiled for the {processors} SMs of {name}; let NVRTC do that (`rstar doctor` says what \
                 it lacks), or build again with `RSTAR_SM_COUNTS={processors} make build`"
            )
        };
        Some(format!("{} is left out: {cause}", self.name()))
    }

    fn tiles_for(
        &self,
        hardware: &Hardware,
        kernel: &Kernel,
        shape: GemmShape,
        experts: u32,
        rows: u32,
    ) -> Option<TileChoices> {
        let task = compiled::task(hardware, kernel.precision, shape, experts, layout_at(rows))?;
        let production = task.production(rows)?;
        if !kernel.compiled_shape {
            let same_tokens = kernel.tiles.iter().filter(|tile| tile.tokens == production.tile_tokens);
            return Some(TileChoices { production: same_tokens.cloned().collect(), others: Vec::new() });
        }
        let embedded = self
            .embedded_at_any_sm_count(hardware)
            .into_iter()
            .find(|embedded| embedded.precision == kernel.precision)?;
        let token_tiles = BTreeSet::from_iter(embedded.tiles.iter().map(|tile| tile.tokens));
        let others = token_tiles.into_iter().filter(|&tokens| tokens != production.tile_tokens);
        let tile = |instance: Instance| -> Tile { compiled::tile(&instance, task.layout) };
        let others = others.filter_map(|tokens| task.best(&[tokens], rows)).map(tile).collect();
        Some(TileChoices { production: vec![tile(production)], others })
    }

    fn job(&self, hardware: &Hardware, precision: Precision, work: &Work) -> Result<Option<CompileJob>, DeviceError> {
        Ok(compiled_instance(hardware, precision, work)?.as_ref().map(compiled::job))
    }

    fn open(&self, context: Context) -> Result<Box<dyn GemmRunner>, DeviceError> {
        Ok(Box::new(DeepGemmRunner { embedded: Loaded::new(context)?, compiler: None, compiled: BTreeMap::new() }))
    }
}

/// `None` for work that an embedded kernel runs, or that launches nothing.
fn compiled_instance(hardware: &Hardware, precision: Precision, work: &Work) -> Result<Option<Instance>, DeviceError> {
    let is_compiled = work.tile.layout != RowLayout::Contiguous && work.padded_rows() > 0;
    is_compiled.then(|| compiled::instance(hardware, precision, work)).transpose()
}

struct DeepGemmRunner {
    embedded: Loaded,
    compiler: Option<Compiler>,
    compiled: BTreeMap<Instance, (Variant, Function)>,
}

impl GemmRunner for DeepGemmRunner {
    fn load(&mut self, work: &Work) -> Result<(), DeviceError> {
        if work.tile.layout == RowLayout::Contiguous {
            return self.embedded.load(work);
        }
        let Context { hardware, precision, .. } = &self.embedded.context;
        let instance = compiled_instance(hardware, *precision, work)?;
        let Some(instance) = instance.filter(|instance| !self.compiled.contains_key(instance)) else { return Ok(()) };
        let job = compiled::job(&instance);
        let compiler = self.compiler.take().map_or_else(Compiler::load, Ok);
        let cubin =
            self.compiler.insert(compiler.map_err(DeviceError::Unusable)?).cubin(&job).map_err(DeviceError::Fault)?;
        // A worker keeps every kernel that it loads until it ends.
        let variant = Variant::of_deepgemm(instance, cubin.entry.leak(), Blob::Plain(cubin.image.leak()));
        let function = self.embedded.function(&variant)?;
        self.compiled.insert(instance, (variant, function));
        Ok(())
    }

    fn launcher<'a>(
        &'a self,
        operands: &'a Operands,
        pool: usize,
        work: &'a Work,
    ) -> Result<Launcher<'a>, DeviceError> {
        if work.padded_rows() == 0 {
            return Ok(Box::new(|_| Ok(())));
        }
        let Context { hardware, precision, .. } = &self.embedded.context;
        let gemm = match compiled_instance(hardware, *precision, work)?.map(|instance| &self.compiled[&instance]) {
            Some((variant, function)) => self.embedded.bind(variant, function, operands, pool, work),
            None => self.embedded.gemm(operands, pool, work)?,
        };
        Ok(Box::new(move |copy| arguments::launch(&gemm, copy)))
    }
}
