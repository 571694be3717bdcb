//! What a device is asked to hold and to run.

use derive_more::Display;
use serde::{Deserialize, Serialize};

use super::expert_load::LayerLoad;
use super::hardware::{RowLayout, Tile};
use super::model::{Gemm, GemmShape, Model};
use super::precision::Precision;
use super::routing::Routing;
use super::units::Bytes;

/// One grouped GEMM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub kernel: String,
    pub shape: GemmShape,
    /// The rows of each expert; an expert may have none.
    pub rows: Vec<u32>,
    pub tile: Tile,
    /// Successive launches take their weights from this many copies in turn.
    pub copies: u32,
}

impl Work {
    pub fn experts(&self) -> u32 {
        self.rows.len() as u32
    }

    /// Where the rows of each expert start, and then where the last one's padding ends.
    pub fn first_rows(&self) -> impl Iterator<Item = u64> {
        let slot = (self.tile.layout == RowLayout::Masked).then(|| self.rows.iter().copied().max().unwrap_or(0));
        let sizes =
            self.rows.iter().map(move |&rows| u64::from(slot.unwrap_or(rows).next_multiple_of(self.tile.tokens)));
        [0].into_iter().chain(sizes).scan(0, |start, size| {
            *start += size;
            Some(*start)
        })
    }

    pub fn first_row(&self, expert: u32) -> u64 {
        self.first_rows().nth(expert as usize).unwrap_or(0)
    }

    pub fn padded_rows(&self) -> u64 {
        self.first_row(self.experts())
    }

    /// The rows of one matrix of tokens, which has its own matrix of scales. The masked layout has one for each expert.
    pub fn group_rows(&self) -> u64 {
        if self.tile.layout == RowLayout::Masked { self.first_row(1) } else { self.padded_rows() }
    }

    /// Where word `word` of a row's `words` words of scales lies. They lie `[word][row]` in each matrix of tokens.
    pub fn scale_word(&self, row: u64, word: u64, words: u64) -> u64 {
        let group_rows = self.group_rows();
        (row / group_rows * words + word) * group_rows + row % group_rows
    }

    /// Tells a kernel which rows are whose, in the form of its [`RowLayout`].
    pub fn row_table(&self) -> Vec<i32> {
        let mut table = Vec::new();
        for ((&rows, first), expert) in self.rows.iter().zip(self.first_rows()).zip(0..) {
            let padded = rows.next_multiple_of(self.tile.tokens);
            match self.tile.layout {
                RowLayout::Contiguous => table.extend((0..padded).map(|row| if row < rows { expert } else { -1 })),
                RowLayout::Masked => table.push(rows as i32),
                RowLayout::Psum => table.push((first + u64::from(rows)) as i32),
            }
        }
        table
    }
}

/// One rank's part of a whole MoE layer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankWork {
    pub kernel: String,
    pub model: Model,
    pub precision: Precision,
    pub ep: u32,
    /// Whether ranks 0 to `ep` − 1 run it together. Otherwise one device plays one of them, without links.
    pub on_peers: bool,
    /// On this rank.
    pub experts: u32,
    /// The rows of all of this rank's experts, before any unevenness.
    pub rows: u32,
    /// Tokens a GPU.
    pub tokens: u32,
    pub routing: Routing,
    /// The whole layer's, for a routing that follows a real load.
    pub load: Option<LayerLoad>,
    /// Of an unfused layer's two GEMMs. Both have the same token tile and layout.
    pub tiles: Option<[Tile; 2]>,
    /// The one stage of an unfused layer to time alone.
    pub stage: Option<LayerStage>,
    /// Successive launches take their weights from this many copies in turn.
    pub copies: u32,
    pub seed: u64,
}

