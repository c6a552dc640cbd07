// Softmax, log-softmax and whitening. A task takes some stretches of the innermost dimension.
#include "cpu.h"

enum { TASK_ELEMENTS = 16 * 1024 };

typedef struct {
  _Alignas(64) char gathered[TM_SHORT_ROW_BYTES + TM_GATHER_SLACK];
  _Alignas(64) char widened[TM_SHORT_ROW_BYTES];
  _Alignas(64) char results[TM_SHORT_ROW_BYTES];
  _Alignas(64) char mask[TM_SHORT_ROW_BYTES / 4 + TM_GATHER_SLACK];
} buffers;
TM_FITS_WORKSPACE(buffers);

typedef struct {
  const tm_rescaling *plan;
  tm_lane_type type;
  int64_t stretch, in_row, in_task, stretches;
} job;

static void rescale_stretch(const job *work, buffers *room, const int64_t *offset, int64_t column) {
  const tm_rescaling *plan = work->plan;
  const tm_operand *operand = plan->nest.operand;
  const int64_t n = tm_min(work->stretch, plan->nest.size[0] - column);
  char *at[TM_OPERANDS] = {NULL};
  for (int i = 0; i < TM_OPERANDS && operand[i].data; i++) {
    at[i] = operand[i].data + offset[i] + column * operand[i].stride[0];
  }
  tm_rescaled run = {.out = plan->result == plan->compute ? at[TM_OUT] : room->results,
                     .n = n,
                     .fill = plan->fill};
  run.mask =
      (const uint8_t *)tm_contiguous(room->mask, at[TM_MASK], operand[TM_MASK].stride[0], 1, n);
  run.values = tm_contiguous(room->gathered, at[TM_SELF], operand[TM_SELF].stride[0],
                             operand[TM_SELF].width, n);
  run.values = tm_in_lanes(room->widened, run.values, plan->dtype, work->type, n);
  const bool wide = work->type == TM_LANE_DOUBLE;
  if (at[TM_TERMS]) {
    tm_kernels.rescale.by_terms[wide](plan->op, run, at[TM_TERMS], operand[TM_TERMS].stride[0]);
  } else {
    tm_kernels.rescale.whole_row[wide](plan->op, run);
  }
  if (plan->result != plan->compute) {
    tm_kernels.rescale.narrow(at[TM_OUT], room->results, plan->result, work->type, n);
  }
}

static void rescale_tasks(int64_t begin, int64_t end, void *opaque, void *workspace) {
  const job *work = opaque;
  const int64_t first = begin * work->in_task;
  const int64_t last = tm_min(end * work->in_task, work->stretches);
  tm_place place;
  tm_place_seek(&place, &work->plan->nest, 1, first / work->in_row);
  for (int64_t i = first, in_row = first % work->in_row; i < last; i++) {
    rescale_stretch(work, workspace, place.offset, in_row * work->stretch);
    if (++in_row == work->in_row) {
      in_row = 0;
      tm_place_next(&place, &work->plan->nest, 1);
    }
  }
}

tm_status tm_cpu_rescale(tm_context *context, const tm_rescaling *plan) {
  const tm_nest *nest = &plan->nest;
  const bool wide = plan->compute == TM_FLOAT64;
  job work = {.plan = plan, .type = wide ? TM_LANE_DOUBLE : TM_LANE_FLOAT};
  work.stretch = tm_min(nest->size[0], TM_SHORT_ROW_BYTES / (wide ? 8 : 4));
  work.in_row = tm_ceil_div(nest->size[0], work.stretch);
  work.in_task = tm_ceil_div(TASK_ELEMENTS, work.stretch);
  work.stretches = work.in_row * (nest->numel / nest->size[0]);
  const int64_t bytes = tm_min(nest->numel, INT64_MAX / TM_MAX_WIDTH) * TM_MAX_WIDTH;
  tm_run_tasks(context, tm_ceil_div(work.stretches, work.in_task), bytes, rescale_tasks, &work);
  return TM_OK;
}
