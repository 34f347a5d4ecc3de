// Where things lie in a packed Matrix.
#pragma once
#include "runtime.h"
#include "simd.h"

constexpr int PANEL_VECTORS = 2;
constexpr int PANEL_WIDTH = PANEL_VECTORS * LANES;

inline long panel_words(const Matrix &matrix) { return ceil_div(matrix.depth, matrix.is_bf16 ? 2 : 1) * PANEL_WIDTH; }
