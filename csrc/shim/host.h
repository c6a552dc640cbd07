// What a call needs from its process, where no torch header is needed to get it.
#ifndef TORCHMASK_SHIM_HOST_H
#define TORCHMASK_SHIM_HOST_H

#include "../torchmask.h"

#ifdef __cplusplus
extern "C" {
#endif

// Sets up a CPU call. The calling thread keeps the workspace for its later calls.
tm_status tm_host_use_cpu(tm_context *context, int threads);

// Sets up a call on torch's current stream of a CUDA device.
tm_status tm_host_use_cuda(tm_context *context, int device);

#ifdef __cplusplus
}
#endif

#endif
