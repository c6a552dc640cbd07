// Puts the launches of the emulated kernels on the stand-in's streams.
#include "../simt/simt.h"
#include "work.h"

#include <cstdlib>
#include <mutex>

static void run_kernel(dim3 grid, dim3 block, const simt::Thread &thread) {
  static std::mutex one_at_a_time; // the emulator's state is global
  const std::scoped_lock lock(one_at_a_time);
  simt::run_grid(grid, block, thread);
  if (simt::machine.asserted) {
    (void)fprintf(stderr, "%s\n", simt::machine.output);
    stand_in_assert();
  }
}

cudaError_t simt::launch(dim3 grid, dim3 block, cudaStream_t on, const Thread &thread) {
  if (const char *planted = getenv("TORCHMASK_STAND_IN_LAUNCH_ERROR")) {
    return static_cast<cudaError_t>(strtol(planted, nullptr, 10));
  }
  if (!is_valid(grid, block)) {
    return cudaErrorInvalidConfiguration;
  }
  return static_cast<cudaError_t>(stand_in_submit(on, [=] { run_kernel(grid, block, thread); }));
}

const char *cudaGetErrorString(cudaError_t error) {
  return stand_in_describe(error);
}

cudaError_t cudaGetDevice(int *device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t asked, cudaStreamCaptureStatus *status) {
  *status =
      stand_in_is_capturing(asked) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
