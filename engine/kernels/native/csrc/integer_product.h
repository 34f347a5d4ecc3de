// Quantised weights times inputs that are rounded to int8, with integer dot products.
//
// Each row is cut into blocks of 32 or 16 inputs, and each block has its own scale, so an outlier coarsens only its
// neighbours and no row depends on another. A block lies within one group of the weights. Its integer sum is exact, and
// the blocks are scaled and added in order of depth, so the bits do not depend on the shape of the tile.
#pragma once
#include "byte_dot.h"
#include "norm.h"
#include "product.h"

// Where the compiler emulates vectors that are wider than the CPU's, an unrolled block takes very long to compile.
#if LANES == 16 && !defined(__AVX512F__)
#define UNROLL_BLOCK NO_UNROLL
#else
#define UNROLL_BLOCK UNROLL
#endif

template <class Code, int BlockSize>
class IntegerProduct : public Product {
    typedef ByteDot<Code> Dot;
    static constexpr long PART_BYTES = 16 << 10;  // of a strip, which all the tiles then read from the L1 cache
    static constexpr long BLOCK_WORDS = BlockSize / Code::PER_WORD * STRIP_WIDTH;
    static constexpr long STREAM_DISTANCE = 2048;  // how many bytes ahead each of several strips is prefetched

    struct InputBlock {
        int8_t values[BlockSize];  // in the order in which `Code::bytes` gives the weights
        float scale;
        int32_t sum, correction;  // The correction takes Dot::OFFSET out of a dot product.
    };

    // Memory to prefetch while a tile computes: from `next` on, `step` bytes for each block.
    struct Prefetch {
        const char *next;
        long step;
    };

    const Matrix &matrix;
    const long num_blocks = ceil_div(matrix.depth, BlockSize);
    const RowTiles tiles;
    InputBlock *blocks;  // [tile][block][row of the tile]

  public:
    IntegerProduct(const Linear &op, Selection rows) : matrix(op.matrix), tiles{rows.count} {
        static thread_local Scratch all_rows;
        blocks = (InputBlock *)all_rows.floats(rows.count * num_blocks * sizeof(InputBlock) / 4);
        parallel_for(tiles.count, [&](int tile) {
            const int first = tiles.first_row(tile), count = tiles.size(tile);
            for (int row = 0; row < count; row++)
                round_row(op, row_of(op.x, rows.input(first + row)), blocks + first * num_blocks + row, count);
        });
    }

    // The tiles take the strip part by part, and share the prefetching of the next part.
    void add(Work work, TileSums *sums) const override {
        const Quantization &format = matrix.quantization;
        const long part_groups = std::max(PART_BYTES / format.group_bytes, 1l);
        const long part_bytes = part_groups * format.group_bytes;
        const long part_blocks = part_groups * (format.group_size / BlockSize);
        const long step = ceil_div(format.strip_bytes, std::max(num_blocks, 1l) * (work.end_tile - work.first_tile));
        const char *part = Group(matrix, work.strip).start;
        for (long first = 0; first < num_blocks; first += part_blocks, part += part_bytes) {
            const long size = std::min(part_blocks, num_blocks - first);
            const char *next = part + (tiles.count == 1 ? FETCH_DISTANCE : std::min(part_bytes, format.strip_bytes));
            for (int tile = work.first_tile; tile < work.end_tile; tile++, next += step * size) {
                const InputBlock *x = blocks + tiles.first_row(tile) * num_blocks + first * tiles.size(tile);
                Vec *own = sums[tile - work.first_tile];
                with_rows(tiles.size(tile), [&](auto count) { add_tile<count>(x, size, part, {next, step}, own); });
            }
        }
    }

    // For few rows: `count` strips from `first_strip` on, a block of each in turn.
    template <int Count>
    __attribute__((noinline)) void add_in_turns(int first_strip, int count, TileSums *sums) const {
        const Quantization format = matrix.quantization;
        const long group_words = format.group_size / BlockSize * BLOCK_WORDS;
        Group first(format, Group(matrix, first_strip).start);
        long offset = 0;
        for (const InputBlock *x = blocks, *end = x + num_blocks * Count; x < end; x += Count) {
            for (int i = 0; i < count; i++) {
                const Group group(format, first.start + i * format.strip_bytes);
                add_block<Count, STRIP_VECTORS, true>(x, group, offset, 0, sums[i]);
                // `add_block` prefetches as many bytes as the words have, which leaves a gap as long as the header.
                const char *gap = group.start + STREAM_DISTANCE;
                for (long line = 0; !offset && line < format.header_bytes; line += 64) prefetch<true>(gap + line);
            }
            if ((offset += BLOCK_WORDS) == group_words) offset = 0, first.advance();
        }
    }

  private:
    void round_row(const Linear &op, const float *x, InputBlock *out, long stride) const {
        static thread_local Scratch one_row;
        const long depth = matrix.depth, padded_depth = num_blocks * BlockSize;
        if (op.norm.weight || depth < padded_depth) {
            float *padded = one_row.floats(padded_depth);
            if (op.norm.weight) normalise(op.norm, x, depth, padded);
            else memcpy(padded, x, 4 * depth);
            std::fill(padded + depth, padded + padded_depth, 0.0f);
            x = padded;
        }
        for (long block = 0; block < num_blocks; block++) round_block(x + block * BlockSize, out[block * stride]);
    }

