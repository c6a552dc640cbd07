// From flat positions to coordinates.
#include "cpu.h"

void tm_cpu_coordinates(int64_t *out, int64_t pitch, const int64_t *positions, int64_t n,
                        const tm_view *shape) {
  for (int d = shape->ndim - 1; d > 0; d--) {
    const int64_t size = shape->sizes[d];
    int64_t *own = out + d * pitch;
    // A product is far faster than a division, and for a position below 2^52 is off by at most 1.
    const double inverse = 1 / (double)size;
    for (int64_t i = 0; i < n; i++) {
      const int64_t guess = (int64_t)((double)positions[i] * inverse);
      const int64_t rest = positions[i] - guess * size;
      const int64_t carry = (rest >= size) - (rest < 0);
      own[i] = rest - carry * size;
      out[i] = guess + carry;
    }
    positions = out;
  }
}
