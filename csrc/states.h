// What the state of a reduction is made of.
#ifndef TORCHMASK_STATES_H
#define TORCHMASK_STATES_H

#include "backend.h"

#include <math.h>

enum { TM_MOST_FIELDS = 4 };

typedef enum { TM_NO_FOLD, TM_FOLD_ADD, TM_FOLD_MAX, TM_FOLD_MIN } tm_fold;

// What the numbers are. Compensated ones are reals for which a double has no bits to spare.
typedef enum { TM_INTEGERS, TM_REALS, TM_COMPENSATED } tm_arithmetic;

typedef union {
  double real;
  int64_t integer;
} tm_wide;

typedef struct {
  tm_wide field[TM_MOST_FIELDS];
} tm_state;

// What a back end knows of one output, besides its state.
typedef struct {
  int64_t counted;      // at least 1
  int64_t multiplicity; // how many elements each counted one stands for
  double correction, eps;
} tm_tally;

#ifdef __CUDACC__
#define TM_REDUCER static __forceinline__ __host__ __device__
#else
#define TM_REDUCER static inline __attribute__((always_inline))
#endif

TM_REDUCER tm_wide tm_real(double value) {
  tm_wide wide;
  wide.real = value;
  return wide;
}

TM_REDUCER tm_wide tm_integer(int64_t value) {
  tm_wide wide;
  wide.integer = value;
  return wide;
}

// The value that a fold leaves out.
TM_REDUCER tm_wide tm_identity(tm_fold fold, tm_arithmetic in) {
  if (in == TM_INTEGERS) {
    return tm_integer(fold == TM_FOLD_MAX ? INT64_MIN : fold == TM_FOLD_MIN ? INT64_MAX : 0);
  }
  return tm_real(fold == TM_FOLD_MAX ? -HUGE_VAL : fold == TM_FOLD_MIN ? HUGE_VAL : 0);
}

// A sum of integers wraps. A comparison takes a NaN, and never replaces one.
TM_REDUCER tm_wide tm_folded(tm_fold fold, tm_arithmetic in, tm_wide total, tm_wide x) {
  if (in == TM_INTEGERS) {
    const bool beats = fold == TM_FOLD_MAX ? x.integer > total.integer : x.integer < total.integer;
    return tm_integer(fold == TM_FOLD_ADD ? (int64_t)((uint64_t)total.integer + (uint64_t)x.integer)
                      : beats             ? x.integer
                                          : total.integer);
  }
  const bool beats = fold == TM_FOLD_MAX ? x.real > total.real : x.real < total.real;
  const double ordered = beats ? x.real : total.real;
  return tm_real(fold == TM_FOLD_ADD ? total.real + x.real : isnan(x.real) ? x.real : ordered);
}

#endif
