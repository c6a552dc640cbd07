// Normalize, as an elementwise kernel.
#include "tiles.h"

enum { SHORTEST_PLANE_ROW = 64 };

typedef struct {
  tm_normalize_fn kernel;
  double scale;
} normalizer;

static void normalize_run(const void *options, char *out, const tm_run *in, int64_t n) {
  const normalizer *how = options;
  how->kernel(out, in[TM_IMAGE].data, in[TM_MEANS], in[TM_STDS], how->scale, n);
}

static void normalize_channel_run(const void *options, char *out, const tm_run *in, int64_t n) {
  const tm_normalize_plan *plan = options;
  tm_kernels.normalize_channel(out, in[TM_IMAGE].data, plan->nest.operand[TM_IMAGE].stride[0],
                               in[TM_MEANS], in[TM_STDS], plan->scale, n, plan->out);
}

// Whether uint8 pixels of three or four channels become planes with rows of some length.
static bool splits_pixels(const tm_normalize_plan *plan) {
  const tm_operand *operand = plan->nest.operand;
  const int64_t stride = operand[TM_IMAGE].stride[0];
  return plan->image == TM_UINT8 && plan->compute == TM_FLOAT32 && (stride == 3 || stride == 4) &&
         operand[TM_MEANS].stride[0] == 0 && operand[TM_STDS].stride[0] == 0 &&
         plan->nest.size[0] >= SHORTEST_PLANE_ROW;
}

tm_status tm_cpu_normalize(tm_context *context, const tm_normalize_plan *plan) {
  const normalizer how = {tm_kernels.normalize(plan->image, plan->out), plan->scale};
  const tm_elementwise in_runs = {normalize_run, &how, .never_uniform = 1U << TM_IMAGE};
  const tm_elementwise by_channel = {normalize_channel_run, plan, .strided = 1U << TM_IMAGE};
  const bool split = tm_kernels.normalize_channel && splits_pixels(plan);
  tm_run_elementwise(context, &plan->nest, split ? &by_channel : &in_runs);
  return TM_OK;
}
