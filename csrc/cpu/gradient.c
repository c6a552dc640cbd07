// The gradients of gradients.h. A task takes a strip of groups and a chunk of each, in tiles.
//
// Vectors run along the innermost dimension of out. If that is reduced, a tile's rows belong to
// neighbouring groups, and otherwise its columns do. A strip that is not split into chunks is
// written straight after it is added up, and so is read again from a cache.
#include "cpu.h"

enum {
  BUFFERED = 1024, // elements in a tile, where an operand has to be gathered or converted
  IN_A_ROW = 1024, // that one lane's sum adds up, times the lanes
  LANES_ABREAST = 128,
  TINY_ROW = 4, // that is faster transposed
  LEAST_STREAMED_ROW = 256,
  FEW_STRIPS = 16,
  MOST_TASKS = 128,
  LEAST_CHUNK = 32 * 1024, // elements
  LEAST_CHUNK_DOWN = 512,  // rows, which keeps the chunks' sums far smaller than the input
};

typedef struct {
  _Alignas(64) char gathered[BUFFERED * 8 + TM_GATHER_SLACK];
  _Alignas(64) char operand[TM_OPERANDS][BUFFERED * 8 + TM_VECTOR_BYTES];
  union {
    tm_sum_lanes sum_lanes;
    tm_slope_lanes slope_lanes;
    tm_slopes slopes[TM_GROUP_LANES];
  };
  tm_group groups[TM_GROUP_LANES];
} buffers;
TM_FITS_WORKSPACE(buffers);

typedef enum { ADDS = 1, WRITES = 2, BOTH = ADDS | WRITES } steps;

typedef struct {
  const tm_gradient_plan *plan;
  const tm_gradient_kernels *loops;
  tm_lane_type type;
  bool across;                   // each row of a tile belongs to one group
  bool transposes;               // out has short rows, which become the columns of a tile
  const tm_nest *columns, *rows; // a tile runs along the first dimension of each
  bool is_direct[TM_OPERANDS], needs_buffers, streams;
  int64_t abreast; // rows of a few columns that are taken for one, to fill the vectors
  int64_t strip, strips_in_row, strips, chunk, chunks;
  tm_group *partial; // by chunk, then group, if there are several chunks
  steps steps;
} job;

typedef struct {
  int64_t start[TM_OPERANDS];
  int64_t first_group, groups;
  int64_t first, last; // positions in each group
} task;

static task find_task(const job *work, int64_t index) {
  const tm_nest *kept = &work->plan->kept;
  const int64_t chunk = index / work->strips;
  const int64_t row = index % work->strips / work->strips_in_row;
  const int64_t column = index % work->strips_in_row * work->strip;
  task found = {.first_group = row * kept->size[0] + column,
                .groups = tm_min(work->strip, kept->size[0] - column),
                .first = chunk * work->chunk,
                .last = tm_min((chunk + 1) * work->chunk, work->plan->reduced.numel)};
  tm_place place;
  tm_place_seek(&place, kept, 1, row);
  for (int i = 0; i < TM_OPERANDS; i++) {
    found.start[i] = place.offset[i] + column * kept->operand[i].stride[0];
  }
  return found;
}

// Brings an input of a tile into a buffer, without gaps and in the type of the lanes.
static void buffer_input(const job *work, buffers *room, tm_tile *tile, int i) {
  const tm_operand *input = &work->columns->operand[i];
  const bool converts = i != TM_MASK && input->width < 4;
  const tm_rectangle part = {tile->at[i],      tile->n,        tile->rows,
                             input->stride[0], tile->pitch[i], input->width};
  const char *dense = tm_without_gaps(converts ? room->gathered : room->operand[i], &part);
  if (converts) {
    tm_kernels.reduce.widen(room->operand[i], dense, work->plan->dtype, tile->n * tile->rows);
  }
  tile->at[i] = converts ? room->operand[i] : (char *)dense;
  tile->pitch[i] = tile->n * (converts ? 4 : input->width);
}

// Past the caches, but for the ends, which share their lines.
static void stream_row(char *to, const char *from, int64_t bytes) {
  const int64_t head = tm_min((int64_t)(-(uintptr_t)to % TM_LINE_BYTES), bytes);
  const int64_t lines = (bytes - head) / TM_LINE_BYTES * TM_LINE_BYTES;
  memcpy(to, from, (size_t)head);
  tm_kernels.blend.stream_copy(to + head, (tm_run){from + head, false}, lines, 1);
  memcpy(to + head + lines, from + head + lines, (size_t)(bytes - head - lines));
}

