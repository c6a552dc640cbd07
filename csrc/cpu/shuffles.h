// Byte shuffles that compress or expand the lanes of a vector, indexed by the lanes' mask bits.
#ifndef TORCHMASK_CPU_SHUFFLES_H
#define TORCHMASK_CPU_SHUFFLES_H

#include <stdint.h>

// A byte with nothing to take has the index 0x80: it shuffles to zero, and its sign marks it.
typedef struct {
  _Alignas(64) uint8_t width1[256][8];
  uint8_t width2[256][16];
  uint8_t width3[16][16];
  uint8_t width4[16][16];
  uint8_t width8[4][16];
} tm_shuffles;

extern tm_shuffles tm_compress_shuffles, tm_expand_shuffles;

// The numbers of a byte's set bits, in order.
extern uint16_t tm_set_positions[256][8];

void tm_build_shuffles(void);

#endif
