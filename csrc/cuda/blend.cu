// where, masked_fill, bool algebra, and the copies and fills that other operations need.
#include "walk.cuh"

namespace {

constexpr int VECTORS = 2; // for each thread

template <class Walk> struct Input {
  const char *data; // null: every lane is as in `constant`
  Vec constant;
  Walk walk;
};

template <class Walk> struct BlendArgs {
  char *out;
  bool to_bool;
  Walk out_walk;
  Input<Walk> mask, if_set, if_clear;
};

} // namespace

template <int Width, int Lanes, class Walk>
TM_DEVICE Vec load_input(const Input<Walk> &input, int k) {
  const auto first = vector_start<Walk, Lanes, VECTORS>(k);
  return input.data ? load_lanes<Width, Lanes>(input.walk, input.data, first) : input.constant;
}

// All ones in the bytes of word `i` that belong to a lane whose mask byte is set.
template <int Width> TM_DEVICE uint32_t set_bytes(const Vec &mask, int i) {
  if constexpr (Width == 1) {
    return to_bools(mask.word[i]) * 0xffU;
  } else if constexpr (Width == 2) {
    return (lane_of<1>(mask, 2 * i).word[0] ? 0xffffU : 0) |
           (lane_of<1>(mask, 2 * i + 1).word[0] ? 0xffff0000U : 0);
  } else {
    return lane_of<1>(mask, i * 4 / Width).word[0] ? ~0U : 0;
  }
}

template <int Width, class Walk> TM_KERNEL blend(const __grid_constant__ BlendArgs<Walk> args) {
  constexpr int LANES = VEC_BYTES / Width;
  Vec if_set[VECTORS];
  Vec if_clear[VECTORS];
  Vec mask[VECTORS];
#pragma unroll
  for (int k = 0; k < VECTORS; k++) {
    if_set[k] = load_input<Width, LANES>(args.if_set, k);
    if_clear[k] = load_input<Width, LANES>(args.if_clear, k);
  }
  // Last, because a broadcast mask is waited for as soon as it is loaded.
#pragma unroll
  for (int k = 0; k < VECTORS; k++) {
    mask[k] = load_input<1, LANES>(args.mask, k);
  }
#pragma unroll
  for (int k = 0; k < VECTORS; k++) {
    Vec result;
#pragma unroll
    for (int i = 0; i < VEC_WORDS; i++) {
      const uint32_t set = set_bytes<Width>(mask[k], i);
      result.word[i] = (if_set[k].word[i] & set) | (if_clear[k].word[i] & ~set);
    }
    store_lanes<Width>(args.out_walk, args.out, vector_start<Walk, LANES, VECTORS>(k),
                       Width == 1 && args.to_bool ? to_bools(result) : result);
  }
}

template <class Walk>
static tm_status launch_blend(tm_context *context, const tm_blend_plan &plan,
                              const tm_walk *walks) {
  void (*const kernels[])(BlendArgs<Walk>) = {blend<1, Walk>, blend<2, Walk>, blend<4, Walk>,
                                              blend<8, Walk>, blend<16, Walk>};
  const auto input = [&](int operand) -> Input<Walk> {
    const tm_operand &own = plan.nest.operand[operand];
    return {own.data, repeat_value(own.value, own.width), Walk(walks[operand])};
  };
  const int width = plan.nest.operand[TM_OUT].width;
  return launch(context, kernels[width_slot(width)],
                blocks_for(plan.nest.numel, VECTORS * VEC_BYTES / width),
                {walks[TM_OUT].data, plan.to_bool, Walk(walks[TM_OUT]), input(TM_MASK),
                 input(TM_IF_SET), input(TM_IF_CLEAR)});
}

tm_status tm_cuda_blend(tm_context *context, const tm_blend_plan *plan) {
  tm_walk walks[TM_OPERANDS];
  bool narrow = true;
  for (int i = 0; i < TM_OPERANDS; i++) {
    walks[i] = walk_of(plan->nest, i);
    narrow &= all_narrow(walks[i]);
  }
  return narrow ? launch_blend<NarrowWalk>(context, *plan, walks)
                : launch_blend<WideWalk>(context, *plan, walks);
}
