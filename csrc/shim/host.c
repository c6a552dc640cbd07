#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): declares RTLD_DEFAULT

#include "host.h"

#include "../backend.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

// An outgrown workspace stays until its thread ends, since a call further up the stack may have it.
typedef struct workspace {
  struct workspace *outgrown;
  int threads;
  _Alignas(TM_WORKSPACE_ALIGNMENT) char bytes[];
} workspace;

static pthread_key_t workspace_key;

static void free_workspaces(void *newest) {
  for (workspace *own = newest, *next; own; own = next) {
    next = own->outgrown;
    free(own);
  }
}

__attribute__((constructor)) static void create_key(void) {
  if (pthread_key_create(&workspace_key, free_workspaces) != 0) {
    abort();
  }
}

tm_status tm_host_use_cpu(tm_context *context, int threads) {
  workspace *own = pthread_getspecific(workspace_key);
  if (!own || own->threads < threads) {
    workspace *larger = aligned_alloc(TM_WORKSPACE_ALIGNMENT,
                                      sizeof *larger + (size_t)threads * TM_WORKSPACE_BYTES);
    if (!larger || pthread_setspecific(workspace_key, larger) != 0) {
      free(larger);
      return tm_fail(context, TM_CALLBACK_FAILED, "cannot allocate a workspace");
    }
    larger->outgrown = own;
    larger->threads = threads;
    own = larger;
  }
  context->backend = tm_cpu_backend();
  context->threads = threads;
  context->workspace = own->bytes;
  return TM_OK;
}

bool tm_host_may_sync(tm_context *context) {
  return context->backend->begin(context, true) != TM_NEEDS_SYNC;
}

#ifdef TORCHMASK_WITH_CUDA

static int32_t (*get_stream)(int32_t device, void **stream);

// At run time, so that one binary loads under CPU-only and CUDA builds of torch alike.
static void find_get_stream(void) {
  void *library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  *(void **)&get_stream =
      dlsym(library ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream");
}

tm_status tm_host_use_cuda(tm_context *context, int device) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_get_stream);
  context->backend = tm_cuda_backend();
  context->device = device;
  return get_stream && get_stream(device, &context->stream) == 0
             ? TM_OK
             : tm_fail(context, TM_DEVICE_ERROR, "CUDA error: torch gives no current stream");
}

#else

tm_status tm_host_use_cuda(tm_context *context, int device) {
  (void)device;
  return tm_fail(context, TM_DEVICE_ERROR,
                 "torchmask was built without CUDA. Put nvcc on PATH, then rebuild: "
                 "TORCHMASK_CUDA=1 pip install --force-reinstall --no-deps .");
}

#endif
