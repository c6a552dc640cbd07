// The loops of the states in statistics.h. They build on reduce.h, for an instruction set whose
// file also defines:
//   float_multiply_add(a, b, c), double_multiply_add(a, b, c)     a * b + c in vectors

typedef uint32_t float_words VECTOR;

static const double INVERSE_FACTORIALS[] = {1,
                                            1,
                                            1. / 2,
                                            1. / 6,
                                            1. / 24,
                                            1. / 120,
                                            1. / 720,
                                            1. / 5040,
                                            1. / 40320,
                                            1. / 362880,
                                            1. / 3628800,
                                            1. / 39916800,
                                            1. / 479001600,
                                            1. / 6227020800};

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types

#define DEFINE_MATCHES(type, scalar, vector, flags)                                                \
  /* Lowers each lane of `first` to that of `here`, where the part holds its pivot. */             \
  TM_INLINE flags type##_match(type##_part part, vector pivot, flags here, flags first) {          \
    const vector same = part.x;                                                                    \
    const flags hit = ((part.x == pivot) | (part.x != same)) & ~part.dropped & (here < first);     \
    return (here & hit) | (first & ~hit);                                                          \
  }                                                                                                \
  TM_INLINE int64_t type##_match_among(const char *values, const uint8_t *mask, int64_t n,         \
                                       scalar pivot) {                                             \
    const vector wanted = (vector){0} + pivot;                                                     \
    const flags none = (flags){0} + (int)n;                                                        \
    flags first = none;                                                                            \
    EACH_VECTOR(scalar, n, {                                                                       \
      const flags here = type##_lane_numbers() + (int)i;                                           \
      first = type##_match(type##_take(values, mask, i, left), wanted, here, first);               \
    });                                                                                            \
    _Pragma("GCC unroll 4") for (int half = VECTOR_BYTES / sizeof(scalar) / 2; half > 0;           \
                                 half /= 2) {                                                      \
      const flags other = (flags)type##_swapped((vector)first, half);                              \
      first = (flags)type##_pick(other < first, (vector)other, (vector)first);                     \
    }                                                                                              \
    return first[0];                                                                               \
  }                                                                                                \
  /* Passes over the stretches that do not hold the pivot even in a dropped place. */              \
  TM_INLINE int64_t type##_first_match(const char *values, const uint8_t *mask, int64_t n,         \
                                       scalar pivot, bool is_nan) {                                \
    enum { STRETCH = 8 * (VECTOR_BYTES / sizeof(scalar)) };                                        \
    const vector wanted = (vector){0} + pivot;                                                     \
    for (int64_t at = 0;; at += STRETCH) {                                                         \
      const vector *x = (const vector *)((const scalar *)values + at);                             \
      const int64_t length = tm_min(STRETCH, n - at);                                              \
      if (length == STRETCH && !is_nan) {                                                          \
        const flags equal =                                                                        \
            ((x[0] == wanted) | (x[1] == wanted)) | ((x[2] == wanted) | (x[3] == wanted)) |        \
            ((x[4] == wanted) | (x[5] == wanted)) | ((x[6] == wanted) | (x[7] == wanted));         \
        if (at + STRETCH < n && sum_bytes((bytes)equal) == 0) {                                    \
          continue;                                                                                \
        }                                                                                          \
      }                                                                                            \
      const int64_t found =                                                                        \
          type##_match_among((const char *)x, mask ? mask + at : NULL, length, pivot);             \
      if (found < length || at + length == n) {                                                    \
        return at + found;                                                                         \
      }                                                                                            \
    }                                                                                              \
  }

DEFINE_MATCHES(float, tm_f32, floats, float_flags)
DEFINE_MATCHES(double, tm_f64, doubles, integers)
DEFINE_MATCHES(integer, tm_i64, integers, integers)

