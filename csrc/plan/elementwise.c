// Plans the operations that visit each element once.
#include "plan.h"

#include <string.h>

tm_status tm_plan_mask_check(tm_context *context, const tm_view *mask) {
  tm_nest nest;
  TM_TRY(tm_nest_shape(context, &nest, mask, 0));
  TM_TRY(tm_nest_add(context, &nest, TM_MASK, mask, mask, 0, 0));
  tm_nest_sort(&nest, TM_MASK);
  int distinct = 0;
  int64_t numel = 1;
  for (; distinct < nest.ndim && nest.operand[TM_MASK].stride[distinct] != 0; distinct++) {
    numel *= nest.size[distinct];
  }
  tm_walk walk;
  tm_nest_walk(&nest, TM_MASK, 0, distinct, &walk);
  const tm_backend *owner = mask->on_host ? tm_cpu_backend() : context->backend;
  return owner->check_mask(context, &walk, numel);
}

// Adds an input of a blend. A single value on the host travels inside the plan.
static tm_status add_input(tm_context *context, tm_nest *nest, int operand, const tm_view *view,
                           const tm_view *out) {
  TM_TRY(tm_nest_add(context, nest, operand, view, out, 0, 0));
  if (view->on_host && view->ndim == 0) {
    memcpy(&nest->operand[operand].value, view->data, (size_t)view->width);
    nest->operand[operand].data = NULL;
  }
  return TM_OK;
}

tm_status tm_plan_blend(tm_context *context, const tm_view *out, const tm_view *mask,
                        const tm_view *if_set, const tm_view *if_clear, bool to_bool) {
  tm_blend_plan plan;
  plan.to_bool = to_bool;
  TM_TRY(tm_nest_shape(context, &plan.nest, out, 0));
  TM_TRY(tm_nest_add(context, &plan.nest, TM_OUT, out, out, 0, 0));
  TM_TRY(add_input(context, &plan.nest, TM_MASK, mask, out));
  TM_TRY(add_input(context, &plan.nest, TM_IF_SET, if_set, out));
  TM_TRY(add_input(context, &plan.nest, TM_IF_CLEAR, if_clear, out));
  if (plan.nest.numel == 0) {
    return TM_OK;
  }
  tm_nest_sort(&plan.nest, TM_OUT);
  tm_nest_merge(&plan.nest);
  return context->backend->blend(context, &plan);
}

tm_status tm_plan_copy(tm_context *context, const tm_view *out, const tm_view *from) {
  static const tm_value unused;
  static const uint8_t BYTE_TRUE = 1;
  const tm_view always = tm_host_value(&BYTE_TRUE, 1);
  const tm_view never_taken = tm_host_value(&unused, out->width);
  return tm_plan_blend(context, out, &always, from, &never_taken, false);
}

tm_status tm_plan_fill(tm_context *context, void *data, int64_t length, const void *value,
                       int width) {
  const int64_t stride = 1;
  const tm_view out = {
      .data = data, .sizes = &length, .strides = &stride, .ndim = 1, .width = width};
  const tm_view from = tm_host_value(value, width);
  return tm_plan_copy(context, &out, &from);
}

tm_status tm_plan_ties(tm_context *context, const tm_view *out, const tm_view *self,
                       const tm_view *mask, const tm_view *extreme) {
  const tm_view *const views[] = {
      [TM_OUT] = out, [TM_MASK] = mask, [TM_SELF] = self, [TM_COMPARED] = extreme};
  tm_nest nest;
  TM_TRY(tm_nest_shape(context, &nest, out, 0));
  for (int i = 0; i < TM_OPERANDS; i++) {
    TM_TRY(tm_nest_add(context, &nest, i, views[i], out, 0, 0));
  }
  if (nest.numel == 0) {
    return TM_OK;
  }
  tm_nest_sort(&nest, TM_OUT);
  tm_nest_merge(&nest);
  return context->backend->ties(context, &nest, self->dtype);
}

tm_status tm_plan_normalize(tm_context *context, const tm_view *out, const tm_view *self,
                            const tm_view *mean, const tm_view *std, double scale) {
  tm_normalize_plan plan;
  plan.image = self->dtype;
  plan.out = out->dtype;
  plan.compute = mean->dtype;
  plan.scale = scale;
  plan.means = mean->sizes[0];
  plan.stds = std->sizes[0];
  plan.means_on_host = mean->on_host;
  plan.stds_on_host = std->on_host;
  TM_TRY(tm_nest_shape(context, &plan.nest, out, 0));
  TM_TRY(tm_nest_add(context, &plan.nest, TM_OUT, out, out, 0, 0));
  TM_TRY(tm_nest_add(context, &plan.nest, TM_IMAGE, self, out, 0, 0));
  TM_TRY(tm_nest_add(context, &plan.nest, TM_MEANS, mean, out, 0, 2));
  TM_TRY(tm_nest_add(context, &plan.nest, TM_STDS, std, out, 0, 2));
  if (plan.nest.numel == 0) {
    return TM_OK;
  }
  tm_nest_sort(&plan.nest, TM_OUT);
  tm_nest_merge(&plan.nest);
  return context->backend->normalize(context, &plan);
}
