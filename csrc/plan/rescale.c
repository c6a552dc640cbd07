// Plans softmax, log-softmax and whitening: short rows in one step, and all else as a
// reduction to terms, which a second step applies.
#include "plan.h"

tm_status tm_plan_rescale(tm_context *context, const tm_view *out, const tm_view *self,
                          const tm_view *mask, const tm_statistic *asked, const void *weights) {
  int64_t sizes[64];
  int64_t strides[64];
  int64_t groups = 1;
  for (int d = out->ndim - 1; d >= 0; d--) {
    sizes[d] = asked->dims >> d & 1 ? 1 : out->sizes[d];
    strides[d] = groups;
    groups *= sizes[d];
  }
  const tm_view terms = {out->data, sizes, strides, out->ndim, sizeof(tm_terms), TM_OPAQUE, false};
  const tm_view *const views[] = {
      [TM_OUT] = out, [TM_MASK] = mask, [TM_SELF] = self, [TM_TERMS] = &terms};
  tm_rescaling plan = {.op = asked->op,
                       .dtype = self->dtype,
                       .result = out->dtype,
                       .compute = tm_computed_in(self->dtype, out->dtype),
                       .fill = asked->fill,
                       .weights = weights};
  tm_nest *nest = &plan.nest;
  TM_TRY(tm_nest_shape(context, nest, out, 0));
  for (int i = 0; i < TM_OPERANDS; i++) {
    TM_TRY(tm_nest_add(context, nest, i, views[i], out, 0, 0));
  }
  if (nest->numel == 0) {
    return TM_OK;
  }
  tm_nest_merge(nest);

  tm_operand *own = &nest->operand[TM_TERMS];
  const bool by_row = own->stride[0] == 0 && nest->size[0] * groups == nest->numel;
  const tm_backend *device = context->backend;
  const bool is_short = by_row && nest->size[0] <= TM_SHORT_ROW_BYTES / tm_width_of(plan.compute);
  own->data = NULL;
  if (asked->op == TM_WHITEN ||
      !(is_short || (device->finds_terms && device->finds_terms(&plan, by_row)))) {
    own->data = context->scratch(context, (size_t)groups * sizeof(tm_terms));
    if (!own->data) {
      return tm_fail(context, TM_CALLBACK_FAILED, "no memory for scratch");
    }
    TM_TRY(tm_plan_reduce(context, own->data, self, mask, asked));
  }
  return device->rescale(context, &plan);
}
