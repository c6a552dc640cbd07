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

// False while the stream of a call that has been set up is being captured.
bool tm_host_may_sync(tm_context *context);

#ifdef __cplusplus
}
#endif

#endif
