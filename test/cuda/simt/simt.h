// Lets a host C++ compiler build and run csrc/cuda: the language extensions, intrinsics and runtime
// calls that those sources use. Each thread of a block is a fiber; see simt.cpp.
#ifndef TORCHMASK_TEST_SIMT_H
#define TORCHMASK_TEST_SIMT_H

// These come before the macros below can change them.
#include <assert.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <functional>

// The names are CUDA's.
// NOLINTBEGIN(bugprone-reserved-identifier)

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static // one block runs at a time, and finds what the last one left
#define __assert_fail simt::assert_fail
#define printf(...) simt::print(__VA_ARGS__)

struct dim3 {
  constexpr explicit dim3(unsigned length = 1) noexcept : x(length) {}
  unsigned x;
};

// UBSan reports a misaligned access, which a GPU would refuse.
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

extern dim3 threadIdx, blockIdx;

// The numbers are CUDA's too, so that the stand-in runtime can hand its errors on.
enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInvalidDevice = 101,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorUnsupportedPtxVersion = 222,
  cudaErrorLastPossible = 999,
};
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };

struct CUstream_st;
using cudaStream_t = CUstream_st *;

namespace simt {

constexpr int WARP_SIZE = 32;

enum class Order { Ascending, Descending, Shuffled };

// What the test sets, and what it reads back.
struct Machine {
  Order order;
  uint64_t (*random_bits)();
  bool asserted; // as on a GPU, no later kernel runs
  char output[400];
};
extern Machine machine;

using Thread = std::function<void()>;

bool is_valid(dim3 grid, dim3 block);
void run_grid(dim3 grid, dim3 block, const Thread &thread);
// Waits for all 32 threads to make the call on the same line, and returns what each one posted.
const uint64_t *meet_warp(unsigned mask, uint64_t posted, int line);
// Waits for the whole block, and returns whether any thread voted yes.
bool meet_block(bool vote, int line);
void assert_fail(const char *message, const char *file, unsigned line, const char *function);
__attribute__((format(printf, 1, 2))) void print(const char *format, ...);

template <class To, class From> To bit_cast(From from) {
  To to = 0;
  memcpy(&to, &from, sizeof from < sizeof to ? sizeof from : sizeof to);
  return to;
}

inline int lane() {
  return static_cast<int>(threadIdx.x % WARP_SIZE);
}

} // namespace simt

inline void __syncthreads(int line = __builtin_LINE()) {
  simt::meet_block(false, line);
}

inline bool __syncthreads_or(bool vote, int line = __builtin_LINE()) {
  return simt::meet_block(vote, line);
}

inline void __syncwarp(int line = __builtin_LINE()) {
  simt::meet_warp(~0U, 0, line);
}

inline uint32_t __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  const uint64_t *votes = simt::meet_warp(mask, vote, line);
  uint32_t bits = 0;
  for (int lane = 0; lane < simt::WARP_SIZE; lane++) {
    bits |= static_cast<uint32_t>(votes[lane]) << lane;
  }
  return bits;
}

template <class T> T __shfl_sync(unsigned mask, T value, int from, int line = __builtin_LINE()) {
  const uint64_t *values = simt::meet_warp(mask, simt::bit_cast<uint64_t>(value), line);
  return simt::bit_cast<T>(values[from % simt::WARP_SIZE]);
}

template <class T> T __shfl_up_sync(unsigned mask, T value, int by, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, simt::lane() - (simt::lane() >= by ? by : 0), line);
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int by, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, simt::lane() ^ by, line);
}

inline int __popc(uint32_t bits) {
  return __builtin_popcount(bits);
}

inline int __ffs(int bits) {
  return __builtin_ffs(bits);
}

inline int __clz(int bits) {
  return bits ? __builtin_clz(static_cast<uint32_t>(bits)) : 32;
}

inline int __clzll(int64_t bits) {
  return bits ? __builtin_clzll(static_cast<uint64_t>(bits)) : 64;
}

inline uint32_t __umulhi(uint32_t a, uint32_t b) {
  return static_cast<uint32_t>(static_cast<uint64_t>(a) * b >> 32);
}

inline uint64_t __umul64hi(uint64_t a, uint64_t b) {
  return static_cast<uint64_t>(static_cast<__uint128_t>(a) * b >> 64);
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, int shift) {
  return static_cast<uint32_t>((static_cast<uint64_t>(high) << 32 | low) >> (shift & 31));
}

constexpr auto __uint_as_float = simt::bit_cast<float, uint32_t>;
constexpr auto __float_as_uint = simt::bit_cast<uint32_t, float>;
constexpr auto __longlong_as_double = simt::bit_cast<double, int64_t>;
constexpr auto __double_as_longlong = simt::bit_cast<int64_t, double>;

// The build turns contraction off, so each of these rounds.
#define __fmul_rn(a, b) ((a) * (b))
#define __fsub_rn(a, b) ((a) - (b))
#define __fdiv_rn(a, b) ((a) / (b))
#define __dmul_rn __fmul_rn
#define __dsub_rn __fsub_rn
#define __ddiv_rn __fdiv_rn

// The runtime: target.cpp for the C harness, and ../stand_in/launch.cpp under torch.

namespace simt {
cudaError_t launch(dim3 grid, dim3 block, cudaStream_t on, const Thread &thread);
}
const char *cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDevice(int *device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaStreamIsCapturing(cudaStream_t asked, cudaStreamCaptureStatus *status);

// As in CUDA, the arguments are copied at the launch.
template <class Args>
cudaError_t cudaLaunchKernel(void (*kernel)(Args), dim3 grid, dim3 block, void **arguments,
                             size_t /*shared_bytes*/, cudaStream_t stream) {
  const Args args = *static_cast<const Args *>(arguments[0]);
  return simt::launch(grid, block, stream, [kernel, args] { kernel(args); });
}

// NOLINTEND(bugprone-reserved-identifier)

#endif
