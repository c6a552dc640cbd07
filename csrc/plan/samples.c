// Plans a selection for each sample of a batch. Every count is checked before anything is written.
#include "plan.h"

#include <inttypes.h>
#include <string.h>

static tm_view without_first(const tm_view *view, int dims) {
  tm_view rest = *view;
  rest.sizes += dims;
  rest.strides += dims;
  rest.ndim -= dims;
  return rest;
}

static tm_status walk_starts(tm_context *context, tm_walk *walk, const tm_view *view, int dims) {
  tm_view batch = *view;
  batch.ndim = dims;
  tm_nest nest;
  TM_TRY(tm_nest_shape(context, &nest, &batch, 0));
  TM_TRY(tm_nest_add(context, &nest, TM_SELF, &batch, &batch, 0, 0));
  tm_nest_walk(&nest, TM_SELF, 0, nest.ndim, walk);
  return TM_OK;
}

static tm_status check_counts(tm_context *context, const tm_samples *plan,
                              const tm_packed *packed) {
  for (int64_t sample = 0; sample < plan->samples; sample++) {
    const int64_t count = context->backend->synchronous ? plan->counts[sample] : 0;
    if (tm_check_count(context, plan->first.purpose, packed, count) != TM_OK) {
      char cause[sizeof context->message];
      memcpy(cause, context->message, sizeof cause);
      return tm_fail(context, TM_BAD_COUNT, "in sample %" PRId64 ", %.200s", sample, cause);
    }
  }
  return TM_OK;
}

static tm_status count_samples(tm_context *context, tm_samples *plan, const tm_view *mask,
                               int batch_dims, const tm_packed *packed) {
  int64_t *counts = packed->count;
  counts = counts ? counts : context->scratch(context, (size_t)plan->samples * sizeof *counts);
  if (!counts) {
    return tm_fail(context, TM_CALLBACK_FAILED, "no memory for scratch");
  }
  plan->counts = counts;
  const tm_statistic count = {.op = TM_COUNT,
                              .dims = batch_dims < 64 ? UINT64_MAX << batch_dims : 0};
  TM_TRY(tm_plan_reduce(context, counts, NULL, mask, &count));
  const bool host_knows = context->backend->synchronous || plan->first.positions == 0;
  return host_knows ? check_counts(context, plan, packed) : TM_OK;
}

tm_status tm_plan_samples(tm_context *context, const tm_request *asked, int batch_dims,
                          const tm_packed *packed, const void *fill, const tm_view *base) {
  const tm_view mask = without_first(asked->mask, batch_dims);
  const tm_view shape = without_first(asked->shape, batch_dims);
  tm_request first = *asked;
  first.mask = &mask;
  first.shape = &shape;
  first.spread = asked->spread ? &shape : NULL;
  tm_samples plan = {.samples = 1, .expands = base != NULL};
  for (int d = 0; d < batch_dims; d++) {
    plan.samples *= asked->mask->sizes[d];
  }
  if (plan.samples == 0) {
    return TM_OK;
  }
  tm_selection *one = &plan.first;
  TM_TRY(tm_plan_selection(context, one, &first, packed));
  TM_TRY(walk_starts(context, &plan.mask_starts, asked->mask, batch_dims));
  TM_TRY(walk_starts(context, &plan.spread_starts, asked->shape, batch_dims));
  TM_TRY(count_samples(context, &plan, asked->mask, batch_dims, packed));
  if (fill) {
    memcpy(&one->fill, fill, (size_t)one->width);
  }
  if (base && base->data != asked->shape->data) {
    TM_TRY(tm_plan_copy(context, asked->shape, base));
  }
  if (one->positions > 0) {
    return context->backend->move_samples(context, &plan);
  }
  const int64_t padding = base ? 0 : plan.samples * one->packed_bytes / one->width;
  return tm_plan_fill(context, one->packed, padding, &one->fill, one->width);
}
