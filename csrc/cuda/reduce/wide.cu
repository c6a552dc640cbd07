// The reduction kernels for the wide walk, which serve what the narrow ones cannot.
#include "table.cuh"

template Kernels<WideWalk> kernels_for<WideWalk>(const tm_reduction &plan);
