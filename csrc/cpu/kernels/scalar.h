// Single-element steps, without a branch on the data.
#ifndef TORCHMASK_CPU_KERNELS_SCALAR_H
#define TORCHMASK_CPU_KERNELS_SCALAR_H

#include "../kernels.h"

// `out` may be either input.
TM_INLINE void tm_pick(char *out, bool first, const char *a, const char *b, int width) {
  const uint64_t choice = 0 - (uint64_t)first;
  const size_t part = width < 8 ? (size_t)width : 8;
  for (int at = 0; at < width; at += 8) {
    uint64_t x = 0;
    uint64_t y = 0;
    memcpy(&x, a + at, part);
    memcpy(&y, b + at, part);
    y ^= (x ^ y) & choice;
    memcpy(out + at, &y, part);
  }
}

#endif