// exp(x - pivot) = 2^k exp(r), with r so small that a short series is exact. Adding `rounder`
// leaves the exponent of 2^k in the low bits. ln 2 is split so that k times its `high` part is
// exact.
#define DEFINE_REALS(type, vector, flags, words, mantissa, rounder, degree, lowest, high, low)     \
  TM_INLINE vector type##_all(double value) {                                                      \
    return (type)value - (vector){0};                                                              \
  }                                                                                                \
  TM_INLINE vector type##_exp(type##_part part, vector pivot) {                                    \
    const vector d = part.x - pivot;                                                               \
    const vector rounded =                                                                         \
        type##_multiply_add(d, type##_all(1.4426950408889634), type##_all(rounder));               \
    const vector k = rounded - type##_all(rounder);                                                \
    const vector r = type##_multiply_add(k, type##_all(-(low)),                                    \
                                         type##_multiply_add(k, type##_all(-(high)), d));          \
    const vector square = r * r;                                                                   \
    vector series = {0}; /* in pairs of terms, which halves the chain of dependent steps */        \
    _Pragma("GCC unroll 16") for (int power = degree; power > 1; power -= 2) {                     \
      const vector pair = type##_multiply_add(type##_all(INVERSE_FACTORIALS[power]), r,            \
                                              type##_all(INVERSE_FACTORIALS[power - 1]));          \
      series = power == (degree) ? pair : (vector)type##_multiply_add(series, square, pair);       \
    }                                                                                              \
    const vector scale = (vector)((words)rounded << (mantissa));                                   \
    const vector result =                                                                          \
        type##_multiply_add(type##_multiply_add(series, square, r), scale, scale);                 \
    return (vector)((flags)result & ~(part.dropped | (d < type##_all(lowest))));                   \
  }                                                                                                \
  TM_INLINE double type##_total(vector sums) {                                                     \
    return type##_fold_vector(TM_FOLD_ADD, sums);                                                  \
  }                                                                                                \
  TM_INLINE void type##_measure(tm_measure measure, type##_part part, vector pivot, vector *sum,   \
                                vector *squares) {                                                 \
    if (measure == TM_EXPONENTIALS) {                                                              \
      *sum += type##_exp(part, pivot);                                                             \
    } else {                                                                                       \
      const vector d = (vector)((flags)(part.x - pivot) & ~part.dropped);                          \
      *sum += d;                                                                                   \
      *squares += d * d;                                                                           \
    }                                                                                              \
  }

DEFINE_REALS(float, floats, float_flags, float_words, 23, 0x1.8p23 + 127, 7, -87, 0x1.63p-1,
             -2.1219444005469057e-4)
DEFINE_REALS(double, doubles, integers, wrapping, 52, 0x1.8p52 + 1023, 13, -708, 0x1.62e42feep-1,
             1.9082149292705877e-10)

TM_INLINE int64_t first_kept(const uint8_t *mask) {
  int64_t i = 0;
  while (mask && !mask[i]) {
    i++;
  }
  return i;
}

// Only positions are measured in integers.
#define integer_measure(...) (void)0
#define integer_total(sums) ((double)(sums)[0])

// Defines the tm_state_kernels of one state in one type.
#define DEFINE_BATCHED(name, fold, fields, measure, type, scalar, vector, flags, field,            \
                       arithmetic)                                                                 \
  DEFINE_START_AND_COMBINE(name, fields, type, arithmetic)                                         \
  TM_INLINE void name##_##type##_absorb(tm_states into, int64_t i, tm_batch batch) {               \
    tm_state state = tm_load_state(into, i, fields);                                               \
    const tm_state added = tm_##name##_of(batch);                                                  \
    tm_##name##_combine(&state, arithmetic, &added);                                               \
    store_state(into, i, fields, &state);                                                          \
  }                                                                                                \
  TM_INLINE void name##_##type##_add_batch(tm_states into, const char *values,                     \
                                           const uint8_t *mask, int64_t n, int64_t count,          \
                                           int64_t position) {                                     \
    tm_batch batch = {.count = count, .position = position};                                       \
    /* Powers need only a pivot that lies among the elements. */                                   \
    batch.pivot = measure == TM_POWERS                                                             \
                      ? type##_widened(((const scalar *)values)[first_kept(mask)])                 \
                      : type##_fold(fold, values, mask, n);                                        \
    const vector pivot = (vector){0} + (scalar)batch.pivot.field;                                  \
    if (measure == TM_FIRST_MATCH) {                                                               \
      batch.position += type##_first_match(values, mask, n, pivot[0],                              \
                                           arithmetic == TM_REALS && isnan(batch.pivot.real));     \
    } else {                                                                                       \
      vector sums[2] = {{0}, {0}};                                                                 \
      EACH_VECTOR(scalar, n, {                                                                     \
        (void)left;                                                                                \
        type##_measure(measure, type##_take(values, mask, i, left), pivot, &sums[0], &sums[1]);    \
      });                                                                                          \
      batch.sum = type##_total(sums[0]);                                                           \
      batch.squares = type##_total(sums[1]);                                                       \
    }                                                                                              \
    name##_##type##_absorb(into, 0, batch);                                                        \
  }                                                                                                \
  static void name##_##type##_across_rows(tm_states into, tm_short_rows all) {                     \
    for (int64_t at = 0; at < all.rows * all.n; at += all.n, into.first++, all.counts++) {         \
      if (*all.counts > 0) {                                                                       \
        name##_##type##_add_batch(into, all.values + at * sizeof(scalar), all.mask + at, all.n,    \
                                  *all.counts, 0);                                                 \
      }                                                                                            \
    }                                                                                              \
  }                                                                                                \
  static void name##_##type##_measure_lanes(tm_batch_lanes lanes, const char *values,              \
                                            const uint8_t *mask, int64_t n, int row) {             \
    EACH_VECTOR(scalar, n, {                                                                       \
      const type##_part part = type##_take(values, mask, i, left);                                 \
      const vector pivot = *(const vector *)((const scalar *)lanes.pivots + i);                    \
      vector *sum = (vector *)((scalar *)lanes.sums + i);                                          \
      if (measure == TM_FIRST_MATCH) { /* rows count up to 0, at which a lane starts */            \
        *sum =                                                                                     \
            (vector)type##_match(part, pivot, (flags){0} + (row - TM_BATCH_ROWS), (flags) * sum);  \
      } else {                                                                                     \
        type##_measure(measure, part, pivot, sum, (vector *)((scalar *)lanes.squares + i));        \
      }                                                                                            \
    });                                                                                            \
  }                                                                                                \
  static void name##_##type##_add_lanes(tm_states into, tm_batch_lanes lanes,                      \
                                        const uint8_t *counts, int whole_rows, int64_t n,          \
                                        int64_t position) {                                        \
    for (int64_t i = 0; i < n; i++) {                                                              \
      const int64_t row =                                                                          \
          sizeof(scalar) == 4 ? ((const tm_i32 *)lanes.sums)[i] : ((const tm_i64 *)lanes.sums)[i]; \
      const tm_batch batch = {type##_widened(((const scalar *)lanes.pivots)[i]),                   \
                              counts[i] + whole_rows, (double)((const scalar *)lanes.sums)[i],     \
                              (double)((const scalar *)lanes.squares)[i],                          \
                              measure == TM_FIRST_MATCH ? position + row + TM_BATCH_ROWS : 0};     \
      if (batch.count > 0) {                                                                       \
        name##_##type##_absorb(into, i, batch);                                                    \
      }                                                                                            \
    }                                                                                              \
  }

