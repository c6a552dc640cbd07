#include "scalar.h"

#ifdef __x86_64__
#include <immintrin.h>

TM_AVX2_BEGIN
#include "avx2.h"

enum { STEP_BYTES = 32 };

TM_INLINE void blend_step(char *out, const uint8_t *mask, const char *if_set, const char *if_clear,
                          int width, bool to_bool) {
  const __m256i result =
      _mm256_blendv_epi8(load32(if_set), load32(if_clear), clear_lanes(mask, width));
  store32(out, to_bool ? _mm256_min_epu8(result, _mm256_set1_epi8(1)) : result);
}

#define KERNELS tm_blend_avx2
#include "blend_loops.h"
TM_AVX2_END
#endif
