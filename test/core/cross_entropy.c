// The cross entropy of rows of logits, against its definition in doubles.
#include "harness.h"

#include <math.h>
#include <string.h>

typedef struct {
  const tensor *logits, *losses, *targets, *shares, *weights;
  tm_cross_entropy plan;
} problem;

static double before(const tensor *of, int64_t index) {
  return of ? read_real(modelled(of, &of->shape, index), of->view.dtype) : 1;
}

// Then the model takes the result, since rounding is free.
static void expect_near(const tensor *of, int64_t index, double wanted, double size) {
  const tm_dtype dtype = of->view.dtype;
  const double found = read_real(actual(of, &of->shape, index), dtype);
  const double tolerance = dtype == TM_FLOAT64 ? 1e-12 : dtype == TM_FLOAT32 ? 2e-5 : 1e-2;
  if (!(fabs(found - wanted) <= tolerance * size)) {
    fail("element %d is %.17g instead of %.17g", (int)index, found, wanted);
  }
  memcpy(modelled(of, &of->shape, index), actual(of, &of->shape, index), (size_t)of->view.width);
}

static double logit(const problem *given, int64_t index) {
  const double x = before(given->logits, index) * given->plan.scale, cap = given->plan.softcap;
  return cap != 0 ? cap * tanh(x / cap) : x;
}

static void expect_row(const problem *given, int64_t row) {
  const tm_cross_entropy *plan = &given->plan;
  const int64_t n = plan->classes, first = row * n;
  const int64_t target =
      read_integer(actual(given->targets, &given->targets->shape, row), TM_INT64);
  double mass = 0, loss = 0, total = 0;
  for (int64_t i = 0; i < n; i++) {
    mass += exp(logit(given, first + i));
  }
  for (int pass = 0; pass < 2; pass++) {
    for (int64_t i = 0; i < n; i++) {
      const double z = logit(given, first + i);
      const double share = (i == target) * (1 - plan->smoothing) + plan->smoothing / (double)n;
      const double wanted = before(given->weights, i) * share;
      if (pass == 0) {
        loss += wanted * (log(mass) - z);
        total += wanted;
      } else if (given->shares) {
        const double slope = plan->scale * (plan->softcap != 0 ? 1 - pow(z / plan->softcap, 2) : 1);
        const double gradient = (exp(z) / mass * total - wanted) * slope;
        expect_near(given->logits, first + i, gradient * before(given->shares, row), 4);
      } else { // it may hold anything
        memcpy(modelled(given->logits, &given->logits->shape, first + i),
               actual(given->logits, &given->logits->shape, first + i),
               (size_t)given->logits->view.width);
      }
    }
  }
  expect_near(given->losses, row, loss, 1 + fabs(loss));
}

static tensor *new_reals(int64_t length, tm_dtype dtype, double lowest, double highest) {
  tensor *made = new_array(length, dtype, dtype_width(dtype));
  for (int64_t i = 0; i < length; i++) {
    write_real(actual(made, &made->shape, i), dtype,
               lowest + (highest - lowest) * (double)below(1001) / 1000);
  }
  return made;
}

void check_cross_entropy(void) {
  static const tm_dtype REALS[] = {TM_FLOAT32, TM_FLOAT64, TM_FLOAT16, TM_BFLOAT16};
  static const int64_t CLASSES[] = {1, 2, 3, 7, 8, 9, 15, 16, 17, 33, 255, 256, 257, 4099};
  static const double SCALES[] = {1, 1, 0.5, -2, 0}, CAPS[] = {0, 0, 3, 1e6};
  for (int number = 0; number < 120; number++) {
    const tm_dtype dtype = REALS[below(TARGET_IS_DEVICE ? 4 : 2)];
    const tm_dtype wide = dtype == TM_FLOAT64 ? dtype : TM_FLOAT32;
    const int64_t rows = 1 + below(3), classes = PICK(CLASSES);
    problem given = {.logits = new_reals(rows * classes, dtype, -8, 8)};
    given.losses = new_reals(rows, wide, 0, 0);
    given.targets = new_array(rows, TM_INT64, 8);
    given.shares = one_in(4) ? NULL : new_reals(rows, wide, -1, 1);
    given.weights = one_in(2) ? NULL : new_reals(classes, wide, 0, 2);
    for (int64_t row = 0; row < rows; row++) {
      write_integer(actual(given.targets, &given.targets->shape, row), TM_INT64, below(classes));
    }
    given.plan = (tm_cross_entropy){.logits = given.logits->view.data,
                                    .losses = given.losses->view.data,
                                    .targets = given.targets->view.data,
                                    .shares = given.shares ? given.shares->view.data : NULL,
                                    .weights = given.weights ? given.weights->view.data : NULL,
                                    .rows = rows,
                                    .classes = classes,
                                    .dtype = dtype};
    given.plan.smoothing = one_in(2) ? 0 : 0.25;
    given.plan.scale = PICK(SCALES);
    given.plan.softcap = PICK(CAPS);
    SUCCEEDS(tm_cross_entropy_of_rows(begin_call(), &given.plan));
    for (int64_t row = 0; row < rows; row++) {
      expect_row(&given, row);
    }
    end_case();
  }
}
