//! One instantiation of DeepGEMM's Mega MoE template: the problems that it takes, and the tile, rings and pipeline that
//! DeepGEMM's host code gives each (`csrc/jit_kernels/heuristics/mega_moe.hpp` and `csrc/apis/mega_moe.hpp`).

use crate::device::cuda::jit::CompileJob;
use crate::device::cuda::layer::reference::CLAMP;
use crate::spec::precision::Precision;
use crate::spec::tables::target::Architecture;

/// It also takes FP8 weights, but with a scale for each 32 values, which is not what rstar calls `fp8`.
pub const PRECISION: Precision = Precision::Fp4Fp8;
pub const MOST_RANKS: u32 = 72;
/// `sizeof(MegaMoESignals)`. They must be zero before the first launch, and each launch leaves them fit for the next.
pub const SIGNAL_BYTES: u64 = 21_140_864;
/// Four warps dispatch, four load, multiply and schedule, and eight run the epilogues and combine.
pub const THREADS: u32 = 512;
pub const CLUSTER: u32 = 2;
/// The weight rows of one block's tile, and the K of one step.
pub const TILE_COLUMNS: u32 = 128;
pub const STEP_K: u32 = 128;
/// The buffers are sized for the worst of these token tiles, though the heuristic takes neither 8 nor 96.
pub const TOKEN_TILES: [u32; 8] = [8, 16, 32, 64, 96, 128, 192, 240];
/// Their least common multiple.
pub const TOKEN_ALIGNMENT: u32 = 1920;

const MOST_EXPERTS: u32 = 2048;
const MOST_LOCAL_EXPERTS: u32 = 512;
/// There is a signal for each 8 of a rank's tokens, and for each 8 rows of a ring.
const MOST_TOKENS: u32 = (8 << 15) / TOKEN_ALIGNMENT * TOKEN_ALIGNMENT;
const MOST_RING_ROWS: u64 = 8 << 20;
/// A mask of 64 bits tells the down GEMM which gate-and-up tiles are done.
const MOST_INTERMEDIATE: u32 = 64 * TILE_COLUMNS / 2;
const SHARED_CAPACITY: u32 = 232_448;

/// A layer as the kernel sees it. One GPU that plays a rank of a group is a group of one, with that rank's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerProblem {
    pub sms: u32,
    pub ranks: u32,
    /// Of all ranks.
    pub experts: u32,
    pub top_k: u32,
    pub hidden: u32,
    pub intermediate: u32,
    /// On each rank.
    pub tokens: u32,
    /// The most rows that one rank sends to one expert. Only a rank that is timed on one GPU has more than `tokens`.
    pub most_picks: u32,
}

/// What is compiled in, beside the problem. The token count is so only through `most_tokens` and `tile_tokens`.
#[derive(Clone, Copy, Debug)]
pub struct MegaInstance {
    pub problem: LayerProblem,
    pub most_tokens: u32,
    pub tile_tokens: u32,
    /// The rows that the epilogue of gate-and-up stores at a time, and that of down.
    pub store_rows: [u32; 2],
    /// Rows pass through two rings, before and after SwiGLU.
    pub ring_rows: u32,
    /// Each tile's scales take a multiple of 128 rows.
    pub ring_scale_rows: u32,
    /// How much of a token one copy pulls from its rank.
    pub pull_bytes: u32,
    pub stages: u32,
    pub shared_bytes: u32,
}

impl LayerProblem {
    pub fn local_experts(&self) -> u32 {
        self.experts / self.ranks
    }

    /// The kernel lists a rank's picks of each expert in as many places as it has for tokens.
    fn capacity(&self) -> u32 {
        self.tokens.max(self.most_picks).max(1)
    }

