// Sets a call up on its device, and turns the core's errors into torch's.
#include "call.h"

#include "host.h"

#include <ATen/Parallel.h>
#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <cstdlib>

namespace torchmask {
namespace {

// It follows torch.set_num_threads, and needs no OpenMP in this library.
void on_torch_threads(int64_t parts, tm_range_fn body, void *job) noexcept {
  if (torch_parallel_for(0, parts, 1, body, job) != 0) {
    std::abort(); // only an exception in `body` fails it, and C throws none
  }
}

} // namespace

std::string_view public_name(const c10::OperatorHandle &op) {
  std::string_view name = op.operator_name().name;
  name.remove_prefix(name.find_first_not_of(":_", name.find(':')));
  return name.substr(0, std::min(name.find("_dynamic"), name.find("_indexed")));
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
  if (device_.is_cuda()) {
    public_name(op).copy(name, sizeof name - 1);
    check(tm_host_use_cuda(this, static_cast<unsigned char>(device_.index())));
    device_guard_.reset_device(device_);
  } else if (device_.is_cpu()) {
    parallel_for = on_torch_threads;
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
