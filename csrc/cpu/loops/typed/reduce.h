// Template: folds, and the tm_state_kernels of each of TM_STATES.

TM_INLINE Vector TYPED(identity)(tm_fold fold) {
  return TYPED(all)((Number)tm_identity(fold, ARITHMETIC).FIELD);
}

TM_INLINE tm_wide TYPED(widened)(Number x) {
  return (tm_wide){.FIELD = x};
}

TM_INLINE Vector TYPED(folded)(tm_fold fold, Vector total, Vector x) {
  if (fold == TM_FOLD_ADD) {
    return (Vector)((Sum)total + (Sum)x);
  }
  const Vector same = x;
  return TYPED(blend)((Flags)((fold == TM_FOLD_MAX ? x > total : x < total) | (x != same)), x,
                      total);
}

TM_INLINE Vector TYPED(fold_part)(tm_fold fold, Vector total, Part part) {
  return TYPED(folded)(fold, total, TYPED(pick)(part.kept, part.x, TYPED(identity)(fold)));
}

TM_INLINE Number TYPED(fold_vector)(tm_fold fold, Vector total) {
#pragma GCC unroll 4
  for (int half = WHOLE / 2; half > 0; half /= 2) {
    total = TYPED(folded)(fold, total, TYPED(swapped)(total, half));
  }
  return total[0];
}

TM_INLINE tm_wide TYPED(fold)(tm_fold fold, const char *values, const uint8_t *mask, int64_t n) {
  enum { CHAINS = 8, STEP = CHAINS * WHOLE };
  Vector total = TYPED(identity)(fold);
  int64_t i = 0;
  if (n >= STEP) {
    Vector chains[CHAINS] = {total, total, total, total, total, total, total, total};
    for (; i + STEP <= n; i += STEP) {
#pragma GCC unroll 8
      for (int64_t c = 0; c < CHAINS; c++) {
        const Part part = TYPED(take)(values, mask, i + c * WHOLE, WHOLE);
        chains[c] = TYPED(fold_part)(fold, chains[c], part);
      }
    }
#pragma GCC unroll 8
    for (int c = CHAINS - 1; c > 0; c--) {
      chains[(c - 1) / 2] = TYPED(folded)(fold, chains[(c - 1) / 2], chains[c]);
    }
    total = chains[0];
  }
  for (; i + WHOLE <= n; i += WHOLE) {
    total = TYPED(fold_part)(fold, total, TYPED(take)(values, mask, i, WHOLE));
  }
  if (i < n) {
    total = TYPED(fold_part)(fold, total, TYPED(take)(values, mask, i, n & (WHOLE - 1)));
  }
  return TYPED(widened)(TYPED(fold_vector)(fold, total));
}

// In what follows, `kind` is a constant.

TM_INLINE tm_state TYPED(load)(tm_state_kind kind, tm_states from, int64_t i) {
  return tm_load_state(from, i, tm_fields_of(kind, ARITHMETIC));
}

TM_INLINE void TYPED(store)(tm_state_kind kind, tm_states into, int64_t i, const tm_state *state) {
  tm_store_state(into, i, tm_fields_of(kind, ARITHMETIC), state);
}

TM_INLINE void TYPED(start)(tm_state_kind kind, tm_states into, int64_t n) {
  tm_state state = {{{0}}};
  tm_start(kind, &state, ARITHMETIC);
  for (int64_t i = 0; i < n; i++) {
    TYPED(store)(kind, into, i, &state);
  }
}

TM_INLINE void TYPED(absorb)(tm_state_kind kind, tm_states into, int64_t i, tm_state other) {
  tm_state state = TYPED(load)(kind, into, i);
  tm_combine(kind, &state, ARITHMETIC, &other);
  TYPED(store)(kind, into, i, &state);
}

TM_INLINE void TYPED(combine)(tm_state_kind kind, tm_states into, tm_states from, int64_t n) {
  for (int64_t i = 0; i < n; i++) {
    TYPED(absorb)(kind, into, i, TYPED(load)(kind, from, i));
  }
}

