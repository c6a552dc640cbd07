// Template: the steps of ../../softmax_columns.c. Each array of lanes has room for a whole last
// vector.

// Writes exp(x - peak), with each column's peak in this tile, and adds that up by column.
static void TYPED(raise_columns)(const tm_tile *given, char *peaks, char *masses) {
  const tm_tile tile = *given;
  // A finite start gives a column of -inf the mass 0, and not NaN.
  const Vector lowest = TYPED(all)(sizeof(Number) == 4 ? -FLT_MAX : (Number)-DBL_MAX);
  for (int64_t i = 0; i < tile.n; i += WHOLE) {
    TYPED(put)(peaks, i, WHOLE, lowest);
    TYPED(put)(masses, i, WHOLE, (Vector){0});
  }
  for (int64_t r = 0; r < tile.rows; r++) {
    const tm_tile_row row = tm_row_of(&tile, r);
    EACH_VECTOR(tile.n, {
      const Part part = TYPED(take)(row.values, row.mask, i, left);
      const Vector peak = TYPED(get)(peaks, i, WHOLE);
      TYPED(put)(peaks, i, WHOLE, TYPED(pick)(part.kept, TYPED(higher)(part.x, peak), peak));
    });
  }
  for (int64_t r = 0; r < tile.rows; r++) {
    const tm_tile_row row = tm_row_of(&tile, r);
    EACH_VECTOR(tile.n, {
      tm_prefetch_past((const Element *)row.values + i, tile.rows * tile.pitch[TM_SELF]);
      tm_prefetch_past(row.mask + i, tile.rows * tile.pitch[TM_MASK]);
      tm_prefetch_past((const Element *)row.out + i, tile.ahead[TM_OUT]);
      const Part part = TYPED(take)(row.values, row.mask, i, left);
      const Vector each = TYPED(exp)(part.x - TYPED(get)(peaks, i, WHOLE), part.kept);
      TYPED(put)(row.out, i, left, each);
      TYPED(put)(masses, i, WHOLE, TYPED(get)(masses, i, WHOLE) + each);
    });
  }
}

// Turns each tile's peaks into the factors of its powers. Tiles lie `pitch` lanes apart.
static void TYPED(share_columns)(char *peaks, const char *masses, int64_t tiles, int64_t pitch,
                                 int64_t n, const tm_f64 *weights) {
  for (int64_t i = 0; i < n; i += WHOLE) {
    const int64_t end = i + tiles * pitch;
    Vector peak = TYPED(get)(peaks, i, WHOLE);
    for (int64_t at = i + pitch; at < end; at += pitch) {
      peak = TYPED(higher)(TYPED(get)(peaks, at, WHOLE), peak);
    }
    double mass[WHOLE] = {0};
    for (int64_t at = i; at < end; at += pitch) {
      const Vector share =
          TYPED(exp)(TYPED(get)(peaks, at, WHOLE) - peak, TYPED(first_lanes)(WHOLE));
      const Vector added = share * TYPED(get)(masses, at, WHOLE);
      TYPED(put)(peaks, at, WHOLE, share);
      for (int lane = 0; lane < WHOLE; lane++) {
        mass[lane] += added[lane];
      }
    }
    Vector scale = TYPED(all)(1);
    for (int lane = 0; weights && lane < tm_min(WHOLE, n - i); lane++) {
      scale[lane] = (Number)weights[i + lane];
    }
    Vector total = {0};
    for (int lane = 0; lane < WHOLE; lane++) {
      total[lane] = (Number)mass[lane];
    }
    scale /= total;
    for (int64_t at = i; at < end; at += pitch) {
      TYPED(put)(peaks, at, WHOLE, TYPED(get)(peaks, at, WHOLE) * scale);
    }
  }
}

static void TYPED(scale_columns)(const tm_tile *given, const char *factors) {
  const tm_tile tile = *given;
  for (int64_t r = 0; r < tile.rows; r++) {
    const tm_tile_row row = tm_row_of(&tile, r);
    EACH_VECTOR(tile.n, {
      tm_prefetch_past((const Element *)row.out + i, tile.ahead[TM_OUT]);
      tm_prefetch_past(row.mask + i, tile.ahead[TM_MASK]);
      const Part part = TYPED(take)(row.out, row.mask, i, left);
      TYPED(put)(row.out, i, left, TYPED(only)(part.kept, part.x * TYPED(get)(factors, i, WHOLE)));
    });
  }
}
