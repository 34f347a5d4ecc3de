// From a tile's sums to a matmul's output: the factors, bias, activation, gate and residual add.
#pragma once
#include <cmath>

#include "strips.h"
#include "tile.h"

// The rows that a matmul works on: the first `count`, or those in `listed`. Each `fan_out` consecutive output rows
// share one input row, as the routes of a token do.
struct Selection {
    int count;
    const int32_t *listed = nullptr;
    int fan_out = 1;

    long output(long i) const { return listed ? listed[i] : i; }
    long input(long i) const { return listed ? listed[i] / fan_out : i; }
};

// A tile's sums, as [row][vector of the strip].
typedef Vec TileSums[TILE_ROWS * STRIP_VECTORS];

INLINE Vec at_most(Vec x, float limit) { return select(x > limit, splat(limit), x); }

INLINE Vec logistic_gate(Vec x, Vec argument) { return x / (1.0f + exponential(-argument)); }

// Apply the activation to every `step`th vector. The choice is made outside the loops, so that their steps overlap.
INLINE void activate(Vec *sums, int count, int step, const Activation &activation) {
    const float limit = activation.limit, slope = activation.slope;
    const auto each = [&](auto function) {
        for (int v = 0; v < count; v += step) sums[v] = function(sums[v]);
    };
    switch (activation.kind) {
        case SILU: return each([](Vec x) { return logistic_gate(x, x); });
        // (1 + tanh u) / 2 is the logistic function of 2u.
        case GELU_TANH: return each([](Vec x) { return logistic_gate(x, 1.59576912f * (x + 0.044715f * x * x * x)); });
        case RELU: return each([](Vec x) { return select(x < 0.0f, Vec{}, x); });
        case SIGMOID: return each([](Vec x) { return logistic_gate(splat(1), x); });
        case SCALED: return each([&](Vec x) { return x * slope; });
        case SOFT_CAP: return each([&](Vec x) { return soft_cap(x, limit); });
        case CLAMPED_SILU:
            for (int v = 1; v < count && step == 2; v += 2) sums[v] = 1.0f - at_most(-at_most(sums[v], limit), limit);
            return each([&](Vec x) { return logistic_gate(at_most(x, limit), slope * at_most(x, limit)); });
        case GELU:
            return each([](Vec x) {
                for (int i = 0; i < LANES; i++) x[i] = 0.5f * x[i] * (1 + std::erf(x[i] * 0.70710678f));
                return x;
            });
    }
}

// Finishes a tile and stores it. The output is some rows, in the columns of one strip.
class Epilogue {
    float *outs[TILE_ROWS];
    const float *addends[TILE_ROWS];
    long strip;
    int num_rows;

  public:
    // Called before the sums are computed, so that the output's cache lines have arrived when they are stored.
    INLINE void prepare(const Linear &op, Selection rows, int first_row, int count, long of_strip) {
        const long width = output_width(op.matrix);
        strip = of_strip, num_rows = count;
        for (int row = 0; row < count; row++) {
            outs[row] = row_of(op.out, rows.output(first_row + row)) + strip * width;
            addends[row] = row_of(op.addend, rows.output(first_row + row)) + strip * width;
            for (int line = 0; line < width; line += 16) prefetch(outs[row] + line);
        }
    }

    void finish(const Linear &op, Vec *sums) const {
        op.matrix.is_gated ? finish<true>(op, sums) : finish<false>(op, sums);
    }

  private:
    template <bool IS_GATED>
    INLINE void finish(const Linear &op, Vec *sums) const {
        constexpr int STEP = IS_GATED ? 2 : 1;
        const int rows = num_rows;
        const long width = op.matrix.width - strip * STRIP_WIDTH / STEP;
        if (const float *factors = op.matrix.quantization.factors)
            for (int v = 0; v < rows * STRIP_VECTORS; v++)
                sums[v] *= load(factors + (strip * STRIP_VECTORS + v % STRIP_VECTORS) * LANES);
        if (const float *bias = op.matrix.bias)
            for (int v = 0; v < rows * STRIP_VECTORS; v++)
                sums[v] += load(bias + (strip * STRIP_VECTORS + v % STRIP_VECTORS) * LANES);
        for (int row = 0; op.addend.data && row < rows; row++)
            UNROLL for (int v = 0; v < STRIP_VECTORS; v++)
                if (const long column = v / STEP * LANES; column < width) {
                    const float *addend = addends[row] + v % STEP * op.matrix.width + column;
                    sums[row * STRIP_VECTORS + v] += load_some(addend, width - column);
                }
        activate(sums, rows * STRIP_VECTORS, STEP, op.activation);
        const bool accumulates = op.accumulate;
        for (int row = 0; row < rows; row++, sums += STRIP_VECTORS) {
            float *out = outs[row];
            UNROLL for (int v = 0; v < STRIP_VECTORS; v += STEP) {
                const long column = v / STEP * LANES;
                if (column >= width) continue;
                Vec value = IS_GATED ? sums[v] * sums[v + 1] : sums[v];
                if (accumulates) value += load_some(out + column, width - column);
                store_some(out + column, value, width - column);
            }
        }
    }
};
