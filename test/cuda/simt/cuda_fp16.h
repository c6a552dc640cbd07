// Stands in for CUDA's header. A half is its bits.
#include "../../../csrc/half.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __ushort_as_half(bits) (bits)
#define __half_as_ushort(half) (half)
#define __half2float tm_from_float16
#define __float2half_rn tm_to_float16
// NOLINTEND(bugprone-reserved-identifier)
