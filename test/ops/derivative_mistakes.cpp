// Defines operators through the shim's machinery, rightly and wrongly, for test_derivatives.py.
#include "../../csrc/shim/define.h"

#include <ATen/TensorOperators.h>
#include <torch/library.h>

namespace torchmask {
namespace {

Results weighted(Call &call) {
  return {(call.tensor(1) + call.tensor(2) + call.tensor(3) * call.tensor(4)) * call[0].toDouble()};
}

Tensor scaled(const Tensor &grad, double scale) {
  return grad * scale;
}

Tensor times(const Tensor &grad, const Tensor &other, double scale) {
  return grad * other * scale;
}

Derivative with_gradient_of_d(const char *of, const char *other, const char *scale) {
  return Derivative::linear()
      .gradient("a", {"scale"}, scaled)
      .gradient("b", {"scale"}, scaled)
      .gradient("c", {"d", "scale"}, times)
      .gradient(of, {other, scale}, times);
}

} // namespace

// Returns the error, or an empty string.
extern "C" const char *define_weighted(const char *name, const char *of, const char *other,
                                       const char *scale) {
  static torch::Library library(torch::Library::FRAGMENT, "torchmask", std::nullopt, __FILE__,
                                __LINE__);
  static std::string error;
  try {
    Definer(library).functional({name, "float scale, Tensor a, Tensor b, Tensor c, Tensor d",
                                 weighted, with_gradient_of_d(of, other, scale)});
    error.clear();
  } catch (const c10::Error &refusal) {
    error = refusal.what_without_backtrace();
  }
  return error.c_str();
}

} // namespace torchmask
