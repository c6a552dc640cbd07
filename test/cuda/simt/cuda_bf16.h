// Stands in for CUDA's header. A bfloat16 is its bits.
#include "../../../csrc/half.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __bfloat16_as_ushort(half) (half)
#define __float2bfloat16_rn tm_to_bfloat16
// NOLINTEND(bugprone-reserved-identifier)
