// How the threads share a matmul of few rows, which is bound by memory.
//
// Memory delivers several streams at once faster than one, so a task reads several strips in turns.
#pragma once
#include <algorithm>

#include "epilogue.h"

// Intel's cores with AVX-512 and no bf16 gain a tenth and more if each stream is prefetched into the L1 cache. AMD's
// follow the streams by themselves, and prefetch instructions slow them down.
constexpr bool PREFETCHES_STREAMS = LANES == 16 && !BF16_DOT;
constexpr int FEW_ROWS = LANES / 4, MAX_STREAMS = PREFETCHES_STREAMS ? 8 : 4;

// add(first, count, sums) adds the rows times `count` strips from `first` on to their sums, a tile each.
template <class Add>
void share_few_rows(const Linear &op, Selection rows, const Add &add) {
    const long num_strips = count_strips(op.matrix);
    const int num_tasks = std::min(num_strips, round_up(ceil_div(num_strips, MAX_STREAMS), num_threads()));
    parallel_for(num_tasks, [&](int task) {
        const int first = num_strips * task / num_tasks, count = num_strips * (task + 1) / num_tasks - first;
        Epilogue epilogues[MAX_STREAMS];
        TileSums sums[MAX_STREAMS];
        for (int i = 0; i < count; i++) {
            epilogues[i].prepare(op, rows, 0, rows.count, first + i);
            std::fill_n(sums[i], rows.count * STRIP_VECTORS, Vec{});
        }
        add(first, count, sums);
        for (int i = 0; i < count; i++) epilogues[i].finish(op, sums[i]);
    });
}