    /// The error is the cause.
    pub fn instance(self) -> Result<MegaInstance, String> {
        self.check_limits()?;
        let (most_tokens, tile_tokens) = (self.capacity().next_multiple_of(TOKEN_ALIGNMENT), self.tile_tokens());
        let store_rows = match tile_tokens {
            ..=16 => [8, 8],
            17..=64 => [16, 16],
            65..=192 => [32, 32],
            _ => [24, 8],
        };
        let ring_rows = self.ring_rows(most_tokens);
        if ring_rows > MOST_RING_ROWS {
            return Err(format!("its rings would need {ring_rows} rows, and it has signals for {MOST_RING_ROWS}"));
        }
        let (ring_rows, mut pull_bytes) = (ring_rows as u32, self.hidden);
        let ring_scale_rows = ring_rows / TOKEN_TILES[0] * 128;
        while pull_bytes > 8192 {
            pull_bytes /= 2;
        }

        let aligned = |bytes: u32| bytes.next_multiple_of(1024);
        // Two warpgroups stage their output: two stages of 64 FP8 values a row, or one of 128 in BF16.
        let staging = (2 * store_rows[0] * 2 * 64).max(2 * store_rows[1] * 128 * 2);
        let (maxima, two_tasks, barriers) = (8 * store_rows[0] * 4, 64, 28 * 8 + 4);
        let fixed = aligned(4 * self.experts) + aligned(4 * pull_bytes) + aligned(staging) + maxima + two_tasks;
        // Each block of a pair holds half the tokens. FP4 weights take a byte each here.
        let stage = (tile_tokens / 2 + TILE_COLUMNS) * STEP_K + 4 * (tile_tokens.next_multiple_of(128) + TILE_COLUMNS);
        let stages = (SHARED_CAPACITY - fixed - barriers) / (stage + 16);
        self.check_combine(fixed + stages * stage)?;
        let shared_bytes = fixed + barriers + stages * (stage + 16);
        Ok(MegaInstance {
            problem: self,
            most_tokens,
            tile_tokens,
            store_rows,
            ring_rows,
            ring_scale_rows,
            pull_bytes,
            stages,
            shared_bytes,
        })
    }

    fn check_limits(&self) -> Result<(), String> {
        let Self { sms, ranks, experts, top_k, hidden, intermediate, .. } = *self;
        let at_most = |what: &str, count: u32, most: u32| {
            (count > most).then(|| format!("it takes at most {most} {what}, not {count}"))
        };
        let multiple = |what: &str, count: u32, step: u32| {
            (!count.is_multiple_of(step)).then(|| format!("{what} must be a multiple of {step}, and is {count}"))
        };
        let causes = [
            multiple("the SM count", sms, 2 * CLUSTER),
            multiple("the hidden size", hidden, CLUSTER * TILE_COLUMNS),
            multiple("the intermediate size", intermediate, TILE_COLUMNS),
            at_most("intermediate values", intermediate, MOST_INTERMEDIATE),
            at_most("GPUs", ranks, MOST_RANKS),
            (!experts.is_multiple_of(ranks)).then(|| format!("{ranks} GPUs do not divide {experts} experts")),
            at_most("experts", experts, MOST_EXPERTS),
            at_most("experts on a GPU", self.local_experts(), MOST_LOCAL_EXPERTS),
            at_most("experts for a token", top_k, 32),
            at_most("tokens a GPU", self.capacity(), MOST_TOKENS),
        ];
        causes.into_iter().flatten().next().map_or(Ok(()), Err)
    }

    /// Eight warps combine, each with three buffers of a token or half of one, where the pipeline was.
    fn check_combine(&self, free_bytes: u32) -> Result<(), String> {
        let (hidden, whole_bytes) = (self.hidden, 8 * 3 * 2 * self.hidden);
        if hidden <= 4096 && whole_bytes <= free_bytes {
            Ok(())
        } else if whole_bytes / 2 > free_bytes {
            Err(format!("its combine has no room in shared memory for a hidden size of {hidden}"))
        } else if !hidden.is_multiple_of(512) {
            Err(format!("a hidden size above 4096 must be a multiple of 512, and is {hidden}"))
        } else {
            Ok(())
        }
    }

