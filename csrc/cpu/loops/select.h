// Compress and expand, 64 elements at a time, for an instruction set whose file first defines:
//   word_of(mask)                                  the bits of 64 mask bytes
//   lanes_of(width)                                how many elements one step moves
//   compress_step(packed, spread, bits, width)     may write a whole step's elements
//   expand_step(spread, base, packed, bits, width) may read a whole step's elements

// With no more set bits than this, visiting them beats stepping through all 64.
TM_INLINE int sparse_limit(int width) {
  return 16 / lanes_of(width) + (width >= 8 ? 4 : 1);
}

// How many words from `bits` on are all set, within `n` elements; or 0, if they are so few that a
// dense random mask would keep changing branch.
TM_INLINE int64_t full_words(const uint64_t *bits, int64_t n) {
  enum { LEAST = 8 };
  if (n < LEAST * 64 || (bits[0] & bits[1] & bits[2] & bits[3] & bits[4] & bits[5] & bits[6] &
                         bits[7]) != UINT64_MAX) {
    return 0;
  }
  int64_t words = LEAST;
  while (words < n / 64 && bits[words] == UINT64_MAX) {
    words++;
  }
  return words;
}

static int64_t to_bits(uint64_t *bits, const uint8_t *mask, int64_t n) {
  int64_t count = 0;
  for (; n >= 64; n -= 64, mask += 64) {
    tm_prefetch_ahead(mask);
    *bits = word_of(mask);
    count += __builtin_popcountll(*bits++);
  }
  if (n > 0) {
    uint8_t padded[64] = {0};
    tm_copy_short((char *)padded, (const char *)mask, n);
    *bits = word_of(padded);
    count += __builtin_popcountll(*bits);
  }
  return count;
}

// Asks for the first and last set element of a later word: in a sparse mask, nearly all of them.
TM_INLINE void prefetch_sparse(const char *spread, const uint64_t *bits, int64_t i, int64_t n,
                               int width) {
  const int64_t later = i + 32 * 64;
  if (later + 64 <= n) {
    const uint64_t word = bits[later / 64];
    const int64_t first =
        (later + __builtin_ctzll(word | UINT64_C(1) << 63)) & -(int64_t)(word != 0);
    const int64_t last = (later + 63 - __builtin_clzll(word | 1)) & -(int64_t)(word != 0);
    __builtin_prefetch(spread + first * width);
    __builtin_prefetch(spread + last * width);
  }
}

TM_INLINE int64_t compress(char *packed, const char *spread, const uint64_t *bits, int64_t n,
                           int64_t room, int width) {
  const int lanes = lanes_of(width);
  int64_t done = 0;
  for (int64_t i = 0; i < n; i += 64) {
    uint64_t word = bits[i / 64];
    const int64_t full = i % 512 == 0 ? 64 * full_words(bits + i / 64, n - i) : 0;
    const int count = __builtin_popcountll(word);
    const char *from = spread + i * width;
    char *to = packed + done * width;
    done += count;
    if (full > 0) {
      memcpy(to, from, (size_t)(full * width));
      i += full - 64;
      done += full - 64;
    } else if (count <= sparse_limit(width) || i + 64 > n || done + lanes > room) {
      prefetch_sparse(spread, bits, i, n, width);
      for (; word; word &= word - 1, to += width) {
        memcpy(to, from + (ptrdiff_t)__builtin_ctzll(word) * width, (size_t)width);
      }
    } else {
#pragma GCC unroll 16
      for (ptrdiff_t lane = 0; lane < 64; lane += lanes) {
        const unsigned step = (unsigned)(word >> lane) & ((1U << lanes) - 1);
        if (lane * width % 64 == 0) {
          tm_prefetch_ahead(from + lane * width);
        }
        compress_step(to, from + lane * width, step, width);
        to += (ptrdiff_t)(lanes == 1 ? (int)step : __builtin_popcount(step)) * width;
      }
    }
  }
  return done;
}

TM_INLINE int64_t expand(char *spread, const char *base, const char *packed, const uint64_t *bits,
                         int64_t n, int64_t room, int width) {
  const int lanes = lanes_of(width);
  int64_t done = 0;
  for (int64_t i = 0; i < n; i += 64) {
    uint64_t word = bits[i / 64];
    const int64_t full = i % 512 == 0 ? 64 * full_words(bits + i / 64, n - i) : 0;
    const int count = __builtin_popcountll(word);
    const char *from = packed + done * width;
    const char *old = base + i * width;
    char *to = spread + i * width;
    done += count;
    if (full > 0) {
      memcpy(to, from, (size_t)(full * width));
      i += full - 64;
      done += full - 64;
    } else if (count <= sparse_limit(width) || i + 64 > n || done + lanes > room) {
      if (old != to && i + 64 <= n) {
#pragma GCC unroll 16
        for (int at = 0; at < 64 * width; at += 16) {
          memcpy(to + at, old + at, 16);
        }
      } else if (old != to) {
        memcpy(to, old, (size_t)(width * (n - i)));
      }
      for (; word; word &= word - 1, from += width) {
        memcpy(to + (ptrdiff_t)__builtin_ctzll(word) * width, from, (size_t)width);
      }
    } else {
#pragma GCC unroll 16
      for (ptrdiff_t lane = 0; lane < 64; lane += lanes) {
        const unsigned step = (unsigned)(word >> lane) & ((1U << lanes) - 1);
        if (lane * width % 64 == 0) {
          tm_prefetch_ahead(from);
          tm_prefetch_ahead(old + lane * width);
        }
        expand_step(to + lane * width, old + lane * width, from, step, width);
        from += (ptrdiff_t)(lanes == 1 ? (int)step : __builtin_popcount(step)) * width;
      }
    }
  }
  return done;
}

TM_INLINE void copy_line(char *to, const char *from, const char *later) {
  typedef uint8_t half_line __attribute__((vector_size(32), aligned(1), may_alias));
  __builtin_prefetch(later);
  ((half_line *)to)[0] = ((const half_line *)from)[0];
  ((half_line *)to)[1] = ((const half_line *)from)[1];
}

static void copy_and_prefetch(char *to, const char *from, int64_t bytes, const char *later) {
  const int64_t last = bytes - TM_LINE_BYTES;
  for (int64_t at = 0; at < last; at += TM_LINE_BYTES) {
    copy_line(to + at, from + at, later + at);
  }
  copy_line(to + last, from + last, later + last);
}

#define DEFINE_WIDTH(width)                                                                        \
  static int64_t compress_##width(char *packed, const char *spread, const uint64_t *bits,          \
                                  int64_t n, int64_t room) {                                       \
    return compress(packed, spread, bits, n, room, width);                                         \
  }                                                                                                \
  static int64_t expand_##width(char *spread, const char *base, const char *packed,                \
                                const uint64_t *bits, int64_t n, int64_t room) {                   \
    return expand(spread, base, packed, bits, n, room, width);                                     \
  }

DEFINE_WIDTH(1)
DEFINE_WIDTH(2)
DEFINE_WIDTH(4)
DEFINE_WIDTH(8)
DEFINE_WIDTH(16)

static int64_t count_bits(const uint64_t *bits, int64_t words) {
  int64_t set = 0;
  for (int64_t i = 0; i < words; i++) {
    set += __builtin_popcountll(bits[i]);
  }
  return set;
}

#define SELECT_KERNELS                                                                             \
  {to_bits,                                                                                        \
   {compress_1, compress_2, compress_4, compress_8, compress_16},                                  \
   {expand_1, expand_2, expand_4, expand_8, expand_16},                                            \
   copy_and_prefetch,                                                                              \
   count_bits}
