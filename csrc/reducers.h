// Each reduction, defined once for the CPU and for CUDA.
//
// A state is a few fields, with three functions: start, add and combine. A reduction is a state and
// a function that finishes it. The back ends count the kept elements, and where there is none they
// store `empty` and do not finish.
#ifndef TORCHMASK_REDUCERS_H
#define TORCHMASK_REDUCERS_H

#include "statistics.h"

// The states: X(kind, prefix of its functions, fold, fields, fields when compensated).
// A fold is a promise that adding it gives what adding its elements would, and lets a back end use
// vectors. With TM_NO_FOLD, `add` gets each kept element.
#define TM_STATES(X)                                                                               \
  X(TM_STATE_SUM, sum, TM_FOLD_ADD, 1, 2)                                                          \
  X(TM_STATE_MAX, max, TM_FOLD_MAX, 1, 1)                                                          \
  X(TM_STATE_MIN, min, TM_FOLD_MIN, 1, 1)

// The states of statistics.h: X(kind, prefix, fold that gives the pivot, fields, measure).
#define TM_BATCHED_STATES(X)                                                                       \
  X(TM_STATE_MOMENTS, moments, TM_FOLD_MAX, 3, TM_POWERS)                                          \
  X(TM_STATE_EXPONENTIALS, exponentials, TM_FOLD_MAX, 2, TM_EXPONENTIALS)                          \
  X(TM_STATE_ARGMAX, argmax, TM_FOLD_MAX, 2, TM_FIRST_MATCH)                                       \
  X(TM_STATE_ARGMIN, argmin, TM_FOLD_MIN, 2, TM_FIRST_MATCH)

// The reductions: X(op, state, finish, traits, default of `empty`).
// For an integer result, an infinite `empty` stands for the end of its range.
#define TM_REDUCTIONS(X)                                                                           \
  X(TM_SUM, TM_STATE_SUM, tm_sum_finish, TM_TAKES_INTEGERS | TM_WIDENS_INTEGERS, 0)                \
  X(TM_MEAN, TM_STATE_SUM, tm_mean_finish, 0, NAN)                                                 \
  X(TM_AMAX, TM_STATE_MAX, tm_extreme_finish, TM_TAKES_INTEGERS, -INFINITY)                        \
  X(TM_AMIN, TM_STATE_MIN, tm_extreme_finish, TM_TAKES_INTEGERS, INFINITY)                         \
  X(TM_VAR, TM_STATE_MOMENTS, tm_var_finish, TM_CORRECTS, NAN)                                     \
  X(TM_STD, TM_STATE_MOMENTS, tm_std_finish, TM_CORRECTS, NAN)                                     \
  X(TM_WHITEN, TM_STATE_MOMENTS, tm_whiten_finish, TM_CORRECTS | TM_RESCALES, 0)                   \
  X(TM_LOGSUMEXP, TM_STATE_EXPONENTIALS, tm_logsumexp_finish, 0, -INFINITY)                        \
  X(TM_SOFTMAX, TM_STATE_EXPONENTIALS, tm_softmax_finish, TM_RESCALES, 0)                          \
  X(TM_LOG_SOFTMAX, TM_STATE_EXPONENTIALS, tm_log_softmax_finish, TM_RESCALES, 0)                  \
  X(TM_ARGMAX, TM_STATE_ARGMAX, tm_position_finish, TM_TAKES_INTEGERS | TM_LOCATES, -1)            \
  X(TM_ARGMIN, TM_STATE_ARGMIN, tm_position_finish, TM_TAKES_INTEGERS | TM_LOCATES, -1)            \
  X(TM_COUNT, TM_MASK_ALONE, tm_count_finish, TM_TAKES_INTEGERS | TM_WIDENS_INTEGERS, 0)           \
  X(TM_ANY, TM_MASK_ALONE, tm_any_finish, TM_TAKES_INTEGERS | TM_STOPS_EARLY, 0)                   \
  X(TM_ALL, TM_MASK_ALONE, tm_all_finish, TM_TAKES_INTEGERS | TM_STOPS_EARLY | TM_COUNTS_CLEAR, 1)

