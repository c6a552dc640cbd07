// Counts the set bytes and bits of a mask.

static int64_t count(const uint8_t *mask, int64_t n) {
  enum { STEP = 4 * VECTOR_BYTES, MOST_STEPS = 63 }; // so that no byte overflows
  int64_t clear = 0;
  int64_t i = 0;
  while (i + STEP <= n) {
    bytes tally = {0};
    for (const int64_t last = tm_min(i + (int64_t)MOST_STEPS * STEP, n) - STEP; i <= last;
         i += STEP) {
      const bytes *next = (const bytes *)(mask + i);
      tally -= (bytes)(((next[0] == 0) + (next[1] == 0)) + ((next[2] == 0) + (next[3] == 0)));
    }
    clear += sum_bytes(tally);
  }
  uint8_t rest = 0;
  for (; i < n; i++) {
    rest += mask[i] == 0;
  }
  return n - clear - rest;
}

static void count_down(uint8_t *restrict counts, const uint8_t *restrict mask, int64_t n) {
  for (int64_t i = 0; i < n; i++) {
    counts[i] += mask[i] != 0;
  }
}

// The first `n` bits from bit `start` on, at most 56, in one load.
TM_INLINE int64_t count_few(const uint64_t *bits, uint64_t start, int64_t n) {
  const uint64_t word = *(const tm_u64 *)((const char *)bits + start / 8) >> start % 8;
  return __builtin_popcountll(word & ((UINT64_C(1) << n) - 1));
}

static void count_rows(int64_t *counts, const uint64_t *bits, int64_t rows, int64_t n) {
  enum { FEW = 56 };
  const int64_t first = (n - 1) % FEW + 1;
  for (int64_t row = 0; row < rows; row++) {
    counts[row] = count_few(bits, row * n, first);
  }
  for (int64_t done = first; done < n; done += FEW) {
    for (int64_t row = 0; row < rows; row++) {
      counts[row] += count_few(bits, row * n + done, FEW);
    }
  }
}

// The position of the first set byte, or `n`.
TM_INLINE int64_t first_kept(const uint8_t *mask, int64_t n) {
  for (int64_t at = 0; at < n; at += 8) {
    const uint64_t bytes =
        n - at < 8 ? load_short(mask + at, n - at) : *(const tm_u64 *)(mask + at);
    if (bytes) {
      return at + __builtin_ctzll(bytes) / 8;
    }
  }
  return n;
}

// Padding and causal masks drop the ends of rows. Those are cut off in steps so long that a random
// mask seldom has one.
TM_INLINE tm_rescaled without_dropped_ends(tm_rescaled run, int64_t width) {
  enum { STEP = 16 };
  for (; run.n > STEP; run.n -= STEP) {
    const tm_u64 *last = (const tm_u64 *)(run.mask + run.n - STEP);
    if (last[0] | last[1]) {
      break;
    }
  }
  for (; run.n > STEP && !(((const tm_u64 *)run.mask)[0] | ((const tm_u64 *)run.mask)[1]);
       run.n -= STEP) {
    run.out += STEP * width;
    run.values += STEP * width;
    run.mask += STEP;
  }
  return run;
}
