// Template: the tm_state_kernels of each of TM_BATCHED_STATES. `kind` is a constant.

// Lowers each lane of `first` to that of `here`, where the part holds its pivot.
TM_INLINE Flags TYPED(match)(Part part, Vector pivot, Flags here, Flags first) {
  const Vector same = part.x;
  const Flags hit = ((part.x == pivot) | (part.x != same)) & (here < first);
  return (Flags)TYPED(pick)(part.kept, TYPED(blend)(hit, (Vector)here, (Vector)first),
                            (Vector)first);
}

TM_INLINE int64_t TYPED(match_among)(const char *values, const uint8_t *mask, int64_t n,
                                     Vector pivot) {
  Flags first = (Flags){0} + (int)n;
  EACH_VECTOR(n, {
    const Flags here = TYPED(lane_numbers)() + (int)i;
    first = TYPED(match)(TYPED(take)(values, mask, i, left), pivot, here, first);
  });
#pragma GCC unroll 4
  for (int half = WHOLE / 2; half > 0; half /= 2) {
    const Flags other = (Flags)TYPED(swapped)((Vector)first, half);
    first = (Flags)TYPED(blend)(other < first, (Vector)other, (Vector)first);
  }
  return first[0];
}

// Passes over the stretches that do not hold the pivot even in a dropped place.
TM_INLINE int64_t TYPED(first_match)(const char *values, const uint8_t *mask, int64_t n,
                                     Vector pivot, bool is_nan) {
  enum { STRETCH = 8 * WHOLE };
  for (int64_t at = 0;; at += STRETCH) {
    const Vector *x = (const Vector *)((const Element *)values + at);
    const int64_t own = tm_min(STRETCH, n - at);
    if (own == STRETCH && !is_nan) {
      const Flags equal = ((x[0] == pivot) | (x[1] == pivot)) |
                          ((x[2] == pivot) | (x[3] == pivot)) |
                          ((x[4] == pivot) | (x[5] == pivot)) | ((x[6] == pivot) | (x[7] == pivot));
      if (at + STRETCH < n && sum_bytes((bytes)equal) == 0) {
        continue;
      }
    }
    const int64_t found = TYPED(match_among)((const char *)x, mask ? mask + at : NULL, own, pivot);
    if (found < own || at + own == n) {
      return at + found;
    }
  }
}

TM_INLINE void TYPED(measure)(tm_measure measure, Part part, Vector pivot, Vector *sum,
                              Vector *squares) {
#ifdef MANTISSA
  if (measure == TM_EXPONENTIALS) {
    *sum += TYPED(exp)(part.x - pivot, part.kept);
  } else {
    const Vector d = TYPED(only)(part.kept, part.x - pivot);
    *sum += d;
    *squares += d * d;
  }
#else // only positions are measured in integers
  (void)measure, (void)part, (void)pivot, (void)sum, (void)squares;
#endif
}

TM_INLINE void TYPED(add_batch)(tm_state_kind kind, tm_states into, const char *values,
                                const uint8_t *mask, int64_t n, int64_t count, int64_t position) {
  const tm_measure measure = tm_measure_of(kind);
  tm_batch batch = {.count = count, .position = position};
  // Powers need only a pivot that lies among the elements.
  batch.pivot = measure == TM_POWERS
                    ? TYPED(widened)(((const Element *)values)[mask ? first_kept(mask, n) : 0])
                    : TYPED(fold)(tm_fold_of(kind), values, mask, n);
  const Vector pivot = TYPED(all)((Number)batch.pivot.FIELD);
  if (measure == TM_FIRST_MATCH) {
    const bool is_nan = ARITHMETIC != TM_INTEGERS && isnan(batch.pivot.real);
    batch.position += TYPED(first_match)(values, mask, n, pivot, is_nan);
  } else {
    Vector sum = {0};
    Vector squares = {0};
    EACH_VECTOR(n, {
      if (measure == TM_EXPONENTIALS) { // which take long enough to hide the next batch's reads
        tm_prefetch_later((const Element *)values + i);
      }
      TYPED(measure)(measure, TYPED(take)(values, mask, i, left), pivot, &sum, &squares);
    });
    batch.sum = (double)TYPED(fold_vector)(TM_FOLD_ADD, sum);
    batch.squares = (double)TYPED(fold_vector)(TM_FOLD_ADD, squares);
  }
  TYPED(absorb)(kind, into, 0, tm_state_of(kind, batch));
}

