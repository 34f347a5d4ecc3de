// A matmul's input rows, made ready for tiles that multiply floats.
#pragma once
#include "epilogue.h"
#include "norm.h"

// The inputs as the tiles read them: adjacent, normalised, and as bf16 pairs if they go through dot products.
inline Rows prepare_inputs(const Linear &op, Selection rows, bool as_pairs) {
    if (!op.norm.weight && !as_pairs && !rows.listed) return op.x;
    static thread_local Scratch all_rows, one_row;
    const long depth = op.matrix.depth;
    // An odd number of cache lines a row spreads the rows of a tile over the sets of the L1 cache.
    const long stride = (ceil_div(depth, as_pairs ? 32 : 16) | 1) * 16;
    const Rows inputs = {all_rows.floats(rows.count * stride), stride};
    parallel_rows(rows.count, [&](int row) {
        const float *x = row_of(op.x, rows.input(row));
        if (op.norm.weight) {
            float *normalised = as_pairs ? one_row.floats(depth) : row_of(inputs, row);
            normalise(op.norm, x, depth, normalised);
            x = normalised;
        } else if (!as_pairs) {
            memcpy(row_of(inputs, row), x, depth * 4);
        }
        if (as_pairs) store_bf16((uint16_t *)row_of(inputs, row), x, depth);
    });
    return inputs;
}
