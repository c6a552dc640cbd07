// Plans the gradient of a statistic as two nests: over the groups, and within one.
#include "plan.h"

tm_status tm_plan_gradient(tm_context *context, const tm_view *out, const tm_view *grad,
                           const tm_view *values, const tm_view *mask, const tm_statistic *asked) {
  const tm_view *const views[] = {
      [TM_OUT] = out, [TM_MASK] = mask, [TM_SELF] = values, [TM_GRAD] = grad};
  tm_gradient_plan plan = {.op = asked->op,
                           .dtype = values->dtype,
                           .grad = grad->dtype,
                           .result = out->dtype,
                           .correction = asked->correction,
                           .eps = asked->eps};
  tm_nest *const nests[] = {&plan.kept, &plan.reduced};
  const uint64_t skips[] = {asked->dims, ~asked->dims};
  for (int n = 0; n < 2; n++) {
    TM_TRY(tm_nest_shape(context, nests[n], out, skips[n]));
    for (int i = 0; i < TM_OPERANDS; i++) {
      TM_TRY(tm_nest_add(context, nests[n], i, views[i], out, skips[n], 0));
    }
  }
  if (plan.kept.numel == 0 || plan.reduced.numel == 0) {
    return TM_OK;
  }
  for (int n = 0; n < 2; n++) {
    tm_nest_sort(nests[n], TM_OUT);
    tm_nest_merge(nests[n]);
  }
  return context->backend->gradient(context, &plan);
}
