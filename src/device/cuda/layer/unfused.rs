//! The layer from rstar's own parts: route, dispatch, gate-and-up, SwiGLU, down and combine, launched one after another.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use num_integer::{gcd, lcm};

use super::backend::{LayerBackend, LayerRunner, Needs, ReadyLayer};
use super::inputs::{SeededLayer, SeededOperands};
use super::reference::LayerOperands;
use super::stage_checks::StageChecks;
use super::swiglu::Swiglu;
use crate::device::cuda::backend::{Context, GemmRunner};
use crate::device::cuda::buffer::Buffer;
use crate::device::cuda::embedded::architecture;
use crate::device::cuda::exchange::areas::Capacity;
use crate::device::cuda::exchange::checks::OutputCheck;
use crate::device::cuda::exchange::native::{self, AllToAll, Launch, Share};
use crate::device::cuda::exchange::routing::RoutingTable;
use crate::device::cuda::fill::Filler;
use crate::device::cuda::layout::{Layout, Scaled};
use crate::device::cuda::operands::{Operands, weight_pool};
use crate::device::cuda::registry;
use crate::device::{DeviceError, unplanned};
use crate::spec::exchange::RowSizes;
use crate::spec::hardware::Hardware;
use crate::spec::model::{Gemm, Model};
use crate::spec::precision::Precision;
use crate::spec::traffic::Copies;
use crate::spec::workload::{LayerStage, RankWork, WeightPool, Work};

/// Holds the name of its GEMM backend.
pub struct Unfused(pub &'static str);

/// `model` with the sizes that both GEMMs take, since each one's N is the other's K.
pub fn padded(hardware: &Hardware, model: &Model, precision: Precision) -> Model {
    let (columns, step) =
        (architecture(hardware).map_or(1, |found| found.target().column_multiple), precision.step_k());
    let hidden = model.hidden.next_multiple_of(lcm(columns, step));
    let intermediate = model.intermediate.next_multiple_of(lcm(columns / gcd(columns, model.matrices - 1), step));
    Model { hidden, intermediate, ..model.clone() }
}

/// What follows from a layer's work on one rank, before any memory is taken.
struct Outline {
    model: Model,
    layout: Layout,
    sizes: RowSizes,
    gemms: [Work; 2],
}

impl Outline {
    fn new(hardware: &Hardware, work: &RankWork, routing: &RoutingTable, rank: u32) -> Result<Self, DeviceError> {
        let tiles = work.tiles.as_ref().ok_or_else(|| unplanned("an unfused layer has no tiles"))?;
        let model = padded(hardware, &work.model, work.precision);
        let gemms = Gemm::BOTH.map(|gemm| Work {
            kernel: work.kernel.clone(),
            shape: model.shape(gemm),
            copies: work.copies,
            ..routing.work_on(rank, &tiles[gemm as usize])
        });
        let (hidden, layout) = (model.hidden, Layout::new(architecture(hardware), work.precision, work.seed));
        let Scaled { values, scales } = row_bytes(layout, hidden);
        let sizes = RowSizes { value_bytes: values as u32, scale_words: scales as u32 / 4, output_bytes: 2 * hidden };
        Ok(Self { model, layout, sizes, gemms })
    }

    /// The weights, and what passes between the two GEMMs.
    fn private_bytes(&self) -> u64 {
        let ([gate_up, down], layout) = (&self.gemms, self.layout);
        let sum = |bytes: Scaled<u64>| bytes.values + bytes.scales;
        let expert = sum(layout.expert_bytes(gate_up.shape)) + sum(layout.expert_bytes(down.shape));
        let row = 2 * u64::from(gate_up.shape.n) + sum(row_bytes(layout, down.shape.k));
        u64::from(down.experts()) * u64::from(down.copies) * expert + down.padded_rows() * row
    }
}

/// Of one row of `k` activations.
fn row_bytes(layout: Layout, k: u32) -> Scaled<u64> {
    Scaled { values: layout.tokens().values.format.bytes(k.into()), scales: 4 * layout.scale_words(k) }
}

impl LayerBackend for Unfused {
    fn name(&self) -> &'static str {
        self.0
    }

    fn is_fused(&self) -> bool {
        false
    }

    fn offer(&self, hardware: &Hardware, precision: Precision, jit: bool) -> Result<String, String> {
        let gemm = registry::backend(self.0).map_err(|error| error.to_string())?;
        let kernel = gemm.kernels(hardware, jit).into_iter().find(|kernel| kernel.precision == precision);
        let absence = || gemm.absence(hardware, Some(precision), jit);
        let lack = || format!("{} has no {precision} kernel for {}", self.0, hardware.name);
        kernel.map(|kernel| kernel.version).ok_or_else(|| absence().unwrap_or_else(lack))
    }

    fn needs(&self, hardware: &Hardware, work: &RankWork, routing: &RoutingTable) -> Result<Needs, String> {
        native::refusal(routing.gpus(), routing.experts(), routing.top_k, routing.most_tokens()).map_or(Ok(()), Err)?;
        let outlines = (0..routing.gpus()).map(|rank| Outline::new(hardware, work, routing, rank));
        let outlines: Vec<_> = outlines.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
        let gemms = outlines.iter().flat_map(|outline| &outline.gemms).map(|gemm| (work.precision, gemm));
        Ok(Needs {
            arena_bytes: Capacity::of(routing, &outlines[0].gemms[0].tile).areas(outlines[0].sizes).1,
            private_bytes: outlines.iter().map(Outline::private_bytes).max().unwrap_or(0),
            jobs: registry::jobs(hardware, gemms).map_err(|error| error.to_string())?.into_iter().collect(),
        })
    }

    fn open(&self, context: Context, deadline: Duration) -> Result<Box<dyn LayerRunner>, DeviceError> {
        let (stream, sms) = (&context.stream, context.hardware.processors);
        Ok(Box::new(Rc::new(LayerParts {
            all_to_all: AllToAll::load(stream, sms, deadline)?,
            swiglu: Swiglu::load(stream, sms)?,
            filler: Filler::load(stream, sms)?,
            gemm: RefCell::new(registry::backend(self.0)?.open(context.clone())?),
            context,
        })))
    }
}