// From a buffer to out.
static void store_results(const job *work, char *to, const char *results, int64_t n) {
  const tm_gradient_plan *plan = work->plan;
  const size_t bytes = (size_t)(n * plan->kept.operand[TM_OUT].width);
  if (work->streams) {
    stream_row(to, results, (int64_t)bytes);
  } else if (plan->result == (work->type == TM_LANE_DOUBLE ? TM_FLOAT64 : TM_FLOAT32)) {
    memcpy(to, results, bytes);
  } else {
    tm_kernels.reduce.narrow(to, results, plan->result, work->type, n);
  }
}

static void write_tile(const job *work, buffers *room, tm_tile tile) {
  const tm_gradient_plan *plan = work->plan;
  const int lane_bytes = work->type == TM_LANE_DOUBLE ? 8 : 4;
  char *const out = tile.at[TM_OUT];
  const int64_t pitch = tile.pitch[TM_OUT];
  if (!work->is_direct[TM_OUT]) {
    tile.at[TM_OUT] = room->operand[TM_OUT];
    tile.pitch[TM_OUT] = tile.n * lane_bytes;
  }
  if (work->across) {
    work->loops->write_rows(plan->op, &tile, room->slopes);
  } else {
    work->loops->write_columns(plan->op, &tile, &room->slope_lanes);
  }
  if (work->transposes) {
    const tm_rectangle turned = {tile.at[TM_OUT],    tile.rows,  tile.n,
                                 tile.pitch[TM_OUT], lane_bytes, lane_bytes};
    store_results(work, out, tm_without_gaps(room->gathered, &turned), tile.n * tile.rows);
    return;
  }
  const int64_t joined = pitch == tile.n * plan->kept.operand[TM_OUT].width ? tile.rows : 1;
  for (int64_t r = 0; !work->is_direct[TM_OUT] && r < tile.rows; r += joined) {
    store_results(work, out + r * pitch, tile.at[TM_OUT] + r * tile.pitch[TM_OUT], tile.n * joined);
  }
}

static tm_tile load_tile(const job *work, buffers *room, const task *own, const tm_place *place,
                         int64_t length) {
  tm_tile tile = {.rows = work->across ? own->groups : length,
                  .n = work->across ? length : own->groups};
  for (int i = 0; i < TM_OPERANDS; i++) {
    tile.at[i] = work->plan->kept.operand[i].data + own->start[i] + place->offset[i];
    tile.pitch[i] = work->rows->operand[i].stride[0];
    const bool is_strip = !work->across && work->strips_in_row > 1 && work->is_direct[i];
    tile.ahead[i] = tm_bytes_ahead(tile.pitch[i], is_strip);
    if (i != TM_OUT && !work->is_direct[i]) {
      buffer_input(work, room, &tile, i);
    }
    tile.pitch[i] *= work->abreast;
  }
  const int64_t abreast = tm_min(work->abreast, tile.rows);
  tile.n *= abreast;
  tile.rows = abreast > 1 ? tile.rows / abreast : tile.rows;
  return tile;
}

static void clear_lanes_of(const job *work, tm_sum_lanes *lanes, int64_t n) {
  const size_t bytes = (size_t)tm_ceil_div(n, 16) * 16 * sizeof(double);
  void *const arrays[] = {lanes->total, lanes->sum, lanes->squares, lanes->grads, lanes->products};
  for (int i = 0; i < (tm_has_moments(work->plan->op) ? 5 : 1); i++) {
    memset(arrays[i], 0, bytes);
  }
}

