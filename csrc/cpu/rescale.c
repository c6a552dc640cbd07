// Softmax, log-softmax and whitening. A task takes a band of rows, and one stretch of each.
#include "cpu.h"

enum {
  TASK_ELEMENTS = 16 * 1024,
  LEAST_BAND = 32,             // rows that share the work of bringing their terms into lanes
  LONGEST_ROW_BYTES = 1 << 20, // that is still in a cache when it is read again
  FEWEST_LONG_ROWS = 8,        // fewer would leave threads idle
};

typedef struct {
  _Alignas(64) char gathered[TM_SHORT_ROW_BYTES + TM_GATHER_SLACK];
  _Alignas(64) char widened[TM_SHORT_ROW_BYTES];
  _Alignas(64) char results[TM_SHORT_ROW_BYTES];
  _Alignas(64) char mask[TM_SHORT_ROW_BYTES / 4 + TM_GATHER_SLACK];
  union {
    tm_term_lanes lanes;
    tm_row_buffers rows;
  };
} buffers;
TM_FITS_WORKSPACE(buffers);

typedef struct {
  const tm_rescaling *plan;
  const tm_rescale_kernels *loops;
  tm_lane_type type;
  bool by_lane;   // each element of a row has terms of its own
  bool many_rows; // one call takes several whole rows
  int64_t stretch, in_row, band, rows;
} job;

bool tm_cpu_finds_terms(const tm_rescaling *plan, bool by_row) {
  const tm_nest *nest = &plan->nest;
  const tm_operand *self = &nest->operand[TM_SELF];
  const bool needs_no_buffers = plan->dtype == plan->compute && plan->result == plan->compute &&
                                self->stride[0] == self->width &&
                                nest->operand[TM_MASK].stride[0] == 1;
  const bool are_long_rows = by_row && nest->size[0] * self->width <= LONGEST_ROW_BYTES &&
                             nest->numel / nest->size[0] >= FEWEST_LONG_ROWS;
  return needs_no_buffers && (are_long_rows || tm_is_softmax_of_columns(plan));
}

static tm_terms terms_at(const tm_rescaling *plan, int64_t offset) {
  tm_terms terms = *(const tm_terms *)(plan->nest.operand[TM_TERMS].data + offset);
  terms.scale *= plan->weights ? *tm_weight_at(plan, offset) : 1;
  return terms;
}

static void load_term_lanes(const job *work, tm_term_lanes *lanes, int64_t offset, int64_t n) {
  const int64_t stride = work->plan->nest.operand[TM_TERMS].stride[0];
  for (int64_t i = 0; i < n; i++) {
    const tm_terms terms = terms_at(work->plan, offset + i * stride);
    tm_store_lane(lanes->shift, i, terms.shift, work->type);
    tm_store_lane(lanes->rest, i, tm_lost_in_lane(terms.shift, work->type), work->type);
    tm_store_lane(lanes->scale, i, terms.scale, work->type);
  }
}

// For as many rows as the widest vector has lanes.
static void number_rows(const job *work, tm_row_buffers *room) {
  const bool wide = work->type == TM_LANE_DOUBLE;
  const int64_t length = work->stretch;
  TM_ASSUME(length > 0);
  const int64_t lanes = TM_VECTOR_BYTES / (wide ? 8 : 4);
  const int64_t needed = tm_ceil_div(tm_min(work->rows, lanes) * length, lanes) * lanes;
  for (int64_t row = 0; row * length < needed; row++) {
    const int64_t end = tm_min((row + 1) * length, needed);
    for (int64_t i = row * length; wide && i < end; i++) {
      ((tm_i64 *)room->row_of)[i] = row;
    }
    for (int64_t i = row * length; !wide && i < end; i++) {
      ((tm_i32 *)room->row_of)[i] = (int32_t)row;
    }
  }
}

static const char *dense_rows(char *buffer, const tm_operand *of, int64_t offset, int64_t n,
                              int64_t rows) {
  const tm_rectangle part = {
      of->data + offset, n, rows, of->stride[0], rows > 1 ? of->stride[1] : 0, of->width};
  return tm_without_gaps(buffer, &part);
}

