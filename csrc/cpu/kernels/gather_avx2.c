#include "../kernels.h"

#ifdef __x86_64__
TM_AVX2_BEGIN
#define KERNELS tm_gather_avx2
#include "gather_loops.h"
TM_AVX2_END
#endif