// Takes one step over a task's elements.
static void walk(const job *work, buffers *room, const task *own, tm_group *groups, steps step) {
  const tm_reduce_op op = work->plan->op;
  const tm_nest *reduced = &work->plan->reduced;
  const int64_t batch = work->across ? IN_A_ROW : TM_BATCH_ROWS * work->abreast;
  const int64_t lanes = own->groups * work->abreast;
  const int64_t most = work->needs_buffers ? BUFFERED / own->groups : batch;
  const bool uses_lanes = step == ADDS && !work->across;
  tm_place place;
  tm_place_seek(&place, reduced, 0, own->first);
  for (int64_t at = own->first; at < own->last;) {
    if (uses_lanes) {
      clear_lanes_of(work, &room->sum_lanes, lanes);
    }
    for (const int64_t end = tm_min(at + batch, own->last); at < end;) {
      int64_t length = tm_min(tm_min(most, end - at), reduced->size[0] - place.index[0]);
      length -= work->abreast > 1 && length > work->abreast ? length % work->abreast : 0;
      tm_tile tile = load_tile(work, room, own, &place, length);
      if (step == ADDS && op == TM_LOG_SOFTMAX && work->across && length == reduced->numel) {
        // The exponentials of the tile before have left time to fetch this one.
        memset(tile.ahead, 0, sizeof tile.ahead);
      }
      if (step == WRITES) {
        write_tile(work, room, tile);
      } else if (work->across) {
        work->loops->add_rows(op, &tile, groups);
      } else {
        work->loops->add_columns(op, &tile, &room->sum_lanes);
      }
      at += length;
      tm_place_skip(&place, reduced, 0, length);
    }
    if (uses_lanes) {
      work->loops->flush_columns(op, &room->sum_lanes, lanes, groups, own->groups);
    }
  }
}

static double read_real(const char *element, tm_dtype dtype) {
  return dtype == TM_FLOAT64   ? *(const tm_f64 *)element
         : dtype == TM_FLOAT32 ? *(const tm_f32 *)element
         : dtype == TM_FLOAT16 ? tm_from_float16(*(const tm_u16 *)element)
                               : tm_from_bfloat16(*(const tm_u16 *)element);
}

TM_INLINE void find_slopes_of(tm_reduce_op op, const job *work, buffers *room, const task *own,
                              const tm_group *groups) {
  const tm_gradient_plan *plan = work->plan;
  const tm_operand *grads = &plan->kept.operand[TM_GRAD];
  const tm_lane_type type = work->type;
  const int64_t n = own->groups;
  const int64_t end = work->across ? 0 : n * work->abreast;
  tm_slope_lanes *lanes = &room->slope_lanes;
  for (int64_t i = 0; i < n; i++) {
    const char *element = grads->data + own->start[TM_GRAD] + i * grads->stride[0];
    const double grad = tm_has_grad_for_each_element(op) ? 0 : read_real(element, plan->grad);
    const tm_slopes slopes = tm_slopes_of(op, &groups[i], grad, plan->correction, plan->eps);
    if (end == 0) {
      room->slopes[i] = slopes;
    }
    for (int64_t lane = i; lane < end; lane += n) {
      tm_store_lane(lanes->total, lane, slopes.total, type);
      if (tm_has_moments(op)) {
        tm_store_lane(lanes->shift, lane, slopes.shift, type);
        tm_store_lane(lanes->rest, lane, tm_lost_in_lane(slopes.shift, type), type);
        tm_store_lane(lanes->scale, lane, slopes.scale, type);
        tm_store_lane(lanes->along, lane, slopes.along, type);
      }
    }
  }
}

static void find_slopes(const job *work, buffers *room, const task *own, const tm_group *groups) {
  if (tm_has_moments(work->plan->op)) {
    find_slopes_of(work->plan->op, work, room, own, groups);
  } else { // which for both is a mere copy
    find_slopes_of(TM_SOFTMAX, work, room, own, groups);
  }
}

static void gradient_tasks(int64_t begin, int64_t end, void *opaque, void *workspace) {
  const job *work = opaque;
  buffers *room = workspace;
  for (int64_t index = begin; index < end; index++) {
    const task own = find_task(work, index);
    const int64_t chunk = work->steps == ADDS ? index / work->strips : 0;
    tm_group *groups = work->partial
                           ? work->partial + chunk * work->plan->kept.numel + own.first_group
                           : room->groups;
    if (work->steps & ADDS) {
      memset(groups, 0, (size_t)own.groups * sizeof *groups);
      walk(work, room, &own, groups, ADDS);
    }
    if (work->steps & WRITES) {
      find_slopes(work, room, &own, groups);
      walk(work, room, &own, groups, WRITES);
    }
  }
  if (work->streams) {
    tm_kernels.blend.end_streams();
  }
}

// By the shape alone, so that the bits do not depend on the number of threads.
static void divide(job *work) {
  const tm_nest *kept = &work->plan->kept;
  const int64_t length = work->plan->reduced.numel;
  const int64_t side_by_side =
      work->across || work->transposes ? tm_max(BUFFERED / length, 1) : TM_GROUP_LANES;
  work->strip = tm_min(tm_min(side_by_side, TM_GROUP_LANES), kept->size[0]);
  work->strips_in_row = tm_ceil_div(kept->size[0], work->strip);
  work->strips = work->strips_in_row * (kept->numel / kept->size[0]);
  work->chunk = length;
  if (work->strips < FEW_STRIPS) {
    const int64_t least = tm_max(LEAST_CHUNK / work->strip, LEAST_CHUNK_DOWN);
    work->chunk =
        tm_ceil_div(tm_ceil_div(length, MOST_TASKS / tm_max(work->strips, 1)), least) * least;
  }
  work->chunks = tm_ceil_div(length, work->chunk);
}

