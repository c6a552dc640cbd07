// Which kernels are built, and which of them serve a plan.
#ifndef TORCHMASK_CUDA_REDUCE_TABLE_CUH
#define TORCHMASK_CUDA_REDUCE_TABLE_CUH

#include "kernels.cuh"

template <class Elements, tm_state_kind Kind, class Walk> static Kernels<Walk> kernels_of() {
  using Own = Reducer<Kind, Elements::ARITHMETIC>;
  Kernels<Walk> made = {reduce_inner<Elements, Own, Walk>, reduce_outer<Elements, Own, Walk>,
                        nullptr, finish<Own, Walk>, sizeof(Partial<Own>)};
  if constexpr (std::is_same_v<Walk, NarrowWalk> && Own::ARITHMETIC == TM_REALS && !Own::BATCHED) {
    made.whole_rows = reduce_outer<Elements, Own, Walk, true>;
  }
  return made;
}

#define TM_TAKES_INTEGERS_IF(op, state, finish, traits, empty)                                     \
  || (kind == (state) && ((traits) & TM_TAKES_INTEGERS) != 0)

// So that no kernel is built for elements that never come.
static constexpr bool takes_integers(tm_state_kind kind) {
  return false TM_REDUCTIONS(TM_TAKES_INTEGERS_IF); // NOLINT(misc-redundant-expression)
}

template <tm_state_kind Kind, class Walk>
static Kernels<Walk> kernels_of_state(const tm_reduction &plan) {
  constexpr bool WIDE = std::is_same_v<Walk, WideWalk>;
  if constexpr (WIDE && !locates(Kind) && Kind != TM_STATE_MAX && Kind != TM_STATE_MIN) {
    if (converts(plan)) {
      const Kernels<Walk> by_width[] = {
          kernels_of<AsDoubles<1>, Kind, Walk>(), kernels_of<AsDoubles<2>, Kind, Walk>(),
          kernels_of<AsDoubles<4>, Kind, Walk>(), kernels_of<AsDoubles<8>, Kind, Walk>()};
      return by_width[width_slot(plan.kept.operand[TM_SELF].width)];
    }
  }
  if constexpr (takes_integers(Kind) && (WIDE || !locates(Kind))) {
    if (!tm_is_floating(plan.dtype)) {
      const Kernels<Walk> by_width[] = {kernels_of<IntegerElements<1>, Kind, Walk>(),
                                        kernels_of<IntegerElements<2>, Kind, Walk>(),
                                        kernels_of<IntegerElements<4>, Kind, Walk>(),
                                        kernels_of<IntegerElements<8>, Kind, Walk>()};
      return by_width[width_slot(plan.kept.operand[TM_SELF].width)];
    }
  }
  switch (plan.dtype) {
  case TM_FLOAT16:
    return kernels_of<RealElements<TM_FLOAT16>, Kind, Walk>();
  case TM_BFLOAT16:
    return kernels_of<RealElements<TM_BFLOAT16>, Kind, Walk>();
  case TM_FLOAT32:
    return kernels_of<RealElements<TM_FLOAT32>, Kind, Walk>();
  default:
    return kernels_of<RealElements<TM_FLOAT64>, Kind, Walk>();
  }
}

#define TM_KERNELS_CASE(kind, ...)                                                                 \
  case kind:                                                                                       \
    return kernels_of_state<kind, Walk>(plan);

template <class Walk> Kernels<Walk> kernels_for(const tm_reduction &plan) {
  switch (tm_reducer_of(plan.op).state) {
    TM_STATES(TM_KERNELS_CASE)
    TM_BATCHED_STATES(TM_KERNELS_CASE)
  default:
    return kernels_of<IntegerElements<1>, TM_MASK_ALONE, Walk>();
  }
}

#endif
