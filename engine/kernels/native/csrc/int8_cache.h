// Writing and reading a cache of int8 codes. abi.h gives its layout.
//
// Queries and attention weights are rounded to 16-bit integers: a query with one scale, and its weights with one for
// each block of positions. The blocks count from position 0, so no bit depends on pages, chunks or the other queries.
#pragma once
#include "kv_pages.h"
#include "pair_tile.h"

namespace {

struct Int8 {
    typedef PairDot::Input Input;
    static constexpr int PER_STEP = 1;  // of the softmax's output, which stays in floats
    static constexpr long MAX_CODE = 127, BLOCK = 128;
    static constexpr float SMALLEST = 1e-30f;  // Anything less is rounded to zero, since its inverse could overflow.

    // The Hadamard transform in blocks of this size spreads a key's few large dimensions over the others. Queries take
    // it too, which multiplies each dot product by the size.
    static int transform_size(int head_size) { return head_size & -head_size; }

    static void transform(float *head, int size) {
        const int block = transform_size(size);
        each_vector(head, size, 0, [&](long at, Vec v) {
            UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
                if (distance >= block) break;
                Vec partners, signs;
                UNROLL for (int i = 0; i < LANES; i++) partners[i] = v[i ^ distance], signs[i] = i & distance ? -1 : 1;
                v = multiply_add(v, signs, partners);
            }
            store_some(head + at, v, size - at);
        });
        for (int distance = LANES; distance < block; distance *= 2)
            for (int at = 0; at < size; at += LANES) {
                if (at & distance) continue;
                const Vec low = load(head + at), high = load(head + at + distance);
                store(head + at, low + high), store(head + at + distance, low - high);
            }
    }

    // Each lane's nearest integer, ties to even.
    template <class Code>
    static INLINE void store_rounded(Code *to, Vec v) {
        typedef Code Codes __attribute__((vector_size(sizeof(Code) * LANES)));
        constexpr float SHIFT = 12582912.0f;  // Adding 1.5 * 2^23 leaves the integer in the low bits.
        Codes codes;
        if constexpr (std::is_integral_v<Code>) codes = __builtin_convertvector((Mask)(v + SHIFT), Codes);
        else codes = (v + SHIFT) - SHIFT;
        memcpy(to, &codes, sizeof codes);
    }

    // Round a head to codes of at most `limit`, padded with zeros to whole vectors. Returns the scale, which is NaN
    // unless the whole head is finite.
    template <class Code>
    static float encode(const float *head, long size, float limit, Code *codes) {
        Vec largest = {}, zero_or_nan = {};
        each_vector(head, size, 0, [&](long, Vec v) {
            largest = larger(larger(v, -v), largest);
            zero_or_nan += v - v;
        });
        const float most = max_lanes(largest), factor = most > SMALLEST ? limit / most : 0;
        each_vector(head, size, 0, [&](long at, Vec v) { store_rounded(codes + at, v * factor); });
        return most / limit + sum_lanes(zero_or_nan);
    }

    static void write_head(const Attention &op, const float *key, const float *value, uint32_t *keys, uint32_t *values,
                           long slot) {
        static thread_local Scratch scratch;
        const long size = op.head_size, page_size = op.page_size;
        int8_t *codes = (int8_t *)scratch.floats(size + LANES);
        int8_t *row = (int8_t *)values + slot / 2 * 2 * size + slot % 2;
        const float value_scale = encode(value, size, MAX_CODE, codes);
        for (long d = 0; d < size; d++) row[2 * d] = codes[d];
        // A value that is not finite spoils its key too, and so the softmax of each query that sees it.
        const float key_scale = encode(key, size, MAX_CODE, codes) + (value_scale - value_scale);
        int16_t *column = (int16_t *)(keys + 2 * page_size) + slot;
        for (long d = 0; d < size; d += 2) memcpy(column + d / 2 * page_size, codes + d, 2);
        ((float *)keys)[slot] = key_scale, ((float *)keys)[page_size + slot] = value_scale;
    }

    // Returns what the query's dot products must be multiplied by. Its codes are so small that those fit in 32 bits.
    static float encode_query(const float *query, int size, Input *codes) {
        const long limit = std::min<long>(INT16_MAX, INT32_MAX / MAX_CODE / size);
        return encode(query, size, limit, codes) / transform_size(size);
    }

    // Fill `scores`, which is [query][key], and gather the scale of each key's value. Lanes past the end of a page hold
    // garbage, which either the next page's lanes overwrite or lies past the last key.
    template <int Count>
    static __attribute__((noinline)) void score_keys(const Attention &op, ReadOrder pages, Rows queries,
                                                     const float *query_scales, long num_keys, Rows scores,
                                                     float *value_scales) {
        constexpr int VECTORS = tile_vectors(Count);
        const long page_size = op.page_size, query_stride = queries.stride * 4 / sizeof(Input);
        for (long page = 0, slot = 0; page * page_size + slot < num_keys;) {
            const int16_t *columns[VECTORS], *later[VECTORS];
            const uint32_t *scales[VECTORS];
            long starts[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) {
                starts[v] = page * page_size + slot;
                const long own = starts[v] < num_keys ? page : 0;
                const uint32_t *keys = pages.keys[own], *later_keys = pages.keys[own + pages.lead];
                columns[v] = (const int16_t *)(keys + 2 * page_size) + slot, scales[v] = keys + slot;
                later[v] = (const int16_t *)(later_keys + 2 * page_size) + slot;
                prefetch(later_keys + slot), prefetch(later_keys + page_size + slot);
                if ((slot += LANES) >= page_size) page++, slot = 0;
            }
            PairTile<Count, VECTORS> tile;
            const Input *x = (const Input *)queries.data, *end = x + op.head_size;
            long offset = 0;
            do {
                UNROLL for (int v = 0; v < VECTORS; v++) prefetch(later[v] + offset);
                tile.add(x, query_stride, columns, offset);
                offset += page_size;
            } while ((x += 2) < end);
            UNROLL for (int v = 0; v < VECTORS; v++) {
                if (starts[v] >= num_keys) continue;
                const Vec key_scales = load(scales[v]);
                store(value_scales + starts[v], load(scales[v] + page_size));
                UNROLL for (int i = 0; i < Count; i++)
                    store(row_of(scores, i) + starts[v], tile.sum(i, v) * key_scales * query_scales[i]);
            }
        }
    }

