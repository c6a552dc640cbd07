// masked_select and pack.
#include "span.cuh"

namespace {

template <class Walk> struct CompressArgs {
  int64_t packed_units;
  Vec fill;
  Selection<Walk> selection;
};

} // namespace

// Fills the part of the packed side that has the numbers of this warp's span, and gets no row.
template <int Width, class Walk>
TM_DEVICE void fill_rest(const CompressArgs<Walk> &args, int64_t set_rows) {
  constexpr int LANES = VEC_BYTES / Width;
  const Selection<Walk> &of = args.selection;
  const int64_t first = span_start<Width, int64_t>();
  const int64_t set = set_rows * static_cast<int64_t>(of.row.value);
  const auto capacity = static_cast<int64_t>(of.capacity);
  const int begin = clamped((set < capacity ? set : capacity) - first, SPAN<Width>);
  const int end = clamped(args.packed_units - first, SPAN<Width>);
  if (begin >= end) {
    return;
  }
  char *const to = of.packed + first * Width;
  const bool in_vectors = begin == 0 && end == SPAN<Width> && misalignment(to, VEC_BYTES) == 0;
  const int step = in_vectors ? LANES : 1;
#pragma unroll 1
  for (int at = begin + thread_in_warp() * step; at < end; at += WARP * step) {
    if (in_vectors) {
      store_aligned<VEC_BYTES>(to + static_cast<ptrdiff_t>(at) * Width, args.fill);
    } else {
      store_element<Width>(to + static_cast<ptrdiff_t>(at) * Width, args.fill);
    }
  }
}

template <int Width, class Walk>
TM_DEVICE void compress_round(const Selection<Walk> &of, const Span &span, const Round &round) {
  Picks picks[ROUND_VECTORS<Width>];
  Vec units[ROUND_VECTORS<Width>];
#pragma unroll
  for (int k = 0; k < ROUND_VECTORS<Width>; k++) {
    picks[k] = read_picks<Width>(span, round, k);
  }
#pragma unroll
  for (int k = 0; k < ROUND_VECTORS<Width>; k++) {
    const auto first = span_start<Width, typename Walk::Index>() + picks[k].first;
    units[k] = picks[k].bits ? load_lanes<Width>(of.walk, of.spread, first) : Vec{};
  }
#pragma unroll
  for (int k = 0; k < ROUND_VECTORS<Width>; k++) {
#pragma unroll
    for (int lane = 0; lane < VEC_BYTES / Width; lane++) {
      if (picks[k].bits >> lane & 1) {
        store_element<Width>(picks[k].stage, lane_of<Width>(units[k], lane));
        picks[k].stage += Width;
      }
    }
  }
  __syncwarp();
  copy_round<Width>(round.packed, round.stage, round);
  __syncwarp();
}

template <int Width, class Walk>
TM_KERNEL compress(const __grid_constant__ CompressArgs<Walk> args) {
  const Selection<Walk> &of = args.selection;
  const int64_t set_rows = of.index.before_group[of.index.groups];
  if (span_start<Width, uint64_t>() < of.walk.numel) {
    const Span span = read_span<Width>(of);
#pragma unroll 1
    for (int first = 0; first < SPAN<Width>; first += ROUND<Width>) {
      const Round round = read_round<Width>(span, first);
      if (round.count > 0) {
        compress_round<Width>(of, span, round);
      }
    }
  }
  fill_rest<Width>(args, set_rows);
}

template <class Walk>
static tm_status launch_compress(tm_context *context, const tm_selection &plan,
                                 const tm_walk &units, int width) {
  void (*const kernels[])(CompressArgs<Walk>) = {compress<1, Walk>, compress<2, Walk>,
                                                 compress<4, Walk>, compress<8, Walk>,
                                                 compress<16, Walk>};
  const int64_t packed_units = plan.packed_bytes / width;
  const int64_t most = numel_of(units) > packed_units ? numel_of(units) : packed_units;
  return launch(
      context, kernels[width_slot(width)], blocks_for_spans(most, width),
      {packed_units, repeat_value(plan.fill, plan.width), selection_of<Walk>(plan, units, width)});
}

tm_status tm_cuda_compress(tm_context *context, const tm_selection *plan) {
  if (plan->packed_bytes == 0) {
    return TM_OK;
  }
  if (!plan->spread.data) {
    return tm_cuda_positions(context, plan);
  }
  const int width = unit_width(*plan, static_cast<uintptr_t>(plan->packed_bytes));
  const tm_walk units = walk_of_units(*plan, width);
  return all_narrow(units, plan->mask) ? launch_compress<NarrowWalk>(context, *plan, units, width)
                                       : launch_compress<WideWalk>(context, *plan, units, width);
}
