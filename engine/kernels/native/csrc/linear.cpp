// Matmul, with the norm before it and the bias, activation, gate and residual add after it.
#include <algorithm>
#include <cmath>
#include <vector>

#include "norm.h"
#include "panels.h"
#include "tile.h"

namespace {

// A task is a strip of two panels times a block of rows. The block stays in the L2 cache while the strips pass by.
constexpr int STRIP_VECTORS = 2 * PANEL_VECTORS;
constexpr long BLOCK_BYTES = 256 << 10;
constexpr long MIN_BLOCK_TILES = 8;

// The rows that a matmul works on: the first `count`, or those listed, whose inputs may be shared by `fan_out` in a row.
struct Selection {
    int count;
    const int32_t *listed = nullptr;
    int fan_out = 1;

    long output(long i) const { return listed ? listed[i] : i; }
    long input(long i) const { return output(i) / fan_out; }
};

// The inputs as the tiles read them: adjacent, normalised, and as bf16 pairs if they go through dot products.
Rows prepare_inputs(const Linear &op, Selection rows, bool as_pairs) {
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
        if (!as_pairs) return;
        uint16_t *halves = (uint16_t *)row_of(inputs, row);
        for (long i = 0; i < depth; i++) halves[i] = to_bf16(x[i]);
        if (depth % 2) halves[depth] = 0;
    });
    return inputs;
}

INLINE Vec at_most(Vec x, float limit) { return select(x > limit, splat(limit), x); }

INLINE Vec activate(Vec x, const Activation &activation) {
    switch (activation.kind) {
        case SILU: return x / (1.0f + exponential(-x));
        // (1 + tanh u) / 2 is the logistic function of 2u.
        case GELU_TANH: return x / (1.0f + exponential(-1.59576912f * (x + 0.044715f * x * x * x)));
        case SOFT_CAP: return soft_cap(x, activation.limit);
        case CLAMPED_SILU:
            x = at_most(x, activation.limit);
            return x / (1.0f + exponential(-activation.slope * x));
        case RELU: return select(x < 0.0f, Vec{}, x);
        case GELU:
            for (int i = 0; i < LANES; i++) x[i] = 0.5f * x[i] * (1 + std::erf(x[i] * 0.70710678f));
            return x;
        default: return x;
    }
}

INLINE Vec gated(Vec x, const Activation &activation) {
    return activation.kind == CLAMPED_SILU ? 1.0f - at_most(-at_most(x, activation.limit), activation.limit) : x;
}

// Turn one row of a strip's sums into output.
INLINE void finish(const Linear &op, const Vec *sums, long strip, float *out) {
    const Matrix &matrix = op.matrix;
    const int step = matrix.is_gated ? 2 : 1;
    long column = strip * (matrix.is_gated ? STRIP_VECTORS / 2 : STRIP_VECTORS) * LANES;
    const auto biased = [&](int v) {
        return matrix.bias ? sums[v] + load(matrix.bias + (strip * STRIP_VECTORS + v) * LANES) : sums[v];
    };
    for (int v = 0; v < STRIP_VECTORS && column < matrix.width; v += step, column += LANES) {
        Vec value = activate(biased(v), op.activation);
        if (matrix.is_gated) value *= gated(biased(v + 1), op.activation);
        if (op.accumulate) value += load_some(out + column, matrix.width - column);
        store_some(out + column, value, matrix.width - column);
    }
}

// Rows x a whole strip, in as many passes as the registers require. Not inlined, so that it has them all to itself.
template <class Format, int Rows>
__attribute__((noinline)) void multiply_strip(const float *x, long x_stride, const uint32_t *strip, long panel_size,
                                              long depth, Lookahead ahead, Vec (*sums)[STRIP_VECTORS]) {
    constexpr int VECTORS = tile_vectors(Rows);
    for (int first = 0; first < STRIP_VECTORS; first += VECTORS) {
        const uint32_t *panel = strip + first / PANEL_VECTORS * panel_size, *columns[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++)
            columns[v] = panel + v / PANEL_VECTORS * panel_size + v % PANEL_VECTORS * LANES;
        Tile<Format, Rows, VECTORS> tile;
        tile.accumulate(x, x_stride, columns, PANEL_WIDTH, depth, ahead);
        ahead.next += ahead.pace * (panel_size / 16);
        UNROLL for (int row = 0; row < Rows; row++)
            UNROLL for (int v = 0; v < VECTORS; v++) sums[row][first + v] = tile.sums[row][v];
    }
}

template <class Format>
void multiply(const Linear &op, Selection selection, Rows x, long depth) {
    const long rows = selection.count;
    const long panel_size = panel_words(op.matrix);
    const long num_strips = ceil_div(op.matrix.width * (op.matrix.is_gated ? 2 : 1), STRIP_VECTORS * LANES);
    const long num_tiles = ceil_div(rows, TILE_ROWS);
    const long block_tiles = std::max(MIN_BLOCK_TILES, BLOCK_BYTES / (TILE_ROWS * depth * 4));
    const long num_blocks = ceil_div(num_tiles, block_tiles);
    parallel_for(num_blocks * num_strips, [&](int task) {
        const long block = task / num_strips, strip = task % num_strips;
        const long first_tile = num_tiles * block / num_blocks, end_tile = num_tiles * (block + 1) / num_blocks;
        const uint32_t *words = op.matrix.words + 2 * strip * panel_size;
        // The next strip is fetched at an even pace while the tiles go over this one.
        const long pace = ceil_div(64, end_tile - first_tile);
        Lookahead ahead = {(const char *)(words + 2 * panel_size), pace};
        for (long tile = first_tile; tile < end_tile; tile++, ahead.next += pace * (2 * panel_size / 16)) {
            // Rows are dealt out evenly: a last tile of one row would wait on its own sums.
            const int first_row = rows * tile / num_tiles, count = rows * (tile + 1) / num_tiles - first_row;
            Vec sums[TILE_ROWS][STRIP_VECTORS];
            with_rows(count, [&](auto constant) {
                multiply_strip<Format, constant>(row_of(x, first_row), x.stride, words, panel_size, depth, ahead, sums);
            });
            for (int row = 0; row < count; row++)
                finish(op, sums[row], strip, row_of(op.out, selection.output(first_row + row)));
        }
    });
}

void apply(const Linear &op, Selection rows) {
    const long depth = op.matrix.depth;
    if (!op.matrix.is_bf16) multiply<Fp32>(op, rows, prepare_inputs(op, rows, false), depth);
    else if constexpr (BF16_DOT) multiply<Bf16Dot>(op, rows, prepare_inputs(op, rows, true), ceil_div(depth, 2));
    else multiply<Bf16>(op, rows, prepare_inputs(op, rows, false), depth);
}

}  // namespace

int panel_width() { return PANEL_WIDTH; }

int linear(const void *args, int rows) {
    apply(*(const Linear *)args, {rows});
    return STATUS_OK;
}

int expert_linear(const void *args, int rows) {
    const ExpertLinear &op = *(const ExpertLinear *)args;
    static thread_local std::vector<std::vector<int32_t>> routes_of;
    routes_of.resize(op.num_experts);
    for (int route = 0; route < rows * op.routes.count; route++) routes_of[op.routes.experts[route]].push_back(route);
    Linear one = op.base;
    for (int expert = 0; expert < op.num_experts; expert++) {
        std::vector<int32_t> &routes = routes_of[expert];
        one.matrix = op.matrices[expert];
        if (!routes.empty()) apply(one, {(int)routes.size(), routes.data(), op.shares_input ? op.routes.count : 1});
        routes.clear();
    }
    return STATUS_OK;
}
