// The inner loops, one table for each family and instruction set.
//
// A kernel takes any alignment, and touches nothing outside the ranges that it is given.
#ifndef TORCHMASK_CPU_KERNELS_H
#define TORCHMASK_CPU_KERNELS_H

#include "../backend.h"

#include <string.h>

// For code that is specialised by calling it with constants.
#define TM_INLINE static inline __attribute__((always_inline))

// Everything between these two may use AVX2, whatever the compiler's flags.
#ifdef __clang__
#define TM_AVX2_BEGIN                                                                              \
  _Pragma("clang attribute push(__attribute__((target(\"avx2,bmi,popcnt,f16c\"))), \
apply_to = function)")
#define TM_AVX2_END _Pragma("clang attribute pop")
#else
#define TM_AVX2_BEGIN _Pragma("GCC push_options") _Pragma("GCC target(\"avx2,bmi,popcnt,f16c\")")
#define TM_AVX2_END _Pragma("GCC pop_options")
#endif

// Elements at any address, of any declared type.
#define TM_LOOSE __attribute__((aligned(1), may_alias))
typedef uint16_t tm_u16 TM_LOOSE;
typedef uint32_t tm_u32 TM_LOOSE;
typedef uint64_t tm_u64 TM_LOOSE;
typedef int16_t tm_i16 TM_LOOSE;
typedef int32_t tm_i32 TM_LOOSE;
typedef int64_t tm_i64 TM_LOOSE;
typedef float tm_f32 TM_LOOSE;
typedef double tm_f64 TM_LOOSE;

enum { TM_WIDTHS = 5 }; // tables by width are indexed by its logarithm

TM_INLINE int tm_width_index(int64_t width) {
  return __builtin_ctzll((uint64_t)width);
}

TM_INLINE int64_t tm_min(int64_t a, int64_t b) {
  return a < b ? a : b;
}

TM_INLINE int64_t tm_max(int64_t a, int64_t b) {
  return a > b ? a : b;
}

enum { TM_LINE_BYTES = 64, TM_AHEAD_BYTES = 7232 };

// Asks for what a stream will reach on a later page, which the hardware's own prefetcher does not.
// The address may lie past the buffer, since a prefetch never faults.
TM_INLINE void tm_prefetch_ahead(const void *now) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch((const void *)((uintptr_t)now + TM_AHEAD_BYTES));
}

// A copy of a few bytes without a call: two moves that overlap.
TM_INLINE void tm_copy_short(char *to, const char *from, int64_t bytes) {
#define TM_COPY_ENDS(size)                                                                         \
  memcpy(to, from, size);                                                                          \
  memcpy(to + bytes - (size), from + bytes - (size), size)
  if (bytes > 64) {
    memcpy(to, from, (size_t)bytes);
  } else if (bytes > 32) {
    TM_COPY_ENDS(32);
  } else if (bytes >= 16) {
    TM_COPY_ENDS(16);
  } else if (bytes >= 8) {
    TM_COPY_ENDS(8);
  } else if (bytes >= 4) {
    TM_COPY_ENDS(4);
  } else if (bytes >= 2) {
    TM_COPY_ENDS(2);
  } else {
    *to = *from;
  }
#undef TM_COPY_ENDS
}

// Bit i of `bits` stands for element i of `n`, and bits past `n` are clear. Each function returns
// the number of set bits. `room`, which is at least that, is how many packed elements may be
// touched.
typedef struct {
  int64_t (*to_bits)(uint64_t *bits, const uint8_t *mask, int64_t n);
  int64_t (*compress[TM_WIDTHS])(char *packed, const char *spread, const uint64_t *bits, int64_t n,
                                 int64_t room);
  // `base`, which may be `spread`, gives the elements at clear bits.
  int64_t (*expand[TM_WIDTHS])(char *spread, const char *base, const char *packed,
                               const uint64_t *bits, int64_t n, int64_t room);
  // Copies at least 64 bytes, and on the way asks the cache for as many from `later`.
  void (*copy_and_prefetch)(char *to, const char *from, int64_t bytes, const char *later);
} tm_select_kernels;

// An input of an elementwise kernel: `n` elements, or, if uniform, one.
typedef struct {
  const char *data;
  bool uniform;
} tm_run;

typedef void (*tm_blend_fn)(char *out, const uint8_t *mask, tm_run if_set, tm_run if_clear,
                            int64_t n);

