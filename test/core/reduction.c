// Masked reductions, and reductions of a mask.
#include "harness.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

// What the reference knows of one output.
typedef struct {
  int64_t seen, kept;
  long double sum, magnitude;
  double real_extreme;
  uint64_t wrapped_sum;
  int64_t integer_extreme;
} tally;

typedef struct {
  extents shape;
  uint64_t dims;
  tm_reduce_op op;
  const tensor *self, *mask; // no self for count, any and all
} reduction;

static int64_t output_count(const reduction *of) {
  int64_t outputs = 1;
  for (int d = 0; d < of->shape.ndim; d++) {
    outputs *= of->dims >> d & 1 ? 1 : of->shape.size[d];
  }
  return outputs;
}

static int64_t output_of(const reduction *of, int64_t index) {
  int64_t output = 0;
  int64_t stride = 1;
  for (int d = of->shape.ndim - 1; d >= 0; d--) {
    if (!(of->dims >> d & 1)) {
      output += index % of->shape.size[d] * stride;
      stride *= of->shape.size[d];
    }
    index /= of->shape.size[d];
  }
  return output;
}

static void add_to_tally(tally *to, const char *element, tm_dtype dtype, bool highest) {
  if (is_floating(dtype)) {
    const double x = read_real(element, dtype);
    to->sum += x;
    to->magnitude += fabs(x);
    if (to->kept == 0 || isnan(x) || (highest ? x > to->real_extreme : x < to->real_extreme)) {
      to->real_extreme = x;
    }
  } else {
    const int64_t x = read_integer(element, dtype);
    to->wrapped_sum += (uint64_t)x;
    if (to->kept == 0 || (highest ? x > to->integer_extreme : x < to->integer_extreme)) {
      to->integer_extreme = x;
    }
  }
}

static tally *take_tallies(const reduction *of) {
  tally *tallies = calloc((size_t)output_count(of) + 1, sizeof *tallies);
  EXPECT(tallies != NULL);
  for (int64_t i = 0, end = numel(&of->shape); i < end; i++) {
    tally *own = &tallies[output_of(of, i)];
    const bool kept = *modelled(of->mask, &of->shape, i) != 0;
    if (kept && of->self) {
      add_to_tally(own, modelled(of->self, &of->shape, i), of->self->view.dtype, of->op == TM_AMAX);
    }
    own->kept += kept;
    own->seen++;
  }
  return tallies;
}

// A sum may be off by a few roundings of the accumulator, however long it is.
static double accept_close(double result, const tally *own, tm_reduce_op op, tm_dtype dtype) {
  const long double divisor = op == TM_MEAN ? (long double)own->kept : 1;
  const double exact = (double)(own->sum / divisor);
  const double epsilon = dtype == TM_FLOAT64 ? DBL_EPSILON : FLT_EPSILON;
  const double slack = 8 * epsilon * (double)(own->magnitude / divisor);
  const bool close =
      result >= round_to(exact - slack, dtype) && result <= round_to(exact + slack, dtype);
  return close ? result : exact;
}

static void model_output(char *model, const char *result, const tally *own, tm_reduce_op op,
                         tm_dtype dtype) {
  const bool sums = op == TM_SUM || op == TM_MEAN;
  if (!is_floating(dtype)) {
    write_integer(model, dtype, sums ? (int64_t)own->wrapped_sum : own->integer_extreme);
    return;
  }
  const double got = read_real(result, dtype);
  const double wanted = sums ? accept_close(got, own, op, dtype) : own->real_extreme;
  model_real(model, result, dtype, got == wanted ? got : wanted); // a zero of either sign
}

