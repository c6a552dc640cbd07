// Masked reductions, and reductions of a mask.
#include "families.h"

#include <ATen/TensorOperators.h>

namespace torchmask {
namespace {

uint64_t reduced_dims(Call &call, const IValue &dim, int64_t ndim) {
  const c10::DimVector dims = dim.isNone() ? c10::DimVector() : dim.toDimVector();
  uint64_t bits = 0;
  call.check(tm_dims_to_bits(&call, dims.data(), dims.size(), ndim, &bits));
  return bits;
}

at::ScalarType result_dtype(const Call &call, tm_reduce_op op, at::ScalarType from) {
  const tm_dtype to = tm_reduced_dtype(op, core_dtype(from));
  TORCH_CHECK(to != TM_OPAQUE && !c10::isComplexType(from), call, "dtype ", from,
              " is not supported; convert it to a floating dtype first");
  return to == TM_INT64 ? at::kLong : from;
}

Tensor allocate_result(const Call &call, const Tensor &self, uint64_t dims, bool keepdim,
                       at::ScalarType dtype) {
  Sizes sizes;
  for (int64_t d = 0; d < self.dim(); d++) {
    if (!(dims >> d & 1) || keepdim) {
      sizes.push_back(dims >> d & 1 ? 1 : self.sym_sizes()[d]);
    }
  }
  return call.allocate(sizes, dtype);
}

template <tm_reduce_op Op> Results masked_reduce(Call &call) {
  const Tensor &self = call.tensor(0);
  const Tensor &mask = call.mask(1);
  const at::ScalarType dtype = result_dtype(call, Op, self.scalar_type());
  check_broadcasts_to(call, mask, self);
  const uint64_t dims = reduced_dims(call, call[2], self.dim());
  const Element empty = call[4].isNone() ? Element{} : call.element(call[4].toScalar(), dtype);
  const Tensor out = allocate_result(call, self, dims, call[3].toBool(), dtype);
  if (!call.is_meta()) {
    call.check(tm_masked_reduce(&call, out.mutable_data_ptr(), View(self), View(mask), dims, Op,
                                call[4].isNone() ? nullptr : empty.bytes.data()));
  }
  return {out};
}

template <tm_reduce_op Op, bool NeedsElements = false> Results bool_reduce(Call &call) {
  const Tensor &self = call.boolean(0);
  // torch.any and torch.all, alone among reductions, take an empty list to mean no dimension.
  const bool nothing =
      Op != TM_COUNT && !NeedsElements && !call[1].isNone() && call[1].toListRef().empty();
  const uint64_t dims = nothing ? 0 : reduced_dims(call, call[1], self.dim());
  for (int64_t d = 0; NeedsElements && d < self.dim(); d++) {
    if (dims >> d & 1) {
      TORCH_SYM_CHECK(self.sym_size(d).sym_ne(0), call, "cannot reduce dimension ", d,
                      ", which has size 0");
    }
  }
  const Tensor out =
      allocate_result(call, self, dims, call[2].toBool(), result_dtype(call, Op, at::kBool));
  if (!call.is_meta()) {
    call.check(tm_bool_reduce(&call, out.mutable_data_ptr(), View(self), dims, Op));
  }
  return {out};
}

Defined bool_sum_op, masked_mean_op;

// Gives a reduction's result the rank of its input.
Tensor with_kept_dims(Tensor reduced, const IValue &dim, bool keepdim, int64_t ndim) {
  if (keepdim || reduced.dim() == 0) {
    return reduced;
  }
  const std::vector<int64_t> dims = dim.toIntVector();
  for (int64_t d = 0; d < ndim; d++) {
    const auto names_it = [&](int64_t each) { return each == d || each == d - ndim; };
    reduced = std::any_of(dims.begin(), dims.end(), names_it) ? reduced.unsqueeze(d) : reduced;
  }
  return reduced;
}

// Hands `grad` to the set positions of `mask`, whole or in equal shares.
template <bool Shares>
Tensor spread(const Tensor &grad, const Shape &self, const Mask &mask, const IValue &dim,
              bool keepdim) {
  const Tensor full_mask = mask.expand_symint(self.sizes);
  Tensor each = with_kept_dims(grad, dim, keepdim, full_mask.dim());
  if (Shares) { // in float32, since a count can overflow float16
    const Tensor count = bool_sum_op({full_mask, dim, true}).clamp_min(1);
    each = (each.to(at_least_float32(grad.scalar_type())) / count).to(grad.scalar_type());
  }
  return keep_set(each, full_mask);
}

// The kept elements that equal the result. A kept NaN always is the result.
Tensor ties(const Tensor &result, const Tensor &self, const Mask &mask, const IValue &dim,
            bool keepdim) {
  return both(mask,
              (self == with_kept_dims(result, dim, keepdim, self.dim())).logical_or(self.isnan()));
}

Tensor extreme_gradient(const Tensor &grad, const Tensor &self, const Mask &mask, const IValue &dim,
                        bool keepdim, const Tensor &result) {
  return spread<true>(grad, {Sizes(self.sym_sizes()), {}}, ties(result, self, mask, dim, keepdim),
                      dim, keepdim);
}

Tensor extreme_tangent(const Tensor &result, const Tangent &tangent, const Tensor &self,
                       const Mask &mask, const IValue &dim, bool keepdim) {
  return masked_mean_op({tangent, ties(result, self, mask, dim, keepdim), dim, keepdim, 0});
}

} // namespace

void define_reductions(const Definer &define) {
  const std::string dims = "int[1]? dim=None, bool keepdim=False";
  const std::string masked = "Tensor self, Tensor mask, " + dims + ", *, Scalar? empty=None";
  const auto linear = [](auto gradient) {
    return Derivative::linear({"empty"}).gradient("self", {"self", "mask", "dim", "keepdim"},
                                                  gradient);
  };
  auto extreme =
      Derivative::with_tangent({{"self", "self", "mask", "dim", "keepdim"}, extreme_tangent});
  extreme.gradient("self", {"self", "mask", "dim", "keepdim", "result"}, extreme_gradient);
  define.functional({"masked_sum", masked, masked_reduce<TM_SUM>, linear(spread<false>)});
  masked_mean_op =
      define.functional({"masked_mean", masked, masked_reduce<TM_MEAN>, linear(spread<true>)});
  define.functional({"masked_amax", masked, masked_reduce<TM_AMAX>, extreme});
  define.functional({"masked_amin", masked, masked_reduce<TM_AMIN>, extreme});

  const std::string alone = "Tensor self, " + dims;
  bool_sum_op = define.functional({"bool_sum", alone, bool_reduce<TM_COUNT>, Derivative::none()});
  define.functional({"bool_any", alone, bool_reduce<TM_ANY>, Derivative::none()});
  define.functional({"bool_all", alone, bool_reduce<TM_ALL>, Derivative::none()});
  define.functional({"bool_max", alone, bool_reduce<TM_ANY, true>, Derivative::none()});
  define.functional({"bool_min", alone, bool_reduce<TM_ALL, true>, Derivative::none()});
}

} // namespace torchmask
