// The one autograd node, and the kernels that record calls in it.
#include "derivative.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/jit_type.h>
#include <ATen/core/stack.h>
#include <ATen/ops/real.h>
#include <c10/core/DispatchKeySet.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/ScalarType.h>
#include <c10/core/SymInt.h>
#include <c10/core/SymIntArrayRef.h>
#include <c10/util/DimVector.h>
#include <c10/util/Exception.h>
#include <c10/util/SmallVector.h>
#include <c10/util/StringUtil.h>
#include <c10/util/intrusive_ptr.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace torchmask {
namespace {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using autograd::SavedVariable;
using autograd::variable_list;

// The node's outputs, from what it kept. `needed` has an entry for each gradient.
variable_list gradients_of(const Derivative &derivative, const std::vector<Input> &inputs,
                           const std::vector<bool> &needed, const Tensor &grad) {
  variable_list gradients(needed.size());
  for (size_t i = 0; i < needed.size() && grad.defined(); i++) {
    if (needed[i]) {
      const Derivative::Gradient &own = derivative.gradients[i];
      const Tensor gradient = own.formula(grad, inputs);
      const bool real = !c10::isComplexType(inputs[own.index].shape.options.dtype().toScalarType());
      gradients[i] = real && gradient.is_complex() ? at::real(gradient) : gradient;
    }
  }
  return gradients;
}

class Backward final : public autograd::Node {
public:
  Backward(const c10::OperatorHandle &op, const Derivative &derivative, Arguments arguments)
      : name_(public_name(op)), derivative_(derivative), inputs_(arguments.size() + 1) {
    for (const Derivative::Gradient &gradient : derivative.gradients) {
      const Tensor &tensor = arguments[gradient.index].toTensor();
      add_next_edge(autograd::impl::gradient_edge(tensor));
      inputs_[gradient.index].shape.options = tensor.options();
      for (size_t i = 0; tensor.requires_grad() && i < gradient.formula.reads.size(); i++) {
        const Formula::Read &read = gradient.formula.reads[i];
        if (read.index == arguments.size()) {
          reads_result_ = true;
        } else {
          keep(read, arguments[read.index]);
        }
      }
    }
  }

  void save_result(const Tensor &result, bool in_place) {
    if (reads_result_) {
      saved_.emplace_back(inputs_.size() - 1,
                          SavedVariable(result, true, in_place && result.is_view()));
    }
  }

  std::string name() const override { return c10::str("torchmask::", name_, "Backward"); }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (auto &entry : saved_) {
      entry.second.reset_data();
    }
  }

  // For compiled autograd: tensors and sizes are inputs of its graph, and all else is its key.
  void compiled_args(compiled::CompiledNodeArgs &args) const override {
    args.collect(static_cast<uint64_t>(reinterpret_cast<uintptr_t>(&derivative_)));
    for (const Input &input : inputs_) {
      args.collect(input.value, /*nested=*/true);
      args.collect(c10::SymIntArrayRef(input.shape.sizes));
      args.collect(input.shape.options);
    }
    for (const auto &[index, tensor] : saved_) {
      args.collect(tensor, /*is_output=*/index + 1 == inputs_.size());
    }
  }

  variable_list apply_with_saved(const variable_list &grads,
                                 compiled::SwapSavedVariables &swap) override {
    std::vector<Input> inputs = inputs_;
    std::vector<IValue> packed;
    std::vector<at::TypePtr> types;
    std::vector<size_t> places;
    for (Input &input : inputs) {
      swap.before(input.shape.sizes);
      packed.emplace_back(c10::SymIntArrayRef(input.shape.sizes));
      types.push_back(compiled::IValuePacker<std::vector<c10::SymInt>>::packed_type());
      swap.after(input.shape.sizes);
    }
    for (auto &[index, tensor] : saved_) {
      swap.before(tensor);
      packed.emplace_back(tensor.unpack(getptr()));
      types.push_back(at::TensorType::get());
      places.push_back(index);
      swap.after(tensor);
    }
    auto run = [&derivative = derivative_, inputs, places,
                wanted = needed()](const variable_list &given, const std::vector<IValue> &values) {
      std::vector<Input> own = inputs;
      for (size_t i = 0; i < own.size(); i++) {
        own[i].shape.sizes = c10::SymDimVector(c10::SymIntArrayRef(values[i].toSymIntVector()));
      }
      for (size_t i = 0; i < places.size(); i++) {
        own[places[i]].value = values[own.size() + i];
      }
      return gradients_of(derivative, own, wanted, given[0]);
    };
    const auto &compiler = compiled::getPyCompilerInterface();
    const std::string bound =
        compiler->bind_function(swap.get_py_compiler(), c10::str("_torchmask_", name_), run, types,
                                /*is_custom_function=*/true);
    using Metadata = std::vector<std::optional<autograd::InputMetadata>>;
    return compiler->call_function(
        swap.get_py_compiler(), "apply_functional", bound, grads, packed,
        compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges())));
  }

