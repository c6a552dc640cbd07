// masked_scatter and unpack.
#include "reals.cuh"
#include "span.cuh"

namespace {

template <class Walk> struct ExpandArgs {
  tm_base_kind base_kind;
  const char *base; // laid out like `spread`, unless it is uniform
  int element_width;
  tm_dtype dtype;
  Selection<Walk> selection;
};

} // namespace

template <tm_dtype Dtype> TM_DEVICE Vec add_reals(const Vec &a, const Vec &b) {
  constexpr int WIDTH = WIDTH_OF<Dtype>;
  Vec sum = {};
#pragma unroll
  for (int lane = 0; lane < VEC_BYTES / WIDTH; lane++) {
    const auto value =
        to_real<Dtype>(lane_of<WIDTH>(a, lane)) + to_real<Dtype>(lane_of<WIDTH>(b, lane));
    set_lane<WIDTH>(sum, lane, from_real<Dtype>(value));
  }
  return sum;
}

template <int Width> TM_DEVICE Vec add_integers(const Vec &a, const Vec &b) {
  Vec sum = {};
#pragma unroll
  for (int lane = 0; lane < VEC_BYTES / Width; lane++) {
    const Vec wide = from_bits(bits_of(lane_of<Width>(a, lane)) + bits_of(lane_of<Width>(b, lane)));
    set_lane<Width>(sum, lane, lane_of<Width>(wide, 0));
  }
  return sum;
}

// Not inlined, as each kernel would hold several copies of every case.
static __device__ __noinline__ Vec add(tm_dtype dtype, Vec a, Vec b) {
  switch (dtype) {
  case TM_BOOL:
    return to_bools(Vec{{a.word[0] | b.word[0], a.word[1] | b.word[1], a.word[2] | b.word[2],
                         a.word[3] | b.word[3]}});
  case TM_FLOAT16:
    return add_reals<TM_FLOAT16>(a, b);
  case TM_BFLOAT16:
    return add_reals<TM_BFLOAT16>(a, b);
  case TM_FLOAT32:
    return add_reals<TM_FLOAT32>(a, b);
  case TM_FLOAT64:
    return add_reals<TM_FLOAT64>(a, b);
  case TM_UINT8:
  case TM_INT8:
    return add_integers<1>(a, b);
  case TM_UINT16:
  case TM_INT16:
    return add_integers<2>(a, b);
  case TM_UINT32:
  case TM_INT32:
    return add_integers<4>(a, b);
  default:
    return add_integers<8>(a, b);
  }
}

TM_DEVICE Vec load_uniform(const char *element, int width) {
  switch (width) {
  case 1:
    return splat<1>(load_element<1>(element));
  case 2:
    return splat<2>(load_element<2>(element));
  case 4:
    return splat<4>(load_element<4>(element));
  case 8:
    return splat<8>(load_element<8>(element));
  default:
    return load_element<16>(element);
  }
}

// `lanes`, with each picked one replaced by the next unit on the stage.
template <int Width> TM_DEVICE Vec take_from_stage(Vec lanes, Picks picks) {
#pragma unroll
  for (int lane = 0; lane < VEC_BYTES / Width; lane++) {
    if (picks.bits >> lane & 1) {
      set_lane<Width>(lanes, lane, load_element<Width>(picks.stage));
      picks.stage += Width;
    }
  }
  return lanes;
}

template <int Width> TM_DEVICE Vec add_from_stage(tm_dtype dtype, Vec lanes, const Picks &picks) {
  const Vec sums = add(dtype, lanes, take_from_stage<Width>({}, picks));
#pragma unroll
  for (int lane = 0; lane < VEC_BYTES / Width; lane++) {
    if (picks.bits >> lane & 1) {
      set_lane<Width>(lanes, lane, lane_of<Width>(sums, lane));
    }
  }
  return lanes;
}

