// RMS norm and layer norm of one row. `out` may be `x`.
#pragma once
#include <cmath>

#include "runtime.h"
#include "simd.h"

inline void normalise(const Norm norm, const float *x, long width, float *out) {
    float mean = 0;
    if (norm.is_centred) {
        Vec total = {};
        for (long i = 0; i < width; i += LANES) total += load_some(x + i, width - i);
        mean = sum_lanes(total) / width;
    }
    Vec squares = {};
    for (long i = 0; i < width; i += LANES) {
        const Vec deviation = load_some(x + i, width - i, mean) - mean;
        squares = multiply_add(deviation, deviation, squares);
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares) / width + norm.epsilon);
    for (long i = 0; i < width; i += LANES) {
        const Vec scaled = (load_some(x + i, width - i) - mean) * scale * load_some(norm.weight + i, width - i);
        store_some(out + i, norm.bias ? scaled + load_some(norm.bias + i, width - i) : scaled, width - i);
    }
}
