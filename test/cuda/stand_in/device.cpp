// The stand-in's one device, whose memory is the host's, and the little of the driver that torch
// needs. A call that is not defined here reaches the real runtime, which fails for want of a GPU.
#include "work.h"

#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace {

constexpr size_t MEMORY_BYTES = size_t{16} << 30;
constexpr size_t ALIGNMENT = 512;
constexpr size_t LARGEST_DIRTIED = size_t{64} << 20;

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t refuse_kernel() {
  return last_error = cudaErrorNotSupported;
}

} // namespace

const char *stand_in_describe(int error) {
  switch (error) {
  case cudaErrorAssert:
    return "device-side assert triggered";
  case cudaErrorStreamCaptureUnsupported:
    return "operation not permitted when stream is capturing";
  case cudaErrorStreamCaptureInvalidated:
    return "operation failed due to a previous error during capture";
  case cudaErrorStreamCaptureIsolation:
    return "dependency created on uncaptured work in another stream";
  case cudaErrorNotSupported:
    return "the stand-in cannot run a kernel that was compiled for a GPU";
  default:
    static thread_local char text[40];
    (void)std::snprintf(text, sizeof text, "error %d on the stand-in", error);
    return text;
  }
}

// The names are CUDA's, and those of the parameters ours.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, bugprone-reserved-identifier)

const char *cudaGetErrorString(cudaError_t error) {
  return stand_in_describe(error);
}

const char *cudaGetErrorName(cudaError_t error) {
  return stand_in_describe(error);
}

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
  return cudaRuntimeGetVersion(version);
}

cudaError_t cudaGetDeviceCount(int *count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *card, int /*device*/) {
  *card = {};
  (void)std::snprintf(card->name, sizeof card->name, "stand-in");
  card->major = 9;
  card->totalGlobalMem = MEMORY_BYTES;
  card->multiProcessorCount = 132;
  card->warpSize = 32;
  card->maxThreadsPerBlock = 1024;
  card->maxThreadsPerMultiProcessor = 2048;
  card->regsPerMultiprocessor = 65536;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr /*attribute*/, int /*device*/) {
  *value = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *available = *total = MEMORY_BYTES;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
  if (bytes > MEMORY_BYTES || posix_memalign(memory, ALIGNMENT, bytes) != 0) {
    return cudaErrorMemoryAllocation;
  }
  if (bytes <= LARGEST_DIRTIED) { // fresh pages are zero, which would hide a missing write
    std::memset(*memory, 0xa5, bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
  const cudaError_t error = cudaDeviceSynchronize();
  if (error == cudaSuccess) {
    std::free(memory);
  }
  return error;
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned /*flags*/) {
  return cudaMalloc(memory, bytes);
}

cudaError_t cudaFreeHost(void *memory) {
  return cudaFree(memory);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void * /*memory*/) {
  *attributes = {};
  return cudaSuccess;
}

// A kernel of torch's own that aten_on_cpu.py has not replaced must not pass for having run.

cudaError_t cudaLaunchKernel(const void * /*kernel*/, dim3 /*grid*/, dim3 /*block*/,
                             void ** /*arguments*/, size_t /*shared*/, cudaStream_t /*stream*/) {
  return refuse_kernel();
}

extern "C" {

unsigned __cudaPushCallConfiguration() { // any other result than 0 cancels a <<<launch>>>
  return refuse_kernel();
}

// The driver. This library's name is libcuda.so.1, so it is found in that one's place.

int cuInit() {
  return 0;
}

int cuDevicePrimaryCtxGetState(int /*device*/, unsigned *flags, int *active) {
  *flags = 0;
  *active = 1;
  return 0;
}

int cuCtxGetCurrent(void **context) {
  static int the_context;
  *context = &the_context;
  return 0;
}
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult *result) {
  // torch looks up many at once, and calls only this one.
  int (*const unsupported)() = [] { return static_cast<int>(cudaErrorNotSupported); };
  *function = std::strcmp(name, "cuCtxGetCurrent") == 0 ? reinterpret_cast<void *>(cuCtxGetCurrent)
                                                        : reinterpret_cast<void *>(unsupported);
  if (result) {
    *result = cudaDriverEntryPointSuccess;
  }
  return cudaSuccess;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name, bugprone-reserved-identifier)
