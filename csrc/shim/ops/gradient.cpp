// The fused backward of the statistics. It is an operator so that compiled graphs have it too.
#include "reduce.h"

#include <c10/core/GradMode.h>
#include <c10/core/ScalarType.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <iterator>
#include <string>
#include <string_view>
#include <utility>

namespace torchmask {
namespace {

constexpr std::pair<tm_reduce_op, std::string_view> FUSED[] = {
    {TM_SOFTMAX, "softmax"}, {TM_LOG_SOFTMAX, "log_softmax"},
    {TM_WHITEN, "whiten"},   {TM_VAR, "var"},
    {TM_STD, "std"},         {TM_LOGSUMEXP, "logsumexp"}};

Defined statistic_backward_op;

Results statistic_backward(Call &call) {
  const Tensor &mask = call.mask(1);
  const Tensor values = self_under_mask(call, mask);
  Tensor grad = call.tensor(2);
  const auto *found = std::find_if(std::begin(FUSED), std::end(FUSED), [&](const auto &each) {
    return each.second == call[4].toStringView();
  });
  TORCH_CHECK(found != std::end(FUSED), call, "no statistic is called ", call[4]);
  const at::ScalarType dtype = call[5].toScalarType();
  TORCH_CHECK(values.is_floating_point() && grad.is_floating_point() && c10::isFloatingType(dtype),
              call, "needs floating dtypes");
  tm_statistic asked{};
  asked.op = found->first;
  asked.dims = reduced_dims(call, call[3], values.dim());
  const bool is_rescaling = asked.op == TM_LOGSUMEXP;
  const Tensor out =
      call.allocate(values.sym_sizes(), dtype,
                    is_rescaling ? Sizes() : strides_like(values.sym_sizes(), {values}));
  if (!call.is_meta()) {
    asked.correction = call[6].toScalar().toDouble();
    asked.eps = call[7].toScalar().toDouble();
    if (is_rescaling) {
      grad = call.allocate(grad.sym_sizes(), at::kDouble).copy_(grad);
    }
    call.check(tm_masked_gradient(&call, View(out), View(grad), View(values), View(mask), &asked));
  }
  return {out};
}

// Reached only by a graph that recorded a backward pass, and is then differentiated.
Tensor no_derivative(const Tensor & /*first*/, const Mask & /*mask*/) {
  TORCH_CHECK(false, "the backward of a masked statistic was traced as one that needs no "
                     "derivative; trace it with create_graph=True");
}

} // namespace

bool may_fuse_backward(const Tensor &grad, const Tensor &values) {
  const auto is_plain = [](const Tensor &each) { // an outer transform may want a derivative
    return !is_transformed(each) && !each._fw_grad(0).defined();
  };
  return !c10::GradMode::is_enabled() && is_plain(grad) && is_plain(values);
}

Tensor fused_backward(tm_reduce_op op, const Tensor &grad, const Tensor &values, const Mask &mask,
                      const IValue &dim, const Shape &self, const IValue &correction,
                      const IValue &eps) {
  const auto *found = std::find_if(std::begin(FUSED), std::end(FUSED),
                                   [&](const auto &each) { return each.first == op; });
  at::ScalarType dtype = self.options.dtype().toScalarType();
  // Autograd sums over the dimensions that self grew along, and converts what is left.
  if (grows_under(self.sizes, mask) || dtype == at::kDouble) {
    dtype = at_least_float32(values.scalar_type());
  }
  return statistic_backward_op(
      {values, mask, grad, dim, std::string(found->second), dtype, correction, eps});
}

void define_statistic_backward(const Definer &define) {
  auto derivative = Derivative::with_tangent({{"mask"}, no_derivative});
  derivative.gradient("self", {"mask"}, no_derivative).gradient("grad", {"mask"}, no_derivative);
  statistic_backward_op =
      define.functional({"_statistic_backward",
                         "Tensor self, Tensor mask, Tensor grad, int[1]? dim, str statistic, "
                         "ScalarType dtype, Scalar correction, Scalar eps",
                         statistic_backward, derivative});
}

} // namespace torchmask
