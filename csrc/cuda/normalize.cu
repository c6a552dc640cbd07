// normalize, between any two layouts and dtypes.
#include "pixels.cuh"

namespace {

constexpr int VECTORS = 4; // for each thread

template <class Compute, class Walk> struct NormalizeArgs {
  char *out;
  const char *image;
  Compute scale;
  Divisor<typename Walk::Index> run; // consecutive elements that share a channel
  Divisor<typename Walk::Index> channels;
  Walk out_walk, image_walk;
  Statistic<Compute> mean, std;
};

template <tm_dtype Image, tm_dtype Out> struct Conversion {
  using Compute = decltype(Real<Image>() + Real<Out>());
  static constexpr int LANES =
      VEC_BYTES / (WIDTH_OF<Image> > WIDTH_OF<Out> ? WIDTH_OF<Image> : WIDTH_OF<Out>);
};

} // namespace

template <tm_dtype Image, tm_dtype Out, class Compute, class Walk>
TM_DEVICE Vec normalize_lanes(const NormalizeArgs<Compute, Walk> &args,
                              const Channel<Compute> *table, typename Walk::Index first,
                              const Vec &pixels) {
  constexpr int LANES = Conversion<Image, Out>::LANES;
  int left_in_run = clamped(args.run.value - take_coordinate(first, args.run), LANES);
  int channel = static_cast<int>(take_coordinate(first, args.channels));
  const int run = clamped(args.run.value, LANES);
  const int last_channel = static_cast<int>(args.channels.value) - 1;
  Channel<Compute> own = table[channel];
  Vec result = {};
#pragma unroll
  for (int lane = 0; lane < LANES; lane++) {
    if (lane > 0 && --left_in_run == 0) {
      left_in_run = run;
      channel = channel == last_channel ? 0 : channel + 1;
      own = table[channel];
    }
    const Compute x = to_real<Image>(lane_of<WIDTH_OF<Image>>(pixels, lane));
    set_lane<WIDTH_OF<Out>>(result, lane, from_real<Out>(standardize(x, args.scale, own)));
  }
  return result;
}

template <tm_dtype Image, tm_dtype Out, class Compute, class Walk>
TM_KERNEL normalize(const __grid_constant__ NormalizeArgs<Compute, Walk> args) {
  constexpr int LANES = Conversion<Image, Out>::LANES;
  __shared__ Channel<Compute> table[MAX_CHANNELS];
  Vec pixels[VECTORS];
#pragma unroll
  for (int k = 0; k < VECTORS; k++) {
    pixels[k] = load_lanes<WIDTH_OF<Image>, LANES>(args.image_walk, args.image,
                                                   vector_start<Walk, LANES, VECTORS>(k));
  }
  if (!share_channels<Out>(table, static_cast<int>(args.channels.value), args.mean, args.std)) {
    return;
  }
#pragma unroll 1
  for (int k = 0; k < VECTORS; k++) {
    const auto first = vector_start<Walk, LANES, VECTORS>(k);
    store_lanes<WIDTH_OF<Out>, LANES>(args.out_walk, args.out, first,
                                      normalize_lanes<Image, Out>(args, table, first, pixels[0]));
#pragma unroll
    for (int next = 1; next < VECTORS; next++) { // keeps them in registers in a rolled loop
      pixels[next - 1] = pixels[next];
    }
  }
}

template <tm_dtype Image, tm_dtype Out, class Walk>
static tm_status launch_walks(tm_context *context, const Slice &slice) {
  using Compute = typename Conversion<Image, Out>::Compute;
  using Index = typename Walk::Index;
  const tm_normalize_plan &plan = *slice.plan;
  const NormalizeArgs<Compute, Walk> args = {
      slice.out.data,
      slice.image.data,
      static_cast<Compute>(plan.scale),
      divisor<Index>(slice.run),
      divisor<Index>(slice.channels),
      Walk(slice.out),
      Walk(slice.image),
      statistic_of<Compute>(slice, TM_MEANS, plan.means_on_host),
      statistic_of<Compute>(slice, TM_STDS, plan.stds_on_host)};
  return launch(context, normalize<Image, Out, Compute, Walk>,
                blocks_for(numel_of(slice.out), VECTORS * Conversion<Image, Out>::LANES), args);
}

template <tm_dtype Image, tm_dtype Out>
static tm_status launch_slice(tm_context *context, const Slice &slice) {
  if constexpr (Image == TM_UINT8 && Out != TM_FLOAT64) {
    if (const PixelOrder order = pixel_order<Out>(slice); order != PixelOrder::OTHER) {
      return slice.channels == 3 ? launch_pixels<Out, 3>(context, slice, order)
                                 : launch_pixels<Out, 4>(context, slice, order);
    }
  }
  return all_narrow(slice.out, slice.image) ? launch_walks<Image, Out, NarrowWalk>(context, slice)
                                            : launch_walks<Image, Out, WideWalk>(context, slice);
}

using SliceLauncher = decltype(&launch_slice<TM_FLOAT32, TM_FLOAT32>);

template <tm_dtype Image> static SliceLauncher launcher_to(tm_dtype out) {
  switch (out) {
  case TM_FLOAT16:
    return launch_slice<Image, TM_FLOAT16>;
  case TM_BFLOAT16:
    return launch_slice<Image, TM_BFLOAT16>;
  case TM_FLOAT32:
    return launch_slice<Image, TM_FLOAT32>;
  default:
    return launch_slice<Image, TM_FLOAT64>;
  }
}

static SliceLauncher launcher_for(const tm_normalize_plan &plan) {
  switch (plan.image) {
  case TM_UINT16:
    return launcher_to<TM_UINT16>(plan.out);
  case TM_UINT8:
    return launcher_to<TM_UINT8>(plan.out);
  case TM_FLOAT16:
    return launcher_to<TM_FLOAT16>(plan.out);
  case TM_BFLOAT16:
    return launcher_to<TM_BFLOAT16>(plan.out);
  case TM_FLOAT32:
    return launcher_to<TM_FLOAT32>(plan.out);
  default:
    return launcher_to<TM_FLOAT64>(plan.out);
  }
}

tm_status tm_cuda_normalize(tm_context *context, const tm_normalize_plan *plan) {
  const tm_nest &whole = plan->nest;
  Slice slice = {plan, 0, 0, 0, whole.numel, {}, {}};
  int64_t channels = 1;
  int64_t inner = 1;
  for (int d = 0; d < whole.ndim; inner *= whole.size[d++]) {
    if (whole.operand[TM_MEANS].stride[d] != 0 || whole.operand[TM_STDS].stride[d] != 0) {
      slice.dim = d;
      slice.run = inner;
      channels = whole.size[d];
    }
  }
  tm_nest part = whole;
  for (; slice.first < channels; slice.first += MAX_CHANNELS) {
    slice.channels = clamped(channels - slice.first, MAX_CHANNELS);
    part.size[slice.dim] = whole.size[slice.dim] / channels * slice.channels;
    slice.out = walk_of(part, TM_OUT);
    slice.image = walk_of(part, TM_IMAGE);
    slice.out.data += slice.first * whole.operand[TM_OUT].stride[slice.dim];
    slice.image.data += slice.first * whole.operand[TM_IMAGE].stride[slice.dim];
    TM_TRY(launcher_for(*plan)(context, slice));
  }
  return TM_OK;
}
