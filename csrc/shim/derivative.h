// What an operator tells the generic autograd node. Arguments go by their index in the schema.
#pragma once

#include "../autograd.h"

#include <vector>

namespace torchmask {

// The forward call, as backward sees it.
struct Forward {
  std::vector<IValue> arguments; // a tensor that was not saved is None
  struct Shape {
    c10::SymDimVector sizes;
    at::TensorOptions options;
  };
  std::array<Shape, 3> shapes; // of the first three arguments, where they are tensors
  Tensor result;

  const Tensor &tensor(size_t index) const { return arguments[index].toTensor(); }
};

// Sets of arguments have a bit for each.
struct Derivative {
  unsigned saves;      // tensors that backward reads
  unsigned result_for; // arguments whose gradient reads the result
  unsigned linear_in;  // without `tangent`: the operator itself maps the tangents of these
  // Autograd sums the gradient over broadcast dimensions and casts it to the argument's dtype.
  Tensor (*gradient)(const Forward &forward, const Tensor &grad, size_t argument);
  // An argument with no tangent has an undefined one.
  Tensor (*tangent)(Arguments primals, c10::ArrayRef<Tensor> tangents, const Tensor &result);
};

// Calls an operator of this library through the dispatcher, and returns its first result.
Tensor call_operator(const c10::OperatorHandle &op, torch::jit::Stack arguments);

// Zeros that take no memory.
Tensor zeros_as(c10::SymIntArrayRef sizes, const at::TensorOptions &options);

} // namespace torchmask
