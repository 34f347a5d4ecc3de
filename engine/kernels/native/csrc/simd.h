// Vectors of LANES floats. The build sets LANES, REGISTERS and BF16_DOT for the CPU.
//
// Every function here treats all lanes alike, and the build forbids the compiler to fuse or reorder float operations.
// So a value's bits never depend on which lane, tile, thread or rank computed it.
#pragma once
#include <cstdint>
#include <cstring>
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));

constexpr float MINUS_INFINITY = -__builtin_inff(), LOG2_E = 1.44269504f;

constexpr long ceil_div(long a, long b) { return (a + b - 1) / b; }
constexpr long round_up(long a, long b) { return ceil_div(a, b) * b; }

INLINE Vec splat(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return (Vec)(Words{} + bits);
}

INLINE Vec load(const void *from) {
    Vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(void *to, Vec v) { memcpy(to, &v, sizeof v); }

// The first `count` lanes from memory, and `fill` in the rest.
INLINE Vec load_some(const float *from, long count, float fill = 0) {
    if (count >= LANES) return load(from);
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_mask_loadu_ps(splat(fill), (1u << count) - 1, from);
#elif LANES == 8 && defined(__AVX2__)
    const Mask is_wanted = Mask{0, 1, 2, 3, 4, 5, 6, 7} < (int)count;
    return is_wanted ? (Vec)_mm256_maskload_ps(from, (__m256i)is_wanted) : splat(fill);
#else
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < count ? from[i] : fill;
    return load(lanes);
#endif
}

INLINE void store_some(float *to, Vec v, long count) {
    if (count >= LANES) return store(to, v);
#if LANES == 16 && defined(__AVX512F__)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#else
    float lanes[LANES];
    store(lanes, v);
    for (int i = 0; i < count; i++) to[i] = lanes[i];
#endif
}

// Call body(index, vector) for each vector of `values`. The last is filled up with `fill`.
template <class Body>
INLINE void each_vector(const float *values, long count, float fill, const Body &body) {
    long i = 0;
    for (; i + LANES <= count; i += LANES) body(i, load(values + i));
    if (i < count) body(i, load_some(values + i, count - i, fill));
}

INLINE Vec select(Mask mask, Vec yes, Vec no) { return mask ? yes : no; }
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, sum);
#elif LANES == 8 && defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, sum);
#elif LANES == 4 && defined(__aarch64__)
    return (Vec)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + sum;
#endif
}

// The same, for a sum that must stay in its register. Given the choice, GCC overwrites an input instead, and then runs
// out of registers in a tile: that costs a third of the speed.
INLINE Vec add_product(Vec a, Vec b, Vec sum) {
#if (LANES == 16 && defined(__AVX512F__)) || (LANES == 8 && defined(__AVX2__))
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return multiply_add(a, b, sum);
#endif
}

INLINE Vec low_halves(Vec pairs) { return (Vec)((Words)pairs << 16); }
INLINE Vec high_halves(Vec pairs) { return (Vec)((Words)pairs & 0xffff0000u); }

// sum + the dot product of the two bf16 values in each lane of a and b.
INLINE Vec dot_pairs(Vec a, Vec b, Vec sum) {
#if LANES == 16 && defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    return multiply_add(low_halves(a), low_halves(b), multiply_add(high_halves(a), high_halves(b), sum));
#endif
}

// Each lane's nearest bf16, ties to even.
INLINE void store_bf16(uint16_t *to, Vec v) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
#if LANES == 16 && defined(__AVX512BF16__)
    const Halves halves = (Halves)_mm512_cvtneps_pbh(v);
#else
    const Words bits = (Words)v, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const Halves halves = __builtin_convertvector(v != v ? Words{} + 0x7fc0 : rounded, Halves);
#endif
    memcpy(to, &halves, sizeof halves);
}

// Writes whole vectors: `to` needs room for them, and what follows `count` is zeros.
INLINE void store_bf16(uint16_t *to, const float *from, long count) {
    each_vector(from, count, 0, [&](long i, Vec v) { store_bf16(to + i, v); });
}