static void find_direct_operands(job *work) {
  const int lane_bytes = work->type == TM_LANE_DOUBLE ? 8 : 4;
  for (int i = 0; i < TM_OPERANDS; i++) {
    const tm_operand *each = &work->columns->operand[i];
    const bool is_unread = i == TM_GRAD && !tm_has_grad_for_each_element(work->plan->op);
    const bool is_dense = each->stride[0] == each->width || work->columns->size[0] == 1;
    work->is_direct[i] = is_unread || (is_dense && each->width == (i == TM_MASK ? 1 : lane_bytes));
    work->needs_buffers |= !work->is_direct[i];
  }
  // Where a blend of as many bytes would. Columns gain nothing, since their rows are short.
  const tm_gradient_plan *plan = work->plan;
  const int touched = 1 + lane_bytes * (tm_has_grad_for_each_element(plan->op) ? 3 : 2);
  work->streams = work->across && work->is_direct[TM_OUT] &&
                  plan->reduced.size[0] >= LEAST_STREAMED_ROW &&
                  plan->kept.numel * plan->reduced.numel >= tm_least_streamed_bytes / touched;
  work->is_direct[TM_OUT] &= !work->streams;
  work->needs_buffers |= work->streams;
}

// Rows can go abreast if they follow each other without gaps, as they do in a buffer.
static int64_t rows_abreast(const job *work) {
  const int64_t n = work->columns->size[0];
  bool may = !work->across && n <= LANES_ABREAST / 2 && work->rows->size[0] >= 4 * TM_BATCH_ROWS;
  for (int i = 0; i < (tm_has_grad_for_each_element(work->plan->op) ? TM_OPERANDS : TM_GRAD); i++) {
    const bool is_dense = work->rows->operand[i].stride[0] == n * work->rows->operand[i].width;
    may &= is_dense || (i != TM_OUT && !work->is_direct[i]);
  }
  return may ? LANES_ABREAST / n : 1;
}

static bool has_tiny_rows(const tm_gradient_plan *plan) {
  const tm_operand *out = &plan->kept.operand[TM_OUT];
  const int64_t length = plan->reduced.numel;
  return plan->reduced.ndim == 1 && length <= TINY_ROW && plan->kept.size[0] > 2 * TINY_ROW &&
         out->stride[0] == length * out->width && tm_reduces_innermost(plan);
}

tm_status tm_cpu_gradient(tm_context *context, const tm_gradient_plan *plan) {
  const bool wide = plan->dtype == TM_FLOAT64;
  const bool transposes = has_tiny_rows(plan);
  const bool across = tm_reduces_innermost(plan) && !transposes;
  job work = {.plan = plan,
              .loops = &tm_kernels.gradient[wide],
              .type = wide ? TM_LANE_DOUBLE : TM_LANE_FLOAT,
              .across = across,
              .transposes = transposes,
              .columns = across ? &plan->reduced : &plan->kept,
              .rows = across ? &plan->kept : &plan->reduced,
              .steps = BOTH};
  find_direct_operands(&work);
  work.abreast = rows_abreast(&work);
  divide(&work);
  const int64_t groups = plan->kept.numel;
  const int64_t tasks = work.strips * work.chunks;
  const int64_t bytes =
      tm_min(groups * plan->reduced.numel, INT64_MAX / TM_MAX_WIDTH) * TM_MAX_WIDTH;
  if (work.chunks > 1) {
    work.partial = context->scratch(context, (size_t)(work.chunks * groups) * sizeof(tm_group));
    if (!work.partial) {
      return tm_fail(context, TM_CALLBACK_FAILED, "no memory for scratch");
    }
    work.steps = ADDS;
    tm_run_tasks(context, tasks, bytes, gradient_tasks, &work);
    for (int64_t i = groups; i < work.chunks * groups; i++) {
      tm_group_combine(plan->op, &work.partial[i % groups], &work.partial[i]);
    }
    work.steps = WRITES;
  }
  tm_run_tasks(context, tasks, bytes, gradient_tasks, &work);
  return TM_OK;
}
