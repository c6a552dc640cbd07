// The work on a chunk of logits, for linear_cross_entropy. It takes care of the derivative itself.
#include "families.h"

#include <c10/core/ScalarType.h>
#include <c10/util/Exception.h>

namespace torchmask {
namespace {

Results cross_entropy_of_rows(Call &call) {
  const Tensor &logits = call.tensor(0);
  TORCH_CHECK(logits.dim() == 2 && logits.is_floating_point() && logits.is_contiguous() &&
                  !logits.is_neg(),
              call, "needs a contiguous matrix of floating logits");
  const at::ScalarType wide = at_least_float32(logits.scalar_type());
  const auto vector_at = [&](size_t index, int64_t dim, at::ScalarType dtype) -> const char * {
    if (call[index].isNone()) {
      return nullptr;
    }
    const Tensor &given = call.tensor(index);
    TORCH_CHECK(given.dim() == 1 && given.sym_size(0) == logits.sym_size(dim) &&
                    given.scalar_type() == dtype && given.is_contiguous(),
                call, "argument ", index, " must be a contiguous vector of ", logits.sym_size(dim),
                " elements of ", dtype);
    return call.is_meta() ? nullptr : static_cast<const char *>(given.const_data_ptr());
  };
  tm_cross_entropy plan{};
  plan.targets = vector_at(1, 0, at::kLong);
  plan.shares = vector_at(2, 0, wide);
  plan.weights = vector_at(3, 1, wide);
  const Tensor losses = call.allocate({logits.sym_size(0)}, wide);
  if (!call.is_meta()) {
    plan.logits = static_cast<char *>(logits.mutable_data_ptr());
    plan.losses = static_cast<char *>(losses.mutable_data_ptr());
    plan.rows = logits.size(0);
    plan.classes = logits.size(1);
    plan.dtype = core_dtype(logits.scalar_type());
    plan.smoothing = call[4].toDouble();
    plan.scale = call[5].toDouble();
    plan.softcap = call[6].toDouble();
    call.check(tm_cross_entropy_of_rows(&call, &plan));
  }
  return {losses};
}

} // namespace

void define_cross_entropy(const Definer &define) {
  define.without_autograd({"_cross_entropy_of_rows_",
                           "Tensor(a!) self, Tensor target, Tensor? shares, Tensor? weight, "
                           "float smoothing, float scale, float softcap",
                           cross_entropy_of_rows, Derivative::none()});
}

} // namespace torchmask
