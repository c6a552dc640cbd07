// Plans compress and expand: finds the rows, counts them, and checks the count.
#include "plan.h"

#include <inttypes.h>
#include <string.h>

tm_status tm_check_count(tm_context *context, tm_purpose purpose, const tm_packed *packed,
                         int64_t count) {
  if (tm_count_fits(packed->check, count, packed->rows)) {
    return TM_OK;
  }
  return tm_fail(context, TM_BAD_COUNT, "mask selects %" PRId64 " %s %" PRId64 "%s", count,
                 tm_count_wording(purpose), packed->rows,
                 packed->check == TM_CHECK_EXACT ? " and check is \"exact\"" : "");
}

static void attach_packed(tm_selection *plan, const tm_packed *packed) {
  plan->packed = packed->data;
  plan->offered = packed->rows;
  plan->capacity = packed->rows / plan->multiplicity;
  plan->packed_bytes = packed->rows * (plan->row_bytes / plan->multiplicity);
  plan->check = packed->check;
  plan->count = packed->count;
}

// Describes the row that dimensions [0, dims) of `nest` form.
static void plan_row(tm_selection *plan, const tm_nest *nest, int dims) {
  const int64_t *stride = nest->operand[TM_SELF].stride;
  int contiguous = 0;
  plan->piece_bytes = plan->width;
  for (; contiguous < dims && stride[contiguous] == plan->piece_bytes; contiguous++) {
    plan->piece_bytes *= nest->size[contiguous];
  }
  plan->row_bytes = plan->piece_bytes;
  for (int d = contiguous; d < dims; d++) {
    plan->row_bytes *= nest->size[d];
  }
  tm_nest_walk(nest, TM_SELF, contiguous, dims, &plan->pieces);
}

tm_status tm_plan_selection(tm_context *context, tm_selection *plan, const tm_request *asked,
                            const tm_packed *packed) {
  const tm_view *shape = asked->shape;
  plan->width = asked->spread ? asked->spread->width : (int)sizeof(int64_t);
  plan->dtype = asked->spread ? asked->spread->dtype : TM_INT64;
  if (!tm_size_fits(shape->sizes, shape->ndim, plan->width)) {
    return tm_fail(context, TM_BAD_ARGUMENT, "the size in bytes overflows after broadcasting");
  }
  tm_nest nest;
  TM_TRY(tm_nest_shape(context, &nest, shape, 0));
  TM_TRY(tm_nest_add(context, &nest, TM_MASK, asked->mask, shape, 0, asked->row_dims));
  if (asked->spread) {
    TM_TRY(tm_nest_add(context, &nest, TM_SELF, asked->spread, shape, 0, 0));
  }

  int row_dims = 0;
  for (int d = shape->ndim - asked->row_dims; d < shape->ndim; d++) {
    row_dims += shape->sizes[d] != 1;
  }
  // Where the mask repeats, it selects longer rows, unless the last of them could be cut short.
  const int64_t *mask_stride = nest.operand[TM_MASK].stride;
  const bool may_cut = packed->check == TM_CHECK_NONE && packed->rows != TM_ROWS_AS_NEEDED;
  plan->multiplicity = 1;
  for (; asked->spread && !asked->by_position && nest.numel > 0 && row_dims < nest.ndim;
       row_dims++) {
    const int64_t longer = plan->multiplicity * nest.size[row_dims];
    if (mask_stride[row_dims] != 0 || (may_cut && packed->rows % longer != 0)) {
      break;
    }
    plan->multiplicity = longer;
  }
  plan_row(plan, &nest, row_dims);

  plan->positions = 1;
  plan->mask_repeats = false;
  for (int d = row_dims; d < nest.ndim; d++) {
    plan->positions *= nest.size[d];
    plan->mask_repeats |= mask_stride[d] == 0 && !asked->index;
  }
  tm_nest_walk(&nest, TM_MASK, row_dims, nest.ndim, &plan->mask);
  tm_nest_walk(&nest, TM_SELF, row_dims, nest.ndim, &plan->spread);
  attach_packed(plan, packed);
  plan->purpose = asked->purpose;
  plan->fill = (tm_value){{0, 0}};
  plan->base_kind = TM_BASE_IN_PLACE;
  plan->base = NULL;
  plan->accumulate = false;
  plan->index = asked->index;
  plan->scanned = asked->scanned;
  return TM_OK;
}

// Whether a scan would take so much longer than a count of the mask's own bytes that a refusal
// should not wait for it.
static bool counts_first(const tm_selection *plan) {
  return plan->mask_repeats && plan->positions >= 1 << 20;
}

