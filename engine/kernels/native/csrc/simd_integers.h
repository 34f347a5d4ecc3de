// Vectors of integers, and conversions between them, floats and narrower types in memory.
#pragma once
#include "simd.h"

typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

INLINE Vec to_floats(Ints values) { return __builtin_convertvector(values, Vec); }

// For values within 2^22 of zero. Ties go to even.
INLINE Ints to_nearest(Vec values) { return (Ints)((Words)(values + 0x1.8p23f) - (Words)splat(0x1.8p23f)); }

INLINE int32_t max_lanes(Ints v) {
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_reduce_max_epi32((__m512i)v);
#else
    int32_t most = v[0];
    UNROLL for (int i = 1; i < LANES; i++) most = v[i] > most ? v[i] : most;
    return most;
#endif
}

// For values that fit in a byte.
INLINE void store_bytes(int8_t *to, Ints values) {
#if LANES == 16 && defined(__AVX512F__)
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)values));
#elif LANES == 8 && defined(__AVX2__)
    const __m256i both = (__m256i)values;
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
    _mm_storel_epi64((__m128i *)to, _mm_packs_epi16(shorts, shorts));
#else
    UNROLL for (int i = 0; i < LANES; i++) to[i] = values[i];
#endif
}

// Reorders each eight bytes to 0, 2, 4, 6, 1, 3, 5, 7.
template <int Count>
INLINE void put_even_bytes_first(int8_t *bytes) {
    typedef uint64_t Eights __attribute__((vector_size(16)));
    UNROLL for (int i = 0; i < Count; i += 16) {
        Eights eights;
        memcpy(&eights, bytes + i, 16);
        const Eights swapped_bytes = (eights ^ eights >> 8) & 0x0000ff000000ff00;
        eights ^= swapped_bytes ^ swapped_bytes << 8;
        const Eights swapped_pairs = (eights ^ eights >> 16) & 0xffff0000;
        eights ^= swapped_pairs ^ swapped_pairs << 16;
        memcpy(bytes + i, &eights, 16);
    }
}

// LANES values of a narrower type, one in each lane.
template <class Narrow>
INLINE Ints load_widened(const char *from) {
#if LANES == 16 && defined(__AVX512F__)
    if constexpr (sizeof(Narrow) == 1) return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
    return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
#elif LANES == 8 && defined(__AVX2__)
    if constexpr (sizeof(Narrow) == 1) return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
    return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
#else
    Ints wide;
    UNROLL for (int i = 0; i < LANES; i++) wide[i] = ((const Narrow *)from)[i];
    return wide;
#endif
}

INLINE Vec load_float16(const char *from) {
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
#elif LANES == 8 && defined(__F16C__)
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
#elif LANES == 4 && defined(__aarch64__)
    return (Vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t *)from)));
#else
    const Words bits = (Words)load_widened<uint16_t>(from);
    return (Vec)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
#endif
}
