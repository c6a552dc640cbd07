// Blend, as an elementwise kernel.
#include "tiles.h"

#include <math.h>

enum {
  CACHED_BYTES = 1 << 20,
  SAMPLE = 256,
  // A branch that is taken at most once in this many elements is patched in one by one.
  RARE = 64,
  RARE_IF_NARROW = 512,
  // Up to once in this many, enough of its cache lines are unused to be worth skipping.
  UNCOMMON = 20,
  SHORTEST_STREAM =
      1024, // in bytes; the ends of a run that are not whole lines are stored as usual
};

typedef struct {
  const tm_blend_plan *plan;
  bool streams;
} blender;

static void copy_run(char *out, tm_run from, int64_t n, int width) {
  if (from.uniform) {
    tm_fill(out, n * width, from.data, width);
  } else if (from.data != out) {
    memcpy(out, from.data, (size_t)(n * width));
  }
}

static tm_run advanced(tm_run run, int64_t bytes) {
  return (tm_run){run.uniform ? run.data : run.data + bytes, run.uniform};
}

// Copies the usual branch and patches in the other. `n` is at most TM_BLOCK. Returns false, having
// written nothing, if that would take more than `most` patches.
static bool copy_and_patch(char *out, const uint8_t *mask, tm_run usual, tm_run rare, int64_t n,
                           int width, bool mostly_set, int64_t most) {
  uint64_t bits[TM_BLOCK_WORDS];
  const int64_t set = tm_kernels.select.to_bits(bits, mask, n);
  const int64_t count = mostly_set ? n - set : set;
  if (count > most) {
    return false;
  }
  int64_t offsets[TM_BLOCK / RARE];
  for (int64_t i = 0, found = 0; found < count; i += 64) {
    uint64_t word = mostly_set ? ~bits[i / 64] : bits[i / 64];
    for (; word && found < count; word &= word - 1, found++) {
      offsets[found] = (i + __builtin_ctzll(word)) * width;
      __builtin_prefetch(advanced(rare, offsets[found]).data);
    }
  }
  copy_run(out, usual, n, width);
  for (int64_t i = 0; i < count; i++) {
    // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): the loop above stored `count` offsets
    tm_copy_short(out + offsets[i], advanced(rare, offsets[i]).data, width);
  }
  return true;
}

// Blends a block without reading all of a branch that the mask seldom takes. Returns false, having
// written nothing, for any other mask. `after` more elements follow the block.
static bool blend_lopsided(char *out, const uint8_t *mask, tm_run if_set, tm_run if_clear,
                           int64_t n, int64_t after, int width, bool streams) {
  const int64_t set = tm_kernels.reduce.count(mask, SAMPLE);
  const bool mostly_set = set > SAMPLE / 2;
  const int64_t others = tm_min(set, SAMPLE - set);
  const tm_run usual = mostly_set ? if_set : if_clear;
  const tm_run rare = mostly_set ? if_clear : if_set;
  const int64_t once_in = width == 4 ? RARE_IF_NARROW : RARE;
  if (others <= SAMPLE / once_in && rare.data != out && (!streams || usual.uniform) &&
      copy_and_patch(out, mask, usual, rare, n, width, mostly_set, n / once_in)) {
    return true;
  }
  if (others > SAMPLE / UNCOMMON || usual.uniform || rare.uniform ||
      after * width < TM_AHEAD_BYTES) {
    return false;
  }
  (streams ? tm_kernels.blend.stream_sparing : tm_kernels.blend.blend_sparing)(
      out, mask, if_set.data, if_clear.data, n, width, mostly_set);
  return true;
}

// A short memcpy or memset waits for each line of a large output, unless it was asked for earlier.
static bool waits_for_lines(const tm_blend_plan *plan, int64_t bytes) {
  const int64_t total = plan->nest.numel * plan->nest.operand[TM_OUT].width;
  return bytes <= TM_AHEAD_BYTES && total / 8 >= CACHED_BYTES;
}

