// Reductions. A task takes a strip of outputs and a chunk of what each reduces. The split depends
// on the shape alone, so the bits do not depend on the number of threads.
#include "../plan/layout.h"
#include "cpu.h"

#include <stdatomic.h>

// Buffers are filled by kernels behind pointers, and to lengths that the analyzer cannot follow.
// NOLINTBEGIN(clang-analyzer-core.*)

enum {
  LANES = 1024,           // outputs in a strip, and the most elements in one call of a fold
  STRIP_ACROSS = 256,     // outputs in a strip when each is folded on its own
  SHORT = 16,             // a dimension too short to vectorise along
  SHORTEST_ROW = 6,       // that is faster folded on its own than transposed
  SHORT_ROW = 128,        // up to this, one call folds many outputs
  SUM_DEPTH = 16,         // additions into a lane before it is flushed, which bounds the error
  COUNT_DEPTH = 255,      // what a byte can count
  COUNT_STEP = 16 * 1024, // mask bytes between two looks at whether the answer is known
  FEW_STRIPS = 16,
  MOST_TASKS = 128,
  LEAST_CHUNK_ACROSS = 32 * 1024,
  LEAST_CHUNK_DOWN = 512,
};

// The running results of some outputs.
typedef struct {
  tm_states states;
  int64_t *counts;
} results;

typedef struct {
  const tm_reduction *plan;
  tm_nest kept, reduced;
  const tm_state_kernels *loops;  // NULL when the mask alone is reduced
  const tm_state_kernels *pivots; // of a batched state: those of its fold
  tm_fold fold;
  tm_lane_type lane_type;
  bool across; // vectorise along the reduced dimension rather than the kept one
  bool stops_early, counts_clear;
  int64_t strip, strips_in_row, strips;
  int64_t chunk, chunks;
  results partial;     // by chunk, then output, if there are several chunks
  atomic_bool decided; // of a lone output
} job;

// Where one reduced position starts, for a strip of outputs.
typedef struct {
  const char *mask;
  int64_t self;
  int number; // among the rows visited, dropped ones too
} row;

typedef struct {
  // Up to LANES elements of self and of the mask, made contiguous.
  _Alignas(64) char gathered[LANES * 8 + TM_GATHER_SLACK];
  _Alignas(64) char widened[LANES * 8];
  _Alignas(64) char mask[LANES + TM_GATHER_SLACK];
  // The rows that are being folded, and what they add up to.
  row rows[COUNT_DEPTH];
  _Alignas(64) char lanes[LANES * 8];
  _Alignas(64) char sums[LANES * 8];
  _Alignas(64) char squares[LANES * 8];
  // The results of a strip.
  _Alignas(64) tm_wide fields[TM_MOST_FIELDS * LANES];
  _Alignas(64) int64_t counts[LANES];
} buffers;
TM_FITS_WORKSPACE(buffers);

static const char *lane_values(const job *work, buffers *room, int64_t offset, int64_t stride,
                               int64_t n) {
  const tm_operand *self = &work->kept.operand[TM_SELF];
  const char *values = tm_contiguous(room->gathered, self->data + offset, stride, self->width, n);
  return tm_in_lanes(room->widened, values, work->plan->dtype, work->lane_type, n);
}

static void reset(const job *work, results into, int64_t n) {
  memset(into.counts, 0, (size_t)n * sizeof *into.counts);
  if (work->loops) {
    work->loops->start(into.states, n);
  }
}

static results skip(results all, int64_t outputs) {
  return (results){{all.states.first + outputs, all.states.pitch}, all.counts + outputs};
}

// One contiguous or strided run of one output. Returns whether that output is now decided.
static bool reduce_run(const job *work, buffers *room, results into, int64_t mask_offset,
                       int64_t self_offset, int64_t position, int64_t length) {
  const char *mask_data = work->kept.operand[TM_MASK].data + mask_offset;
  const int64_t mask_stride = work->reduced.operand[TM_MASK].stride[0];
  const int64_t self_stride = work->reduced.operand[TM_SELF].stride[0];
  if (work->loops && mask_stride == 0 && !*mask_data) {
    return false;
  }
  const int64_t step = !work->loops && mask_stride == 1 ? COUNT_STEP : LANES;
  for (int64_t done = 0; done < length; done += step) {
    const int64_t n = tm_min(step, length - done);
    const uint8_t *mask = NULL;
    int64_t count = *mask_data ? n : 0;
    if (mask_stride != 0) {
      mask = (const uint8_t *)tm_contiguous(room->mask, mask_data + done * mask_stride, mask_stride,
                                            1, n);
      count = tm_kernels.reduce.count(mask, n);
    }
    *into.counts += work->counts_clear ? n - count : count;
    if (work->loops && count > 0) {
      const char *values =
          lane_values(work, room, self_offset + done * self_stride, self_stride, n);
      mask = count < n ? mask : NULL;
      if (work->pivots) {
        work->loops->add_batch(into.states, values, mask, n, count, position + done);
      } else {
        work->loops->across(into.states, values, mask, n);
      }
    } else if (work->stops_early && *into.counts > 0) {
      return true;
    }
  }
  return false;
}

