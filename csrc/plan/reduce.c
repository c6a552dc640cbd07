// Plans a reduction as two nests: over the outputs, and within one.
#include "../half.h"
#include "../reducers.h"
#include "plan.h"

#include <string.h>

// A count need not visit the reduced dimensions that the mask repeats over. They are sorted last.
static void factor_out_repeats(tm_reduction *plan) {
  tm_nest *reduced = &plan->reduced;
  while (reduced->ndim > 0 && reduced->operand[TM_MASK].stride[reduced->ndim - 1] == 0) {
    const int64_t repeats = reduced->size[--reduced->ndim];
    plan->multiplicity *= repeats;
    reduced->numel /= repeats;
  }
}

static tm_status reduce(tm_context *context, tm_reduction *plan, void *out, int out_width,
                        const tm_view *self, const tm_view *mask, uint64_t dims) {
  const tm_view *shape = self ? self : mask;
  tm_nest *const nests[] = {&plan->kept, &plan->reduced};
  const uint64_t skips[] = {dims, ~dims};
  for (int i = 0; i < 2; i++) {
    TM_TRY(tm_nest_shape(context, nests[i], shape, skips[i]));
    TM_TRY(tm_nest_add(context, nests[i], TM_MASK, mask, shape, skips[i], 0));
    if (self) {
      TM_TRY(tm_nest_add(context, nests[i], TM_SELF, self, shape, skips[i], 0));
    }
  }
  if (plan->kept.numel == 0 || plan->reduced.numel == 0) {
    return tm_plan_fill(context, out, plan->kept.numel, &plan->empty, out_width);
  }
  tm_operand *result = &plan->kept.operand[TM_OUT];
  result->data = out;
  result->width = out_width;
  for (int d = 0; d < plan->kept.ndim; d++) {
    result->stride[d] = d == 0 ? out_width : result->stride[d - 1] * plan->kept.size[d - 1];
  }
  tm_nest_sort(&plan->kept, self ? TM_SELF : TM_MASK);
  tm_nest_sort(&plan->reduced, self ? TM_SELF : TM_MASK);
  if (!self) {
    factor_out_repeats(plan);
  }
  tm_nest_merge(&plan->kept);
  tm_nest_merge(&plan->reduced);
  return context->backend->reduce(context, plan);
}

tm_dtype tm_reduced_dtype(tm_reduce_op op, tm_dtype dtype) {
  const int traits = tm_reducer_of(op).traits;
  if (tm_is_floating(dtype)) {
    return dtype;
  }
  if (dtype == TM_OPAQUE || dtype == TM_UINT64 || !(traits & TM_TAKES_INTEGERS)) {
    return TM_OPAQUE;
  }
  return traits & TM_WIDENS_INTEGERS ? TM_INT64 : dtype;
}

// `number` as an element, where an infinity is the end of an integer's range.
static tm_value element_of(double number, tm_dtype dtype, int width) {
  tm_value element = {{0, 0}};
  if (dtype == TM_FLOAT64) {
    memcpy(&element, &number, sizeof number);
  } else if (tm_is_floating(dtype)) {
    const float narrow = (float)number;
    element.words[0] = dtype == TM_FLOAT32   ? tm_float_bits(narrow)
                       : dtype == TM_FLOAT16 ? tm_to_float16(narrow)
                                             : tm_to_bfloat16(narrow);
  } else {
    const bool is_signed = tm_is_signed_integer(dtype);
    const uint64_t highest = dtype == TM_BOOL ? 1 : UINT64_MAX >> (64 - 8 * width + is_signed);
    const uint64_t lowest = is_signed ? ~highest : 0;
    element.words[0] = !isinf(number) ? (uint64_t)(int64_t)number : number > 0 ? highest : lowest;
  }
  return element;
}

tm_status tm_plan_reduce(tm_context *context, void *out, const tm_view *self, const tm_view *mask,
                         uint64_t dims, tm_reduce_op op, const void *empty) {
  tm_reduction plan;
  plan.op = op;
  plan.dtype = self ? self->dtype : TM_BOOL;
  plan.multiplicity = 1;
  const tm_dtype result = tm_reduced_dtype(op, plan.dtype);
  const int width = result == TM_INT64 ? (int)sizeof(int64_t) : self ? self->width : 1;
  plan.empty = element_of(empty ? 0 : tm_reducer_of(op).empty, result, width);
  if (empty) {
    memcpy(&plan.empty, empty, (size_t)width);
  }
  return reduce(context, &plan, out, width, self, mask, dims);
}

tm_status tm_plan_count(tm_context *context, int64_t *count, const tm_view *mask, int64_t times) {
  tm_reduction plan = {.op = TM_COUNT, .dtype = TM_BOOL, .multiplicity = times};
  return reduce(context, &plan, count, sizeof *count, NULL, mask, ~UINT64_C(0));
}
