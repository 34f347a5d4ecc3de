// Matmul, with the norm before it and the bias, activation, gate and residual add after it.
#include <algorithm>
#include <cmath>
#include <vector>

#include "norm.h"
#include "strips.h"
#include "tile.h"

namespace {

// A task is a strip times a block of rows. The block stays in the L2 cache while the strips pass by.
constexpr long BLOCK_BYTES = 160 << 10;
constexpr long MIN_BLOCK_TILES = 8;
// The first tiles of a task fetch the next strip, enough of them to hide its time. The rest are spared the instructions.
constexpr int FETCHING_TILES = BF16_DOT ? 8 : LANES / 4 + 1;

// The rows that a matmul works on: the first `count`, or those listed, whose inputs may be shared by `fan_out` in a row.
struct Selection {
    int count;
    const int32_t *listed = nullptr;
    int fan_out = 1;

    long output(long i) const { return listed ? listed[i] : i; }
    long input(long i) const { return listed ? listed[i] / fan_out : i; }
};

// The inputs as the tiles read them: adjacent, normalised, and as bf16 pairs if they go through dot products.
Rows prepare_inputs(const Linear &op, Selection rows, bool as_pairs) {
    if (!op.norm.weight && !as_pairs && !rows.listed) return op.x;
    static thread_local Scratch all_rows, one_row;
    const long depth = op.matrix.depth;
    // An odd number of cache lines a row spreads the rows of a tile over the sets of the L1 cache.
    const long stride = (ceil_div(depth, as_pairs ? 32 : 16) | 1) * 16;
    const Rows inputs = {all_rows.floats(rows.count * stride), stride};
    parallel_rows(rows.count, [&](int row) {
        const float *x = row_of(op.x, rows.input(row));
        if (op.norm.weight) {
            float *normalised = as_pairs ? one_row.floats(depth) : row_of(inputs, row);
            normalise(op.norm, x, depth, normalised);
            x = normalised;
        } else if (!as_pairs) {
            memcpy(row_of(inputs, row), x, depth * 4);
        }
        if (as_pairs) store_bf16((uint16_t *)row_of(inputs, row), x, depth);
    });
    return inputs;
}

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

// Turn a tile's sums into output. Each of `outs` is where the strip starts in a row, with `width` columns from there on.
template <bool IS_GATED>
INLINE void finish(const Linear &op, Vec *sums, int rows, long strip, float *const *outs, long width) {
    constexpr int STEP = IS_GATED ? 2 : 1;
    if (const float *bias = op.matrix.bias)
        for (int v = 0; v < rows * STRIP_VECTORS; v++)
            sums[v] += load(bias + (strip * STRIP_VECTORS + v % STRIP_VECTORS) * LANES);
    activate(sums, rows * STRIP_VECTORS, STEP, op.activation);
    const bool accumulates = op.accumulate;
    for (int row = 0; row < rows; row++, sums += STRIP_VECTORS)
        UNROLL for (int v = 0; v < STRIP_VECTORS; v += STEP) {
            const long column = v / STEP * LANES;
            if (column >= width) continue;
            Vec value = IS_GATED ? sums[v] * sums[v + 1] : sums[v];
            if (accumulates) value += load_some(outs[row] + column, width - column);
            store_some(outs[row] + column, value, width - column);
        }
}

// Memory to fetch while the tiles compute: from `next` on, `pace` bytes for each cache line that they read.
struct Lookahead {
    const char *next;
    long pace;
    bool is_spread = false;
};

// Memory delivers several of the system's pages at once sooner than one after another. So this turns a walk through a
// block of them into one that takes a line from each in turn.
constexpr uintptr_t SPREAD_PAGES = 8, PAGE_BYTES = 4096, SPREAD_BYTES = SPREAD_PAGES * PAGE_BYTES;

INLINE const void *spread(const char *address) {
    const uintptr_t offset = (uintptr_t)address % SPREAD_BYTES, line = offset / 64;
    return address - offset + line % SPREAD_PAGES * PAGE_BYTES + line / SPREAD_PAGES * 64;
}

// A lone tile waits for memory. With bf16 dot products it is left to the CPU's own fetching, which on Zen 4 beats a
// straight walk; the spread one is untimed there.
Lookahead look_ahead_alone(const Strip &own) {
    return BF16_DOT ? Lookahead{} : Lookahead{(const char *)own.words + SPREAD_BYTES, 64, true};
}

// Rows x a strip, in as many passes as the registers require. Not inlined, so that it has them all to itself.
template <class Format, int Rows, int StripVectors>
__attribute__((noinline)) void multiply_strip(const float *x, long x_stride, const uint32_t *words, long depth,
                                              Lookahead ahead, Vec *sums) {
    constexpr int VECTORS = std::min(tile_vectors(Rows), StripVectors), WIDTH = StripVectors * LANES;
    for (int first = 0; first < StripVectors; first += VECTORS) {
        const uint32_t *columns[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) columns[v] = words + (first + v) * LANES;
        Tile<Format, Rows, VECTORS> tile;
        const auto run = [&](auto look_ahead) { tile.accumulate(x, x_stride, columns, WIDTH, depth, look_ahead); };
        if (!ahead.pace) run([](int, long) {});
        else if (ahead.is_spread) run([&](int, long) { fetch(spread(ahead.next += ahead.pace)); });
        else run([&](int, long) { fetch(ahead.next += ahead.pace); });
        UNROLL for (int row = 0; row < Rows; row++)
            UNROLL for (int v = 0; v < VECTORS; v++) sums[row * STRIP_VECTORS + first + v] = tile.sums[row][v];
    }
    for (int row = 0; row < Rows; row++)
        for (int v = StripVectors; v < STRIP_VECTORS; v++) sums[row * STRIP_VECTORS + v] = Vec{};
}

struct Work {
    int strip, first_tile, end_tile;
};

// A unit is a strip times a block. Each thread gets as many whole ones, and then its part of the tiles of each that is
// left over: else nine strips on two threads would take as long as ten.
class Deal {
    const int num_strips, num_tiles, num_blocks;
    const int num_parts = num_tiles / num_blocks >= num_threads() ? num_threads() : 1;
    const int num_whole = num_blocks * num_strips / num_parts;
    const int per_thread = num_whole + num_blocks * num_strips % num_parts;

