// Blend and normalize, as elementwise kernels.
#include "tiles.h"

static void blend_run(const void *options, char *out, const tm_run *in, int64_t n) {
  const tm_blend_plan *plan = options;
  const int width = plan->nest.operand[TM_OUT].width;
  const uint8_t *mask = (const uint8_t *)in[TM_MASK].data;
  if (!in[TM_MASK].uniform) {
    const tm_blend_fn blend = plan->to_bool ? tm_kernels->blend->blend_to_bool
                                            : tm_kernels->blend->blend[tm_width_index(width)];
    blend(out, mask, in[TM_IF_SET], in[TM_IF_CLEAR], n);
    return;
  }
  const tm_run taken = in[*mask ? TM_IF_SET : TM_IF_CLEAR];
  if (plan->to_bool && taken.uniform) {
    memset(out, *taken.data != 0, (size_t)n);
  } else if (plan->to_bool) {
    tm_kernels->blend->blend_to_bool(out, (const uint8_t *)taken.data, taken, taken, n);
  } else if (taken.uniform) {
    tm_fill(out, n * width, taken.data, width);
  } else if (taken.data != out) {
    memcpy(out, taken.data, (size_t)(n * width));
  }
}

// Whether this is masked_fill_ on elements with gaps between them. Those would have to be gathered
// and scattered, where storing to the set ones is enough.
static bool fills_scattered_elements(const tm_nest *nest) {
  const tm_operand *out = &nest->operand[TM_OUT];
  if (nest->operand[TM_IF_CLEAR].data != out->data || !nest->operand[TM_MASK].data) {
    return false;
  }
  for (int d = 0; d < nest->ndim; d++) {
    if (nest->operand[TM_IF_SET].stride[d] != 0) {
      return false;
    }
  }
  const int64_t row_bytes = nest->size[0] * out->width;
  return out->stride[0] != out->width ||
         (nest->ndim > 1 && row_bytes < 64 && out->stride[1] != row_bytes);
}

tm_status tm_cpu_blend(tm_context *context, const tm_blend_plan *plan) {
  if (!plan->to_bool && fills_scattered_elements(&plan->nest)) {
    tm_fill_set_elements(context, &plan->nest, tm_start_of(&plan->nest.operand[TM_IF_SET]));
    return TM_OK;
  }
  const tm_elementwise what = {blend_run, plan, 0};
  tm_run_elementwise(context, &plan->nest, &what);
  return TM_OK;
}

typedef struct {
  tm_normalize_fn kernel;
  double scale;
} normalizer;

static void normalize_run(const void *options, char *out, const tm_run *in, int64_t n) {
  const normalizer *how = options;
  how->kernel(out, in[TM_IMAGE].data, in[TM_MEANS], in[TM_STDS], how->scale, n);
}

tm_status tm_cpu_normalize(tm_context *context, const tm_normalize_plan *plan) {
  const normalizer how = {tm_kernels->normalize(plan->image, plan->out), plan->scale};
  const tm_elementwise what = {normalize_run, &how, 1U << TM_IMAGE};
  tm_run_elementwise(context, &plan->nest, &what);
  return TM_OK;
}
