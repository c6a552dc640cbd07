// The reduction kernels for the narrow walk, which serve nearly every call.
#include "table.cuh"

template Kernels<NarrowWalk> kernels_for<NarrowWalk>(const tm_reduction &plan);
