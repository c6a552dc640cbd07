#include "call.h"

#include "host.h"
#include "shapes.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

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

std::string_view public_name(const c10::OperatorHandle &op) {
  std::string_view name = op.operator_name().name;
  name.remove_prefix(name.find_first_not_of(":_", name.find(':')));
  return name.substr(0, std::min(name.find("_dynamic"), name.find("_indexed")));
}

void check_strided(const c10::OperatorHandle &op, const Tensor &tensor) {
  const char *kind = tensor.is_nested()                ? "nested"
                     : tensor.is_quantized()           ? "quantized"
                     : tensor.is_mkldnn()              ? "MKL-DNN"
                     : tensor.layout() != at::kStrided ? "sparse"
                                                       : nullptr;
  TORCH_CHECK(!kind, public_name(op), ": ", kind,
              " tensors are not supported; convert to a dense, unquantized tensor first");
}

tm_dtype core_dtype(at::ScalarType dtype) {
  static constexpr auto TABLE = [] {
    const std::pair<at::ScalarType, tm_dtype> known[] = {
        {at::kBool, TM_BOOL},     {at::kByte, TM_UINT8},        {at::kUInt16, TM_UINT16},
        {at::kUInt32, TM_UINT32}, {at::kUInt64, TM_UINT64},     {at::kChar, TM_INT8},
        {at::kShort, TM_INT16},   {at::kInt, TM_INT32},         {at::kLong, TM_INT64},
        {at::kHalf, TM_FLOAT16},  {at::kBFloat16, TM_BFLOAT16}, {at::kFloat, TM_FLOAT32},
        {at::kDouble, TM_FLOAT64}};
    std::array<tm_dtype, c10::NumScalarTypes> table{}; // TM_OPAQUE
    for (const auto &[theirs, ours] : known) {
      table[static_cast<size_t>(theirs)] = ours;
    }
    return table;
  }();
  return TABLE[static_cast<size_t>(c10::toRealValueType(dtype))];
}

// The const pointer leaves a copy-on-write input shared. Call makes a written self its own.
View::View(const Tensor &tensor)
    : tm_view{const_cast<void *>(tensor.const_data_ptr()),
              tensor.sizes().data(),
              tensor.strides().data(),
              static_cast<int>(tensor.dim()),
              static_cast<int>(tensor.itemsize()),
              core_dtype(tensor.scalar_type()),
              tensor.is_cpu()} {}

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): scratch is written before it is read
Call::Call(const c10::OperatorHandle &op, Arguments arguments)
    : tm_context{}, op_(op), arguments_(arguments), in_place_(op.schema().returns().empty()) {
  for (const IValue &argument : arguments) {
    if (argument.isTensor()) {
      check_strided(op, argument.toTensor());
      device_ = device_.is_cpu() ? argument.toTensor().device() : device_;
    }
  }
  if (device_.is_cuda()) {
    public_name(op).copy(name, sizeof name - 1);
    check(tm_host_use_cuda(this, static_cast<unsigned char>(device_.index())));
    device_guard_.reset_device(device_);
  } else if (device_.is_cpu()) {
    check(tm_host_use_cpu(this, at::get_num_threads()));
  }
  for (size_t i = 0; i < arguments.size() && !is_meta(); i++) {
    if (arguments[i].isTensor() && arguments[i].toTensor().numel() > 0) {
      check_storage(arguments[i].toTensor(), i);
    }
  }
  if (in_place_) {
    prepare_to_write(tensor(0));
  }
  scratch = [](tm_context *context, size_t bytes) {
    auto *call = static_cast<Call *>(context);
    void *memory = nullptr;
    call->without_throwing([&] { memory = call->allocate_scratch(bytes); });
    return memory;
  };
  provide_rows = [](tm_context *context, tm_packed *packed) {
    auto *call = static_cast<Call *>(context);
    return call->without_throwing([&] { call->when_counted(*packed); });
  };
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

// An exception must not unwind through C, so it waits here until the core has returned.
template <typename Body> bool Call::without_throwing(const Body &body) noexcept {
  try {
    body();
  } catch (...) {
    callback_error_ = std::current_exception();
  }
  return !callback_error_;
}

void Call::check(tm_status status) const {
  if (callback_error_) {
    std::rethrow_exception(callback_error_);
  }
  TORCH_CHECK_VALUE(status != TM_ZERO_STD, *this, static_cast<const char *>(message));
  TORCH_CHECK(status == TM_OK, *this, static_cast<const char *>(message));
}

} // namespace torchmask
