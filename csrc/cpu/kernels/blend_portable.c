#include "scalar.h"

enum { STEP_BYTES = 16 };

// All ones in each lane of a 64-bit word whose mask byte is set.
TM_INLINE uint64_t set_lanes(const uint8_t *mask, int width) {
  if (width >= 8) {
    return 0 - (uint64_t)(*mask != 0);
  }
  const uint64_t lane = (UINT64_C(1) << 8 * width) - 1;
  const uint64_t tops = UINT64_MAX / lane << (8 * width - 1);
  uint64_t bytes = 0;
  for (int i = 0; i < 8 / width; i++) {
    bytes |= (uint64_t)mask[i] << 8 * width * i;
  }
  return (((((bytes & ~tops) + ~tops) | bytes) & tops) >> (8 * width - 1)) * lane;
}

TM_INLINE void blend_step(char *out, const uint8_t *mask, const char *if_set, const char *if_clear,
                          int width, bool to_bool) {
  for (int at = 0; at < STEP_BYTES; at += 8) {
    const uint64_t set = set_lanes(mask + at / width, width);
    uint64_t word =
        (*(const tm_u64 *)(if_set + at) & set) | (*(const tm_u64 *)(if_clear + at) & ~set);
    if (to_bool) {
      word = set_lanes((const uint8_t *)&word, 1) & UINT64_C(0x0101010101010101);
    }
    *(tm_u64 *)(out + at) = word;
  }
}

#define KERNELS tm_blend_portable
#include "blend_loops.h"
