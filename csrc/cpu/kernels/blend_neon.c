#include "scalar.h"

#ifdef __aarch64__
#include "neon.h"

enum { STEP_BYTES = 16 };

TM_INLINE void blend_step(char *out, const uint8_t *mask, const char *if_set, const char *if_clear,
                          int width, bool to_bool) {
  const uint8x16_t result = vbslq_u8(clear_lanes(mask, width), load16(if_clear), load16(if_set));
  vst1q_u8((uint8_t *)out, to_bool ? vminq_u8(result, vdupq_n_u8(1)) : result);
}

#define KERNELS tm_blend_neon
#include "blend_loops.h"
#endif
