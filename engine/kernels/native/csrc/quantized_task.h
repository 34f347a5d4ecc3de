// One thread's part of a quantised matmul.
#pragma once
#include <algorithm>

#include "codes.h"
#include "epilogue.h"

// Rows spread evenly over as few tiles as hold them.
struct RowTiles {
    const int num_rows, count = ceil_div(num_rows, TILE_ROWS);

    int first_row(int tile) const { return tile * (num_rows / count) + std::min(tile, num_rows % count); }
    int size(int tile) const { return first_row(tile + 1) - first_row(tile); }
};

// Several strips times one tile of rows, or one strip times several tiles. Its sums are [tile][strip].
struct QuantizedTask {
    int first_strip, num_strips, first_tile, end_tile;
    int next_strip;  // Where the thread's next task starts.

    int num_tiles() const { return end_tile - first_tile; }
};

// A way to multiply one matmul's inputs, which it has prepared, by the quantised matrix.
struct Product {
    virtual void add(const QuantizedTask &task, RowTiles tiles, TileSums *sums) const = 0;
};

// Cache lines to prefetch while a tile computes: `count` of them, from `next` on, each time that it is asked.
struct LineFetcher {
    const char *next;
    long count;

    INLINE void fetch() {
        for (long i = 0; i < count; i++, next += 64) prefetch(next);
    }
};
