#include "../../half.h"
#include "../kernels.h"

// The element loop does everything, in a form that the compiler vectorises.
#define normalize_vectors(...) 0

#define KERNELS tm_normalize_portable
#include "normalize_loops.h"
