// Which cluster computes what. Every role of a cluster walks the same schedule on its own.
//
// Tiles go to the clusters in turn. With few experts the last wave would leave many SMs idle, so its tiles are cut
// along K and shared out evenly (Stream-K, Osama et al. 2023). They run first, so that whole tiles hide their merging.
#pragma once

#include "tile.cuh"

// Larger tiles have too many partial sums for sharing them to pay.
constexpr bool kSharesTiles = kTokens <= 128;

// Some steps of one tile.
struct Piece {
    uint32_t row;
    // Of this block, not of its cluster.
    uint32_t column;
    uint32_t first_step;
    uint32_t end_step;
    // Whether a later cluster finishes the tile.
    bool is_partial;
    // If not, how many clusters just before this one computed its earlier steps.
    uint32_t helpers;
};

class Schedule {
   public:
    __device__ Schedule(uint32_t rows, uint32_t n, uint32_t k)
        : row_tiles_(rows / kTokens),
          column_tiles_((n + kTileColumns - 1) / kTileColumns),
          steps_(k / kStepK),
          next_tile_(cluster()) {
        if constexpr (kSharesTiles) share_last_wave();
    }

    __device__ bool next(Piece& piece) {
        if (kSharesTiles && share_end_ > share_begin_) {
            piece = take_shared_piece();
            return true;
        }
        if (next_tile_ >= row_tiles_ * column_tiles_) return false;
        piece = whole(next_tile_);
        next_tile_ += clusters();
        return true;
    }

   private:
    static constexpr uint32_t kTileColumns = kCluster * kBlockColumns;
    // Row tiles run in bands, whose tokens stay in L2 while the weights stream past once.
    static constexpr uint32_t kBandTiles = kTokens <= 128 ? 16 : 8;
    // These bound the cost of merging, beside the work that a piece saves.
    static constexpr uint32_t kMostClustersPerTile = 4;
    static constexpr uint32_t kFewestStepsPerShare = kTokens <= 32 ? 4 : 6;

    __device__ static uint32_t cluster() { return blockIdx.x / kCluster; }
    __device__ static uint32_t clusters() { return gridDim.x / kCluster; }

    __device__ void share_last_wave() {
        const uint32_t tiles = row_tiles_ * column_tiles_ % clusters();
        shared_steps_ = tiles * steps_;
        sharers_ = min(clusters(), min(tiles * kMostClustersPerTile, shared_steps_ / kFewestStepsPerShare));
        const bool saves_a_quarter = tiles > 0 && 4 * tiles <= 3 * sharers_;
        if (!saves_a_quarter) return;
        next_tile_ += tiles;
        if (cluster() >= sharers_) return;
        share_begin_ = cluster() * shared_steps_ / sharers_;
        share_end_ = (cluster() + 1) * shared_steps_ / sharers_;
    }

    // A share is shorter than a tile, so it has at most two pieces. The later one goes first: it is the only one that
    // another cluster can be waiting for, and it waits for nobody unless it is the only one.
    __device__ Piece take_shared_piece() {
        const uint32_t tile = (share_end_ - 1) / steps_;
        const uint32_t tile_begin = tile * steps_;
        Piece piece = whole(tile);
        piece.first_step = max(share_begin_, tile_begin) - tile_begin;
        piece.end_step = share_end_ - tile_begin;
        piece.is_partial = piece.end_step < steps_;
        const uint32_t first_sharer = ((tile_begin + 1) * sharers_ - 1) / shared_steps_;
        piece.helpers = cluster() - first_sharer;
        share_end_ = tile_begin;
        return piece;
    }

    // Within a band, tiles that use the same weights are neighbours, and so run at the same time.
    __device__ Piece whole(uint32_t tile) const {
        const uint32_t band_start = tile / (kBandTiles * column_tiles_) * kBandTiles;
        const uint32_t band_height = min(kBandTiles, row_tiles_ - band_start);
        const uint32_t in_band = tile - band_start * column_tiles_;
        return {.row = (band_start + in_band % band_height) * kTokens,
                .column = in_band / band_height * kTileColumns + block_rank() * kBlockColumns,
                .first_step = 0,
                .end_step = steps_,
                .is_partial = false,
                .helpers = 0};
    }

    uint32_t row_tiles_;
    uint32_t column_tiles_;
    uint32_t steps_;
    uint32_t next_tile_;
    // The steps of the shared tiles, end to end; the clusters that take part; and what is left of this one's share.
    uint32_t shared_steps_ = 0;
    uint32_t sharers_ = 0;
    uint32_t share_begin_ = 0;
    uint32_t share_end_ = 0;
};
