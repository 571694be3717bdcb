//! Modules, their functions, and the limits on launching them.

use std::sync::Arc;

use super::graph::Work;
use super::{Context, Handle, image};
use crate::config::{Model, SHARED_BYTES_DEFAULT};
use crate::error::{Result, Status, ensure};
use crate::gpu::Matmul;
use crate::ptx::Kernel;
use crate::sm::{Launch, Shape};

const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_THREADS_PER_BLOCK: u32 = 1024;
const MAX_BLOCKS_PER_CLUSTER: u32 = 8;

pub struct Function {
    kernel: Arc<Kernel>,
    max_dynamic_shared_bytes: u32,
}

impl Function {
    fn new(kernel: Kernel) -> Self {
        let max_dynamic_shared_bytes = SHARED_BYTES_DEFAULT.saturating_sub(kernel.static_shared_bytes);
        Self { kernel: Arc::new(kernel), max_dynamic_shared_bytes }
    }

    /// Checks a shape, and gives it the cluster that the kernel was compiled for, if it has none.
    fn admit(&self, mut shape: Shape, model: Model) -> Result<Shape> {
        let Shape { grid, block, dynamic_shared_bytes, .. } = shape;
        let within = |sizes: [u32; 3], limits: [u32; 3]| (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]));
        ensure!(within(grid, MAX_GRID), InvalidValue, "a grid cannot be {grid:?}");
        let most = self.kernel.max_threads.unwrap_or(MAX_THREADS_PER_BLOCK);
        let fits = within(block, MAX_BLOCK) && shape.threads_per_block() <= most;
        ensure!(fits, InvalidValue, "a block of at most {most} threads cannot be {block:?}");
        let required = self.kernel.required_block.unwrap_or(block);
        ensure!(block == required, InvalidValue, "the kernel was compiled for blocks of {required:?}");
        let allowed = self.max_dynamic_shared_bytes;
        ensure!(
            dynamic_shared_bytes <= allowed,
            InvalidValue,
            "the function is allowed {allowed} bytes of dynamic shared memory, not {dynamic_shared_bytes}"
        );

        if let Some(required) = self.kernel.required_cluster {
            let agrees = shape.cluster == [1; 3] || shape.cluster == required;
            ensure!(agrees, InvalidClusterSize, "the kernel was compiled for clusters of {required:?}");
            shape.cluster = required;
        }
        let cluster = shape.cluster;
        ensure!(cluster == [1; 3] || model != Model::A100, InvalidClusterSize, "this GPU has no clusters");
        let fits = within(cluster, [MAX_BLOCKS_PER_CLUSTER; 3]) && shape.blocks_per_cluster() <= MAX_BLOCKS_PER_CLUSTER;
        ensure!(fits, InvalidClusterSize, "a cluster cannot be {cluster:?}");
        let divides = (0..3).all(|axis| grid[axis].is_multiple_of(cluster[axis]));
        ensure!(divides, InvalidClusterSize, "clusters of {cluster:?} do not divide a grid of {grid:?}");
        Ok(shape)
    }
}

impl Context {
    pub fn load_module(&mut self, image: &[u8]) -> Result<Handle> {
        let mut kernels = image::load(image, self.config())?;
        kernels.iter_mut().try_for_each(|kernel| kernel.plant_faults(self.config()))?;
        let functions = kernels.into_iter().map(|kernel| self.functions.insert(Function::new(kernel))).collect();
        Ok(self.modules.insert(functions))
    }

    pub fn unload_module(&mut self, module: Handle) -> Result<()> {
        self.modules.remove(module)?.into_iter().try_for_each(|function| self.functions.remove(function).map(drop))
    }

    pub fn function(&self, module: Handle, name: &str) -> Result<Handle> {
        let is_named = |handle: &Handle| self.functions.get(*handle).is_ok_and(|function| function.kernel.name == name);
        self.modules.get(module)?.iter().copied().find(is_named).ok_or(Status::NotFound.into())
    }

    pub fn allow_dynamic_shared(&mut self, function: Handle, bytes: u32) -> Result<()> {
        let (opt_in, function) = (self.config().model.shared_bytes_opt_in(), self.functions.get_mut(function)?);
        let most = opt_in.saturating_sub(function.kernel.static_shared_bytes);
        ensure!(bytes <= most, InvalidValue, "at most {most} bytes of dynamic shared memory fit, not {bytes}");
        function.max_dynamic_shared_bytes = bytes;
        Ok(())
    }

    pub fn max_active_clusters(&self, function: Handle, shape: Shape) -> Result<u32> {
        let function = self.functions.get(function)?;
        Ok(function.admit(shape, self.config().model)?.resident_clusters(&function.kernel, self.config()))
    }

    pub fn parameter_sizes(&self, function: Handle) -> Result<Vec<usize>> {
        Ok(self.functions.get(function)?.kernel.parameters.iter().map(ExactSizeIterator::len).collect())
    }

    /// A fault in the kernel does not fail this call, but every later one.
    pub fn launch(&mut self, function: Handle, shape: Shape, arguments: &[&[u8]], stream: Handle) -> Result<()> {
        let sizes = self.parameter_sizes(function)?;
        let matches = arguments.iter().map(|argument| argument.len()).eq(sizes.iter().copied());
        ensure!(matches, InvalidValue, "the parameters have the sizes {sizes:?}");
        let function = self.functions.get(function)?;
        let (kernel, shape) = (Arc::clone(&function.kernel), function.admit(shape, self.config().model)?);
        let mut parameters = vec![0; kernel.parameters.last().map_or(0, |last| last.end)];
        for (place, argument) in kernel.parameters.iter().zip(arguments) {
            parameters[place.clone()].copy_from_slice(argument);
        }
        self.enqueue(stream, Work::Launch(Arc::new(Launch { kernel, shape, parameters })))
    }

    pub(crate) fn matmul(&mut self, matmul: Matmul, workspace: u64, len: usize, stream: Handle) -> Result<()> {
        let allocated = len == 0 || self.gpu.memory.check(workspace, len).is_ok();
        ensure!(allocated, InvalidValue, "the workspace of {len} bytes at {workspace:#x} is not allocated");
        self.enqueue(stream, Work::Matmul(Arc::new(matmul)))
    }
}
