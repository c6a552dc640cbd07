// Unaligned loads and stores. Include it after TM_AVX2_BEGIN.
#ifndef TORCHMASK_CPU_KERNELS_AVX2_H
#define TORCHMASK_CPU_KERNELS_AVX2_H

TM_INLINE __m128i load4(const void *from) {
  return _mm_cvtsi32_si128(*(const tm_i32 *)from);
}

TM_INLINE __m128i load8(const void *from) {
  return _mm_cvtsi64_si128(*(const tm_i64 *)from);
}

TM_INLINE __m128i load16(const void *from) {
  return _mm_loadu_si128(from);
}

TM_INLINE __m256i load32(const void *from) {
  return _mm256_loadu_si256(from);
}

TM_INLINE void store8(void *to, __m128i value) {
  *(tm_i64 *)to = _mm_cvtsi128_si64(value);
}

TM_INLINE void store16(void *to, __m128i value) {
  _mm_storeu_si128(to, value);
}

TM_INLINE void store32(void *to, __m256i value) {
  _mm256_storeu_si256(to, value);
}

// All ones in each lane of `width` bytes whose mask byte is clear.
TM_INLINE __m256i clear_lanes(const uint8_t *mask, int width) {
  const __m256i zero = _mm256_setzero_si256();
  switch (width) {
  case 1:
    return _mm256_cmpeq_epi8(load32(mask), zero);
  case 2:
    return _mm256_cmpeq_epi16(_mm256_cvtepu8_epi16(load16(mask)), zero);
  case 4:
    return _mm256_cmpeq_epi32(_mm256_cvtepu8_epi32(load8(mask)), zero);
  case 8:
    return _mm256_cmpeq_epi64(_mm256_cvtepu8_epi64(load4(mask)), zero);
  default: {
    const __m128i pair = _mm_cvtsi32_si128(*(const tm_u16 *)mask);
    return _mm256_cmpeq_epi64(_mm256_cvtepu8_epi64(_mm_unpacklo_epi8(pair, pair)), zero);
  }
  }
}

#endif
