// Variance, logsumexp, positions of extremes, softmax and whitening, along one dimension.
#include "harness.h"

#include <math.h>

// One group: `length` elements of the logical order, `step` apart.
typedef struct {
  const tensor *self, *mask;
  int64_t first, step, length;
} group;

typedef struct {
  int64_t kept, highest, lowest; // the last two are positions
  double mean, variance, peak, trough, mass;
} summary;

static double element(const group *of, int64_t k) {
  const int64_t at = of->first + k * of->step;
  const extents *shape = &of->self->shape;
  return *actual(of->mask, shape, at) ? read_real(actual(of->self, shape, at), of->self->view.dtype)
                                      : NAN;
}

static summary summarise(const group *of) {
  summary found = {0, -1, -1, 0, 0, -INFINITY, INFINITY, 0};
  for (int64_t k = 0; k < of->length; k++) {
    const double x = element(of, k);
    found.kept += !isnan(x);
    found.mean += isnan(x) ? 0 : x;
    found.highest = x > found.peak ? k : found.highest;
    found.lowest = x < found.trough ? k : found.lowest;
    found.peak = fmax(found.peak, x);
    found.trough = fmin(found.trough, x);
  }
  found.mean /= found.kept ? (double)found.kept : 1;
  for (int64_t k = 0; k < of->length; k++) {
    const double x = element(of, k);
    found.variance += isnan(x) ? 0 : (x - found.mean) * (x - found.mean);
    found.mass += isnan(x) ? 0 : exp(x - found.peak);
  }
  found.variance = found.kept > 1 ? found.variance / (double)(found.kept - 1) : NAN;
  return found;
}

static double expected(tm_reduce_op op, const summary *of, double x) {
  switch (op) {
  case TM_VAR:
    return of->variance;
  case TM_LOGSUMEXP:
    return of->kept ? of->peak + log(of->mass) : -INFINITY;
  case TM_SOFTMAX:
    return isnan(x) ? 0 : exp(x - of->peak) / of->mass;
  case TM_LOG_SOFTMAX:
    return isnan(x) ? 3 : x - of->peak - log(of->mass);
  default:
    return isnan(x) || of->kept < 2 ? 0 : (x - of->mean) / sqrt(of->variance + 0.5);
  }
}

static void model_close(const tensor *out, int64_t at, double wanted) {
  const tm_dtype dtype = out->view.dtype;
  const char *result = actual(out, &out->shape, at);
  const double got = read_real(result, dtype);
  const double slack = 1e-5 * (1 + fabs(wanted));
  const bool close =
      got >= round_to(wanted - slack, dtype) && got <= round_to(wanted + slack, dtype);
  model_real(modelled(out, &out->shape, at), result, dtype, close ? got : wanted);
}

static void model_group(const tensor *out, int64_t number, const group *of, tm_reduce_op op) {
  const summary found = summarise(of);
  if (op == TM_ARGMAX || op == TM_ARGMIN) {
    write_integer(modelled(out, &out->shape, number), TM_INT64,
                  op == TM_ARGMAX ? found.highest : found.lowest);
  } else if (op == TM_VAR || op == TM_LOGSUMEXP) {
    model_close(out, number, expected(op, &found, 0));
  } else {
    for (int64_t k = 0; k < of->length; k++) {
      model_close(out, of->first + k * of->step, expected(op, &found, element(of, k)));
    }
  }
}

void check_statistics(const scenario *given) {
  static const tm_dtype REALS[] = {TM_FLOAT16, TM_BFLOAT16, TM_FLOAT32, TM_FLOAT64};
  static const tm_reduce_op OPS[] = {TM_VAR,     TM_LOGSUMEXP,   TM_ARGMAX, TM_ARGMIN,
                                     TM_SOFTMAX, TM_LOG_SOFTMAX, TM_WHITEN};
  const extents *shape = &given->shape;
  if (shape->ndim == 0 || numel(shape) == 0 || numel(shape) > 20000) {
    return;
  }
  const tm_reduce_op op = PICK(OPS);
  const tm_dtype dtype = PICK(REALS);
  const int dim = (int)below(shape->ndim);
  const extents mask_shape = given->plain ? *shape : broadcastable(shape);
  group each = {new_tensor(shape, dtype, dtype_width(dtype), given->plain ? CONTIGUOUS : DISJOINT),
                new_mask(&mask_shape, input_layout(given)), 0, 1, shape->size[dim]};
  for (int64_t i = 0, end = numel(shape); i < end; i++) {
    const double value = *actual(each.mask, shape, i) ? (double)(below(64) - 40) / 8 : NAN;
    write_real(actual(each.self, shape, i), dtype, value);
  }
  for (int d = dim + 1; d < shape->ndim; d++) {
    each.step *= shape->size[d];
  }
  const int64_t groups = numel(shape) / each.length;
  const bool rescales = op == TM_SOFTMAX || op == TM_LOG_SOFTMAX || op == TM_WHITEN;
  const tm_dtype real = one_in(3) ? PICK(REALS) : dtype;
  const tm_dtype result = op == TM_ARGMAX || op == TM_ARGMIN ? TM_INT64 : real;
  const tensor *out = new_tensor(rescales ? shape : &(extents){1, {groups}}, result,
                                 dtype_width(result), CONTIGUOUS);
  const tm_statistic asked = {op,  UINT64_C(1) << dim,          NULL, result, 1,
                              0.5, op == TM_LOG_SOFTMAX ? 3 : 0};
  const tm_view *self = &each.self->view;
  SUCCEEDS(rescales
               ? tm_masked_rescale(begin_call(), &out->view, self, &each.mask->view, &asked)
               : tm_masked_reduce(begin_call(), out->view.data, self, &each.mask->view, &asked));
  for (int64_t number = 0; number < groups; number++) {
    each.first = number / each.step * each.step * each.length + number % each.step;
    model_group(out, number, &each, op);
  }
}