static void run_masked_reduce(const reduction *of) {
  const tm_view *self = &of->self->view;
  const tm_dtype dtype = of->op == TM_SUM && !is_floating(self->dtype) ? TM_INT64 : self->dtype;
  const int width = dtype_width(dtype);
  const int64_t outputs = output_count(of);
  const tensor *out = new_array(outputs, dtype, width);
  const tensor *again = new_array(outputs, dtype, width);
  const void *empty = new_host_tensor(&(extents){0}, dtype, width)->view.data;

  const schedule usual = call_schedule;
  call_schedule = SHUFFLED;
  SUCCEEDS(tm_masked_reduce(begin_call(), again->view.data, self, &of->mask->view,
                            &(tm_statistic){.op = of->op, .dims = of->dims, .empty = empty}));
  call_schedule = usual;
  SUCCEEDS(tm_masked_reduce(begin_call(), out->view.data, self, &of->mask->view,
                            &(tm_statistic){.op = of->op, .dims = of->dims, .empty = empty}));
  EXPECT(memcmp(out->view.data, again->view.data, (size_t)(outputs * width)) == 0);

  tally *tallies = take_tallies(of);
  for (int64_t i = 0; i < outputs; i++) {
    char *model = modelled(out, &out->shape, i);
    if (tallies[i].kept == 0) {
      memcpy(model, empty, (size_t)width);
    } else {
      model_output(model, actual(out, &out->shape, i), &tallies[i], of->op, dtype);
    }
  }
  free(tallies);
}

static uint64_t random_dims(const extents *shape) {
  const uint64_t all = (UINT64_C(1) << shape->ndim) - 1;
  const uint64_t one = UINT64_C(1) << below(shape->ndim + (shape->ndim == 0));
  const uint64_t choices[] = {all, one, ~one, random_bits(), random_bits()};
  return shape->ndim == 1 && !one_in(8) ? all : PICK(choices) & all;
}

// Modest values of one sign or both, with a few special ones, and at times NaN wherever dropped.
static void fill_reals(const reduction *of) {
  static const double SPECIAL[] = {NAN, INFINITY, -INFINITY, -0.0};
  static const double CENTRES[] = {-2, 0, 2};
  const int64_t end = numel(&of->shape);
  const double centre = PICK(CENTRES);
  const bool specials = one_in(3);
  const bool spoil_dropped = one_in(2);
  for (int64_t i = 0; i < end; i++) {
    double value = centre + ldexp((double)(int64_t)random_bits(), -63);
    if (spoil_dropped && !*actual(of->mask, &of->shape, i)) {
      value = NAN;
    } else if (specials && one_in(1 + end / 4)) {
      value = PICK(SPECIAL);
    }
    write_real(actual(of->self, &of->shape, i), of->self->view.dtype, value);
  }
}

void check_masked_reduce(const scenario *given) {
  static const tm_dtype REALS[] = {TM_FLOAT16, TM_BFLOAT16, TM_FLOAT32, TM_FLOAT64};
  static const tm_dtype INTEGERS[] = {TM_BOOL, TM_UINT8, TM_UINT16, TM_UINT32,
                                      TM_INT8, TM_INT16, TM_INT32,  TM_INT64};
  static const tm_reduce_op OPS[] = {TM_SUM, TM_MEAN, TM_AMAX, TM_AMIN};
  reduction plan = {.shape = given->shape, .dims = random_dims(&given->shape), .op = PICK(OPS)};
  const tm_dtype dtype = plan.op == TM_MEAN || one_in(2) ? PICK(REALS) : PICK(INTEGERS);
  const extents mask_shape = given->plain ? given->shape : broadcastable(&given->shape);
  plan.mask = new_mask(&mask_shape, input_layout(given));
  plan.self = new_tensor(&given->shape, dtype, dtype_width(dtype), input_layout(given));
  if (is_floating(dtype)) {
    fill_reals(&plan);
  }
  run_masked_reduce(&plan);
}

