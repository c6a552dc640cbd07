// Stands in for CUDA's header.
#include "simt.h"
