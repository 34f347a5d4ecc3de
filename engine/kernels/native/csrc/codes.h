// Reading a quantised Matrix: the scales and zeros of a group, and what the codes in a word stand for.
// abi.h has the layout.
#pragma once
#include "simd_integers.h"
#include "strips.h"

// One group of one strip. `v` counts the strip's vectors of columns.
struct Group {
    const Quantization &format;
    const char *start;

    Group(const Quantization &of, const char *at) : format(of), start(at) {}
    Group(const Matrix &matrix, long strip)
        : Group(matrix.quantization, (const char *)matrix.words + strip * matrix.quantization.strip_bytes) {}

    INLINE void advance() { start += format.group_bytes; }
    INLINE const uint32_t *words() const { return (const uint32_t *)(start + format.header_bytes); }

    template <int Count>
    INLINE void load_scales(int first, Vec (&scales)[Count]) const {
        const char *halves = start + 2 * LANES * first;
        if (format.scale_type == SCALE_FLOAT16) {
            UNROLL for (int v = 0; v < Count; v++) scales[v] = load_float16(halves + 2 * LANES * v);
        } else if (format.scale_type == SCALE_BFLOAT16) {
            UNROLL for (int v = 0; v < Count; v++)
                scales[v] = low_halves((Vec)load_widened<uint16_t>(halves + 2 * LANES * v));
        } else {
            UNROLL for (int v = 0; v < Count; v++) scales[v] = load(start + 4 * LANES * (first + v));
        }
    }

    INLINE Ints zeros(int v) const {
        return format.has_zeros ? load_widened<int8_t>(start + format.header_bytes - STRIP_WIDTH + LANES * v) : Ints{};
    }
};

// Every code has `value`, the float that the `nth` code of each word stands for. A code that is a small integer times
// UNIT also has `bytes`: four such integers a word, each plus OFFSET so that none is negative. With eight codes a word,
// part 0 has the even depths and part 1 the odd.
struct Int8Code {
    static constexpr int PER_WORD = 4, OFFSET = 128;
    static constexpr float UNIT = 1;
    static INLINE Words bytes(Words words, int) { return words; }
    static INLINE Vec value(Words words, int nth) { return to_floats((Ints)(words >> 8 * nth & 255) - OFFSET); }
};

struct Int4Code {
    static constexpr int PER_WORD = 8, OFFSET = 8;
    static constexpr float UNIT = 1;
    static INLINE Words bytes(Words words, int part) { return words >> 4 * part & 0x0f0f0f0f; }
    static INLINE Vec value(Words words, int nth) { return to_floats((Ints)(words >> 4 * nth & 15) - OFFSET); }
};

struct E2m1Code {
    static constexpr int PER_WORD = 8, OFFSET = 12;
    static constexpr float UNIT = 0.5f;

    static INLINE Words bytes(Words words, int part) {
        const Words nibbles = Int4Code::bytes(words, part);
        alignas(16) static constexpr uint8_t TABLE[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#if LANES == 16 && defined(__AVX512BW__)
        return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(*(const __m128i *)TABLE), (__m512i)nibbles);
#elif LANES == 8 && defined(__AVX2__)
        return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(*(const __m128i *)TABLE), (__m256i)nibbles);
#elif LANES == 4 && defined(__aarch64__)
        return (Words)vqtbl1q_u8(vld1q_u8(TABLE), (uint8x16_t)nibbles);
#else
        // The table's steps double after 4, and again after 6. No byte's arithmetic carries into the next.
        constexpr uint32_t ONES = 0x01010101;
        const Words index = nibbles & 7 * ONES, is_large = index >> 2 & ONES, is_last = (index + ONES) >> 3 & ONES;
        const Words size = index + (index & (is_large | is_large << 1)) + 2 * is_last, sign = nibbles & 8 * ONES;
        return TABLE[0] * ONES + size - 2 * (size & (2 * sign - (sign >> 3)));
#endif
    }

    static INLINE Vec value(Words words, int nth) {
        return to_floats((Ints)(bytes(words, nth % 2) >> nth / 2 * 8 & 255) - OFFSET) * UNIT;
    }
};

struct E4m3Code {
    static constexpr int PER_WORD = 4;

    static INLINE Vec value(Words words, int nth) {
        const Words code = words << (24 - 8 * nth);
        const Vec as_normal = (Vec)((code >> 4 & 0x07f00000) + (120 << 23));
        const Vec as_subnormal = multiply_add(as_normal, splat(2), splat(-0x1p-6f));  // the smaller, where it applies
        return (Vec)((Words)(as_subnormal < as_normal ? as_subnormal : as_normal) | (code & 0x80000000));
    }

    // `value` for codes 2 * nth and 2 * nth + 1. Moved into place, a code's bits are the float16 of 1/256 of its value.
    static INLINE void two_values(Words words, int nth, Vec &first, Vec &second) {
#if LANES == 16 && defined(__AVX512BW__)
        const Words order = (Words)_mm512_set4_epi32(0x0d800980, 0x05800180, 0x0c800880, 0x04800080) + nth * 0x02000200;
        const __m512i by_depth = _mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0),
                                                          _mm512_shuffle_epi8((__m512i)words, (__m512i)order));
        const __m512i halves = (__m512i)((Shorts)by_depth >> 1 & ~0x4000);
        first = _mm512_cvtph_ps(_mm512_castsi512_si256(halves)) * 256;
        second = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1)) * 256;
#elif LANES == 8 && defined(__AVX2__) && defined(__F16C__)
        const __m128i picks = _mm_set_epi32(0x0d800980, 0x05800180, 0x0c800880, 0x04800080);
        const Words order = (Words)_mm256_broadcastsi128_si256(picks) + nth * 0x02000200;
        const __m256i by_depth = _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)words, (__m256i)order), 0xd8);
        const __m256i halves = (__m256i)((Shorts)by_depth >> 1 & ~0x4000);
        first = _mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * 256;
        second = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * 256;
#else
        first = value(words, 2 * nth), second = value(words, 2 * nth + 1);
#endif
    }

    // Codes 2 * nth and 2 * nth + 1 of each word as a pair of bf16 values, which hold them exactly.
    static INLINE Vec pair(Words words, int nth) {
#if LANES == 16 && defined(__AVX512BW__)
        const __m512i order = _mm512_set4_epi32(0x0d0d0c0c, 0x09090808, 0x05050404, 0x01010000);
        const __m512i subnormals = _mm512_set4_epi32(0x3c603c40, 0x3c203c00, 0x3bc03b80, 0x3b000000);
        const __m512i twice = _mm512_shuffle_epi8((__m512i)words, (__m512i)((Words)order + nth * 0x02020202));
        const Shorts as_normal = ((Shorts)twice >> 4 & 0x07f0) + (120 << 7);
        const __mmask32 is_subnormal = _mm512_testn_epi16_mask(twice, _mm512_set1_epi16(0x78));
        const Words sizes = (Words)_mm512_mask_permutexvar_epi16((__m512i)as_normal, is_subnormal, twice, subnormals);
        return (Vec)(sizes | ((Words)twice & 0x80008000));
#else
        return (Vec)((Words)value(words, 2 * nth) >> 16 | (Words)value(words, 2 * nth + 1));
#endif
    }
};

// Call `body` with a value of the matrix's type of code.
template <class Body>
INLINE void with_code(const Matrix &matrix, const Body &body) {
    switch (matrix.quantization.code) {
        case CODE_INT8: return body(Int8Code{});
        case CODE_E4M3: return body(E4m3Code{});
        case CODE_INT4: return body(Int4Code{});
        case CODE_E2M1: return body(E2m1Code{});
    }
}