static void blend_part(const tm_blend_plan *plan, char *out, const tm_run *in, int64_t n,
                       bool streams) {
  const int width = plan->nest.operand[TM_OUT].width;
  const uint8_t *mask = (const uint8_t *)in[TM_MASK].data;
  const tm_blend_fn blend = plan->to_bool ? tm_kernels.blend.blend_to_bool
                            : streams     ? tm_kernels.blend.stream[tm_width_index(width)]
                                          : tm_kernels.blend.blend[tm_width_index(width)];
  if (in[TM_MASK].uniform) {
    const tm_run taken = in[*mask ? TM_IF_SET : TM_IF_CLEAR];
    if (streams) {
      tm_kernels.blend.stream_copy(out, taken, n, width);
    } else if (!plan->to_bool) {
      if (taken.data != out && waits_for_lines(plan, n * width)) {
        tm_prefetch_row_ahead(out, n * width);
      }
      copy_run(out, taken, n, width);
    } else if (taken.uniform) {
      memset(out, *taken.data != 0, (size_t)n);
    } else {
      blend(out, (const uint8_t *)taken.data, taken, taken, n);
    }
    return;
  }
  // Sparing reads pays only out of cache, and where a cache line holds few elements.
  if (width < 4 || plan->nest.numel * width < CACHED_BYTES) {
    blend(out, mask, in[TM_IF_SET], in[TM_IF_CLEAR], n);
    return;
  }
  for (int64_t done = 0; done < n; done += TM_BLOCK) {
    const int64_t part = tm_min(TM_BLOCK, n - done);
    const tm_run if_set = advanced(in[TM_IF_SET], done * width);
    const tm_run if_clear = advanced(in[TM_IF_CLEAR], done * width);
    char *to = out + done * width;
    if (part < 4 * SAMPLE ||
        !blend_lopsided(to, mask + done, if_set, if_clear, part, n - done - part, width, streams)) {
      blend(to, mask + done, if_set, if_clear, part);
    }
  }
}

static void blend_run(const void *options, char *out, const tm_run *in, int64_t n) {
  const blender *how = options;
  const tm_operand *operand = how->plan->nest.operand;
  const int width = operand[TM_OUT].width;
  if (!how->streams || n * width < SHORTEST_STREAM || (uintptr_t)out % width != 0) {
    blend_part(how->plan, out, in, n, false);
    return;
  }
  const int64_t head = (int64_t)(-(uintptr_t)out % TM_LINE_BYTES) / width;
  const int64_t edges[] = {0, head, n - (n - head) % (TM_LINE_BYTES / width), n};
  for (int part = 0; part < 3; part++) {
    const int64_t first = edges[part];
    if (first == edges[part + 1]) {
      continue;
    }
    tm_run own[TM_OPERANDS];
    for (int i = 0; i < TM_OPERANDS; i++) {
      own[i] = advanced(in[i], first * operand[i].width);
    }
    blend_part(how->plan, out + first * width, own, edges[part + 1] - first, part == 1);
  }
}

// Whether the start of the output would have left the caches by its end anyway. An output that is
// also read is in them already.
static bool should_stream(const tm_blend_plan *plan) {
  const tm_nest *nest = &plan->nest;
  const tm_operand *out = &nest->operand[TM_OUT];
  if (nest->numel < tm_least_streamed_bytes / (TM_OPERANDS * TM_MAX_WIDTH) || plan->to_bool ||
      out->stride[0] != out->width) {
    return false;
  }
  double touched = 0;
  for (const tm_operand *each = out; each < out + TM_OPERANDS; each++) {
    double bytes = each->width;
    for (int d = 0; d < nest->ndim; d++) {
      bytes *= each->stride[d] ? (double)nest->size[d] : 1;
    }
    touched += each != out && each->data == out->data ? -INFINITY : bytes;
  }
  return touched >= (double)tm_least_streamed_bytes;
}

// Whether this is masked_fill_ on elements with gaps between them. Those would have to be gathered
// and scattered, where storing to the set ones is enough.
static bool fills_scattered_elements(const tm_nest *nest) {
  const tm_operand *out = &nest->operand[TM_OUT];
  if (nest->operand[TM_IF_CLEAR].data != out->data || !nest->operand[TM_MASK].data) {
    return false;
  }
  for (int d = 0; d < nest->ndim; d++) {
    if (nest->operand[TM_IF_SET].stride[d] != 0) {
      return false;
    }
  }
  const int64_t row_bytes = nest->size[0] * out->width;
  return out->stride[0] != out->width ||
         (nest->ndim > 1 && row_bytes < 64 && out->stride[1] != row_bytes);
}

tm_status tm_cpu_blend(tm_context *context, const tm_blend_plan *plan) {
  if (!plan->to_bool && fills_scattered_elements(&plan->nest)) {
    tm_fill_set_elements(context, &plan->nest, tm_start_of(&plan->nest.operand[TM_IF_SET]));
    return TM_OK;
  }
  const blender how = {plan, should_stream(plan)};
  const tm_elementwise what = {blend_run, &how,
                               .finish = how.streams ? tm_kernels.blend.end_streams : NULL};
  tm_run_elementwise(context, &plan->nest, &what);
  return TM_OK;
}
