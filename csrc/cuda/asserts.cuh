// Checks on the device, with messages that name the operator.
#ifndef TORCHMASK_CUDA_ASSERTS_CUH
#define TORCHMASK_CUDA_ASSERTS_CUH

#include "device.cuh"

#include <stdio.h>
#include <string.h>

struct Name {
  char letters[sizeof(tm_context::name)];
};

static inline Name name_of(const tm_context *context) {
  Name name;
  memcpy(name.letters, context->name, sizeof name.letters);
  return name;
}

// For one thread of a block. A line takes one printf, since the calls of different blocks mix. This
// copy spares that call a pointer into a kernel's arguments.
TM_DEVICE const char *printable(const Name &name) {
  __shared__ char letters[sizeof name.letters];
#pragma unroll 1
  for (size_t i = 0; i < sizeof letters; i++) {
    letters[i] = name.letters[i];
  }
  return letters;
}

TM_DEVICE void check_count(const Name &name, tm_check check, tm_purpose purpose, long long count,
                           long long offered, long long sample = -1) {
  if (!tm_count_fits(check, count, offered)) {
    const char *wording = tm_count_wording(purpose);
    if (sample >= 0) {
      printf("%s: in sample %lld, mask selects %lld %s %lld\n", printable(name), sample, count,
             wording, offered);
    } else {
      printf("%s: mask selects %lld %s %lld\n", printable(name), count, wording, offered);
    }
    if (check == TM_CHECK_EXACT) {
      TM_DEVICE_FAIL("mask selects another number than is on offer, and check is exact");
    }
    TM_DEVICE_FAIL("mask selects more than is on offer");
  }
}

#endif
