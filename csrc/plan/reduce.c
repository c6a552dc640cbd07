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
  if (!(tm_reducer_of(plan->op).traits & TM_LOCATES)) {
    tm_nest_sort(&plan->reduced, self ? TM_SELF : TM_MASK);
  }
  if (!self) {
    factor_out_repeats(plan);
  }
  tm_nest_merge(&plan->kept);
  tm_nest_merge(&plan->reduced);
  return context->backend->reduce(context, plan);
}

tm_dtype tm_reduced_dtype(tm_reduce_op op, tm_dtype dtype, tm_dtype wanted) {
  const int traits = tm_reducer_of(op).traits;
  const bool is_real = tm_is_floating(dtype);
  if (dtype == TM_OPAQUE || dtype == TM_UINT64) {
    return TM_OPAQUE;
  }
  if (traits & TM_LOCATES) {
    return wanted == TM_OPAQUE || wanted == TM_INT64 ? TM_INT64 : TM_OPAQUE;
  }
  if (tm_is_floating(wanted)) {
    return is_real || !(traits & TM_RESCALES) ? wanted : TM_OPAQUE;
  }
  if (is_real || !(traits & TM_TAKES_INTEGERS)) {
    return is_real && wanted == TM_OPAQUE ? dtype : TM_OPAQUE;
  }
  if (wanted == TM_OPAQUE) {
    return traits & TM_WIDENS_INTEGERS ? TM_INT64 : dtype;
  }
  return traits & TM_WIDENS_INTEGERS && wanted != TM_BOOL ? wanted : TM_OPAQUE;
}

tm_dtype tm_computed_in(tm_dtype dtype, tm_dtype result) {
  if (!tm_is_floating(dtype)) {
    return tm_is_floating(result) ? TM_FLOAT64 : TM_INT64;
  }
  return dtype == TM_FLOAT64 || result == TM_FLOAT64 ? TM_FLOAT64 : TM_FLOAT32;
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
                         const tm_statistic *asked) {
  const tm_reducer reducer = tm_reducer_of(asked->op);
  tm_reduction plan;
  plan.op = asked->op;
  plan.dtype = self ? self->dtype : TM_BOOL;
  plan.result = tm_reduced_dtype(plan.op, plan.dtype, asked->result);
  plan.compute = tm_computed_in(plan.dtype, plan.result);
  plan.correction = reducer.traits & TM_CORRECTS ? asked->correction : 0;
  plan.eps = asked->eps;
  plan.multiplicity = 1;
  const int width = tm_width_of(plan.result);
  plan.empty = element_of(asked->empty ? 0 : reducer.empty, plan.result, width);
  if (asked->empty) {
    memcpy(&plan.empty, asked->empty, (size_t)width);
  }
  return reduce(context, &plan, out, reducer.traits & TM_RESCALES ? (int)sizeof(tm_terms) : width,
                self, mask, asked->dims);
}

tm_status tm_plan_count(tm_context *context, int64_t *count, const tm_view *mask, int64_t times) {
  tm_reduction plan = {.op = TM_COUNT,
                       .dtype = TM_BOOL,
                       .result = TM_INT64,
                       .compute = TM_INT64,
                       .multiplicity = times};
  return reduce(context, &plan, count, sizeof *count, NULL, mask, ~UINT64_C(0));
}
