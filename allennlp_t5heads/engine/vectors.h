/* The compiler's vector types at this build's width, and the few operations that need intrinsics.
 * setup.py compiles the engine once for each instruction set. */
#pragma once

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32") for

/* A tile's sums stay in registers. With floats it is FLOAT_ROWS by four outputs, and with integers
 * TILE_ROWS by PANEL_VECTORS vectors. add_byte_products takes weights of up to BYTE_BITS. */
#if defined(KERNELS_avx512)
#include <immintrin.h>
#define QUADS 4
enum { FLOAT_ROWS = 6, TILE_ROWS = 6, PANEL_VECTORS = 4, BYTE_BITS = 8, BYTE_OFFSET = 128 };
#elif defined(KERNELS_avx2)
#include <immintrin.h>
#define QUADS 2
enum { FLOAT_ROWS = 3, TILE_ROWS = 6, PANEL_VECTORS = 2, BYTE_BITS = 7, BYTE_OFFSET = 64 };
#elif defined(KERNELS_neon)
#include <arm_neon.h>
#define QUADS 1
enum { FLOAT_ROWS = 6, TILE_ROWS = 5, PANEL_VECTORS = 4, BYTE_BITS = 8, BYTE_OFFSET = 0 };
#else
#define QUADS 1
enum { FLOAT_ROWS = 2, TILE_ROWS = 4, PANEL_VECTORS = 2, BYTE_BITS = 0, BYTE_OFFSET = 0 };
#endif

enum { LANES = 4 * QUADS, PANEL = PANEL_VECTORS * LANES };

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef float Quad __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef int16_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t LaneWords __attribute__((vector_size(2 * LANES)));
typedef uint8_t LaneBytes __attribute__((vector_size(LANES)));
typedef int8_t WordBytes __attribute__((vector_size(2 * LANES)));

/* Runs `call` with the constant N for `count`, so that the compiler unrolls each size of tile. */
#define TILE_OF(n, most, call)                                                                     \
    case n: {                                                                                      \
        enum { N = n < most ? n : most };                                                          \
        if (n <= most)                                                                             \
            call;                                                                                  \
    } break;
#define FOR_TILE(count, most, call)                                                                \
    switch ((count) < most ? (count) : most) {                                                     \
        TILE_OF(1, most, call)                                                                     \
        TILE_OF(2, most, call)                                                                     \
        TILE_OF(3, most, call)                                                                     \
        TILE_OF(4, most, call)                                                                     \
        TILE_OF(5, most, call)                                                                     \
        TILE_OF(6, most, call)                                                                     \
    }

INLINE Floats repeated(float value) {
    return value - (Floats){0};
}

INLINE Floats load(const float *from) {
    Floats values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE void store(float *to, Floats values) {
    memcpy(to, &values, sizeof values);
}

/* The first `count` values at most, and zeros after them. */
INLINE Floats load_some(const float *from, int64_t count) {
    if (count >= LANES)
        return load(from);
    float values[LANES] = {0};
    for (int64_t i = 0; i < count; i++)
        values[i] = from[i];
    return load(values);
}

INLINE void store_some(float *to, Floats values, int64_t count) {
    if (count >= LANES) {
        store(to, values);
        return;
    }
    float lanes[LANES];
    store(lanes, values);
    for (int64_t i = 0; i < count; i++)
        to[i] = lanes[i];
}

/* An array of entries holds float32, or bfloat16 if it is `narrow`. */
INLINE char *entry(const void *entries, int64_t index, int narrow) {
    return (char *)entries + index * (narrow ? 2 : 4);
}

INLINE Floats load_entries(const void *entries, int64_t index, int narrow) {
    if (!narrow)
        return load((const float *)entries + index);
    LaneWords halves;
    memcpy(&halves, entry(entries, index, 1), sizeof halves);
#if defined(KERNELS_avx512)
    return (Floats)((Bits)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#elif defined(KERNELS_avx2)
    return (Floats)((Bits)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
    return (Floats)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

INLINE Floats load_some_entries(const void *entries, int64_t index, int64_t count, int narrow) {
    float bytes[LANES] = {0};
    memcpy(bytes, entry(entries, index, narrow), (size_t)count * (narrow ? 2 : 4));
    return load_entries(bytes, 0, narrow);
}

INLINE void store_entry(void *entries, int64_t index, float value, int narrow) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (narrow)
        ((uint16_t *)entries)[index] = (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    else
        ((float *)entries)[index] = value;
}

/* sum + a * b. The compiler may not fuse these itself, as it could do so for only some tiles. */
INLINE Floats add_product(Floats sum, Floats a, Floats b) {
#if defined(KERNELS_avx512)
    return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)sum);
#elif defined(KERNELS_avx2)
    return (Floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)sum);
#elif defined(KERNELS_neon)
    return (Floats)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
#else
    return sum + a * b;
#endif
}

/* Adds to each lane the products of its two 16-bit integers. */
INLINE Ints add_word_products(Ints sum, Ints a, Ints b) {
#if defined(KERNELS_avx512)
    return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(KERNELS_avx2)
    return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(KERNELS_neon)
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sum +
           (Ints)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#else
    return sum + (a >> 16) * (b >> 16) +
           ((Ints)((Bits)a << 16) >> 16) * ((Ints)((Bits)b << 16) >> 16);
#endif
}

/* Adds to each lane the products of its four bytes. Weights lie BYTE_OFFSET above their values. */
INLINE Ints add_byte_products(Ints sum, Ints weights, Ints inputs) {
#if defined(KERNELS_avx512)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
#elif defined(KERNELS_avx2)
    __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs); /* 8 bits saturate */
    return sum + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#elif defined(KERNELS_neon)
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
#else
    (void)weights, (void)inputs; /* Here bytes are widened instead. */
    return sum;
#endif
}

