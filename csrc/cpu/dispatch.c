// The CPU backend's table, and the choice of a kernel set on first use.
#include "cpu.h"
#include "kernels/shuffles.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

// The fastest comes first.
static const tm_kernel_set KERNEL_SETS[] = {
#if defined(__x86_64__)
    {"avx2", &tm_select_avx2, &tm_blend_avx2, &tm_reduce_avx2, tm_normalize_avx2, tm_gather_avx2,
     tm_normalize_channel_avx2},
#elif defined(__aarch64__)
    // NEON is the baseline here, so the compiler already vectorises normalize and gather.
    {"neon", &tm_select_neon, &tm_blend_neon, &tm_reduce_neon, tm_normalize_portable,
     tm_gather_portable, NULL},
#endif
    {"portable", &tm_select_portable, &tm_blend_portable, &tm_reduce_portable,
     tm_normalize_portable, tm_gather_portable, NULL},
};
enum { KERNEL_SET_COUNT = sizeof KERNEL_SETS / sizeof *KERNEL_SETS };

const tm_kernel_set *tm_kernels;
static char refused_name[32];

// The index of the fastest set that this processor runs.
static int first_usable(void) {
#ifdef __x86_64__
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return !(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
           __builtin_cpu_supports("popcnt"));
#else
  return 0;
#endif
}

static void choose_kernels(void) {
  tm_build_shuffles();
  const char *wanted = getenv("TORCHMASK_CPU");
  for (int i = first_usable(); i < KERNEL_SET_COUNT; i++) {
    if (!wanted || !*wanted || strcmp(wanted, KERNEL_SETS[i].name) == 0) {
      tm_kernels = &KERNEL_SETS[i];
      return;
    }
  }
  (void)snprintf(refused_name, sizeof refused_name, "%s", wanted ? wanted : "");
}

const char *tm_cpu_kernel_set(tm_context *context) {
  static pthread_once_t chosen = PTHREAD_ONCE_INIT;
  pthread_once(&chosen, choose_kernels);
  if (tm_kernels) {
    return tm_kernels->name;
  }
  const bool has_vector_set = first_usable() < KERNEL_SET_COUNT - 1;
  tm_explain(context, "TORCHMASK_CPU is \"%s\", but this processor runs %s%sportable", refused_name,
             has_vector_set ? KERNEL_SETS[0].name : "", has_vector_set ? " or " : "");
  return NULL;
}

static tm_status begin(tm_context *context, bool will_sync) {
  (void)will_sync;
  return tm_cpu_kernel_set(context) ? TM_OK : TM_BAD_ARGUMENT;
}

const tm_backend *tm_cpu_backend(void) {
  static const tm_backend backend = {
      .synchronous = true,
      .begin = begin,
      .check_mask = tm_cpu_check_mask,
      .scan = tm_cpu_scan,
      .compress = tm_cpu_compress,
      .expand = tm_cpu_expand,
      .blend = tm_cpu_blend,
      .normalize = tm_cpu_normalize,
      .reduce = tm_cpu_reduce,
  };
  return &backend;
}
