#include "../../half.h"
#include "../kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

TM_AVX2_BEGIN
#include "avx2.h"

TM_INLINE __m256 load_floats(const char *image, int64_t i, tm_dtype dtype) {
  switch (dtype) {
  case TM_UINT8:
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(load8(image + i)));
  case TM_FLOAT16:
    return _mm256_cvtph_ps(load16(image + 2 * i));
  case TM_BFLOAT16:
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load16(image + 2 * i)), 16));
  default:
    return _mm256_castsi256_ps(load32(image + 4 * i));
  }
}

TM_INLINE __m128i to_bfloat16(__m256 values) {
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i biased = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
  const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
  const __m256i halves =
      _mm256_blendv_epi8(_mm256_srli_epi32(biased, 16), _mm256_set1_epi32(0x7fc0), is_nan);
  return _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
}

TM_INLINE void store_floats(char *out, int64_t i, __m256 values, tm_dtype dtype) {
  if (dtype == TM_FLOAT32) {
    store32(out + 4 * i, _mm256_castps_si256(values));
  } else if (dtype == TM_FLOAT16) {
    store16(out + 2 * i, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  } else {
    store16(out + 2 * i, to_bfloat16(values));
  }
}

TM_INLINE __m256 standardize(__m256 values, __m256 scales, __m256 means, __m256 stds) {
  return _mm256_div_ps(_mm256_sub_ps(_mm256_mul_ps(values, scales), means), stds);
}

TM_INLINE int64_t normalize_vectors(char *out, const char *image, tm_run mean, tm_run std,
                                    double scale, int64_t n, tm_dtype from, tm_dtype to) {
  const __m256 scales = _mm256_set1_ps((float)scale);
  const __m256 first_mean = _mm256_set1_ps(*(const tm_f32 *)mean.data);
  const __m256 first_std = _mm256_set1_ps(*(const tm_f32 *)std.data);
  int64_t i = 0;
  for (; i + 8 <= n; i += 8) {
    const __m256 means = mean.uniform ? first_mean : load_floats(mean.data, i, TM_FLOAT32);
    const __m256 stds = std.uniform ? first_std : load_floats(std.data, i, TM_FLOAT32);
    if (from == TM_UINT8 && to == TM_FLOAT32) { // it waits for little but its stores
      tm_prefetch_ahead(out + 4 * i);
    }
    store_floats(out, i, standardize(load_floats(image, i, from), scales, means, stds), to);
  }
  return i;
}

#define KERNELS tm_normalize_avx2
#include "normalize_loops.h"

// The shuffle overlaps with the division, which a separate gather would not.
TM_INLINE void normalize_channel(char *out, const char *image, int64_t stride, tm_run mean,
                                 tm_run std, double scale, int64_t n, tm_dtype to) {
  const __m256 scales = _mm256_set1_ps((float)scale);
  const __m256 means = _mm256_set1_ps(*(const tm_f32 *)mean.data);
  const __m256 stds = _mm256_set1_ps(*(const tm_f32 *)std.data);
  // The second half is loaded so that it ends with the last of eight pixels.
  const int64_t second = 7 * stride - 15;
  const __m256i pixels =
      _mm256_mullo_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_epi32((int)stride));
  const __m256i starts = _mm256_set_m128i(_mm_set1_epi32((int)second), _mm_setzero_si128());
  const __m256i order = _mm256_or_si256(_mm256_sub_epi32(pixels, starts), _mm256_set1_epi32(~0xff));
  int64_t i = 0;
  for (; i + 8 <= n; i += 8) {
    const char *from = image + i * stride;
    const __m256i bytes = _mm256_set_m128i(load16(from + second), load16(from));
    const __m256 values = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, order));
    if (to == TM_FLOAT32) {
      tm_prefetch_ahead(out + 4 * i);
    }
    store_floats(out, i, standardize(values, scales, means, stds), to);
  }
  for (; i < n; i++) {
    normalize_elements(out + i * (to == TM_FLOAT32 ? 4 : 2), image + i * stride, mean.data, 0,
                       std.data, 0, scale, 0, 1, TM_UINT8, to);
  }
}

void tm_normalize_channel_avx2(char *out, const char *image, int64_t stride, tm_run mean,
                               tm_run std, double scale, int64_t n, tm_dtype to) {
  if (to == TM_FLOAT32) {
    normalize_channel(out, image, stride, mean, std, scale, n, TM_FLOAT32);
  } else if (to == TM_FLOAT16) {
    normalize_channel(out, image, stride, mean, std, scale, n, TM_FLOAT16);
  } else {
    normalize_channel(out, image, stride, mean, std, scale, n, TM_BFLOAT16);
  }
}
TM_AVX2_END
#endif