// `rows` rows of `n` elements, from `offset` on. If there are several, they are whole.
static void rescale_run(const job *work, buffers *room, const int64_t *offset, int64_t n,
                        int64_t rows) {
  const tm_rescaling *plan = work->plan;
  const tm_operand *operand = plan->nest.operand;
  char *out = operand[TM_OUT].data + offset[TM_OUT];
  const char *values = dense_rows(room->gathered, &operand[TM_SELF], offset[TM_SELF], n, rows);
  const tm_rescaled run = {
      plan->result == plan->compute ? out : room->results,
      tm_in_lanes(room->widened, values, plan->dtype, work->type, n * rows),
      (const uint8_t *)dense_rows(room->mask, &operand[TM_MASK], offset[TM_MASK], n, rows),
      n * rows, plan->fill};
  if (work->many_rows) {
    work->loops->many_rows(plan->op, run, n, tm_weight_at(plan, offset[TM_TERMS]), &room->rows);
  } else if (work->by_lane) {
    work->loops->by_lanes(plan->op, run, &room->lanes);
  } else if (operand[TM_TERMS].data) {
    work->loops->by_terms(plan->op, run, terms_at(plan, offset[TM_TERMS]));
  } else {
    work->loops->whole_row(plan->op, run, tm_weight_at(plan, offset[TM_TERMS]));
  }
  if (plan->result != plan->compute) {
    tm_kernels.reduce.narrow(out, room->results, plan->result, work->type, run.n);
  }
}

static void rescale_tasks(int64_t begin, int64_t end, void *opaque, void *workspace) {
  const job *work = opaque;
  const tm_nest *nest = &work->plan->nest;
  buffers *room = workspace;
  const int64_t lane_bytes = work->type == TM_LANE_DOUBLE ? 8 : 4;
  const int64_t lanes = TM_VECTOR_BYTES / lane_bytes;
  const int64_t most = work->many_rows ? TM_MANY_ROWS_UP_TO / work->stretch * lanes : 1;
  int64_t terms_in_lanes = -1;
  if (work->many_rows) {
    number_rows(work, &room->rows);
  }
  for (int64_t task = begin; task < end; task++) {
    const int64_t column = task % work->in_row * work->stretch;
    const int64_t first = task / work->in_row * work->band;
    const int64_t last = tm_min(first + work->band, work->rows);
    const int64_t n = tm_min(work->stretch, nest->size[0] - column);
    tm_place place;
    tm_place_seek(&place, nest, 1, first);
    for (int64_t row = first, rows; row < last; row += rows) {
      rows = nest->ndim > 1 ? tm_min(tm_min(most, last - row), nest->size[1] - place.index[1]) : 1;
      int64_t offset[TM_OPERANDS];
      for (int i = 0; i < TM_OPERANDS; i++) {
        offset[i] = place.offset[i] + column * nest->operand[i].stride[0];
      }
      if (work->by_lane && terms_in_lanes != offset[TM_TERMS]) {
        terms_in_lanes = offset[TM_TERMS];
        load_term_lanes(work, &room->lanes, terms_in_lanes, n);
      }
      rescale_run(work, room, offset, n, rows);
      tm_place_skip(&place, nest, 1, rows);
    }
  }
}

tm_status tm_cpu_rescale(tm_context *context, const tm_rescaling *plan) {
  const tm_nest *nest = &plan->nest;
  const tm_operand *terms = &nest->operand[TM_TERMS];
  if (!terms->data && tm_is_softmax_of_columns(plan)) {
    return tm_softmax_of_columns(context, plan);
  }
  const bool wide = plan->compute == TM_FLOAT64;
  const int64_t length = nest->size[0];
  job work = {.plan = plan,
              .loops = &tm_kernels.rescale[wide],
              .type = wide ? TM_LANE_DOUBLE : TM_LANE_FLOAT,
              .by_lane = terms->data && terms->stride[0] != 0,
              .many_rows = !terms->data && length <= TM_MANY_ROWS_UP_TO,
              .rows = nest->numel / length};
  work.stretch = !terms->data   ? length
                 : work.by_lane ? tm_min(length, TM_TERM_LANES)
                                : tm_min(length, TM_SHORT_ROW_BYTES / (wide ? 8 : 4));
  work.in_row = tm_ceil_div(length, work.stretch);
  work.band = tm_ceil_div(tm_ceil_div(TASK_ELEMENTS, work.stretch), LEAST_BAND) * LEAST_BAND;
  if (!work.by_lane && !work.many_rows) {
    work.band = work.in_row > 1 ? 1 : tm_ceil_div(TASK_ELEMENTS, length);
  }
  const int64_t bytes = tm_min(nest->numel, INT64_MAX / TM_MAX_WIDTH) * TM_MAX_WIDTH;
  const int64_t tasks = tm_ceil_div(work.rows, work.band) * work.in_row;
  tm_run_tasks(context, tasks, bytes, rescale_tasks, &work);
  return TM_OK;
}
