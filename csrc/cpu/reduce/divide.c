// Chooses a reduction's kernels, direction and tasks. They depend on the shape alone, so the bits
// do not depend on the number of threads.
#include "../../plan/layout.h"
#include "job.h"

enum {
  STRIP_ACROSS = 256, // outputs in a strip when each is folded on its own
  SHORTEST_ROW = 6,   // that is faster folded on its own than transposed
  FEW_STRIPS = 16,
  MOST_TASKS = 128,
  LEAST_CHUNK_ACROSS = 32 * 1024,
  LEAST_CHUNK_DOWN = 512,
};

static void choose_kernels(job *work) {
  const tm_reducer reducer = tm_reducer_of(work->plan->op);
  // The square of a float may overflow.
  const tm_dtype dtype = reducer.state == TM_STATE_MOMENTS ? TM_FLOAT64 : work->plan->compute;
  work->lane_type = dtype == TM_FLOAT64     ? TM_LANE_DOUBLE
                    : tm_is_floating(dtype) ? TM_LANE_FLOAT
                                            : TM_LANE_INTEGER;
  work->loops = reducer.state == TM_MASK_ALONE
                    ? NULL
                    : &tm_kernels.reduce.state[reducer.state][work->lane_type];
  work->fold = tm_fold_of(reducer.state);
  const tm_state_kind extreme = work->fold == TM_FOLD_MAX ? TM_STATE_MAX : TM_STATE_MIN;
  work->pivots = work->loops && work->loops->add_batch
                     ? &tm_kernels.reduce.state[extreme][work->lane_type]
                     : NULL;
  work->stops_early = reducer.traits & TM_STOPS_EARLY;
  work->counts_clear = reducer.traits & TM_COUNTS_CLEAR;
}

// Vectorises along the dimension that lies closest in memory, among those that are long enough.
static void choose_direction(job *work) {
  const int data = work->loops ? TM_SELF : TM_MASK;
  tm_nest *kept = &work->kept;
  tm_nest *reduced = &work->reduced;
  if (kept->size[0] < SHORT && reduced->size[0] < SHORT) {
    tm_nest_move(kept, tm_nest_longest(kept, 0), 0);
    if (!(tm_reducer_of(work->plan->op).traits & TM_LOCATES)) {
      tm_nest_move(reduced, tm_nest_longest(reduced, 0), 0);
    }
  }
  const int64_t kept_stride = kept->operand[data].stride[0];
  const int64_t reduced_stride = reduced->operand[data].stride[0];
  if (kept->size[0] < SHORT || reduced->size[0] < SHORT) {
    const bool dense_rows = reduced->size[0] >= SHORTEST_ROW && has_short_rows(work) &&
                            reduced_stride == kept->operand[data].width;
    work->across = reduced->size[0] >= kept->size[0] || dense_rows;
  } else { // a mask that is the same for all outputs is counted once for a strip of them
    work->across = kept_stride == 0 ? work->loops != NULL : reduced_stride <= kept_stride;
  }
}

static void split(job *work) {
  const int64_t length = work->reduced.numel;
  work->strip =
      work->across ? tm_min(tm_ceil_div(LEAST_CHUNK_ACROSS, length), STRIP_ACROSS) : LANES;
  if (work->across && work->kept.size[0] < SHORT) {
    work->strip = SHORT; // these outputs may share cache lines
  }
  work->strips_in_row = tm_ceil_div(work->kept.size[0], work->strip);
  work->strips = work->strips_in_row * (work->kept.numel / work->kept.size[0]);
  work->chunk = length;
  if (work->strips < FEW_STRIPS) {
    const int64_t even = tm_ceil_div(length, MOST_TASKS / tm_max(work->strips, 1));
    work->chunk = work->across ? tm_ceil_div(even, LEAST_CHUNK_ACROSS) * LEAST_CHUNK_ACROSS
                               : tm_max(even, LEAST_CHUNK_DOWN);
  }
  work->chunks = tm_ceil_div(length, work->chunk);
}

void tm_divide_reduction(job *work, const tm_reduction *plan) {
  work->plan = plan;
  work->kept = plan->kept;
  work->reduced = plan->reduced;
  atomic_init(&work->decided, false);
  choose_kernels(work);
  choose_direction(work);
  split(work);
}
