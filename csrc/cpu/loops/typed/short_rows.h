// Template: softmax and log-softmax of many short rows. In an inline function `op` is a constant.
//
// Work on elements runs straight across the ends of rows, in full vectors. Work on rows is done for
// a block of them at once, one in each lane. Each step finishes all rows before the next begins,
// since a load that straddles two recent stores would wait for them.

TM_INLINE Vector TYPED(joined)(tm_fold fold, Vector a, Vector b) {
  return fold == TM_FOLD_ADD ? (Vector)(a + b) : (Vector)TYPED(higher)(a, b);
}

// Lane r of the result is the fold of vector r.
TM_INLINE Vector TYPED(fold_each)(tm_fold fold, Vector *rows) {
  const Flags lanes = TYPED(lane_numbers)();
#pragma GCC unroll 4
  for (int half = WHOLE / 2; half > 0; half /= 2) {
    const Flags own = lanes + (((lanes & half) != 0) & WHOLE);
#pragma GCC unroll 8
    for (int r = 0; r < half; r++) {
      rows[r] = TYPED(joined)(fold, TYPED(shuffled)(rows[r], rows[r + half], own),
                              TYPED(shuffled)(rows[r], rows[r + half], own ^ half));
    }
  }
  return rows[0];
}

// Folds each row of `from`, which is readable to the end of a block and a vector beyond.
TM_INLINE void TYPED(fold_rows)(tm_fold fold, char *by_row, const char *from, int64_t rows,
                                int64_t length) {
  const int64_t last = (length - 1) & -(int64_t)WHOLE;
  const Choice inside = TYPED(first_lanes)(length - last);
  for (int64_t first = 0; first < rows; first += WHOLE) {
    Vector each[WHOLE];
#pragma GCC unroll 16
    for (int r = 0; r < WHOLE; r++) {
      const Vector end = TYPED(get)(from, (first + r) * length + last, WHOLE);
      each[r] = TYPED(pick)(inside, end, TYPED(identity)(fold));
    }
    for (int64_t i = 0; i < last; i += WHOLE) {
#pragma GCC unroll 16
      for (int r = 0; r < WHOLE; r++) {
        each[r] = TYPED(joined)(fold, TYPED(get)(from, (first + r) * length + i, WHOLE), each[r]);
      }
    }
    TYPED(put)(by_row, first, WHOLE, TYPED(fold_each)(fold, each));
  }
}

// For the vector at `i` in a block, the lane of `by_row` that belongs to each element.
TM_INLINE Vector TYPED(spread)(Vector by_row, const tm_row_buffers *room, int64_t i) {
  return TYPED(looked_up)(by_row, (Flags)TYPED(get)(room->row_of, i, WHOLE));
}

// Turns each row's mass into what its elements are multiplied by, or lowered by.
TM_INLINE void TYPED(settle_rows)(tm_reduce_op op, Number *masses, int64_t rows,
                                  const tm_f64 *weights) {
  for (int64_t r = 0; op != TM_SOFTMAX && r < rows; r++) {
    masses[r] = sizeof(Number) == 4 ? logf((float)masses[r]) : (Number)log((double)masses[r]);
  }
  for (int64_t r = 0; op == TM_SOFTMAX && r < rows; r++) {
    masses[r] = (weights ? (Number)weights[r] : 1) / masses[r];
  }
}

TM_INLINE void TYPED(softmax_rows_as)(tm_reduce_op op, tm_rescaled run, int64_t row_length,
                                      const tm_f64 *weights, tm_row_buffers *room) {
  const int64_t rows = run.n / row_length;
  const int64_t block = WHOLE * row_length;
  const Vector fill = TYPED(all)((Number)run.fill);
  EACH_VECTOR(run.n, {
    const Part part = TYPED(take)(run.values, run.mask, i, left);
    TYPED(put)(room->kept, i, WHOLE, TYPED(pick)(part.kept, part.x, TYPED(identity)(TM_FOLD_MAX)));
  });
  TYPED(fold_rows)(TM_FOLD_MAX, room->by_row, room->kept, rows, row_length);
  for (int64_t at = 0, row = 0; at < run.n; at += block, row += WHOLE) {
    const Vector peaks = TYPED(get)(room->by_row, row, WHOLE);
    for (int64_t i = at, end = tm_min(at + block, run.n); i < end; i += WHOLE) {
      tm_prefetch_later((const Element *)run.values + i);
      tm_prefetch_later((const Element *)run.out + i);
      tm_prefetch_later(run.mask + i);
      const Vector d = TYPED(get)(room->kept, i, WHOLE) - TYPED(spread)(peaks, room, i - at);
      TYPED(put)(room->powers, i, WHOLE, TYPED(exp)(d, TYPED(first_lanes)(WHOLE)));
      if (op != TM_SOFTMAX) {
        TYPED(put)(room->kept, i, WHOLE, d);
      }
    }
  }
  TYPED(fold_rows)(TM_FOLD_ADD, room->by_row, room->powers, rows, row_length);
  TYPED(settle_rows)(op, (Number *)room->by_row, rows, weights);
  for (int64_t at = 0, row = 0; at < run.n; at += block, row += WHOLE) {
    const Vector scales = TYPED(get)(room->by_row, row, WHOLE);
    EACH_VECTOR(tm_min(block, run.n - at), {
      const Vector scale = TYPED(spread)(scales, room, i);
      const Vector result = op == TM_SOFTMAX ? TYPED(get)(room->powers, at + i, WHOLE) * scale
                                             : TYPED(get)(room->kept, at + i, WHOLE) - scale;
      const Choice kept = TYPED(kept)(run.mask, at + i, left);
      TYPED(put)(run.out, at + i, left, TYPED(pick)(kept, result, fill));
    });
  }
}

static void TYPED(softmax_rows)(tm_reduce_op op, tm_rescaled run, int64_t length,
                                const tm_f64 *weights, tm_row_buffers *room) {
  TM_ASSUME(run.mask);
  if (op == TM_SOFTMAX) {
    TYPED(softmax_rows_as)(TM_SOFTMAX, run, length, weights, room);
  } else {
    TYPED(softmax_rows_as)(TM_LOG_SOFTMAX, run, length, NULL, room);
  }
}
