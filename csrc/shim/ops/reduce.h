// What the statistics share with the plain reductions.
#pragma once

#include "families.h"

#include <c10/core/DispatchKeySet.h>
#include <c10/core/ScalarType.h>
#include <c10/core/SymIntArrayRef.h>

namespace torchmask {

// The arguments that masked_reduce takes: `dtype`, and then `correction`, may follow.
constexpr const char *REDUCTION =
    "Tensor self, Tensor mask, int[1]? dim=None, bool keepdim=False, *, Scalar? empty=None";
constexpr const char *WITH_DTYPE = ", ScalarType? dtype=None";

Results masked_reduce(Call &call, tm_reduce_op op);

template <tm_reduce_op Op> Results masked_reduce(Call &call) {
  return masked_reduce(call, Op);
}

// The first argument, which grows to the second if both have one rank.
Tensor self_under_mask(const Call &call, const Tensor &mask);
uint64_t reduced_dims(Call &call, const IValue &dim, int64_t ndim);
at::ScalarType result_dtype(const Call &call, tm_reduce_op op, at::ScalarType from,
                            const IValue &wanted = {});

// For derivatives

Mask expanded(const Mask &mask, c10::SymIntArrayRef self);
// Gives a reduction's result the rank of its input.
Tensor with_kept_dims(Tensor reduced, const IValue &dim, bool keepdim, int64_t ndim);

// Whether a self of these sizes is broadcast to the mask.
bool grows_under(c10::SymIntArrayRef self, const Tensor &mask);

// Whether a tensor is one of vmap's, or of another transform's, for which internal operators have
// no rule.
inline bool is_transformed(const Tensor &tensor) {
  using c10::DispatchKey;
  return tensor.key_set().has_any(c10::DispatchKeySet(
      {DispatchKey::FuncTorchGradWrapper, DispatchKey::FuncTorchBatched, DispatchKey::Batched}));
}

// Whether no derivative of a statistic's gradient can be asked for.
bool may_fuse_backward(const Tensor &grad, const Tensor &values);
// The arguments are those of tm_masked_gradient.
Tensor fused_backward(tm_reduce_op op, const Tensor &grad, const Tensor &values, const Mask &mask,
                      const IValue &dim, const Shape &self, const IValue &correction = 0,
                      const IValue &eps = 0);
void define_statistic_backward(const Definer &define);

extern Defined bool_sum_op, masked_sum_op, masked_mean_op;

} // namespace torchmask