// to[0], to[2], to[4] and so on, from `count` values. The ones between are left alone: another thread may own them.
INLINE void store_spaced(uint16_t *to, const uint16_t *from, long count) {
    long i = 0;
#if LANES == 16 && defined(__AVX512BW__)
    for (; i + LANES <= count; i += LANES) {
        const __m512i spaced = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)(from + i)));
        _mm512_mask_storeu_epi16(to + 2 * i, 0x55555555, spaced);
    }
#endif
    for (; i < count; i++) to[2 * i] = from[i];
}

INLINE float sum_lanes(Vec v) {
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_reduce_add_ps(v);
#else
    float lanes[LANES];
    store(lanes, v);
    UNROLL for (int half = LANES / 2; half > 0; half /= 2)
        UNROLL for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    return lanes[0];
#endif
}

INLINE float max_lanes(Vec v) {
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_reduce_max_ps(v);
#else
    float most = v[0];
    UNROLL for (int i = 1; i < LANES; i++) most = v[i] > most ? v[i] : most;
    return most;
#endif
}

INLINE float max_of(const float *values, long count) {
    Vec most = splat(MINUS_INFINITY);
    long i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES)
        most = larger(larger(load(values + i), load(values + i + LANES)), most);
    each_vector(values + i, count - i, MINUS_INFINITY, [&](long, Vec v) { most = larger(v, most); });
    return max_lanes(most);
}

// Adding this (1.5 * 2^23, and an exponent's bias) rounds to an integer, and leaves that in the low bits.
constexpr float ROUNDER = 12582912.0f + 127;

// 2^(n + r) to about two ulps, from n + ROUNDER and an r within a half of zero.
INLINE Vec power_of_two(Vec shifted, Vec r) {
    Vec series = splat(0.00132647271f);  // The polynomial with the least relative error there.
    constexpr float rest[] = {0.00967151286f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.0f};
    UNROLL for (int i = 0; i < 5; i++) series = multiply_add(series, r, splat(rest[i]));
    return series * (Vec)((Words)shifted << 23);
}

// Below 1e-30 it is zero, which keeps slow denormals out of later products.
INLINE Vec exponential(Vec x) {
    const Vec clamped = select(x > 88.0f, splat(88.0f), x);
    const Vec shifted = multiply_add(clamped, splat(LOG2_E), splat(ROUNDER)), n = shifted - ROUNDER;
    // x - n ln 2, with ln 2 in two parts so that a large x loses nothing.
    const Vec rest = multiply_add(n, splat(-3.19461849e-5f), multiply_add(n, splat(-0.693115234375f), clamped));
    return select(x < -69.0f, Vec{}, power_of_two(shifted, rest * LOG2_E));
}

// limit * tanh(x / limit). Near zero, where 1 - e^-2u would cancel, it is tanh's series.
INLINE Vec soft_cap(Vec x, float limit) {
    const Vec u = x / limit, square = u * u, e = exponential(-2.0f * select(u < 0.0f, -u, u));
    const Vec far = (1.0f - e) / (1.0f + e);
    Vec series = splat(62.0f / 2835);
    constexpr float taylor[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f};
    UNROLL for (int i = 0; i < 4; i++) series = multiply_add(series, square, splat(taylor[i]));
    return select(square < 0.0625f, x * series, select(u < 0.0f, -far, far) * limit);
}

// Call put(index, vector) with e^((values - most) * scale), padded with zeros to whole vectors. Returns the sum.
// It is quicker than `exponential`, and each weight is still within two ulps of the largest, which is 1.
template <class Put>
INLINE float exponentiate(const float *values, long count, float most, float scale, const Put &put) {
    Vec total = {};
    each_vector(values, count, MINUS_INFINITY, [&](long i, Vec v) {
        const Vec power = (v - most) * (scale * LOG2_E), shifted = power + ROUNDER;
        const Vec weights = select(power < -100.0f, Vec{}, power_of_two(shifted, power - (shifted - ROUNDER)));
        put(i, weights);
        total += weights;
    });
    return sum_lanes(total);
}

INLINE float exponentiate(const float *values, long count, float most, float scale, float *out) {
    return exponentiate(values, count, most, scale, [=](long i, Vec weights) { store(out + i, weights); });
}
