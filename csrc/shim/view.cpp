// Tensors and dtypes as the C core sees them.
#include "call.h"

#include <c10/core/ScalarType.h>

#include <array>
#include <utility>

namespace torchmask {

tm_dtype core_dtype(at::ScalarType dtype) {
  static constexpr auto TABLE = [] {
    const std::pair<at::ScalarType, tm_dtype> known[] = {
        {at::kBool, TM_BOOL},     {at::kByte, TM_UINT8},        {at::kUInt16, TM_UINT16},
        {at::kUInt32, TM_UINT32}, {at::kUInt64, TM_UINT64},     {at::kChar, TM_INT8},
        {at::kShort, TM_INT16},   {at::kInt, TM_INT32},         {at::kLong, TM_INT64},
        {at::kHalf, TM_FLOAT16},  {at::kBFloat16, TM_BFLOAT16}, {at::kFloat, TM_FLOAT32},
        {at::kDouble, TM_FLOAT64}};
    std::array<tm_dtype, c10::NumScalarTypes> table{}; // TM_OPAQUE
    for (const auto &[theirs, ours] : known) {
      table[static_cast<size_t>(theirs)] = ours;
    }
    return table;
  }();
  return TABLE[static_cast<size_t>(c10::toRealValueType(dtype))];
}

// The const pointer leaves a copy-on-write input shared. Call makes a written self its own.
View::View(const Tensor &tensor)
    : tm_view{const_cast<void *>(tensor.const_data_ptr()),
              tensor.sizes().data(),
              tensor.strides().data(),
              static_cast<int>(tensor.dim()),
              static_cast<int>(tensor.itemsize()),
              core_dtype(tensor.scalar_type()),
              tensor.is_cpu()} {}

} // namespace torchmask
