// Included before the core's sources, this runs the AVX-512 sets on any processor with AVX2.
// SIMDe provides the instructions, but for those that it lacks, which are written out here.
#ifndef TORCHMASK_TEST_EMULATED_AVX512_H
#define TORCHMASK_TEST_EMULATED_AVX512_H

#include "cpu/isa/sets.h"

#include <immintrin.h>

#undef TM_TARGET_BEGIN
#undef TM_TARGET_END
#define TM_TARGET_BEGIN(features) // the command line allows AVX2, and nothing later
#define TM_TARGET_END
#define tm_processor_features() (TM_AVX512_NEEDS | TM_HAS_VBMI2)

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// The names are Intel's.
// NOLINTBEGIN(bugprone-reserved-identifier)

#define SIXTEEN(type) type __attribute__((vector_size(16 * sizeof(type))))
#define CONVERT(vector, from, to) __builtin_convertvector((SIXTEEN(from))(vector), SIXTEEN(to))

#define _mm512_cvtepi32_epi16(vector) ((__m256i)CONVERT(vector, uint32_t, uint16_t))
#define _mm512_cvtepi32_epi8(vector) ((__m128i)CONVERT(vector, uint32_t, uint8_t))
#define _mm512_cvtepi32_ps(vector) ((__m512)CONVERT(vector, int32_t, float))
#define _mm512_cvtps_pd(vector)                                                                    \
  ((__m512d) __builtin_convertvector(vector, double __attribute__((vector_size(64)))))
#define _mm512_cvtepu16_epi32(vector) ((__m512i)CONVERT(vector, uint16_t, uint32_t))
#define _mm512_cvtepu8_epi32(vector) ((__m512i)CONVERT(vector, uint8_t, uint32_t))
#define _mm_test_epi8_mask(a, b)                                                                   \
  ((__mmask16)~_mm_movemask_epi8(_mm_cmpeq_epi8((a) & (b), (__m128i){0})))

typedef union {
  __m512 whole;
  __m256 half[2];
} emulated_floats;

static inline __m512 emulated_widen(__m256i halves) {
  return (emulated_floats){.half = {_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 0)),
                                    _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))}}
      .whole;
}

static inline int64_t emulated_sum(__m512i lanes) {
  return lanes[0] + lanes[1] + lanes[2] + lanes[3] + lanes[4] + lanes[5] + lanes[6] + lanes[7];
}

#undef _mm512_extractf32x8_ps
#define _mm512_extractf32x8_ps(vector, which) ((emulated_floats){vector}.half[which])
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(vector, rounding)                                                          \
  _mm256_set_m128i(_mm256_cvtps_ph((emulated_floats){vector}.half[1], rounding),                   \
                   _mm256_cvtps_ph((emulated_floats){vector}.half[0], rounding))
#define _mm512_cvtph_ps emulated_widen
#define _mm512_reduce_add_epi64 emulated_sum

// Goes through the set lanes, moving each to or from the next packed one.
static inline __m512i emulated_move(__m512i old, uint64_t set, __m512i from, int width,
                                    bool packs) {
  for (int lane = 0, packed = 0; lane < 64 / width; lane++) {
    if (set >> lane & 1) {
      memcpy((char *)&old + (packs ? packed : lane) * width,
             (char *)&from + (packs ? lane : packed) * width, (size_t)width);
      packed++;
    }
  }
  return old;
}

static inline void emulated_copy(void *to, uint64_t set, const void *from) {
  for (; set; set &= set - 1) {
    ((char *)to)[__builtin_ctzll(set)] = ((const char *)from)[__builtin_ctzll(set)];
  }
}

static inline __m512i emulated_load(uint64_t set, const void *from) {
  __m512i loaded = {0};
  emulated_copy(&loaded, set, from);
  return loaded;
}

#define _mm512_mask_compress_epi8(old, set, from) emulated_move(old, set, from, 1, true)
#define _mm512_mask_compress_epi16(old, set, from) emulated_move(old, set, from, 2, true)
#define _mm512_mask_expand_epi8(old, set, from) emulated_move(old, set, from, 1, false)
#define _mm512_mask_expand_epi16(old, set, from) emulated_move(old, set, from, 2, false)
#define _mm512_mask_expand_epi32(old, set, from) emulated_move(old, set, from, 4, false)
#define _mm512_mask_expand_epi64(old, set, from) emulated_move(old, set, from, 8, false)
#define _mm512_maskz_loadu_epi8 emulated_load
#define _mm512_mask_storeu_epi8(to, set, from) emulated_copy(to, set, (__m512i[]){from})

// NOLINTEND(bugprone-reserved-identifier)

#endif
