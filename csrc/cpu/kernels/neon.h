// What the NEON kernels share.
#ifndef TORCHMASK_CPU_KERNELS_NEON_H
#define TORCHMASK_CPU_KERNELS_NEON_H

#include "../kernels.h"

#include <arm_neon.h>

TM_INLINE uint8x16_t load16(const void *from) {
  return vld1q_u8(from);
}

// All ones in each lane of `width` bytes whose mask byte is clear.
TM_INLINE uint8x16_t clear_lanes(const uint8_t *mask, int width) {
  if (width == 1) {
    return vceqzq_u8(load16(mask));
  }
  static const uint8_t BYTES[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  uint64_t few = 0;
  memcpy(&few, mask, 16 / (size_t)width);
  const uint8x16_t lane = vshlq_u8(load16(BYTES), vdupq_n_s8((int8_t)-tm_width_index(width)));
  return vceqzq_u8(vqtbl1q_u8(vreinterpretq_u8_u64(vdupq_n_u64(few)), lane));
}

#endif