  public:
    Deal(int strips, int tiles, int blocks) : num_strips(strips), num_tiles(tiles), num_blocks(blocks) {}

    int num_tasks() const { return per_thread * num_parts; }

    Work operator[](int task) const {
        if (task >= num_tasks()) return {num_strips, 0, 0};  // The next matrix lies there.
        const int thread = task / per_thread, turn = task % per_thread;
        const int unit = turn < num_whole ? thread * num_whole + turn : (num_parts - 1) * num_whole + turn;
        const int block = unit / num_strips, strip = unit % num_strips;
        const int first = num_tiles * block / num_blocks, count = num_tiles * (block + 1) / num_blocks - first;
        if (turn < num_whole) return {strip, first, first + count};
        return {strip, first + count * thread / num_parts, first + count * (thread + 1) / num_parts};
    }
};

template <class Format>
void multiply(const Linear &op, Selection rows) {
    const Rows x = prepare_inputs(op, rows, Format::PER_STEP == 2);
    const long depth = op.matrix.depth, row_bytes = ceil_div(depth, Format::PER_STEP) * 4;
    const long strip_lines = words_per_column(op.matrix) * STRIP_WIDTH / 16;  // of the CPU's cache
    const long strip_width = STRIP_WIDTH / (op.matrix.is_gated ? 2 : 1);
    const int num_strips = ceil_div(op.matrix.width, strip_width), num_tiles = ceil_div(rows.count, TILE_ROWS);
    const int num_blocks = ceil_div(num_tiles, std::max(MIN_BLOCK_TILES, BLOCK_BYTES / (TILE_ROWS * row_bytes)));
    // Rows are dealt out evenly, the first tiles taking one more: a last tile of one row would wait on its own sums.
    const int least_rows = rows.count / num_tiles, num_larger = rows.count % num_tiles;
    const Deal deal(num_strips, num_tiles, num_blocks);
    parallel_for(deal.num_tasks(), [&](int task) {
        const auto [strip, first_tile, end_tile] = deal[task];
        const char *next_strip = (const char *)Strip(op.matrix, deal[task + 1].strip).words;
        const long column = strip * strip_width, width = op.matrix.width - column;
        const Strip own(op.matrix, strip);
        const int num_fetching = std::min(end_tile - first_tile, FETCHING_TILES);
        const int pace = ceil_div(64, num_fetching);
        for (int tile = first_tile; tile < end_tile; tile++) {
            const int turn = tile - first_tile;
            const Lookahead shared = {next_strip + turn * pace * strip_lines, turn < num_fetching ? pace : 0};
            const Lookahead ahead = num_tiles > 1 ? shared : look_ahead_alone(own);
            const int first_row = tile * least_rows + std::min(tile, num_larger);
            const int count = least_rows + (tile < num_larger);
            float *outs[TILE_ROWS];
            for (int row = 0; row < count; row++) {
                outs[row] = row_of(op.out, rows.output(first_row + row)) + column;
                for (int line = 0; line < strip_width; line += 16) fetch(outs[row] + line);
            }
            Vec sums[TILE_ROWS * STRIP_VECTORS];
            with_rows(count, [&](auto constant) {
                const auto run = own.width == STRIP_WIDTH ? multiply_strip<Format, constant, STRIP_VECTORS>
                                                          : multiply_strip<Format, constant, STRIP_VECTORS / 2>;
                run(row_of(x, first_row), x.stride, own.words, depth, ahead, sums);
            });
            if (op.matrix.is_gated) finish<true>(op, sums, count, strip, outs, width);
            else finish<false>(op, sums, count, strip, outs, width);
        }
    });
}

void apply(const Linear &op, Selection rows) {
    if (rows.count) op.matrix.is_bf16 ? multiply<BestBf16>(op, rows) : multiply<Fp32>(op, rows);
}

}  // namespace

int strip_width() { return STRIP_WIDTH; }

int linear(const void *args, int rows) {
    apply(*(const Linear *)args, {rows});
    return STATUS_OK;
}

int expert_linear(const void *args, int rows) {
    const ExpertLinear &op = *(const ExpertLinear *)args;
    static thread_local std::vector<std::vector<int32_t>> routes_of;
    routes_of.resize(op.num_experts);
    for (int route = 0; route < rows * op.routes.count; route++) routes_of[op.routes.experts[route]].push_back(route);
    Linear one = op.base;
    for (int expert = 0; expert < op.num_experts; expert++) {
        std::vector<int32_t> &routes = routes_of[expert];
        one.matrix = op.matrices[expert];
        apply(one, {(int)routes.size(), routes.data(), op.shares_input ? op.routes.count : 1});
        routes.clear();
    }
    return STATUS_OK;
}
