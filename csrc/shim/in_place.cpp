// Makes it safe for a call to write to self.
#include "call.h"

#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/MemoryFormat.h>
#include <c10/core/ScalarType.h>
#include <c10/core/SymBool.h>
#include <c10/util/Exception.h>

namespace torchmask {
namespace {

// Each distinct element of `tensor` once, so that a copy does not expand it.
Tensor without_repeats(Tensor tensor) {
  for (int64_t d = 0; d < tensor.dim(); d++) {
    if (tensor.stride(d) == 0 && tensor.size(d) > 1) {
      tensor = tensor.narrow(d, 0, 1);
    }
  }
  return tensor;
}

} // namespace

// Goes by halves where torch's own copy would crash: on 16-byte elements that are not aligned.
Tensor contiguous_copy(const Tensor &input) {
  if (input.scalar_type() != at::kComplexDouble) {
    return input.clone(at::MemoryFormat::Contiguous);
  }
  const Tensor parts = at::view_as_real(input.is_conj() ? input.conj() : input);
  const Tensor copy = at::view_as_complex(parts.clone(at::MemoryFormat::Contiguous));
  return input.is_conj() ? copy.conj_physical_() : copy;
}

void Call::prepare_to_write(const Tensor &self) {
  bool overlaps = false;
  if (self.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
    for (int64_t d = 0; d < self.dim(); d++) {
      overlaps |= TORCH_GUARD_OR_FALSE(self.sym_stride(d).sym_eq(0)) &&
                  TORCH_GUARD_OR_FALSE(self.sym_size(d).sym_gt(1)) &&
                  TORCH_GUARD_OR_FALSE(self.sym_numel().sym_gt(0));
    }
  } else if (!self.is_contiguous()) {
    const auto ndim = static_cast<int>(self.dim());
    const tm_view layout{nullptr, self.sizes().data(), self.strides().data(), ndim, 0, {}, false};
    overlaps = tm_overlaps_itself(&layout);
  }
  TORCH_CHECK(!overlaps, *this, "cannot write to a tensor whose elements share memory (sizes ",
              self.sym_sizes(), ", strides ", self.sym_strides(), "); clone() it first");
  if (!is_meta()) {
    self.mutable_data_ptr(); // ends copy-on-write sharing
  }
}

Tensor Call::apart_from_self(const Tensor &input) const {
  const bool copies = in_place_ && (input.is_conj() || input.is_neg() ||
                                    tm_may_overlap(View(arguments_[0].toTensor()), View(input)));
  return copies ? contiguous_copy(without_repeats(input)).expand(input.sizes()) : input;
}

Tensor Call::stored_like_self(const Tensor &input) const {
  const Tensor &self = arguments_[0].toTensor();
  const Tensor conjugated = in_place_ && self.is_conj() ? input.conj() : input;
  return apart_from_self(in_place_ && self.is_neg() ? conjugated._neg_view() : conjugated);
}

} // namespace torchmask
