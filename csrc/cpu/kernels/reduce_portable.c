#include "../../half.h"
#include "scalar.h"

#include <math.h>

#define VECTOR_BYTES 16

typedef int32_t lane_flags __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t byte_lanes __attribute__((vector_size(VECTOR_BYTES)));

// Each 32-bit part tests its own lane's byte in a copy of all the mask bytes.
TM_INLINE lane_flags clear_lanes(const uint8_t *mask, int width) {
  const int32_t all = width == 4 ? *(const tm_i32 *)mask : *(const tm_u16 *)mask;
  const lane_flags own = width == 4 ? (lane_flags){0xff, 0xff00, 0xff0000, ~0xffffff}
                                    : (lane_flags){0xff, 0xff, 0xff00, 0xff00};
  return (own & all) == 0;
}

TM_INLINE int64_t sum_bytes(byte_lanes vector) {
  int64_t sum = 0;
  for (int i = 0; i < VECTOR_BYTES; i++) {
    sum += vector[i];
  }
  return sum;
}

#define widen_float16(...) 0

#define KERNELS tm_reduce_portable
#include "reduce_loops.h"
