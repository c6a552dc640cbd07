// The instruction sets, and the features of a processor that decide between them.
#ifndef TORCHMASK_CPU_ISA_SETS_H
#define TORCHMASK_CPU_ISA_SETS_H

#include "../kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

// What a processor may have beyond the baseline of its architecture.
enum {
  TM_HAS_AVX2 = 1 << 0,
  TM_HAS_BMI = 1 << 1,
  TM_HAS_F16C = 1 << 2,
  TM_HAS_POPCNT = 1 << 3,
  TM_HAS_FMA = 1 << 4,
  TM_HAS_AVX512 = 1 << 5, // F, BW, DQ and VL, with BMI2
  TM_HAS_VBMI2 = 1 << 6,
  TM_STREAMS_FASTER = 1 << 7, // measured on AMD's processors alone
  TM_AVX2_NEEDS = TM_HAS_AVX2 | TM_HAS_BMI | TM_HAS_POPCNT | TM_HAS_F16C | TM_HAS_FMA,
  TM_AVX512_NEEDS = TM_AVX2_NEEDS | TM_HAS_AVX512,
};

#define TM_AVX2_TARGET "avx2,bmi,popcnt,f16c,fma"
#define TM_AVX512_TARGET TM_AVX2_TARGET ",bmi2,avx512f,avx512bw,avx512dq,avx512vl"

static inline unsigned tm_processor_features(void) {
#ifdef __x86_64__
  unsigned registers[4] = {0}; // clang's builtin does not know F16C
  __get_cpuid(1, &registers[0], &registers[1], &registers[2], &registers[3]);
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("bmi2");
  return (__builtin_cpu_is("amd") ? TM_STREAMS_FASTER : 0) | (has_avx512 ? TM_HAS_AVX512 : 0) |
         (__builtin_cpu_supports("avx512vbmi2") ? TM_HAS_VBMI2 : 0) |
         (__builtin_cpu_supports("avx2") ? TM_HAS_AVX2 : 0) |
         (__builtin_cpu_supports("bmi") ? TM_HAS_BMI : 0) |
         (registers[2] & bit_F16C ? TM_HAS_F16C : 0) |
         (__builtin_cpu_supports("fma") ? TM_HAS_FMA : 0) |
         (__builtin_cpu_supports("popcnt") ? TM_HAS_POPCNT : 0);
#else
  return 0;
#endif
}

typedef struct tm_kernel_set {
  const char *name;
  unsigned needs;
  const struct tm_kernel_set *base; // serves the entries that are NULL here
  tm_kernel_table table;
} tm_kernel_set;

extern const tm_kernel_set tm_portable, tm_avx2, tm_avx512, tm_avx512_vbmi2, tm_neon;

// The fastest comes first.
#if defined(__x86_64__)
#define TM_KERNEL_SETS {&tm_avx512_vbmi2, &tm_avx512, &tm_avx2, &tm_portable}
#elif defined(__aarch64__)
#define TM_KERNEL_SETS {&tm_neon, &tm_portable}
#else
#define TM_KERNEL_SETS {&tm_portable}
#endif

#endif
