// Counts, folds and conversions, for an instruction set whose file first defines:
//   VECTOR_BYTES
//   clear_lanes(mask, width)          a vector with all ones in each lane whose mask byte is clear
//   sum_bytes(vector)                 the sum of a vector's bytes
//   widen_float16(to, from, n)        does the first elements, and returns how many
//   KERNELS                           the name of the table

#define VECTOR __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias))
typedef uint8_t bytes VECTOR;
typedef float floats VECTOR;
typedef double doubles VECTOR;
typedef int64_t integers VECTOR;
typedef uint64_t wrapping VECTOR;
typedef int32_t float_flags VECTOR;

static int64_t count(const uint8_t *mask, int64_t n) {
  enum { STEP = 4 * VECTOR_BYTES, MOST_STEPS = 63 }; // so that no byte overflows
  int64_t clear = 0;
  int64_t i = 0;
  while (i + STEP <= n) {
    bytes tally = {0};
    for (const int64_t last = tm_min(i + (int64_t)MOST_STEPS * STEP, n) - STEP; i <= last;
         i += STEP) {
      const bytes *next = (const bytes *)(mask + i);
      tally -= (bytes)(((next[0] == 0) + (next[1] == 0)) + ((next[2] == 0) + (next[3] == 0)));
    }
    clear += sum_bytes(tally);
  }
  uint8_t rest = 0;
  for (; i < n; i++) {
    rest += mask[i] == 0;
  }
  return n - clear - rest;
}

static void count_down(uint8_t *restrict counts, const uint8_t *restrict mask, int64_t n) {
  for (int64_t i = 0; i < n; i++) {
    counts[i] += mask[i] != 0;
  }
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types

#define WIDEN(to_type, from_type, convert)                                                         \
  for (; i < n; i++) {                                                                             \
    ((to_type *)to)[i] = convert(((const from_type *)from)[i]);                                    \
  }                                                                                                \
  break

static void widen(char *restrict to, const char *restrict from, tm_dtype dtype, int64_t n) {
  int64_t i = 0;
  switch (dtype) {
  case TM_FLOAT16:
    i = widen_float16(to, from, n);
    WIDEN(tm_f32, tm_u16, tm_from_float16);
  case TM_BFLOAT16:
    WIDEN(tm_f32, tm_u16, tm_from_bfloat16);
  case TM_BOOL:
    WIDEN(tm_i64, uint8_t, (bool));
  case TM_UINT8:
    WIDEN(tm_i64, uint8_t, (int64_t));
  case TM_UINT16:
    WIDEN(tm_i64, tm_u16, (int64_t));
  case TM_UINT32:
    WIDEN(tm_i64, tm_u32, (int64_t));
  case TM_INT8:
    WIDEN(tm_i64, int8_t, (int64_t));
  case TM_INT16:
    WIDEN(tm_i64, tm_i16, (int64_t));
  default:
    WIDEN(tm_i64, tm_i32, (int64_t));
  }
}

#define ADD(type, sum)                                                                             \
  for (int64_t i = 0; i < length / (int64_t)sizeof(type); i++) {                                   \
    const type a = ((const type *)to)[i];                                                          \
    const type b = ((const type *)from)[i];                                                        \
    ((type *)to)[i] = (type)(sum);                                                                 \
  }                                                                                                \
  break

static void add(char *restrict to, const char *restrict from, tm_dtype dtype, int64_t length) {
  switch (dtype) {
  case TM_BOOL:
    ADD(uint8_t, (a | b) != 0);
  case TM_UINT8:
  case TM_INT8:
    ADD(uint8_t, a + b);
  case TM_UINT16:
  case TM_INT16:
    ADD(tm_u16, a + b);
  case TM_UINT32:
  case TM_INT32:
    ADD(tm_u32, a + b);
  case TM_FLOAT16:
    ADD(tm_u16, tm_to_float16(tm_from_float16(a) + tm_from_float16(b)));
  case TM_BFLOAT16:
    ADD(tm_u16, tm_to_bfloat16(tm_from_bfloat16(a) + tm_from_bfloat16(b)));
  case TM_FLOAT32:
    ADD(tm_f32, a + b);
  case TM_FLOAT64:
    ADD(tm_f64, a + b);
  default:
    ADD(tm_u64, a + b);
  }
}

// Defines the four kernels of one fold in one type. `sum` is a vector type whose addition wraps.
// A comparison takes a NaN, and never replaces one.
#define DEFINE_FOLD(name, fold, scalar, vector, flags, sum, field, identity)                       \
  TM_INLINE vector name##_pick(flags first, vector a, vector b) {                                  \
    return (vector)(((flags)a & first) | ((flags)b & ~first));                                     \
  }                                                                                                \
  TM_INLINE vector name##_vectors(vector total, vector x) {                                        \
    if (fold == TM_FOLD_ADD) {                                                                     \
      return (vector)((sum)total + (sum)x);                                                        \
    }                                                                                              \
    const vector same = x;                                                                         \
    return name##_pick((flags)((fold == TM_FOLD_MAX ? x > total : x < total) | (x != same)), x,    \
                       total);                                                                     \
  }                                                                                                \
  TM_INLINE vector name##_load(const char *values, const uint8_t *mask, int64_t i) {               \
    const vector x = *(const vector *)((const scalar *)values + i);                                \
    const vector neutral = (vector){0} + (identity);                                               \
    return mask ? name##_pick((flags)clear_lanes(mask + i, sizeof(scalar)), neutral, x) : x;       \
  }                                                                                                \
  TM_INLINE scalar name##_element(const char *values, const uint8_t *mask, int64_t i) {            \
    const scalar neutral = (identity);                                                             \
    scalar x;                                                                                      \
    tm_pick((char *)&x, !mask || mask[i], (const char *)((const scalar *)values + i),              \
            (const char *)&neutral, sizeof x);                                                     \
    return x;                                                                                      \
  }                                                                                                \
  static tm_wide name##_across(const char *values, const uint8_t *mask, int64_t n) {               \
    enum { LANES = VECTOR_BYTES / sizeof(scalar), CHAINS = 8 };                                    \
    vector total = (vector){0} + (identity);                                                       \
    int64_t i = 0;                                                                                 \
    if (n >= (int64_t)CHAINS * LANES) {                                                            \
      vector chains[CHAINS] = {total, total, total, total, total, total, total, total};            \
      for (; i + (int64_t)CHAINS * LANES <= n; i += (int64_t)CHAINS * LANES) {                     \
        _Pragma("GCC unroll 8") for (int64_t c = 0; c < CHAINS; c++) {                             \
          chains[c] = name##_vectors(chains[c], name##_load(values, mask, i + c * LANES));         \
        }                                                                                          \
      }                                                                                            \
      _Pragma("GCC unroll 8") for (int c = CHAINS - 1; c > 0; c--) {                               \
        chains[(c - 1) / 2] = name##_vectors(chains[(c - 1) / 2], chains[c]);                      \
      }                                                                                            \
      total = chains[0];                                                                           \
    }                                                                                              \
    for (; i + LANES <= n; i += LANES) {                                                           \
      total = name##_vectors(total, name##_load(values, mask, i));                                 \
    }                                                                                              \
    tm_wide result = {.field = total[0]};                                                          \
    for (int lane = 1; lane < LANES; lane++) {                                                     \
      result.field = fold_##field(fold, result.field, total[lane]);                                \
    }                                                                                              \
    for (; i < n; i++) {                                                                           \
      result.field = fold_##field(fold, result.field, name##_element(values, mask, i));            \
    }                                                                                              \
    return result;                                                                                 \
  }                                                                                                \
  static void name##_down(char *lanes, const char *values, const uint8_t *mask, int64_t n) {       \
    enum { LANES = VECTOR_BYTES / sizeof(scalar) };                                                \
    scalar *totals = (scalar *)lanes;                                                              \
    int64_t i = 0;                                                                                 \
    for (; i + LANES <= n; i += LANES) {                                                           \
      *(vector *)(totals + i) =                                                                    \
          name##_vectors(*(vector *)(totals + i), name##_load(values, mask, i));                   \
    }                                                                                              \
    for (; i < n; i++) {                                                                           \
      totals[i] = (scalar)fold_##field(fold, totals[i], name##_element(values, mask, i));          \
    }                                                                                              \
  }                                                                                                \
  static void name##_reset(char *lanes, int64_t n) {                                               \
    for (int64_t i = 0; i < n; i++) {                                                              \
      ((scalar *)lanes)[i] = (identity);                                                           \
    }                                                                                              \
  }                                                                                                \
  static void name##_flush(tm_wide *restrict totals, double *restrict errors,                      \
                           const char *restrict lanes, int64_t n) {                                \
    for (int64_t i = 0; i < n; i++) {                                                              \
      const scalar x = ((const scalar *)lanes)[i];                                                 \
      if (fold == TM_FOLD_ADD && _Generic(x, double: true, default: false)) {                      \
        errors[i] += rounding_error(totals[i].real, (double)x);                                    \
      }                                                                                            \
      totals[i].field = fold_##field(fold, totals[i].field, x);                                    \
    }                                                                                              \
  }

