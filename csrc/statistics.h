// The states that take elements a batch at a time, for reducers.h.
//
// A back end folds a batch to its extreme, the pivot, and then measures the batch against that. So
// nothing overflows or cancels, and the costly step of each state runs once for many elements.
#ifndef TORCHMASK_STATISTICS_H
#define TORCHMASK_STATISTICS_H

#include "states.h"

// What is measured, with d for an element less the pivot.
typedef enum {
  TM_POWERS,       // `sum` of d, and `squares` of d
  TM_EXPONENTIALS, // `sum` of exp(d)
  TM_FIRST_MATCH,  // the first `position` that holds the pivot
} tm_measure;

typedef struct {
  tm_wide pivot;
  int64_t count; // at least 1
  double sum, squares;
  int64_t position;
} tm_batch;

// Variance, joined after Chan, Golub and LeVeque

enum { TM_CENTRE, TM_SQUARES, TM_WEIGHT };

TM_REDUCER void tm_moments_start(tm_state *moments, tm_arithmetic in) {
  (void)in;
  moments->field[TM_CENTRE] = moments->field[TM_SQUARES] = moments->field[TM_WEIGHT] = tm_real(0);
}

TM_REDUCER tm_state tm_moments_of(tm_batch batch) {
  const double offset = batch.sum / (double)batch.count;
  const double squares = batch.squares - batch.sum * offset;
  const bool overflows = isinf(batch.squares) && isfinite(batch.sum);
  const tm_state moments = {{tm_real(batch.pivot.real + offset),
                             tm_real(overflows ? batch.squares : (squares < 0 ? 0 : squares)),
                             tm_real((double)batch.count), tm_real(0)}};
  return moments;
}

TM_REDUCER void tm_moments_combine(tm_state *moments, tm_arithmetic in, const tm_state *other) {
  (void)in;
  const double own = moments->field[TM_WEIGHT].real;
  const double added = other->field[TM_WEIGHT].real;
  if (own == 0) {
    *moments = *other;
  } else if (added > 0) {
    const double gap = other->field[TM_CENTRE].real - moments->field[TM_CENTRE].real;
    const double step = gap * (added / (own + added));
    moments->field[TM_CENTRE].real += step;
    moments->field[TM_SQUARES].real += other->field[TM_SQUARES].real + gap * step * own;
    moments->field[TM_WEIGHT].real = own + added;
  }
}

TM_REDUCER tm_wide tm_var_finish(const tm_state *moments, tm_arithmetic in, tm_tally tally) {
  (void)in;
  return tm_real(moments->field[TM_SQUARES].real / ((double)tally.counted - tally.correction));
}

TM_REDUCER tm_wide tm_std_finish(const tm_state *moments, tm_arithmetic in, tm_tally tally) {
  return tm_real(sqrt(tm_var_finish(moments, in, tally).real));
}

TM_REDUCER tm_wide tm_whiten_finish(const tm_state *moments, tm_arithmetic in, tm_tally tally) {
  return tm_real(1 / sqrt(tm_var_finish(moments, in, tally).real + tally.eps));
}

// Logsumexp and softmax

enum { TM_PEAK, TM_MASS }; // the second is in units of exp(peak)

TM_REDUCER void tm_exponentials_start(tm_state *total, tm_arithmetic in) {
  total->field[TM_PEAK] = tm_identity(TM_FOLD_MAX, in);
  total->field[TM_MASS] = tm_real(0);
}

TM_REDUCER tm_state tm_exponentials_of(tm_batch batch) {
  const double mass = batch.pivot.real == -HUGE_VAL ? 0 : batch.sum;
  const tm_state total = {{batch.pivot, tm_real(mass), tm_real(0), tm_real(0)}};
  return total;
}

TM_REDUCER void tm_exponentials_combine(tm_state *total, tm_arithmetic in, const tm_state *other) {
  const double gap = other->field[TM_PEAK].real - total->field[TM_PEAK].real;
  const double own = total->field[TM_MASS].real;
  const double added = other->field[TM_MASS].real;
  const double shrink = gap == 0 || own == 0 || added == 0 ? 1 : exp(-fabs(gap));
  total->field[TM_MASS].real = gap > 0 ? own * shrink + added : own + added * shrink;
  total->field[TM_PEAK] = tm_folded(TM_FOLD_MAX, in, total->field[TM_PEAK], other->field[TM_PEAK]);
}

TM_REDUCER tm_wide tm_softmax_finish(const tm_state *total, tm_arithmetic in, tm_tally tally) {
  (void)in, (void)tally;
  return tm_real(1 / total->field[TM_MASS].real);
}

TM_REDUCER tm_wide tm_log_softmax_finish(const tm_state *total, tm_arithmetic in, tm_tally tally) {
  (void)in, (void)tally;
  return tm_real(log(total->field[TM_MASS].real));
}

TM_REDUCER tm_wide tm_logsumexp_finish(const tm_state *total, tm_arithmetic in, tm_tally tally) {
  const double peak = total->field[TM_PEAK].real;
  return tm_real(isfinite(peak) ? peak + tm_log_softmax_finish(total, in, tally).real : peak);
}

// Argmax and argmin

enum { TM_EXTREME, TM_POSITION };

// Whether `a` comes strictly before `b`. A NaN comes before every number.
TM_REDUCER bool tm_outranks(tm_fold fold, tm_arithmetic in, tm_wide a, tm_wide b) {
  if (in == TM_INTEGERS) {
    return fold == TM_FOLD_MAX ? a.integer > b.integer : a.integer < b.integer;
  }
  return !isnan(b.real) && !(fold == TM_FOLD_MAX ? a.real <= b.real : a.real >= b.real);
}

#define TM_DEFINE_POSITION(name, fold)                                                             \
  TM_REDUCER void tm_##name##_start(tm_state *best, tm_arithmetic in) {                            \
    best->field[TM_EXTREME] = tm_identity(fold, in);                                               \
    best->field[TM_POSITION] = tm_integer(INT64_MAX);                                              \
  }                                                                                                \
  TM_REDUCER tm_state tm_##name##_of(tm_batch batch) {                                             \
    const tm_state best = {{batch.pivot, tm_integer(batch.position), tm_real(0), tm_real(0)}};     \
    return best;                                                                                   \
  }                                                                                                \
  TM_REDUCER void tm_##name##_combine(tm_state *best, tm_arithmetic in, const tm_state *other) {   \
    const tm_wide own = best->field[TM_EXTREME];                                                   \
    const tm_wide rival = other->field[TM_EXTREME];                                                \
    const bool earlier = other->field[TM_POSITION].integer < best->field[TM_POSITION].integer;     \
    if (earlier ? !tm_outranks(fold, in, own, rival) : tm_outranks(fold, in, rival, own)) {        \
      *best = *other;                                                                              \
    }                                                                                              \
  }

TM_DEFINE_POSITION(argmax, TM_FOLD_MAX)
TM_DEFINE_POSITION(argmin, TM_FOLD_MIN)

TM_REDUCER tm_wide tm_position_finish(const tm_state *best, tm_arithmetic in, tm_tally tally) {
  (void)in, (void)tally;
  return best->field[TM_POSITION];
}

#endif
