// Template: the cross entropy of one row of logits, and its gradient in their place. In an inline
// function the bools are constants.

TM_INLINE Vector TYPED(tanh)(Vector a) {
  const Choice is_positive = TYPED(reaches)(a, (Vector){0});
  const Vector d = TYPED(higher)(TYPED(all)(-40), TYPED(pick)(is_positive, a, -a) * -2);
  const Vector less_one = TYPED(exponential)(d, true), size = less_one / (-2 - less_one);
  return TYPED(pick)(is_positive, size, -size);
}

// Leaves the tanh of a soft cap in the row. Returns the greatest of what is there, times `unit`.
TM_INLINE Number TYPED(peak_of_logits)(char *row, int64_t n, Number unit, Number inner, bool caps) {
  Vector peaks = TYPED(identity)(TM_FOLD_MAX);
  EACH_VECTOR(n, {
    Vector x = TYPED(get)(row, i, left);
    if (caps) {
      x = TYPED(tanh)(x * inner);
      TYPED(put)(row, i, left, x);
    }
    peaks = TYPED(pick)(TYPED(first_lanes)(left), TYPED(higher)(x * unit, peaks), peaks);
  });
  return TYPED(highest_lane)(peaks);
}

// Over a row, with d = z - peak for each logit z and its class's weight w.
typedef struct {
  double mass, weighted, weights; // the sums of exp(d), of w * d and of w
} TYPED(row_sums);

TM_INLINE Vector TYPED(class_weights)(const tm_cross_entropy *plan, int64_t i, int64_t left) {
  return plan->weights ? TYPED(get)(plan->weights, i, left) : TYPED(all)(1);
}

// A product that is rounded before the peak is taken from it, so that the peak's own gives 0.
TM_INLINE Vector TYPED(below_peak)(Vector x, Number unit, Number peak) {
  return TYPED(higher)(TYPED(all)(-INFINITY), x * unit) - peak;
}

TM_INLINE TYPED(row_sums) TYPED(sums_of_logits)(const tm_cross_entropy *plan, char *row,
                                                Number unit, Number peak, bool stores) {
  enum { PIECE = 256 * WHOLE }; // bounds the error of a lane's sum
  TYPED(row_sums) sums = {0, 0, 0};
  for (int64_t at = 0; at < plan->classes; at += PIECE) {
    Vector mass = {0}, weighted = {0}, weights = {0};
    EACH_VECTOR(tm_min(PIECE, plan->classes - at), {
      const Choice inside = TYPED(first_lanes)(left);
      const Vector d = TYPED(below_peak)(TYPED(get)(row, at + i, left), unit, peak);
      const Vector power = TYPED(exp)(d, inside);
      mass += power;
      if (plan->smoothing != 0) {
        const Vector w = TYPED(class_weights)(plan, at + i, left);
        weighted += TYPED(only)(inside, w * d);
        weights += TYPED(only)(inside, w);
      }
      if (stores) {
        TYPED(put)(row, at + i, left, power);
      }
    });
    sums.mass += TYPED(total)(mass);
    sums.weighted += TYPED(total)(weighted);
    sums.weights += TYPED(total)(weights);
  }
  return sums;
}

TM_INLINE void TYPED(cross_entropy_as)(const tm_cross_entropy *given, int64_t r, bool caps) {
  const tm_cross_entropy own = *given, *plan = &own; // which no store can change
  char *row = plan->logits + r * plan->classes * (int64_t)sizeof(Number);
  const int64_t target = ((const tm_i64 *)plan->targets)[r];
  const Number unit = (Number)(caps ? plan->softcap : plan->scale);
  const Number inner = caps ? (Number)(plan->scale / plan->softcap) : 1;
  const Number peak = TYPED(peak_of_logits)(row, plan->classes, unit, inner, caps);
  const Number chosen = ((Element *)row)[target];
  const TYPED(row_sums) sums = TYPED(sums_of_logits)(plan, row, unit, peak, !caps && plan->shares);
  const tm_row_loss terms = tm_row_loss_of(
      plan, plan->weights ? ((const Element *)plan->weights)[target] : 1,
      TYPED(below_peak)(TYPED(all)(chosen), unit, peak)[0], sums.mass, sums.weighted, sums.weights);
  ((Element *)plan->losses)[r] = (Number)terms.loss;
  if (!plan->shares) {
    return;
  }
  const double share = ((const Element *)plan->shares)[r] * plan->scale;
  const Number of_power = (Number)(terms.of_power * share);
  const Number of_weight = (Number)(terms.of_weight * share);
  EACH_VECTOR(plan->classes, {
    const Vector x = TYPED(get)(row, i, left);
    Vector gradient =
        of_power *
        (caps ? TYPED(exp)(TYPED(below_peak)(x, unit, peak), TYPED(first_lanes)(left)) : x);
    if (plan->smoothing != 0) {
      gradient -= TYPED(class_weights)(plan, i, left) * of_weight;
    }
    TYPED(put)(row, i, left, caps ? (Vector)(gradient * (1 - x * x)) : gradient);
  });
  ((Element *)row)[target] -= (Number)(terms.of_target * share) * (caps ? 1 - chosen * chosen : 1);
}

static void TYPED(cross_entropy_row)(const tm_cross_entropy *plan, int64_t r) {
  if (plan->softcap != 0) {
    TYPED(cross_entropy_as)(plan, r, true);
  } else {
    TYPED(cross_entropy_as)(plan, r, false);
  }
}
