// How the mean and the std of each channel reach a normalize kernel.
#ifndef TORCHMASK_CUDA_CHANNELS_CUH
#define TORCHMASK_CUDA_CHANNELS_CUH

#include "reals.cuh"
#include "walk.cuh"

constexpr int MAX_CHANNELS = 128; // in one launch, so that their values fit in its arguments

template <class Compute> struct Statistic {
  const char *on_device; // null: the values are in `on_host`
  int64_t stride;
  Compute on_host[MAX_CHANNELS];
};

template <class Compute> struct Channel {
  Compute mean, std;
};

// The channels that one launch takes. Where all share a mean and a std, they count as one.
struct Slice {
  const tm_normalize_plan *plan;
  int dim;
  int64_t first, channels, run;
  tm_walk out, image;
};

// These intrinsics round each step, where operators would be fused.
TM_DEVICE float standardize(float x, float scale, const Channel<float> &by) {
  return __fdiv_rn(__fsub_rn(__fmul_rn(x, scale), by.mean), by.std);
}

TM_DEVICE double standardize(double x, double scale, const Channel<double> &by) {
  return __ddiv_rn(__dsub_rn(__dmul_rn(x, scale), by.mean), by.std);
}

template <class Compute> TM_DEVICE Compute value_of(const Statistic<Compute> &values, int channel) {
  return values.on_device
             ? *reinterpret_cast<const Compute *>(values.on_device + channel * values.stride)
             : values.on_host[channel];
}

// For a whole block. Fills a table in shared memory, and returns whether every std may divide.
template <tm_dtype Out, class Compute>
TM_DEVICE bool share_channels(Channel<Compute> *table, int channels, const Statistic<Compute> &mean,
                              const Statistic<Compute> &std) {
  const int channel = thread_in_block();
  bool std_is_zero = false;
  if (channel < channels) {
    table[channel] = {value_of(mean, channel), value_of(std, channel)};
    std_is_zero = tm_rounds_to_zero(table[channel].std, Out);
  }
  if (!__syncthreads_or(std_is_zero)) {
    return true;
  }
  if (block_in_grid() == 0 && thread_in_block() == 0) {
    TM_DEVICE_FAIL("normalize: std is zero in the output dtype, leading to division by zero");
  }
  return false;
}

template <class Compute>
static Statistic<Compute> statistic_of(const Slice &slice, int operand, bool on_host) {
  const tm_operand &values = slice.plan->nest.operand[operand];
  const int64_t stride = values.stride[slice.dim];
  const char *first = values.data + slice.first * stride;
  Statistic<Compute> made = {on_host ? nullptr : first, stride, {}};
  for (int64_t c = 0; on_host && c < slice.channels; c++) {
    memcpy(&made.on_host[c], first + c * stride, sizeof(Compute));
  }
  return made;
}

#endif
