// Matmul, with the norm before it: which thread takes which rows and strips, and in what order it reads them.
#include <algorithm>
#include <vector>

#include "epilogue.h"
#include "few_rows.h"
#include "inputs.h"
#include "quantized_linear.h"
#include "task_split.h"

namespace {

// With many rows, a task is a strip times a block of them. The block stays in the L2 cache while the strips pass by.
constexpr long BLOCK_BYTES = 160 << 10;
constexpr long MIN_BLOCK_TILES = 8, MAX_BLOCK_TILES = 32;
// A deep strip is taken in parts, so that the part in use and the one that is prefetched leave that cache to the block.
// One or two tiles wait for memory, and are quicker with parts that fit the L1 cache.
constexpr long PART_BYTES = 96 << 10, SMALL_PART_BYTES = BF16_DOT ? PART_BYTES : 16 << 10;
// Only this many tiles of a task prefetch the next part, which is enough to hide the latency of memory.
constexpr int FETCHING_TILES = BF16_DOT ? 8 : LANES / 4 + 1;

// Memory to prefetch while the tiles compute: from `next` on, `step` bytes for each cache line that they read.
struct Prefetch {
    const char *next;
    long step;
};

// Count rows x a strip, in as many passes as the registers require. If it `resumes`, it adds to the sums.
template <class Format, int Count, int StripVectors, class LookAhead>
INLINE void run_passes(Rows x, const uint32_t *words, long depth, bool resumes, Vec *sums, const LookAhead &ahead) {
    constexpr int VECTORS = std::min(tile_vectors(Count), StripVectors);
    for (int first = 0; first < StripVectors; first += VECTORS) {
        const uint32_t *columns[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) columns[v] = words + (first + v) * LANES;
        Tile<Format, Count, VECTORS> tile;
        if (resumes) tile.load_sums((float *)(sums + first), STRIP_WIDTH);
        tile.accumulate(x.data, x.stride, columns, StripVectors * LANES, depth, ahead);
        tile.store_sums((float *)(sums + first), STRIP_WIDTH);
    }
}

// Not inlined, so that it has all the registers to itself.
template <class Format, int Count, int StripVectors>
__attribute__((noinline)) void multiply_strip(Rows x, const uint32_t *words, long depth, bool resumes, Prefetch ahead,
                                              Vec *sums) {
    const auto fetch_next = [&](int, long) { prefetch(ahead.next += ahead.step); };
    if (ahead.step) run_passes<Format, Count, StripVectors>(x, words, depth, resumes, sums, fetch_next);
    else run_passes<Format, Count, StripVectors>(x, words, depth, resumes, sums, fetch_nothing);
    for (int row = 0; row < Count; row++)
        for (int v = StripVectors; v < STRIP_VECTORS; v++) sums[row * STRIP_VECTORS + v] = Vec{};
}

template <class Format, int Count>
INLINE void multiply_strip(Rows x, Strip strip, long depth, bool resumes, Prefetch ahead, Vec *sums) {
    const bool is_whole = strip.width == STRIP_WIDTH;
    if (is_whole) multiply_strip<Format, Count, STRIP_VECTORS>(x, strip.words, depth, resumes, ahead, sums);
    else multiply_strip<Format, Count, STRIP_VECTORS / 2>(x, strip.words, depth, resumes, ahead, sums);
}

// Count rows x several whole strips, alternating between the strips every few cache lines. Each sum still runs over the
// depth in order.
template <class Format, int Count>
__attribute__((noinline)) void multiply_interleaved(Rows x, const Matrix &matrix, int first, int count,
                                                    TileSums *sums) {
    constexpr long CHUNK = (Count <= 2 ? 2 : 4) * Format::PER_WORD;
    const long depth = matrix.depth, strip_words = STRIP_WIDTH * words_per_column(matrix);
    const uint32_t *words = Strip(matrix, first).words;
    const auto take_chunk = [&](auto size) {
        for (int i = 0; i < count; i++) {
            const uint32_t *own = words + i * strip_words, *next = own + 2 * STRIP_WIDTH;
            const auto fetch_next = [=](int v, long offset) {
                if (PREFETCHES_STREAMS) prefetch<true>(next + offset + v * LANES);
            };
            run_passes<Format, Count, STRIP_VECTORS>(x, own, size, true, sums[i], fetch_next);
        }
        x.data += CHUNK / Format::PER_STEP, words += CHUNK / Format::PER_WORD * STRIP_WIDTH;
    };
    for (long chunk = 0; chunk < depth / CHUNK; chunk++) take_chunk(std::integral_constant<long, CHUNK>{});
    if (depth % CHUNK) take_chunk(depth % CHUNK);
}

template <class Format>
void multiply_few(const Linear &op, Selection rows, Rows x) {
    share_few_rows(op, rows, [&](int first, int count, TileSums *sums) {
        const Strip last(op.matrix, first + count - 1);
        const int num_whole = count - (last.width < STRIP_WIDTH);
        with_rows<FEW_ROWS>(rows.count, [&](auto constant) {
            multiply_interleaved<Format, constant>(x, op.matrix, first, num_whole, sums);
            if (num_whole == count) return;
            multiply_strip<Format, constant>(x, last, op.matrix.depth, false, {}, sums[num_whole]);
        });
    });
}

template <class Format>
void multiply_many(const Linear &op, Selection rows, Rows x) {
    const long depth = op.matrix.depth, row_bytes = std::max(ceil_div(depth, Format::PER_STEP), 1l) * 4;
    const long num_words = words_per_column(op.matrix);
    const RowTiles tiles = {rows.count};
    const long part_bytes = tiles.count <= 2 ? SMALL_PART_BYTES : PART_BYTES;
    const long num_parts = std::max(ceil_div(num_words * STRIP_WIDTH * 4, part_bytes), 1l);
    const long block_tiles = std::clamp(BLOCK_BYTES / (TILE_ROWS * row_bytes), MIN_BLOCK_TILES, MAX_BLOCK_TILES);
    const TaskSplit split(count_strips(op.matrix), tiles.count, ceil_div(tiles.count, block_tiles));
    parallel_for(split.num_tasks(), [&](int task) {
        const auto [strip, first_tile, end_tile] = split[task];
        const int num_fetching = std::min(end_tile - first_tile, FETCHING_TILES), step = ceil_div(64, num_fetching);
        Strip own(op.matrix, strip);
        TileSums all_sums[MAX_BLOCK_TILES];
        for (long part = 0; part < num_parts; part++) {
            const long first_word = num_words * part / num_parts, end_word = num_words * (part + 1) / num_parts;
            const long first = first_word * Format::PER_WORD, end = std::min(end_word * Format::PER_WORD, depth);
            const long size = (end_word - first_word) * own.width;
            const bool is_last = part + 1 == num_parts;
            const uint32_t *next = is_last ? Strip(op.matrix, split[task + 1].strip).words : own.words + size;
            for (int tile = first_tile, nth = 0; tile < end_tile; tile++, nth++) {
                const Prefetch ahead = {(const char *)next + nth * step * (size / 16), nth < num_fetching ? step : 0};
                const Rows inputs = {row_of(x, tiles.first_row(tile)) + first / Format::PER_STEP, x.stride};
                Vec *sums = all_sums[num_parts > 1 ? nth : 0];
                Epilogue epilogue;
                if (is_last) epilogue.prepare(op, rows, tiles.first_row(tile), tiles.size(tile), strip);
                with_rows(tiles.size(tile), [&](auto count) {
                    multiply_strip<Format, count>(inputs, own, end - first, part > 0, ahead, sums);
                });
                if (is_last) epilogue.finish(op, sums);
            }
            own.words = next;
        }
    });
}

template <class Format>
void multiply_floats(const Linear &op, Selection rows) {
    const Rows x = prepare_inputs(op, rows, Format::PER_STEP == 2);
    // With bf16 dot products, one prefetched stream is the quicker way for few rows too.
    const bool is_few = !BF16_DOT && rows.count <= FEW_ROWS;
    is_few ? multiply_few<Format>(op, rows, x) : multiply_many<Format>(op, rows, x);
}

void apply(const Linear &op, Selection rows) {
    if (!rows.count) return;
    if (op.matrix.quantization.code) return multiply_quantized(op, rows);
    op.matrix.is_bf16 ? multiply_floats<BestBf16>(op, rows) : multiply_floats<Fp32>(op, rows);
}

}  // namespace

