// Dot products of the four bytes in each lane: stored codes times int8 inputs. The sums are exact in every form.
#pragma once
#include "codes.h"

#if (LANES == 16 && defined(__AVX512VNNI__)) || (LANES == 8 && defined(__AVXVNNI__))
constexpr bool HAS_BYTE_DOT = true, TAKES_UNSIGNED_BYTES = true;
#elif LANES == 4 && defined(__ARM_FEATURE_DOTPROD)
constexpr bool HAS_BYTE_DOT = true, TAKES_UNSIGNED_BYTES = false;
#else
constexpr bool HAS_BYTE_DOT = false, TAKES_UNSIGNED_BYTES = false;
#endif

// The sums of neighbouring products, in 16 bits. They fit because inputs stop at 127, and `codes` are signed bytes.
template <bool MAY_BE_NEGATIVE>
INLINE Shorts multiply_pairs(Words codes, Words inputs) {
#if LANES == 16 && defined(__AVX512BW__)
    const __m512i w = (__m512i)codes, x = (__m512i)inputs;
    if (!MAY_BE_NEGATIVE) return (Shorts)_mm512_maddubs_epi16(w, x);
    const __m512i signed_x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x);
    return (Shorts)_mm512_maddubs_epi16(_mm512_abs_epi8(w), signed_x);
#elif LANES == 8 && defined(__AVX2__)
    const __m256i w = (__m256i)codes, x = (__m256i)inputs;
    if (!MAY_BE_NEGATIVE) return (Shorts)_mm256_maddubs_epi16(w, x);
    return (Shorts)_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
#else
    const auto even = [](Words bytes) { return (Shorts)(bytes << 8) >> 8; };
    return even(codes) * even(inputs) + ((Shorts)codes >> 8) * ((Shorts)inputs >> 8);
#endif
}

// The sum of the two 16-bit values in each lane.
INLINE Ints add_halves(Shorts pairs) {
#if LANES == 16 && defined(__AVX512BW__)
    return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
#elif LANES == 8 && defined(__AVX2__)
    return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
#elif LANES == 4 && defined(__aarch64__)
    return (Ints)vpaddlq_s16((int16x8_t)pairs);
#else
    return ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16);
#endif
}

// How this CPU sums the products of one code over a block of inputs.
template <class Code>
struct ByteDot {
    static constexpr bool IS_SIGNED = Code::OFFSET == 128 && !TAKES_UNSIGNED_BYTES;
    // What `unpack` leaves added to each code.
    static constexpr int OFFSET = IS_SIGNED ? 0 : Code::OFFSET;
    // Without a dot product instruction, small codes are summed in 16 bits until the end of a block.
    static constexpr bool SUMS_HALVES = !HAS_BYTE_DOT && Code::PER_WORD == 8;
    // The longest block in which those sums cannot overflow. Each takes half of the products.
    static constexpr int MAX_BLOCK = SUMS_HALVES && 2 * OFFSET * 127 * (INPUT_BLOCK / 2) > INT16_MAX ? 16 : INPUT_BLOCK;

    static INLINE Words unpack(const uint32_t *words, int part) {
        return Code::bytes((Words)load(words), part) ^ (IS_SIGNED ? 0x80808080 : 0);
    }

    // The assembly keeps each sum in its register, for the reason given at `add_product`.
    static INLINE Ints add(Words codes, Words inputs, Ints sum) {
#if LANES == 16 && defined(__AVX512VNNI__)
        asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(inputs));
#elif LANES == 8 && defined(__AVXVNNI__)
        asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(inputs));
#elif LANES == 4 && defined(__ARM_FEATURE_DOTPROD)
        sum = (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)inputs);
#elif (LANES == 16 && defined(__AVX512BW__)) || (LANES == 8 && defined(__AVX2__))
        const Shorts pairs = multiply_pairs<IS_SIGNED>(codes, inputs);
        if (SUMS_HALVES) asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(pairs));
        else asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(add_halves(pairs)));
#else
        const Shorts pairs = multiply_pairs<IS_SIGNED>(codes, inputs);
        sum = SUMS_HALVES ? (Ints)((Shorts)sum + pairs) : sum + add_halves(pairs);
#endif
        return sum;
    }
};
