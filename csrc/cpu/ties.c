// The elements that equal an extreme, as an elementwise kernel.
#include "tiles.h"

#include <math.h>

static void ties_run(const void *options, char *out, const tm_run *in, int64_t n) {
  const tm_dtype dtype = *(const tm_dtype *)options;
  const uint64_t infinity = dtype == TM_FLOAT64   ? UINT64_C(0x7ff) << 52
                            : dtype == TM_FLOAT32 ? tm_float_bits(INFINITY)
                            : dtype == TM_FLOAT16 ? tm_to_float16(INFINITY)
                                                  : tm_to_bfloat16(INFINITY);
  tm_kernels.blend.ties(out, in[TM_MASK], in[TM_SELF].data, in[TM_COMPARED], n, tm_width_of(dtype),
                        infinity);
}

tm_status tm_cpu_ties(tm_context *context, const tm_nest *nest, tm_dtype dtype) {
  const tm_elementwise what = {ties_run, &dtype, .never_uniform = 1U << TM_SELF};
  tm_run_elementwise(context, nest, &what);
  return TM_OK;
}
