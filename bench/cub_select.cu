// cub::DeviceSelect::Flagged over float32, for bench/gpu.py to call through ctypes.
#include <cub/device/device_select.cuh>

// With null `scratch`, only sets `*scratch_bytes`. Returns a cudaError_t.
extern "C" __attribute__((visibility("default"))) int
cub_select(void *scratch, size_t *scratch_bytes, const float *values, const bool *mask, float *out,
           int *count, int length, cudaStream_t stream) {
  return cub::DeviceSelect::Flagged(scratch, *scratch_bytes, values, mask, out, count, length,
                                    stream);
}