    // The keys of one block of positions: their rows of values, and each query's weights with their scale.
    struct Block {
        static constexpr long STRIDE = 2 * BLOCK + 2 * LANES;
        alignas(64) Input weights[TILE_ROWS][STRIDE];
        float scales[TILE_ROWS];
        long num_rows;
        struct { const int16_t *own, *later; } rows[BLOCK];
    };

    // Multiply up to a block of weights by their values' scales, and round them. Returns the scale of the codes.
    static INLINE float encode_weights(const float *weights, const float *value_scales, long count, Input *codes) {
        Vec products[BLOCK / LANES], largest = {};
        UNROLL for (long v = 0, at = 0; v < BLOCK / LANES; v++, at += LANES) {
            if (at >= count) break;
            products[v] = load_some(weights + at, count - at) * load_some(value_scales + at, count - at);
            largest = larger(products[v], largest);
        }
        const float most = max_lanes(largest), factor = most > SMALLEST ? INT16_MAX / most : 0;
        UNROLL for (long v = 0; v < BLOCK / LANES; v++)
            if (v * LANES < count) store_rounded(codes + v * LANES, products[v] * factor);
        return most * (1.0f / INT16_MAX);
    }

    // With an odd page size, pairs of positions do not match pairs of slots. Each key then gets a row of its own, and a
    // weight of zero for the slot beside it.
    static void list_rows(const Attention &op, ReadOrder pages, Span keys, int num_queries, Block &block) {
        const long size = op.head_size, page_size = op.page_size, keys_per_row = page_size % 2 ? 1 : 2;
        const long count = block.num_rows = ceil_div(keys.end - keys.first, keys_per_row);
        for (long row = 0, page = keys.first / page_size, slot = keys.first % page_size; row < count; row++) {
            const long offset = (slot >> 1) * size;
            block.rows[row] = {(const int16_t *)pages.values[page] + offset,
                               (const int16_t *)pages.values[page + pages.lead] + offset};
            if ((slot += keys_per_row) == page_size) page++, slot = 0;
        }
        for (long row = count - 1; row >= 0 && keys_per_row == 1; row--)
            for (int i = 0, half = (keys.first + row) % page_size % 2; i < num_queries; i++) {
                Input *weights = block.weights[i], weight = weights[row];
                weights[2 * row + half] = weight, weights[2 * row + 1 - half] = 0;
            }
    }

    // Add a block's weighted values to the sums of all queries, in dimensions `first` onwards, as many as a tile holds.
    // Dimensions past the head's size get garbage.
    template <int Count>
    static __attribute__((noinline)) void add_block(const Block &block, long first, Rows sums) {
        constexpr int VECTORS = tile_vectors(Count);
        PairTile<Count, VECTORS> tile;
        const Input *weights = block.weights[0];
        const auto *row = block.rows, *end = row + block.num_rows;
        do {
            const int16_t *columns[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) columns[v] = row->own + first + v * LANES;
            UNROLL for (int v = 0; v < VECTORS; v += 32 / LANES) prefetch(row->later + first + v * LANES);
            tile.add(weights, Block::STRIDE, columns, 0);
            weights += 2;
        } while (++row < end);
        UNROLL for (int i = 0; i < Count; i++)
            UNROLL for (int v = 0; v < VECTORS; v++) {
                float *to = row_of(sums, i) + first + v * LANES;
                store(to, multiply_add(tile.sum(i, v), splat(block.scales[i]), load(to)));
            }
    }

    // A key that a query does not see gets a weight of zero. That hides it, because no code stands for NaN.
    template <int Count>
    static void sum_values(const KvPages &kv, ReadOrder pages, Rows weights, const float *value_scales,
                           const Span *spans, Rows sums) {
        Block block;
        memset(sums.data, 0, Count * sums.stride * 4);
        for (Span keys = {spans[0].first / 2 * 2, 0}; keys.first < spans[Count - 1].end; keys.first = keys.end) {
            keys.end = std::min(keys.first + BLOCK - (kv.origin + keys.first) % BLOCK, spans[Count - 1].end);
            for (int i = 0; i < Count; i++) {
                const long first = std::max(keys.first, spans[i].first);
                const long count = std::min(keys.end, spans[i].end) - first;
                const float *own = row_of(weights, i) + first, *scales = value_scales + first;
                if (count == BLOCK) {  // With a constant count, the products stay in registers.
                    block.scales[i] = encode_weights(own, scales, BLOCK, block.weights[i]);
                } else {
                    memset(block.weights[i], 0, BLOCK * sizeof(Input));
                    block.scales[i] = encode_weights(own, scales, count, block.weights[i] + first - keys.first);
                }
            }
            list_rows(kv.op, pages, keys, Count, block);
            for (long first = 0; first < kv.op.head_size; first += tile_vectors(Count) * LANES)
                add_block<Count>(block, first, sums);
        }
    }
};

}  // namespace