impl RankWork {
    /// The rows of each expert, where one device plays the busiest rank.
    pub fn rows_by_expert(&self) -> Vec<u32> {
        let (each, spare) = (self.rows / self.experts, self.rows % self.experts);
        match self.routing {
            Routing::Even => (0..self.experts).map(|expert| each + u32::from(expert < spare)).collect(),
            uneven => uneven.rows_by_expert(self.experts, each, self.seed, self.load.as_ref()),
        }
    }
}

/// One launch of the unfused layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
pub enum LayerStage {
    #[display("route")]
    Route,
    #[display("dispatch")]
    Dispatch,
    #[display("gate-and-up")]
    GateUp,
    #[display("SwiGLU")]
    Swiglu,
    #[display("down")]
    Down,
    #[display("combine")]
    Combine,
}

impl LayerStage {
    pub const ALL: [Self; 6] = [Self::Route, Self::Dispatch, Self::GateUp, Self::Swiglu, Self::Down, Self::Combine];

    pub fn gemm(self) -> Option<Gemm> {
        match self {
            Self::GateUp => Some(Gemm::GateUp),
            Self::Down => Some(Gemm::Down),
            _ => None,
        }
    }
}

/// A kernel that does only one of the two things that a GEMM waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Probe {
    /// Each launch reads this many bytes of memory that are not in the cache.
    Read(Bytes),
    /// Tensor cores alone, on random data in the workspace's precision.
    Matrix,
}

impl Probe {
    pub fn name(self) -> &'static str {
        if self == Self::Matrix { "matrix" } else { "read" }
    }
}

/// One element of a grouped GEMM's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cell {
    pub expert: u32,
    pub row: u32,
    pub column: u32,
}

/// Buffers large enough for every [`Work`] of a run, filled once before any timing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workspace {
    pub precision: Precision,
    pub seed: u64,
    /// Whether a GPU's operands use every code alike, in place of quantised Gaussians.
    pub uniform_operands: bool,
    pub pools: Vec<WeightPool>,
    pub rows: u64,
    pub inputs: u64,
    pub outputs: u64,
}

/// Experts of one shape, end to end. Copy c of a launch over E experts is experts c·E to (c + 1)·E.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WeightPool {
    pub shape: GemmShape,
    pub experts: u64,
    /// The values repeat after this many experts.
    pub distinct_experts: u64,
}

impl Workspace {
    pub fn holding(precision: Precision, seed: u64, works: impl IntoIterator<Item = Work>) -> Self {
        let mut space =
            Self { precision, seed, uniform_operands: false, pools: Vec::new(), rows: 0, inputs: 0, outputs: 0 };
        for work in works {
            let (rows, experts) = (work.padded_rows(), u64::from(work.experts()));
            space.rows = space.rows.max(rows);
            space.inputs = space.inputs.max(rows * u64::from(work.shape.k));
            space.outputs = space.outputs.max(rows * u64::from(work.shape.n));
            let index = space.pool_index(work.shape).unwrap_or_else(|| {
                space.pools.push(WeightPool { shape: work.shape, experts: 0, distinct_experts: 0 });
                space.pools.len() - 1
            });
            let pool = &mut space.pools[index];
            pool.experts = pool.experts.max(experts * u64::from(work.copies));
            pool.distinct_experts = pool.distinct_experts.max(experts);
        }
        space
    }

    pub fn pool_index(&self, shape: GemmShape) -> Option<usize> {
        self.pools.iter().position(|pool| pool.shape == shape)
    }

    /// The device memory needed, with room for scales and row tables.
    pub fn bytes(&self) -> Bytes {
        const SCALES_AND_TABLES: f64 = 1.04;
        let weights: f64 = self.pools.iter().map(|pool| pool.experts as f64 * pool.shape.weights() as f64).sum();
        let bytes = weights * self.precision.bytes_per_weight()
            + self.inputs as f64 * self.precision.bytes_per_input()
            + self.outputs as f64 * self.precision.bytes_per_output();
        Bytes((bytes * SCALES_AND_TABLES) as u64)
    }
}
