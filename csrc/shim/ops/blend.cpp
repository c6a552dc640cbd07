// Blends: masked_fill, where and bool algebra.
#include "families.h"

#include <ATen/ops/result_type.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/Scalar.h>
#include <c10/core/ScalarType.h>
#include <c10/core/TensorOptions.h>
#include <c10/util/Exception.h>

#include <string>
#include <utility>

namespace torchmask {
namespace {

bool is_0_dim(const Call &call, size_t index) {
  return call[index].toTensor().dim() == 0;
}

// A branch of a blend: a tensor, or a number where `tensor` is undefined.
struct Branch {
  Tensor tensor;
  Element number{};

  View view(const Tensor &out) {
    const auto width = static_cast<int>(out.itemsize());
    const tm_view uniform{number.bytes.data(), nullptr, nullptr, 0, width, TM_OPAQUE, true};
    return tensor.defined() ? View(tensor) : View(uniform);
  }
};

void blend(Call &call, const Tensor &out, const Tensor &mask, Branch if_set, Branch if_clear) {
  call.check(tm_where(&call, View(out), View(mask), if_set.view(out), if_clear.view(out)));
}

// Promotion looks only at a number's kind, and a symbolic number must not be evaluated.
at::Scalar same_kind(const IValue &number) {
  const at::Scalar value = number.toScalar();
  return value.isBoolean()         ? at::Scalar(false)
         : value.isFloatingPoint() ? at::Scalar(0.0)
         : value.isComplex()       ? value
                                   : at::Scalar(0);
}

at::ScalarType promote(const IValue &a, const IValue &b) {
  if (a.isTensor() && b.isTensor()) {
    const at::ScalarType dtype = a.toTensor().scalar_type();
    return dtype == b.toTensor().scalar_type() ? dtype
                                               : at::result_type(a.toTensor(), b.toTensor());
  }
  if (!a.isTensor() && !b.isTensor()) {
    return at::result_type(same_kind(a), same_kind(b));
  }
  const Tensor &tensor = (a.isTensor() ? a : b).toTensor();
  const at::Scalar number = same_kind(a.isTensor() ? b : a);
  return tensor.is_floating_point() && !number.isComplex() ? tensor.scalar_type()
                                                           : at::result_type(tensor, number);
}

Results masked_fill(Call &call) {
  const Tensor &self = call.tensor(0);
  const Tensor &mask = call.mask(1, is_0_dim(call, 1));
  const at::ScalarType dtype = self.scalar_type();
  Branch value;
  if (call[2].isTensor()) {
    value.tensor = call.tensor(2, /*may_be_on_host=*/true);
    TORCH_CHECK(value.tensor.dim() == 0, call, "value must be a number or a 0-dim tensor, but has ",
                value.tensor.dim(), " dimensions");
  } else {
    value.number = call.element(call[2].toScalar(), dtype);
  }
  const Tensor out = call.self_or_broadcast(mask);
  if (call.is_meta()) {
    return {out};
  }
  if (!value.tensor.defined() && (self.is_conj() || self.is_neg())) {
    value.tensor = at::scalar_tensor(call[2].toScalar(), at::dtype(dtype));
  }
  if (value.tensor.defined()) {
    if (value.tensor.scalar_type() != dtype) {
      if (value.tensor.is_cpu()) {
        call.element(value.tensor.item(), dtype); // raises if it does not fit
      }
      value.tensor = value.tensor.to(dtype);
    }
    value.tensor = call.stored_like_self(value.tensor);
  }
  blend(call, out, call.apart_from_self(mask), std::move(value), {self});
  return {out};
}

Results where(Call &call) {
  const at::ScalarType dtype = promote(call[1], call[2]);
  const Tensor &condition = call.mask(0, is_0_dim(call, 0));
  Sizes sizes(condition.sym_sizes().begin(), condition.sym_sizes().end());
  Branch branches[2];
  for (size_t i = 1; i <= 2; i++) {
    if (call[i].isTensor()) {
      branches[i - 1].tensor = call.tensor(i, is_0_dim(call, i));
      sizes = broadcast(call, sizes, call[i].toTensor().sym_sizes());
    } else {
      branches[i - 1].number = call.element(call[i].toScalar(), dtype);
    }
  }
  const Tensor out = call.allocate(
      sizes, dtype, strides_like(sizes, {condition, branches[0].tensor, branches[1].tensor}));
  if (call.is_meta()) {
    return {out};
  }
  bool out_is_free = true;
  for (Branch &branch : branches) {
    if (!branch.tensor.defined() || branch.tensor.scalar_type() == dtype) {
      continue;
    }
    // Converting into the output saves a full-size temporary.
    const bool into_out = out_is_free && out.dim() > 0 && branch.tensor.sizes() == out.sizes();
    branch.tensor = into_out ? out.copy_(branch.tensor) : branch.tensor.to(dtype);
    out_is_free &= !into_out;
  }
  blend(call, out, condition, std::move(branches[0]), std::move(branches[1]));
  return {out};
}

template <tm_bool_op Op> Results bool_binary(Call &call) {
  const Tensor inputs[] = {call.boolean(0, is_0_dim(call, 0)), call.boolean(1, is_0_dim(call, 1))};
  const Sizes sizes = broadcast(call, inputs[0].sym_sizes(), inputs[1].sym_sizes());
  const Tensor out = call.allocate(sizes, at::kBool, strides_like(sizes, inputs));
  if (!call.is_meta()) {
    call.check(tm_bool_binary(&call, View(out), View(inputs[0]), View(inputs[1]), Op));
  }
  return {out};
}

Results bool_not(Call &call) {
  const Tensor &self = call.boolean(0);
  const Tensor out =
      call.allocate(self.sym_sizes(), at::kBool, strides_like(self.sym_sizes(), self));
  if (!call.is_meta()) {
    call.check(tm_bool_not(&call, View(out), View(self)));
  }
  return {out};
}

Defined fill_with_number, where_or_number, number_or_where;

} // namespace

Tensor keep_set(const Tensor &values, const Mask &mask) {
  return where_or_number({mask, values, 0});
}

Tensor keep_clear(const Tensor &values, const Mask &mask) {
  return number_or_where({mask, 0, values});
}

Tensor zero_set(const Tensor &values, const Mask &mask) {
  return fill_with_number({values, mask, 0});
}

Tensor both(const Mask &mask, const Tensor &other) {
  return where_or_number({mask, other, false});
}

void define_blends(const Definer &define) {
  Derivative derivative = Derivative::linear();
  derivative.gradient("self", {"mask"}, zero_set).gradient("value", {"mask"}, keep_set);
  const std::string masked = "Tensor self, Tensor mask, ";
  fill_with_number =
      define.in_place_too({"masked_fill", masked + "Scalar value", masked_fill, derivative});
  define.in_place_too({"masked_fill.Tensor", masked + "Tensor value", masked_fill, derivative});

  derivative = Derivative::linear();
  derivative.gradient("self", {"condition"}, keep_set).gradient("other", {"condition"}, keep_clear);
  const auto overload = [&](const char *name, const std::string &branches) {
    return define.functional({name, "Tensor condition, " + branches, where, derivative});
  };
  overload("where", "Tensor self, Tensor other");
  where_or_number = overload("where.ScalarOther", "Tensor self, Scalar other");
  number_or_where = overload("where.ScalarSelf", "Scalar self, Tensor other");
  overload("where.Scalar", "Scalar self, Scalar other");

  const Derivative none = Derivative::none();
  define.functional({"bool_add", "Tensor self, Tensor other", bool_binary<TM_OR>, none});
  define.functional({"bool_mul", "Tensor self, Tensor other", bool_binary<TM_AND>, none});
  define.functional({"bool_not", "Tensor self", bool_not, none});
}

} // namespace torchmask