// Folds positions [first, last) of each of `n` outputs, one output at a time.
static void reduce_across(job *work, buffers *room, results into, const int64_t *start, int64_t n,
                          int64_t first, int64_t last) {
  const tm_nest *reduced = &work->reduced;
  const int64_t run = reduced->size[0];
  const int64_t first_run = first / run;
  for (int64_t output = 0; output < n; output++) {
    tm_place place;
    tm_place_seek(&place, reduced, 1, first_run);
    for (int64_t at = first, column = first - first_run * run; at < last; column = 0) {
      int64_t offset[TM_OPERANDS];
      for (int i = TM_MASK; i <= TM_SELF; i++) {
        offset[i] = start[i] + output * work->kept.operand[i].stride[0] + place.offset[i] +
                    column * reduced->operand[i].stride[0];
      }
      const int64_t length = tm_min(run - column, last - at);
      if (reduce_run(work, room, skip(into, output), offset[TM_MASK], offset[TM_SELF], at,
                     length)) {
        if (work->kept.numel == 1) {
          atomic_store_explicit(&work->decided, true, memory_order_relaxed);
        }
        break;
      }
      at += length;
      tm_place_next(&place, reduced, 1);
    }
  }
}

// Whether each output reduces one short run, under a mask of its own.
static bool has_short_rows(const job *work) {
  const tm_nest *reduced = &work->reduced;
  return reduced->ndim == 1 && reduced->size[0] <= SHORT_ROW &&
         reduced->operand[TM_MASK].stride[0] != 0;
}

// An operand's `rows` short rows from `offset` on, without gaps.
static const char *short_rows(const job *work, char *buffer, int operand, int64_t offset,
                              int64_t rows) {
  const tm_operand *kept = &work->kept.operand[operand];
  const tm_rectangle part = {kept->data + offset,
                             work->reduced.size[0],
                             rows,
                             work->reduced.operand[operand].stride[0],
                             kept->stride[0],
                             kept->width};
  if (part.column_stride == part.width && part.row_stride == part.columns * part.width) {
    return part.data;
  }
  tm_kernels.gather(buffer, &part);
  return buffer;
}

static void reduce_short_rows(const job *work, buffers *room, results into, const int64_t *start,
                              int64_t outputs) {
  const tm_operand *kept = work->kept.operand;
  const int64_t n = work->reduced.size[0];
  for (int64_t done = 0, most = LANES / n; done < outputs; done += most) {
    const results own = skip(into, done);
    tm_short_rows all = {.counts = own.counts, .rows = tm_min(most, outputs - done), .n = n};
    all.mask = (const uint8_t *)short_rows(
        work, room->mask, TM_MASK, start[TM_MASK] + done * kept[TM_MASK].stride[0], all.rows);
    uint64_t bits[LANES / 64 + 1];
    const int64_t set = tm_kernels.select.to_bits(bits, all.mask, all.rows * n);
    tm_kernels.reduce.count_rows(own.counts, bits, all.rows, n);
    for (int64_t i = 0; work->counts_clear && i < all.rows; i++) {
      own.counts[i] = n - own.counts[i];
    }
    if (work->loops && set > 0) {
      const char *values = short_rows(work, room->gathered, TM_SELF,
                                      start[TM_SELF] + done * kept[TM_SELF].stride[0], all.rows);
      all.values =
          tm_in_lanes(room->widened, values, work->plan->dtype, work->lane_type, all.rows * n);
      work->loops->across_rows(own.states, all);
    }
  }
}

// Adds byte counts, of `rows` rows, to the results. Returns whether every output is now decided.
static bool flush_counts(const job *work, results into, uint8_t *counts, int64_t n, int rows,
                         int whole_rows) {
  const bool count_clear = work->counts_clear;
  for (int64_t i = 0; i < n; i++) {
    const uint8_t set = (uint8_t)(counts[i] + whole_rows);
    into.counts[i] += count_clear ? (uint8_t)(rows - set) : set;
    counts[i] = 0;
  }
  int64_t decided = 0;
  while (work->stops_early && decided < n && into.counts[decided] > 0) {
    decided++;
  }
  return decided == n;
}

