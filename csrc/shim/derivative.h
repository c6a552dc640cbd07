// How an operator states its derivative.
//
// A formula is a function, with a name from the schema, or "result", for each parameter after the
// first. The type of a parameter says what is kept for it. A wrong number of names fails to
// compile; a wrong name or type, or a tensor with no gradient, fails when the library loads.
#pragma once

#include "call.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/jit_type.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DispatchKeySet.h>
#include <c10/core/ScalarType.h>
#include <c10/core/TensorOptions.h>
#include <c10/util/DimVector.h>

#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

namespace torchmask {

// A tensor that is not kept, but for its sizes and options.
struct Shape {
  c10::SymDimVector sizes;
  at::TensorOptions options;

  Tensor zeros() const { return at::zeros({}, options).expand_symint(sizes); }
};

inline Shape shape_of(const Tensor &tensor) {
  return {c10::SymDimVector(tensor.sym_sizes()), tensor.options()};
}

// A mask as bool. It needs no gradient.
struct Mask : Tensor {
  Mask(Tensor tensor) : Tensor(std::move(tensor)) {}
};

// The tangent of an argument, undefined if it has none.
struct Tangent : Tensor {};

// One argument of the forward call, or its result.
struct Input {
  IValue value;
  Shape shape;
  Tensor tangent;
};

class Formula {
public:
  enum class Use { Value, Mask, Shape, Tangent };
  struct Read {
    const char *name;
    Use use;
    c10::TypeKind kind;
    size_t index = 0; // in the schema, where the result comes after the arguments
  };

  Formula() = default;

  template <size_t Count, typename... Parameters>
  Formula(const char *const (&names)[Count], Tensor (*function)(const Tensor &, Parameters...)) {
    static_assert(Count == sizeof...(Parameters), "name each parameter after the first");
    take<std::decay_t<Parameters>...>(names, function, std::make_index_sequence<Count>());
  }

  Tensor operator()(const Tensor &first, const std::vector<Input> &inputs) const {
    return run_(first, reads.data(), inputs.data());
  }

  std::vector<Read> reads;

private:
  template <typename... Types, typename Function, size_t... I>
  void take(const char *const *names, Function function, std::index_sequence<I...> /*each*/) {
    reads = {read_of<Types>(names[I])...};
    run_ = [function](const Tensor &first, const Read *read, const Input *inputs) {
      return function(first, get<Types>(inputs[read[I].index])...);
    };
  }

  template <typename T> static Read read_of(const char *name) {
    if constexpr (std::is_same_v<T, Mask> || std::is_same_v<T, Shape>) {
      return {name, std::is_same_v<T, Mask> ? Use::Mask : Use::Shape, c10::TypeKind::TensorType};
    } else if constexpr (std::is_same_v<T, Tangent> || std::is_same_v<T, IValue>) {
      return {name, std::is_same_v<T, IValue> ? Use::Value : Use::Tangent, c10::TypeKind::AnyType};
    } else {
      return {name, Use::Value, c10::getTypePtrCopy<T>()->kind()};
    }
  }

  template <typename T> static T get(const Input &input) {
    if constexpr (std::is_same_v<T, Mask>) { // forward has warned of a uint8 one, and checked it
      const Tensor &mask = input.value.toTensor();
      return mask.scalar_type() == at::kBool ? mask : mask.to(at::kBool);
    } else if constexpr (std::is_same_v<T, Shape>) {
      return input.shape;
    } else if constexpr (std::is_same_v<T, Tangent>) {
      return {input.tangent};
    } else {
      return input.value.to<T>();
    }
  }

  std::function<Tensor(const Tensor &, const Read *, const Input *)> run_;
};

class Derivative {
public:
  // For an operator whose results are not differentiable.
  static Derivative none() { return {}; }
  // The operator itself maps tangents, with 0 for `numbers` and for any number that has a gradient.
  static Derivative linear(std::vector<const char *> numbers = {}) {
    return {{}, std::move(numbers)};
  }
  // The first parameter of the formula is the result.
  static Derivative with_tangent(Formula formula) { return {std::move(formula), {}}; }

  // The first parameter is the gradient of the result. Autograd sums what the function returns over
  // broadcast dimensions, and casts it. Where an overload takes no tensor for `of`, it is left out.
  template <size_t Count, typename Function>
  Derivative &gradient(const char *of, const char *const (&names)[Count], Function function) {
    gradients.push_back({of, {names, function}});
    return *this;
  }

  // For a tensor that is no mask, and yet has no gradient.
  Derivative &constant(const char *name) {
    constants_.push_back(name);
    return *this;
  }

  // Checks every name against `schema`, and finds its place there.
  void bind(const c10::FunctionSchema &schema);

  struct Gradient {
    const char *of;
    Formula formula;
    size_t index = 0;
  };
  std::vector<Gradient> gradients;
  Formula tangent; // reads nothing if the operator is linear
  std::vector<size_t> linear_in;

private:
  Derivative(Formula tangent = {}, std::vector<const char *> numbers = {})
      : tangent(std::move(tangent)), numbers_(std::move(numbers)) {}

  std::vector<const char *> numbers_, constants_;
};

// The kernel of the Autograd key. `functional` is `op`, or its out-of-place form.
void differentiate(const Derivative &derivative, const c10::OperatorHandle &functional,
                   const c10::OperatorHandle &op, c10::DispatchKeySet keys, Stack *stack);

// The kernel of the ADInplaceOrView key, for an operator that writes to its first argument.
void bump_version(const c10::OperatorHandle &op, c10::DispatchKeySet keys, Stack *stack);

} // namespace torchmask
