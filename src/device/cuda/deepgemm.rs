//! The host side of DeepGEMM's m-grouped kernels: which variants a GPU gets, and their arguments.

use super::built::{Architecture, Variant, built};
use super::driver::CudaVersion;
use super::launch::{Function, argument};
use super::operands::Operands;
use super::tensor_map::{Element, Tensor};
use crate::device::DeviceError;
use crate::spec::hardware::{GpuDetails, Hardware, Kernel, Tile};
use crate::spec::model::GemmShape;
use crate::spec::precision::Precision;
use crate::spec::workload::Work;

const TILE_K: u32 = 128;
/// The BF16 columns in one 128-byte swizzle span.
const STORE_COLUMNS: u32 = 64;
/// The size of Blackwell's epilogue argument.
const EPILOGUE_WORDS: usize = 6;

/// The variants that run on this GPU, in all precisions. Never empty.
pub fn variants(hardware: &Hardware, gpu: &GpuDetails) -> Result<Vec<&'static Variant>, DeviceError> {
    let (Hardware { name, processors, .. }, (major, minor)) = (hardware, gpu.compute_capability);
    let Some(architecture) = Architecture::of(gpu.compute_capability) else {
        return Err(DeviceError::Unusable(format!(
            "{name} has compute capability {major}.{minor}, and rstar has kernels only for Hopper (9.0) and \
             data-centre Blackwell (10.x); run on one of those, or use --device cpu"
        )));
    };
    let fits = |variant: &&Variant| variant.architecture == architecture && variant.sms == *processors;
    let variants: Vec<_> = built()?.variants.iter().filter(fits).collect();
    if variants.is_empty() {
        return Err(DeviceError::Unusable(format!(
            "{name} has {processors} SMs, and DeepGEMM must be compiled for that count; \
             build again with `RSTAR_SM_COUNTS={processors} make build`"
        )));
    }
    Ok(variants)
}

pub fn kernels(hardware: &Hardware, gpu: &GpuDetails) -> Result<Vec<Kernel>, DeviceError> {
    let version = built()?.deepgemm;
    let kernel = |variants: &[&Variant]| {
        let is_blackwell = variants[0].architecture == Architecture::Blackwell;
        Kernel {
            name: "deepgemm".into(),
            version: version.into(),
            precision: variants[0].precision,
            tiles: variants
                .iter()
                .map(|variant| Tile { name: variant.tile.into(), tokens: variant.tile_tokens })
                .collect(),
            production_tokens: Some(if is_blackwell { 256 } else { 128 }),
            // Blackwell's CTAs work in pairs, on 128 columns each.
            shape_multiple: GemmShape { n: if is_blackwell { 256 } else { 128 }, k: TILE_K },
            largest_k: variants[0].largest_k,
            compiled_shape: false,
        }
    };
    Ok(variants(hardware, gpu)?.chunk_by(|a, b| a.precision == b.precision).map(kernel).collect())
}

/// A variant, bound to the buffers and the work that it is launched on.
pub struct Launcher<'a> {
    pub variant: &'a Variant,
    pub function: &'a Function,
    pub operands: &'a Operands,
    pub pool: usize,
    pub work: &'a Work,
    pub driver: CudaVersion,
}

impl Launcher<'_> {
    /// Queues one launch on copy `copy` of the weights. `Operands::route` must have been called for this work.
    pub fn launch(&self, copy: u32) -> Result<(), DeviceError> {
        let Self { variant, operands, work, .. } = *self;
        let (rows, experts) = (work.padded_rows(), u64::from(work.experts()));
        if rows == 0 {
            return Ok(());
        }
        let (n, k) = (u64::from(work.shape.n), u64::from(work.shape.k));
        let is_blackwell = variant.architecture == Architecture::Blackwell;
        let (pool, expert_bytes) = (&operands.weights[self.pool], operands.layout.expert_bytes(work.shape));
        let first_expert = u64::from(copy) * experts;
        let scale_words = operands.layout.scale_words(work.shape.k);
        let map = |buffer, offset, element, size, tile| Tensor { buffer, offset, element, size, tile }.map(self.driver);

        let weight = if variant.precision == Precision::Fp4Fp8 { Element::Fp4 } else { Element::Fp8 };
        let (weights_at, weight_tile) = (first_expert * expert_bytes.values, (TILE_K, variant.tile_columns));
        let weights = map(&pool.values, weights_at, weight, (k, experts * n), weight_tile)?;
        // On Blackwell each CTA of a pair loads half the tokens, and the output leaves 16 rows at a time.
        let (load_rows, store_rows) =
            if is_blackwell { (variant.tile_tokens / 2, 16) } else { (variant.tile_tokens, variant.tile_tokens) };
        let tokens = map(&operands.tokens.values, 0, Element::Fp8, (k, rows), (TILE_K, load_rows))?;
        let output = map(&operands.output, 0, Element::Bf16, (n, rows), (STORE_COLUMNS, store_rows))?;
        let row_experts = operands.row_experts.span(0, rows * 4)?;
        let scales_at = first_expert * expert_bytes.scales;
        let shape = [rows as u32, work.shape.n, work.shape.k];
        let problem = [argument(&row_experts), argument(&shape[0]), argument(&shape[1]), argument(&shape[2])];

        if is_blackwell {
            let (scale, scale_rows) = (Element::PackedScales, variant.tile_tokens.next_multiple_of(128));
            let token_scales = map(&operands.tokens.scales, 0, scale, (rows, scale_words), (scale_rows, 1))?;
            let weight_scales =
                map(&pool.scales, scales_at, scale, (n, experts * scale_words), (variant.tile_columns, 1))?;
            let epilogue = [0u64; EPILOGUE_WORDS];
            let maps = [&tokens, &weights, &token_scales, &weight_scales, &output].map(argument);
            // SAFETY: these are the parameters of sm100_fp8_fp4_gemm_1d1d_impl, and each span was checked.
            unsafe { self.function.launch(&mut [&problem[..], &[argument(&epilogue)], &maps].concat()) }
        } else {
            let scale_tile = (variant.tile_tokens, 1);
            let token_scales = map(&operands.tokens.scales, 0, Element::FloatScale, (rows, scale_words), scale_tile)?;
            let weight_scales = pool.scales.span(scales_at, experts * expert_bytes.scales)?;
            let maps = [&tokens, &weights, &output, &token_scales].map(argument);
            // SAFETY: these are the parameters of sm90_fp8_gemm_1d2d_impl, and each span was checked.
            unsafe { self.function.launch(&mut [&[argument(&weight_scales)], &problem[..], &maps].concat()) }
        }
    }
}
