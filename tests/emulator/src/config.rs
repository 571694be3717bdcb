//! The machine to emulate, read from the `RSTAR_EMULATOR_*` variables that `scripts/emulate` sets.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use crate::error::{Result, ensure, error};
use crate::machine::Machine;
use crate::ptx::instruction::Element;

/// The shared memory of one block, unless it opts in to more.
pub const SHARED_BYTES_DEFAULT: u32 = 48 << 10;
/// Narrow, so that a slow planted bandwidth still gives a memory clock of many digits.
pub const BUS_WIDTH_BITS: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Model {
    B200,
    H100,
    A100,
}

impl Model {
    /// The compute capability, as in `sm_100`.
    pub fn architecture(self) -> u32 {
        match self {
            Self::B200 => 100,
            Self::H100 => 90,
            Self::A100 => 80,
        }
    }

    /// The most shared memory that one block can opt in to.
    pub fn shared_bytes_opt_in(self) -> u32 {
        match self {
            Self::B200 | Self::H100 => 227 << 10,
            Self::A100 => 163 << 10,
        }
    }

    /// The time of an operation on these elements, over that of one at the planted rate.
    pub(crate) fn relative_cost(self, element: Element) -> f64 {
        let planted = if self == Self::A100 { Element::Bf16 } else { Element::E4m3 };
        planted.depth() as f64 / element.depth() as f64
    }

    /// In the format of the planted rate.
    fn flops_per_sm_cycle(self) -> f64 {
        match self {
            Self::B200 => 16384.0,
            Self::H100 => 8192.0,
            Self::A100 => 2048.0,
        }
    }
}

/// Which asynchronous work finishes first, once no warp can go on without some.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The oldest tensor copy, then the oldest tensor-core operation.
    CopiesFirst,
    /// The oldest tensor-core operation, then the oldest tensor copy.
    MathFirst,
    /// The newest tensor copy first; clusters start, and warps take their turns, from last to first.
    Reversed,
    /// As `CopiesFirst`, but this warpgroup of each block runs only when nothing else can, asynchronous work included.
    Starve(u32),
}

/// A planted defect. The text of a kernel fault is matched against entry names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    Swizzle,
    DescriptorOffsets,
    ScaleColumn,
    Misread(Mode),
    Kernel(KernelFault, String),
    /// Strikes the `from`th call of this name in each process, and all after it.
    Call {
        kind: CallFault,
        call: String,
        from: usize,
    },
    /// MiB of each GPU's memory that cannot be allocated.
    HeldMemory(usize),
    /// The SM clock settles up to `percent` lower under load. With a period, it overshoots and rings.
    PowerCap {
        percent: usize,
        time_constant_ms: usize,
        period_ms: Option<usize>,
    },
    /// After a launch, so many readings of NVML show memory in use.
    SlowFree(usize),
    StickyCache,
    NvmlClock,
    ColdStart,
    Tenant,
    NumaMemory,
    Throttle,
    NvmlRefuses,
    NoNvml,
    Timer,
    BrokenDriver,
    NoPeerAccess,
    NoImex,
    MissingFence,
    /// These four name a GPU by its physical index.
    LateTenant(usize),
    LostWrites(usize),
    Dies(usize),
    Slow(usize),
}

/// An instruction or a layout that the `misread` fault models wrongly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    MixedAdd,
    FloatPair,
    Bf16Pair,
    FindNthSet,
    BulkLoad,
    BulkStore,
    StoreAsync,
    Clear,
    ByteMatrix,
    LaunchNumber,
    FourDimensions,
    Swizzle64,
}