#define DEFINE_FOLDS(type, scalar, vector, flags, sum, field, lowest, highest)                     \
  DEFINE_FOLD(add_##type, TM_FOLD_ADD, scalar, vector, flags, sum, field, 0)                       \
  DEFINE_FOLD(max_##type, TM_FOLD_MAX, scalar, vector, flags, sum, field, lowest)                  \
  DEFINE_FOLD(min_##type, TM_FOLD_MIN, scalar, vector, flags, sum, field, highest)

// NOLINTEND(bugprone-macro-parentheses)

TM_INLINE double fold_real(tm_fold fold, double total, double x) {
  if (fold == TM_FOLD_ADD) {
    return total + x;
  }
  const double ordered = (fold == TM_FOLD_MAX ? x > total : x < total) ? x : total;
  return isnan(x) ? x : ordered;
}

TM_INLINE int64_t fold_integer(tm_fold fold, int64_t total, int64_t x) {
  if (fold == TM_FOLD_ADD) {
    return (int64_t)((uint64_t)total + (uint64_t)x);
  }
  return fold == TM_FOLD_MAX ? tm_max(total, x) : tm_min(total, x);
}

// What a + b loses to rounding, exactly (Knuth's two-sum).
TM_INLINE double rounding_error(double a, double b) {
  const double sum = a + b;
  const double b_part = sum - a;
  return (a - (sum - b_part)) + (b - b_part);
}

DEFINE_FOLDS(float, tm_f32, floats, float_flags, floats, real, -INFINITY, INFINITY)
DEFINE_FOLDS(double, tm_f64, doubles, integers, doubles, real, -HUGE_VAL, HUGE_VAL)
DEFINE_FOLDS(integer, tm_i64, integers, integers, wrapping, integer, INT64_MIN, INT64_MAX)

#define FOLD(name) {name##_across, name##_down, name##_reset, name##_flush}
#define FOLDS(type) {FOLD(add_##type), FOLD(max_##type), FOLD(min_##type)}

const tm_reduce_kernels KERNELS = {
    count, count_down, widen, add, {FOLDS(float), FOLDS(double), FOLDS(integer)},
};