static tm_status count_broadcast(tm_context *context, const tm_selection *plan,
                                 const tm_request *asked, int64_t *count) {
  const int64_t times = plan->positions * plan->multiplicity / tm_numel(asked->mask);
  return tm_plan_count(context, count, asked->mask, times);
}

// Counts, and checks the count wherever the host can know it without waiting.
static tm_status scan(tm_context *context, tm_selection *plan, const tm_request *asked,
                      const tm_packed *packed) {
  const bool as_needed = packed->rows == TM_ROWS_AS_NEEDED;
  int64_t count = 0;
  if (plan->positions > 0 && !context->backend->synchronous) {
    return context->backend->scan(context, plan, as_needed);
  }
  if (counts_first(plan) && packed->check != TM_CHECK_NONE) {
    TM_TRY(count_broadcast(context, plan, asked, &count));
    TM_TRY(tm_check_count(context, asked->purpose, packed, count));
  }
  if (plan->positions > 0) {
    plan->count = &count;
    const tm_status status = context->backend->scan(context, plan, true);
    plan->count = NULL;
    TM_TRY(status);
  }
  if (!as_needed) {
    TM_TRY(tm_check_count(context, asked->purpose, packed, count));
  }
  if (packed->count && context->backend->synchronous) {
    *packed->count = count;
  } else if (packed->count) {
    return tm_plan_fill(context, packed->count, 1, &count, sizeof count);
  }
  return TM_OK;
}

tm_status tm_plan_compress(tm_context *context, const tm_request *asked, tm_packed *out,
                           const void *fill) {
  const bool as_needed = out->rows == TM_ROWS_AS_NEEDED;
  tm_selection plan;
  TM_TRY(tm_plan_selection(context, &plan, asked, out));
  const bool allocates_first = as_needed && counts_first(&plan);
  TM_TRY(allocates_first ? count_broadcast(context, &plan, asked, out->count)
                         : scan(context, &plan, asked, out));
  if (as_needed) {
    if (!context->provide_rows(context, out)) {
      return tm_fail(context, TM_CALLBACK_FAILED, "no memory for the result");
    }
    attach_packed(&plan, out);
    if (plan.packed_bytes == 0) {
      return TM_OK;
    }
  }
  if (allocates_first) {
    const tm_packed counted = {out->data, out->rows, NULL, TM_CHECK_NONE};
    attach_packed(&plan, &counted);
    TM_TRY(scan(context, &plan, asked, &counted));
  }
  if (fill) {
    memcpy(&plan.fill, fill, (size_t)plan.width);
  }
  if (plan.positions == 0) {
    return tm_plan_fill(context, plan.packed, plan.packed_bytes / plan.width, &plan.fill,
                        plan.width);
  }
  return context->backend->compress(context, &plan);
}

// Finds what `out` starts from. A layout that no kernel reads on the way is copied first.
static tm_status plan_base(tm_context *context, tm_selection *plan, const tm_view *out,
                           const tm_view *self, bool *copy_first) {
  tm_nest nest;
  tm_walk walk;
  TM_TRY(tm_nest_shape(context, &nest, out, 0));
  TM_TRY(tm_nest_add(context, &nest, TM_SELF, self, out, 0, 0));
  tm_nest_walk(&nest, TM_SELF, 0, nest.ndim, &walk);
  const bool dense = tm_walk_is_dense(&walk, self->width);
  *copy_first = plan->accumulate || !(dense || tm_walk_is_dense(&walk, 0));
  if (!*copy_first) {
    plan->base_kind = dense ? TM_BASE_CONTIGUOUS : TM_BASE_UNIFORM;
    plan->base = self->data;
  }
  return TM_OK;
}

tm_status tm_plan_expand(tm_context *context, const tm_request *asked, const tm_view *self,
                         const tm_packed *rows, bool accumulate) {
  const tm_view *out = asked->spread;
  tm_selection plan;
  TM_TRY(tm_plan_selection(context, &plan, asked, rows));
  plan.accumulate = accumulate;
  bool copy_first = false;
  if (out->data != self->data) {
    TM_TRY(plan_base(context, &plan, out, self, &copy_first));
  }
  TM_TRY(scan(context, &plan, asked, rows));
  if (copy_first) {
    TM_TRY(tm_plan_copy(context, out, self));
  }
  return plan.positions == 0 ? TM_OK : context->backend->expand(context, &plan);
}
