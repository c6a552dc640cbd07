// Template: comparisons and the exponential, for reals.

#if !defined(float_higher)
// `a` if it is greater than `b`, and otherwise `b`. So a NaN in `a` is passed over.
TM_INLINE Vector TYPED(higher)(Vector a, Vector b) {
  return TYPED(blend)(a > b, a, b);
}
#endif

#ifndef HAS_MASK_REGISTERS
// Both hold for a NaN.
TM_INLINE Choice TYPED(reaches)(Vector a, Vector b) {
  return ~(a < b);
}

TM_INLINE Choice TYPED(differs)(Vector a, Vector b) {
  return a != b;
}
#endif

TM_INLINE Vector TYPED(only)(Choice kept, Vector x) {
  return TYPED(pick)(kept, x, (Vector){0});
}

TM_INLINE double TYPED(total)(Vector sums) {
  return TYPED(fold_vector)(TM_FOLD_ADD, sums);
}

TM_INLINE Number TYPED(highest_lane)(Vector x) {
#pragma GCC unroll 4
  for (int half = WHOLE / 2; half > 0; half /= 2) {
    x = TYPED(higher)(x, TYPED(swapped)(x, half));
  }
  return x[0];
}

// exp(d), or that less 1, for a d of at most 0 that does not underflow. It is 2^k exp(r), with r so
// small that a short series is exact. Adding ROUNDER leaves the exponent of 2^k in the low bits.
// ln 2 is split so that k times its HIGH part is exact.
TM_INLINE Vector TYPED(exponential)(Vector d, bool less_one) {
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
#if MANTISSA == 23
  typedef float_words Words;
  enum { DEGREE = 7 };
  const Number ROUNDER = 0x1.8p23F + 127, HIGH = 0x1.63p-1F, LOW = -2.1219444005469057e-4F;
#else
  typedef wrapping Words;
  enum { DEGREE = 13 };
  const Number ROUNDER = 0x1.8p52 + 1023, HIGH = 0x1.62e42feep-1, LOW = 1.9082149292705877e-10;
#endif
  const Vector rounded =
      TYPED(multiply_add)(d, TYPED(all)((Number)1.4426950408889634), TYPED(all)(ROUNDER));
  const Vector k = rounded - ROUNDER;
  const Vector rough = TYPED(multiply_add)(k, TYPED(all)(-HIGH), d);
  const Vector r = TYPED(multiply_add)(k, TYPED(all)(-LOW), rough);
  const Vector square = r * r;
  Vector series = {0}; // in pairs of terms, which halves the chain of dependent steps
#pragma GCC unroll 16
  for (int power = DEGREE; power > 1; power -= 2) {
    const Vector pair = TYPED(multiply_add)(TYPED(all)((Number)INVERSE_FACTORIALS[power]), r,
                                            TYPED(all)((Number)INVERSE_FACTORIALS[power - 1]));
    series = power == DEGREE ? pair : (Vector)TYPED(multiply_add)(series, square, pair);
  }
  const Vector scale = (Vector)((Words)rounded << MANTISSA);
  return TYPED(multiply_add)(TYPED(multiply_add)(series, square, r), scale,
                             less_one ? (Vector)(scale - 1) : scale);
}

// exp(d) where kept, for a d of at most 0, and 0 elsewhere.
TM_INLINE Vector TYPED(exp)(Vector d, Choice kept) {
  const Choice is_normal = TYPED(reaches)(d, TYPED(all)(MANTISSA == 23 ? -87 : -708));
  return TYPED(only)(kept & is_normal, TYPED(exponential)(d, false));
}
