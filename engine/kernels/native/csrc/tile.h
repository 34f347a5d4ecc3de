// The one inner loop: a few rows of inputs times a few vectors of stored columns, summed in registers.
// Matmuls, attention scores and attention values all use it. Each sum runs over the depth in order, whatever the shape
// of the tile, which is what makes results independent of the batch and of the sharding.
#pragma once
#include <type_traits>

#include "simd.h"

constexpr int TILE_ROWS = 6;

// How many vectors of columns fit in the registers beside `rows` rows of sums.
constexpr int tile_vectors(int rows) { return REGISTERS >= 32 || rows <= 3 ? 4 : 2; }

// A format says how many values a stored 32-bit word holds (PER_WORD), and how many one multiply-add takes (PER_STEP).
struct Fp32 {
    static constexpr int PER_WORD = 1, PER_STEP = 1;
    static INLINE Vec unpack(Vec words, int) { return words; }
    static INLINE Vec add_product(Vec x, Vec w, Vec sum) { return ::add_product(x, w, sum); }
};

struct Bf16 : Fp32 {
    static constexpr int PER_WORD = 2;
    static INLINE Vec unpack(Vec words, int half) { return half ? high_halves(words) : low_halves(words); }
};

// The inputs are bf16 pairs as well, so one step takes a whole word of both.
struct Bf16Dot : Fp32 {
    static constexpr int PER_WORD = 2, PER_STEP = 2;
    static INLINE Vec add_product(Vec x, Vec w, Vec sum) { return dot_pairs(x, w, sum); }
};

// Start loading a cache line into the L2 cache, or the L1, without waiting for it. The address need not be valid.
template <bool INTO_L1 = false>
INLINE void prefetch(const void *address) {
    __builtin_prefetch(address, 0, INTO_L1 ? 3 : 2);
    asm volatile("");  // Else GCC finds no effect in a lambda that only prefetches, and drops its calls.
}

constexpr auto fetch_nothing = [](int, long) {};

typedef std::conditional_t<BF16_DOT, Bf16Dot, Bf16> BestBf16;

template <class Format, int Rows, int Vectors>
struct Tile {
    static constexpr int STEPS = Format::PER_WORD / Format::PER_STEP;  // for each stored word
    Vec sums[Rows][Vectors] = {};

    INLINE void load_sums(const float *from, long stride) {
        UNROLL for (int row = 0; row < Rows; row++)
            UNROLL for (int v = 0; v < Vectors; v++) sums[row][v] = load(from + row * stride + v * LANES);
    }

    INLINE void store_sums(float *to, long stride) const {
        UNROLL for (int row = 0; row < Rows; row++)
            UNROLL for (int v = 0; v < Vectors; v++) store(to + row * stride + v * LANES, sums[row][v]);
    }

    // sums[row][v] += x[row * x_stride + d] * columns[v][d], for d below depth. Words of a column lie `stride` apart.
    // `look_ahead` gets the column and offset of each cache line that is read, so that it can prefetch at the same
    // rate.
    template <class LookAhead>
    INLINE void accumulate(const float *x, long x_stride, const uint32_t *const (&columns)[Vectors], long stride,
                           long depth, LookAhead look_ahead) {
        const long num_steps = ceil_div(depth, Format::PER_STEP);
        long offset = 0;
        for (const float *last = x + num_steps - STEPS; x <= last; x += STEPS, offset += stride) {
            UNROLL for (int v = 0; v < Vectors; v += 16 / LANES) look_ahead(v, offset);
            add_word(x, x_stride, columns, offset);
        }
        if (num_steps % STEPS) add(x, x_stride, columns, offset, 0);
    }

    // The same for the depths of one word.
    INLINE void add_word(const float *x, long x_stride, const uint32_t *const (&columns)[Vectors], long offset) {
        UNROLL for (int half = 0; half < STEPS; half++) add(x + half, x_stride, columns, offset, half);
    }

  private:
    INLINE void add(const float *x, long x_stride, const uint32_t *const (&columns)[Vectors], long offset, int half) {
        constexpr int HELD = REGISTERS >= 32 ? Vectors : 2;  // vectors of columns in registers at a time
        UNROLL for (int first = 0; first < Vectors; first += HELD) {
            // Make the compiler reload weights and inputs. Keeping them would spill the sums.
            if ((REGISTERS < 32 || Rows > 4) && (half || first)) asm volatile("" ::: "memory");
            Vec w[HELD];
            UNROLL for (int v = 0; v < HELD; v++) w[v] = Format::unpack(load(columns[first + v] + offset), half);
            UNROLL for (int row = 0; row < Rows; row++) {
                const Vec input = splat(x[row * x_stride]);
                UNROLL for (int v = 0; v < HELD; v++)
                    sums[row][first + v] = Format::add_product(input, w[v], sums[row][first + v]);
            }
        }
    }
};

// Call `body` with a row count of 1 to TILE_ROWS as a compile-time constant.
template <int Rows = TILE_ROWS, class Body>
INLINE void with_rows(int rows, const Body &body) {
    if (rows == Rows) body(std::integral_constant<int, Rows>{});
    else if constexpr (Rows > 1) with_rows<Rows - 1>(rows, body);
}
