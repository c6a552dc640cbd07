#include "../kernels.h"

#define KERNELS tm_gather_portable
#include "gather_loops.h"
