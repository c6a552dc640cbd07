// A selection for each sample. Threads take whole samples, unless there are too few of those.
#include "cpu.h"

typedef struct {
  const tm_samples *plan;
  const tm_context *caller;
  int threads; // for one sample
  char *scratch;
  int64_t scratch_bytes; // for each part
  int64_t in_part;
} job;

// The caller's `scratch` serves one thread only, so each part has had its share in advance.
typedef struct {
  tm_context context;
  char *scratch;
} part_context;

static void *own_scratch(tm_context *context, size_t bytes) {
  (void)bytes;
  return ((part_context *)context)->scratch;
}

static void move_parts(int64_t begin, int64_t end, void *opaque, void *workspace) {
  const job *work = opaque;
  const tm_samples *plan = work->plan;
  part_context own = {*work->caller, work->scratch + begin * work->scratch_bytes};
  own.context.scratch = own_scratch;
  own.context.threads = work->threads;
  own.context.workspace = workspace;
  tm_selection one = plan->first;
  tm_cursor mask;
  tm_cursor spread;
  tm_cursor_seek(&mask, &plan->mask_starts, begin * work->in_part);
  tm_cursor_seek(&spread, &plan->spread_starts, begin * work->in_part);
  for (int64_t i = begin * work->in_part; i < tm_min(end * work->in_part, plan->samples); i++) {
    one.mask.data = plan->first.mask.data + mask.offset;
    one.spread.data = plan->first.spread.data ? plan->first.spread.data + spread.offset : NULL;
    one.packed = plan->first.packed + i * one.packed_bytes;
    // With its scratch in hand, none of these can fail.
    (void)tm_cpu_scan(&own.context, &one, false);
    (void)(plan->expands ? tm_cpu_expand : tm_cpu_compress)(&own.context, &one);
    tm_cursor_advance(&mask, 1);
    tm_cursor_advance(&spread, 1);
  }
}

tm_status tm_cpu_move_samples(tm_context *context, const tm_samples *plan) {
  tm_selection one = plan->first;
  if (one.packed_bytes == 0) {
    return TM_OK;
  }
  const int64_t parts = plan->samples < context->threads ? 1 : context->threads;
  job work = {.plan = plan,
              .caller = context,
              .threads = parts == 1 ? context->threads : 1,
              .scratch_bytes = tm_ceil_div(tm_cpu_divide(&one), TM_LINE_BYTES) * TM_LINE_BYTES,
              .in_part = tm_ceil_div(plan->samples, parts)};
  work.scratch = context->scratch(context, (size_t)(parts * work.scratch_bytes));
  if (!work.scratch) {
    return tm_fail(context, TM_CALLBACK_FAILED, "no memory for scratch");
  }
  const int64_t bytes = plan->samples * (one.positions + 2 * one.packed_bytes);
  tm_run_tasks(context, tm_ceil_div(plan->samples, work.in_part), bytes, move_parts, &work);
  return TM_OK;
}
