// Normalize. The element loop has a form that the compiler vectorises, but an instruction set does
// better if its file first defines CONVERTS_FLOATS and these, for the vector at element `i`:
//   load_floats(image, i, dtype)
//   store_floats(out, i, values, dtype)
#include "lanes.h"

TM_INLINE float load_float(const char *image, int64_t i, tm_dtype dtype) {
  switch (dtype) {
  case TM_UINT8:
    return (float)((const uint8_t *)image)[i];
  case TM_UINT16:
    return (float)((const tm_u16 *)image)[i];
  case TM_FLOAT16:
    return tm_from_float16(((const tm_u16 *)image)[i]);
  case TM_BFLOAT16:
    return tm_from_bfloat16(((const tm_u16 *)image)[i]);
  default:
    return ((const tm_f32 *)image)[i];
  }
}

TM_INLINE void store_float(char *out, int64_t i, float value, tm_dtype dtype) {
  if (dtype == TM_FLOAT32) {
    ((tm_f32 *)out)[i] = value;
  } else {
    ((tm_u16 *)out)[i] = dtype == TM_FLOAT16 ? tm_to_float16(value) : tm_to_bfloat16(value);
  }
}

// `mean_step` and `std_step` are 0 or 1.
TM_INLINE void normalize_elements(char *out, const char *image, const char *mean, int mean_step,
                                  const char *std, int std_step, double scale, int64_t first,
                                  int64_t n, tm_dtype from, tm_dtype to) {
  for (int64_t i = first; i < n; i++) {
    if (from != TM_FLOAT64 && to != TM_FLOAT64) {
      const float scaled = load_float(image, i, from) * (float)scale;
      const float centred = scaled - ((const tm_f32 *)mean)[i * mean_step];
      store_float(out, i, centred / ((const tm_f32 *)std)[i * std_step], to);
      continue;
    }
    const double x = from == TM_FLOAT64 ? ((const tm_f64 *)image)[i] : load_float(image, i, from);
    const double centred = x * scale - ((const tm_f64 *)mean)[i * mean_step];
    const double value = centred / ((const tm_f64 *)std)[i * std_step];
    if (to == TM_FLOAT64) {
      ((tm_f64 *)out)[i] = value;
    } else {
      store_float(out, i, to == TM_FLOAT32 ? (float)value : tm_narrow_for_half(value), to);
    }
  }
}

#ifdef CONVERTS_FLOATS
TM_INLINE floats standardize(floats values, float scale, floats means, floats stds) {
  return (values * scale - means) / stds;
}

TM_INLINE floats first_in_each_lane(tm_run run) {
  return *(const tm_f32 *)run.data - (floats){0};
}

// Does the first elements of a float32 computation, and returns how many.
TM_INLINE int64_t normalize_vectors(char *out, const char *image, tm_run mean, tm_run std,
                                    double scale, int64_t n, tm_dtype from, tm_dtype to) {
  enum { LANES = VECTOR_BYTES / sizeof(float) };
  const floats first_mean = first_in_each_lane(mean);
  const floats first_std = first_in_each_lane(std);
  int64_t i = 0;
  for (; i + LANES <= n; i += LANES) {
    const floats means = mean.uniform ? first_mean : *(const floats *)(mean.data + 4 * i);
    const floats stds = std.uniform ? first_std : *(const floats *)(std.data + 4 * i);
    if (from == TM_UINT8 && to == TM_FLOAT32) { // it waits for little but its stores
      tm_prefetch_ahead(out + 4 * i);
    }
    if (from == to && to != TM_FLOAT32) { // the arithmetic is too long to overlap with the misses
      tm_prefetch_ahead(image + 2 * i);
      tm_prefetch_ahead(out + 2 * i);
    }
    store_floats(out, i, standardize(load_floats(image, i, from), (float)scale, means, stds), to);
  }
  return i;
}
#else
#define normalize_vectors(...) 0
#endif

TM_INLINE void normalize(char *out, const char *image, tm_run mean, tm_run std, double scale,
                         int64_t n, tm_dtype from, tm_dtype to) {
  const bool wide = from == TM_FLOAT64 || to == TM_FLOAT64;
  int64_t first = 0;
  if (!wide) {
    first = normalize_vectors(out, image, mean, std, scale, n, from, to);
  }
  if (mean.uniform && std.uniform) {
    // Copies, which the compiler can see that the stores do not change.
    char values[2][8];
    memcpy(values[0], mean.data, wide ? 8 : 4);
    memcpy(values[1], std.data, wide ? 8 : 4);
    normalize_elements(out, image, values[0], 0, values[1], 0, scale, first, n, from, to);
  } else if (!mean.uniform && !std.uniform) {
    normalize_elements(out, image, mean.data, 1, std.data, 1, scale, first, n, from, to);
  } else {
    normalize_elements(out, image, mean.data, !mean.uniform, std.data, !std.uniform, scale, first,
                       n, from, to);
  }
}

#define FOR_EACH_OUTPUT(apply, from)                                                               \
  apply(from, FLOAT16) apply(from, BFLOAT16) apply(from, FLOAT32) apply(from, FLOAT64)
#define FOR_EACH_PAIR(apply)                                                                       \
  FOR_EACH_OUTPUT(apply, UINT8)                                                                    \
  FOR_EACH_OUTPUT(apply, UINT16)                                                                   \
  FOR_EACH_OUTPUT(apply, FLOAT16)                                                                  \
  FOR_EACH_OUTPUT(apply, BFLOAT16)                                                                 \
  FOR_EACH_OUTPUT(apply, FLOAT32) FOR_EACH_OUTPUT(apply, FLOAT64)

#define DEFINE_PAIR(from, to)                                                                      \
  static void normalize_##from##_##to(char *out, const char *image, tm_run mean, tm_run std,       \
                                      double scale, int64_t n) {                                   \
    normalize(out, image, mean, std, scale, n, TM_##from, TM_##to);                                \
  }
#define LIST_PAIR(from, to) [TM_##from][TM_##to] = normalize_##from##_##to,

FOR_EACH_PAIR(DEFINE_PAIR)

static tm_normalize_fn normalizer_for(tm_dtype image, tm_dtype out) {
  static const tm_normalize_fn pairs[TM_DTYPES][TM_DTYPES] = {FOR_EACH_PAIR(LIST_PAIR)};
  return pairs[image][out];
}
