// Quantised weights times inputs that are rounded to int8, with integer dot products.
//
// Each row is cut into blocks of 32 or 16 inputs, and each block has its own scale, so an outlier coarsens only its
// neighbours and no row depends on another. A block lies within one group of the weights. Its integer sum is exact, and
// the blocks are scaled and added in order of depth, so the bits do not depend on the shape of the tile.
#pragma once
#include "byte_dot.h"
#include "norm.h"
#include "quantized_task.h"

struct InputBlock {
    int8_t values[INPUT_BLOCK];  // in the order in which `Code::bytes` gives the weights
    float scale;
    // What takes the codes' offset out of a dot product: -offset * the sum of the values. If the matrix has zeros, the
    // offset differs by column, so this is just minus the sum.
    int32_t correction;
};

template <class Code, int Size>
INLINE void round_block(const float *x, int offset, InputBlock &block) {
    int32_t largest_bits = 0, rounded[Size], sum = 0;  // Compared as bits, a NaN is the largest, and so is not lost.
    for (int i = 0; i < Size; i++) largest_bits = std::max(largest_bits, ((const int32_t *)x)[i] & INT32_MAX);
    float largest;
    memcpy(&largest, &largest_bits, 4);
    const float inverse = largest > 1e-30f ? 127 / largest : 0;
    for (int i = 0; i < Size; i += LANES)
        store(rounded + i, (Vec)((Words)(load(x + i) * inverse + 0x1.8p23f) - (Words)splat(0x1.8p23f)));
    for (int i = 0; i < Size; i++) sum += (int8_t)rounded[i];
    for (int word = 0; word < Size; word += 8)
        UNROLL for (int i = 0; i < 8; i++)
            block.values[word + i] = rounded[word + (Code::PER_WORD == 8 ? i % 4 * 2 + i / 4 : i)];
    block.scale = largest * (Code::UNIT / 127), block.correction = -offset * sum;
}

// Adds one block of Count rows x Vectors of a strip's vectors, from `first` on, to `sums`. The integer sums fill the
// registers, so the float sums stay in the L1 cache.
template <class Code, int Count, int Vectors>
INLINE void add_block(const InputBlock *x, long x_stride, int size, Group group, const uint32_t *words, int first,
                      Vec *sums) {
    typedef ByteDot<Code> Dot;
    Ints dots[Count][Vectors] = {};
    const auto correct = [&]() __attribute__((always_inline)) {
        if (group.format.has_zeros) {
            UNROLL for (int v = 0; v < Vectors; v++) {
                const Ints offsets = group.zeros(first + v) + Dot::OFFSET;
                UNROLL for (int row = 0; row < Count; row++) dots[row][v] += offsets * x[row * x_stride].correction;
            }
        } else {
            UNROLL for (int row = 0; row < Count; row++)
                UNROLL for (int v = 0; v < Vectors; v++) dots[row][v] += x[row * x_stride].correction;
        }
    };
    if (!Dot::SUMS_HALVES) correct();
    const int8_t *values = x->values, *end = values + size;
    _Pragma("GCC unroll 1") do {
        UNROLL for (int part = 0; part < Code::PER_WORD / 4; part++, values += 4) {
            asm volatile("" ::: "memory");  // Reload the words: keeping them for the next part would spill the sums.
            Words codes[Vectors];
            UNROLL for (int v = 0; v < Vectors; v++) codes[v] = Dot::unpack((Words)load(words + (first + v) * LANES), part);
            UNROLL for (int row = 0; row < Count; row++) {
                const Words inputs = Words{} + *(const uint32_t *)(values + row * x_stride * sizeof(InputBlock));
                UNROLL for (int v = 0; v < Vectors; v++) dots[row][v] = Dot::add(codes[v], inputs, dots[row][v]);
            }
        }
        words += STRIP_WIDTH;
    } while (values < end);
    if (Dot::SUMS_HALVES) {
        UNROLL for (int row = 0; row < Count; row++)
            UNROLL for (int v = 0; v < Vectors; v++) dots[row][v] = add_halves((Shorts)dots[row][v]);
        correct();
    }
    Vec scales[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) scales[v] = group.scales(first + v);
    UNROLL for (int row = 0; row < Count; row++) {
        const Vec input_scale = splat(x[row * x_stride].scale);
        UNROLL for (int v = 0; v < Vectors; v++) {
            Vec &sum = sums[row * STRIP_VECTORS + first + v];
            sum = multiply_add(to_floats(dots[row][v]), scales[v] * input_scale, sum);
        }
    }
}

