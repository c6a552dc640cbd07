// Template: softmax, log-softmax and whitening of one run. In an inline function `op` is a
// constant.

// `rest` is what rounding took from the shift.
typedef struct {
  Vector shift, rest, scale;
} TYPED(terms);

TM_INLINE Vector TYPED(rescaled)(tm_reduce_op op, Part part, TYPED(terms) terms, Vector fill) {
  const Vector d = part.x - terms.shift;
  if (op == TM_WHITEN) {
    const Choice kept = part.kept & TYPED(differs)(terms.scale, (Vector){0});
    return TYPED(pick)(kept, (d - terms.rest) * terms.scale, fill);
  }
  const Vector result = op == TM_SOFTMAX ? TYPED(exp)(d, part.kept) * terms.scale : d - terms.scale;
  return TYPED(pick)(part.kept, result, fill);
}

// By `lanes`, or if that is NULL by `same`.
TM_INLINE void TYPED(rescale_as)(tm_reduce_op op, tm_rescaled run, TYPED(terms) same,
                                 const tm_term_lanes *lanes) {
  const Vector fill = TYPED(all)((Number)run.fill);
  EACH_VECTOR(run.n, {
    TYPED(terms) terms = same;
    if (lanes) {
      terms.shift = TYPED(get)(lanes->shift, i, left);
      terms.rest = TYPED(get)(lanes->rest, i, left);
      terms.scale = TYPED(get)(lanes->scale, i, left);
    }
    if (op == TM_SOFTMAX) { // the others are short enough for the hardware to keep ahead
      tm_prefetch_later((const Element *)run.values + i);
      tm_prefetch_later((const Element *)run.out + i);
      tm_prefetch_later(run.mask + i);
    }
    const Part part = TYPED(take)(run.values, run.mask, i, left);
    TYPED(put)(run.out, i, left, TYPED(rescaled)(op, part, terms, fill));
  });
}

TM_INLINE void TYPED(rescale_by)(tm_reduce_op op, tm_rescaled run, TYPED(terms) same,
                                 const tm_term_lanes *lanes) {
  TM_ASSUME(run.mask);
  if (op == TM_SOFTMAX) {
    TYPED(rescale_as)(TM_SOFTMAX, run, same, lanes);
  } else if (op == TM_LOG_SOFTMAX) {
    TYPED(rescale_as)(TM_LOG_SOFTMAX, run, same, lanes);
  } else {
    TYPED(rescale_as)(TM_WHITEN, run, same, lanes);
  }
}

static void TYPED(rescale)(tm_reduce_op op, tm_rescaled run, tm_terms terms) {
  const Number shift = (Number)terms.shift;
  const TYPED(terms) same = {TYPED(all)(shift), TYPED(all)((Number)(terms.shift - shift)),
                             TYPED(all)((Number)terms.scale)};
  TYPED(rescale_by)(op, run, same, NULL);
}

static void TYPED(rescale_lanes)(tm_reduce_op op, tm_rescaled run, const tm_term_lanes *terms) {
  TM_ASSUME(terms);
  TYPED(rescale_by)(op, run, (TYPED(terms)){{0}, {0}, {0}}, terms);
}

// The greatest kept element. A NaN is passed over, and shows in the sum of the powers.
TM_INLINE Number TYPED(peak)(tm_rescaled run) {
  const Vector lowest = TYPED(identity)(TM_FOLD_MAX);
  Vector peaks[2] = {lowest, lowest};
  EACH_VECTOR(run.n, {
    const Part part = TYPED(take)(run.values, run.mask, i, left);
    const Vector raised = TYPED(pick)(part.kept, TYPED(higher)(part.x, peaks[0]), peaks[0]);
    peaks[0] = peaks[1]; // two chains, in turn
    peaks[1] = raised;
  });
  return TYPED(highest_lane)(TYPED(higher)(peaks[0], peaks[1]));
}

// The sum of exp(x - peak). This takes long enough to fetch the next row on the way.
TM_INLINE double TYPED(mass)(tm_rescaled run, Number peak, bool stores, int64_t next_row) {
  enum { PIECE = 256 * WHOLE }; // bounds the error of a lane's sum
  const int64_t ahead = tm_max(next_row, TM_AHEAD_BYTES / sizeof(Number));
  double mass = 0;
  for (int64_t at = 0; at < run.n; at += PIECE) {
    Vector sums = {0};
    EACH_VECTOR(tm_min(PIECE, run.n - at), {
      tm_prefetch_past((const Element *)run.values + at + i, ahead * (int64_t)sizeof(Number));
      tm_prefetch_past(run.mask + at + i, ahead);
      tm_prefetch_later((const Element *)run.out + at + i);
      const Part part = TYPED(take)(run.values, run.mask, at + i, left);
      const Vector each = TYPED(exp)(part.x - peak, part.kept);
      sums += each;
      if (stores) {
        TYPED(put)(run.out, at + i, left, each);
      }
    });
    mass += TYPED(total)(sums);
  }
  return mass;
}

static void TYPED(softmax_row)(tm_reduce_op op, tm_rescaled whole, const tm_f64 *weights) {
  const tm_rescaled run = without_dropped_ends(whole, sizeof(Number));
  const int64_t before = run.mask - whole.mask;
  TM_ASSUME(run.mask);
  for (int64_t i = 0; i < before; i++) {
    ((Element *)whole.out)[i] = (Number)whole.fill;
  }
  for (int64_t i = before + run.n; i < whole.n; i++) {
    ((Element *)whole.out)[i] = (Number)whole.fill;
  }
  const Number peak = TYPED(peak)(run);
  if (op != TM_SOFTMAX) {
    TYPED(rescale)(op, run, (tm_terms){peak, log(TYPED(mass)(run, peak, false, whole.n))});
    return;
  }
  const double scale = (weights ? *weights : 1) / TYPED(mass)(run, peak, true, whole.n);
  if (!isfinite((Number)scale) ||
      signbit(scale)) { // a product would not leave a dropped 0 as it is
    EACH_VECTOR(run.n, {
      const Part part = TYPED(take)(run.out, run.mask, i, left);
      TYPED(put)(run.out, i, left, TYPED(only)(part.kept, part.x * (Number)scale));
    });
    return;
  }
  EACH_VECTOR(run.n, TYPED(put)(run.out, i, left, TYPED(get)(run.out, i, left) * (Number)scale));
}
