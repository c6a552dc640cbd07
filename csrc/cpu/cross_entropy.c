// The cross entropy of rows of logits, a row at a time while it is in a cache.
#include "cpu.h"

#include <inttypes.h>

static void do_rows(int64_t begin, int64_t end, void *job, void *workspace) {
  const tm_cross_entropy *plan = job;
  (void)workspace;
  for (int64_t row = begin; row < end; row++) {
    tm_kernels.rescale[plan->dtype == TM_FLOAT64].cross_entropy_row(plan, row);
  }
}

tm_status tm_cpu_cross_entropy(tm_context *context, const tm_cross_entropy *plan) {
  if (plan->dtype != TM_FLOAT32 && plan->dtype != TM_FLOAT64) {
    return tm_fail(context, TM_BAD_ARGUMENT, "on the CPU, logits must be float32 or float64");
  }
  for (int64_t row = 0; row < plan->rows; row++) {
    const int64_t target = ((const tm_i64 *)plan->targets)[row];
    if (target < 0 || target >= plan->classes) {
      return tm_fail(context, TM_BAD_ARGUMENT,
                     "target %" PRId64 " is out of bounds for %" PRId64 " classes", target,
                     plan->classes);
    }
  }
  tm_cross_entropy job = *plan;
  tm_run_tasks(context, plan->rows, 4 * plan->rows * plan->classes * tm_width_of(plan->dtype),
               do_rows, &job);
  return TM_OK;
}
