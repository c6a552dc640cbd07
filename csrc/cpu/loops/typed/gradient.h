// Template: the tm_gradient_kernels, for the formulas of gradients.h. In an inline function `op` is
// a constant, and TM_VAR stands for TM_STD too.

#define HALVES (MANTISSA == 23 ? 2 : 1) // vectors of doubles that a Vector fills

// Sums for each lane. Moments are taken in doubles, since the square of a float may overflow.
typedef struct {
  Vector count, total;
  doubles sum[HALVES], squares[HALVES], grads[HALVES], products[HALVES];
} TYPED(sums);

typedef struct {
  Vector shift, rest, scale, total, along;
} TYPED(slopes);

// Rows that are shorter than a vector would ask for each line many times.
TM_INLINE void TYPED(prefetch)(tm_reduce_op op, const tm_tile *tile, tm_tile_row row, int64_t i,
                               int64_t left, bool writes) {
  if (left < WHOLE) {
    return;
  }
  tm_prefetch_past((const Element *)row.values + i, tile->ahead[TM_SELF]);
  tm_prefetch_past(row.mask + i, tile->ahead[TM_MASK]);
  if (op != TM_VAR) {
    tm_prefetch_past((const Element *)row.grads + i, tile->ahead[TM_GRAD]);
  }
  if (writes) {
    tm_prefetch_past((const Element *)row.out + i, tile->ahead[TM_OUT]);
  }
}

TM_INLINE Vector TYPED(grads_at)(tm_reduce_op op, tm_tile_row row, int64_t i, int64_t left) {
  if (op == TM_VAR) {
    return (Vector){0};
  }
  return TYPED(get)(row.grads, i, left);
}

TM_INLINE doubles TYPED(half_in_doubles)(Vector x, int half) {
#if MANTISSA == 23
  return widen_floats(x, half);
#else
  (void)half;
  return x;
#endif
}

TM_INLINE void TYPED(add_to_sums)(tm_reduce_op op, TYPED(sums) * sums, tm_tile_row row, int64_t i,
                                  int64_t left, Vector pivot) {
  const Part part = TYPED(take)(row.values, row.mask, i, left);
  const Vector g = TYPED(grads_at)(op, row, i, left);
  if (!tm_has_moments(op)) {
    sums->total += TYPED(only)(part.kept, op == TM_SOFTMAX ? (Vector)(part.x * g) : (Vector)g);
    return;
  }
  sums->count += TYPED(only)(part.kept, TYPED(all)(1));
  const Vector x = TYPED(pick)(part.kept, part.x, pivot);
#pragma GCC unroll 2
  for (int h = 0; h < HALVES; h++) {
    const doubles d = TYPED(half_in_doubles)(x, h) - TYPED(half_in_doubles)(pivot, h);
    sums->sum[h] += d;
    sums->squares[h] = double_multiply_add(d, d, sums->squares[h]);
    if (op == TM_WHITEN) {
      const doubles wide = TYPED(half_in_doubles)(TYPED(only)(part.kept, g), h);
      sums->grads[h] += wide;
      sums->products[h] = double_multiply_add(wide, d, sums->products[h]);
    }
  }
}

TM_INLINE double TYPED(total_of_halves)(const doubles *halves) {
  doubles sum = halves[0];
  for (int h = 1; h < HALVES; h++) {
    sum += halves[h];
  }
  return double_total(sum);
}

TM_INLINE void TYPED(add_rows_as)(tm_reduce_op op, tm_tile tile, tm_group *groups) {
  for (int64_t r = 0; r < tile.rows; r++) {
    const tm_tile_row row = tm_row_of(&tile, r);
    const int64_t first = tm_has_moments(op) ? first_kept(row.mask, tile.n) : 0;
    if (first == tile.n) {
      continue;
    }
    const Number pivot = ((const Element *)row.values)[first];
    TYPED(sums) sums = {0};
    EACH_VECTOR(tile.n, {
      TYPED(prefetch)(op, &tile, row, i, left, false);
      TYPED(add_to_sums)(op, &sums, row, i, left, TYPED(all)(pivot));
    });
    if (!tm_has_moments(op)) {
      groups[r].grads += TYPED(total)(sums.total);
      continue;
    }
    const tm_batch batch = {tm_real(pivot), (int64_t)TYPED(total)(sums.count),
                            TYPED(total_of_halves)(sums.sum), TYPED(total_of_halves)(sums.squares),
                            0};
    const tm_group added = tm_group_of(batch, TYPED(total_of_halves)(sums.grads),
                                       TYPED(total_of_halves)(sums.products));
    tm_group_combine(op, &groups[r], &added);
  }
}

// A lane's pivot is its first kept element.
TM_INLINE void TYPED(add_to_lanes)(tm_reduce_op op, tm_sum_lanes *lanes, tm_tile_row row, int64_t i,
                                   int64_t left) {
  TYPED(sums) sums = {0};
  if (!tm_has_moments(op)) {
    TYPED(add_to_sums)(op, &sums, row, i, left, (Vector){0});
    TYPED(put)(lanes->total, i, WHOLE, TYPED(get)(lanes->total, i, WHOLE) + sums.total);
    return;
  }
  const Part part = TYPED(take)(row.values, row.mask, i, left);
  sums.count = TYPED(get)(lanes->count, i, WHOLE);
  const Vector pivot =
      TYPED(pick)(TYPED(differs)(sums.count, (Vector){0}), TYPED(get)(lanes->pivot, i, WHOLE),
                  TYPED(only)(part.kept, part.x));
  double *const stored[] = {lanes->sum, lanes->squares, lanes->grads, lanes->products};
  doubles *const held[] = {sums.sum, sums.squares, sums.grads, sums.products};
  const int used = (op == TM_WHITEN ? 4 : 2) * HALVES;
#pragma GCC unroll 8
  for (int k = 0; k < used; k++) {
    held[k / HALVES][k % HALVES] = ((const doubles *)(stored[k / HALVES] + i))[k % HALVES];
  }
  TYPED(add_to_sums)(op, &sums, row, i, left, pivot);
#pragma GCC unroll 8
  for (int k = 0; k < used; k++) {
    ((doubles *)(stored[k / HALVES] + i))[k % HALVES] = held[k / HALVES][k % HALVES];
  }
  TYPED(put)(lanes->pivot, i, WHOLE, pivot);
  TYPED(put)(lanes->count, i, WHOLE, sums.count);
}