int strip_width() { return STRIP_WIDTH; }

int linear(const void *args, int rows) {
    apply(*(const Linear *)args, {rows});
    return STATUS_OK;
}

int expert_linear(const void *args, int rows) {
    const ExpertLinear &op = *(const ExpertLinear *)args;
    static thread_local std::vector<std::vector<int32_t>> lists;
    static thread_local std::vector<int> busy_list;
    lists.resize(op.num_experts);
    for (int route = 0; route < rows * op.routes.count; route++) lists[op.routes.experts[route]].push_back(route);
    busy_list.clear();
    for (int expert = 0; expert < op.num_experts; expert++)
        if (!lists[expert].empty()) busy_list.push_back(expert);
    // Other threads must see this thread's lists, and not their own.
    std::vector<int32_t> *const routes_of = lists.data();
    const int *const busy = busy_list.data(), num_busy = busy_list.size();
    const auto apply_expert = [&](int nth) {
        std::vector<int32_t> &routes = routes_of[busy[nth]];
        Linear one = op.base;
        one.matrix = op.matrices[busy[nth]];
        apply(one, {(int)routes.size(), routes.data(), op.shares_input ? op.routes.count : 1});
        routes.clear();
    };
    // Experts are often small. While there are enough to go round, each thread takes whole ones, and none waits.
    const int num_whole = num_busy - num_busy % num_threads();
    parallel_for(num_whole, apply_expert);
    for (int nth = num_whole; nth < num_busy; nth++) apply_expert(nth);
    return STATUS_OK;
}
