// Softmax, log-softmax and whitening. They build on statistics.h.

// Padding and causal masks drop the ends of rows. Those are cut off in steps so long that a random
// mask seldom has one.
TM_INLINE tm_rescaled without_dropped_ends(tm_rescaled run, int64_t width) {
  enum { STEP = 16 };
  for (; run.n > STEP; run.n -= STEP) {
    const tm_u64 *last = (const tm_u64 *)(run.mask + run.n - STEP);
    if (last[0] | last[1]) {
      break;
    }
  }
  for (; run.n > STEP && !(((const tm_u64 *)run.mask)[0] | ((const tm_u64 *)run.mask)[1]);
       run.n -= STEP) {
    run.out += STEP * width;
    run.values += STEP * width;
    run.mask += STEP;
  }
  return run;
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types

#define DEFINE_RESCALE(type, scalar, vector, flags)                                                \
  /* `rest` is what rounding took from the shift. */                                               \
  typedef struct {                                                                                 \
    vector shift, rest, scale;                                                                     \
  } type##_terms;                                                                                  \
  TM_INLINE type##_terms type##_terms_at(const char *first, int64_t stride, int64_t left) {        \
    enum { WHOLE = VECTOR_BYTES / sizeof(scalar) };                                                \
    type shift[WHOLE], rest[WHOLE], scale[WHOLE];                                                  \
    for (int64_t lane = 0; lane < WHOLE; lane++) {                                                 \
      const tm_terms *own = (const tm_terms *)(first + tm_min(lane, left - 1) * stride);           \
      shift[lane] = (type)own->shift;                                                              \
      rest[lane] = (type)(own->shift - shift[lane]);                                               \
      scale[lane] = (type)own->scale;                                                              \
    }                                                                                              \
    return (type##_terms){*(vector *)shift, *(vector *)rest, *(vector *)scale};                    \
  }                                                                                                \
  TM_INLINE vector type##_rescaled(tm_reduce_op op, type##_part part, type##_terms terms,          \
                                   vector fill) {                                                  \
    const vector d = part.x - terms.shift;                                                         \
    if (op == TM_WHITEN) {                                                                         \
      return type##_pick(part.dropped | (terms.scale == 0), fill, (d - terms.rest) * terms.scale); \
    }                                                                                              \
    const vector result =                                                                          \
        op == TM_SOFTMAX ? type##_exp(part, terms.shift) * terms.scale : d - terms.scale;          \
    return type##_pick(part.dropped, fill, result);                                                \
  }                                                                                                \
  TM_INLINE void type##_rescale_by(tm_reduce_op op, tm_rescaled run, const char *terms,            \
                                   int64_t stride) {                                               \
    const vector fill = type##_all(run.fill);                                                      \
    const type##_terms same = type##_terms_at(terms, 0, 1);                                        \
    EACH_VECTOR(scalar, run.n, {                                                                   \
      const type##_terms own = stride ? type##_terms_at(terms + i * stride, stride, left) : same;  \
      const type##_part part = type##_take(run.values, run.mask, i, left);                         \
      type##_put(run.out, i, left, type##_rescaled(op, part, own, fill));                          \
    });                                                                                            \
  }                                                                                                \
  static void type##_rescale(tm_reduce_op op, tm_rescaled run, const char *terms,                  \
                             int64_t stride) {                                                     \
    if (op == TM_SOFTMAX) {                                                                        \
      type##_rescale_by(TM_SOFTMAX, run, terms, stride);                                           \
    } else if (op == TM_LOG_SOFTMAX) {                                                             \
      type##_rescale_by(TM_LOG_SOFTMAX, run, terms, stride);                                       \
    } else {                                                                                       \
      type##_rescale_by(TM_WHITEN, run, terms, stride);                                            \
    }                                                                                              \
  }                                                                                                \
  static void type##_softmax_row(tm_reduce_op op, tm_rescaled whole) {                             \
    const tm_rescaled run = without_dropped_ends(whole, sizeof(scalar));                           \
    const int64_t before = run.mask - whole.mask;                                                  \
    for (int64_t i = 0; i < before; i++) {                                                         \
      ((scalar *)whole.out)[i] = (type)whole.fill;                                                 \
    }                                                                                              \
    for (int64_t i = before + run.n; i < whole.n; i++) {                                           \
      ((scalar *)whole.out)[i] = (type)whole.fill;                                                 \
    }                                                                                              \
    const double peak = type##_fold(TM_FOLD_MAX, run.values, run.mask, run.n).real;                \
    const vector pivot = type##_all(peak);                                                         \
    vector sums = {0};                                                                             \
    EACH_VECTOR(scalar, run.n, {                                                                   \
      const vector each = type##_exp(type##_take(run.values, run.mask, i, left), pivot);           \
      tm_prefetch_ahead((const scalar *)run.values + i);                                           \
      tm_prefetch_ahead((const scalar *)run.out + i);                                              \
      type##_put(run.out, i, left, each);                                                          \
      sums += each;                                                                                \
    });                                                                                            \
    const double mass = type##_total(sums);                                                        \
    const tm_terms terms = {peak, op == TM_SOFTMAX ? 1 / mass : log(mass)};                        \
    if (op != TM_SOFTMAX || !isfinite(terms.scale)) {                                              \
      type##_rescale(op, run, (const char *)&terms, 0);                                            \
      return;                                                                                      \
    }                                                                                              \
    for (int64_t i = 0; i < run.n; i++) {                                                          \
      ((scalar *)run.out)[i] *= (type)terms.scale;                                                 \
    }                                                                                              \
  }

DEFINE_RESCALE(float, tm_f32, floats, float_flags)
DEFINE_RESCALE(double, tm_f64, doubles, integers)

// NOLINTEND(bugprone-macro-parentheses)

static void narrow(char *restrict to, const char *restrict from, tm_dtype dtype, tm_lane_type type,
                   int64_t n) {
  const tm_f32 *singles = (const tm_f32 *)from;
  const tm_f64 *wide = (const tm_f64 *)from;
  for (int64_t i = 0; dtype == TM_FLOAT32 && i < n; i++) {
    ((tm_f32 *)to)[i] = (float)wide[i];
  }
  for (int64_t i = 0; dtype != TM_FLOAT32 && i < n; i++) {
    const float value = type == TM_LANE_FLOAT ? singles[i] : tm_narrow_for_half(wide[i]);
    ((tm_u16 *)to)[i] = dtype == TM_FLOAT16 ? tm_to_float16(value) : tm_to_bfloat16(value);
  }
}

#define RESCALE_KERNELS                                                                            \
  {{float_rescale, double_rescale}, {float_softmax_row, double_softmax_row}, narrow}