TM_INLINE void TYPED(add_columns_as)(tm_reduce_op op, tm_tile tile, tm_sum_lanes *lanes) {
  for (int64_t r = 0; r < tile.rows; r++) {
    const tm_tile_row row = tm_row_of(&tile, r);
    EACH_VECTOR(tile.n, {
      TYPED(prefetch)(op, &tile, row, i, left, false);
      TYPED(add_to_lanes)(op, lanes, row, i, left);
    });
  }
}

static void TYPED(flush_columns)(tm_reduce_op op, const tm_sum_lanes *lanes, int64_t n,
                                 tm_group *groups, int64_t period) {
  for (int64_t i = 0, own = 0; i < n; i++, own = own + 1 < period ? own + 1 : 0) {
    if (!tm_has_moments(op)) {
      groups[own].grads += ((const Element *)lanes->total)[i];
      continue;
    }
    const tm_batch batch = {tm_real(((const Element *)lanes->pivot)[i]),
                            (int64_t)((const Element *)lanes->count)[i], lanes->sum[i],
                            lanes->squares[i], 0};
    if (batch.count > 0) {
      const tm_group added = tm_group_of(batch, lanes->grads[i], lanes->products[i]);
      tm_group_combine(op, &groups[own], &added);
    }
  }
}

TM_INLINE void TYPED(write_vector)(tm_reduce_op op, tm_tile_row row, int64_t i, int64_t left,
                                   TYPED(slopes) by) {
  Part part = TYPED(take)(row.values, row.mask, i, left);
  const Vector g = TYPED(grads_at)(op, row, i, left);
  const Vector y = (part.x - by.shift - by.rest) * by.scale;
  const Vector result = op == TM_SOFTMAX       ? part.x * (g - by.total)
                        : op == TM_LOG_SOFTMAX ? g - TYPED(exp)(part.x, part.kept) * by.total
                        : op == TM_WHITEN      ? (g - by.total - y * by.along) * by.scale
                                               : y * by.total;
  if (tm_has_moments(op)) {
    part.kept &= TYPED(differs)(by.scale, (Vector){0});
  }
  TYPED(put)(row.out, i, left, TYPED(only)(part.kept, result));
}

TM_INLINE void TYPED(write_rows_as)(tm_reduce_op op, tm_tile tile, const tm_slopes *slopes) {
  for (int64_t r = 0; r < tile.rows; r++) {
    const tm_tile_row row = tm_row_of(&tile, r);
    const Number shift = (Number)slopes[r].shift;
    const TYPED(slopes)
        by = {TYPED(all)(shift), TYPED(all)((Number)(slopes[r].shift - shift)),
              TYPED(all)((Number)slopes[r].scale), TYPED(all)((Number)slopes[r].total),
              TYPED(all)((Number)slopes[r].along)};
    EACH_VECTOR(tile.n, {
      TYPED(prefetch)(op, &tile, row, i, left, true);
      TYPED(write_vector)(op, row, i, left, by);
    });
  }
}

TM_INLINE void TYPED(write_columns_as)(tm_reduce_op op, tm_tile tile,
                                       const tm_slope_lanes *slopes) {
  for (int64_t r = 0; r < tile.rows; r++) {
    const tm_tile_row row = tm_row_of(&tile, r);
    EACH_VECTOR(tile.n, {
      TYPED(slopes) by;
      by.shift = TYPED(get)(slopes->shift, i, left);
      by.rest = TYPED(get)(slopes->rest, i, left);
      by.scale = TYPED(get)(slopes->scale, i, left);
      by.total = TYPED(get)(slopes->total, i, left);
      by.along = TYPED(get)(slopes->along, i, left);
      TYPED(prefetch)(op, &tile, row, i, left, true);
      TYPED(write_vector)(op, row, i, left, by);
    });
  }
}

// The table's entries, each of which only makes `op` a constant.

#define ENTRY(name, Last)                                                                          \
  static void TYPED(name)(tm_reduce_op op, const tm_tile *tile, Last last) {                       \
    if (op == TM_SOFTMAX) {                                                                        \
      TYPED(name##_as)(TM_SOFTMAX, *tile, last);                                                   \
    } else if (op == TM_LOG_SOFTMAX) {                                                             \
      TYPED(name##_as)(TM_LOG_SOFTMAX, *tile, last);                                               \
    } else if (op == TM_WHITEN) {                                                                  \
      TYPED(name##_as)(TM_WHITEN, *tile, last);                                                    \
    } else {                                                                                       \
      TYPED(name##_as)(TM_VAR, *tile, last);                                                       \
    }                                                                                              \
  }
ENTRY(add_rows, tm_group *)
ENTRY(add_columns, tm_sum_lanes *)
ENTRY(write_rows, const tm_slopes *)
ENTRY(write_columns, const tm_slope_lanes *)
#undef ENTRY
#undef HALVES
