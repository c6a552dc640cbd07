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

// Letter by letter, so that printf needs no pointer into a kernel's arguments.
TM_DEVICE void print_name(const Name &name) {
#pragma unroll 1
  for (int i = 0; name.letters[i]; i++) {
    printf("%c", name.letters[i]);
  }
}

TM_DEVICE void check_count(const Name &name, tm_check check, tm_purpose purpose, int64_t count,
                           int64_t offered, int64_t sample = -1) {
  if (!tm_count_fits(check, count, offered)) {
    print_name(name);
    printf(": ");
    if (sample >= 0) {
      printf("in sample %lld, ", static_cast<long long>(sample));
    }
    printf("mask selects %lld %s %lld\n", static_cast<long long>(count), tm_count_wording(purpose),
           static_cast<long long>(offered));
    if (check == TM_CHECK_EXACT) {
      TM_DEVICE_FAIL("mask selects another number than is on offer, and check is exact");
    }
    TM_DEVICE_FAIL("mask selects more than is on offer");
  }
}

#endif