template <int Width, bool Accumulate, class Walk>
TM_DEVICE void expand_round(const ExpandArgs<Walk> &args, const Span &span, const Round &round,
                            const Vec &uniform) {
  const Selection<Walk> &of = args.selection;
  const auto start = span_start<Width, typename Walk::Index>();
  const bool in_place = args.base_kind == TM_BASE_IN_PLACE;
  Picks picks[ROUND_VECTORS<Width>];
  Vec base[ROUND_VECTORS<Width>];
#pragma unroll
  for (int k = 0; k < ROUND_VECTORS<Width>; k++) {
    picks[k] = read_picks<Width>(span, round, k);
  }
#pragma unroll
  for (int k = 0; k < ROUND_VECTORS<Width>; k++) {
    const bool replaced = !Accumulate && picks[k].bits == low_bits(VEC_BYTES / Width);
    const bool unread =
        replaced || (in_place && !picks[k].bits) || args.base_kind == TM_BASE_UNIFORM;
    base[k] = unread ? uniform : load_lanes<Width>(of.walk, args.base, start + picks[k].first);
  }
  copy_round<Width>(round.stage, round.packed, round);
  __syncwarp();
#pragma unroll
  for (int k = 0; k < ROUND_VECTORS<Width>; k++) {
    if (picks[k].bits || !in_place) {
      store_lanes<Width>(of.walk, of.spread, start + picks[k].first,
                         Accumulate ? add_from_stage<Width>(args.dtype, base[k], picks[k])
                                    : take_from_stage<Width>(base[k], picks[k]));
    }
  }
  __syncwarp();
}

template <int Width, bool Accumulate, class Walk>
TM_KERNEL expand(const __grid_constant__ ExpandArgs<Walk> args) {
  const Selection<Walk> &of = args.selection;
  if (span_start<Width, typename Walk::Index>() >= of.walk.numel) {
    return;
  }
  const bool is_uniform = !Accumulate && args.base_kind == TM_BASE_UNIFORM;
  const Vec uniform = is_uniform ? load_uniform(args.base, args.element_width) : Vec{};
  const Span span = read_span<Width>(of);
#pragma unroll 1
  for (int first = 0; first < SPAN<Width>; first += ROUND<Width>) {
    const Round round = read_round<Width>(span, first);
    if (round.count > 0 || args.base_kind != TM_BASE_IN_PLACE) {
      expand_round<Width, Accumulate>(args, span, round, uniform);
    }
  }
}

template <bool Accumulate, class Walk> static auto expand_kernel(int width) {
  void (*const kernels[])(ExpandArgs<Walk>) = {
      expand<1, Accumulate, Walk>, expand<2, Accumulate, Walk>, expand<4, Accumulate, Walk>,
      expand<8, Accumulate, Walk>, expand<16, Accumulate, Walk>};
  return kernels[width_slot(width)];
}

template <class Walk>
static tm_status launch_expand(tm_context *context, const tm_selection &plan, const tm_walk &units,
                               int width) {
  const char *base = plan.base_kind == TM_BASE_IN_PLACE ? units.data : plan.base;
  return launch(
      context,
      plan.accumulate ? expand_kernel<true, Walk>(width) : expand_kernel<false, Walk>(width),
      blocks_for_spans(numel_of(units), width),
      {plan.base_kind, base, plan.width, plan.dtype, selection_of<Walk>(plan, units, width)});
}

tm_status tm_cuda_expand(tm_context *context, const tm_selection *plan) {
  if (plan->row_bytes == 0) {
    return TM_OK;
  }
  const char *base = plan->base_kind == TM_BASE_CONTIGUOUS ? plan->base : nullptr;
  const int width = unit_width(*plan, reinterpret_cast<uintptr_t>(base));
  const tm_walk units = walk_of_units(*plan, width);
  return all_narrow(units, plan->mask) ? launch_expand<NarrowWalk>(context, *plan, units, width)
                                       : launch_expand<WideWalk>(context, *plan, units, width);
}
