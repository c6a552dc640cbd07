// The one autograd node, and the kernels that record calls in it.
#include "derivative.h"

#include <ATen/ops/real.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

namespace torchmask {
namespace {

namespace autograd = torch::autograd;
using torch::jit::Stack;

constexpr size_t kMaxTensors = 3; // every schema has its tensors first

bool has(unsigned set, size_t index) {
  return (set >> index & 1U) != 0;
}

class Backward final : public autograd::Node {
public:
  Backward(const c10::OperatorHandle &op, const Derivative &derivative, Arguments arguments)
      : op_(op), derivative_(derivative) {
    forward_.arguments = arguments.vec();
    for (size_t i = 0; i < std::min(kMaxTensors, arguments.size()); i++) {
      if (!arguments[i].isTensor()) {
        add_next_edge({});
        continue;
      }
      const Tensor &tensor = arguments[i].toTensor();
      add_next_edge(autograd::impl::gradient_edge(tensor));
      forward_.shapes[i] = {c10::SymDimVector(tensor.sym_sizes()), tensor.options()};
      forward_.arguments[i] = IValue();
      needs_result_ |= has(derivative.result_for, i) && tensor.requires_grad();
      if (has(derivative.saves, i)) {
        saved_[i] = autograd::SavedVariable(tensor, /*is_output=*/false);
        is_saved_ |= 1U << i;
      }
    }
  }

  void save_result(const Tensor &result, bool in_place) {
    if (needs_result_) {
      result_ = autograd::SavedVariable(result, /*is_output=*/true, in_place && result.is_view());
    }
  }

  std::string name() const override {
    return c10::str("torchmask::", public_name(op_), "Backward");
  }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (autograd::SavedVariable &saved : saved_) {
      saved.reset_data();
    }
    result_.reset_data();
  }

protected:
  autograd::variable_list apply(autograd::variable_list &&grads) override {
    const std::scoped_lock lock(mutex_);
    autograd::variable_list gradients(num_outputs());
    if (!grads[0].defined()) {
      return gradients;
    }
    Forward forward = forward_;
    for (size_t i = 0; i < kMaxTensors; i++) {
      if (has(is_saved_, i)) {
        const Tensor saved = saved_[i].unpack();
        // Forward has already warned of a uint8 mask and checked it.
        const bool is_byte_mask =
            saved.scalar_type() == at::kByte && !has(derivative_.result_for, i);
        forward.arguments[i] = is_byte_mask ? saved.to(at::kBool) : saved;
      }
    }
    if (needs_result_) {
      forward.result = result_.unpack(getptr());
    }
    for (size_t i = 0; i < gradients.size(); i++) {
      if (task_should_compute_output(i)) {
        const Tensor gradient = derivative_.gradient(forward, grads[0], i);
        const bool real = !c10::isComplexType(forward.shapes[i].options.dtype().toScalarType());
        gradients[i] = real && gradient.is_complex() ? at::real(gradient) : gradient;
      }
    }
    return gradients;
  }

private:
  c10::OperatorHandle op_;
  const Derivative &derivative_;
  Forward forward_;
  std::array<autograd::SavedVariable, kMaxTensors> saved_;
  autograd::SavedVariable result_;
  unsigned is_saved_ = 0;
  bool needs_result_ = false;
};

// torch holds nodes by shared_ptr in older versions, and by intrusive_ptr in newer ones. The
// unqualified deleteNode, which only the older have, frees a long chain without recursion.
template <typename Base, typename... Args>
std::shared_ptr<Backward> make_node(const std::shared_ptr<Base> & /*kind*/, const Args &...args) {
  return {new Backward(args...), [](Base *node) { deleteNode(node); }};
}

template <typename Base, typename... Args>
auto make_node(const c10::intrusive_ptr<Base> & /*kind*/, const Args &...args) {
  return c10::make_intrusive<std::conditional_t<true, Backward, Base>>(args...);
}

// The out-of-place form of `op`, with the defaults of any further arguments added to `arguments`.
c10::OperatorHandle functional_form(const c10::OperatorHandle &op, Stack &arguments) {
  std::string name(public_name(op));
  if (name.back() != '_') {
    return op;
  }
  name.pop_back();
  const auto functional = c10::Dispatcher::singleton().findSchemaOrThrow(
      ("torchmask::" + name).c_str(), op.operator_name().overload_name.c_str());
  arguments.resize(functional.schema().arguments().size());
  return functional;
}

Tensor tangent_of_result(const c10::OperatorHandle &op, const Derivative &derivative,
                         Stack arguments, const Tensor &result) {
  std::array<Tensor, kMaxTensors> tangents;
  for (size_t i = 0; i < std::min(kMaxTensors, arguments.size()); i++) {
    if (arguments[i].isTensor() && arguments[i].toTensor()._fw_grad(0).defined()) {
      tangents[i] = arguments[i].toTensor()._fw_grad(0);
      arguments[i] = arguments[i].toTensor()._fw_primal(0);
    }
  }
  const c10::OperatorHandle functional = functional_form(op, arguments);
  if (derivative.tangent) {
    return derivative.tangent(arguments, tangents,
                              result._fw_grad(0).defined() ? result._fw_primal(0) : result);
  }
  for (size_t i = 0; i < arguments.size(); i++) {
    if (!has(derivative.linear_in, i)) {
      continue;
    }
    if (!arguments[i].isTensor()) {
      arguments[i] = 0;
    } else if (tangents[i].defined()) {
      arguments[i] = tangents[i];
    } else {
      const Tensor &primal = arguments[i].toTensor();
      arguments[i] = zeros_as(primal.sym_sizes(), primal.options());
    }
  }
  return call_operator(functional, std::move(arguments));
}

void bump_version(const c10::OperatorHandle &op, c10::DispatchKeySet keys, Stack *stack) {
  const Tensor self = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  // The bump would refuse this too, but only after the write.
  TORCH_CHECK(!self.is_inference() || c10::InferenceMode::is_enabled(), public_name(op),
              ": cannot update an inference tensor in place outside InferenceMode");
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
  autograd::increment_version(self);
}

class Record final : public c10::OperatorKernel {
public:
  explicit Record(const Derivative *derivative) : derivative_(derivative) {}

