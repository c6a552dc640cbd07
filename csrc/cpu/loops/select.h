// Compress and expand of short rows, for an instruction set whose file first defines:
//   word_of(mask)          the bits of 64 mask bytes
//   lanes_of(kind)         how many rows one step moves, or 0 if it has no step for them
//   compress_step(packed, spread, bits, row)
//   expand_step(spread, base, packed, bits, row)
//   ROW_KINDS(X)           optionally, the only kinds that it serves
// A step may touch STEP_SLACK rows more than its lanes, but writes no more than those to `spread`.
//
// The way is chosen for a block, never for a word, since no density must make a branch a toss-up.
// A dense block is moved in steps. Of any other, the set positions are listed, and then moved.
#include "../shuffles.h"

enum { BLOCK = 1024, STEP_SLACK = 2 };

#ifndef ROW_KINDS
#define ROW_KINDS TM_ROW_KINDS
#endif

static int64_t to_bits(uint64_t *bits, const uint8_t *mask, int64_t n) {
  int64_t count = 0;
  for (; n >= 64; n -= 64, mask += 64) {
    tm_prefetch_ahead(mask);
    *bits = word_of(mask);
    count += __builtin_popcountll(*bits++);
  }
  if (n > 0) {
    uint8_t padded[64] = {0};
    tm_copy_short((char *)padded, (const char *)mask, n & 63);
    *bits = word_of(padded);
    count += __builtin_popcountll(*bits);
  }
  return count;
}

static inline int64_t count_bits(const uint64_t *bits, int64_t words) {
  int64_t set = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < words; i++) {
    set += __builtin_popcountll(bits[i]);
  }
  return set;
}

// Some whole words of a selection, or its last ones.
typedef struct {
  const uint64_t *bits;
  int64_t first, n, count;
} stretch;

// The next block, or all the next blocks that are full.
TM_INLINE stretch stretch_at(tm_picks picks, int64_t first, int64_t most) {
  stretch next = {picks.bits + first / 64, first, tm_min(most, picks.n - first), 0};
  next.count = count_bits(next.bits, (next.n + 63) / 64);
  while (next.count == next.n && first + next.n + most <= picks.n &&
         count_bits(next.bits + next.n / 64, most / 64) == most) {
    next.count = next.n += most;
  }
  return next;
}

typedef uint16_t position_list[BLOCK + 8];

// Stores `guess` positions of each word whether it has them or not, and loops only for more.
TM_INLINE void list_few(uint16_t *set, stretch part, int guess) {
  for (int64_t i = 0; i < part.n; i += 64) {
    uint64_t word = part.bits[i / 64];
    uint16_t *next = set;
    set += __builtin_popcountll(word);
#pragma GCC unroll 4
    for (int k = 0; k < guess; k++, word &= word - 1) {
      *next++ = (uint16_t)(i + __builtin_ctzll(word | UINT64_C(1) << 63));
    }
    for (; word; word &= word - 1) {
      *next++ = (uint16_t)(i + __builtin_ctzll(word));
    }
  }
}

// The positions of the set bits, within a stretch of at most a block.
static void list_set(uint16_t *set, const stretch *part) {
  typedef uint16_t eight __attribute__((vector_size(16), aligned(1), may_alias));
  if (part->count * 256 <= part->n) {
    list_few(set, *part, 1);
  } else if (part->count * 48 <= part->n) {
    list_few(set, *part, 3);
  } else {
    const uint8_t *bytes = (const uint8_t *)part->bits;
    eight first = {0};
    for (const uint8_t *end = bytes + (part->n + 63) / 64 * 8; bytes < end; bytes += 8) {
#pragma GCC unroll 8
      for (int k = 0; k < 8; k++, first += 8) {
        const unsigned byte = bytes[k];
        *(eight *)set = first + *(const eight *)tm_set_positions[byte];
        set += __builtin_popcount(byte);
      }
    }
  }
}

// The power of two that a row of this kind fits in.
TM_INLINE int reach_of(int kind) {
  return kind & (kind - 1) ? kind + 1 : kind;
}

// Whether steps beat a list. The wider the rows, the more cache lines a list leaves untouched.
TM_INLINE bool is_dense(stretch part, int kind) {
  return lanes_of(kind) > 0 && part.count * lanes_of(kind) * 12 > part.n * kind;
}

TM_INLINE bool has_room_for_steps(tm_picks picks, int64_t i, int64_t done, tm_row row) {
  const int slack = row.kind == reach_of(row.kind) ? 0 : STEP_SLACK;
  return i + 64 + slack <= picks.n && done + lanes_of(row.kind) + slack <= picks.room;
}

TM_INLINE uint64_t step_bits(uint64_t word, int64_t lane, int lanes) {
  return lanes == 64 ? word : word >> lane & ((UINT64_C(1) << lanes) - 1);
}

