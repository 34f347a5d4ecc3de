// The scores of latent attention, whose keys lie in the cache as [token][dimension], because they are its values too.
//
// The lanes of a vector run along the dimensions here, and are summed at the end. So a score is the same in any tile.
#pragma once
#include "kv_pages.h"
#include "tile.h"

namespace {

// Fill `scores`, which is [query][key]. The queries are fp32, padded with zeros to whole vectors.
template <class Format, int Count>
__attribute__((noinline)) void score_latents(const Attention &op, ReadOrder pages, Rows queries, long num_keys,
                                             Rows scores) {
    constexpr int PER_WORD = Format::PER_WORD, KEYS = REGISTERS >= 32 ? 4 : 2, WORDS = KEYS / PER_WORD;
    const long size = op.head_size, page_size = op.page_size;
    for (long page = 0, slot = 0; page * page_size + slot < num_keys;) {
        const uint32_t *words[WORDS], *later[WORDS];
        long firsts[WORDS], ends[WORDS];
        UNROLL for (int w = 0; w < WORDS; w++) {
            firsts[w] = page * page_size + slot, ends[w] = std::min((page + 1) * page_size, num_keys);
            const long own = firsts[w] < num_keys ? page : 0, offset = slot / PER_WORD * size;
            words[w] = pages.values[own] + offset, later[w] = pages.keys[own + pages.lead] + offset;
            if ((slot += PER_WORD) >= page_size) page++, slot = 0;
        }
        Vec sums[Count][KEYS] = {};
        const auto add = [&](long d, auto count) {
            Vec keys[KEYS];
            UNROLL for (int k = 0; k < KEYS; k++) {
                const Vec stored = load_some((const float *)words[k / PER_WORD] + d, count);
                if (k % PER_WORD == 0) prefetch(later[k / PER_WORD] + d);
                keys[k] = PER_WORD == 2 ? Bf16::unpack(stored, k % 2) : stored;
            }
            UNROLL for (int i = 0; i < Count; i++) {
                const Vec query = load(row_of(queries, i) + d);
                UNROLL for (int k = 0; k < KEYS; k++) sums[i][k] = add_product(query, keys[k], sums[i][k]);
            }
        };
        long d = 0;
        for (; d + LANES <= size; d += LANES) add(d, std::integral_constant<long, LANES>{});
        if (d < size) add(d, size - d);
        UNROLL for (int k = 0; k < KEYS; k++)
            if (const long key = firsts[k / PER_WORD] + k % PER_WORD; key < ends[k / PER_WORD])
                UNROLL for (int i = 0; i < Count; i++) row_of(scores, i)[key] = sum_lanes(sums[i][k]);
    }
}

}  // namespace
