// Gated DeltaNet, for prefill and decode alike.
//
// A task takes one value head of one sequence through the step's tokens, one at a time. The chunked form of the rule
// would round differently, and results would then depend on how a prompt was cut into steps.
//
// For each token, the head's matrix S decays by g, and then moves towards mapping the key k to the value v:
//     change = strength * (v - g * (k . S)),   S = g * S + k x change,   output = q . S
// One pass over S does the update, the output, and k . S for the next token.
#include <algorithm>
#include <cmath>

#include "epilogue.h"
#include "norm.h"

namespace {

constexpr int DELTA_VECTORS = REGISTERS >= 32 ? 8 : 4;  // How many vectors of the matrix's columns a pass takes.
constexpr long DELTA_FETCH_FLOATS = 512;

struct DeltaToken {
    float *query, *key, *value;  // adjacent, in this order
    float decay, strength;
};

// Call body(vectors, first column, columns in the last vector) until all columns are covered.
template <class Body>
INLINE void each_column_block(long width, const Body &body) {
    long first = 0;
    for (; first + DELTA_VECTORS * LANES <= width; first += DELTA_VECTORS * LANES)
        body(std::integral_constant<int, DELTA_VECTORS>{}, first, std::integral_constant<long, LANES>{});
    for (; first < width; first += LANES) body(std::integral_constant<int, 1>{}, first, width - first);
}

// recalled = key . matrix
void recall(const DeltaNet &op, const float *matrix, const float *key, float *recalled) {
    const long height = op.key_size, width = op.value_size;
    each_column_block(width, [=](auto vectors, long first, auto count) {
        Vec sums[vectors] = {};
        for (long i = 0; i < height; i++) {
            const float *row = matrix + i * width + first;
            UNROLL for (int v = 0; v < vectors; v++) {
                if (v * LANES % 16 == 0) prefetch(row + v * LANES + DELTA_FETCH_FLOATS);
                sums[v] = multiply_add(splat(key[i]), load_some(row + v * LANES, count), sums[v]);
            }
        }
        UNROLL for (int v = 0; v < vectors; v++) store_some(recalled + first + v * LANES, sums[v], count);
    });
}

// Write the updated matrix to `to`, which may be `from`. With a next token, `recalled` becomes that token's. Without,
// the pass prefetches `ahead`, which is the matrix that the thread will probably read next.
template <bool HAS_NEXT>
void update(const DeltaNet &op, const float *from, float *to, DeltaToken token, const float *ahead, float *recalled,
            float *out) {
    const long height = op.key_size, width = op.value_size;
    each_column_block(width, [=](auto vectors, long first, auto count) {
        Vec changes[vectors], outputs[vectors] = {}, sums[vectors] = {};
        UNROLL for (int v = 0; v < vectors; v++) {
            const long at = first + v * LANES;
            const Vec known = load_some(recalled + at, count) * token.decay;
            changes[v] = (load_some(token.value + at, count) - known) * token.strength;
        }
        for (long i = 0; i < height; i++) {
            const Vec key = splat(token.key[i]), query = splat(token.query[i]);
            UNROLL for (int v = 0; v < vectors; v++) {
                const long at = i * width + first + v * LANES;
                const Vec entries = multiply_add(key, changes[v], load_some(from + at, count) * token.decay);
                store_some(to + at, entries, count);
                outputs[v] = multiply_add(query, entries, outputs[v]);
                if (HAS_NEXT) sums[v] = multiply_add(splat(ahead[i]), entries, sums[v]);
                else if (v * LANES % 16 == 0) prefetch(ahead + at);
            }
        }
        UNROLL for (int v = 0; v < vectors; v++) {
            store_some(out + first + v * LANES, outputs[v], count);
            if (HAS_NEXT) store_some(recalled + first + v * LANES, sums[v], count);
        }
    });
}

class DeltaHead {
    const DeltaNet &op;
    const long head, key_size = op.key_size, value_size = op.value_size, channels = 2 * key_size + value_size;
    const long matrix_size = key_size * value_size, recent_size = op.convolution_width * channels;
    const long all_keys = op.num_key_heads * key_size, key_head = head / (op.num_value_heads / op.num_key_heads);

    float *state(int slot) const { return row_of(op.states, slot) + head * (matrix_size + recent_size); }

