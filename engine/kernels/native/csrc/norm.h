// RMS norm and layer norm of one row. `out` may be `x`.
#pragma once
#include <cmath>

#include "runtime.h"
#include "simd.h"

inline float sum_of_squares(const float *x, long width, float mean = 0) {
    Vec squares = {};
    each_vector(x, width, mean, [&](long, Vec v) { squares = multiply_add(v - mean, v - mean, squares); });
    return sum_lanes(squares);
}

inline void normalise(const Norm norm, const float *x, long width, float *out) {
    float mean = 0;
    if (norm.is_centred) {
        Vec total = {};
        for (long i = 0; i < width; i += LANES) total += load_some(x + i, width - i);
        mean = sum_lanes(total) / width;
    }
    const float scale = 1 / std::sqrt(sum_of_squares(x, width, mean) / width + norm.epsilon);
    for (long i = 0; i < width; i += LANES) {
        const Vec scaled = (load_some(x + i, width - i) - mean) * scale * load_some(norm.weight + i, width - i);
        store_some(out + i, norm.bias ? scaled + load_some(norm.bias + i, width - i) : scaled, width - i);
    }
}