// Long enough to be shared between tasks, over dimensions that the mask keeps from merging.
static void check_deep_sum(tm_dtype dtype) {
  reduction plan = {.shape = {5, {9, 9, 9, 9, 9}}, .dims = 31, .op = TM_SUM};
  plan.mask = new_mask(&(extents){5, {9, 1, 9, 1, 9}}, CONTIGUOUS);
  plan.self = new_tensor(&plan.shape, dtype, dtype_width(dtype), CONTIGUOUS);
  if (is_floating(dtype)) {
    fill_reals(&plan);
  }
  run_masked_reduce(&plan);
  end_case();
}

void check_long_sums(void) {
  check_deep_sum(TM_FLOAT32);
  check_deep_sum(TM_INT32);
  // Adding one value over and over is the worst case for a running float32 sum.
  static const extents SHAPES[] = {{2, {1 << 20, 1}}, {2, {1 << 15, 24}}};
  for (int i = 0; i < LENGTH(SHAPES); i++) {
    reduction plan = {.shape = SHAPES[i], .dims = 1, .op = TM_SUM};
    plan.mask = new_mask(&plan.shape, CONTIGUOUS);
    plan.self = new_tensor(&plan.shape, TM_FLOAT32, sizeof(float), CONTIGUOUS);
    for (int64_t at = 0, end = numel(&plan.shape); at < end; at++) {
      *actual(plan.mask, &plan.shape, at) = 1;
      write_real(actual(plan.self, &plan.shape, at), TM_FLOAT32, 0.1);
    }
    run_masked_reduce(&plan);
    end_case();
  }
}

// Whole rows of whole vectors are kept or dropped, in few columns or many, and short or long ones.
void check_pooling(void) {
  static const tm_dtype REALS[] = {TM_FLOAT16, TM_BFLOAT16, TM_FLOAT32, TM_FLOAT64};
  static const tm_reduce_op OPS[] = {TM_SUM, TM_MEAN, TM_AMAX, TM_AMIN};
  for (int i = 0; i < 48; i++) {
    const int64_t rows = i % 8 == 0 ? 2500 + below(500) : 1 + below(300);
    const extents shape = {3, {1 + below(3), rows, 8 * (1 + below(rows > 300 ? 3 : 12))}};
    const tm_dtype dtype = PICK(REALS);
    reduction plan = {.shape = shape, .dims = 2, .op = PICK(OPS)};
    plan.mask = new_mask(&(extents){3, {shape.size[0], rows, 1}}, ANY_LAYOUT);
    plan.self = new_tensor(&shape, dtype, dtype_width(dtype), CONTIGUOUS);
    fill_reals(&plan);
    run_masked_reduce(&plan);
    end_case();
  }
}

void check_bool_reduce(const scenario *given) {
  static const tm_reduce_op OPS[] = {TM_COUNT, TM_ANY, TM_ALL};
  reduction plan = {.shape = given->shape, .dims = random_dims(&given->shape), .op = PICK(OPS)};
  plan.mask = new_mask(&given->shape, input_layout(given));
  if (numel(&plan.shape) > 0 && one_in(3)) { // one element decides
    memset(plan.mask->memory, plan.op != TM_ANY, plan.mask->bytes);
    const int64_t odd = one_in(2) ? numel(&plan.shape) - 1 : below(numel(&plan.shape));
    *actual(plan.mask, &plan.shape, odd) = (char)(plan.op == TM_ANY);
  }
  const tm_dtype dtype = plan.op == TM_COUNT ? TM_INT64 : TM_BOOL;
  const tensor *out = new_array(output_count(&plan), dtype, dtype_width(dtype));
  SUCCEEDS(tm_bool_reduce(begin_call(), out->view.data, &plan.mask->view, plan.dims, plan.op));

  tally *tallies = take_tallies(&plan);
  for (int64_t i = 0; i < out->shape.size[0]; i++) {
    const int64_t kept = tallies[i].kept;
    write_integer(modelled(out, &out->shape, i), dtype,
                  plan.op == TM_ALL ? kept == tallies[i].seen : kept);
  }
  free(tallies);
}
