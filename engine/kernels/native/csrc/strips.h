// The layout of a packed Matrix. A strip is STRIP_WIDTH output columns, stored as [depth][column], so that a tile reads
// it from start to end. abi.h has the details.
#pragma once
#include "runtime.h"
#include "simd.h"

constexpr int STRIP_VECTORS = 4;
constexpr int STRIP_WIDTH = STRIP_VECTORS * LANES;

inline long words_per_column(const Matrix &matrix) { return ceil_div(matrix.depth, matrix.is_bf16 ? 2 : 1); }

// The columns of output that a strip makes.
inline long output_width(const Matrix &matrix) { return STRIP_WIDTH / (matrix.is_gated ? 2 : 1); }

inline long count_strips(const Matrix &matrix) { return ceil_div(matrix.width, output_width(matrix)); }

struct Strip {
    const uint32_t *words;
    long width;  // Half of STRIP_WIDTH for a last strip whose columns fit in that.

    Strip(const Matrix &matrix, long index) : words(matrix.words + index * STRIP_WIDTH * words_per_column(matrix)) {
        const long columns_left = matrix.width * (matrix.is_gated ? 2 : 1) - index * STRIP_WIDTH;
        width = columns_left > STRIP_WIDTH / 2 ? STRIP_WIDTH : STRIP_WIDTH / 2;
    }
};
