// AVX-512 with VBMI2, from Ice Lake and Zen 4 on, which compresses bytes and so rows of any size.
#include "sets.h"

#ifdef __x86_64__
#include <immintrin.h>

TM_TARGET_BEGIN(TM_AVX512_TARGET ",avx512vbmi2")

#include "avx512.h"

#define ROW_KINDS(X) X(1) X(2) X(3) X(7) X(15)

TM_INLINE int lanes_of(int kind) {
  return VECTOR_BYTES / (kind <= 2 ? kind : kind + 1);
}

// A bit at the start of every row of `bytes`.
#define STARTS(bytes) [bytes] = (UINT64_MAX / ((1 << (bytes)) - 1) >> 64 % (bytes))

// Each row's bit, once for each of its bytes.
TM_INLINE uint64_t byte_bits(uint64_t bits, tm_row row) {
  static const uint64_t ROW_STARTS[] = {STARTS(3),  STARTS(5),  STARTS(6),  STARTS(7),
                                        STARTS(9),  STARTS(10), STARTS(11), STARTS(12),
                                        STARTS(13), STARTS(14), STARTS(15)};
  return row.kind == 1 ? bits : _pdep_u64(bits, ROW_STARTS[row.bytes]) * first_bytes(row.bytes);
}

// The rows of a step do not fill a vector unless their size is a power of two.
TM_INLINE uint64_t bytes_of_step(tm_row row) {
  return first_bytes((int64_t)lanes_of(row.kind) * row.bytes);
}

TM_INLINE __m512i load_step(const char *from, tm_row row) {
  return row.kind <= 2 ? load64(from) : _mm512_maskz_loadu_epi8(bytes_of_step(row), from);
}

TM_INLINE void store_step(char *to, __m512i rows, tm_row row) {
  if (row.kind <= 2) {
    store64(to, rows);
  } else {
    _mm512_mask_storeu_epi8(to, bytes_of_step(row), rows);
  }
}

TM_INLINE void compress_step(char *packed, const char *spread, uint64_t bits, tm_row row) {
  const __m512i rows = load_step(spread, row);
  store_step(packed,
             row.kind == 2 ? _mm512_mask_compress_epi16(rows, (__mmask32)bits, rows)
                           : _mm512_mask_compress_epi8(rows, byte_bits(bits, row), rows),
             row);
}

TM_INLINE void expand_step(char *spread, const char *base, const char *packed, uint64_t bits,
                           tm_row row) {
  const __m512i rows = load_step(packed, row);
  // In place, a load would overlap the last step's masked store, and wait for it.
  if (row.kind > 2 && base == spread) {
    const uint64_t set = byte_bits(bits, row);
    _mm512_mask_storeu_epi8(spread, set, _mm512_mask_expand_epi8(rows, set, rows));
    return;
  }
  const __m512i old = load_step(base, row);
  store_step(spread,
             row.kind == 2 ? _mm512_mask_expand_epi16(old, (__mmask32)bits, rows)
                           : _mm512_mask_expand_epi8(old, byte_bits(bits, row), rows),
             row);
}

#include "../loops/select.h"

TM_TARGET_END

const tm_kernel_set tm_avx512_vbmi2 = {
    .name = "avx512_vbmi2",
    .needs = TM_AVX512_NEEDS | TM_HAS_VBMI2,
    .base = &tm_avx512,
    .table = {.select = SELECT_KERNELS},
};
#endif
