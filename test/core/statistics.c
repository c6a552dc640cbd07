// Variance, logsumexp, positions of extremes, softmax, whitening and their gradients, along one
// dimension.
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

static const tm_dtype REALS[] = {TM_FLOAT16, TM_BFLOAT16, TM_FLOAT32, TM_FLOAT64};

static bool is_affordable(const extents *shape) {
  return shape->ndim > 0 && numel(shape) > 0 && numel(shape) <= 20000;
}

// Numbers from -5 up to `end` eighths, and NaN where the mask is clear.
static const tensor *new_values(const scenario *given, const tensor *mask, tm_dtype dtype,
                                int end) {
  const extents *shape = &given->shape;
  const tensor *made =
      new_tensor(shape, dtype, dtype_width(dtype), given->plain ? CONTIGUOUS : DISJOINT);
  for (int64_t i = 0, n = numel(shape); i < n; i++) {
    const double value = *actual(mask, shape, i) ? (double)(below(end + 40) - 40) / 8 : NAN;
    write_real(actual(made, shape, i), dtype, value);
  }
  return made;
}

static group new_groups(const scenario *given, int dim, tm_dtype dtype, int end) {
  const extents *shape = &given->shape;
  const extents mask_shape = given->plain ? *shape : broadcastable(shape);
  const tensor *mask = new_mask(&mask_shape, input_layout(given));
  group first = {new_values(given, mask, dtype, end), mask, 0, 1, shape->size[dim]};
  for (int d = dim + 1; d < shape->ndim; d++) {
    first.step *= shape->size[d];
  }
  return first;
}

static group numbered(group each, int64_t number) {
  each.first = number / each.step * each.step * each.length + number % each.step;
  return each;
}

static bool is_rescaling(tm_reduce_op op) {
  return op == TM_SOFTMAX || op == TM_LOG_SOFTMAX || op == TM_WHITEN;
}

void check_statistics(const scenario *given) {
  static const tm_reduce_op OPS[] = {TM_VAR,     TM_LOGSUMEXP,   TM_ARGMAX, TM_ARGMIN,
                                     TM_SOFTMAX, TM_LOG_SOFTMAX, TM_WHITEN};
  const extents *shape = &given->shape;
  if (!is_affordable(shape)) {
    return;
  }
  const tm_reduce_op op = PICK(OPS);
  const tm_dtype dtype = PICK(REALS);
  const int dim = (int)below(shape->ndim);
  const group each = new_groups(given, dim, dtype, 24);
  const int64_t groups = numel(shape) / each.length;
  const bool rescales = is_rescaling(op);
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
    const group own = numbered(each, number);
    model_group(out, number, &own, op);
  }
}

static double grad_at(const tensor *grad, const group *of, int64_t k) {
  return read_real(actual(grad, &of->self->shape, of->first + k * of->step), grad->view.dtype);
}

static void model_gradient(const tensor *out, const tensor *grad, const group *of,
                           tm_reduce_op op) {
  const summary found = summarise(of);
  const double freedom = (double)found.kept - 1;
  double total = 0;
  double along = 0;
  for (int64_t k = 0; k < of->length; k++) {
    const double x = element(of, k);
    const double y = op == TM_WHITEN ? expected(op, &found, x) : x;
    total += isnan(x) ? 0 : grad_at(grad, of, k);
    along += isnan(x) ? 0 : grad_at(grad, of, k) * y;
  }
  for (int64_t k = 0; k < of->length; k++) {
    const double x = element(of, k);
    const double g = grad_at(grad, of, k);
    double wanted = 0;
    if (op == TM_SOFTMAX || op == TM_LOG_SOFTMAX) {
      wanted = op == TM_SOFTMAX ? x * (g - along) : g - exp(x) * total;
    } else if (op == TM_LOGSUMEXP) {
      wanted = g * expected(TM_SOFTMAX, &found, x);
    } else if (op == TM_WHITEN && freedom > 0) {
      wanted = (g - total / (freedom + 1) - expected(op, &found, x) * along / freedom) /
               sqrt(found.variance + 0.5);
    } else if (freedom > 0 && found.variance > 0) {
      wanted = g * (x - found.mean) / freedom * (op == TM_VAR ? 2 : 1 / sqrt(found.variance));
    }
    model_close(out, of->first + k * of->step, isnan(x) ? 0 : wanted);
  }
}

void check_gradients(const scenario *given) {
  static const tm_reduce_op OPS[] = {TM_VAR,     TM_STD,         TM_LOGSUMEXP,
                                     TM_SOFTMAX, TM_LOG_SOFTMAX, TM_WHITEN};
  const extents *shape = &given->shape;
  if (!is_affordable(shape)) {
    return;
  }
  const tm_reduce_op op = PICK(OPS);
  const tm_dtype dtype = PICK(REALS);
  const int dim = (int)below(shape->ndim);
  const group each = new_groups(given, dim, dtype, op == TM_LOG_SOFTMAX ? 0 : 24);
  extents one_each = *shape;
  one_each.size[dim] = 1;
  const tm_dtype own = op == TM_LOGSUMEXP ? TM_FLOAT64 : PICK(REALS);
  const tensor *grad = is_rescaling(op) ? new_values(given, each.mask, dtype, 40)
                                        : new_tensor(&one_each, own, dtype_width(own),
                                                     op == TM_LOGSUMEXP ? CONTIGUOUS : DISJOINT);
  for (int64_t i = 0; !is_rescaling(op) && i < numel(&one_each); i++) {
    write_real(actual(grad, &one_each, i), own, (double)(below(33) - 16) / 4);
  }
  const tm_dtype result = one_in(3) ? REALS[below(3)] : dtype;
  const tensor *out = new_tensor(shape, result, dtype_width(result), CONTIGUOUS);
  const tm_statistic asked = {.op = op, .dims = UINT64_C(1) << dim, .correction = 1, .eps = 0.5};
  SUCCEEDS(tm_masked_gradient(begin_call(), &out->view, &grad->view, &each.self->view,
                              &each.mask->view, &asked));
  for (int64_t number = 0; number < numel(&one_each); number++) {
    const group one = numbered(each, number);
    model_gradient(out, grad, &one, op);
  }
}