struct LayerParts {
    context: Context,
    all_to_all: Rc<AllToAll>,
    gemm: RefCell<Box<dyn GemmRunner>>,
    swiglu: Swiglu,
    filler: Filler,
}

struct UnfusedLayer {
    parts: Rc<LayerParts>,
    inputs: SeededLayer,
    /// Gate-and-up, and then down. Before the exchange, in whose arena some of their operands lie.
    gemms: [(Work, Operands); 2],
    exchange: Launch,
}

impl LayerRunner for Rc<LayerParts> {
    fn prepare(&mut self, work: &RankWork, share: Share) -> Result<Box<dyn ReadyLayer>, DeviceError> {
        let (Context { stream, hardware, .. }, rank) = (&self.context, share.rank);
        let Outline { model, layout, sizes, gemms: [gate_up, down] } =
            Outline::new(hardware, work, &share.routing, rank)?;
        let inputs = SeededLayer::new(model, architecture(hardware), work.precision, work.seed);
        [&gate_up, &down].into_iter().try_for_each(|gemm| self.gemm.borrow_mut().load(gemm))?;
        let exchange = self.all_to_all.plan(share, sizes, &gate_up.tile, Copies::PerExpert)?;

        let (areas, rows) = (exchange.areas, gate_up.padded_rows());
        // SAFETY: the layer keeps the exchange, and so the arena, for longer than these parts of it.
        let in_arena = |offset, len| unsafe { exchange.share.own().part(offset, len) };
        let filled = |buffer: Result<Buffer, DeviceError>, byte| {
            buffer.and_then(|made| made.set(made.len(), byte).map(|()| made))
        };
        let operands = |gemm, work: &Work, tokens, output| {
            let experts = u64::from(work.experts());
            let pool =
                WeightPool { shape: work.shape, experts: experts * u64::from(work.copies), distinct_experts: experts };
            let weights = weight_pool(stream, &self.filler, layout, inputs.weights(rank, gemm), &pool)?;
            let row_table = in_arena(areas.row_table, 4 * rows.max(experts))?;
            // All ones is a NaN, so an output that is never written fails its check.
            Operands::of_parts(stream, layout, tokens, weights, row_table, filled(output, 0xff)?)
        };
        let (row, between) = (row_bytes(layout, gate_up.shape.k), row_bytes(layout, down.shape.k));
        let tokens = Scaled {
            values: in_arena(areas.values, rows * row.values)?,
            scales: in_arena(areas.scales, rows * row.scales)?,
        };
        let first =
            operands(Gemm::GateUp, &gate_up, tokens, Buffer::new(stream, rows * 2 * u64::from(gate_up.shape.n)))?;
        let zeroed = |bytes| filled(Buffer::new(stream, rows * bytes), 0);
        let tokens = Scaled { values: zeroed(between.values)?, scales: zeroed(between.scales)? };
        let second =
            operands(Gemm::Down, &down, tokens, in_arena(areas.outputs, rows * u64::from(sizes.output_bytes)))?;
        Ok(Box::new(UnfusedLayer { parts: self.clone(), inputs, gemms: [(gate_up, first), (down, second)], exchange }))
    }
}

