// normalize.
#include "families.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/List.h>
#include <c10/core/DispatchKeySet.h>
#include <c10/core/MemoryFormat.h>
#include <c10/core/ScalarType.h>
#include <c10/core/SymBool.h>
#include <c10/core/SymInt.h>
#include <c10/util/DimVector.h>
#include <c10/util/Exception.h>
#include <c10/util/SmallVector.h>
#include <c10/util/accumulate.h>

#include <string>

namespace torchmask {
namespace {

// The mean or the std of normalize, as contiguous values of the type that it computes in.
class ChannelValues {
public:
  ChannelValues(const Call &call, size_t index, const c10::SymInt &channels, at::ScalarType compute)
      : call_(call), compute_(compute) {
    const char *name = index == 1 ? "mean" : "std";
    c10::SymInt length = 0;
    if (call[index].isTensor()) {
      tensor_ = call.tensor(index, /*may_be_on_host=*/true);
      TORCH_CHECK(!tensor_.is_complex(), call, name, " must be real, but has dtype ",
                  tensor_.scalar_type());
      length = tensor_.dim() == 0 ? 1 : tensor_.sym_size(0);
      TORCH_CHECK(tensor_.dim() <= 1 || same_sizes(tensor_.sym_sizes().slice(1), {1, 1}), call,
                  name, " must have shape [C] or [C, 1, 1], but has ", tensor_.sym_sizes());
    } else {
      for (const IValue &value : call[index].toListRef()) {
        doubles_.push_back(value.toDouble());
        floats_.push_back(static_cast<float>(value.toDouble()));
      }
      length = static_cast<int64_t>(doubles_.size());
    }
    TORCH_CHECK(TORCH_GUARD_OR_FALSE(length.sym_eq(1)) || same_sizes(length, channels), call, name,
                " has ", length, " values, but the image has ", channels, " channels");
  }

