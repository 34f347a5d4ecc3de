// The sampler. One thread takes one whole row of logits, so every sum over the vocabulary has one fixed order.
#include <algorithm>
#include <cmath>
#include <functional>

#include "runtime.h"
#include "simd.h"

namespace {

// The tokens that may still be drawn, in order of id. The weights are padded with zeros to whole vectors.
struct Candidates {
    int32_t *ids;
    float *weights;
    long count;

    float mass_from(float floor) const {
        Vec mass = {};
        for (long i = 0; i < count; i += LANES) mass += select(load(weights + i) >= floor, load(weights + i), Vec{});
        return sum_lanes(mass);
    }

    // The largest weight such that it and all above it reach `mass`. Positive floats are ordered like their bits.
    float nucleus_floor(float mass) const {
        uint32_t low = 0, high = 0x3f800000;  // 0 and 1, the weight of the likeliest token
        float floor;
        while (low < high) {
            const uint32_t middle = low + (high - low + 1) / 2;
            memcpy(&floor, &middle, 4);
            if (mass_from(floor) >= mass) low = middle;
            else high = middle - 1;
        }
        memcpy(&floor, &low, 4);
        return floor;
    }

    bool keeps(int32_t id, float floor) const {
        const int32_t *place = std::lower_bound(ids, ids + count, id);
        return place < ids + count && *place == id && weights[place - ids] >= floor;
    }

    int32_t draw(float floor, double uniform) const {
        double mass = 0;
        for (long i = 0; i < count; i++) mass += weights[i] >= floor ? weights[i] : 0;
        double left = uniform * mass;
        long chosen = 0;
        for (long i = 0; i < count && left >= 0; i++)
            if (weights[i] >= floor) left -= weights[chosen = i];
        return ids[chosen];
    }
};

float kth_largest(const float *values, long count, long k) {
    static thread_local Scratch scratch;
    if (k > 256) {  // A heap of k values takes several times as long as the rest of the row when k is large.
        float *all = scratch.floats(count);
        std::copy_n(values, count, all);
        std::nth_element(all, all + k - 1, all + count, std::greater<float>());
        return all[k - 1];
    }
    float *largest = scratch.floats(k);
    std::partial_sort_copy(values, values + count, largest, largest + k, std::greater<float>());
    return largest[k - 1];
}

// What a token is drawn from: the candidates from `floor` up, which weigh `mass` together.
struct Distribution {
    Candidates candidates;
    float floor, mass;
};

// Temperature, top-k, top-p and min-p, in that order. Tokens that tie with the last one kept are kept too.
Distribution filter(const float *logits, long vocabulary, float most, const Draw &draw, float *weights) {
    static thread_local Scratch id_scratch;
    float total = exponentiate(logits, vocabulary, most, 1 / draw.temperature, weights);
    if (draw.top_k > 0 && draw.top_k < vocabulary) {
        const float least = kth_largest(logits, vocabulary, draw.top_k);
        for (long id = 0; id < vocabulary; id++) weights[id] = logits[id] >= least ? weights[id] : 0;
        total = Candidates{nullptr, weights, vocabulary}.mass_from(0);
    }
    // All tokens below this weight together weigh less than top-p leaves out. Dropping them first shortens the search.
    const float negligible = std::min((1 - draw.top_p) * total / vocabulary, 1.0) / 2;
    Candidates candidates = {(int32_t *)id_scratch.floats(vocabulary), weights, 0};
    for (long id = 0; id < vocabulary; id++)
        if (weights[id] > negligible) {
            candidates.ids[candidates.count] = id;
            weights[candidates.count++] = weights[id];
        }
    std::fill_n(weights + candidates.count, LANES, 0.0f);
    const float floor = std::max(draw.top_p < 1 ? candidates.nucleus_floor(draw.top_p * total) : 0, (float)draw.min_p);
    return {candidates, floor, floor > 0 ? candidates.mass_from(floor) : total};
}

// The likeliest tokens with their logits, best first; among equals, the lower id.
void list_alternatives(const float *logits, long vocabulary, int count, Pick *picks) {
    int filled = 0;
    for (int32_t id = 0; id < vocabulary && count; id++) {
        if (filled == count && logits[id] <= picks[count - 1].logprob) continue;
        int place = filled < count ? filled++ : count - 1;
        for (; place > 0 && picks[place - 1].logprob < logits[id]; place--) picks[place] = picks[place - 1];
        picks[place] = {id, logits[id]};
    }
}

// The first index of the largest logit, or -1 if a logit is NaN or the largest is infinite.
int32_t likeliest(const float *logits, long vocabulary) {
    constexpr long BLOCK = 256;
    float most = MINUS_INFINITY;
    long best_block = 0;
    Mask has_nan = {};
    for (long block = 0; block < vocabulary; block += BLOCK) {
        Vec block_most = splat(MINUS_INFINITY);
        for (long i = block; i < std::min(block + BLOCK, vocabulary); i += LANES) {
            const Vec values = load_some(logits + i, vocabulary - i, MINUS_INFINITY);
            has_nan |= values != values;
            block_most = larger(values, block_most);
        }
        if (const float top = max_lanes(block_most); top > most) most = top, best_block = block;
    }
    if (!std::isfinite(most) || sum_lanes(select(has_nan, splat(1), Vec{}))) return -1;
    return std::find(logits + best_block, logits + vocabulary, most) - logits;
}

// The token is picked from `scores`. Logprobs are those of `logits`, the model's own, unless they are processed.
void sample_row(const float *logits, const float *scores, long vocabulary, const Draw &draw, Pick *picks) {
    static thread_local Scratch scratch;
    const int32_t best = likeliest(logits, vocabulary);
    int32_t token_id = scores == logits || best < 0 ? best : likeliest(scores, vocabulary);
    picks[0] = {token_id, 0};
    if (token_id < 0) return;
    float *weights = scratch.floats(vocabulary + LANES);
    if (draw.given_id >= 0) token_id = draw.given_id;
    else if (draw.temperature > 0) {
        const float most = scores[token_id];
        const auto [candidates, floor, mass] = filter(scores, vocabulary, most, draw, weights);
        token_id = candidates.draw(floor, draw.uniform);
        if (draw.is_processed && draw.num_alternatives >= 0) {
            picks[0] = {token_id, scores[token_id]};
            list_alternatives(scores, vocabulary, draw.num_alternatives, picks + 1);
            for (Pick *pick = picks; pick <= picks + (int)draw.num_alternatives; pick++) {
                const float logprob = (pick->logprob - most) * (float)(1 / draw.temperature) - std::log(mass);
                pick->logprob = candidates.keeps(pick->token_id, floor) ? logprob : MINUS_INFINITY;
            }
            return;
        }
    }
    picks[0] = {token_id, logits[token_id]};
    if (draw.num_alternatives < 0) return;
    list_alternatives(logits, vocabulary, draw.num_alternatives, picks + 1);
    const float most = logits[best], log_total = std::log(exponentiate(logits, vocabulary, most, 1, weights));
    for (int i = 0; i <= draw.num_alternatives; i++) picks[i].logprob = picks[i].logprob - most - log_total;
}

}  // namespace

int sample(const void *args, int rows) {
    const Sample &op = *(const Sample *)args;
    parallel_for(rows, [&](long row) {
        if (op.sampling_ranks[row] != op.rank) return;
        const Draw &draw = op.draws[row];
        const float *scores = row_of(draw.is_adjusted ? op.adjusted : op.logits, row);
        sample_row(row_of(op.logits, row), scores, op.vocabulary, draw, op.picks + row * op.picks_stride);
    });
    return STATUS_OK;
}
