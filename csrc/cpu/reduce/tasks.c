// Runs the tasks of a reduction, joins their chunks and stores the results.
#include "job.h"

static void reset(const job *work, results into, int64_t n) {
  memset(into.counts, 0, (size_t)n * sizeof *into.counts);
  if (work->loops) {
    work->loops->start(into.states, n);
  }
}

// Where a strip is.
typedef struct {
  int64_t start[TM_OPERANDS];
  int64_t first_output, outputs;
} strip;

static strip find_strip(const job *work, int64_t index) {
  const int64_t row = index / work->strips_in_row;
  const int64_t column = (index - row * work->strips_in_row) * work->strip;
  strip found = {.first_output = row * work->kept.size[0] + column,
                 .outputs = tm_min(work->strip, work->kept.size[0] - column)};
  tm_place place;
  tm_place_seek(&place, &work->kept, 1, row);
  for (int i = 0; i < TM_OPERANDS; i++) {
    found.start[i] = place.offset[i] + column * work->kept.operand[i].stride[0];
  }
  return found;
}

static void store_strip(const job *work, const strip *part, results from) {
  const tm_operand *out = &work->kept.operand[TM_OUT];
  tm_store_results(work->plan, out->data + part->start[TM_OUT], out->stride[0], from.states,
                   from.counts, part->outputs);
}

static void reduce_tasks(int64_t begin, int64_t end, void *opaque, void *workspace) {
  job *work = opaque;
  buffers *room = workspace;
  for (int64_t task = begin; task < end; task++) {
    const int64_t chunk = task / work->strips;
    const strip part = find_strip(work, task - chunk * work->strips);
    const results into = work->chunks == 1
                             ? (results){{room->fields, LANES}, room->counts}
                             : skip(work->partial, chunk * work->kept.numel + part.first_output);
    const int64_t first = chunk * work->chunk;
    const int64_t last = tm_min(first + work->chunk, work->reduced.numel);
    reset(work, into, part.outputs);
    if (atomic_load_explicit(&work->decided, memory_order_relaxed)) {
      continue;
    }
    if (work->across && has_short_rows(work)) {
      tm_reduce_short_rows(work, room, into, part.start, part.outputs);
    } else if (work->across) {
      tm_reduce_across(work, room, into, part.start, part.outputs, first, last);
    } else {
      tm_reduce_down(work, room, into, part.start, part.outputs, first, last);
    }
    if (work->chunks == 1) {
      store_strip(work, &part, into);
    }
  }
}

static void combine_chunks(const job *work) {
  const int64_t outputs = work->kept.numel;
  const results into = work->partial;
  for (int64_t chunk = 1; chunk < work->chunks; chunk++) {
    const results from = skip(into, chunk * outputs);
    for (int64_t i = 0; i < outputs; i++) {
      into.counts[i] += from.counts[i];
    }
    if (work->loops) {
      work->loops->combine(into.states, from.states, outputs);
    }
  }
  for (int64_t index = 0; index < work->strips; index++) {
    const strip part = find_strip(work, index);
    store_strip(work, &part, skip(into, part.first_output));
  }
}

tm_status tm_cpu_reduce(tm_context *context, const tm_reduction *plan) {
  job work;
  tm_divide_reduction(&work, plan);
  if (work.chunks > 1) {
    const int64_t slots = work.chunks * work.kept.numel;
    const int fields =
        tm_fields_of(tm_reducer_of(plan->op).state, tm_arithmetic_of(work.lane_type));
    tm_wide *memory = context->scratch(context, (size_t)(slots * (1 + fields)) * sizeof *memory);
    if (!memory) {
      return tm_fail(context, TM_CALLBACK_FAILED, "no memory for scratch");
    }
    work.partial = (results){{memory + slots, slots}, (int64_t *)memory};
  }
  const int64_t elements = tm_min(work.kept.numel * work.reduced.numel, INT64_MAX / TM_MAX_WIDTH);
  const int64_t bytes = elements * (1 + work.kept.operand[TM_SELF].width);
  tm_run_tasks(context, work.strips * work.chunks, bytes, reduce_tasks, &work);
  if (work.chunks > 1) {
    combine_chunks(&work);
  }
  return TM_OK;
}