  View view() {
    const void *data = compute_ == at::kDouble ? static_cast<void *>(doubles_.data())
                                               : static_cast<void *>(floats_.data());
    length_ = static_cast<int64_t>(doubles_.size());
    if (tensor_.defined()) {
      tensor_ = call_.apart_from_self(tensor_).to(compute_).contiguous();
      data = tensor_.const_data_ptr();
      length_ = tensor_.numel();
    }
    const auto width = static_cast<int>(c10::elementSize(compute_));
    const bool on_host = !tensor_.defined() || tensor_.is_cpu();
    return View(
        {const_cast<void *>(data), &length_, &stride_, 1, width, core_dtype(compute_), on_host});
  }

private:
  const Call &call_;
  at::ScalarType compute_;
  Tensor tensor_;
  c10::SmallVector<double, 4> doubles_;
  c10::SmallVector<float, 4> floats_;
  int64_t length_ = 0;
  int64_t stride_ = 1;
};

bool is_plain_float(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf ||
         dtype == at::kBFloat16;
}

Sizes image_strides(const Call &call, const Tensor &image, const IValue &requested) {
  const auto format = requested.toOptional<at::MemoryFormat>().value_or(at::MemoryFormat::Preserve);
  if (format == at::MemoryFormat::Preserve) {
    return strides_like(image.sym_sizes(), image);
  }
  if (format == at::MemoryFormat::Contiguous) {
    return {};
  }
  TORCH_CHECK(format == at::MemoryFormat::ChannelsLast, call,
              "memory_format must be contiguous_format, channels_last or preserve_format");
  const int64_t channel = image.dim() - 3;
  c10::DimVector order{channel, channel + 2, channel + 1};
  for (int64_t d = channel - 1; d >= 0; d--) {
    order.push_back(d);
  }
  return strides_in_order(image.sym_sizes(), order);
}

Results normalize(Call &call) {
  const Tensor &image = call.tensor(0);
  const at::ScalarType from = image.scalar_type();
  const at::ScalarType to = call.in_place() || call[4].isNone() ? from : call[4].toScalarType();
  const bool is_pixels = from == at::kByte || from == at::kUInt16;
  TORCH_CHECK_TYPE(is_plain_float(from) || is_pixels, call,
                   "the image should be a float tensor, or uint8 or uint16 with a dtype, but is ",
                   from);
  TORCH_CHECK_TYPE(is_plain_float(to), call, "the result should be a float tensor, but would be ",
                   to, is_pixels ? "; a uint8 or uint16 image needs dtype=, out of place" : "");
  TORCH_CHECK_VALUE(image.dim() >= 3, call, "expected an image of shape [..., C, H, W], but got ",
                    image.sym_sizes());
  const at::ScalarType compute =
      from == at::kDouble || to == at::kDouble ? at::kDouble : at::kFloat;
  ChannelValues mean(call, 1, image.sym_size(-3), compute);
  ChannelValues std(call, 2, image.sym_size(-3), compute);
  // A negative view cannot be computed in the form that it is stored in.
  const bool direct = call.in_place() && !image.is_neg();
  const Tensor out =
      direct ? image
             : call.allocate(image.sym_sizes(), to,
                             image_strides(call, image, call.in_place() ? IValue() : call[5]));
  if (call.is_meta()) {
    // While tracing, the error is left to the compiled graph, which raises it as a ValueError.
    if (!call[2].isTensor() && !image.key_set().has(c10::DispatchKey::Python)) {
      call.check(tm_check_std(&call, std.view(), core_dtype(to)));
    }
    return {out};
  }
  const Tensor source = image.is_neg() ? out.copy_(image) : image;
  call.check(
      tm_normalize(&call, View(out), View(source), mean.view(), std.view(), call[3].toDouble()));
  if (call.in_place() && !direct) {
    image.copy_(out);
  }
  return {out};
}

Defined by_lists, by_tensor_std;

// `values * scale / std`, with the std along the channels.
Tensor divide(const Tensor &values, const IValue &std, double scale, at::ScalarType dtype) {
  return (std.isTensor() ? by_tensor_std : by_lists)(
      {values, c10::List<double>({0.0}), std, scale, dtype, IValue()});
}

at::ScalarType wider(const Tensor &grad, const Shape &argument) {
  return c10::promoteTypes(grad.scalar_type(), argument.options.dtype().toScalarType());
}

Tensor image_gradient(const Tensor &grad, const Shape &image, const IValue &std, double scale) {
  return divide(grad, std, scale, wider(grad, image));
}

Tensor by_channel(const Tensor &terms, const Shape &statistic) {
  return terms.sum_to_size_symint({c10::multiply_integers(statistic.sizes), 1, 1})
      .reshape_symint(statistic.sizes)
      .to(statistic.options.device());
}

Tensor mean_gradient(const Tensor &grad, const Shape &mean, const IValue &std) {
  return by_channel(divide(grad, std, -1.0, at_least_float32(wider(grad, mean))), mean);
}

Tensor std_gradient(const Tensor &grad, const Shape &shape, const IValue &std,
                    const Tensor &result) {
  return by_channel(divide(grad, std, -1.0, at_least_float32(wider(grad, shape))) * result, shape);
}

Tensor tangent(const Tensor &result, const Tangent &of_image, const Tangent &of_mean,
               const Tangent &of_std, const IValue &std, double scale) {
  const auto wide = result.options().dtype(at_least_float32(result.scalar_type()));
  Tensor sum = of_image.defined() ? of_image.to(wide) * scale
                                  : Shape{Sizes(result.sym_sizes()), wide}.zeros();
  if (of_mean.defined()) {
    sum = sum - of_mean.to(wide).reshape({-1, 1, 1});
  }
  if (of_std.defined()) {
    // In place, `result` is about to change its tangent, so autograd must not save it.
    sum = sum - result.to(wide, false, true) * of_std.to(wide).reshape({-1, 1, 1});
  }
  return divide(sum, std, 1.0, result.scalar_type());
}

} // namespace

void define_normalize(const Definer &define) {
  auto derivative = Derivative::with_tangent({{"tensor", "mean", "std", "std", "scale"}, tangent});
  derivative.gradient("tensor", {"tensor", "std", "scale"}, image_gradient);
  derivative.gradient("mean", {"mean", "std"}, mean_gradient);
  derivative.gradient("std", {"std", "std", "result"}, std_gradient);
  const auto overload = [&](const char *name, const std::string &statistics) {
    return define.in_place_too(
        {name, "Tensor tensor, " + statistics + ", *, float scale=1.0", normalize, derivative},
        ", ScalarType? dtype=None, MemoryFormat? memory_format=None");
  };
  // Overloads are tried in order, and a tensor would pass for a list, so lists come last.
  overload("normalize.Tensor", "Tensor mean, Tensor std");
  overload("normalize.TensorMean", "Tensor mean, float[] std");
  by_tensor_std = overload("normalize.TensorStd", "float[] mean, Tensor std");
  by_lists = overload("normalize", "float[] mean, float[] std");
}

} // namespace torchmask
