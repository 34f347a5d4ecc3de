// Choosing each token's experts, and mixing what they give.
#include <algorithm>

#include "runtime.h"
#include "simd.h"

int route(const void *args, int rows) {
    const Route &op = *(const Route *)args;
    const long count = op.routes.count;
    parallel_rows(rows, [&](int row) {
        static thread_local Scratch scratch;
        const float *scores = row_of(op.scores, row);
        float *shares = scratch.floats(op.num_experts + LANES), *weights = op.routes.weights + row * count;
        int32_t *experts = op.routes.experts + row * count;
        const float total = exponentiate(scores, op.num_experts, max_of(scores, op.num_experts), 1, shares);
        float chosen = 0;
        for (int i = 0; i < count; i++) {
            int best = -1;  // Even among NaNs, this finds an expert that exists.
            for (int expert = 0; expert < op.num_experts; expert++)
                if ((best < 0 || scores[expert] > scores[best]) && !std::count(experts, experts + i, expert))
                    best = expert;
            experts[i] = best;
            chosen += shares[best];
        }
        for (int i = 0; i < count; i++) weights[i] = shares[experts[i]] / (op.normalises ? chosen : total);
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
