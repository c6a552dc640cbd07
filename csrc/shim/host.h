// What a call needs from its process. It uses no header of torch's, so it is linked with the core.
#ifndef TORCHMASK_SHIM_HOST_H
#define TORCHMASK_SHIM_HOST_H

#include "../torchmask.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

// Sets up a CPU call, but for parallel_for. The calling thread keeps the workspace for its later
// calls.
tm_status tm_host_use_cpu(tm_context *context, int threads);

// Sets up a call on torch's current stream of a CUDA device.
tm_status tm_host_use_cuda(tm_context *context, int device);

// False while the stream of a call that has been set up is being captured.
bool tm_host_may_sync(tm_context *context);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
