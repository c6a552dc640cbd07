// normalize for uint8 images of three or four channels. A channel has only 256 results, so a block
// works them out once, and each element is then a look-up instead of a division.
#ifndef TORCHMASK_CUDA_PIXELS_CUH
#define TORCHMASK_CUDA_PIXELS_CUH

#include "channels.cuh"

constexpr int LEVELS = 256;
constexpr int PIXEL_STEPS = 4; // in each, a thread makes as many vectors as there are channels
static_assert(LEVELS == THREADS, "each thread works out one level");

// How the output's elements follow from the image's.
enum class PixelOrder : uint8_t { SAME, SPLIT_INTO_PLANES, OTHER };

struct PixelArgs {
  char *out;
  const char *image;
  float scale;
  uint32_t vectors;         // of the output; if split, of one channel
  Divisor<uint32_t> run;    // vectors that share a channel, or 1 where the channels take turns
  bool channels_take_turns; // in the output
  Statistic<float> mean, std;
};

template <tm_dtype Out> constexpr int PIXEL_LANES = VEC_BYTES / WIDTH_OF<Out>;
template <tm_dtype Out> using Level = std::conditional_t<WIDTH_OF<Out> == 2, uint16_t, uint32_t>;

// For a whole block. Returns the results by channel and level, or null after a failed check.
template <tm_dtype Out, int Channels> TM_DEVICE const Level<Out> *tabulate(const PixelArgs &args) {
  __shared__ Channel<float> channels[Channels];
  __shared__ Level<Out> results[Channels * LEVELS];
  if (!share_channels<Out>(channels, Channels, args.mean, args.std)) {
    return nullptr;
  }
  const int level = thread_in_block();
#pragma unroll
  for (int c = 0; c < Channels; c++) {
    const float value = standardize(static_cast<float>(level), args.scale, channels[c]);
    results[c * LEVELS + level] = static_cast<Level<Out>>(from_real<Out>(value).word[0]);
  }
  __syncthreads();
  return results;
}

template <tm_dtype Out, int Channels>
TM_KERNEL normalize_in_order(const __grid_constant__ PixelArgs args) {
  constexpr int LANES = PIXEL_LANES<Out>;
  constexpr int OWN = PIXEL_STEPS * Channels;
  Vec bytes[OWN];
#pragma unroll
  for (int k = 0; k < OWN; k++) {
    const uint32_t vector = vector_start<NarrowWalk, 1, OWN>(k);
    bytes[k] =
        vector < args.vectors ? load_aligned<LANES>(args.image + size_t{vector} * LANES) : Vec{};
  }
  const Level<Out> *const results = tabulate<Out, Channels>(args);
#pragma unroll
  for (int k = 0; k < OWN; k++) {
    const uint32_t vector = vector_start<NarrowWalk, 1, OWN>(k);
    if (!results || vector >= args.vectors) {
      return;
    }
    const uint32_t first =
        args.channels_take_turns ? vector * LANES : divide(vector, args.run.magic, args.run.shift);
    uint32_t starts[Channels] = {first % Channels * LEVELS};
#pragma unroll
    for (int c = 1; c < Channels; c++) {
      const uint32_t next = starts[c - 1] + (args.channels_take_turns ? LEVELS : 0);
      starts[c] = next == Channels * LEVELS ? 0 : next;
    }
    Vec made = {};
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) {
      const uint32_t level = lane_of<1>(bytes[k], lane).word[0];
      set_lane<WIDTH_OF<Out>>(made, lane, from_bits(results[starts[lane % Channels] + level]));
    }
    store_aligned<VEC_BYTES>(args.out + size_t{vector} * VEC_BYTES, made);
  }
}