enum {
  TM_TAKES_INTEGERS = 1 << 0,  // and bool
  TM_WIDENS_INTEGERS = 1 << 1, // their result is int64; any other has the dtype of the input
  TM_STOPS_EARLY = 1 << 2,     // one counted element decides the result
  TM_COUNTS_CLEAR = 1 << 3,    // it counts the elements that the mask drops
  TM_CORRECTS = 1 << 4,        // a count of at most the correction is as good as none
  TM_LOCATES = 1 << 5,         // the result is an int64 position among the reduced elements
  TM_RESCALES = 1 << 6,        // the result is tm_terms: the first field, and what `finish` gives
};

// Sum and mean

enum { TM_TOTAL, TM_LOST }; // the second is what the first has lost to rounding

TM_REDUCER void tm_sum_start(tm_state *sum, tm_arithmetic in) {
  sum->field[TM_TOTAL] = sum->field[TM_LOST] = tm_identity(TM_FOLD_ADD, in);
}

TM_REDUCER void tm_sum_add(tm_state *sum, tm_arithmetic in, tm_wide x) {
  const tm_wide before = sum->field[TM_TOTAL];
  const tm_wide after = tm_folded(TM_FOLD_ADD, in, before, x);
  if (in == TM_COMPENSATED) { // Knuth's two-sum
    const double added = after.real - before.real;
    sum->field[TM_LOST].real += (before.real - (after.real - added)) + (x.real - added);
  }
  sum->field[TM_TOTAL] = after;
}

TM_REDUCER void tm_sum_combine(tm_state *sum, tm_arithmetic in, const tm_state *other) {
  tm_sum_add(sum, in, other->field[TM_TOTAL]);
  if (in == TM_COMPENSATED) {
    sum->field[TM_LOST].real += other->field[TM_LOST].real;
  }
}

TM_REDUCER tm_wide tm_sum_finish(const tm_state *sum, tm_arithmetic in, tm_tally tally) {
  (void)tally;
  const double lost = in == TM_COMPENSATED ? sum->field[TM_LOST].real : 0;
  return lost != 0 && isfinite(lost) ? tm_real(sum->field[TM_TOTAL].real + lost)
                                     : sum->field[TM_TOTAL];
}

TM_REDUCER tm_wide tm_mean_finish(const tm_state *sum, tm_arithmetic in, tm_tally tally) {
  return tm_real(tm_sum_finish(sum, in, tally).real / (double)tally.counted);
}

// Maximum and minimum: the state is the fold itself.

#define TM_DEFINE_EXTREME(name, fold)                                                              \
  TM_REDUCER void tm_##name##_start(tm_state *extreme, tm_arithmetic in) {                         \
    extreme->field[0] = tm_identity(fold, in);                                                     \
  }                                                                                                \
  TM_REDUCER void tm_##name##_add(tm_state *extreme, tm_arithmetic in, tm_wide x) {                \
    extreme->field[0] = tm_folded(fold, in, extreme->field[0], x);                                 \
  }                                                                                                \
  TM_REDUCER void tm_##name##_combine(tm_state *extreme, tm_arithmetic in,                         \
                                      const tm_state *other) {                                     \
    tm_##name##_add(extreme, in, other->field[0]);                                                 \
  }

TM_DEFINE_EXTREME(max, TM_FOLD_MAX)
TM_DEFINE_EXTREME(min, TM_FOLD_MIN)

TM_REDUCER tm_wide tm_extreme_finish(const tm_state *extreme, tm_arithmetic in, tm_tally tally) {
  (void)in, (void)tally;
  return extreme->field[0];
}

// Count, any and all

TM_REDUCER tm_wide tm_count_finish(const tm_state *none, tm_arithmetic in, tm_tally tally) {
  (void)none, (void)in;
  return tm_integer(tally.counted * tally.multiplicity);
}

TM_REDUCER tm_wide tm_any_finish(const tm_state *none, tm_arithmetic in, tm_tally tally) {
  (void)none, (void)in, (void)tally;
  return tm_integer(1);
}

TM_REDUCER tm_wide tm_all_finish(const tm_state *none, tm_arithmetic in, tm_tally tally) {
  (void)none, (void)in, (void)tally;
  return tm_integer(0);
}

// What the back ends call. With a constant first argument, each switch folds away.
// NOLINTBEGIN(bugprone-branch-clone): rows of a table may agree

#define TM_KIND(kind, ...) kind,
typedef enum {
  TM_STATES(TM_KIND) TM_BATCHED_STATES(TM_KIND) TM_MASK_ALONE,
  TM_STATE_KINDS
} tm_state_kind;