/* The same four bytes in every lane. */
INLINE Ints load_repeated(const float *from) {
#if defined(KERNELS_avx2)
    return (Ints)_mm256_broadcast_ss(from); /* Unlike the one for integers, it is a pure load. */
#else
    int32_t lane;
    memcpy(&lane, from, sizeof lane);
    return lane + (Ints){0};
#endif
}

/* Two bytes for each lane, as 16-bit integers. */
INLINE Ints load_widened(const void *from) {
    WordBytes bytes;
    memcpy(&bytes, from, sizeof bytes);
#if defined(KERNELS_avx512)
    return (Ints)_mm512_cvtepi8_epi16((__m256i)bytes);
#elif defined(KERNELS_avx2)
    return (Ints)_mm256_cvtepi8_epi16((__m128i)bytes);
#else
    return (Ints) __builtin_convertvector(bytes, Words);
#endif
}

INLINE Floats pick(Ints where, Floats chosen, Floats otherwise) {
    return (Floats)((where & (Ints)chosen) | (~where & (Ints)otherwise));
}

/* `a`, if it is not a number. */
INLINE Floats larger(Floats a, Floats b) {
#if defined(KERNELS_avx512)
    return (Floats)_mm512_max_ps((__m512)b, (__m512)a);
#elif defined(KERNELS_avx2)
    return (Floats)_mm256_max_ps((__m256)b, (__m256)a);
#else
    return pick(a < b, b, a);
#endif
}

INLINE Floats magnitude(Floats values) {
    return (Floats)((Bits)values & 0x7FFFFFFF);
}

INLINE float largest_lane(Floats values) {
    float most = values[0];
    for (int i = 1; i < LANES; i++)
        most = values[i] > most ? values[i] : most;
    return most;
}

INLINE Quad folded(Floats values) {
    Quad quads[QUADS];
    memcpy(quads, &values, sizeof values);
    UNROLLED(int i = 1; i < QUADS; i++) quads[0] += quads[i];
    return quads[0];
}

INLINE float lane_sum(Floats values) {
    Quad quad = folded(values);
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

/* A list of f(lane, argument) for every lane. */
#define LANES_1(f, x, n) f(n, x), f((n + 1), x), f((n + 2), x), f((n + 3), x)
#define LANES_2(f, x, n) LANES_1(f, x, n), LANES_1(f, x, (n + 4))
#define LANES_4(f, x, n) LANES_2(f, x, n), LANES_2(f, x, (n + 8))
#define LANES_OF(quads, f, x) LANES_##quads(f, x, 0)
#define LANES_IN(quads, f, x) LANES_OF(quads, f, x)
#define EACH_LANE(f, x) LANES_IN(QUADS, f, x)

/* Each lane takes lane f(lane, x) of `a`, or from LANES on of `b`. */
#if defined(__clang__)
#define SHUFFLE(a, b, f, x) __builtin_shufflevector(a, b, EACH_LANE(f, x))
#else
#define SHUFFLE(a, b, f, x) __builtin_shuffle(a, b, (Ints){EACH_LANE(f, x)})
#endif
#define ACROSS(lane, gap) ((lane ^ gap) % LANES)
/* Half of each quad of both vectors: lane by lane in turns, or side by side. */
#define IN_TURNS(lane, half) (lane / 4 * 4 + 2 * half + lane % 4 / 2 + lane % 2 * LANES)
#define SIDE_BY_SIDE(lane, half) (lane / 4 * 4 + 2 * half + lane % 2 + lane % 4 / 2 * LANES)
#define LANE_NUMBERS ((Ints){EACH_LANE(ACROSS, 0)})

INLINE Floats paired(Floats a, Floats b) {
    return SHUFFLE(a, b, IN_TURNS, 0) + SHUFFLE(a, b, IN_TURNS, 1);
}

/* The sum of each of four vectors' lanes. */
INLINE Quad lane_sums(Floats first, Floats second, Floats third, Floats fourth) {
    Floats a = paired(first, second), b = paired(third, fourth);
    return folded(SHUFFLE(a, b, SIDE_BY_SIDE, 0) + SHUFFLE(a, b, SIDE_BY_SIDE, 1));
}

/* Adding this leaves a float's nearest integer in its last bits, with no cast that could trap. */
#define ROUNDER 12582912.0f

INLINE Ints nearest(Floats values) {
    return (Ints)((Bits)(values + ROUNDER) - (Bits)repeated(ROUNDER));
}

/* e^x to one part in ten million. Below e^-60 it is 0, so that no product turns denormal. */
INLINE Floats exponential(Floats x) {
    const Ints vanishes = x < -60.0f;
    x = -larger(-x, repeated(-60.0f));
    const Floats shifted = add_product(repeated(ROUNDER), x, repeated(1.44269504f));
    const Floats twos = shifted - ROUNDER;
    /* What is left after twos * ln 2, with ln 2 in two parts so that the first is exact. */
    x = add_product(add_product(x, twos, repeated(-0.693359375f)), twos, repeated(2.12194440e-4f));
    const float terms[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1, 1};
    Floats series = repeated(1 / 5040.f);
    UNROLLED(int i = 0; i < 7; i++) series = add_product(repeated(terms[i]), series, x);
    return (Floats)(~vanishes & (Ints)(series * (Floats)(((Bits)shifted + 127) << 23)));
}
