// Table shuffles only: pext, pdep and masked stores are slow on several AMD generations.
#include "scalar.h"
#include "shuffles.h"

#ifdef __x86_64__
#include <immintrin.h>

TM_AVX2_BEGIN
#include "avx2.h"

TM_INLINE uint64_t word_of(const uint8_t *mask) {
  const uint64_t low = (uint32_t)_mm256_movemask_epi8(clear_lanes(mask, 1));
  const uint64_t high = (uint32_t)_mm256_movemask_epi8(clear_lanes(mask + 32, 1));
  return ~(low | high << 32);
}

TM_INLINE int lanes_of(int width) {
  return width <= 4 ? 8 : width == 8 ? 4 : 1;
}

// Read as 32-bit indices, the byte shuffles for widths 1 and 2 serve widths 4 and 8.
TM_INLINE __m256i permutation(const tm_shuffles *table, unsigned bits, int width) {
  return _mm256_cvtepi8_epi32(load8(width == 4 ? table->width1[bits] : table->width2[bits]));
}

TM_INLINE void compress_step(char *packed, const char *spread, unsigned bits, int width) {
  const tm_shuffles *table = &tm_compress_shuffles;
  if (width == 1) {
    store8(packed, _mm_shuffle_epi8(load8(spread), load8(table->width1[bits])));
  } else if (width == 2) {
    store16(packed, _mm_shuffle_epi8(load16(spread), load16(table->width2[bits])));
  } else if (width <= 8) {
    store32(packed, _mm256_permutevar8x32_epi32(load32(spread), permutation(table, bits, width)));
  } else {
    store16(packed, load16(spread));
  }
}

TM_INLINE void expand_step(char *spread, const char *base, const char *packed, unsigned bits,
                           int width) {
  const tm_shuffles *table = &tm_expand_shuffles;
  if (width == 1) {
    const __m128i order = load8(table->width1[bits]);
    store8(spread, _mm_blendv_epi8(_mm_shuffle_epi8(load8(packed), order), load8(base), order));
  } else if (width == 2) {
    const __m128i order = load16(table->width2[bits]);
    store16(spread, _mm_blendv_epi8(_mm_shuffle_epi8(load16(packed), order), load16(base), order));
  } else if (width <= 8) {
    const __m256i order = permutation(table, bits, width);
    const __m256i moved = _mm256_permutevar8x32_epi32(load32(packed), order);
    store32(spread, _mm256_blendv_epi8(moved, load32(base), order));
  } else {
    tm_pick(spread, bits, packed, base, width);
  }
}

#define KERNELS tm_select_avx2
#include "select_loops.h"
TM_AVX2_END
#endif