impl Mode {
    pub const NAMES: [(&str, Self); 12] = [
        ("add.f32.bf16", Self::MixedAdd),
        ("f32x2", Self::FloatPair),
        ("bf16x2", Self::Bf16Pair),
        ("fns", Self::FindNthSet),
        ("bulk-load", Self::BulkLoad),
        ("bulk-store", Self::BulkStore),
        ("st.async", Self::StoreAsync),
        ("st.bulk", Self::Clear),
        ("stmatrix.b8", Self::ByteMatrix),
        ("gridid", Self::LaunchNumber),
        ("4d", Self::FourDimensions),
        ("swizzle-64", Self::Swizzle64),
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelFault {
    WrongOutput,
    Crash,
    Hang,
    ReplayCrash,
    /// The index of an mbarrier wait, in the order of the PTX.
    SkipWait(usize),
    ShortCount,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFault {
    Fail,
    Stall,
    Abort,
    /// Creates [`Config::lost_flag`].
    Lose,
    /// Creates [`Config::pause_flag`], and goes on once that is removed.
    Pause,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub model: Model,
    pub name: String,
    pub gpus: usize,
    pub gpus_per_node: usize,
    /// Whether one NVLink fabric joins all the nodes.
    pub fabric: bool,
    pub link_bytes_per_second: f64,
    pub link_ns: f64,
    /// As `ncclGetVersion` gives it: 22809 is 2.28.9.
    pub nccl_version: u32,
    pub sms: u32,
    pub bytes_per_second: f64,
    pub flops_per_second: f64,
    pub launch_ns: f64,
    /// What the host takes from the end of a wait to its next submission. Its other costs are shares of this.
    pub host_ns: f64,
    pub memory_bytes: u64,
    pub l2_bytes: u64,
    /// As `cuDriverGetVersion` gives it: 13000 is CUDA 13.0.
    pub driver_version: u32,
    pub order: Order,
    /// Kernels whose entry name contains this may exit with tensor stores pending. DeepGEMM does so in production.
    pub lax_exit: String,
    /// Whether a launch in a graph is charged from its first replay even if it synchronises through global memory.
    pub steady: bool,
    pub faults: Vec<Fault>,
    /// The file to which each interpreted launch appends a line.
    pub log: Option<PathBuf>,
    /// The folder that keeps the PTX of each module, where it may be edited.
    pub ptx_folder: Option<PathBuf>,
    /// The file that lists the calls made.
    pub calls: Option<PathBuf>,
    /// While this file exists, the GPUs are lost to every process.
    pub lost_flag: Option<PathBuf>,
    pub pause_flag: Option<PathBuf>,
    pub machine: Arc<Machine>,
}

impl Config {
    /// One healthy GPU, at the default rates.
    pub fn new(model: Model) -> Self {
        let (name, flops_per_second) = match model {
            Model::B200 => ("NVIDIA B200", 1.5e12),
            Model::H100 => ("NVIDIA H100 80GB HBM3", 0.96e12),
            Model::A100 => ("NVIDIA A100-SXM4-80GB", 0.4e12),
        };
        Self {
            model,
            name: name.into(),
            gpus: 1,
            gpus_per_node: usize::MAX,
            fabric: false,
            link_bytes_per_second: 0.5e9,
            link_ns: 100e3,
            nccl_version: 22809,
            sms: 4,
            bytes_per_second: 4e9,
            flops_per_second,
            launch_ns: 2000.0,
            host_ns: 200e3,
            memory_bytes: 16 << 30,
            l2_bytes: 4 << 20,
            driver_version: 13000,
            order: Order::CopiesFirst,
            lax_exit: "deep_gemm".into(),
            steady: false,
            faults: Vec::new(),
            log: None,
            ptx_folder: None,
            calls: None,
            lost_flag: None,
            pause_flag: None,
            machine: Arc::default(),
        }
    }

    pub fn from_environment() -> Result<Self> {
        let defaults = Self::new(setting("GPU")?.unwrap_or(Model::B200));
        let faults: String = setting("FAULTS")?.unwrap_or_default();
        let config = Self {
            model: defaults.model,
            name: setting("NAME")?.unwrap_or(defaults.name),
            gpus: setting("GPUS")?.unwrap_or(defaults.gpus),
            gpus_per_node: setting("GPUS_PER_NODE")?.map_or(defaults.gpus_per_node, NonZeroUsize::get),
            fabric: setting("FABRIC")?.unwrap_or(defaults.fabric),
            link_bytes_per_second: setting("LINK_GBPS")?.map_or(defaults.link_bytes_per_second, |gbps: f64| gbps * 1e9),
            link_ns: setting("LINK_US")?.map_or(defaults.link_ns, |us: f64| us * 1e3),
            nccl_version: setting("NCCL")?.unwrap_or(defaults.nccl_version),
            sms: setting("SMS")?.unwrap_or(defaults.sms),
            bytes_per_second: setting("GBPS")?.map_or(defaults.bytes_per_second, |gbps: f64| gbps * 1e9),
            flops_per_second: setting("TFLOPS")?.map_or(defaults.flops_per_second, |tflops: f64| tflops * 1e12),
            launch_ns: setting("LAUNCH_US")?.map_or(defaults.launch_ns, |us: f64| us * 1e3),
            host_ns: setting("HOST_US")?.map_or(defaults.host_ns, |us: f64| us * 1e3),
            memory_bytes: setting("MEMORY_MB")?.map_or(defaults.memory_bytes, |mib: u32| u64::from(mib) << 20),
            l2_bytes: setting("L2_MB")?.map_or(defaults.l2_bytes, |mib: u32| u64::from(mib) << 20),
            driver_version: setting("DRIVER")?.unwrap_or(defaults.driver_version),
            order: setting("ORDER")?.unwrap_or(defaults.order),
            lax_exit: setting("LAX_EXIT")?.unwrap_or(defaults.lax_exit),
            steady: setting("STEADY")?.unwrap_or(defaults.steady),
            faults: faults.lines().map(|fault| parse("FAULTS", fault)).collect::<Result<_>>()?,
            log: setting("LOG")?,
            ptx_folder: setting("PTX")?,
            calls: setting("CALLS")?,
            lost_flag: setting("LOST_FLAG")?,
            pause_flag: setting("PAUSE_FLAG")?,
            machine: Arc::new(Machine::new(setting("STATE")?)),
        };
        let rates = [config.bytes_per_second, config.flops_per_second, config.link_bytes_per_second, config.sms.into()];
        ensure!(rates.iter().all(|rate| *rate > 0.0), InvalidValue, "the rates and the SM count must be positive");
        Ok(config)
    }

    pub fn has(&self, fault: &Fault) -> bool {
        self.faults.contains(fault)
    }

    pub fn hits(&self, wanted: KernelFault, entry: &str) -> bool {
        self.faults
            .iter()
            .any(|fault| matches!(fault, Fault::Kernel(kind, text) if *kind == wanted && entry.contains(text)))
    }

    /// What a process may allocate on each GPU.
    pub fn free_bytes(&self) -> u64 {
        let held = |fault: &Fault| if let Fault::HeldMemory(mib) = fault { (*mib as u64) << 20 } else { 0 };
        self.memory_bytes.saturating_sub(self.faults.iter().map(held).sum())
    }

    /// The host's time for a driver call.
    pub fn call_ns(&self) -> f64 {
        self.host_ns / 100.0
    }

    pub fn node_of(&self, gpu: usize) -> usize {
        gpu / self.gpus_per_node
    }

    /// The highest SM clock, at which the tensor cores' peak is the planted rate.
    pub fn sm_hertz(&self) -> f64 {
        self.flops_per_second / (f64::from(self.sms) * self.model.flops_per_sm_cycle())
    }

    /// The memory clock at which the bus, with two transfers a cycle, carries the planted bandwidth.
    pub fn memory_hertz(&self) -> f64 {
        self.bytes_per_second / f64::from(2 * BUS_WIDTH_BITS / 8)
    }
}

/// The UUID by which CUDA and NVML both know the GPU at a physical index.
pub fn uuid(index: usize) -> [u8; 16] {
    let mut uuid = *b"rstar-emulated\0\0";
    uuid[14..].copy_from_slice(&(index as u16).to_be_bytes());
    uuid
}

fn setting<T: FromStr>(name: &str) -> Result<Option<T>> {
    std::env::var(format!("RSTAR_EMULATOR_{name}")).ok().map(|text| parse(name, &text)).transpose()
}

fn parse<T: FromStr>(name: &str, text: &str) -> Result<T> {
    text.parse().map_err(|_| error!(InvalidValue, "RSTAR_EMULATOR_{name} cannot be `{text}`"))
}

/// Text that names no model, order or fault.
#[derive(Debug)]
pub struct UnknownName;

impl FromStr for Model {
    type Err = UnknownName;

    fn from_str(text: &str) -> std::result::Result<Self, UnknownName> {
        match text {
            "b200" => Ok(Self::B200),
            "h100" => Ok(Self::H100),
            "a100" => Ok(Self::A100),
            _ => Err(UnknownName),
        }
    }
}

impl FromStr for Order {
    type Err = UnknownName;

    fn from_str(text: &str) -> std::result::Result<Self, UnknownName> {
        match text {
            "copies-first" => Ok(Self::CopiesFirst),
            "math-first" => Ok(Self::MathFirst),
            "reversed" => Ok(Self::Reversed),
            _ => text.strip_prefix("starve=").and_then(|group| group.parse().ok()).map(Self::Starve).ok_or(UnknownName),
        }
    }
}

impl FromStr for Fault {
    type Err = UnknownName;

    fn from_str(text: &str) -> std::result::Result<Self, UnknownName> {
        let number = |digits: &str| digits.parse().map_err(|_| UnknownName);
        let in_call = |kind, place: &str| {
            let (call, from) = place.split_once(':').unwrap_or((place, "1"));
            Ok(Self::Call { kind, call: call.into(), from: from.parse().map_err(|_| UnknownName)? })
        };
        let power_cap = |percent, time_constant_ms, period_ms| {
            Ok(Self::PowerCap { percent: number(percent)?, time_constant_ms: number(time_constant_ms)?, period_ms })
        };
        Ok(match (text, text.split_once('=')) {
            (_, Some(("fail", place))) => in_call(CallFault::Fail, place)?,
            (_, Some(("stall", place))) => in_call(CallFault::Stall, place)?,
            (_, Some(("abort", place))) => in_call(CallFault::Abort, place)?,
            (_, Some(("lose", place))) => in_call(CallFault::Lose, place)?,
            (_, Some(("pause", place))) => in_call(CallFault::Pause, place)?,
            (_, Some(("misread", name))) => {
                Self::Misread(Mode::NAMES.iter().find(|(known, _)| *known == name).ok_or(UnknownName)?.1)
            }
            (_, Some(("held-memory", mib))) => Self::HeldMemory(number(mib)?),
            (_, Some(("wrong-output", entry))) => Self::Kernel(KernelFault::WrongOutput, entry.into()),
            (_, Some(("crash", entry))) => Self::Kernel(KernelFault::Crash, entry.into()),
            (_, Some(("hang", entry))) => Self::Kernel(KernelFault::Hang, entry.into()),
            (_, Some(("replay-crash", entry))) => Self::Kernel(KernelFault::ReplayCrash, entry.into()),
            (_, Some(("short-count", entry))) => Self::Kernel(KernelFault::ShortCount, entry.into()),
            (_, Some(("skip-wait", place))) => {
                let (entry, site) = place.rsplit_once(':').ok_or(UnknownName)?;
                Self::Kernel(KernelFault::SkipWait(number(site)?), entry.into())
            }
            (_, Some(("lost-writes", index))) => Self::LostWrites(number(index)?),
            (_, Some(("dies", index))) => Self::Dies(number(index)?),
            (_, Some(("slow", index))) => Self::Slow(number(index)?),
            (_, Some(("late-tenant", index))) => Self::LateTenant(number(index)?),
            (_, Some(("sinking-clock", values))) => {
                let (percent, time_constant_ms) = values.split_once(':').ok_or(UnknownName)?;
                power_cap(percent, time_constant_ms, None)?
            }
            (_, Some(("ringing-clock", values))) => {
                let (percent, times) = values.split_once(':').ok_or(UnknownName)?;
                let (time_constant_ms, period_ms) = times.split_once(':').ok_or(UnknownName)?;
                power_cap(percent, time_constant_ms, Some(number(period_ms)?))?
            }
            (_, Some(("slow-free", readings))) => Self::SlowFree(number(readings)?),
            ("sticky-cache", _) => Self::StickyCache,
            ("nvml-clock", _) => Self::NvmlClock,
            ("cold-start", _) => Self::ColdStart,
            ("no-peer-access", _) => Self::NoPeerAccess,
            ("no-imex", _) => Self::NoImex,
            ("missing-fence", _) => Self::MissingFence,
            ("swizzle", _) => Self::Swizzle,
            ("descriptor-offsets", _) => Self::DescriptorOffsets,
            ("scale-column", _) => Self::ScaleColumn,
            ("tenant", _) => Self::Tenant,
            ("numa-memory", _) => Self::NumaMemory,
            ("throttle", _) => Self::Throttle,
            ("nvml-refuses", _) => Self::NvmlRefuses,
            ("no-nvml", _) => Self::NoNvml,
            ("timer", _) => Self::Timer,
            ("broken-driver", _) => Self::BrokenDriver,
            _ => return Err(UnknownName),
        })
    }
}
