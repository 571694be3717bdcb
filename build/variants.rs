//! The one table of DeepGEMM variants. Stages, threads and shared memory follow DeepGEMM's own heuristics.

const SHARED_MEMORY_CAPACITY: u32 = 232_448;
const TILE_K: u32 = 128;

/// The SM count is compiled in. These are the catalogue's GPUs, and the 4 SMs of the emulated ones.
const BLACKWELL_SM_COUNTS: [u32; 3] = [4, 148, 152];
const HOPPER_SM_COUNTS: [u32; 4] = [4, 78, 114, 132];

const BLACKWELL_TOKEN_TILES: [u32; 8] = [16, 32, 64, 96, 128, 160, 192, 256];

/// Tokens, columns and multicast. DeepGEMM picks 192 columns for most MoE shapes; 128 evens out a short launch.
/// 128×192 without multicast is left out, because it spills registers.
const HOPPER_TILES: [(u32, u32, Multicast); 5] = [
    (64, 128, Multicast::None),
    (64, 192, Multicast::None),
    (128, 128, Multicast::None),
    (128, 128, Multicast::Tokens),
    (128, 192, Multicast::Weights),
];

/// Hopper keeps a tile's weight scales in shared memory, so K is bounded by the room set aside for them.
const HOPPER_LARGEST_K: u32 = 32_768;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Architecture {
    Blackwell,
    Hopper,
}

/// The operand that the two CTAs of a cluster share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Multicast {
    None,
    Tokens,
    Weights,
}

pub struct Variant {
    pub architecture: Architecture,
    pub weight_bits: u32,
    pub scale_block: u32,
    pub sms: u32,
    pub tile_tokens: u32,
    pub tile_columns: u32,
    pub multicast: Multicast,
    pub threads: u32,
    pub stages: u32,
    pub shared_bytes: u32,
    pub largest_k: u32,
}

pub fn all(extra_sm_counts: &[u32]) -> Vec<Variant> {
    let with_extras =
        |counts: &[u32]| -> std::collections::BTreeSet<u32> { counts.iter().chain(extra_sm_counts).copied().collect() };
    let mut variants = Vec::new();
    for sms in with_extras(&BLACKWELL_SM_COUNTS) {
        // MXFP4 has a scale for 32 weights. For FP8, DeepGEMM's default is one for 128.
        for (weight_bits, scale_block) in [(4, 32), (8, 128)] {
            variants.extend(BLACKWELL_TOKEN_TILES.map(|tokens| blackwell(sms, weight_bits, scale_block, tokens)));
        }
    }
    for sms in with_extras(&HOPPER_SM_COUNTS) {
        variants.extend(HOPPER_TILES.map(|(tokens, columns, multicast)| hopper(sms, tokens, columns, multicast)));
    }
    variants
}

fn blackwell(sms: u32, weight_bits: u32, scale_block: u32, tile_tokens: u32) -> Variant {
    const COLUMNS: u32 = 128;
    const MOST_STAGES: u32 = 32;
    let output = 2 * 16 * COLUMNS * 2;
    let barriers = (3 * MOST_STAGES + 7) * 8 + 4;
    // Each CTA of a pair holds half the tokens, and FP4 weights are unpacked to a byte each.
    let operands = (tile_tokens / 2 + COLUMNS) * TILE_K;
    let scales = (tile_tokens.next_multiple_of(128) + COLUMNS) * 4;
    let (stages, shared_bytes) = deepest_pipeline(output + barriers, operands + scales, MOST_STAGES);
    Variant {
        architecture: Architecture::Blackwell,
        weight_bits,
        scale_block,
        sms,
        tile_tokens,
        tile_columns: COLUMNS,
        multicast: Multicast::Tokens,
        threads: 256,
        stages,
        shared_bytes,
        largest_k: u32::MAX,
    }
}

fn hopper(sms: u32, tile_tokens: u32, tile_columns: u32, multicast: Multicast) -> Variant {
    const MOST_STAGES: u32 = 16;
    let output = tile_tokens * tile_columns * 2;
    let barriers = 2 * MOST_STAGES * 8;
    let scale_rows = if tile_columns == 128 { 1 } else { 2 };
    let weight_scales = scale_rows * HOPPER_LARGEST_K / TILE_K * 4;
    let stage = (tile_tokens + tile_columns) * TILE_K + tile_tokens * 4;
    let (stages, shared_bytes) = deepest_pipeline(output + barriers + weight_scales, stage, MOST_STAGES);
    Variant {
        architecture: Architecture::Hopper,
        weight_bits: 8,
        scale_block: 128,
        sms,
        tile_tokens,
        tile_columns,
        multicast,
        // One warpgroup loads, and one multiplies each 64 tokens.
        threads: 128 + tile_tokens / 64 * 128,
        stages,
        shared_bytes,
        largest_k: HOPPER_LARGEST_K,
    }
}

/// The stages that fit in shared memory, and the bytes that they take.
fn deepest_pipeline(fixed_bytes: u32, stage_bytes: u32, most_stages: u32) -> (u32, u32) {
    let stages = ((SHARED_MEMORY_CAPACITY - fixed_bytes) / stage_bytes).min(most_stages);
    (stages, fixed_bytes + stages * stage_bytes)
}

impl Variant {
    pub fn source(&self) -> &'static str {
        match self.architecture {
            Architecture::Blackwell => "kernels/gemm/deepgemm_sm100.cu",
            Architecture::Hopper => "kernels/gemm/deepgemm_sm90.cu",
        }
    }

    pub fn cluster(&self) -> u32 {
        if self.multicast == Multicast::None { 1 } else { 2 }
    }

    pub fn tile_name(&self) -> String {
        let suffix = match (self.architecture, self.multicast) {
            (Architecture::Blackwell, _) | (_, Multicast::None) => "",
            (_, Multicast::Tokens) => "-mt",
            (_, Multicast::Weights) => "-mw",
        };
        format!("{}x{}{suffix}", self.tile_tokens, self.tile_columns)
    }

    pub fn defines(&self) -> Vec<String> {
        [
            ("WEIGHT_BITS", self.weight_bits),
            ("SCALE_BLOCK", self.scale_block),
            ("SMS", self.sms),
            ("TILE_TOKENS", self.tile_tokens),
            ("TILE_COLUMNS", self.tile_columns),
            ("CLUSTER", self.cluster()),
            ("MULTICAST_TOKENS", u32::from(self.multicast == Multicast::Tokens)),
            ("THREADS", self.threads),
            ("STAGES", self.stages),
        ]
        .map(|(name, value)| format!("-DRSTAR_{name}={value}"))
        .into()
    }
}

impl Architecture {
    /// What follows `sm_` and `compute_`.
    pub fn target(self) -> &'static str {
        match self {
            Self::Blackwell => "100f",
            Self::Hopper => "90a",
        }
    }
}