  void operator()(const c10::OperatorHandle &op, c10::DispatchKeySet keys, Stack *stack) const {
    const Arguments given = torch::jit::last(*stack, op.schema().arguments().size());
    bool needs_gradient = false;
    bool needs_tangent = false;
    for (const IValue &argument : given) {
      if (argument.isTensor()) {
        const Tensor &tensor = argument.toTensor();
        if (tensor.is_nested()) {
          check_strided(op, tensor); // the jagged kind never reaches a device kernel
        }
        needs_gradient |= tensor.requires_grad();
        needs_tangent |= tensor._fw_grad(0).defined();
      }
    }
    needs_gradient &= at::GradMode::is_enabled();
    if (derivative_ && (needs_gradient || needs_tangent)) {
      differentiate(op, keys, stack, given.vec(), needs_gradient, needs_tangent);
    } else {
      run(op, keys, stack);
    }
  }

private:
  static void run(const c10::OperatorHandle &op, c10::DispatchKeySet keys, Stack *stack) {
    if (op.schema().returns().empty() && keys.has(c10::DispatchKey::ADInplaceOrView)) {
      bump_version(op, keys, stack); // the next key's kernel, without a trip through the dispatcher
      return;
    }
    const at::AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }

  void differentiate(const c10::OperatorHandle &op, c10::DispatchKeySet keys, Stack *stack,
                     Stack arguments, bool needs_gradient, bool needs_tangent) const {
    const size_t returns = op.schema().returns().size();
    const bool in_place = returns == 0;
    if (in_place) {
      autograd::check_inplace(arguments[0].toTensor(), needs_gradient);
    }
    const decltype(autograd::Edge::function) kind;
    decltype(make_node(kind, op, *derivative_, arguments)) node;
    if (needs_gradient) {
      node = make_node(kind, op, *derivative_, arguments);
    }
    run(op, keys, stack);
    const Tensor result =
        (in_place ? arguments[0] : torch::jit::peek(*stack, 0, returns)).toTensor();
    if (!autograd::isDifferentiableType(result.scalar_type())) {
      return;
    }
    if (needs_gradient && in_place) {
      autograd::rebase_history(result, node);
    } else if (needs_gradient) {
      autograd::set_history(result, node);
    }
    if (needs_tangent) {
      const Tensor tangent =
          tangent_of_result(op, *derivative_, std::move(arguments), result).to(result.dtype());
      const Tensor &old = result._fw_grad(0);
      result._set_fw_grad(old.defined() ? old.copy_(tangent) : tangent, 0, in_place);
    }
    if (needs_gradient) {
      node->save_result(result, in_place);
    }
  }

  const Derivative *derivative_;
};

} // namespace

Tensor call_operator(const c10::OperatorHandle &op, Stack arguments) {
  op.callBoxed(arguments);
  return std::move(arguments[0]).toTensor();
}

Tensor zeros_as(c10::SymIntArrayRef sizes, const at::TensorOptions &options) {
  return at::zeros({}, options).expand_symint(sizes);
}

torch::CppFunction autograd_kernel(const Derivative *derivative) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Record>(derivative));
}

torch::CppFunction version_bump_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<bump_version>();
}

} // namespace torchmask