TM_INLINE void copy_fixed(char *to, const char *from, int bytes) {
  typedef uint8_t half_line __attribute__((vector_size(32), aligned(1), may_alias));
  if (bytes < 32) {
    memcpy(to, from, (size_t)bytes);
  }
  for (int at = 0; at + 32 <= bytes; at += 32) {
    *(half_line *)(to + at) = *(const half_line *)(from + at);
  }
}

TM_INLINE void copy_line(char *to, const char *from, const char *later) {
  __builtin_prefetch(later);
  copy_fixed(to, from, TM_LINE_BYTES);
}

static void copy_and_prefetch(char *to, const char *from, int64_t bytes, const char *later) {
  const int64_t last = bytes - TM_LINE_BYTES;
  for (int64_t at = 0; at < last; at += TM_LINE_BYTES) {
    copy_line(to + at, from + at, later + at);
  }
  copy_line(to + last, from + last, later + last);
}

TM_INLINE void copy_row(char *to, const char *from, tm_row row) {
  const int reach = reach_of(row.kind);
  if (reach == row.kind) {
    copy_fixed(to, from, reach);
  } else {
    copy_fixed(to, from, reach / 2);
    copy_fixed(to + row.bytes - reach / 2, from + row.bytes - reach / 2, reach / 2);
  }
}

TM_INLINE void prefetch_row(const char *own, tm_row row) {
  if (row.kind > 8) {
    tm_prefetch_ahead(own);
  }
  if (row.kind > TM_LINE_BYTES) {
    tm_prefetch_ahead(own + TM_LINE_BYTES);
  }
}

TM_INLINE void compress_listed(char *to, const char *from, stretch part, tm_row row) {
  position_list set;
  list_set(set, &part);
  // One move that is too long spills only into the next row, which is still to be written.
#pragma GCC unroll 4
  for (int64_t k = 0; k < part.count - 1; k++, to += row.bytes) {
    const char *own = from + (ptrdiff_t)set[k] * row.bytes;
    prefetch_row(own, row);
    if (row.kind < 32) {
      copy_fixed(to, own, reach_of(row.kind));
    } else {
      copy_row(to, own, row);
    }
  }
  copy_row(to, from + (ptrdiff_t)set[part.count - 1] * row.bytes, row);
}

TM_INLINE void expand_listed(char *to, const char *from, stretch part, tm_row row) {
  position_list set;
  list_set(set, &part);
#pragma GCC unroll 4
  for (int64_t k = 0; k < part.count; k++, from += row.bytes) {
    char *own = to + (ptrdiff_t)set[k] * row.bytes;
    __builtin_prefetch(own); // stores wait for their lines in turn, and this does not
    prefetch_row(own, row);
    copy_row(own, from, row);
  }
}

// Chosen by arithmetic, since the compiler would turn `?:` into a branch.
TM_INLINE const char *either(uint64_t bit, const char *set, const char *clear) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return (const char *)((uintptr_t)clear + (((uintptr_t)set - (uintptr_t)clear) & (0 - bit)));
}

// For a set with no step: copies each of a word's rows from the one side that has it. Rows of an
// odd size take one move that is too long, so each is loaded before the last one spills into it.
TM_INLINE const char *expand_by_row(char *to, const char *old, const char *from, uint64_t word,
                                    tm_row row) {
  const int reach = reach_of(row.kind);
  const bool spills = reach != row.kind && reach <= 16;
  char held[16];
  char next[16];
#pragma GCC unroll 4
  for (int i = 0; i < 64; i++, word >>= 1, to += row.bytes, old += row.bytes) {
    const char *own = either(word & 1, from, old);
    from += row.bytes & (0 - (word & 1));
    prefetch_row(own, row);
    if (!spills) {
      copy_row(to, own, row);
      continue;
    }
    memcpy(next, own, (size_t)reach);
    if (i > 0) {
      memcpy(to - row.bytes, held, (size_t)reach);
    }
    memcpy(held, next, (size_t)reach);
  }
  if (spills) {
    copy_row(to - row.bytes, held, row);
  }
  return from;
}

TM_INLINE void drop_word(stretch *part, int count) {
  *part = (stretch){part->bits + 1, part->first + 64, part->n - 64, part->count - count};
}

TM_INLINE int64_t compress(char *packed, const char *spread, tm_picks picks, tm_row row) {
  const int lanes = lanes_of(row.kind);
  int64_t done = 0;
  for (int64_t next = 0; next < picks.n;) {
    stretch part = stretch_at(picks, next, BLOCK);
    next += part.n;
    char *to = packed + done * row.bytes;
    if (part.count == part.n) {
      memcpy(to, spread + part.first * row.bytes, (size_t)(part.n * row.bytes));
      done += part.n;
      continue;
    }
    for (const bool dense = is_dense(part, row.kind); dense && part.count > 0;) {
      const uint64_t word = *part.bits;
      const int count = __builtin_popcountll(word);
      if (!has_room_for_steps(picks, part.first, done + count, row)) {
        break;
      }
      const char *from = spread + part.first * row.bytes;
#pragma GCC unroll 16
      for (ptrdiff_t lane = 0; lane < 64; lane += lanes) {
        const uint64_t step = step_bits(word, lane, lanes);
        if (lane * reach_of(row.kind) % TM_LINE_BYTES == 0) {
          tm_prefetch_ahead(from + lane * row.bytes);
        }
        compress_step(to, from + lane * row.bytes, step, row);
        to += (ptrdiff_t)__builtin_popcountll(step) * row.bytes;
      }
      done += count;
      drop_word(&part, count);
    }
    if (part.count > 0) {
      compress_listed(to, spread + part.first * row.bytes, part, row);
      done += part.count;
    }
  }
  return done;
}

