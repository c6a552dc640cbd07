// Blend, for an instruction set whose file first defines:
//   STEP_BYTES                                            the output bytes of one step
//   blend_step(out, mask, if_set, if_clear, width, to_bool)
//   KERNELS                                               the name of the table

// Runs that the mask decides as a whole are looked for at this length. It is long enough for a
// sparse random mask to have few, so that the branch stays predictable.
enum { GROUP = 256 };

// A uniform input is read from one step's worth of copies.
TM_INLINE tm_run widened(tm_run run, char *copies, int width) {
  if (!run.uniform) {
    return run;
  }
  for (int at = 0; at < STEP_BYTES; at += width) {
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
  char copies[2][STEP_BYTES];
  const tm_run set = widened(if_set, copies[0], width);
  const tm_run clear = widened(if_clear, copies[1], width);
  const bool in_place = if_set.uniform && if_clear.data == out && !to_bool;
  const int64_t lanes = STEP_BYTES / width;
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

const tm_blend_kernels KERNELS = {{blend_1, blend_2, blend_4, blend_8, blend_16}, blend_to_bool};
