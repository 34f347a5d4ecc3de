// Choosing each token's experts, and mixing what they give.
#include <algorithm>

#include "runtime.h"
#include "simd.h"

namespace {

// The places of the `count` largest values, largest first. Even among NaNs, they are distinct places that exist.
void find_best(const float *values, int num_values, int count, int32_t *best) {
    for (int next = 0, size = 0; next < num_values; next++) {
        if (size == count && !(values[next] > values[best[count - 1]])) continue;
        int place = size < count ? size++ : count - 1;
        for (; place && values[next] > values[best[place - 1]]; place--) best[place] = best[place - 1];
        best[place] = next;
    }
}

void leave_out_groups(const Route &op, float *merits) {
    static thread_local Scratch scratch;
    const int size = op.num_experts / op.num_groups;
    float *totals = scratch.floats(2 * op.num_groups);
    int32_t *order = (int32_t *)totals + op.num_groups, pair[2];
    for (int group = 0; group < op.num_groups; group++) {
        const float *own = merits + group * size;
        find_best(own, size, 2, pair);
        totals[group] = own[pair[0]] + own[pair[1]];
    }
    find_best(totals, op.num_groups, op.num_groups, order);
    for (int i = op.groups_per_token; i < op.num_groups; i++) std::fill_n(merits + order[i] * size, size, MINUS_INFINITY);
}

}  // namespace

int route(const void *args, int rows) {
    const Route &op = *(const Route *)args;
    const long count = op.routes.count, size = op.num_experts;
    parallel_rows(rows, [&](int row) {
        static thread_local Scratch scratch;
        const float *scores = row_of(op.scores, row);
        float *shares = scratch.floats(2 * size + LANES), *merits = shares + size + LANES, total = 1;
        float *weights = op.routes.weights + row * count;
        int32_t *experts = op.routes.experts + row * count;
        if (op.uses_sigmoid)
            each_vector(scores, size, 0, [&](long i, Vec v) { store(shares + i, 1.0f / (1.0f + exponential(-v))); });
        else total = exponentiate(scores, size, max_of(scores, size), 1, shares);
        for (int i = 0; i < size; i++) merits[i] = (op.uses_sigmoid ? shares : scores)[i] + (op.bias ? op.bias[i] : 0);
        if (op.groups_per_token < op.num_groups) leave_out_groups(op, merits);
        find_best(merits, size, count, experts);
        if (op.normalises) {
            total = 1e-20f;
            for (int i = 0; i < count; i++) total += shares[experts[i]];
        }
        for (int i = 0; i < count; i++)
            weights[i] = shares[experts[i]] / total * op.scale * (op.scales ? op.scales[experts[i]] : 1);
    });
    return STATUS_OK;
}

int mix_routes(const void *args, int rows) {
    const MixRoutes &op = *(const MixRoutes *)args;
    parallel_rows(rows, [&](long row) {
        float *out = row_of(op.out, row);
        for (long route = row * op.routes.count; route < (row + 1) * op.routes.count; route++) {
            const float *x = row_of(op.x, route), weight = op.routes.weights[route];
            for (int i = 0; i < op.width; i++) out[i] += weight * x[i];
        }
    });
    return STATUS_OK;
}