typedef struct {
  tm_blend_fn blend[TM_WIDTHS];
  tm_blend_fn blend_to_bool;
  // Fetches only the cache lines of the rarer branch that it needs. `width` is 4 or more, `n` fills
  // whole lines, and the mask and the branches go on for TM_AHEAD_BYTES of data after it.
  void (*blend_sparing)(char *out, const uint8_t *mask, const char *if_set, const char *if_clear,
                        int64_t n, int width, bool mostly_set);
} tm_blend_kernels;

typedef void (*tm_normalize_fn)(char *out, const char *image, tm_run mean, tm_run std, double scale,
                                int64_t n);

// The kernel for a pair of dtypes.
typedef tm_normalize_fn (*tm_normalize_kernels)(tm_dtype image, tm_dtype out);

// Normalizes one channel of `n` uint8 pixels, which lie 3 or 4 bytes apart. `mean` and `std` are
// uniform, and `to` is not float64.
typedef void (*tm_normalize_channel_fn)(char *out, const char *image, int64_t stride, tm_run mean,
                                        tm_run std, double scale, int64_t n, tm_dtype to);

// A rectangle of elements: `rows` of `columns` each, with strides in bytes.
typedef struct {
  const char *data;
  int64_t columns, rows;
  int64_t column_stride, row_stride;
  int width;
} tm_rectangle;

enum { TM_GATHER_SLACK = 32 };

// Makes a rectangle contiguous. It may write TM_GATHER_SLACK bytes past the end.
typedef void (*tm_gather_kernel)(char *to, const tm_rectangle *from);

// The types that reductions compute in.
typedef enum { TM_LANE_FLOAT, TM_LANE_DOUBLE, TM_LANE_INTEGER, TM_LANE_TYPES } tm_lane_type;
typedef enum { TM_FOLD_ADD, TM_FOLD_MAX, TM_FOLD_MIN, TM_FOLDS } tm_fold;

typedef union {
  double real;
  int64_t integer;
} tm_wide;

// A NULL mask keeps every element.
typedef struct {
  // Folds `values` into one.
  tm_wide (*across)(const char *values, const uint8_t *mask, int64_t n);
  // Folds each of `values` into its own lane.
  void (*down)(char *lanes, const char *values, const uint8_t *mask, int64_t n);
  // Sets lanes to the value that changes nothing.
  void (*reset)(char *lanes, int64_t n);
  // Folds lanes into `totals`. A sum of doubles keeps its rounding errors in `errors`.
  void (*flush)(tm_wide *totals, double *errors, const char *lanes, int64_t n);
} tm_fold_kernels;

typedef struct {
  int64_t (*count)(const uint8_t *mask, int64_t n);
  void (*count_down)(uint8_t *counts, const uint8_t *mask, int64_t n);
  // Converts half types to float, and bool and narrow integers to int64.
  void (*widen)(char *to, const char *from, tm_dtype dtype, int64_t n);
  // to += from, in `dtype`.
  void (*add)(char *to, const char *from, tm_dtype dtype, int64_t bytes);
  tm_fold_kernels fold[TM_LANE_TYPES][TM_FOLDS];
} tm_reduce_kernels;

typedef struct {
  const char *name;
  const tm_select_kernels *select;
  const tm_blend_kernels *blend;
  const tm_reduce_kernels *reduce;
  tm_normalize_kernels normalize;
  tm_gather_kernel gather;
  tm_normalize_channel_fn normalize_channel; // if NULL, the pixels are gathered first
} tm_kernel_set;

// The set in use. Valid once the backend's `begin` has succeeded.
extern const tm_kernel_set *tm_kernels;

extern const tm_select_kernels tm_select_portable, tm_select_avx2, tm_select_neon;
extern const tm_blend_kernels tm_blend_portable, tm_blend_avx2, tm_blend_neon;
extern const tm_reduce_kernels tm_reduce_portable, tm_reduce_avx2, tm_reduce_neon;
tm_normalize_fn tm_normalize_portable(tm_dtype image, tm_dtype out);
tm_normalize_fn tm_normalize_avx2(tm_dtype image, tm_dtype out);
void tm_normalize_channel_avx2(char *out, const char *image, int64_t stride, tm_run mean,
                               tm_run std, double scale, int64_t n, tm_dtype to);
void tm_gather_portable(char *to, const tm_rectangle *from);
void tm_gather_avx2(char *to, const tm_rectangle *from);

#endif
