//! The interpreter. It runs one cluster at a time, a warp at a time, and counts what the launch does.

mod access;
mod activity;
mod barrier;
mod cluster;
mod collective;
mod float;
mod groups;
mod integer;
mod matrix;
mod mbarrier;
mod registers;
mod scalar;
mod shared;
mod special;
mod tcgen05;
mod tensor_memory;
mod tma;
mod warp;
mod wgmma;

use std::sync::Arc;

pub use self::activity::{Access, Activity, Observation};
use self::cluster::Cluster;
pub use self::registers::RegisterPool;
use self::warp::{WARP_SIZE, Warp};
use crate::config::Config;
use crate::error::Result;
use crate::memory::Memory;
use crate::ptx::Kernel;

/// The sizes of a launch. The grid is counted in blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub cluster: [u32; 3],
    pub dynamic_shared_bytes: u32,
}

impl Shape {
    pub fn threads_per_block(&self) -> u32 {
        self.block.iter().product()
    }

    pub fn blocks_per_cluster(&self) -> u32 {
        self.cluster.iter().product()
    }

    fn warps_per_block(&self) -> u32 {
        self.threads_per_block().div_ceil(WARP_SIZE as u32)
    }

    fn clusters(&self) -> [u32; 3] {
        std::array::from_fn(|axis| self.grid[axis] / self.cluster[axis])
    }
}

#[derive(Debug)]
pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub shape: Shape,
    pub parameters: Vec<u8>,
}

/// What all the clusters of a launch have in common.
pub struct Device<'a> {
    pub config: &'a Config,
    pub memory: &'a mut Memory,
    pub activity: &'a mut Activity,
    pub start_ns: f64,
}

pub fn run(launch: &Launch, device: &mut Device, pool: &mut RegisterPool) -> Result<()> {
    let shape = launch.shape;
    for index in 0..shape.clusters().into_iter().map(u64::from).product() {
        let warp_count = shape.blocks_per_cluster() * shape.warps_per_block();
        let mut warps: Vec<_> = (0..warp_count).map(|warp| Warp::new(launch, warp, pool)).collect();
        Cluster::new(launch, device, index).run(&mut warps)?;
        let waited_ns = warps.iter().map(|warp| warp.waited_ns).fold(0.0, f64::max);
        warps.into_iter().for_each(|warp| pool.put_back(warp.registers));
        device.activity.waited_ns = device.activity.waited_ns.max(waited_ns);
    }
    Ok(())
}
