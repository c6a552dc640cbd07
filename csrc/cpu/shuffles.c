#include "shuffles.h"

#include <string.h>

tm_shuffles tm_compress_shuffles, tm_expand_shuffles;
_Alignas(64) uint16_t tm_set_positions[256][8];

static void build(uint8_t *compress, uint8_t *expand, int bits, int lanes, int width) {
  memset(compress, 0x80, (size_t)lanes * (size_t)width);
  memset(expand, 0x80, (size_t)lanes * (size_t)width);
  for (int spread = 0, packed = 0; spread < lanes * width; spread++) {
    if (bits >> (spread / width) & 1) {
      compress[packed] = (uint8_t)spread;
      expand[spread] = (uint8_t)packed++;
    }
  }
}

void tm_build_shuffles(void) {
  tm_shuffles *compress = &tm_compress_shuffles;
  tm_shuffles *expand = &tm_expand_shuffles;
  for (int bits = 0; bits < 256; bits++) {
    build(compress->width1[bits], expand->width1[bits], bits, 8, 1);
    build(compress->width2[bits], expand->width2[bits], bits, 8, 2);
    build(compress->width3[bits % 16], expand->width3[bits % 16], bits, 4, 3);
    build(compress->width4[bits % 16], expand->width4[bits % 16], bits, 4, 4);
    build(compress->width8[bits % 4], expand->width8[bits % 4], bits, 2, 8);
    for (int k = 0; k < __builtin_popcount((unsigned)bits); k++) {
      tm_set_positions[bits][k] = compress->width1[bits][k];
    }
  }
}
