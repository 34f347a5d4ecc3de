// Matmul, with the norm before it: which thread takes which rows and strips, and in what order it reads them.
#include <algorithm>
#include <vector>

#include "epilogue.h"
#include "inputs.h"
#include "quantized_linear.h"
#include "task_split.h"

namespace {

// A matmul of up to FEW_ROWS rows is bound by memory. Each of its tasks reads up to STREAMS strips at once.
constexpr int FEW_ROWS = LANES / 4, STREAMS = 4;
// With more rows, a task is a strip times a block of them. The block stays in the L2 cache while the strips pass by.
constexpr long BLOCK_BYTES = 160 << 10;
constexpr long MIN_BLOCK_TILES = 8;
// Only this many tiles of a task prefetch the next strip, which is enough to hide the latency of memory.
constexpr int FETCHING_TILES = BF16_DOT ? 8 : LANES / 4 + 1;

// Memory to prefetch while the tiles compute: from `next` on, `step` bytes for each cache line that they read.
struct Prefetch {
    const char *next;
    long step;
};

// Count rows x a strip, in as many passes as the registers require. With `Resumes`, it adds to the sums.
template <class Format, int Count, int StripVectors, bool Resumes, class LookAhead>
INLINE void run_passes(Rows x, const uint32_t *words, long depth, Vec *sums, const LookAhead &look_ahead) {
    constexpr int VECTORS = std::min(tile_vectors(Count), StripVectors);
    for (int first = 0; first < StripVectors; first += VECTORS) {
        const uint32_t *columns[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) columns[v] = words + (first + v) * LANES;
        Tile<Format, Count, VECTORS> tile;
        if (Resumes) tile.load_sums((float *)(sums + first), STRIP_WIDTH);
        tile.accumulate(x.data, x.stride, columns, StripVectors * LANES, depth, look_ahead);
        tile.store_sums((float *)(sums + first), STRIP_WIDTH);
    }
}

// Not inlined, so that it has all the registers to itself.
template <class Format, int Count, int StripVectors>
__attribute__((noinline)) void multiply_strip(Rows x, const uint32_t *words, long depth, Prefetch ahead, Vec *sums) {
    const auto fetch_next = [&](int, long) { prefetch(ahead.next += ahead.step); };
    if (ahead.step) run_passes<Format, Count, StripVectors, false>(x, words, depth, sums, fetch_next);
    else run_passes<Format, Count, StripVectors, false>(x, words, depth, sums, fetch_nothing);
    for (int row = 0; row < Count; row++)
        for (int v = StripVectors; v < STRIP_VECTORS; v++) sums[row * STRIP_VECTORS + v] = Vec{};
}

template <class Format, int Count>
INLINE void multiply_strip(Rows x, Strip strip, long depth, Prefetch ahead, Vec *sums) {
    if (strip.width == STRIP_WIDTH) multiply_strip<Format, Count, STRIP_VECTORS>(x, strip.words, depth, ahead, sums);
    else multiply_strip<Format, Count, STRIP_VECTORS / 2>(x, strip.words, depth, ahead, sums);
}

// Count rows x several whole strips, alternating between the strips every few cache lines. Each sum still runs over the
// depth in order.
template <class Format, int Count>
__attribute__((noinline)) void multiply_interleaved(Rows x, const Matrix &matrix, int first, int count,
                                                    TileSums *sums) {
    constexpr long CHUNK = (Count <= 2 ? 2 : 4) * Format::PER_WORD;
    const long depth = matrix.depth, strip_words = STRIP_WIDTH * words_per_column(matrix);
    const uint32_t *words = Strip(matrix, first).words;
    for (int i = 0; i < count; i++) std::fill_n(sums[i], Count * STRIP_VECTORS, Vec{});
    const auto take_chunk = [&](auto size) {
        for (int i = 0; i < count; i++)
            run_passes<Format, Count, STRIP_VECTORS, true>(x, words + i * strip_words, size, sums[i], fetch_nothing);
        x.data += CHUNK / Format::PER_STEP, words += CHUNK / Format::PER_WORD * STRIP_WIDTH;
    };
    for (long chunk = 0; chunk < depth / CHUNK; chunk++) take_chunk(std::integral_constant<long, CHUNK>{});
    if (depth % CHUNK) take_chunk(depth % CHUNK);
}

// Memory delivers several streams at once faster than one. The hardware prefetcher follows them by itself, and
// prefetch instructions would only slow it down.
template <class Format>
void multiply_few(const Linear &op, Selection rows, Rows x) {
    const long num_strips = count_strips(op.matrix);
    const int num_tasks = std::min(num_strips, round_up(ceil_div(num_strips, STREAMS), num_threads()));
    parallel_for(num_tasks, [&](int task) {
        const int first = num_strips * task / num_tasks, count = num_strips * (task + 1) / num_tasks - first;
        const Strip last(op.matrix, first + count - 1);
        const int num_whole = count - (last.width < STRIP_WIDTH);
        Epilogue epilogues[STREAMS];
        TileSums sums[STREAMS];
        for (int i = 0; i < count; i++) epilogues[i].prepare(op, rows, 0, rows.count, first + i);
        with_rows<FEW_ROWS>(rows.count, [&](auto constant) {
            multiply_interleaved<Format, constant>(x, op.matrix, first, num_whole, sums);
            if (num_whole < count) multiply_strip<Format, constant>(x, last, op.matrix.depth, {}, sums[num_whole]);
        });
        for (int i = 0; i < count; i++) epilogues[i].finish(op, sums[i]);
    });
}

template <class Format>
void multiply_many(const Linear &op, Selection rows, Rows x) {
    const long depth = op.matrix.depth, row_bytes = ceil_div(depth, Format::PER_STEP) * 4;
    const long strip_lines = words_per_column(op.matrix) * STRIP_WIDTH / 16;  // of the CPU's cache
    const int num_strips = count_strips(op.matrix), num_tiles = ceil_div(rows.count, TILE_ROWS);
    const int num_blocks = ceil_div(num_tiles, std::max(MIN_BLOCK_TILES, BLOCK_BYTES / (TILE_ROWS * row_bytes)));
    // Rows are spread evenly over the tiles, because a last tile of one row would be bound by the latency of its sums.
    const int least_rows = rows.count / num_tiles, num_larger = rows.count % num_tiles;
    const TaskSplit split(num_strips, num_tiles, num_blocks);
    parallel_for(split.num_tasks(), [&](int task) {
        const auto [strip, first_tile, end_tile] = split[task];
        const char *next_strip = (const char *)Strip(op.matrix, split[task + 1].strip).words;
        const Strip own(op.matrix, strip);
        const int num_fetching = std::min(end_tile - first_tile, FETCHING_TILES);
        const int step = ceil_div(64, num_fetching);
        for (int tile = first_tile; tile < end_tile; tile++) {
            const int nth = tile - first_tile;
            const Prefetch ahead = {next_strip + nth * step * strip_lines, nth < num_fetching ? step : 0};
            const int first_row = tile * least_rows + std::min(tile, num_larger);
            const int count = least_rows + (tile < num_larger);
            Epilogue epilogue;
            TileSums sums;
            epilogue.prepare(op, rows, first_row, count, strip);
            with_rows(count, [&](auto constant) {
                multiply_strip<Format, constant>({row_of(x, first_row), x.stride}, own, depth, ahead, sums);
            });
            epilogue.finish(op, sums);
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