TM_INLINE void TYPED(add_batches)(tm_state_kind kind, tm_states into, tm_short_rows all) {
  for (int64_t at = 0; at < all.rows * all.n; at += all.n, into.first++, all.counts++) {
    if (*all.counts > 0) {
      TYPED(add_batch)(kind, into, all.values + at * sizeof(Number), all.mask + at, all.n,
                       *all.counts, 0);
    }
  }
}

// A batch that is measured against the peak so far is added without an exp in double.
TM_INLINE void TYPED(start_pivots)(tm_state_kind kind, char *pivots, tm_states from, int64_t n) {
  for (int64_t i = 0; tm_measure_of(kind) == TM_EXPONENTIALS && i < n; i++) {
    ((Element *)pivots)[i] = (Number)TYPED(load)(kind, from, i).field[TM_PEAK].FIELD;
  }
}

TM_INLINE void TYPED(measure_lanes)(tm_state_kind kind, tm_batch_lanes lanes, const char *values,
                                    const uint8_t *mask, int64_t n, int row) {
  const tm_measure measure = tm_measure_of(kind);
  const Flags here = (Flags){0} + (row - TM_BATCH_ROWS); // rows count up to 0, where a lane starts
  EACH_VECTOR(n, {
    tm_prefetch_past((const Element *)values + i, lanes.next_values);
    if (mask) {
      tm_prefetch_past(mask + i, lanes.next_mask);
    }
    const Part part = TYPED(take)(values, mask, i, left);
    const Vector pivot = TYPED(get)(lanes.pivots, i, WHOLE);
    Vector *sum = (Vector *)((Element *)lanes.sums + i);
    if (measure == TM_FIRST_MATCH) {
      *sum = (Vector)TYPED(match)(part, pivot, here, (Flags)*sum);
    } else {
      TYPED(measure)(measure, part, pivot, sum, (Vector *)((Element *)lanes.squares + i));
    }
  });
}

TM_INLINE void TYPED(add_lanes)(tm_state_kind kind, tm_states into, tm_batch_lanes lanes,
                                const uint8_t *counts, int whole_rows, int64_t n,
                                int64_t position) {
  const bool locates = tm_measure_of(kind) == TM_FIRST_MATCH;
  for (int64_t i = 0; i < n; i++) {
    const int64_t row =
        sizeof(Number) == 4 ? ((const tm_i32 *)lanes.sums)[i] : ((const tm_i64 *)lanes.sums)[i];
    const tm_batch batch = {TYPED(widened)(((const Element *)lanes.pivots)[i]),
                            counts[i] + whole_rows, (double)((const Element *)lanes.sums)[i],
                            (double)((const Element *)lanes.squares)[i],
                            locates ? position + row + TM_BATCH_ROWS : 0};
    if (batch.count > 0) {
      TYPED(absorb)(kind, into, i, tm_state_of(kind, batch));
    }
  }
}

// The table's entries, each of which only supplies the constant.

#define ENTRIES(kind, name, ...)                                                                   \
  static void TYPED(name##_add_batch)(tm_states into, const char *x, const uint8_t *m, int64_t n,  \
                                      int64_t count, int64_t position) {                           \
    TYPED(add_batch)(kind, into, x, m, n, count, position);                                        \
  }                                                                                                \
  static void TYPED(name##_across_rows)(tm_states into, tm_short_rows all) {                       \
    TYPED(add_batches)(kind, into, all);                                                           \
  }                                                                                                \
  static void TYPED(name##_start_pivots)(char *pivots, tm_states from, int64_t n) {                \
    TYPED(start_pivots)(kind, pivots, from, n);                                                    \
  }                                                                                                \
  static void TYPED(name##_measure_lanes)(tm_batch_lanes lanes, const char *x, const uint8_t *m,   \
                                          int64_t n, int row) {                                    \
    TYPED(measure_lanes)(kind, lanes, x, m, n, row);                                               \
  }                                                                                                \
  static void TYPED(name##_add_lanes)(tm_states into, tm_batch_lanes lanes, const uint8_t *counts, \
                                      int whole_rows, int64_t n, int64_t position) {               \
    TYPED(add_lanes)(kind, into, lanes, counts, whole_rows, n, position);                          \
  }
TM_BATCHED_STATES(ENTRIES)
#undef ENTRIES
