// The CPU, CUDA and Meta kernel of each operator. One function serves all three, every overload and
// the in-place form: it checks, allocates, and, unless the call is Meta, runs the C core.
#pragma once

#include "call.h"

namespace torchmask {

struct Result {
  Tensor value;
  Tensor count{}; // of pack and mask_indices
};

using Kernel = Result (*)(Call &);

namespace kernels {

Result masked_select(Call &call);
Result masked_scatter(Call &call);
Result pack(Call &call);
Result unpack(Call &call);
Result mask_indices(Call &call);

Result masked_fill(Call &call);
Result where(Call &call);
Result bool_add(Call &call);
Result bool_mul(Call &call);
Result bool_not(Call &call);
Result normalize(Call &call);

Result masked_reduce(Call &call, tm_reduce_op op);
Result bool_reduce(Call &call, tm_reduce_op op, bool needs_elements);

} // namespace kernels
} // namespace torchmask
