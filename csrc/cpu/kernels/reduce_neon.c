#include "../../half.h"
#include "scalar.h"

#ifdef __aarch64__
#include "neon.h"

#include <math.h>

#define VECTOR_BYTES 16

TM_INLINE int64_t sum_bytes(uint8x16_t vector) {
  return vaddlvq_u8(vector);
}

TM_INLINE int64_t widen_float16(char *to, const char *from, int64_t n) {
  int64_t i = 0;
  for (; i + 4 <= n; i += 4) {
    const float16x4_t halves = vreinterpret_f16_u8(vld1_u8((const uint8_t *)from + 2 * i));
    vst1q_u8((uint8_t *)to + 4 * i, vreinterpretq_u8_f32(vcvt_f32_f16(halves)));
  }
  return i;
}

#define KERNELS tm_reduce_neon
#include "reduce_loops.h"
#endif
