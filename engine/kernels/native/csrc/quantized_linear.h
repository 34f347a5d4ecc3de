// Matmul with a quantised matrix: which kind of product it takes, and which thread takes which rows and strips.
#pragma once
#include "float_product.h"
#include "integer_product.h"
#include "task_split.h"

// A task takes up to MAX_TASK_TILES tiles of rows. A matmul of one tile is bound by memory, which delivers several
// streams sooner than one, so its tasks take up to MAX_TASK_STRIPS strips.
constexpr int MAX_TASK_TILES = 16, MAX_TASK_STRIPS = 4;

inline void run_quantized_tasks(const Linear &op, Selection rows, const Product &product) {
    const RowTiles tiles = {rows.count};
    const long num_strips = count_strips(op.matrix);
    const TaskSplit split(num_strips, tiles.count, ceil_div(tiles.count, MAX_TASK_TILES));
    const int num_bundles = std::min(num_strips, round_up(ceil_div(num_strips, MAX_TASK_STRIPS), num_threads()));
    const auto task_at = [&](int index) -> QuantizedTask {
        if (tiles.count > 1) {
            const Work work = split[index];
            return {work.strip, 1, work.first_tile, work.end_tile, split[index + 1].strip};
        }
        const int first = num_strips * index / num_bundles, end = num_strips * (index + 1) / num_bundles;
        return {first, end - first, 0, 1, end};
    };
    parallel_for(tiles.count > 1 ? split.num_tasks() : num_bundles, [&](int index) {
        const QuantizedTask task = task_at(index);
        const int count = task.num_tiles() * task.num_strips;
        const auto tile_of = [&](int i) { return task.first_tile + i / task.num_strips; };
        const auto strip_of = [&](int i) { return task.first_strip + i % task.num_strips; };
        Epilogue epilogues[MAX_TASK_TILES];
        TileSums sums[MAX_TASK_TILES];
        for (int i = 0; i < count; i++) {
            epilogues[i].prepare(op, rows, tiles.first_row(tile_of(i)), tiles.size(tile_of(i)), strip_of(i));
            std::fill_n(sums[i], tiles.size(tile_of(i)) * STRIP_VECTORS, Vec{});
        }
        product.add(task, tiles, sums);
        for (int i = 0; i < count; i++) {
            if (const float *factors = op.matrix.quantization.factors)
                for (int v = 0; v < tiles.size(tile_of(i)) * STRIP_VECTORS; v++)
                    sums[i][v] *= load(factors + (strip_of(i) * STRIP_VECTORS + v % STRIP_VECTORS) * LANES);
            epilogues[i].finish(op, sums[i]);
        }
    });
}

// The choice of product rests on the format and the pool's dtype, never on the rows or the columns.
inline void multiply_quantized(const Linear &op, Selection rows) {
    const auto run = [&](const Product &product) { run_quantized_tasks(op, rows, product); };
    with_code(op.matrix, [&](auto code) {
        typedef decltype(code) Code;
        if constexpr (!std::is_same_v<Code, E4m3Code>) {
            if (IntegerProduct<Code>::takes(op.matrix)) return run(IntegerProduct<Code>(op, rows));
        } else if constexpr (BF16_DOT) {
            if (op.matrix.is_bf16 && op.matrix.quantization.group_size % 2 == 0)
                return run(FloatProduct<Bf16Dot>(op, rows, code));
        }
        run(FloatProduct<Fp32>(op, rows, code));
    });
}