#define DEFINE_BATCHED_IN_EACH_TYPE(kind, name, fold, fields, measure)                             \
  DEFINE_BATCHED(name, fold, fields, measure, float, tm_f32, floats, float_flags, real, TM_REALS)  \
  DEFINE_BATCHED(name, fold, fields, measure, double, tm_f64, doubles, integers, real, TM_REALS)   \
  DEFINE_BATCHED(name, fold, fields, measure, integer, tm_i64, integers, integers, integer,        \
                 TM_INTEGERS)

// NOLINTBEGIN(misc-redundant-expression): a constant `measure` chooses the loop
TM_BATCHED_STATES(DEFINE_BATCHED_IN_EACH_TYPE)
// NOLINTEND(misc-redundant-expression)

static void widen_to_double(char *restrict to, const char *restrict from, tm_dtype dtype,
                            int64_t n) {
  int64_t i = 0;
  switch (dtype) {
  case TM_FLOAT16:
    WIDEN(tm_f64, tm_u16, tm_from_float16);
  case TM_BFLOAT16:
    WIDEN(tm_f64, tm_u16, tm_from_bfloat16);
  case TM_FLOAT32:
    WIDEN(tm_f64, tm_f32, (double));
  default:
    WIDEN(tm_f64, tm_i64, (double));
  }
}

#define BATCHED_KERNELS(prefix)                                                                    \
  {.start = prefix##_start,                                                                        \
   .combine = prefix##_combine,                                                                    \
   .across_rows = prefix##_across_rows,                                                            \
   .add_batch = prefix##_add_batch,                                                                \
   .measure_lanes = prefix##_measure_lanes,                                                        \
   .add_lanes = prefix##_add_lanes}
#define BATCHED_ROW(kind, name, ...)                                                               \
  [kind] = {[TM_LANE_FLOAT] = BATCHED_KERNELS(name##_float),                                       \
            [TM_LANE_DOUBLE] = BATCHED_KERNELS(name##_double),                                     \
            [TM_LANE_INTEGER] = BATCHED_KERNELS(name##_integer)},

// NOLINTEND(bugprone-macro-parentheses)

#define REDUCE_KERNELS                                                                             \
  {                                                                                                \
    count, count_down, count_rows, widen, widen_to_double, add, {                                  \
      TM_STATES(STATE_ROW) TM_BATCHED_STATES(BATCHED_ROW)                                          \
    }                                                                                              \
  }
