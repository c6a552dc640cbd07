// Counts, folds and conversions, for an instruction set whose file first defines:
//   VECTOR_BYTES
//   clear_lanes(mask, width)          a vector with all ones in each lane whose mask byte is clear
//   sum_bytes(vector)                 the sum of a vector's bytes
//   widen_float16(to, from, n)        does the first elements, and returns how many

#include "lanes.h"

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

// The first `n` bits from bit `start` on, at most 56, in one load.
TM_INLINE int64_t count_few(const uint64_t *bits, uint64_t start, int64_t n) {
  const uint64_t word = *(const tm_u64 *)((const char *)bits + start / 8) >> start % 8;
  return __builtin_popcountll(word & ((UINT64_C(1) << n) - 1));
}

static void count_rows(int64_t *counts, const uint64_t *bits, int64_t rows, int64_t n) {
  enum { FEW = 56 };
  const int64_t first = (n - 1) % FEW + 1;
  for (int64_t row = 0; row < rows; row++) {
    counts[row] = count_few(bits, row * n, first);
  }
  for (int64_t done = first; done < n; done += FEW) {
    for (int64_t row = 0; row < rows; row++) {
      counts[row] += count_few(bits, row * n + done, FEW);
    }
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

// Defines the folds in one type. `sum` is a vector type whose addition wraps.
#define DEFINE_FOLDS(type, scalar, vector, flags, sum, field, arithmetic)                          \
  TM_INLINE scalar type##_identity(tm_fold fold) {                                                 \
    return (scalar)tm_identity(fold, arithmetic).field;                                            \
  }                                                                                                \
  TM_INLINE tm_wide type##_widened(scalar x) {                                                     \
    return (tm_wide){.field = x};                                                                  \
  }                                                                                                \
  TM_INLINE vector type##_vectors(tm_fold fold, vector total, vector x) {                          \
    if (fold == TM_FOLD_ADD) {                                                                     \
      return (vector)((sum)total + (sum)x);                                                        \
    }                                                                                              \
    const vector same = x;                                                                         \
    return type##_pick((flags)((fold == TM_FOLD_MAX ? x > total : x < total) | (x != same)), x,    \
                       total);                                                                     \
  }                                                                                                \
  TM_INLINE vector type##_load(tm_fold fold, const char *values, const uint8_t *mask, int64_t i,   \
                               int64_t left) {                                                     \
    const type##_part part = type##_take(values, mask, i, left);                                   \
    return type##_pick(part.dropped, (vector){0} + type##_identity(fold), part.x);                 \
  }                                                                                                \
  TM_INLINE scalar type##_fold_vector(tm_fold fold, vector total) {                                \
    _Pragma("GCC unroll 4") for (int half = VECTOR_BYTES / sizeof(scalar) / 2; half > 0;           \
                                 half /= 2) {                                                      \
      total = type##_vectors(fold, total, type##_swapped(total, half));                            \
    }                                                                                              \
    return total[0];                                                                               \
  }                                                                                                \
  TM_INLINE tm_wide type##_fold(tm_fold fold, const char *values, const uint8_t *mask,             \
                                int64_t n) {                                                       \
    enum { LANES = VECTOR_BYTES / sizeof(scalar), CHAINS = 8 };                                    \
    vector total = (vector){0} + type##_identity(fold);                                            \
    int64_t i = 0;                                                                                 \
    if (n >= (int64_t)CHAINS * LANES) {                                                            \
      vector chains[CHAINS] = {total, total, total, total, total, total, total, total};            \
      for (; i + (int64_t)CHAINS * LANES <= n; i += (int64_t)CHAINS * LANES) {                     \
        _Pragma("GCC unroll 8") for (int64_t c = 0; c < CHAINS; c++) {                             \
          chains[c] = type##_vectors(fold, chains[c],                                              \
                                     type##_load(fold, values, mask, i + c * LANES, LANES));       \
        }                                                                                          \
      }                                                                                            \
      _Pragma("GCC unroll 8") for (int c = CHAINS - 1; c > 0; c--) {                               \
        chains[(c - 1) / 2] = type##_vectors(fold, chains[(c - 1) / 2], chains[c]);                \
      }                                                                                            \
      total = chains[0];                                                                           \
    }                                                                                              \
    for (; i + LANES <= n; i += LANES) {                                                           \
      total = type##_vectors(fold, total, type##_load(fold, values, mask, i, LANES));              \
    }                                                                                              \
    if (i < n) {                                                                                   \
      total = type##_vectors(fold, total, type##_load(fold, values, mask, i, n & (LANES - 1)));    \
    }                                                                                              \
    return type##_widened(type##_fold_vector(fold, total));                                        \
  }                                                                                                \
  TM_INLINE void type##_fold_lanes(tm_fold fold, scalar *lanes, const char *values,                \
                                   const uint8_t *mask, int64_t n) {                               \
    EACH_VECTOR(scalar, n, {                                                                       \
      vector *own = (vector *)(lanes + i);                                                         \
      *own = type##_vectors(fold, *own, type##_load(fold, values, mask, i, left));                 \
    });                                                                                            \
  }

DEFINE_FOLDS(float, tm_f32, floats, float_flags, floats, real, TM_REALS)
DEFINE_FOLDS(double, tm_f64, doubles, integers, doubles, real, TM_COMPENSATED)
DEFINE_FOLDS(integer, tm_i64, integers, integers, wrapping, integer, TM_INTEGERS)