// Folds some rows into `n` outputs, each in its own lane, and counts their mask bytes by lane.
static void fold_rows(const job *work, buffers *room, results into, uint8_t *counts, int length,
                      int64_t n) {
  const tm_operand *self = &work->kept.operand[TM_SELF];
  const int64_t mask_stride = work->kept.operand[TM_MASK].stride[0];
  const int depth =
      work->fold == TM_FOLD_ADD && work->lane_type != TM_LANE_INTEGER ? SUM_DEPTH : length;
  const row *rows = room->rows;
  char *lanes = room->lanes;
  for (int i = 0; i < length; i++) {
    // Rows are too short, or too far apart, for the hardware to see the next one coming.
    if (i + 1 < length && work->loops && self->stride[0] == self->width) {
      tm_prefetch(self->data + rows[i + 1].self, n * self->width);
      tm_prefetch(rows[i + 1].mask, mask_stride == 1 ? n : 0);
    }
    const uint8_t *mask = NULL;
    if (mask_stride != 0) {
      mask = (const uint8_t *)tm_contiguous(room->mask, rows[i].mask, mask_stride, 1, n);
      tm_kernels.reduce.count_down(counts, mask, n);
    }
    if (!work->loops) {
      continue;
    }
    const char *values = lane_values(work, room, rows[i].self, self->stride[0], n);
    if (work->fold == TM_NO_FOLD) {
      work->loops->down(into.states, values, mask, n);
      continue;
    }
    if (i % depth == 0) {
      work->loops->reset_lanes(lanes, n);
    }
    work->loops->fold_lanes(lanes, values, mask, n);
    if ((i + 1) % depth == 0 || i + 1 == length) {
      work->loops->down(into.states, lanes, NULL, n);
    }
  }
}

// As fold_rows, for a batched state: one pass for the pivots, and one to measure against them.
static void measure_rows(const job *work, buffers *room, results into, uint8_t *counts, int length,
                         int64_t n, int64_t position) {
  const int64_t self_stride = work->kept.operand[TM_SELF].stride[0];
  const int64_t mask_stride = work->kept.operand[TM_MASK].stride[0];
  const tm_batch_lanes lanes = {room->lanes, room->sums, room->squares};
  const int64_t padded = tm_ceil_div(n, SHORT) * SHORT;
  work->pivots->reset_lanes(room->lanes, padded);
  memset(room->sums, 0, (size_t)padded * 8);
  memset(room->squares, 0, (size_t)padded * 8);
  for (int pass = 0; pass < 2; pass++) {
    for (const row *each = room->rows; each < room->rows + length; each++) {
      const char *values = lane_values(work, room, each->self, self_stride, n);
      const uint8_t *mask =
          mask_stride ? (const uint8_t *)tm_contiguous(room->mask, each->mask, mask_stride, 1, n)
                      : NULL;
      if (pass == 1) {
        work->loops->measure_lanes(lanes, values, mask, n, each->number);
        continue;
      }
      work->pivots->fold_lanes(room->lanes, values, mask, n);
      if (mask) {
        tm_kernels.reduce.count_down(counts, mask, n);
      }
    }
  }
  work->loops->add_lanes(into.states, lanes, counts, mask_stride ? 0 : length, n, position);
}

// Folds positions [first, last) of `n` outputs. A row that the mask drops as a whole is not read.
static void reduce_down(const job *work, buffers *room, results into, const int64_t *start,
                        int64_t n, int64_t first, int64_t last) {
  const tm_operand *mask = &work->kept.operand[TM_MASK];
  const bool by_lane = mask->stride[0] != 0;
  _Alignas(64) uint8_t counts[LANES] = {0};
  row *rows = room->rows;
  tm_place place;
  tm_place_seek(&place, &work->reduced, 0, first);
  const int depth = work->pivots ? TM_BATCH_ROWS : COUNT_DEPTH;
  for (int64_t at = first; at < last; at += depth) {
    const int visited = (int)tm_min(depth, last - at);
    int kept = 0;
    for (int i = 0; i < visited; i++, tm_place_next(&place, &work->reduced, 0)) {
      rows[kept] = (row){mask->data + start[TM_MASK] + place.offset[TM_MASK],
                         start[TM_SELF] + place.offset[TM_SELF], i};
      kept += by_lane || *rows[kept].mask;
    }
    if (work->pivots) {
      measure_rows(work, room, into, counts, kept, n, at);
    } else {
      fold_rows(work, room, into, counts, kept, n);
    }
    if (flush_counts(work, into, counts, n, visited, by_lane ? 0 : kept)) {
      return;
    }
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
      reduce_short_rows(work, room, into, part.start, part.outputs);
    } else if (work->across) {
      reduce_across(work, room, into, part.start, part.outputs, first, last);
    } else {
      reduce_down(work, room, into, part.start, part.outputs, first, last);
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

tm_status tm_cpu_reduce(tm_context *context, const tm_reduction *plan) {
  job work;
  work.plan = plan;
  work.kept = plan->kept;
  work.reduced = plan->reduced;
  atomic_init(&work.decided, false);
  choose_kernels(&work);
  choose_direction(&work);
  split(&work);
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

// NOLINTEND(clang-analyzer-core.*)