protected:
  variable_list apply(variable_list &&grads) override {
    const std::scoped_lock lock(mutex_);
    std::vector<Input> inputs = inputs_;
    for (size_t i = 0; i < saved_.size() && grads[0].defined(); i++) {
      inputs[saved_[i].first].value = saved_[i].second.unpack(getptr());
    }
    return gradients_of(derivative_, inputs, needed(), grads[0]);
  }

private:
  void keep(const Formula::Read &read, const IValue &argument) {
    const auto is_this = [&](const auto &entry) { return entry.first == read.index; };
    if (!argument.isTensor()) {
      inputs_[read.index].value = argument;
    } else if (read.use == Formula::Use::Shape) {
      inputs_[read.index].shape = shape_of(argument.toTensor());
    } else if (std::none_of(saved_.begin(), saved_.end(), is_this)) {
      saved_.emplace_back(read.index, SavedVariable(argument.toTensor(), /*is_output=*/false));
    }
  }

  std::vector<bool> needed() const {
    std::vector<bool> flags(num_outputs());
    for (size_t i = 0; i < flags.size(); i++) {
      flags[i] = task_should_compute_output(i);
    }
    return flags;
  }

  std::string_view name_;
  const Derivative &derivative_;
  std::vector<Input> inputs_; // only what the formulas read, and no tensor
  c10::SmallVector<std::pair<size_t, SavedVariable>, 1> saved_;
  bool reads_result_ = false;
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

Tensor tangent_of(const Derivative &derivative, const c10::OperatorHandle &functional,
                  Stack arguments, const Tensor &result) {
  std::vector<Input> inputs(arguments.size());
  for (size_t i = 0; i < arguments.size(); i++) {
    if (arguments[i].isTensor()) {
      const Tensor tensor = arguments[i].toTensor();
      inputs[i] = {{}, shape_of(tensor), tensor._fw_grad(0)};
      arguments[i] = inputs[i].tangent.defined() ? tensor._fw_primal(0) : tensor;
    }
    inputs[i].value = arguments[i];
  }
  if (!derivative.tangent.reads.empty()) {
    const Tensor primal = result._fw_grad(0).defined() ? result._fw_primal(0) : result;
    inputs.push_back({primal, {}, {}});
    return derivative.tangent(primal, inputs);
  }
  for (const size_t i : derivative.linear_in) {
    const Input &input = inputs[i];
    arguments[i] = !input.value.isTensor()   ? IValue(0)
                   : input.tangent.defined() ? input.tangent
                                             : input.shape.zeros();
  }
  functional.callBoxed(arguments);
  return arguments[0].toTensor();
}

void run(const c10::OperatorHandle &op, c10::DispatchKeySet keys, Stack *stack) {
  if (op.schema().returns().empty() && keys.has(c10::DispatchKey::ADInplaceOrView)) {
    bump_version(op, keys, stack); // the next key's kernel, without a trip through the dispatcher
    return;
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

} // namespace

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

void differentiate(const Derivative &derivative, const c10::OperatorHandle &functional,
                   const c10::OperatorHandle &op, c10::DispatchKeySet keys, Stack *stack) {
  const Arguments given = torch::jit::last(*stack, op.schema().arguments().size());
  for (const IValue &argument : given) {
    if (argument.isTensor() && argument.toTensor().is_nested()) {
      check_strided(op, argument.toTensor()); // the jagged kind never reaches a device kernel
    }
  }
  bool needs_gradient = false;
  bool needs_tangent = false;
  for (const Derivative::Gradient &gradient : derivative.gradients) {
    const Tensor &tensor = given[gradient.index].toTensor();
    needs_gradient |= tensor.requires_grad() && at::GradMode::is_enabled();
    needs_tangent |= tensor._fw_grad(0).defined();
  }
  if (!needs_gradient && !needs_tangent) {
    run(op, keys, stack);
    return;
  }

  Stack arguments = given.vec();
  const size_t returns = op.schema().returns().size();
  const bool in_place = returns == 0;
  if (in_place) {
    autograd::check_inplace(arguments[0].toTensor(), needs_gradient);
  }
  const decltype(autograd::Edge::function) kind;
  const auto node = needs_gradient ? make_node(kind, op, derivative, arguments) : nullptr;
  run(op, keys, stack);
  const Tensor result = (in_place ? arguments[0] : torch::jit::peek(*stack, 0, returns)).toTensor();
  if (!autograd::isDifferentiableType(result.scalar_type())) {
    return;
  }
  if (node && in_place) {
    autograd::rebase_history(result, node);
  } else if (node) {
    autograd::set_history(result, node);
  }
  if (needs_tangent) {
    const Tensor tangent =
        tangent_of(derivative, functional, std::move(arguments), result).to(result.dtype());
    const Tensor &old = result._fw_grad(0);
    result._set_fw_grad(old.defined() ? old.copy_(tangent) : tangent, 0, in_place);
  }
  if (node) {
    node->save_result(result, in_place);
  }
}

} // namespace torchmask
