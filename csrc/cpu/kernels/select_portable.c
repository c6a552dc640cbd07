#include "scalar.h"

TM_INLINE uint64_t word_of(const uint8_t *mask) {
  const uint64_t low7 = UINT64_C(0x7f7f7f7f7f7f7f7f);
  uint64_t word = 0;
  for (int at = 0; at < 64; at += 8) {
    const uint64_t bytes = *(const tm_u64 *)(mask + at);
    const uint64_t nonzero = (((bytes & low7) + low7) | bytes) & ~low7;
    // The product gathers the top bit of each byte in the top byte.
    word |= (nonzero * UINT64_C(0x0002040810204081)) >> 56 << at;
  }
  return word;
}

TM_INLINE int lanes_of(int width) {
  (void)width;
  return 1;
}

TM_INLINE void compress_step(char *packed, const char *spread, unsigned bits, int width) {
  (void)bits; // a dropped element is overwritten by the next
  memcpy(packed, spread, (size_t)width);
}

TM_INLINE void expand_step(char *spread, const char *base, const char *packed, unsigned bits,
                           int width) {
  tm_pick(spread, bits, packed, base, width);
}

#define KERNELS tm_select_portable
#include "select_loops.h"
