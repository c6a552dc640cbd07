// Vectors of VECTOR_BYTES, and the last, short vector of a run. An instruction set with masked
// loads defines load_part(from, n), and one with masked stores that are fast store_part(to, v, n).
#ifndef TORCHMASK_CPU_LOOPS_LANES_H
#define TORCHMASK_CPU_LOOPS_LANES_H

#define VECTOR __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias))
typedef uint8_t bytes VECTOR;
typedef float floats VECTOR;
typedef double doubles VECTOR;
typedef int64_t integers VECTOR;
typedef uint64_t wrapping VECTOR;
typedef int32_t float_flags VECTOR;
typedef uint32_t float_words VECTOR;

// From 1 to 8 bytes, with zeros after them.
TM_INLINE uint64_t load_short(const uint8_t *from, int64_t n) {
  if (n >= 4) {
    return *(const tm_u32 *)from | (uint64_t)*(const tm_u32 *)(from + n - 4) << 8 * (n - 4);
  }
  return from[0] | (uint64_t)from[n / 2] << 8 * (n / 2) | (uint64_t)from[n - 1] << 8 * (n - 1);
}

// Both take fewer bytes than a vector has. A load leaves zeros after them.
#ifndef load_part
TM_INLINE wrapping load_part(const void *from, int64_t n) {
  _Static_assert(VECTOR_BYTES == 16, "a wider vector needs a masked load");
  const uint8_t *first = from;
  return (wrapping){load_short(first, tm_min(n, 8)), n > 8 ? load_short(first + 8, n - 8) : 0};
}
#endif

#ifndef store_part
TM_INLINE void store_part(void *to, bytes value, int64_t n) {
  tm_copy_short(to, (const char *)&value, n & (VECTOR_BYTES - 1));
}
#endif

#ifndef HAS_MASK_REGISTERS
// As clear_lanes, for a mask that ends after `left` bytes. Later lanes count as clear.
TM_INLINE bytes clear_last_lanes(const uint8_t *mask, int64_t left, int width) {
  const uint64_t few = load_short(mask, left);
  return (bytes)clear_lanes((const uint8_t *)&few, width);
}
#endif

// The first or the second half of the lanes.
#ifndef widen_floats
TM_INLINE doubles widen_floats(floats x, int half) {
  typedef float half_of_floats __attribute__((vector_size(VECTOR_BYTES / 2)));
  half_of_floats halves[2];
  memcpy(halves, &x, sizeof x);
  return __builtin_convertvector(halves[half], doubles);
}
#endif

// Lane i of `out` becomes lane `order[i]` of `a` and `b`, laid end to end.
#ifdef __clang__
#define SHUFFLE_LANES(out, a, b, order)                                                            \
  for (int lane = 0; lane < WHOLE; lane++) {                                                       \
    (out)[lane] = ((order)[lane] < WHOLE ? (a) : (b))[(order)[lane] & (WHOLE - 1)];                \
  }
#else
#define SHUFFLE_LANES(out, a, b, order) (out) = __builtin_shuffle(a, b, order)
#endif

// Runs `step` on each vector of `n` elements. `left` is a constant for all but a last, short one.
#define EACH_VECTOR(n, step)                                                                       \
  do {                                                                                             \
    const int64_t length = (n);                                                                    \
    int64_t i = 0;                                                                                 \
    for (; i + WHOLE <= length; i += WHOLE) {                                                      \
      const int64_t left = WHOLE;                                                                  \
      step;                                                                                        \
    }                                                                                              \
    if (i < length) {                                                                              \
      const int64_t left = (length - i) & (WHOLE - 1);                                             \
      step;                                                                                        \
    }                                                                                              \
  } while (0)

#endif
