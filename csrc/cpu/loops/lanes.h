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

// As clear_lanes, for a mask that ends after `left` bytes. Later lanes count as clear, and so do
// none of the first `left` if there is no mask.
TM_INLINE bytes clear_last_lanes(const uint8_t *mask, int64_t left, int width) {
  static const uint8_t ONES[16] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
  mask = mask ? mask : ONES;
  if (VECTOR_BYTES / width > 8) {
    const bytes many = (bytes)load_part(mask, left);
    return (bytes)clear_lanes((const uint8_t *)&many, width);
  }
  const uint64_t few = load_short(mask, left);
  return (bytes)clear_lanes((const uint8_t *)&few, width);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types

// Runs `step` on each vector of `n` elements. `left` is a constant for all but a last, short one.
#define EACH_VECTOR(scalar, n, step)                                                               \
  do {                                                                                             \
    enum { WHOLE = VECTOR_BYTES / sizeof(scalar) };                                                \
    int64_t i = 0;                                                                                 \
    for (; i + WHOLE <= (n); i += WHOLE) {                                                         \
      const int64_t left = WHOLE;                                                                  \
      step;                                                                                        \
    }                                                                                              \
    if (i < (n)) {                                                                                 \
      const int64_t left = ((n) - i) & (WHOLE - 1);                                                \
      step;                                                                                        \
    }                                                                                              \
  } while (0)

#ifdef __clang__
#define SHUFFLE_LANES(out, in, order)                                                              \
  for (size_t lane = 0; lane < sizeof(in) / sizeof(in[0]); lane++) {                               \
    out[lane] = in[order[lane]];                                                                   \
  }
#else
#define SHUFFLE_LANES(out, in, order) out = __builtin_shuffle(in, order)
#endif

#define DEFINE_LANES(type, scalar, vector, flags)                                                  \
  typedef struct {                                                                                 \
    vector x;                                                                                      \
    flags dropped; /* by the mask, or past the end */                                              \
  } type##_part;                                                                                   \
  TM_INLINE flags type##_lane_numbers(void) {                                                      \
    static const __typeof__(((flags){0})[0]) NUMBERS[] = {0, 1, 2,  3,  4,  5,  6,  7,             \
                                                          8, 9, 10, 11, 12, 13, 14, 15};           \
    return *(const flags *)NUMBERS;                                                                \
  }                                                                                                \
  TM_INLINE vector type##_pick(flags first, vector a, vector b) {                                  \
    return (vector)(((flags)a & first) | ((flags)b & ~first));                                     \
  }                                                                                                \
  /* Each lane trades places with the one whose number differs in the bit `distance`. */           \
  TM_INLINE vector type##_swapped(vector x, int distance) {                                        \
    const flags order = type##_lane_numbers() ^ distance;                                          \
    vector swapped = x;                                                                            \
    SHUFFLE_LANES(swapped, x, order);                                                              \
    return swapped;                                                                                \
  }                                                                                                \
  TM_INLINE type##_part type##_take(const char *values, const uint8_t *mask, int64_t i,            \
                                    int64_t left) {                                                \
    const scalar *first = (const scalar *)values + i;                                              \
    if (left == VECTOR_BYTES / sizeof(scalar)) {                                                   \
      const flags none = {0};                                                                      \
      return (type##_part){*(const vector *)first,                                                 \
                           mask ? (flags)clear_lanes(mask + i, sizeof(scalar)) : none};            \
    }                                                                                              \
    return (type##_part){(vector)load_part(first, left * (int64_t)sizeof(scalar)),                 \
                         (flags)clear_last_lanes(mask ? mask + i : NULL, left, sizeof(scalar))};   \
  }                                                                                                \
  TM_INLINE void type##_put(char *out, int64_t i, int64_t left, vector value) {                    \
    if (left == VECTOR_BYTES / sizeof(scalar)) {                                                   \
      *(vector *)((scalar *)out + i) = value;                                                      \
    } else {                                                                                       \
      store_part((scalar *)out + i, (bytes)value, left * (int64_t)sizeof(scalar));                 \
    }                                                                                              \
  }

DEFINE_LANES(float, tm_f32, floats, float_flags)
DEFINE_LANES(double, tm_f64, doubles, integers)
DEFINE_LANES(integer, tm_i64, integers, integers)

// NOLINTEND(bugprone-macro-parentheses)

#endif
