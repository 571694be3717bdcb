//! Loads and launches kernels.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction_attribute};
use cudarc::driver::{CudaFunction, CudaStream};
use cudarc::nvrtc::Ptx;

use super::built::{Architecture, Portable};
use super::status::{Named, refusal};
use crate::device::DeviceError;

/// A loaded kernel, with the stream and the grid that it is launched on.
pub struct Function {
    stream: Arc<CudaStream>,
    function: CudaFunction,
    grid: LaunchShape,
}

#[derive(Clone, Copy)]
pub struct LaunchShape {
    pub blocks: u32,
    threads: u32,
    cluster: u32,
    shared_bytes: u32,
    is_dependent: bool,
}

impl LaunchShape {
    /// One block for each SM, in whole clusters.
    pub fn filling(sms: u32, cluster: u32, threads: u32, shared_bytes: u32) -> Self {
        Self { blocks: sms / cluster * cluster, threads, cluster, shared_bytes, is_dependent: false }
    }

    /// Programmatic dependent launch: the kernel may set itself up while the one before it drains. It must execute
    /// `griddepcontrol.wait` before it touches global memory.
    pub fn with_dependent_launch(self) -> Self {
        Self { is_dependent: true, ..self }
    }
}

/// The address of one kernel argument.
pub fn argument<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}

fn load(stream: &CudaStream, image: Ptx, entry: &str) -> Result<CudaFunction, DeviceError> {
    stream.context().load_module(image).named("cuModuleLoadData")?.load_function(entry).named("cuModuleGetFunction")
}

impl Function {
    pub fn of_portable(
        stream: &Arc<CudaStream>,
        kernel: &Portable,
        blocks: u32,
        threads: u32,
    ) -> Result<Self, DeviceError> {
        let (major, minor) = stream.context().compute_capability().named("cuDeviceGetAttribute")?;
        let image = match Architecture::of((major as u32, minor as u32)) {
            Some(Architecture::Blackwell) => Ptx::from_binary(kernel.blackwell.bytes().into()),
            Some(Architecture::Hopper) => Ptx::from_binary(kernel.hopper.bytes().into()),
            None => Ptx::from_src(kernel.ptx.text()),
        };
        let function = load(stream, image, kernel.entry)
            .map_err(refusal("the driver cannot load this build's kernels", "try a newer one"))?;
        Ok(Self { stream: stream.clone(), function, grid: LaunchShape::filling(blocks, 1, threads, 0) })
    }

    pub fn of_cubin(
        stream: &Arc<CudaStream>,
        cubin: &[u8],
        entry: &str,
        grid: LaunchShape,
    ) -> Result<Self, DeviceError> {
        let function = load(stream, Ptx::from_binary(cubin.to_vec()), entry)?;
        function
            .set_attribute(
                CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                grid.shared_bytes as i32,
            )
            .named("cuFuncSetAttribute")?;
        Ok(Self { stream: stream.clone(), function, grid })
    }

    /// With [`LaunchShape::with_dependent_launch`], on a GPU that has it.
    pub fn dependent(self) -> Result<Self, DeviceError> {
        let (major, minor) = self.stream.context().compute_capability().named("cuDeviceGetAttribute")?;
        // Other GPUs get the portable PTX, which does not wait for the launch before it.
        let is_dependent = Architecture::of((major as u32, minor as u32)).is_some();
        Ok(Self { grid: LaunchShape { is_dependent, ..self.grid }, ..self })
    }

    pub fn blocks(&self) -> u32 {
        self.grid.blocks
    }

    /// # Safety
    /// `arguments` must point at live values of the kernel's parameter types, in order, and the device memory that
    /// they name must stay allocated until the launch, or every graph that captures it, is done.
    pub unsafe fn launch(&self, arguments: &mut [*mut c_void]) -> Result<(), DeviceError> {
        // SAFETY: these are plain C structs, and zero is the id of the attribute that means "ignore".
        let [mut cluster, mut dependent]: [sys::CUlaunchAttribute; 2] = unsafe { std::mem::zeroed() };
        cluster.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        (cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z) =
            (self.grid.cluster, 1, 1);
        dependent.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        dependent.value.programmaticStreamSerializationAllowed = 1;
        let wanted = [(self.grid.cluster > 1).then_some(cluster), self.grid.is_dependent.then_some(dependent)];
        let mut attributes = Vec::from_iter(wanted.into_iter().flatten());
        let config = sys::CUlaunchConfig {
            gridDimX: self.grid.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.grid.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.grid.shared_bytes,
            hStream: self.stream.cu_stream(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let function = self.function.cu_function();
        // SAFETY: the config and its attributes outlive the call, and the caller vouches for the arguments.
        unsafe { sys::cuLaunchKernelEx(&raw const config, function, arguments.as_mut_ptr(), ptr::null_mut()) }
            .result()
            .named("cuLaunchKernelEx")
    }
}
