// Checks a call's arguments, and hands them out.
#include "call.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DispatchKeySet.h>
#include <c10/core/Layout.h>
#include <c10/core/Scalar.h>
#include <c10/core/ScalarType.h>
#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <cstring>
#include <exception>
#include <string>

namespace torchmask {
namespace {

// Under torch.ops, TORCH_WARN only prints. The package registers a kernel that raises a
// UserWarning.
void warn(const std::string &message) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("torchmask::_warn", "");
  if (op.hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
    Stack arguments{message};
    op.callBoxedForDispatchKey(c10::DispatchKey::CPU, arguments);
  } else {
    TORCH_WARN(message);
  }
}

} // namespace

void check_strided(const c10::OperatorHandle &op, const Tensor &tensor) {
  const char *kind = tensor.is_nested()                ? "nested"
                     : tensor.is_quantized()           ? "quantized"
                     : tensor.is_mkldnn()              ? "MKL-DNN"
                     : tensor.layout() != at::kStrided ? "sparse"
                                                       : nullptr;
  TORCH_CHECK(!kind, public_name(op), ": ", kind,
              " tensors are not supported; convert to a dense, unquantized tensor first");
}

// A storage can be freed or shrunk under its tensors, as FSDP does.
void Call::check_storage(const Tensor &tensor, size_t index) const {
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  const size_t held =
      tensor.has_storage() && tensor.storage().data() ? tensor.storage().nbytes() : 0;
  TORCH_CHECK(held >= needed, *this, "the storage of ", op_.schema().arguments()[index].name(),
              " has ", held, " bytes, but its shape ", tensor.sizes(), " needs ", needed,
              "; it was freed or resized");
}

const Tensor &Call::tensor(size_t index, bool may_be_on_host) const {
  const Tensor &tensor = arguments_[index].toTensor();
  TORCH_CHECK(tensor.device() == device_ || (may_be_on_host && tensor.is_cpu()), *this,
              "expected all tensors on the same device, but ",
              op_.schema().arguments()[index].name(), " is on ", tensor.device(),
              " and another is on ", device_);
  return tensor;
}

const Tensor &Call::mask(size_t index, bool may_be_on_host) const {
  const Tensor &mask = tensor(index, may_be_on_host);
  if (mask.scalar_type() == at::kByte) {
    warn(c10::str(*this, "a uint8 mask is deprecated; convert it with .bool()"));
  } else {
    TORCH_CHECK(mask.scalar_type() == at::kBool, *this, op_.schema().arguments()[index].name(),
                " must be a bool tensor, but its dtype is ", mask.scalar_type(),
                "; convert it with .bool()");
  }
  return mask;
}

const Tensor &Call::boolean(size_t index, bool may_be_on_host) const {
  const Tensor &given = tensor(index, may_be_on_host);
  TORCH_CHECK(given.scalar_type() == at::kBool, *this, "expected a bool tensor, but got dtype ",
              given.scalar_type(), "; convert it with .bool()");
  return given;
}

Element Call::element(const at::Scalar &number, at::ScalarType dtype) const {
  Element element;
  if (number.isSymbolic()) {
    return element; // only while tracing: the real call sees the value
  }
  const auto store = [&](auto value) { std::memcpy(element.bytes.data(), &value, sizeof value); };
  bool fits = true;
  try {
    switch (dtype) {
#define TM_STORE_AS(type, name)                                                                    \
  case at::ScalarType::name:                                                                       \
    store(number.to<type>());                                                                      \
    break;
      AT_FORALL_SCALAR_TYPES_WITH_COMPLEX(TM_STORE_AS)
      TM_STORE_AS(uint16_t, UInt16)
      TM_STORE_AS(uint32_t, UInt32)
      TM_STORE_AS(uint64_t, UInt64)
#undef TM_STORE_AS
    default: // raw bits and packed types hold no number but zero
      fits = !number.toBool();
    }
  } catch (const std::exception &) {
    fits = false;
  }
  TORCH_CHECK(fits, *this, "value ", number, " cannot be converted to type ", dtype,
              " without overflow");
  return element;
}

} // namespace torchmask