impl UnfusedLayer {
    fn launch_stage(&self, copy: u32, stage: LayerStage) -> Result<(), DeviceError> {
        let [gate_up, down] = &self.gemms;
        let multiply =
            |(work, operands): &(Work, Operands)| self.parts.gemm.borrow().launcher(operands, 0, work)?(copy);
        match stage {
            LayerStage::Route => self.exchange.route(),
            LayerStage::Dispatch => self.exchange.dispatch(),
            LayerStage::GateUp => multiply(gate_up),
            LayerStage::Swiglu => {
                self.parts.swiglu.launch(&self.inputs.model, &self.exchange, &gate_up.1.output, &down.1)
            }
            LayerStage::Down => multiply(down),
            LayerStage::Combine => self.exchange.combine(),
        }
    }

    fn seeded(&self, iteration: u32) -> SeededOperands<'_> {
        let routing = &self.exchange.share.routing;
        SeededOperands { layer: &self.inputs, routing, iteration, stored_at: |_, _, column| (column, column) }
    }
}

impl ReadyLayer for UnfusedLayer {
    fn feed(&self, iteration: u32) -> Result<(), DeviceError> {
        self.exchange.feed(&self.parts.filler, self.inputs.tokens(self.exchange.share.rank, iteration))
    }

    fn launch(&self, copy: u32, stage: Option<LayerStage>) -> Result<(), DeviceError> {
        let mut stages = LayerStage::ALL.into_iter().filter(|&each| stage.is_none_or(|only| only == each));
        stages.try_for_each(|stage| self.launch_stage(copy, stage))
    }

    fn check_signals(&self) -> Result<(), DeviceError> {
        self.exchange.check_signals()
    }

    fn operands(&self, iteration: u32) -> Box<dyn LayerOperands + '_> {
        Box::new(self.seeded(iteration))
    }

    fn output(&self, token: u32) -> Result<Vec<f32>, DeviceError> {
        self.exchange.share.own().bf16_row(self.exchange.areas.result, token.into(), self.inputs.model.hidden)
    }

    /// The stages' own checks cover many more.
    fn checked_tokens(&self) -> u32 {
        1
    }

    fn check_stages(&self, iteration: u32) -> OutputCheck {
        let (precision, operands) = (self.parts.context.precision, self.seeded(iteration));
        StageChecks { exchange: &self.exchange, gemms: &self.gemms, operands, precision }.first_wrong()
    }
}
