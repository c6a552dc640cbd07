#include "../../half.h"
#include "scalar.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>

TM_AVX2_BEGIN
#include "avx2.h"

#define VECTOR_BYTES 32

typedef uint8_t byte_lanes __attribute__((vector_size(VECTOR_BYTES)));

TM_INLINE int64_t sum_bytes(byte_lanes vector) {
  const __m256i sums = _mm256_sad_epu8((__m256i)vector, _mm256_setzero_si256());
  return sums[0] + sums[1] + sums[2] + sums[3];
}

TM_INLINE int64_t widen_float16(char *to, const char *from, int64_t n) {
  int64_t i = 0;
  for (; i + 8 <= n; i += 8) {
    store32(to + 4 * i, _mm256_castps_si256(_mm256_cvtph_ps(load16(from + 2 * i))));
  }
  return i;
}

#define KERNELS tm_reduce_avx2
#include "reduce_loops.h"
TM_AVX2_END
#endif
