// What the two AVX-512 sets share. Each includes this where its instructions are allowed.
#ifndef TORCHMASK_CPU_ISA_AVX512_H
#define TORCHMASK_CPU_ISA_AVX512_H

#define VECTOR_BYTES 64

TM_INLINE __m512i load64(const void *from) {
  return _mm512_loadu_si512(from);
}

TM_INLINE void store64(void *to, __m512i value) {
  _mm512_storeu_si512(to, value);
}

// A mask of the first `n` bytes, which are fewer than 64.
TM_INLINE uint64_t first_bytes(int64_t n) {
  return (UINT64_C(1) << n) - 1;
}

TM_INLINE uint64_t word_of(const uint8_t *mask) {
  const __m512i bytes = load64(mask);
  return _mm512_test_epi8_mask(bytes, bytes);
}

#endif
