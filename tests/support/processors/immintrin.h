/* The AVX-512 intrinsics that the engine uses, in plain C, for a processor that lacks them. */
#include <math.h>
#include <stdint.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef int16_t Signed16 __attribute__((vector_size(64)));
typedef int8_t Signed8 __attribute__((vector_size(64)));
typedef uint8_t Unsigned8 __attribute__((vector_size(64)));

static inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    for (int i = 0; i < 16; i++)
        c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}

static inline __m512 _mm512_max_ps(__m512 a, __m512 b) {
    for (int i = 0; i < 16; i++)
        b[i] = a[i] > b[i] ? a[i] : b[i];
    return b;
}

static inline __m512i _mm512_cvtepu16_epi32(__m256i a) {
    return __builtin_convertvector(a, __m512i);
}

static inline __m512i _mm512_cvtepi8_epi16(__m256i a) {
    typedef int8_t Half __attribute__((vector_size(32)));
    return (__m512i) __builtin_convertvector((Half)a, Signed16);
}

static inline __m512i _mm512_dpwssd_epi32(__m512i sum, __m512i a, __m512i b) {
    for (int i = 0; i < 32; i++)
        sum[i / 2] += ((Signed16)a)[i] * ((Signed16)b)[i];
    return sum;
}

static inline __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
    for (int i = 0; i < 64; i++)
        sum[i / 4] += ((Unsigned8)a)[i] * ((Signed8)b)[i];
    return sum;
}
