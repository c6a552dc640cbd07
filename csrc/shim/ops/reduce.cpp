// Masked reductions, and reductions of a mask.
#include "reduce.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <c10/core/SymBool.h>
#include <c10/util/DimVector.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <string>
#include <vector>

namespace torchmask {

Defined bool_sum_op, masked_sum_op, masked_mean_op;

bool grows_under(c10::SymIntArrayRef self, const Tensor &mask) {
  bool grows = false;
  for (size_t d = 0; self.size() == mask.sym_sizes().size() && d < self.size(); d++) {
    grows |= TORCH_GUARD_OR_FALSE(self[d].sym_eq(1)) &&
             !TORCH_GUARD_OR_FALSE(mask.sym_sizes()[d].sym_eq(1));
  }
  return grows;
}

Tensor self_under_mask(const Call &call, const Tensor &mask) {
  const Tensor &self = call.tensor(0);
  if (grows_under(self.sym_sizes(), mask)) {
    return self.expand_symint(broadcast(call, self.sym_sizes(), mask.sym_sizes()));
  }
  check_broadcasts_to(call, mask, self);
  return self;
}

uint64_t reduced_dims(Call &call, const IValue &dim, int64_t ndim) {
  const c10::DimVector dims = dim.isNone() ? c10::DimVector() : dim.toDimVector();
  uint64_t bits = 0;
  call.check(tm_dims_to_bits(&call, dims.data(), dims.size(), ndim, &bits));
  return bits;
}

at::ScalarType result_dtype(const Call &call, tm_reduce_op op, at::ScalarType from,
                            const IValue &wanted) {
  const at::ScalarType to = wanted.isNone() ? from : wanted.toScalarType();
  const tm_dtype made =
      tm_reduced_dtype(op, core_dtype(from), wanted.isNone() ? TM_OPAQUE : core_dtype(to));
  const bool fits = made != TM_OPAQUE && core_dtype(to) != TM_OPAQUE && !c10::isComplexType(from) &&
                    !c10::isComplexType(to);
  TORCH_CHECK(fits || !wanted.isNone(), call, "dtype ", from,
              " is not supported; convert it to a floating dtype first");
  TORCH_CHECK(fits, call, "cannot make a result of dtype ", to, " from ", from,
              "; convert self first");
  return made == TM_INT64 ? at::kLong : to;
}

Mask expanded(const Mask &mask, c10::SymIntArrayRef self) {
  return mask.expand_symint(at::infer_size_symdimvector(self, mask.sym_sizes()));
}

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

namespace {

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

// Hands `grad` to the set positions of `mask`, whole or in equal shares.
template <bool Shares>
Tensor spread(const Tensor &grad, const Shape &self, const Mask &mask, const IValue &dim,
              bool keepdim) {
  const Tensor full_mask = expanded(mask, self.sizes);
  Tensor each = with_kept_dims(grad, dim, keepdim, full_mask.dim());
  if (Shares) { // in float32, since a count can overflow float16
    const Tensor count = bool_sum_op({full_mask, dim, true}).clamp_min(1);
    each = (each.to(at_least_float32(grad.scalar_type())) / count).to(grad.scalar_type());
  }
  return keep_set(each, full_mask);
}

Defined ties_op;

// Takes self, mask and the extreme, for the CPU.
Results masked_ties(Call &call) {
  const Tensor &self = call.tensor(0);
  const Tensor &mask = call.boolean(1);
  const Sizes sizes = broadcast(call, self.sym_sizes(), mask.sym_sizes());
  const Tensor out = call.allocate(sizes, at::kBool, strides_like(sizes, {mask, self}));
  if (!call.is_meta()) {
    call.check(tm_masked_ties(&call, View(out), View(self), View(mask), View(call.tensor(2))));
  }
  return {out};
}

// The kept elements that equal the result. A kept NaN always is the result.
Tensor ties(const Tensor &result, const Tensor &self, const Mask &mask, const IValue &dim,
            bool keepdim) {
  const Tensor extreme = with_kept_dims(result, dim, keepdim, self.dim());
  // On the CPU, ATen and inductor both store bools one by one.
  if (self.is_cpu() && !is_transformed(self) && !is_transformed(mask)) {
    return ties_op({self, mask, extreme});
  }
  return both(mask, (self == extreme).logical_or(self.isnan()));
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

Results masked_reduce(Call &call, tm_reduce_op op) {
  const Tensor &mask = call.mask(1);
  const at::ScalarType dtype =
      result_dtype(call, op, call.tensor(0).scalar_type(), call.has(5) ? call[5] : IValue());
  const Tensor self = self_under_mask(call, mask);
  const uint64_t dims = reduced_dims(call, call[2], self.dim());
  const Element empty = call[4].isNone() ? Element{} : call.element(call[4].toScalar(), dtype);
  const Tensor out = allocate_result(call, self, dims, call[3].toBool(), dtype);
  if (!call.is_meta()) {
    const tm_statistic asked{op,
                             dims,
                             call[4].isNone() ? nullptr : empty.bytes.data(),
                             call.has(5) && !call[5].isNone() ? core_dtype(dtype) : TM_OPAQUE,
                             call.has(6) ? call[6].toScalar().toDouble() : 0,
                             0,
                             0};
    call.check(tm_masked_reduce(&call, out.mutable_data_ptr(), View(self), View(mask), &asked));
  }
  return {out};
}

void define_reductions(const Definer &define) {
  const std::string masked = REDUCTION;
  const auto linear = [](auto gradient) {
    return Derivative::linear({"empty"}).gradient("self", {"self", "mask", "dim", "keepdim"},
                                                  gradient);
  };
  auto extreme =
      Derivative::with_tangent({{"self", "self", "mask", "dim", "keepdim"}, extreme_tangent});
  extreme.gradient("self", {"self", "mask", "dim", "keepdim", "result"}, extreme_gradient);
  masked_sum_op =
      define.functional({"masked_sum", masked, masked_reduce<TM_SUM>, linear(spread<false>)});
  masked_mean_op =
      define.functional({"masked_mean", masked, masked_reduce<TM_MEAN>, linear(spread<true>)});
  define.functional(
      {"masked_sum.dtype", masked + WITH_DTYPE, masked_reduce<TM_SUM>, linear(spread<false>)});
  define.functional(
      {"masked_mean.dtype", masked + WITH_DTYPE, masked_reduce<TM_MEAN>, linear(spread<true>)});
  ties_op = define.functional(
      {"_ties", "Tensor self, Tensor mask, Tensor extreme", masked_ties, Derivative::none()});
  define.functional({"masked_amax", masked, masked_reduce<TM_AMAX>, extreme});
  define.functional({"masked_amin", masked, masked_reduce<TM_AMIN>, extreme});

  const std::string alone = "Tensor self, int[1]? dim=None, bool keepdim=False";
  bool_sum_op = define.functional({"bool_sum", alone, bool_reduce<TM_COUNT>, Derivative::none()});
  define.functional({"bool_any", alone, bool_reduce<TM_ANY>, Derivative::none()});
  define.functional({"bool_all", alone, bool_reduce<TM_ALL>, Derivative::none()});
  define.functional({"bool_max", alone, bool_reduce<TM_ANY, true>, Derivative::none()});
  define.functional({"bool_min", alone, bool_reduce<TM_ALL, true>, Derivative::none()});
}

} // namespace torchmask
