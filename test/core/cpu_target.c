// The CPU backend, with a parallel-for that splits oddly and runs its ranges out of order.
#include "harness.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_RANGES = 9 };

const bool TARGET_IS_DEVICE = false;

static schedule range_order;
static _Alignas(TM_WORKSPACE_ALIGNMENT) char workspaces[MAX_RANGES][TM_WORKSPACE_BYTES];

static void run_ranges(int64_t tasks, tm_range_fn body, void *job) {
  const int64_t ranges = 1 + below(MAX_RANGES);
  int64_t edges[MAX_RANGES + 1] = {0};
  for (int64_t i = 1; i <= ranges; i++) {
    const int64_t left = tasks - edges[i - 1];
    edges[i] = i == ranges ? tasks : edges[i - 1] + below((left + 1) / 2 + 1);
  }
  int64_t shuffled[MAX_RANGES];
  random_order(shuffled, ranges);
  for (int64_t i = 0; i < ranges; i++) {
    const int64_t choices[] = {i, ranges - 1 - i, shuffled[i]};
    const int64_t range = choices[range_order];
    if (edges[range] < edges[range + 1]) {
      body(edges[range], edges[range + 1], job);
    }
  }
}

void target_configure(tm_context *context, schedule order) {
  range_order = order;
  context->backend = tm_cpu_backend();
  context->threads = order == ASCENDING && one_in(2) ? 1 : 2 + (int)below(MAX_RANGES - 1);
  context->parallel_for = context->threads > 1 ? run_ranges : NULL;
  // The last ones, so that ASan sees a use of more.
  context->workspace = workspaces[MAX_RANGES - context->threads];
}

const char *target_assertion(void) {
  return NULL;
}

void target_own_checks(void) {
  const char *forced = getenv("TORCHMASK_CPU");
  const char *in_use = tm_cpu_kernel_set(begin_call());
  EXPECT(in_use != NULL);
  EXPECT(!forced || strcmp(forced, in_use) == 0);
}
