// Blend, for an instruction set whose file first defines:
//   VECTOR_BYTES                                          the output bytes of one step
//   blend_step(out, mask, if_set, if_clear, width, to_bool)
//   stream_step(out, vector), end_streams                 optionally, with CAN_STREAM

// Runs that the mask decides as a whole are looked for at this length. It is long enough for a
// sparse random mask to have few, so that the branch stays predictable.
enum { GROUP = 256 };

typedef enum { STORED, STORED_AS_BOOL, STREAMED } storing;

TM_INLINE void blend_vector(char *out, const uint8_t *mask, const char *if_set,
                            const char *if_clear, int width, storing how) {
#ifdef CAN_STREAM
  if (how == STREAMED) {
    _Alignas(VECTOR_BYTES) char blended[VECTOR_BYTES];
    blend_step(blended, mask, if_set, if_clear, width, false);
    stream_step(out, blended);
    return;
  }
#endif
  blend_step(out, mask, if_set, if_clear, width, how == STORED_AS_BOOL);
}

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
                     int width, storing how) {
  char copies[2][VECTOR_BYTES];
  const tm_run set = widened(if_set, copies[0], width);
  const tm_run clear = widened(if_clear, copies[1], width);
  const bool in_place = if_set.uniform && if_clear.data == out && how == STORED;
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
      blend_vector(out + i * width, mask + i, at_offset(set, i * width),
                   at_offset(clear, i * width), width, how);
    }
  }
  for (; i < n; i++) {
    tm_pick(out + i * width, mask[i], at_offset(set, i * width), at_offset(clear, i * width),
            width);
    if (how == STORED_AS_BOOL) {
      out[i] = (char)(out[i] != 0);
    }
  }
}

TM_INLINE void blend_any(char *out, const uint8_t *mask, tm_run if_set, tm_run if_clear, int64_t n,
                         int width, storing how) {
  // Constants give each combination a loop of its own.
  if (!if_set.uniform && !if_clear.uniform) {
    blend(out, mask, (tm_run){if_set.data, false}, (tm_run){if_clear.data, false}, n, width, how);
  } else if (!if_set.uniform) {
    blend(out, mask, (tm_run){if_set.data, false}, (tm_run){if_clear.data, true}, n, width, how);
  } else if (!if_clear.uniform) {
    blend(out, mask, (tm_run){if_set.data, true}, (tm_run){if_clear.data, false}, n, width, how);
  } else {
    blend(out, mask, (tm_run){if_set.data, true}, (tm_run){if_clear.data, true}, n, width, how);
  }
}

#define DEFINE_BLEND(name, width, how)                                                             \
  static void name(char *out, const uint8_t *mask, tm_run if_set, tm_run if_clear, int64_t n) {    \
    blend_any(out, mask, if_set, if_clear, n, width, how);                                         \
  }

DEFINE_BLEND(blend_1, 1, STORED)
DEFINE_BLEND(blend_2, 2, STORED)
DEFINE_BLEND(blend_4, 4, STORED)
DEFINE_BLEND(blend_8, 8, STORED)
DEFINE_BLEND(blend_16, 16, STORED)
DEFINE_BLEND(blend_to_bool, 1, STORED_AS_BOOL)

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
                           int64_t n, int width, bool mostly_set, storing how) {
  for (int64_t i = 0; i < n; i += TM_LINE_BYTES / width) {
    const char *later =
        line_to_read(mask + i + TM_AHEAD_BYTES / width, usual, rare, width, mostly_set);
    tm_prefetch_ahead(later + i * width);
    tm_prefetch_ahead(later + i * width + TM_LINE_BYTES - 1); // a view need not start on a line
    tm_prefetch_ahead(usual + i * width);
    const char *other = line_to_read(mask + i, usual, rare, width, mostly_set);
#pragma GCC unroll 4
    for (int step = 0; step < TM_LINE_BYTES; step += VECTOR_BYTES) {
      const int64_t at = i * width + step;
      blend_vector(out + at, mask + i + step / width, (mostly_set ? usual : other) + at,
                   (mostly_set ? other : usual) + at, width, how);
    }
  }
}

TM_INLINE void spare_either(char *out, const uint8_t *mask, const char *if_set,
                            const char *if_clear, int64_t n, int width, bool mostly_set,
                            storing how) {
  if (mostly_set) {
    spare_lines(out, mask, if_set, if_clear, n, width, true, how);
  } else {
    spare_lines(out, mask, if_clear, if_set, n, width, false, how);
  }
}

TM_INLINE void spare(char *out, const uint8_t *mask, const char *if_set, const char *if_clear,
                     int64_t n, int width, bool mostly_set, storing how) {
  if (width == 4) {
    spare_either(out, mask, if_set, if_clear, n, 4, mostly_set, how);
  } else if (width == 8) {
    spare_either(out, mask, if_set, if_clear, n, 8, mostly_set, how);
  } else {
    spare_either(out, mask, if_set, if_clear, n, TM_MAX_WIDTH, mostly_set, how);
  }
}

#define DEFINE_SPARING(name, how)                                                                  \
  static void name(char *out, const uint8_t *mask, const char *if_set, const char *if_clear,       \
                   int64_t n, int width, bool mostly_set) {                                        \
    spare(out, mask, if_set, if_clear, n, width, mostly_set, how);                                 \
  }

DEFINE_SPARING(blend_sparing, STORED)

#ifdef CAN_STREAM
DEFINE_BLEND(stream_1, 1, STREAMED)
DEFINE_BLEND(stream_2, 2, STREAMED)
DEFINE_BLEND(stream_4, 4, STREAMED)
DEFINE_BLEND(stream_8, 8, STREAMED)
DEFINE_BLEND(stream_16, 16, STREAMED)
DEFINE_SPARING(stream_sparing, STREAMED)

static void stream_copy(char *out, tm_run from, int64_t n, int width) {
  _Alignas(VECTOR_BYTES) char copies[VECTOR_BYTES];
  if (from.uniform) {
    tm_fill(copies, VECTOR_BYTES, from.data, width);
    from.data = copies;
  }
  for (int64_t at = 0; at < n * width; at += VECTOR_BYTES) {
    stream_step(out + at, at_offset(from, at));
  }
}

#define STREAM_KERNELS                                                                             \
  .stream = {stream_1, stream_2, stream_4, stream_8, stream_16}, .stream_sparing = stream_sparing, \
  .stream_copy = stream_copy, .end_streams = end_streams
#else
#define STREAM_KERNELS
#endif

#include "ties.h"

#define BLEND_KERNELS                                                                              \
  {.blend = {blend_1, blend_2, blend_4, blend_8, blend_16},                                        \
   .blend_to_bool = blend_to_bool,                                                                 \
   .blend_sparing = blend_sparing,                                                                 \
   .ties = ties,                                                                                   \
   STREAM_KERNELS}
