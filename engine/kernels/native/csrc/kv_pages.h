// Which pages of the cache a task of attention reads, and in what order.
#pragma once
#include <algorithm>
#include <vector>

#include "runtime.h"
#include "simd.h"

namespace {

constexpr long PREFETCH_BYTES = 8 << 10;  // how far ahead the tiles prefetch

// One sequence's keys and values for one KV head.
struct KvPages {
    const Attention &op;
    const int32_t *pages;
    long kv_head, origin = 0, num_pages = 0;  // `origin` is the position at which `pages` starts

    uint32_t *keys(long page) const {
        return op.cache + (long)pages[page] * op.page_words + kv_head * (op.key_words + op.value_words);
    }
    uint32_t *values(long page) const { return keys(page) + op.key_words; }
};

// The keys that a query sees, counted from the first page that its task reads.
struct Span {
    long first, end;
};

// The queries of one KV head are numbered token * gqa_ratio + head.
struct Task {
    int kv_head, first_query, num_queries;
};

int first_seen(const Attention &op, int row) { return op.window ? std::max(op.positions[row] - op.window + 1, 0) : 0; }

// The pages that a task reads: from the first that its first query sees, to the last that its last query sees.
KvPages pages_of(const Attention &op, Task task) {
    const int gqa_ratio = op.num_heads / op.num_kv_heads, row = task.first_query / gqa_ratio;
    const int last_row = (task.first_query + task.num_queries - 1) / gqa_ratio;
    const long first_page = first_seen(op, row) / op.page_size;
    const long num_pages = op.positions[last_row] / op.page_size + 1 - first_page;
    return {op, op.page_tables + op.table_starts[row] + first_page, task.kv_head, first_page * op.page_size, num_pages};
}

// The addresses that a task reads, in order: each page's keys, each page's values, then the next task's first keys.
struct ReadOrder {
    const uint32_t *const *keys, *const *values;
    long lead;  // While one entry is read, the entry this much later is prefetched.

    ReadOrder(const KvPages &kv, const KvPages &next) {
        static thread_local std::vector<const uint32_t *> list;
        const long count = kv.num_pages;
        lead = std::min(count, ceil_div(PREFETCH_BYTES, (kv.op.key_words ? kv.op.key_words : kv.op.value_words) * 4l));
        list.resize(2 * count + lead);
        const uint32_t **entries = list.data();
        for (long page = 0; page < count; page++)
            entries[page] = kv.keys(page), entries[count + page] = kv.values(page);
        for (long page = 0; page < lead; page++)
            entries[2 * count + page] = next.keys(std::min(page, next.num_pages - 1));
        keys = entries, values = entries + count;
    }
};

}  // namespace