typedef struct {
  tm_state_kind state;
  int traits;
  double empty;
} tm_reducer;

#define TM_REDUCER_CASE(op, state, finish, traits, empty)                                          \
  case op: {                                                                                       \
    const tm_reducer reducer = {state, traits, empty};                                             \
    return reducer;                                                                                \
  }
TM_REDUCER tm_reducer tm_reducer_of(tm_reduce_op op) {
  switch (op) { TM_REDUCTIONS(TM_REDUCER_CASE) }
  __builtin_unreachable();
}

#define TM_FIELDS_CASE(kind, name, fold, fields, compensated)                                      \
  case kind:                                                                                       \
    return in == TM_COMPENSATED ? (compensated) : (fields);
#define TM_BATCHED_FIELDS_CASE(kind, name, fold, fields, measure)                                  \
  case kind:                                                                                       \
    return fields;
TM_REDUCER int tm_fields_of(tm_state_kind kind, tm_arithmetic in) {
  switch (kind) {
    TM_STATES(TM_FIELDS_CASE)
    TM_BATCHED_STATES(TM_BATCHED_FIELDS_CASE)
  default:
    return 0;
  }
}

#define TM_FOLD_CASE(kind, name, fold, ...)                                                        \
  case kind:                                                                                       \
    return fold;
TM_REDUCER tm_fold tm_fold_of(tm_state_kind kind) {
  switch (kind) {
    TM_STATES(TM_FOLD_CASE)
    TM_BATCHED_STATES(TM_FOLD_CASE)
  default:
    return TM_NO_FOLD;
  }
}

#define TM_MEASURE_CASE(kind, name, fold, fields, measure)                                         \
  case kind:                                                                                       \
    return measure;
TM_REDUCER tm_measure tm_measure_of(tm_state_kind batched) {
  switch (batched) {
    TM_BATCHED_STATES(TM_MEASURE_CASE)
  default:
    __builtin_unreachable();
  }
}

#define TM_START_CASE(kind, name, ...)                                                             \
  case kind:                                                                                       \
    tm_##name##_start(state, in);                                                                  \
    break;
TM_REDUCER void tm_start(tm_state_kind kind, tm_state *state, tm_arithmetic in) {
  switch (kind) {
    TM_STATES(TM_START_CASE)
    TM_BATCHED_STATES(TM_START_CASE)
  default:
    __builtin_unreachable();
  }
}

#define TM_ADD_CASE(kind, name, ...)                                                               \
  case kind:                                                                                       \
    tm_##name##_add(state, in, x);                                                                 \
    break;
TM_REDUCER void tm_add(tm_state_kind plain, tm_state *state, tm_arithmetic in, tm_wide x) {
  switch (plain) {
    TM_STATES(TM_ADD_CASE)
  default:
    __builtin_unreachable();
  }
}

#define TM_OF_CASE(kind, name, ...)                                                                \
  case kind:                                                                                       \
    return tm_##name##_of(batch);
TM_REDUCER tm_state tm_state_of(tm_state_kind batched, tm_batch batch) {
  switch (batched) {
    TM_BATCHED_STATES(TM_OF_CASE)
  default:
    __builtin_unreachable();
  }
}

#define TM_COMBINE_CASE(kind, name, ...)                                                           \
  case kind:                                                                                       \
    tm_##name##_combine(state, in, other);                                                         \
    break;
TM_REDUCER void tm_combine(tm_state_kind kind, tm_state *state, tm_arithmetic in,
                           const tm_state *other) {
  switch (kind) {
    TM_STATES(TM_COMBINE_CASE)
    TM_BATCHED_STATES(TM_COMBINE_CASE)
  default:
    __builtin_unreachable();
  }
}

#define TM_FINISH_CASE(op, state, finish, ...)                                                     \
  case op:                                                                                         \
    return kind == (state) ? finish(of, in, tally) : tm_integer(0);
// `kind` is the state of `op`. Where only that is constant, it still rules out the other cases.
TM_REDUCER tm_wide tm_finish(tm_state_kind kind, tm_reduce_op op, const tm_state *of,
                             tm_arithmetic in, tm_tally tally) {
  switch (op) { TM_REDUCTIONS(TM_FINISH_CASE) }
  __builtin_unreachable();
}

// NOLINTEND(bugprone-branch-clone)

#endif
