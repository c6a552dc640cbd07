// Variance, logsumexp, positions of extremes, softmax and whitening.
//
// The formulas here serve forward mode and higher derivatives; a plain backward is fused. In them,
// whatever may hold a dropped NaN is masked before it is multiplied, so that no higher derivative
// sees one either.
#include "reduce.h"

#include <ATen/TensorOperators.h>
#include <c10/core/Scalar.h>
#include <c10/core/ScalarType.h>
#include <c10/util/DimVector.h>

#include <string>
#include <vector>

namespace torchmask {
namespace {

// Takes self, mask and dim, and then correction and eps, or dtype and any fill.
template <tm_reduce_op Op> Results masked_rescale(Call &call) {
  const Tensor &mask = call.mask(1);
  Tensor self = self_under_mask(call, mask);
  const at::ScalarType dtype =
      result_dtype(call, Op == TM_WHITEN ? TM_VAR : TM_LOGSUMEXP, self.scalar_type(),
                   Op == TM_WHITEN ? IValue() : call[3]);
  tm_statistic asked{};
  asked.op = Op;
  asked.dims = reduced_dims(call, call[2], self.dim());
  const at::Scalar fill =
      Op == TM_LOG_SOFTMAX ? call[4].toOptional<at::Scalar>().value_or(-HUGE_VAL) : 0;
  call.element(fill, dtype); // for its error
  const Tensor out = call.allocate(self.sym_sizes(), dtype);
  if (!call.is_meta()) {
    asked.correction = Op == TM_WHITEN ? call[3].toScalar().toDouble() : 0;
    asked.eps = Op == TM_WHITEN ? call[4].toScalar().toDouble() : 0;
    asked.fill = fill.toDouble();
    self = self.is_floating_point() ? self : self.to(dtype);
    call.check(tm_masked_rescale(&call, View(out), View(self), View(mask), &asked));
  }
  return {out};
}

Defined masked_var_op;

Tensor widened(const Tensor &tensor, const Tensor &like) {
  return tensor.to(at_least_float32(c10::promoteTypes(tensor.scalar_type(), like.scalar_type())));
}

// with_kept_dims leaves a whole reduction without dimensions.
Tensor for_each_group(const Tensor &grad, const IValue &dim, bool keepdim, int64_t ndim) {
  const Tensor kept = with_kept_dims(grad, dim, keepdim, ndim);
  return kept.dim() == ndim ? kept : kept.view(c10::DimVector(ndim, 1));
}

Tensor sum_of(const Tensor &values, const Mask &mask, const IValue &dim, bool keepdim = true) {
  return masked_sum_op({values, mask, dim, keepdim, IValue()});
}

// The groups of a variance. Those with too few elements count as dropped.
struct Groups {
  Tensor enough, freedom;
  Mask mask;
};

Groups groups_of(const Tensor &x, const Mask &mask, const IValue &dim, const IValue &correction) {
  const Mask full = expanded(mask, x.sym_sizes());
  const Tensor count = bool_sum_op({full, dim, true});
  const Tensor freedom = count.to(x.scalar_type()) - correction.toScalar();
  const Tensor enough = both(count > 0, freedom > 0);
  return {enough, freedom.masked_fill(enough.logical_not(), 1), both(full, enough)};
}

// How the result changes with each element: `each` times `of_group`, where `mask` is set.
struct Slopes {
  Tensor each, of_group;
  Mask mask;
};

template <bool Root>
Slopes spread_slopes(const Tensor &result, const Tensor &self, const Mask &mask, const IValue &dim,
                     bool keepdim, const IValue &correction) {
  const Tensor x = widened(self, result);
  const Groups groups = groups_of(x, mask, dim, correction);
  const Tensor centred = x - masked_mean_op({x, groups.mask, dim, true, 0});
  if (!Root) {
    return {keep_set(centred, groups.mask), 2 / groups.freedom, groups.mask};
  }
  const Tensor root = with_kept_dims(result, dim, keepdim, x.dim());
  const Tensor has_slope = both(groups.enough, root != 0); // as in torch.std
  const Mask sloped = both(groups.mask, has_slope);
  const Tensor divisor = root.masked_fill(has_slope.logical_not(), 1) * groups.freedom;
  return {keep_set(centred, sloped), divisor.reciprocal(), sloped};
}

template <bool Root>
Tensor spread_gradient(const Tensor &grad, const Tensor &result, const Tensor &self,
                       const Mask &mask, const IValue &dim, bool keepdim,
                       const IValue &correction) {
  if (may_fuse_backward(grad, self)) {
    return fused_backward(Root ? TM_STD : TM_VAR, for_each_group(grad, dim, keepdim, self.dim()),
                          self, mask, dim, shape_of(self), correction);
  }
  const Slopes slopes = spread_slopes<Root>(result, self, mask, dim, keepdim, correction);
  const Tensor share = with_kept_dims(grad, dim, keepdim, self.dim()) * slopes.of_group;
  return keep_set(slopes.each * share, slopes.mask);
}

template <bool Root>
Tensor spread_tangent(const Tensor &result, const Tangent &tangent, const Tensor &self,
                      const Mask &mask, const IValue &dim, bool keepdim, const IValue &correction) {
  const Slopes slopes = spread_slopes<Root>(result, self, mask, dim, keepdim, correction);
  const Tensor terms = slopes.each * slopes.of_group * keep_set(tangent, slopes.mask);
  return sum_of(terms, slopes.mask, dim, keepdim);
}

Defined masked_softmax_op;

// From the input, since a large result has rounded away the differences between elements.
Tensor weights_of(const Tensor &self, const Tensor &result, const Mask &mask, const IValue &dim) {
  const at::ScalarType dtype = c10::promoteTypes(self.scalar_type(), result.scalar_type());
  return masked_softmax_op(
      {self, mask, dim.isNone() ? IValue(std::vector<int64_t>()) : dim, at_least_float32(dtype)});
}

Tensor logsumexp_gradient(const Tensor &grad, const Tensor &self, const Mask &mask,
                          const IValue &dim, bool keepdim) {
  if (may_fuse_backward(grad, self)) {
    return fused_backward(TM_LOGSUMEXP, for_each_group(grad, dim, keepdim, self.dim()), self, mask,
                          dim, shape_of(self));
  }
  return keep_set(
      weights_of(self, grad, mask, dim) * with_kept_dims(grad, dim, keepdim, self.dim()), mask);
}

Tensor logsumexp_tangent(const Tensor &result, const Tangent &tangent, const Tensor &self,
                         const Mask &mask, const IValue &dim, bool keepdim) {
  return sum_of(weights_of(self, result, mask, dim) * keep_set(tangent, mask), mask, dim, keepdim);
}

// The Jacobians of softmax and of whitening are symmetric, so one formula serves both modes.
Tensor through_softmax(const Tensor &grad, const Tensor &result, const Mask &mask,
                       const IValue &dim) {
  const Tensor y = widened(result, grad);
  const Tensor g = keep_set(grad, mask);
  return keep_set(y * (g - sum_of(y * g, mask, dim)), mask);
}

Tensor softmax_tangent(const Tensor &result, const Tangent &tangent, const Mask &mask,
                       const IValue &dim) {
  return through_softmax(tangent, result, mask, dim);
}

Tensor through_log_softmax(const Tensor &grad, const Tensor &result, const Mask &mask,
                           const IValue &dim) {
  const Tensor wide = widened(grad, result);
  const Tensor weights = widened(keep_set(result, mask), grad).exp();
  return keep_set(wide.addcmul(weights, sum_of(wide, mask, dim), -1), mask);
}

Tensor log_softmax_tangent(const Tensor &result, const Tangent &tangent, const Mask &mask,
                           const IValue &dim) {
  const Tensor kept = keep_set(tangent, mask);
  const Tensor weights = widened(keep_set(result, mask), tangent).exp();
  return keep_set(kept - sum_of(weights * kept, mask, dim), mask);
}

Tensor through_whitening(const Tensor &grad, const Tensor &result, const Tensor &self,
                         const Mask &mask, const IValue &dim, const IValue &correction,
                         const IValue &eps) {
  const Tensor y = widened(result, grad);
  const Groups groups = groups_of(y, mask, dim, correction);
  const Tensor g = keep_set(widened(grad, result), groups.mask);
  const Tensor var = masked_var_op({self, groups.mask, dim, true, 1, y.scalar_type(), correction});
  const Tensor centred = g - masked_mean_op({g, groups.mask, dim, true, 0});
  const Tensor along = sum_of(g * y, groups.mask, dim) / groups.freedom;
  return keep_set(centred.addcmul(y, along, -1) * (var + eps.toScalar()).rsqrt(), groups.mask);
}

Tensor whiten_tangent(const Tensor &result, const Tangent &tangent, const Tensor &self,
                      const Mask &mask, const IValue &dim, const IValue &correction,
                      const IValue &eps) {
  return through_whitening(tangent, result, self, mask, dim, correction, eps);
}

Tensor whiten_gradient(const Tensor &grad, const Tensor &result, const Tensor &self,
                       const Mask &mask, const IValue &dim, const IValue &correction,
                       const IValue &eps) {
  return may_fuse_backward(grad, self)
             ? fused_backward(TM_WHITEN, grad, self, mask, dim, shape_of(self), correction, eps)
             : through_whitening(grad, result, self, mask, dim, correction, eps);
}

template <tm_reduce_op Op>
Tensor softmax_gradient(const Tensor &grad, const Tensor &result, const Shape &self,
                        const Mask &mask, const IValue &dim) {
  if (may_fuse_backward(grad, result)) {
    return fused_backward(Op, grad, result, mask, dim, self);
  }
  return (Op == TM_SOFTMAX ? through_softmax : through_log_softmax)(grad, result, mask, dim);
}

template <bool Root> Derivative of_spread() {
  return Derivative::with_tangent(
             {{"self", "self", "mask", "dim", "keepdim", "correction"}, spread_tangent<Root>})
      .gradient("self", {"result", "self", "mask", "dim", "keepdim", "correction"},
                spread_gradient<Root>);
}

template <typename Forward, typename Backward>
Derivative of_softmax(Forward tangent, Backward gradient) {
  return Derivative::with_tangent({{"self", "mask", "dim"}, tangent})
      .gradient("self", {"result", "self", "mask", "dim"}, gradient);
}

} // namespace

void define_statistics(const Definer &define) {
  define_statistic_backward(define);
  const std::string typed = std::string(REDUCTION) + WITH_DTYPE;
  const std::string corrected = typed + ", Scalar correction=1";
  masked_var_op =
      define.functional({"masked_var", corrected, masked_reduce<TM_VAR>, of_spread<false>()});
  define.functional({"masked_std", corrected, masked_reduce<TM_STD>, of_spread<true>()});
  define.functional({"masked_argmax", REDUCTION, masked_reduce<TM_ARGMAX>, Derivative::none()});
  define.functional({"masked_argmin", REDUCTION, masked_reduce<TM_ARGMIN>, Derivative::none()});

  auto derivative =
      Derivative::with_tangent({{"self", "self", "mask", "dim", "keepdim"}, logsumexp_tangent});
  derivative.gradient("self", {"self", "mask", "dim", "keepdim"}, logsumexp_gradient);
  define.functional({"masked_logsumexp", typed, masked_reduce<TM_LOGSUMEXP>, derivative});

  const std::string along = std::string("Tensor self, Tensor mask, int[1] dim=-1, *") + WITH_DTYPE;
  masked_softmax_op =
      define.functional({"masked_softmax", along, masked_rescale<TM_SOFTMAX>,
                         of_softmax(softmax_tangent, softmax_gradient<TM_SOFTMAX>)});
  define.functional({"masked_log_softmax", along + ", Scalar? fill=None",
                     masked_rescale<TM_LOG_SOFTMAX>,
                     of_softmax(log_softmax_tangent, softmax_gradient<TM_LOG_SOFTMAX>)});

  derivative = Derivative::with_tangent(
      {{"self", "self", "mask", "dim", "correction", "eps"}, whiten_tangent});
  derivative.gradient("self", {"result", "self", "mask", "dim", "correction", "eps"},
                      whiten_gradient);
  define.functional(
      {"masked_whiten",
       "Tensor self, Tensor mask, int[1]? dim=None, *, Scalar correction=1, Scalar eps=1e-08",
       masked_rescale<TM_WHITEN>, derivative});
}

} // namespace torchmask
