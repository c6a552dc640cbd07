// How the core reports an error.
#ifndef TORCHMASK_STATUS_H
#define TORCHMASK_STATUS_H

#include "torchmask.h"

#ifdef __cplusplus
extern "C" {
#endif

// Records the cause of an error in `context->message`.
__attribute__((format(printf, 2, 3))) void tm_explain(tm_context *context, const char *format, ...);

// A macro, so that the analyzer sees which status it gives.
#define tm_fail(context, status, ...) (tm_explain(context, __VA_ARGS__), status)

#define TM_TRY(call)                                                                               \
  do {                                                                                             \
    const tm_status tm_try_status = (call);                                                        \
    if (tm_try_status != TM_OK) {                                                                  \
      return tm_try_status;                                                                        \
    }                                                                                              \
  } while (0)

#ifdef __cplusplus
}
#endif

#endif
