// Allocates a call's results and scratch.
#include "call.h"

#include "shapes.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/ScalarType.h>
#include <c10/core/SymInt.h>
#include <c10/core/SymIntArrayRef.h>
#include <c10/core/TensorOptions.h>
#include <c10/util/Exception.h>

#include <algorithm>

namespace torchmask {

Tensor Call::allocate(c10::SymIntArrayRef sizes, at::ScalarType dtype,
                      c10::SymIntArrayRef strides) const {
  check_size_fits(*this, sizes, c10::elementSize(dtype));
  if (!device_.is_cpu()) {
    const auto options = at::TensorOptions(device_).dtype(dtype);
    return strides.empty() ? at::empty_symint(sizes, options)
                           : at::empty_strided_symint(sizes, strides, options);
  }
  const auto plain = c10::asIntArrayRefUnchecked(sizes);
  Tensor out;
  try {
    out = strides.empty()
              ? at::detail::empty_cpu(plain, dtype)
              : at::detail::empty_strided_cpu(plain, c10::asIntArrayRefUnchecked(strides), dtype);
  } catch (const c10::Error &error) {
    TORCH_CHECK_WITH(OutOfMemoryError, false, *this, "cannot allocate a ", dtype,
                     " tensor of shape ", sizes, ": ", error.what_without_backtrace());
  }
  tm_cpu_prepare_output(out.mutable_data_ptr(), out.nbytes());
  return out;
}

Tensor Call::self_or_broadcast(const Tensor &mask) const {
  const Tensor &self = arguments_[0].toTensor();
  if (in_place_) {
    check_broadcasts_to(*this, mask, self);
    return self;
  }
  return allocate(broadcast(*this, self.sym_sizes(), mask.sym_sizes()), self.scalar_type());
}

void *Call::allocate_scratch(size_t bytes) {
  const size_t start = (small_scratch_used_ + 15) / 16 * 16;
  if (device_.is_cpu() && start + bytes <= small_scratch_.size()) {
    small_scratch_used_ = start + bytes;
    return small_scratch_.data() + start;
  }
  const c10::SymInt length = std::max<int64_t>(static_cast<int64_t>(bytes), 1);
  return scratch_.emplace_back(allocate(length, at::kByte)).mutable_data_ptr();
}

} // namespace torchmask
