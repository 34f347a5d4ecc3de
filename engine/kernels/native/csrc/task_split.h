// How the threads share a matmul of many rows.
#pragma once
#include <algorithm>

#include "runtime.h"
#include "tile.h"

// Rows spread evenly over as few tiles as hold them. A last tile of one row would be bound by the latency of its sums.
struct RowTiles {
    const int num_rows, count = ceil_div(num_rows, TILE_ROWS);
    const int least_rows = num_rows / count, num_larger = num_rows % count;

    int first_row(int tile) const { return tile * least_rows + std::min(tile, num_larger); }
    int size(int tile) const { return least_rows + (tile < num_larger); }
};

struct Work {
    int strip, first_tile, end_tile;
};

// A unit is a strip times a block of rows. Every thread gets the same number of whole units, and each unit that is left
// over is split by tiles between all threads. Otherwise nine strips on two threads would take as long as ten.
class TaskSplit {
    const int num_strips, num_tiles, num_blocks;
    const int num_parts = num_tiles / num_blocks >= num_threads() ? num_threads() : 1;
    const int num_whole = num_blocks * num_strips / num_parts;
    const int per_thread = num_whole + num_blocks * num_strips % num_parts;

  public:
    TaskSplit(int strips, int tiles, int blocks) : num_strips(strips), num_tiles(tiles), num_blocks(blocks) {}

    int num_tasks() const { return per_thread * num_parts; }

    Work operator[](int task) const {
        if (task >= num_tasks()) return {num_strips, 0, 0};  // The next matrix starts here, so it is prefetched.
        const int thread = task / per_thread, nth = task % per_thread;
        const int unit = nth < num_whole ? thread * num_whole + nth : (num_parts - 1) * num_whole + nth;
        const int block = unit / num_strips, strip = unit % num_strips;
        const int first = num_tiles * block / num_blocks, count = num_tiles * (block + 1) / num_blocks - first;
        if (nth < num_whole) return {strip, first, first + count};
        return {strip, first + count * thread / num_parts, first + count * (thread + 1) / num_parts};
    }
};
