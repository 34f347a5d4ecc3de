// The inner loop of attention over an int8 cache: a few rows of inputs times a few vectors of int8 pairs.
//
// On x86 the inputs are int16 and the sums are exact integers. Elsewhere both are floats, summed in order of depth.
// Either way, an input of zero changes no bit of a sum.
#pragma once
#include "tile.h"

#if (LANES == 16 && defined(__AVX512BW__)) || (LANES == 8 && defined(__AVX2__))
struct PairDot {
    typedef int16_t Input;
    typedef Mask Sum;
    typedef Mask Pairs;
    static constexpr int HELD = REGISTERS >= 32 ? 4 : 2;  // vectors of pairs in registers at a time

    static INLINE Pairs load_codes(const int16_t *from) {
#if LANES == 16
        return (Mask)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
#else
        return (Mask)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
#endif
    }

    static INLINE Pairs splat_inputs(const Input *pair) { return Mask{} + *(const int32_t *)pair; }

    // The assembly keeps each sum in its register, for the reason given at `add_product`.
    static INLINE Sum add(Pairs inputs, Pairs codes, Sum sum) {
#if LANES == 16 && defined(__AVX512VNNI__)
        asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(codes));
#elif LANES == 8 && defined(__AVXVNNI__)
        asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(inputs), "x"(codes));
#else
        Mask products;
        asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(inputs), "v"(codes));
#endif
        return sum;
    }
};
#else
struct PairDot {
    typedef float Input;
    typedef Vec Sum;
    struct Pairs { Vec first, second; };
    static constexpr int HELD = REGISTERS >= 32 ? 2 : 1;

    static INLINE Pairs load_codes(const int16_t *from) {
        int16_t pairs __attribute__((vector_size(2 * LANES)));
        memcpy(&pairs, from, sizeof pairs);
        const Mask wide = __builtin_convertvector(pairs, Mask), first = (Mask)((Words)wide << 24) >> 24;
        return {__builtin_convertvector(first, Vec), __builtin_convertvector(wide >> 8, Vec)};
    }

    static INLINE Pairs splat_inputs(const Input *pair) { return {splat(pair[0]), splat(pair[1])}; }

    static INLINE Sum add(Pairs inputs, Pairs codes, Sum sum) {
        return add_product(inputs.second, codes.second, add_product(inputs.first, codes.first, sum));
    }
};
#endif

template <int Rows, int Vectors>
struct PairTile {
    PairDot::Sum sums[Rows][Vectors] = {};

    // sums[row][v] += the dot products of the two inputs at x + row * x_stride with each pair at columns[v] + offset.
    INLINE void add(const PairDot::Input *x, long x_stride, const int16_t *const (&columns)[Vectors], long offset) {
        constexpr int HELD = PairDot::HELD;
        UNROLL for (int first = 0; first < Vectors; first += HELD) {
            if (first) asm volatile("" ::: "memory");  // Reload the inputs, since keeping them would spill the sums.
            PairDot::Pairs codes[HELD];
            UNROLL for (int v = 0; v < HELD; v++) codes[v] = PairDot::load_codes(columns[first + v] + offset);
            UNROLL for (int row = 0; row < Rows; row++) {
                const PairDot::Pairs inputs = PairDot::splat_inputs(x + row * x_stride);
                UNROLL for (int v = 0; v < HELD; v++)
                    sums[row][first + v] = PairDot::add(inputs, codes[v], sums[row][first + v]);
            }
        }
    }

    INLINE Vec sum(int row, int v) const { return __builtin_convertvector(sums[row][v], Vec); }
};
