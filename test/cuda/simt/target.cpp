// The CUDA backend on the emulator, as a target for the harness in test/core.
#include "../../../csrc/cuda/mask_index.cuh"
#include "../../core/harness.h"

const bool TARGET_IS_DEVICE = true;

struct CUstream_st {
  int device;
  cudaStreamCaptureStatus capture;
};

namespace {

constexpr int DEVICES = 2;

CUstream_st stream;

struct Runtime {
  int device = 0;
  int launches = 0;
  int launches_before_failure = -1; // negative: none fails
  cudaError_t failure = cudaErrorInvalidConfiguration;
} runtime;

} // namespace

cudaError_t simt::launch(dim3 grid, dim3 block, cudaStream_t on, const Thread &thread) {
  if (on != &stream || stream.device != runtime.device) {
    fail("a launch is not on the caller's stream and device");
  }
  if (runtime.launches++ == runtime.launches_before_failure || !is_valid(grid, block)) {
    return runtime.failure;
  }
  enter_memory_space(false);
  run_grid(grid, block, thread);
  enter_memory_space(true);
  return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "invalid configuration";
}

cudaError_t cudaGetDevice(int *device) {
  *device = runtime.device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= DEVICES) {
    return cudaErrorInvalidDevice;
  }
  runtime.device = device;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t asked, cudaStreamCaptureStatus *status) {
  *status = asked->capture;
  return cudaSuccess;
}

void target_configure(tm_context *context, schedule order) {
  const simt::Order orders[] = {simt::Order::Ascending, simt::Order::Descending,
                                simt::Order::Shuffled};
  simt::machine = {};
  simt::machine.order = orders[order];
  simt::machine.random_bits = random_bits;
  runtime = {};
  stream = {static_cast<int>(below(DEVICES)), cudaStreamCaptureStatusNone};
  context->backend = tm_cuda_backend();
  context->stream = &stream;
  context->device = stream.device;
}

const char *target_assertion() {
  return simt::machine.asserted ? simt::machine.output : nullptr;
}

static void succeeds(tm_status status) {
  end_call(status, TM_OK, nullptr);
}

// An exact size is refused before anything joins the graph. A fixed size is not refused.
static void check_capture() {
  const extents shape = {1, {100}};
  const tensor *mask = new_mask(&shape, CONTIGUOUS);
  const tensor *out = new_array(100, TM_INT64, sizeof(int64_t));
  tm_packed packed = {nullptr, TM_ROWS_AS_NEEDED, static_cast<int64_t *>(out->view.data),
                      TM_CHECK_AT_MOST};
  tm_context *context = begin_call();
  stream.capture = cudaStreamCaptureStatusActive;
  end_call(tm_mask_indices(context, &packed, &mask->view, 0), TM_NEEDS_SYNC, "pack(..., size)");
  EXPECT(runtime.launches == 0);

  packed = {out->view.data, 100, nullptr, TM_CHECK_AT_MOST};
  succeeds(tm_mask_indices(context, &packed, &mask->view, 0));
  EXPECT(runtime.launches > 0);
  begin_call(); // other suites check the result
  succeeds(TM_OK);
}

static void check_runtime_errors() {
  const extents shape = {1, {INT64_C(2) * GROUP * TILE}};
  tensor *mask = new_tensor(&shape, TM_UINT8, 1, CONTIGUOUS);
  memset(mask->memory, 1, mask->bytes);
  tm_packed packed = {new_array(1, TM_INT64, sizeof(int64_t))->view.data, 1, nullptr,
                      TM_CHECK_NONE};
  for (int launch = 0; launch < 4; launch++) { // check_mask, both scans, and compress
    tm_context *context = begin_call();
    runtime.launches_before_failure = launch;
    end_call(tm_mask_indices(context, &packed, &mask->view, 0), TM_DEVICE_ERROR, "configuration");
    EXPECT(runtime.launches == launch + 1);
  }
  for (const cudaError_t no_code :
       {cudaErrorNoKernelImageForDevice, cudaErrorUnsupportedPtxVersion}) {
    tm_context *context = begin_call();
    runtime.launches_before_failure = 0;
    runtime.failure = no_code;
    end_call(tm_mask_indices(context, &packed, &mask->view, 0), TM_DEVICE_ERROR,
             "TORCH_CUDA_ARCH_LIST: pip install --force-reinstall --no-deps .");
  }
  tensor *endless = new_array(1, TM_BOOL, 1);
  endless->shape.size[0] = INT64_C(1) << 50;
  endless->strides[0] = 0;
  end_call(tm_bool_not(begin_call(), &endless->view, &endless->view), TM_BAD_ARGUMENT, "grid");

  begin_call()->device = DEVICES;
  end_call(tm_mask_indices(&call_context, &packed, &mask->view, 0), TM_DEVICE_ERROR, "ordinal");
}

// Emulating 2^31 elements would take too long, so this checks their addresses alone.
static void check_large_indices() {
  for (int i = 0; i < 200000; i++) {
    const tm_walk walk = {
        nullptr,
        3,
        {2 + below(INT64_C(1) << below(34)), 2 + below(INT64_C(1) << below(20)), 2 + below(100)},
        {3, 1 + below(INT64_C(1) << 32), 7}};
    const int64_t index = one_in(4) ? numel_of(walk) - 1 : below(numel_of(walk));
    const int64_t line = index / walk.size[0];
    const int64_t offset = index % walk.size[0] * walk.stride[0] +
                           line % walk.size[1] * walk.stride[1] +
                           line / walk.size[1] * walk.stride[2];
    EXPECT(offset_of(WideWalk(walk), static_cast<uint64_t>(index)) == offset);
    EXPECT(!all_narrow(walk) ||
           offset_of(NarrowWalk(walk), static_cast<uint32_t>(index)) == offset);
  }
}

// More groups than sum_groups has threads.
static void check_long_scan() {
  const int64_t length = int64_t{THREADS + 2} * GROUP * TILE - 5;
  const int64_t spacing = 30011;
  const tensor *mask = new_array(length, TM_BOOL, 1);
  memset(mask->memory, 0, mask->bytes);
  for (int64_t at = 0; at < length; at += spacing) {
    *actual(mask, &mask->shape, at) = 1;
  }
  const tensor *out = new_array(divide_up(length, spacing), TM_INT64, sizeof(int64_t));
  tm_packed packed = {out->view.data, out->shape.size[0], nullptr, TM_CHECK_EXACT};
  succeeds(tm_mask_indices(begin_call(), &packed, &mask->view, 0));
  for (int64_t i = 0; i < packed.rows; i++) {
    write_integer(modelled(out, &out->shape, i), TM_INT64, i * spacing);
  }
}

void target_own_checks() {
  check_capture();
  check_runtime_errors();
  check_large_indices();
  check_long_scan();
}
