#include "call.h"

#include "shapes.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/stable/c/shim.h>

#include <dlfcn.h>

#include <cstring>

namespace torchmask {
namespace {

// The stable entry point follows torch.set_num_threads and needs no OpenMP in this library.
void on_torch_threads(int64_t parts, tm_range_fn body, void *job) {
  if (torch_parallel_for(0, parts, 1, body, job) != 0) {
    std::terminate(); // only an exception in `body` fails it, and C throws none
  }
}

#ifdef TORCHMASK_WITH_CUDA
// Looked up at run time, so that one binary loads under CPU-only and CUDA builds of torch alike.
void *current_cuda_stream(int device) {
  using Getter = int32_t (*)(int32_t, void **);
  static const auto getter = [] {
    void *library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(
        dlsym(library ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  }();
  void *stream = nullptr;
  TORCH_CHECK(getter && getter(device, &stream) == 0,
              "torchmask: cannot get the current CUDA stream from this build of torch");
  return stream;
}
#endif

// Under torch.ops, TORCH_WARN only prints. The package registers a kernel that raises a
// UserWarning.
void warn(const std::string &message) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("torchmask::_warn", "");
  if (op.hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
    torch::jit::Stack arguments{message};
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

// Goes by halves where torch's own copy would crash: on 16-byte elements that are not aligned.
Tensor contiguous_copy(const Tensor &input) {
  if (input.scalar_type() != at::kComplexDouble) {
    return input.clone(at::MemoryFormat::Contiguous);
  }
  const Tensor parts = at::view_as_real(input.is_conj() ? input.conj() : input);
  const Tensor copy = at::view_as_complex(parts.clone(at::MemoryFormat::Contiguous));
  return input.is_conj() ? copy.conj_physical_() : copy;
}

} // namespace

Tensor contiguous(Tensor input) {
  if (input.is_contiguous()) {
    return input;
  }
  return contiguous_copy(input);
}

std::string_view public_name(const c10::OperatorHandle &op) {
  std::string_view name = op.operator_name().name;
  name.remove_prefix(name.find_first_not_of(":_", name.find(':')));
  return name.substr(0, name.find("_dynamic"));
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
  switch (c10::toRealValueType(dtype)) {
  case at::kBool:
    return TM_BOOL;
  case at::kByte:
    return TM_UINT8;
  case at::kUInt16:
    return TM_UINT16;
  case at::kUInt32:
    return TM_UINT32;
  case at::kUInt64:
    return TM_UINT64;
  case at::kChar:
    return TM_INT8;
  case at::kShort:
    return TM_INT16;
  case at::kInt:
    return TM_INT32;
  case at::kLong:
    return TM_INT64;
  case at::kHalf:
    return TM_FLOAT16;
  case at::kBFloat16:
    return TM_BFLOAT16;
  case at::kFloat:
    return TM_FLOAT32;
  case at::kDouble:
    return TM_FLOAT64;
  default:
    return TM_OPAQUE;
  }
}

tm_view view_of(const Tensor &tensor) {
  // The const pointer leaves a copy-on-write input shared. Call makes a written self its own.
  return {const_cast<void *>(tensor.const_data_ptr()),
          tensor.sizes().data(),
          tensor.strides().data(),
          static_cast<int>(tensor.dim()),
          static_cast<int>(tensor.itemsize()),
          core_dtype(tensor.scalar_type()),
          tensor.is_cpu()};
}

thread_local Workspace::Slots Workspace::spare_;

void *Workspace::take(int threads) {
  std::swap(own_, spare_); // a call made during this one, by a warning's handler, gets its own
  if (own_.count < threads) {
    own_ = {std::unique_ptr<Slot[]>(new Slot[threads]), threads};
  }
  return own_.first.get();
}

Workspace::~Workspace() {
  if (own_.first) {
    spare_ = std::move(own_);
  }
}

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): scratch is written before it is read
Call::Call(const c10::OperatorHandle &op, Arguments arguments)
    : tm_context{}, op_(op), arguments_(arguments), in_place_(op.schema().returns().empty()) {
  for (const IValue &argument : arguments) {
    if (argument.isTensor()) {
      check_strided(op, argument.toTensor());
      device_ = device_.is_cpu() ? argument.toTensor().device() : device_;
    }
  }
  for (size_t i = 0; i < arguments.size() && !is_meta(); i++) {
    check_storage(i);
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
  if (device_.is_cuda()) {
#ifdef TORCHMASK_WITH_CUDA
    device_guard_.reset_device(device_);
    backend = tm_cuda_backend();
    public_name(op).copy(name, sizeof name - 1);
    device = static_cast<unsigned char>(device_.index());
    stream = current_cuda_stream(device);
#else
    TORCH_CHECK(false, *this, "torchmask was built without CUDA. Put nvcc on PATH, then rebuild: ",
                "TORCHMASK_CUDA=1 pip install --no-build-isolation --force-reinstall --no-deps .");
#endif
  } else {
    backend = tm_cpu_backend();
    parallel_for = on_torch_threads;
    threads = at::get_num_threads();
    workspace = workspace_.take(threads);
  }
}

// A storage can be freed or shrunk under its tensors, as FSDP does.
void Call::check_storage(size_t index) const {
  if (!arguments_[index].isTensor()) {
    return;
  }
  const Tensor &tensor = arguments_[index].toTensor();
  if (tensor.is_meta() || tensor.numel() == 0) {
    return;
  }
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
    tm_view layout{};
    layout.sizes = self.sizes().data();
    layout.strides = self.strides().data();
    layout.ndim = static_cast<int>(self.dim());
    overlaps = tm_overlaps_itself(&layout);
  }
  TORCH_CHECK(!overlaps, *this, "cannot write to a tensor whose elements share memory (sizes ",
              self.sym_sizes(), ", strides ", self.sym_strides(), "); clone() it first");
  if (!is_meta()) {
    self.mutable_data_ptr(); // ends copy-on-write sharing
    written_ = view_of(self);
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
  if (!in_place_) {
    return input;
  }
  const tm_view other = view_of(input);
  if (!tm_may_overlap(&written_, &other) && !input.is_conj() && !input.is_neg()) {
    return input;
  }
  return contiguous_copy(without_repeats(input)).expand(input.sizes());
}

Tensor Call::stored_like_self(const Tensor &input) const {
  if (!in_place_) {
    return input;
  }
  const Tensor &self = arguments_[0].toTensor();
  if (!self.is_conj() && !self.is_neg()) {
    return apart_from_self(input);
  }
  const Tensor conjugated = self.is_conj() ? input.conj() : input;
  return apart_from_self(self.is_neg() ? conjugated._neg_view() : conjugated);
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

void Call::allocate_when_counted(Tensor &rows, const Tensor &count, c10::SymIntArrayRef sizes,
                                 at::ScalarType dtype) {
  deferred_ = {&rows, &count, sizes, dtype};
  provide_rows = [](tm_context *context, tm_packed *packed) {
    auto *call = static_cast<Call *>(context);
    return call->without_throwing([&] { call->allocate_rows(*packed); });
  };
}

void Call::allocate_rows(tm_packed &packed) const {
  packed.rows = device_.is_cpu() ? *packed.count : deferred_.count->item<int64_t>();
  c10::SymDimVector sizes(deferred_.sizes.begin(), deferred_.sizes.end());
  sizes[0] = packed.rows;
  *deferred_.rows = allocate(sizes, deferred_.dtype);
  packed.data = deferred_.rows->mutable_data_ptr();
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