// A thread reads whole pixels, and stores a vector to each plane.
template <tm_dtype Out, int Channels>
TM_KERNEL normalize_into_planes(const __grid_constant__ PixelArgs args) {
  constexpr int LANES = PIXEL_LANES<Out>;
  Vec bytes[PIXEL_STEPS][Channels];
#pragma unroll
  for (int k = 0; k < PIXEL_STEPS; k++) {
    const size_t vector = vector_start<NarrowWalk, 1, PIXEL_STEPS>(k);
#pragma unroll
    for (int part = 0; part < Channels; part++) {
      bytes[k][part] = vector < args.vectors
                           ? load_aligned<LANES>(args.image + (vector * Channels + part) * LANES)
                           : Vec{};
    }
  }
  const Level<Out> *const results = tabulate<Out, Channels>(args);
#pragma unroll
  for (int k = 0; k < PIXEL_STEPS; k++) {
    uint32_t sample = vector_start<NarrowWalk, 1, PIXEL_STEPS>(k);
    if (!results || sample >= args.vectors) {
      return;
    }
    const uint32_t in_plane = take_coordinate(sample, args.run);
#pragma unroll
    for (int c = 0; c < Channels; c++) {
      Vec made = {};
#pragma unroll
      for (int lane = 0; lane < LANES; lane++) {
        const int at = lane * Channels + c;
        const uint32_t level = lane_of<1>(bytes[k][at / LANES], at % LANES).word[0];
        set_lane<WIDTH_OF<Out>>(made, lane, from_bits(results[c * LEVELS + level]));
      }
      const uint32_t vector = (sample * Channels + c) * args.run.value + in_plane;
      store_aligned<VEC_BYTES>(args.out + size_t{vector} * VEC_BYTES, made);
    }
  }
}

template <tm_dtype Out> static PixelOrder pixel_order(const Slice &slice) {
  constexpr int LANES = PIXEL_LANES<Out>;
  const tm_walk &image = slice.image;
  const int64_t channels = slice.channels;
  const int64_t numel = numel_of(slice.out);
  if ((channels != 3 && channels != 4) || slice.out.ndim != 1 ||
      slice.out.stride[0] != WIDTH_OF<Out> || numel > NARROW_NUMEL || numel % LANES != 0 ||
      misalignment(slice.out.data, VEC_BYTES) != 0 || misalignment(image.data, LANES) != 0) {
    return PixelOrder::OTHER;
  }
  const bool whole_planes = slice.run % LANES == 0;
  if (image.ndim == 1 && image.stride[0] == 1 && (slice.run == 1 || whole_planes)) {
    return PixelOrder::SAME;
  }
  const bool in_pixels = image.ndim >= 2 && image.size[0] == slice.run &&
                         image.stride[0] == channels && image.size[1] == channels &&
                         image.stride[1] == 1;
  const bool samples_follow =
      image.ndim == 2 || (image.ndim == 3 && image.stride[2] == slice.run * channels);
  return whole_planes && in_pixels && samples_follow ? PixelOrder::SPLIT_INTO_PLANES
                                                     : PixelOrder::OTHER;
}

template <tm_dtype Out, int Channels>
static tm_status launch_pixels(tm_context *context, const Slice &slice, PixelOrder order) {
  constexpr int LANES = PIXEL_LANES<Out>;
  const tm_normalize_plan &plan = *slice.plan;
  const bool splits = order == PixelOrder::SPLIT_INTO_PLANES;
  const int64_t vectors = numel_of(slice.out) / LANES;
  const PixelArgs args = {slice.out.data,
                          slice.image.data,
                          static_cast<float>(plan.scale),
                          static_cast<uint32_t>(splits ? vectors / Channels : vectors),
                          divisor<uint32_t>(divide_up(slice.run, LANES)),
                          slice.run == 1,
                          statistic_of<float>(slice, TM_MEANS, plan.means_on_host),
                          statistic_of<float>(slice, TM_STDS, plan.stds_on_host)};
  return launch(context,
                splits ? normalize_into_planes<Out, Channels> : normalize_in_order<Out, Channels>,
                blocks_for(vectors, PIXEL_STEPS * Channels), args);
}

#endif
