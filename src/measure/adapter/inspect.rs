//! Asks each adapter what it is before a run starts, and tries it once, so that whatever it lacks is named at once.

use std::path::{Path, PathBuf};

use super::program::AdapterProgram;
use super::session;
use crate::device::DeviceError;
use crate::measure::MeasureError;
use crate::measure::deadline::Deadlines;
use crate::measure::engine::CHECK;
use crate::measure::group::Group;
use crate::measure::layers::suite::LayerSuite;
use crate::measure::process::WorkerError;
use crate::measure::protocol::{Description, ListPackages};
use crate::measure::suite::Suite;
use crate::record::case::Case;
use crate::record::fit::TimingScope;
use crate::record::layer::{Adapter, LayerKernel};
use crate::record::setup::Setup;
use crate::spec::hardware::DeviceId;
use crate::spec::input::InputError;
use crate::spec::precision::Precision;

const LONGEST_NAME: usize = 64;
/// The name of the curve over the fastest GEMMs.
const RESERVED_NAME: &str = "best";

/// Adds a layer kernel to `setup` for each of `adapters`. Without `id`, as in a dry run, none is tried.
pub fn add_adapters(setup: &mut Setup, adapters: &[PathBuf], id: Option<DeviceId>) -> Result<(), MeasureError> {
    if !adapters.is_empty() && setup.model.matrices != 3 {
        let cause =
            format!("an adapter takes experts with a gate, and {} has none; choose another --model", setup.model.name);
        return Err(InputError(cause).into());
    }
    let programs: Vec<_> = adapters.iter().map(|given| AdapterProgram::find(given)).collect::<Result<_, _>>()?;
    for (given, program) in adapters.iter().zip(&programs) {
        let adapter = Adapter {
            file: program.file_name(),
            sha256: program.sha256()?,
            given: given.clone(),
            ..Adapter::default()
        };
        // One that fails before it can tell its name goes by its file's.
        setup.layer_kernels.push(LayerKernel {
            name: Path::new(&adapter.file).file_stem().unwrap_or_default().to_string_lossy().into(),
            version: String::new(),
            precision: if setup.device.gpu.is_some() { Precision::Bf16 } else { Precision::F32 },
            scope: TimingScope::Layer,
            peer_groups: Vec::new(),
            gemm: None,
            padded_size: None,
            adapter: Some(adapter),
        });
        let named = |cause| InputError(format!("adapter {}: {cause}", given.display()));
        match try_last(setup, program, id) {
            Ok(()) => {}
            // A dry run has no result to record it in.
            Err(WorkerError::Kernel(kind, detail)) if id.is_none() => {
                return Err(named(format!("it {kind}: {detail}")).into());
            }
            Err(WorkerError::Kernel(kind, detail)) => last_adapter(setup).failed_at_start = Some((kind, detail)),
            Err(WorkerError::Fatal(DeviceError::Unusable(cause))) => return Err(named(cause).into()),
            Err(WorkerError::Fatal(error)) => return Err(error.into()),
        }
        check_last_name(setup).map_err(named)?;
    }
    Ok(())
}

fn last_adapter(setup: &mut Setup) -> &mut Adapter {
    setup.layer_kernels.last_mut().and_then(|kernel| kernel.adapter.as_mut()).expect("it was just added")
}

/// The smallest case is run, since a kernel may import more on its first launch.
fn try_last(setup: &mut Setup, program: &AdapterProgram, id: Option<DeviceId>) -> Result<(), WorkerError> {
    let deadlines = Deadlines::from(&setup.config);
    let (mut group, Description { name, precision, version }) = session::open(program, (id, &setup.device), deadlines)?;
    let kernel = setup.layer_kernels.last_mut().expect("it was just added");
    kernel.name = name;
    kernel.precision = precision;
    kernel.version = version;
    if check_last_name(setup).is_err() {
        return Ok(());
    }
    let list_packages = |setup: &mut Setup, group: &mut Group| {
        group.ask(ListPackages {}, deadlines.start()).map(|mut lists| last_adapter(setup).packages = lists.remove(0))
    };
    list_packages(setup, &mut group)?;
    let suite = LayerSuite::of_adapters(setup).pop().expect("each adapter has a suite");
    let smallest = suite.points().min_by_key(|case| (case.experts, case.rows)).cloned();
    let Some(case) = smallest.filter(|_| id.is_some()) else { return Ok(()) };
    if group.prepare(suite.workload(&Case::Layer(case)))?.is_some() {
        group.verify(CHECK)?;
    }
    list_packages(setup, &mut group)
}

fn check_last_name(setup: &Setup) -> Result<(), String> {
    let (LayerKernel { name, .. }, before) = setup.layer_kernels.split_last().expect("it was just added");
    let others = setup.kernels.iter().map(|kernel| &kernel.name).chain(before.iter().map(|kernel| &kernel.name));
    if name.trim().is_empty() || name.chars().count() > LONGEST_NAME || name.contains(char::is_control) {
        Err(format!("its kernel's name must be one line of 1 to {LONGEST_NAME} characters"))
    } else if others.map(String::as_str).chain([RESERVED_NAME]).any(|other| other.eq_ignore_ascii_case(name)) {
        Err(format!("the run already has a kernel named `{name}`; give this one another name"))
    } else {
        Ok(())
    }
}
