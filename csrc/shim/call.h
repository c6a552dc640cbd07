// One operator call: its arguments as the C core wants them, its memory and its errors.
#pragma once

#include "../torchmask.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>
#include <c10/core/Device.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Scalar.h>
#include <c10/core/ScalarType.h>
#include <c10/core/SymIntArrayRef.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <array>
#include <exception>
#include <ostream>
#include <string_view>
#include <vector>

namespace torchmask {

using at::Tensor;
using c10::IValue;
using Stack = std::vector<IValue>;
using Arguments = c10::ArrayRef<IValue>;

// The name that users know an operator by: `torchmask::_pack_dynamic` is `pack`.
std::string_view public_name(const c10::OperatorHandle &op);

// Refuses sparse, nested, quantized and MKL-DNN tensors.
void check_strided(const c10::OperatorHandle &op, const Tensor &tensor);

tm_dtype core_dtype(at::ScalarType dtype);

// Valid for as long as the tensor is. As a pointer, it lets a call take a temporary.
struct View : tm_view {
  explicit View(const Tensor &tensor);
  explicit View(const tm_view &view) : tm_view(view) {}
  operator const tm_view *() const { return this; }
};

// A contiguous copy, of any alignment.
Tensor contiguous_copy(const Tensor &input);

// One element in host memory.
struct Element {
  alignas(16) std::array<char, 16> bytes{};
};

class Call : public tm_context {
public:
  Call(const c10::OperatorHandle &op, Arguments arguments);

  const IValue &operator[](size_t index) const { return arguments_[index]; }
  bool has(size_t index) const { return index < arguments_.size(); }
  bool in_place() const { return in_place_; }
  bool is_meta() const { return device_.is_meta(); }

  // Starts a message with the operator's name.
  friend std::ostream &operator<<(std::ostream &out, const Call &call) {
    return out << public_name(call.op_) << ": ";
  }

  // A tensor argument on the call's device, or on the CPU if `may_be_on_host`.
  const Tensor &tensor(size_t index, bool may_be_on_host = false) const;
  const Tensor &mask(size_t index, bool may_be_on_host = false) const;
  const Tensor &boolean(size_t index, bool may_be_on_host = false) const;
  Element element(const at::Scalar &number, at::ScalarType dtype) const;

  // In place: `input`, or a copy of it that writing to self cannot change.
  Tensor apart_from_self(const Tensor &input) const;
  // In place: also makes the memory of `input` mean what that of a conjugate or negative self does.
  Tensor stored_like_self(const Tensor &input) const;

  // Empty `strides` mean contiguous.
  Tensor allocate(c10::SymIntArrayRef sizes, at::ScalarType dtype,
                  c10::SymIntArrayRef strides = {}) const;

  // In place: self, to which `mask` must broadcast. Otherwise a contiguous tensor for both.
  Tensor self_or_broadcast(const Tensor &mask) const;

  // Allocates the rows of a selection that has no size, once the core has counted them.
  c10::function_ref<void(tm_packed &)> when_counted;

  void check(tm_status status) const;

private:
  void check_storage(const Tensor &tensor, size_t index) const;
  void prepare_to_write(const Tensor &self);
  void *allocate_scratch(size_t bytes);
  template <typename Body> bool without_throwing(const Body &body) noexcept;

  const c10::OperatorHandle &op_;
  Arguments arguments_;
  bool in_place_;
  at::Device device_ = at::kCPU;
  c10::OptionalDeviceGuard device_guard_;
  std::exception_ptr callback_error_;
  c10::SmallVector<Tensor, 2> scratch_;
  size_t small_scratch_used_ = 0;
  alignas(16) std::array<char, 2048> small_scratch_; // spares small CPU calls an allocation
};

} // namespace torchmask