    // Put the row's inputs among the recent ones, and convolve those.
    DeltaToken read_token(int row, float *recent, float *out) const {
        const long width = op.convolution_width, newest = op.positions[row] % width;
        const auto convolve = [&](long column, long channel, long size) {
            memcpy(recent + newest * channels + channel, row_of(op.inputs, row) + column, size * 4);
            for (long i = 0; i < size; i += LANES) {
                Vec sum = {};
                for (long tap = 0, place = newest; tap < width; tap++) {
                    if (++place == width) place = 0;
                    const Vec weights = load_some(row_of(op.convolution, tap) + column + i, size - i);
                    sum = multiply_add(weights, load_some(recent + place * channels + channel + i, size - i), sum);
                }
                store_some(out + channel + i, logistic_gate(sum, sum), size - i);
            }
        };
        convolve(key_head * key_size, 0, key_size);
        convolve(all_keys + key_head * key_size, key_size, key_size);
        convolve(2 * all_keys + head * value_size, 2 * key_size, value_size);
        set_length(out, 1 / std::sqrt((float)key_size));
        set_length(out + key_size, 1);
        if (op.targets[row] >= 0) memcpy(state(op.targets[row]) + matrix_size, recent, recent_size * 4);
        const float *rates = row_of(op.rates, row), rate = rates[op.num_value_heads + head] + op.decay_biases[head];
        const float softplus = rate > 20 ? rate : std::log1p(std::exp(rate));
        const float decay = exponential(splat(-op.decay_scales[head] * softplus))[0];
        return {out, out + key_size, out + 2 * key_size, decay, 1 / (1 + std::exp(-rates[head]))};
    }

    void set_length(float *x, float length) const {
        const float factor = length / std::sqrt(sum_of_squares(x, key_size) + 1e-6f);
        for (long i = 0; i < key_size; i++) x[i] *= factor;
    }

    void finish(int row, float *out) const {
        const float *gates = row_of(op.inputs, row) + 2 * all_keys + (op.num_value_heads + head) * value_size;
        normalise(op.norm, out, value_size, out);
        each_vector(gates, value_size, 0, [&](long i, Vec gate) {
            store_some(out + i, load_some(out + i, value_size - i) * logistic_gate(gate, gate), value_size - i);
        });
    }

  public:
    DeltaHead(const DeltaNet &of, long own) : op(of), head(own) {}

    const float *source(int sequence) const { return state(std::max(op.sources[op.starts[sequence]], 0)); }

    void run(int sequence, const float *next_source) const {
        static thread_local Scratch scratch;
        const int first = op.starts[sequence], end = op.starts[sequence + 1];
        float *recent = scratch.floats(recent_size + 2 * channels + value_size), *tokens = recent + recent_size;
        float *recalled = tokens + 2 * channels, *last = state(op.targets[end - 1]);
        const bool is_new = op.sources[first] < 0;
        if (is_new) memset(last, 0, (matrix_size + recent_size) * 4);
        const float *from = is_new ? last : source(sequence);
        memcpy(recent, from + matrix_size, recent_size * 4);
        DeltaToken token = read_token(first, recent, tokens + first % 2 * channels);
        recall(op, from, token.key, recalled);
        for (int row = first; row < end; row++) {
            float *to = op.targets[row] < 0 ? last : state(op.targets[row]);
            float *out = row_of(op.out, row) + head * value_size;
            if (row + 1 < end) {
                const DeltaToken next = read_token(row + 1, recent, tokens + (row + 1) % 2 * channels);
                update<true>(op, from, to, token, next.key, recalled, out);
                from = to, token = next;
            } else {
                update<false>(op, from, to, token, next_source, recalled, out);
            }
            finish(row, out);
        }
    }
};

}  // namespace

int delta_net(const void *args, int) {
    const DeltaNet &op = *(const DeltaNet *)args;
    // Tasks are ordered by head, so that each thread gets its share of a long prompt.
    const int count = *op.num_sequences, num_tasks = op.num_value_heads * count;
    parallel_for(num_tasks, [&](int task) {
        const int next = std::min(task + 1, num_tasks - 1);
        DeltaHead(op, task / count).run(task % count, DeltaHead(op, next / count).source(next % count));
    });
    return STATUS_OK;
}