    /// The fewest tiles that cover an expert's rows with one standard deviation to spare, and the smallest such.
    fn tile_tokens(&self) -> u32 {
        // Near an edge the choice goes by DeepGEMM's rounding, which is f32's.
        let rows = self.tokens as f32 * self.ranks as f32 * self.top_k as f32 / self.experts as f32;
        if rows <= 24.0 {
            return if rows <= 10.0 { 16 } else { 32 };
        }
        let covered = rows + rows.sqrt();
        // One tile of 240 for each expert is too few tasks unless there are many experts.
        let fewest = if covered > 192.0 && self.local_experts() < 14 { 2.0 } else { 1.0 };
        let tiles = (covered / 240.0).ceil().max(fewest);
        [64, 128, 192].into_iter().find(|&tile| tiles * tile as f32 >= covered).unwrap_or(240)
    }

    /// Enough if every token of every rank came here.
    fn ring_rows(&self, most_tokens: u32) -> u64 {
        let experts = self.local_experts();
        let rows = u64::from(most_tokens) * u64::from(self.ranks * self.top_k.min(experts));
        let live_rows = |tile: u64| self.most_live_tiles(rows.div_ceil(tile) + u64::from(experts)) * tile;
        TOKEN_TILES.map(u64::from).map(live_rows).into_iter().fold(0, u64::max).next_multiple_of(TOKEN_ALIGNMENT.into())
    }

    /// Of `tiles` token tiles, how many the schedule can have begun and not finished. It runs some waves of gate-and-up
    /// tasks, and then one task of each GEMM in turn.
    fn most_live_tiles(&self, tiles: u64) -> u64 {
        let clusters = u64::from(self.sms / CLUSTER);
        let [first, second] = [2 * self.intermediate, self.hidden].map(|n| u64::from(n / (CLUSTER * TILE_COLUMNS)));
        let waves_to_feed_one = (clusters.div_ceil(second) * first).div_ceil(clusters);
        let waves_to_stay_ahead = (first + (tiles - 1) * first.saturating_sub(second)).div_ceil(clusters) + 1;
        let at_the_start = (waves_to_feed_one.max(waves_to_stay_ahead) * clusters).min(tiles * first).div_ceil(first);
        let growth = (tiles * second.saturating_sub(first)).div_ceil(second);
        tiles.min(at_the_start + growth + clusters.div_ceil(first.min(second)))
    }
}

impl MegaInstance {
    pub fn job(&self) -> CompileJob {
        let source = format!(
            "#include <deep_gemm/impls/sm100_fp8_fp4_mega_moe.cuh>\n\
             static_assert(sizeof(deep_gemm::layout::MegaMoESignals) == {SIGNAL_BYTES});\n"
        );
        CompileJob { target: Architecture::Blackwell.to_string(), source, expression: self.expression() }
    }

    /// The C++ name of the kernel, with DeepGEMM's default of fast maths, and no shared expert.
    fn expression(&self) -> String {
        let Self { most_tokens, tile_tokens, ring_rows, ring_scale_rows, pull_bytes, stages, .. } = *self;
        let LayerProblem { sms, ranks, experts, top_k, hidden, intermediate, .. } = self.problem;
        let ([first_store, second_store], scale_rows) = (self.store_rows, tile_tokens.next_multiple_of(128));
        format!(
            "deep_gemm::sm100_fp8_fp4_mega_moe_impl<{most_tokens}, {hidden}, {intermediate}, {experts}, \
             /* shared experts */ 0, {top_k}, {tile_tokens}, {TILE_COLUMNS}, {STEP_K}, {first_store}, {second_store}, \
             {scale_rows}, {TILE_COLUMNS}, {ring_rows}, {ring_scale_rows}, {stages}, {pull_bytes}, \
             /* threads */ 128, 128, 256, {sms}, {ranks}, {CLAMP:?}f, /* fast maths */ true, \
             cutlass::detail::float_e2m1_unpacksmem_t>"
        )
    }
}
