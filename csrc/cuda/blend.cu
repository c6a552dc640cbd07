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

template <int Lanes, bool Straddles, class Walk>
TM_DEVICE void load_masks(const Input<Walk> &mask, Vec *vectors) {
  if constexpr (Straddles) {
    if (vector_start<Walk, Lanes, VECTORS>(VECTORS - 1) + Lanes <= mask.walk.numel) {
#pragma unroll
      for (int k = 0; k < VECTORS; k++) {
        const uint32_t first = vector_start<Walk, Lanes, VECTORS>(k);
        vectors[k] = load_from_two_rows<1, Lanes>(mask.walk, mask.data, first);
      }
      return;
    }
  }
#pragma unroll
  for (int k = 0; k < VECTORS; k++) {
    vectors[k] = load_input<1, Lanes>(mask, k);
  }
}

// A mask that `Straddles` rows has its own kernel, since it takes registers that others can spare.
template <int Width, class Walk, bool Straddles = false>
TM_KERNEL blend(const __grid_constant__ BlendArgs<Walk> args) {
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
  load_masks<LANES, Straddles>(args.mask, mask);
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

template <int Width, class Walk> static auto kernel_for(const tm_walk &mask) {
  if constexpr (std::is_same_v<Walk, NarrowWalk> && Width < VEC_BYTES) {
    if (straddles_two_rows(mask, VEC_BYTES / Width)) {
      return blend<Width, Walk, true>;
    }
  }
  return blend<Width, Walk>;
}

template <class Walk>
static tm_status launch_blend(tm_context *context, const tm_blend_plan &plan,
                              const tm_walk *walks) {
  const tm_walk &mask = walks[TM_MASK];
  void (*const kernels[])(BlendArgs<Walk>) = {kernel_for<1, Walk>(mask), kernel_for<2, Walk>(mask),
                                              kernel_for<4, Walk>(mask), kernel_for<8, Walk>(mask),
                                              kernel_for<16, Walk>(mask)};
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
