// Matmul with a quantised matrix: which kind of product it takes, and which thread takes which rows and strips.
#pragma once
#include "few_rows.h"
#include "float_product.h"
#include "integer_product.h"

// A task is one strip times up to this many tiles of rows. Their sums stay in the L1 cache.
constexpr int MAX_TASK_TILES = 16;

inline void run_quantized_tasks(const Linear &op, Selection rows, const Product &product) {
    const RowTiles tiles = {rows.count};
    const TaskSplit split(count_strips(op.matrix), tiles.count, ceil_div(tiles.count, MAX_TASK_TILES));
    parallel_for(split.num_tasks(), [&](int task) {
        const Work work = split[task];
        Epilogue epilogues[MAX_TASK_TILES];
        TileSums sums[MAX_TASK_TILES];
        for (int i = 0, tile = work.first_tile; tile < work.end_tile; i++, tile++) {
            epilogues[i].prepare(op, rows, tiles.first_row(tile), tiles.size(tile), work.strip);
            std::fill_n(sums[i], tiles.size(tile) * STRIP_VECTORS, Vec{});
        }
        product.add(work, sums);
        for (int i = 0; i < work.end_tile - work.first_tile; i++) epilogues[i].finish(op, sums[i]);
    });
}

template <class Code, int BlockSize>
void multiply_integers(const Linear &op, Selection rows) {
    const IntegerProduct<Code, BlockSize> product(op, rows);
    if constexpr (PREFETCHES_STREAMS)
        if (rows.count <= FEW_ROWS)
            return share_few_rows(op, rows, [&](int first, int count, TileSums *sums) {
                with_rows<FEW_ROWS>(rows.count, [&](auto n) { product.template add_in_turns<n>(first, count, sums); });
            });
    run_quantized_tasks(op, rows, product);
}

// The choice of product rests on the format and the pool's dtype, never on the rows or the columns.
inline void multiply_quantized(const Linear &op, Selection rows) {
    const auto run = [&](const Product &product) { run_quantized_tasks(op, rows, product); };
    const auto may_round = [&](int unit) { return op.matrix.is_bf16 && op.matrix.quantization.group_size % unit == 0; };
    with_code(op.matrix, [&](auto code) {
        typedef decltype(code) Code;
        if constexpr (!std::is_same_v<Code, E4m3Code>) {
            if constexpr (ByteDot<Code>::MAX_BLOCK == INPUT_BLOCK)
                if (may_round(INPUT_BLOCK)) return multiply_integers<Code, INPUT_BLOCK>(op, rows);
            if constexpr (std::is_same_v<Code, E2m1Code>)  // NVFP4 has groups of 16.
                if (may_round(16)) return multiply_integers<Code, 16>(op, rows);
        } else if constexpr (BF16_DOT) {
            if (may_round(2)) return run(FloatProduct<Bf16Dot>(op, rows, code));
        }
        run(FloatProduct<Fp32>(op, rows, code));
    });
}
