// Each operator's derivative, written with the operators themselves. They are differentiable in
// turn, and none has a shape that depends on data or waits for the device.
#include "shim/derivative.h"

#include <ATen/TensorOperators.h>

namespace torchmask {
namespace {

c10::OperatorHandle find(const char *name, const char *overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
}

Tensor keep_set(const Tensor &mask, const Tensor &values) {
  static const auto op = find("torchmask::where", "ScalarOther");
  return call_operator(op, {mask, values, 0});
}

Tensor keep_clear(const Tensor &mask, const Tensor &values) {
  static const auto op = find("torchmask::where", "ScalarSelf");
  return call_operator(op, {mask, 0, values});
}

// Contiguous like PyTorch's own gradients of masked_fill and masked_scatter, which code may view().
Tensor zero_set(const Tensor &values, const Tensor &mask) {
  static const auto op = find("torchmask::masked_fill");
  return call_operator(op, {values, mask, 0});
}

Tensor pack(const Tensor &self, const Tensor &mask, const c10::SymInt &size, const char *check) {
  static const auto op = find("torchmask::_pack");
  return call_operator(op, {self, mask, size, 0, check});
}

Tensor unpack(const Tensor &self, const Tensor &mask, const Tensor &rows) {
  static const auto op = find("torchmask::unpack");
  return call_operator(op, {self, mask, rows, false, "none"});
}

Tensor scatter_source(const Tensor &self, const Tensor &mask, const Tensor &source) {
  static const auto op = find("torchmask::masked_scatter");
  return call_operator(op, {self, mask, source});
}

Tensor masked_mean(const Tensor &self, const Tensor &mask, const IValue &dim,
                   const IValue &keepdim) {
  static const auto op = find("torchmask::masked_mean");
  return call_operator(op, {self, mask, dim, keepdim, 0});
}

// `values * scale / std`, with the std along the channels.
Tensor divide_by_std(const Tensor &values, const IValue &std, double scale, at::ScalarType dtype) {
  static const auto by_list = find("torchmask::normalize");
  static const auto by_tensor = find("torchmask::normalize", "TensorStd");
  return call_operator(std.isTensor() ? by_tensor : by_list,
                       {values, c10::List<double>({0.0}), std, scale, dtype, IValue()});
}

Tensor zeros_like_argument(const Forward &forward, size_t index, const Tensor &grad) {
  return zeros_as(forward.shapes[index].sizes, grad.options());
}

// Selections

Tensor masked_select_gradient(const Forward &forward, const Tensor &grad, size_t /*argument*/) {
  return scatter_source(zeros_like_argument(forward, 0, grad), forward.tensor(1), grad);
}

Tensor masked_scatter_gradient(const Forward &forward, const Tensor &grad, size_t argument) {
  const Tensor &mask = forward.tensor(1);
  if (argument == 0) {
    return zero_set(grad, mask);
  }
  const c10::SymDimVector &source = forward.shapes[2].sizes;
  return pack(grad, mask.expand_symint(grad.sym_sizes()), c10::multiply_integers(source), "at_most")
      .view_symint(source);
}

Tensor pack_gradient(const Forward &forward, const Tensor &grad, size_t /*argument*/) {
  return unpack(zeros_like_argument(forward, 0, grad), forward.tensor(1), grad);
}

Tensor unpack_gradient(const Forward &forward, const Tensor &grad, size_t argument) {
  Tensor mask = forward.tensor(1);
  if (argument == 2) {
    return pack(grad, mask, forward.shapes[2].sizes[0], "none");
  }
  if (forward.arguments[3].toBool()) {
    return grad;
  }
  if (forward.arguments[4].toStringView() == "none") { // set positions past the rows kept self
    return unpack(grad, mask, zeros_like_argument(forward, 2, grad));
  }
  while (mask.dim() < grad.dim()) {
    mask = mask.unsqueeze(-1);
  }
  return keep_clear(mask, grad);
}

// Blends

Tensor masked_fill_gradient(const Forward &forward, const Tensor &grad, size_t argument) {
  return argument == 0 ? zero_set(grad, forward.tensor(1)) : keep_set(forward.tensor(1), grad);
}

Tensor where_gradient(const Forward &forward, const Tensor &grad, size_t argument) {
  return argument == 1 ? keep_set(forward.tensor(0), grad) : keep_clear(forward.tensor(0), grad);
}

// Normalize

at::ScalarType at_least_float32(const Tensor &tensor) {
  return c10::promoteTypes(tensor.scalar_type(), at::kFloat);
}

Tensor normalize_gradient(const Forward &forward, const Tensor &grad, size_t argument) {
  const IValue &std = forward.arguments[2];
  const Forward::Shape &shape = forward.shapes[argument];
  const at::ScalarType dtype =
      c10::promoteTypes(grad.scalar_type(), shape.options.dtype().toScalarType());
  if (argument == 0) {
    return divide_by_std(grad, std, forward.arguments[3].toDouble(), dtype);
  }
  Tensor terms = divide_by_std(grad, std, -1.0, c10::promoteTypes(dtype, at::kFloat));
  if (argument == 2) {
    terms = terms * forward.result;
  }
  const c10::SymInt values = c10::multiply_integers(shape.sizes);
  return terms.sum_to_size_symint({values, 1, 1})
      .reshape_symint(shape.sizes)
      .to(shape.options.device());
}

Tensor normalize_tangent(Arguments primals, c10::ArrayRef<Tensor> tangents, const Tensor &result) {
  const auto wide = result.options().dtype(at_least_float32(result));
  Tensor sum = tangents[0].defined() ? tangents[0].to(wide) * primals[3].toDouble()
                                     : zeros_as(result.sym_sizes(), wide);
  if (tangents[1].defined()) {
    sum = sum - tangents[1].to(wide).reshape({-1, 1, 1});
  }
  if (tangents[2].defined()) {
    // In place, `result` is about to change its tangent, so autograd must not save it.
    sum = sum - result.to(wide, false, true) * tangents[2].to(wide).reshape({-1, 1, 1});
  }
  return divide_by_std(sum, primals[2], 1.0, result.scalar_type());
}

// Reductions

// Gives a reduction's result the rank of its input.
Tensor with_kept_dims(Tensor reduced, Arguments arguments, int64_t ndim) {
  if (arguments[3].toBool() || reduced.dim() == 0) {
    return reduced;
  }
  std::vector<int64_t> dims = arguments[2].toIntVector();
  for (int64_t &d : dims) {
    d = d < 0 ? d + ndim : d;
  }
  std::sort(dims.begin(), dims.end());
  for (const int64_t d : dims) {
    reduced = reduced.unsqueeze(d);
  }
  return reduced;
}

// Hands `grad` to the set positions of `mask`, whole or in equal shares.
Tensor spread_gradient(const Forward &forward, const Tensor &grad, const Tensor &mask, bool share) {
  static const auto bool_sum = find("torchmask::bool_sum");
  const c10::SymDimVector &sizes = forward.shapes[0].sizes;
  const Tensor full_mask = mask.expand_symint(sizes);
  Tensor each = with_kept_dims(grad, forward.arguments, full_mask.dim());
  if (share) { // in float32, since a count can overflow float16
    const Tensor count = call_operator(bool_sum, {full_mask, forward.arguments[2], true});
    each = (each.to(at_least_float32(grad)) / count.clamp_min(1)).to(grad.scalar_type());
  }
  return keep_set(full_mask, each);
}

Tensor masked_sum_gradient(const Forward &forward, const Tensor &grad, size_t /*argument*/) {
  return spread_gradient(forward, grad, forward.tensor(1), false);
}

Tensor masked_mean_gradient(const Forward &forward, const Tensor &grad, size_t /*argument*/) {
  return spread_gradient(forward, grad, forward.tensor(1), true);
}

// The kept elements that equal the result. A kept NaN always is the result.
Tensor ties(Arguments arguments, const Tensor &result) {
  const Tensor &self = arguments[0].toTensor();
  const Tensor equal = self == with_kept_dims(result, arguments, self.dim());
  // Not logical_and: in inductor's C++ it takes a mask's bytes to be 0 or 1.
  static const auto where = find("torchmask::where", "ScalarOther");
  return call_operator(where, {arguments[1], equal.logical_or(self.isnan()), false});
}

Tensor masked_extreme_gradient(const Forward &forward, const Tensor &grad, size_t /*argument*/) {
  return spread_gradient(forward, grad, ties(forward.arguments, forward.result), true);
}

Tensor masked_extreme_tangent(Arguments primals, c10::ArrayRef<Tensor> tangents,
                              const Tensor &result) {
  return masked_mean(tangents[0], ties(primals, result), primals[2], primals[3]);
}

template <typename... Indices> constexpr unsigned arguments(Indices... indices) noexcept {
  return (0U | ... | (1U << indices));
}

} // namespace

namespace derivatives {

// Saved tensors, arguments whose gradient needs the result, linear arguments, gradient, tangent.
const Derivative masked_select{arguments(1), 0, arguments(0), masked_select_gradient, nullptr};
const Derivative masked_scatter{arguments(1), 0, arguments(0, 2), masked_scatter_gradient, nullptr};
const Derivative masked_fill{arguments(1), 0, arguments(0, 2), masked_fill_gradient, nullptr};
const Derivative where{arguments(0), 0, arguments(1, 2), where_gradient, nullptr};
const Derivative pack{arguments(1), 0, arguments(0, 3), pack_gradient, nullptr};
const Derivative unpack{arguments(1), 0, arguments(0, 2), unpack_gradient, nullptr};
const Derivative normalize{arguments(2), arguments(2), 0, normalize_gradient, normalize_tangent};
const Derivative masked_sum{arguments(1), 0, arguments(0, 4), masked_sum_gradient, nullptr};
const Derivative masked_mean{arguments(1), 0, arguments(0, 4), masked_mean_gradient, nullptr};
const Derivative masked_extreme{arguments(0, 1), arguments(0), 0, masked_extreme_gradient,
                                masked_extreme_tangent};

} // namespace derivatives
} // namespace torchmask
