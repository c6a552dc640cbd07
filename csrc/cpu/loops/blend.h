// Blend, for an instruction set whose file first defines:
//   VECTOR_BYTES                                          the output bytes of one step
//   blend_step(out, mask, if_set, if_clear, width, to_bool)

// Runs that the mask decides as a whole are looked for at this length. It is long enough for a
// sparse random mask to have few, so that the branch stays predictable.
enum { GROUP = 256 };

// A uniform input is read from one step's worth of copies.
TM_INLINE tm_run widened(tm_run run, char *copies, int width) {
  if (!run.uniform) {
    return run;
  }
  for (int at = 0; at < VECTOR_BYTES; at += width) {
    memcpy(copies + at, run.data, (size_t)width);
  }
  return (tm_run){copies, true};
}

TM_INLINE const char *at_offset(tm_run from, int64_t offset) {
  return from.uniform ? from.data : from.data + offset;
}

TM_INLINE bool is_all_clear(const uint8_t *mask) {
  uint8_t any = 0;
  for (int i = 0; i < GROUP; i++) {
    any |= mask[i];
  }
  return !any;
}

TM_INLINE void blend(char *out, const uint8_t *mask, tm_run if_set, tm_run if_clear, int64_t n,
                     int width, bool to_bool) {
  char copies[2][VECTOR_BYTES];
  const tm_run set = widened(if_set, copies[0], width);
  const tm_run clear = widened(if_clear, copies[1], width);
  const bool in_place = if_set.uniform && if_clear.data == out && !to_bool;
  const int64_t lanes = VECTOR_BYTES / width;
  int64_t i = 0;
  while (i + lanes <= n) {
    if (in_place && i + GROUP <= n && is_all_clear(mask + i)) {
      i += GROUP;
      continue;
    }
    const int64_t last = (in_place ? tm_min(i + GROUP, n) : n) - lanes;
#pragma GCC unroll 2
    for (; i <= last; i += lanes) {
      blend_step(out + i * width, mask + i, at_offset(set, i * width), at_offset(clear, i * width),
                 width, to_bool);
    }
  }
  for (; i < n; i++) {
    tm_pick(out + i * width, mask[i], at_offset(set, i * width), at_offset(clear, i * width),
            width);
    if (to_bool) {
      out[i] = (char)(out[i] != 0);
    }
  }
}

TM_INLINE void blend_any(char *out, const uint8_t *mask, tm_run if_set, tm_run if_clear, int64_t n,
                         int width, bool to_bool) {
  // Constants give each combination a loop of its own.
  if (!if_set.uniform && !if_clear.uniform) {
    blend(out, mask, (tm_run){if_set.data, false}, (tm_run){if_clear.data, false}, n, width,
          to_bool);
  } else if (!if_set.uniform) {
    blend(out, mask, (tm_run){if_set.data, false}, (tm_run){if_clear.data, true}, n, width,
          to_bool);
  } else if (!if_clear.uniform) {
    blend(out, mask, (tm_run){if_set.data, true}, (tm_run){if_clear.data, false}, n, width,
          to_bool);
  } else {
    blend(out, mask, (tm_run){if_set.data, true}, (tm_run){if_clear.data, true}, n, width, to_bool);
  }
}

#define DEFINE_BLEND(name, width, to_bool)                                                         \
  static void name(char *out, const uint8_t *mask, tm_run if_set, tm_run if_clear, int64_t n) {    \
    blend_any(out, mask, if_set, if_clear, n, width, to_bool);                                     \
  }

DEFINE_BLEND(blend_1, 1, false)
DEFINE_BLEND(blend_2, 2, false)
DEFINE_BLEND(blend_4, 4, false)
DEFINE_BLEND(blend_8, 8, false)
DEFINE_BLEND(blend_16, 16, false)
DEFINE_BLEND(blend_to_bool, 1, true)

// `rare` if a line of elements takes it anywhere, and otherwise `usual`. Chosen by arithmetic,
// since the compiler would turn `?:` into a branch.
TM_INLINE const char *line_to_read(const uint8_t *mask, const char *usual, const char *rare,
                                   int width, bool mostly_set) {
  const uint64_t ones = UINT64_C(0x0101010101010101) >> (width == 16 ? 32 : 0);
  const uint64_t first = width == 16 ? *(const tm_u32 *)mask : *(const tm_u64 *)mask;
  const uint64_t second = width == 4 ? *(const tm_u64 *)(mask + 8) : first;
  // A set byte other than 1 only costs a fetch.
  const bool needed = mostly_set ? (first & second) != ones : (first | second) != 0;
  const uintptr_t gap = ((uintptr_t)rare - (uintptr_t)usual) & (0 - (uintptr_t)needed);
  return (const char *)((uintptr_t)usual + gap); // NOLINT(performance-no-int-to-ptr)
}

TM_INLINE void spare_lines(char *out, const uint8_t *mask, const char *usual, const char *rare,
                           int64_t n, int width, bool mostly_set) {
  for (int64_t i = 0; i < n; i += TM_LINE_BYTES / width) {
    const char *later =
        line_to_read(mask + i + TM_AHEAD_BYTES / width, usual, rare, width, mostly_set);
    tm_prefetch_ahead(later + i * width);
    tm_prefetch_ahead(usual + i * width);
    const char *other = line_to_read(mask + i, usual, rare, width, mostly_set);
#pragma GCC unroll 4
    for (int step = 0; step < TM_LINE_BYTES; step += VECTOR_BYTES) {
      const int64_t at = i * width + step;
      blend_step(out + at, mask + i + step / width, (mostly_set ? usual : other) + at,
                 (mostly_set ? other : usual) + at, width, false);
    }
  }
}

TM_INLINE void spare_either(char *out, const uint8_t *mask, const char *if_set,
                            const char *if_clear, int64_t n, int width, bool mostly_set) {
  if (mostly_set) {
    spare_lines(out, mask, if_set, if_clear, n, width, true);
  } else {
    spare_lines(out, mask, if_clear, if_set, n, width, false);
  }
}

static void blend_sparing(char *out, const uint8_t *mask, const char *if_set, const char *if_clear,
                          int64_t n, int width, bool mostly_set) {
  if (width == 4) {
    spare_either(out, mask, if_set, if_clear, n, 4, mostly_set);
  } else if (width == 8) {
    spare_either(out, mask, if_set, if_clear, n, 8, mostly_set);
  } else {
    spare_either(out, mask, if_set, if_clear, n, TM_MAX_WIDTH, mostly_set);
  }
}

#define BLEND_KERNELS {{blend_1, blend_2, blend_4, blend_8, blend_16}, blend_to_bool, blend_sparing}
