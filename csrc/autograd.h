// Derivatives, and the dispatcher kernels that apply them.
#pragma once

#include "shim/call.h"

#include <torch/library.h>

namespace torchmask {

struct Derivative;

namespace derivatives {
extern const Derivative masked_select, masked_scatter, masked_fill, where, pack, unpack, normalize,
    masked_sum, masked_mean, masked_extreme;
} // namespace derivatives

// For the Autograd key. An operator without a derivative passes NULL.
torch::CppFunction autograd_kernel(const Derivative *derivative);

// For the ADInplaceOrView key of an operator that writes to its first argument.
torch::CppFunction version_bump_kernel();

} // namespace torchmask