TM_INLINE void store_state(tm_states into, int64_t i, int fields, const tm_state *state) {
  for (int f = 0; f < fields; f++) {
    into.first[f * into.pitch + i] = state->field[f];
  }
}

#define DEFINE_START_AND_COMBINE(name, fields, type, arithmetic)                                   \
  static void name##_##type##_start(tm_states into, int64_t n) {                                   \
    tm_state state;                                                                                \
    tm_##name##_start(&state, arithmetic);                                                         \
    for (int64_t i = 0; i < n; i++) {                                                              \
      store_state(into, i, fields, &state);                                                        \
    }                                                                                              \
  }                                                                                                \
  static void name##_##type##_combine(tm_states into, tm_states from, int64_t n) {                 \
    for (int64_t i = 0; i < n; i++) {                                                              \
      tm_state state = tm_load_state(into, i, fields);                                             \
      const tm_state other = tm_load_state(from, i, fields);                                       \
      tm_##name##_combine(&state, arithmetic, &other);                                             \
      store_state(into, i, fields, &state);                                                        \
    }                                                                                              \
  }

// Defines the tm_state_kernels of one state in one type.
#define DEFINE_STATE(name, fold, fields, type, scalar, arithmetic)                                 \
  DEFINE_START_AND_COMBINE(name, fields, type, arithmetic)                                         \
  TM_INLINE void name##_##type##_across(tm_states into, const char *values, const uint8_t *mask,   \
                                        int64_t n) {                                               \
    tm_state state = tm_load_state(into, 0, fields);                                               \
    if (fold != TM_NO_FOLD) {                                                                      \
      tm_##name##_add(&state, arithmetic, type##_fold(fold, values, mask, n));                     \
    }                                                                                              \
    for (int64_t i = 0; fold == TM_NO_FOLD && i < n; i++) {                                        \
      if (!mask || mask[i]) {                                                                      \
        tm_##name##_add(&state, arithmetic, type##_widened(((const scalar *)values)[i]));          \
      }                                                                                            \
    }                                                                                              \
    store_state(into, 0, fields, &state);                                                          \
  }                                                                                                \
  static void name##_##type##_across_rows(tm_states into, tm_short_rows all) {                     \
    for (int64_t at = 0; at < all.rows * all.n; at += all.n, into.first++) {                       \
      tm_prefetch_row_ahead(all.values + at * sizeof(scalar), all.n * (int64_t)sizeof(scalar));    \
      name##_##type##_across(into, all.values + at * sizeof(scalar), all.mask + at, all.n);        \
    }                                                                                              \
  }                                                                                                \
  static void name##_##type##_down(tm_states into, const char *restrict values,                    \
                                   const uint8_t *mask, int64_t n) {                               \
    for (int64_t i = 0; i < n; i++) {                                                              \
      if (fold != TM_NO_FOLD || !mask || mask[i]) { /* lanes have had their masks */               \
        tm_state state = tm_load_state(into, i, fields);                                           \
        tm_##name##_add(&state, arithmetic, type##_widened(((const scalar *)values)[i]));          \
        store_state(into, i, fields, &state);                                                      \
      }                                                                                            \
    }                                                                                              \
  }                                                                                                \
  static void name##_##type##_reset_lanes(char *lanes, int64_t n) {                                \
    const __typeof__(((type##_part){0}).x) zeros = {0};                                            \
    for (int64_t i = 0; i < n; i += VECTOR_BYTES / sizeof(scalar)) {                               \
      type##_put(lanes, i, VECTOR_BYTES / sizeof(scalar), zeros + type##_identity(fold));          \
    }                                                                                              \
  }                                                                                                \
  static void name##_##type##_fold_lanes(char *lanes, const char *values, const uint8_t *mask,     \
                                         int64_t n) {                                              \
    type##_fold_lanes(fold, (scalar *)lanes, values, mask, n);                                     \
  }

#define DEFINE_STATE_IN_EACH_TYPE(kind, name, fold, fields, compensated)                           \
  DEFINE_STATE(name, fold, fields, float, tm_f32, TM_REALS)                                        \
  DEFINE_STATE(name, fold, compensated, double, tm_f64, TM_COMPENSATED)                            \
  DEFINE_STATE(name, fold, fields, integer, tm_i64, TM_INTEGERS)

// NOLINTBEGIN(misc-redundant-expression): a constant `fold` chooses the loop
TM_STATES(DEFINE_STATE_IN_EACH_TYPE)
// NOLINTEND(misc-redundant-expression)

#define STATE_KERNELS(prefix)                                                                      \
  {.start = prefix##_start,                                                                        \
   .across = prefix##_across,                                                                      \
   .across_rows = prefix##_across_rows,                                                            \
   .down = prefix##_down,                                                                          \
   .combine = prefix##_combine,                                                                    \
   .reset_lanes = prefix##_reset_lanes,                                                            \
   .fold_lanes = prefix##_fold_lanes}
#define STATE_ROW(kind, name, ...)                                                                 \
  [kind] = {[TM_LANE_FLOAT] = STATE_KERNELS(name##_float),                                         \
            [TM_LANE_DOUBLE] = STATE_KERNELS(name##_double),                                       \
            [TM_LANE_INTEGER] = STATE_KERNELS(name##_integer)},

// NOLINTEND(bugprone-macro-parentheses)
