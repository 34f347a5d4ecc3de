// Paged attention, for prefill and decode alike.
//
// A task takes up to TILE_ROWS queries of one sequence that share a KV head: the heads of one token, or of neighbouring
// tokens. For each query it finds all scores, then their softmax, then the weighted values in order of position. No
// step of that depends on the other queries, on the page size or on how the prompt was cut into chunks.
//
// Decode is bound by memory, and a long prefill by the L2 and L3 caches, so the tiles prefetch some pages ahead. abi.h
// gives the layout of the cache.
#include <algorithm>
#include <vector>

#include "int8_cache.h"
#include "kv_pages.h"
#include "latent_scores.h"
#include "norm.h"
#include "runtime.h"
#include "tile.h"

namespace {

template <class Format>
constexpr bool IS_INT8 = std::is_same_v<Format, Int8>;

// A full tile is probably part of a prefill, whose keys and values are already in the L2 cache.
template <int Count>
constexpr bool IS_PREFILL = Count == TILE_ROWS;

void rotate(float *__restrict head, const float *__restrict rotation, int half) {
    for (int i = 0; i < half; i++) {
        const float a = head[i], b = head[half + i], cos = rotation[i], sin = rotation[half + i];
        head[i] = a * cos - b * sin;
        head[half + i] = b * cos + a * sin;
    }
}

template <class Format>
void write_value(const Attention &op, const float *value, uint32_t *values, long slot) {
    const long size = op.head_size;
    if constexpr (Format::PER_WORD == 2) {
        static thread_local Scratch scratch;
        uint16_t *halves = (uint16_t *)scratch.floats(size + LANES);
        store_bf16(halves, value, size);
        store_spaced((uint16_t *)(values + slot / 2 * size) + slot % 2, halves, size);
    } else {
        memcpy(values + slot * size, value, size * 4);
    }
}

template <class Format>
void write_key(const Attention &op, const float *key, uint32_t *keys, long slot) {
    if constexpr (Format::PER_WORD == 2) {
        static thread_local Scratch scratch;
        float *pairs = scratch.floats(op.head_size + LANES);
        store_bf16((uint16_t *)pairs, key, op.head_size);
        key = pairs;
    }
    for (long word = 0; word < ceil_div(op.head_size, Format::PER_WORD); word++)
        memcpy(keys + word * op.page_size + slot, key + word, 4);
}

template <class Format>
void write_token(const Attention &op, int row) {
    const int size = op.head_size, page = op.positions[row] / op.page_size, slot = op.positions[row] % op.page_size;
    const int num_written = op.writes_cache && !op.latent.data ? op.num_kv_heads : 0;
    const int first_rotated = op.latent.data ? op.value_size : 0;
    const int32_t *pages = op.page_tables + op.table_starts[row];
    // A key is spread over all of a page's cache lines. Without prefetching, the stores would wait for them one by one.
    for (int kv_head = 0; kv_head < num_written; kv_head++)
        for (long word = slot; word < op.key_words; word += op.page_size)
            prefetch(KvPages{op, pages, kv_head}.keys(page) + word);
    float *heads = row_of(op.qkv, row);
    for (int head = 0; head < op.num_heads + num_written; head++) {
        const Norm &norm = head < op.num_heads ? op.query_norm : op.key_norm;
        float *own = heads + head * size;
        if (norm.weight) normalise(norm, own, size, own);
        if (op.num_frequencies) rotate(own + first_rotated, row_of(op.rotation, row), op.num_frequencies);
        if (IS_INT8<Format>) Int8::transform(own, size);
    }
    for (int kv_head = 0; kv_head < num_written; kv_head++) {
        const KvPages kv = {op, pages, kv_head};
        float *key = heads + (op.num_heads + kv_head) * size, *value = key + op.num_kv_heads * size;
        if (op.value_norm.weight) normalise(op.value_norm, value, size, value);
        if constexpr (IS_INT8<Format>) Int8::write_head(op, key, value, kv.keys(page), kv.values(page), slot);
        else write_key<Format>(op, key, kv.keys(page), slot), write_value<Format>(op, value, kv.values(page), slot);
    }
    if constexpr (!IS_INT8<Format>) {
        if (!op.latent.data) return;
        float *latent = row_of(op.latent, row);
        normalise(op.value_norm, latent, op.value_size, latent);
        rotate(latent + first_rotated, row_of(op.rotation, row), op.num_frequencies);
        write_value<Format>(op, latent, KvPages{op, pages, 0}.values(page), slot);
    }
}

// Fill `scores`, which is [query][key]. Lanes past the end of a page hold garbage, which either the next page's scores
// overwrite or lies past the last key.
template <class Format, int Count>
__attribute__((noinline)) void score_keys(const Attention &op, ReadOrder pages, Rows queries, long num_keys,
                                          Rows scores) {
    constexpr int VECTORS = tile_vectors(Count);
    const long page_size = op.page_size;
    for (long page = 0, slot = 0; page * page_size + slot < num_keys;) {
        const uint32_t *columns[VECTORS], *later[VECTORS];
        long starts[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) {
            starts[v] = page * page_size + slot;
            const long own = starts[v] < num_keys ? page : 0;
            columns[v] = pages.keys[own] + slot, later[v] = pages.keys[own + pages.lead] + slot;
            if ((slot += LANES) >= page_size) page++, slot = 0;
        }
        Tile<Format, Count, VECTORS> tile;
        // Each call covers one cache line's worth of vectors, and each vector may lie in a different page.
        const auto fetch_later = [&](int first, long offset) {
            UNROLL for (int v = first; v < std::min(first + 16 / LANES, VECTORS); v++)
                prefetch<IS_PREFILL<Count>>(later[v] + offset);
        };
        tile.accumulate(queries.data, queries.stride, columns, page_size, op.head_size, fetch_later);
        UNROLL for (int v = 0; v < VECTORS; v++)
            UNROLL for (int i = 0; i < Count; i++)
                if (starts[v] < num_keys) store(row_of(scores, i) + starts[v], tile.sums[i][v]);
    }
}

// bf16 dot products take keys in pairs that start at even positions. Returns 1 if the first key is second in its pair.
template <class Format>
long first_half(const KvPages &kv) { return kv.origin % Format::PER_STEP; }

// Add the weighted values of some keys to one query's sums, step by step.
template <class Format>
void add_to_one(const KvPages &kv, const float *weights, Span keys, float *sums) {
    constexpr int STEP = Format::PER_STEP;
    const long size = kv.op.head_size, shift = first_half<Format>(kv);
    const uint32_t page_size = kv.op.page_size;
    for (uint32_t key = keys.first; key < keys.end;) {
        const long step = (key + shift) / STEP;
        struct { const uint32_t *words; int half; } parts[STEP] = {};
        for (; key < keys.end && (key + shift) / STEP == step; key++) {
            const int slot = key % page_size;
            parts[(key + shift) % STEP] = {kv.values(key / page_size) + slot / Format::PER_WORD * size, slot % 2};
        }
        for (long d = 0; d < kv.op.value_size; d += LANES) {
            Words values = {};
            UNROLL for (int i = 0; i < STEP; i++) {
                if (!parts[i].words) continue;
                const Vec words = load(parts[i].words + d);
                const Vec value = Format::PER_WORD == 2 ? Bf16::unpack(words, parts[i].half) : words;
                values |= (Words)value >> (i + 1 < STEP ? 16 : 0);
            }
            store(sums + d, Format::add_product(splat(weights[step]), (Vec)values, load(sums + d)));
        }
    }
}

// Consecutive rows of values, each with the address to prefetch beside it. With this list, tiles can ignore page edges.
// A run is short enough to stay in the L1 cache for all passes over its dimensions.
struct ValueRun {
    static constexpr long MAX_ROWS = 32;
    long count = 0;
    struct { const uint32_t *own, *later; } rows[MAX_ROWS];
};

// Add a run's weighted values to the sums of all queries, in dimensions `first` onwards, as many as a tile holds.
// Dimensions past the head's size get garbage.
template <class Format, int Count>
__attribute__((noinline)) void add_to_all(const ValueRun &run, Rows weights, long first, Rows sums) {
    constexpr int VECTORS = tile_vectors(Count);
    static_assert(VECTORS * sizeof(Vec) <= 256, "abi.h allows no more past the last page");
    Tile<Format, Count, VECTORS> tile;
    tile.load_sums(sums.data + first, sums.stride);
    const auto *row = run.rows, *end = row + run.count;
    do {
        const uint32_t *columns[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) columns[v] = row->own + first + v * LANES;
        UNROLL for (int v = 0; v < VECTORS; v += 16 / LANES)
            prefetch<IS_PREFILL<Count>>(row->later + first + v * LANES);
        tile.add_word(weights.data, weights.stride, columns, 0);
        weights.data += tile.STEPS;
    } while (++row < end);
    tile.store_sums(sums.data + first, sums.stride);
}

// Keys that only some of the queries see are added to each query separately. A weight of zero would not hide them from
// the others, because zero times NaN is NaN.
template <class Format, int Count>
void sum_values(const KvPages &kv, ReadOrder pages, Rows weights, const Span *spans, Rows sums) {
    constexpr int PER_WORD = Format::PER_WORD;
    const long size = kv.op.head_size, page_size = kv.op.page_size, page_end = kv.op.value_words;
    // [from, to) are the keys that all queries see, in whole words. With an odd page size in bf16 that range is empty.
    const long from = round_up(page_size % PER_WORD ? spans[Count - 1].end : spans[Count - 1].first, PER_WORD);
    const long to = std::max(from, spans[0].end / PER_WORD * PER_WORD);
    memset(sums.data, 0, Count * sums.stride * 4);
    for (int i = 0; i < Count; i++)
        add_to_one<Format>(kv, row_of(weights, i), {spans[i].first, std::min(from, spans[i].end)}, row_of(sums, i));
    for (long key = from, page = from / page_size, offset = from % page_size / PER_WORD * size; key < to;) {
        ValueRun run;
        run.count = std::min(ValueRun::MAX_ROWS, (to - key) / PER_WORD);
        for (long i = 0; i < run.count; i++) {
            run.rows[i] = {pages.values[page] + offset, pages.values[page + pages.lead] + offset};
            if ((offset += size) == page_end) page++, offset = 0;
        }
        for (long first = 0; first < kv.op.value_size; first += tile_vectors(Count) * LANES)
            add_to_all<Format, Count>(run, {weights.data + key / Format::PER_STEP, weights.stride}, first, sums);
        key += run.count * PER_WORD;
    }
    for (int i = 0; i < Count; i++) add_to_one<Format>(kv, row_of(weights, i), {to, spans[i].end}, row_of(sums, i));
}

// Turn a row of scores into weights, in place. Returns what their sum must be multiplied by.
// For dot products they become bf16 pairs, with a zero beside an odd first or last one.
template <class Format>
float softmax(const KvPages &kv, float *row, Span span, int head) {
    const Attention &op = kv.op;
    const long count = span.end - span.first;
    float *scores = row + span.first, scale = op.scale, total;
    if (op.soft_cap) {
        for (long i = 0; i < count; i += LANES) store(scores + i, soft_cap(load(scores + i) * scale, op.soft_cap));
        scale = 1;
    }
    const float most = max_of(scores, count);
    if constexpr (Format::PER_STEP == 2) {
        const long first = span.first + first_half<Format>(kv);
        // Weights are half as wide, so they overwrite only scores already read.
        uint16_t *halves = (uint16_t *)row + first;
        total = exponentiate(scores, count, most, scale, [=](long i, Vec weights) { store_bf16(halves + i, weights); });
        if (first % 2) halves[-1] = 0;
        halves[count] = 0;
    } else {
        total = exponentiate(scores, count, most, scale, scores);
    }
    return 1 / (op.sinks ? total + std::exp(op.sinks[head] - most * scale) : total);
}

template <class Format, int Count>
void attend(const Attention &op, Task task, Task next_task) {
    static thread_local Scratch scratch;
    const int gqa_ratio = op.num_heads / op.num_kv_heads, size = op.head_size;
    const KvPages kv = pages_of(op, task);
    const long num_keys = op.positions[(task.first_query + Count - 1) / gqa_ratio] + 1 - kv.origin;
    // Room for a last vector, and an odd number of cache lines, which spreads the rows over the L1 cache.
    const long stride = (ceil_div(num_keys + LANES, 16) | 1) * 16;
    const long padded_size = round_up(size, tile_vectors(Count) * LANES);
    const Rows scores = {scratch.floats(Count * (stride + 2 * padded_size) + IS_INT8<Format> * stride), stride};
    const Rows queries = {row_of(scores, Count), padded_size}, sums = {row_of(queries, Count), padded_size};
    Span spans[Count];
    int heads[Count];
    float *outs[Count], factors[Count], query_scales[Count], *value_scales = row_of(sums, Count);
    for (int i = 0, row = task.first_query / gqa_ratio, member = task.first_query % gqa_ratio; i < Count; i++) {
        heads[i] = task.kv_head * gqa_ratio + member;
        spans[i] = {first_seen(op, row) - kv.origin, op.positions[row] + 1 - kv.origin};
        outs[i] = row_of(op.out, row) + heads[i] * op.value_size;
        for (int d = 0; d < op.value_size; d += 16) prefetch(outs[i] + d);
        const float *query = row_of(op.qkv, row) + heads[i] * size;
        if (IS_INT8<Format>) query_scales[i] = Int8::encode_query(query, size, (Int8::Input *)row_of(queries, i));
        else if (Format::PER_STEP == 2 && !op.latent.data) store_bf16((uint16_t *)row_of(queries, i), query, size);
        else each_vector(query, size, 0, [&](long d, Vec v) { store(row_of(queries, i) + d, v); });
        if (++member == gqa_ratio) row++, member = 0;
    }
    const ReadOrder pages(kv, pages_of(op, next_task));
    if constexpr (IS_INT8<Format>)
        Int8::score_keys<Count>(op, pages, queries, query_scales, num_keys, scores, value_scales);
    else if (op.latent.data) score_latents<Format, Count>(op, pages, queries, num_keys, scores);
    else score_keys<Format, Count>(op, pages, queries, num_keys, scores);
    for (int i = 0; i < Count; i++) factors[i] = softmax<Format>(kv, row_of(scores, i), spans[i], heads[i]);
    if constexpr (IS_INT8<Format>) Int8::sum_values<Count>(kv, pages, scores, value_scales, spans, sums);
    else sum_values<Format, Count>(kv, pages, scores, spans, sums);
    for (int i = 0; i < Count; i++)
        for (long d = 0; d < op.value_size; d += LANES)
            store_some(outs[i] + d, load(row_of(sums, i) + d) * factors[i], op.value_size - d);
}

// Tasks are ordered by KV head, so that a thread's next task reads the same pages: its sequence's, or a shared
// prefix's.
void list_tasks(const Attention &op, int rows, std::vector<Task> &tasks) {
    const int gqa_ratio = op.num_heads / op.num_kv_heads;
    tasks.clear();
    for (int kv_head = 0; kv_head < op.num_kv_heads; kv_head++)
        for (int start = 0, end = 0; start < rows; start = end) {
            while (end < rows && op.table_starts[end] == op.table_starts[start]) end++;
            for (int query = start * gqa_ratio; query < end * gqa_ratio; query += TILE_ROWS)
                tasks.push_back({kv_head, query, std::min(TILE_ROWS, end * gqa_ratio - query)});
        }
}

template <class Format>
void write_and_attend(const Attention &op, int rows) {
    static thread_local std::vector<Task> task_list;
    list_tasks(op, rows, task_list);
    const Task *tasks = task_list.data();
    const int num_tasks = task_list.size();
    parallel_rows(rows, [&](int row) { write_token<Format>(op, row); });
    parallel_for(num_tasks, [&](int index) {
        const Task task = tasks[index], next = tasks[std::min(index + 1, num_tasks - 1)];
        with_rows(task.num_queries, [&](auto constant) { attend<Format, constant>(op, task, next); });
    });
}

}  // namespace

int attention(const void *args, int rows) {
    const Attention &op = *(const Attention *)args;
    if (op.is_int8) write_and_attend<Int8>(op, rows);
    else if (op.is_bf16) write_and_attend<BestBf16>(op, rows);
    else write_and_attend<Fp32>(op, rows);
    return STATUS_OK;
}