    static INLINE void round_block(const float *x, InputBlock &block) {
        Ints sizes = {}, sums = {};
        UNROLL for (int i = 0; i < BlockSize; i += LANES) {
            const Ints size = (Ints)load(x + i) & INT32_MAX;  // Compared as bits, a NaN is the largest and is not lost.
            sizes = size > sizes ? size : sizes;
        }
        const float largest = ((Vec)(Ints{} + max_lanes(sizes)))[0], inverse = largest > 1e-30f ? 127 / largest : 0;
        UNROLL for (int i = 0; i < BlockSize; i += LANES) {
            const Ints rounded = to_nearest(load(x + i) * inverse);
            store_bytes(block.values + i, rounded);
            sums += rounded;
        }
        if (Code::PER_WORD == 8) put_even_bytes_first<BlockSize>(block.values);
        block.scale = largest * (Code::UNIT / 127);
        block.sum = sum_lanes(to_floats(sums)), block.correction = -Dot::OFFSET * block.sum;
    }

    // Count rows x `size` blocks of a strip. Not inlined, so that it has all the registers to itself.
    template <int Count>
    __attribute__((noinline)) void add_tile(const InputBlock *x, long size, const char *part, Prefetch ahead,
                                            Vec *sums) const {
        constexpr int FOR_CODES = Dot::IS_SIGNED && !HAS_BYTE_DOT ? 2 : 1;  // registers for each vector of columns
        constexpr int ROOM = (REGISTERS - 2) / (Count + FOR_CODES), VECTORS = ROOM >= 4 ? 4 : ROOM >= 2 ? 2 : 1;
        const Quantization format = matrix.quantization;
        const long group_words = format.group_size / BlockSize * BLOCK_WORDS;
        Group group(format, part);
        long offset = 0;
        for (const InputBlock *end = x + size * Count; x < end; x += Count, ahead.next += ahead.step) {
            for (long i = 0; i < ahead.step; i += 64) prefetch(ahead.next + i);
            NO_UNROLL for (int first = 0; first < STRIP_VECTORS; first += VECTORS)
                add_block<Count, VECTORS>(x, group, offset, first, sums);
            if ((offset += BLOCK_WORDS) == group_words) offset = 0, group.advance();
        }
    }

    // One block of Count rows x Vectors of a strip's vectors, from `first` on. The integer sums fill the registers, so
    // the float sums stay in the L1 cache. The code has no loop, because GCC spills integer sums that a loop carries.
    template <int Count, int Vectors, bool PREFETCHES = false>
    static INLINE void add_block(const InputBlock *x, Group group, long offset, int first, Vec *sums) {
        constexpr int PARTS = Code::PER_WORD / 4;
        const uint32_t *words = group.words() + offset + first * LANES;
        Ints dots[Count][Vectors];
        UNROLL_BLOCK for (int row = 0; row < Count; row++)
            UNROLL for (int v = 0; v < Vectors; v++) dots[row][v] = Ints{} + (Dot::SUMS_HALVES ? 0 : x[row].correction);
        UNROLL_BLOCK for (int step = 0; step < BlockSize / 4; step++) {
            asm volatile("" ::: "memory");  // Load words and inputs only now: holding them would spill the sums.
            Words codes[Vectors];
            UNROLL for (int v = 0; v < Vectors; v++) {
                const uint32_t *own = words + step / PARTS * STRIP_WIDTH + v * LANES;
                codes[v] = Dot::unpack(own, step % PARTS);
                if (PREFETCHES && step % PARTS == 0) prefetch<true>((const char *)own + STREAM_DISTANCE);
            }
            UNROLL_BLOCK for (int row = 0; row < Count; row++) {
                const Words inputs = Words{} + ((const uint32_t *)x[row].values)[step];
                UNROLL for (int v = 0; v < Vectors; v++) dots[row][v] = Dot::add(codes[v], inputs, dots[row][v]);
            }
        }
        asm volatile("" ::: "memory");
        const auto scale_and_add = [&](auto has_zeros) __attribute__((always_inline)) {
            Vec scales[Vectors];
            group.load_scales(first, scales);
            UNROLL for (int v = 0; v < Vectors; v++) {
                const Ints zeros = has_zeros ? group.zeros(first + v) : Ints{};
                UNROLL_BLOCK for (int row = 0; row < Count; row++) {
                    Ints dot = Dot::SUMS_HALVES ? add_halves((Shorts)dots[row][v]) + x[row].correction : dots[row][v];
                    if (has_zeros) dot -= zeros * x[row].sum;
                    Vec &sum = sums[row * STRIP_VECTORS + first + v];
                    sum = multiply_add(to_floats(dot), scales[v] * x[row].scale, sum);
                }
            }
        };
        if (!std::is_same_v<Code, E2m1Code> && group.format.has_zeros) scale_and_add(std::true_type{});
        else scale_and_add(std::false_type{});
    }
};
