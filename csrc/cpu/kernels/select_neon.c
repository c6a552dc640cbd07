#include "scalar.h"
#include "shuffles.h"

#ifdef __aarch64__
#include "neon.h"

TM_INLINE uint64_t word_of(const uint8_t *mask) {
  const uint8x16_t weights = vreinterpretq_u8_u64(vdupq_n_u64(UINT64_C(0x8040201008040201)));
  uint8x16_t parts[4];
  for (ptrdiff_t i = 0; i < 4; i++) {
    parts[i] = vbicq_u8(weights, clear_lanes(mask + 16 * i, 1));
  }
  const uint8x16_t nibbles =
      vpaddq_u8(vpaddq_u8(parts[0], parts[1]), vpaddq_u8(parts[2], parts[3]));
  return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(nibbles, nibbles)), 0);
}

TM_INLINE int lanes_of(int width) {
  return width == 1 ? 8 : 16 / width;
}

TM_INLINE uint8x16_t shuffle(const tm_shuffles *table, unsigned bits, int width) {
  return load16(width == 2   ? table->width2[bits]
                : width == 4 ? table->width4[bits]
                             : table->width8[bits]);
}

TM_INLINE void compress_step(char *packed, const char *spread, unsigned bits, int width) {
  uint8_t *to = (uint8_t *)packed;
  if (width == 1) {
    const uint8x8_t order = vld1_u8(tm_compress_shuffles.width1[bits]);
    vst1_u8(to, vtbl1_u8(vld1_u8((const uint8_t *)spread), order));
  } else if (width <= 8) {
    vst1q_u8(to, vqtbl1q_u8(load16(spread), shuffle(&tm_compress_shuffles, bits, width)));
  } else {
    vst1q_u8(to, load16(spread));
  }
}

// tbx leaves the base in every byte whose index is out of range.
TM_INLINE void expand_step(char *spread, const char *base, const char *packed, unsigned bits,
                           int width) {
  uint8_t *to = (uint8_t *)spread;
  if (width == 1) {
    const uint8x8_t order = vld1_u8(tm_expand_shuffles.width1[bits]);
    vst1_u8(to, vtbx1_u8(vld1_u8((const uint8_t *)base), vld1_u8((const uint8_t *)packed), order));
  } else if (width <= 8) {
    vst1q_u8(to,
             vqtbx1q_u8(load16(base), load16(packed), shuffle(&tm_expand_shuffles, bits, width)));
  } else {
    tm_pick(spread, bits, packed, base, width);
  }
}

#define KERNELS tm_select_neon
#include "select_loops.h"
#endif
