// What the two ways of multiplying by a quantised matrix have in common.
#pragma once
#include <algorithm>

#include "codes.h"
#include "epilogue.h"
#include "task_split.h"

// A product that waits for memory prefetches the weights this many bytes ahead.
constexpr long FETCH_DISTANCE = 4096;

// Rows spread evenly over as few tiles as hold them.
struct RowTiles {
    const int num_rows, count = ceil_div(num_rows, TILE_ROWS);

    int first_row(int tile) const { return tile * (num_rows / count) + std::min(tile, num_rows % count); }
    int size(int tile) const { return first_row(tile + 1) - first_row(tile); }
};

// A product prepares one matmul's inputs when it is constructed. The threads then share it.
struct Product {
    // Adds the work's rows times its strip to `sums`, a tile each. The thread will probably take `next_strip` next.
    virtual void add(Work work, int next_strip, TileSums *sums) const = 0;
};