TM_INLINE int64_t expand(char *spread, const char *base, const char *packed, tm_picks picks,
                         tm_row row) {
  const int lanes = lanes_of(row.kind);
  int64_t done = 0;
  for (int64_t next = 0; next < picks.n;) {
    // Rows of the base must still be in the first-level cache when they are overwritten.
    stretch part = stretch_at(picks, next, row.kind > 16 ? BLOCK / 8 : BLOCK);
    next += part.n;
    const char *from = packed + done * row.bytes;
    if (part.count == part.n) {
      memcpy(spread + part.first * row.bytes, from, (size_t)(part.n * row.bytes));
      done += part.n;
      continue;
    }
    // In place, a list leaves the dropped rows alone, which pays unless its moves are slow ones.
    const bool by_row =
        lanes == 0 && (base != spread ? part.count * 4 > part.n
                                      : row.kind < 16 && row.kind != reach_of(row.kind) &&
                                            part.count * 2 > part.n);
    for (const bool dense = by_row || is_dense(part, row.kind); dense && part.count > 0;) {
      const uint64_t word = *part.bits;
      const int count = __builtin_popcountll(word);
      if (!has_room_for_steps(picks, part.first, done + count, row)) {
        break;
      }
      const char *old = base + part.first * row.bytes;
      char *to = spread + part.first * row.bytes;
      from = lanes == 0 ? expand_by_row(to, old, from, word, row) : from;
#pragma GCC unroll 16
      for (ptrdiff_t lane = 0; lanes > 0 && lane < 64; lane += lanes) {
        const uint64_t step = step_bits(word, lane, lanes);
        if (lane * reach_of(row.kind) % TM_LINE_BYTES == 0) {
          tm_prefetch_ahead(from);
          tm_prefetch_ahead(old + lane * row.bytes);
        }
        expand_step(to + lane * row.bytes, old + lane * row.bytes, from, step, row);
        from += (ptrdiff_t)__builtin_popcountll(step) * row.bytes;
      }
      done += count;
      drop_word(&part, count);
    }
    const int64_t offset = part.first * row.bytes;
    const int64_t bytes = part.n * row.bytes;
    if (base != spread && (picks.n - next) * row.bytes >= TM_AHEAD_BYTES &&
        bytes >= TM_LINE_BYTES) {
      copy_and_prefetch(spread + offset, base + offset, bytes, base + offset + TM_AHEAD_BYTES);
    } else if (base != spread) {
      memcpy(spread + offset, base + offset, (size_t)bytes);
    }
    if (part.count > 0) {
      expand_listed(spread + offset, from, part, row);
      done += part.count;
    }
  }
  return done;
}

static int64_t positions(char *packed, int64_t first, tm_picks picks) {
  tm_i64 *to = (tm_i64 *)packed;
  for (int64_t next = 0; next < picks.n; next += BLOCK) {
    stretch part = {picks.bits + next / 64, next, tm_min(BLOCK, picks.n - next), 0};
    part.count = count_bits(part.bits, (part.n + 63) / 64);
    if (part.count == 0) {
      continue;
    }
    position_list set;
    list_set(set, &part);
    for (int64_t k = 0; k < part.count; k++) {
      to[k] = first + next + set[k];
    }
    to += part.count;
  }
  return to - (tm_i64 *)packed;
}

TM_INLINE tm_row row_of(int kind, tm_picks picks) {
  return (tm_row){kind, kind == 3 || kind == reach_of(kind) ? kind : picks.bytes};
}

#define DEFINE_KIND(kind)                                                                          \
  static int64_t compress_##kind(char *packed, const char *spread, tm_picks picks) {               \
    return compress(packed, spread, picks, row_of(kind, picks));                                   \
  }                                                                                                \
  static int64_t expand_##kind(char *spread, const char *base, const char *packed,                 \
                               tm_picks picks) {                                                   \
    return expand(spread, base, packed, picks, row_of(kind, picks));                               \
  }
#define LIST_COMPRESS(kind) [TM_ROWS_OF_##kind] = compress_##kind,
#define LIST_EXPAND(kind) [TM_ROWS_OF_##kind] = expand_##kind,

ROW_KINDS(DEFINE_KIND)

#define SELECT_KERNELS                                                                             \
  {to_bits,   {ROW_KINDS(LIST_COMPRESS)}, {ROW_KINDS(LIST_EXPAND)},                                \
   positions, copy_and_prefetch,          count_bits}