template <class Code>
class IntegerProduct : public Product {
    const Matrix &matrix;
    const int block_size = matrix.quantization.group_size % INPUT_BLOCK ? 16 : ByteDot<Code>::MAX_BLOCK;
    const long num_blocks = ceil_div(matrix.depth, block_size);
    const long stride = num_blocks | 1;  // An odd stride spreads the rows of a tile over the sets of the L1 cache.
    InputBlock *blocks;                  // [row][block]

  public:
    static bool takes(const Matrix &matrix) { return matrix.is_bf16 && matrix.quantization.group_size % 16 == 0; }

    IntegerProduct(const Linear &op, Selection rows) : matrix(op.matrix) {
        static thread_local Scratch all_rows;
        blocks = (InputBlock *)all_rows.floats(rows.count * stride * sizeof(InputBlock) / 4);
        parallel_rows(rows.count, [&](int row) { round_row(op, row_of(op.x, rows.input(row)), blocks + row * stride); });
    }

    void add(const QuantizedTask &task, RowTiles tiles, TileSums *sums) const override {
        const long num_lines = ceil_div(matrix.quantization.strip_bytes, 64 * std::max(num_blocks, 1l) * task.num_tiles());
        LineFetcher ahead = {Group(matrix, task.next_strip).start, tiles.count > 1 ? num_lines : 0};
        for (int tile = task.first_tile; tile < task.end_tile; tile++, sums++, ahead.next += 64 * num_lines * num_blocks)
            with_rows(tiles.size(tile), [&](auto count) {
                add_tile<count>(blocks + tiles.first_row(tile) * stride, task.first_strip, task.num_strips, ahead, sums);
            });
    }

  private:
    void round_row(const Linear &op, const float *x, InputBlock *out) const {
        static thread_local Scratch one_row;
        const long depth = matrix.depth, padded_depth = num_blocks * block_size;
        if (op.norm.weight || depth < padded_depth) {
            float *padded = one_row.floats(padded_depth);
            if (op.norm.weight) normalise(op.norm, x, depth, padded);
            else memcpy(padded, x, 4 * depth);
            std::fill(padded + depth, padded + padded_depth, 0.0f);
            x = padded;
        }
        const int offset = matrix.quantization.has_zeros ? 1 : ByteDot<Code>::OFFSET;
        for (long block = 0; block < num_blocks; block++, x += block_size)
            if (block_size == 16) round_block<Code, 16>(x, offset, out[block]);
            else round_block<Code, INPUT_BLOCK>(x, offset, out[block]);
    }

    // Count rows x some strips, which take turns after each block. Not inlined, so that it has all the registers.
    template <int Count>
    __attribute__((noinline)) void add_tile(const InputBlock *x, int first_strip, int num_strips, LineFetcher ahead,
                                            TileSums *sums) const {
        constexpr int SPARE = ByteDot<Code>::IS_SIGNED && !HAS_BYTE_DOT ? 2 : 1;  // registers for a vector of codes
        constexpr int ROOM = (REGISTERS - 2) / (Count + SPARE), VECTORS = ROOM >= 4 ? 4 : ROOM >= 2 ? 2 : 1;
        const Quantization format = matrix.quantization;
        const int size = block_size;
        const long x_stride = stride, block_words = size / Code::PER_WORD * STRIP_WIDTH;
        const long group_words = format.group_size / size * block_words;
        Group group(format, Group(matrix, first_strip).start);
        long offset = 0;
        for (const InputBlock *end = x + num_blocks; x < end; x++) {
            ahead.fetch();
            _Pragma("GCC unroll 1") for (int strip = 0; strip < num_strips; strip++) {
                const Group own = group.in_later_strip(strip);
                _Pragma("GCC unroll 1") for (int first = 0; first < STRIP_VECTORS; first += VECTORS)
                    add_block<Code, Count, VECTORS>(x, x_stride, size, own, own.words() + offset, first, sums[strip]);
            }
            if ((offset += block_words) == group_words) offset = 0, group.advance();
        }
    }
};