TM_INLINE void TYPED(across)(tm_state_kind kind, tm_states into, const char *values,
                             const uint8_t *mask, int64_t n) {
  const tm_fold fold = tm_fold_of(kind);
  tm_state state = TYPED(load)(kind, into, 0);
  if (fold != TM_NO_FOLD) {
    tm_add(kind, &state, ARITHMETIC, TYPED(fold)(fold, values, mask, n));
  }
  for (int64_t i = 0; fold == TM_NO_FOLD && i < n; i++) {
    if (!mask || mask[i]) {
      tm_add(kind, &state, ARITHMETIC, TYPED(widened)(((const Element *)values)[i]));
    }
  }
  TYPED(store)(kind, into, 0, &state);
}

TM_INLINE void TYPED(across_rows)(tm_state_kind kind, tm_states into, tm_short_rows all) {
  for (int64_t at = 0; at < all.rows * all.n; at += all.n, into.first++) {
    const char *row = all.values + at * sizeof(Number);
    tm_prefetch_row_ahead(row, all.n * (int64_t)sizeof(Number));
    TYPED(across)(kind, into, row, all.mask + at, all.n);
  }
}

TM_INLINE void TYPED(down)(tm_state_kind kind, tm_states into, const char *restrict values,
                           const uint8_t *mask, int64_t n) {
  for (int64_t i = 0; i < n; i++) {
    if (tm_fold_of(kind) != TM_NO_FOLD || !mask || mask[i]) { // lanes have had their masks
      tm_state state = TYPED(load)(kind, into, i);
      tm_add(kind, &state, ARITHMETIC, TYPED(widened)(((const Element *)values)[i]));
      TYPED(store)(kind, into, i, &state);
    }
  }
}

TM_INLINE void TYPED(reset_lanes)(tm_fold fold, char *lanes, int64_t n) {
  for (int64_t i = 0; i < n; i += WHOLE) {
    TYPED(put)(lanes, i, WHOLE, TYPED(identity)(fold));
  }
}

TM_INLINE void TYPED(fold_lanes)(tm_fold fold, char *lanes, const char *values, const uint8_t *mask,
                                 int64_t n) {
  EACH_VECTOR(n, {
    const Part part = TYPED(take)(values, mask, i, left);
    TYPED(put)(lanes, i, WHOLE, TYPED(fold_part)(fold, TYPED(get)(lanes, i, WHOLE), part));
  });
}

// The table's entries, each of which only supplies the constant.

#define ENTRIES(kind, name, ...)                                                                   \
  static void TYPED(name##_start)(tm_states into, int64_t n) {                                     \
    TYPED(start)(kind, into, n);                                                                   \
  }                                                                                                \
  static void TYPED(name##_combine)(tm_states into, tm_states from, int64_t n) {                   \
    TYPED(combine)(kind, into, from, n);                                                           \
  }
TM_STATES(ENTRIES)
TM_BATCHED_STATES(ENTRIES)
#undef ENTRIES

#define ENTRIES(kind, name, fold, ...)                                                             \
  static void TYPED(name##_across)(tm_states into, const char *x, const uint8_t *m, int64_t n) {   \
    TYPED(across)(kind, into, x, m, n);                                                            \
  }                                                                                                \
  static void TYPED(name##_across_rows)(tm_states into, tm_short_rows all) {                       \
    TYPED(across_rows)(kind, into, all);                                                           \
  }                                                                                                \
  static void TYPED(name##_down)(tm_states into, const char *x, const uint8_t *m, int64_t n) {     \
    TYPED(down)(kind, into, x, m, n);                                                              \
  }                                                                                                \
  static void TYPED(name##_reset_lanes)(char *lanes, int64_t n) {                                  \
    TYPED(reset_lanes)(fold, lanes, n);                                                            \
  }                                                                                                \
  static void TYPED(name##_fold_lanes)(char *lanes, const char *x, const uint8_t *m, int64_t n) {  \
    TYPED(fold_lanes)(fold, lanes, x, m, n);                                                       \
  }
TM_STATES(ENTRIES)
#undef ENTRIES
