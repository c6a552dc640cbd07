// Converts between elements and the type that arithmetic on them uses.
#ifndef TORCHMASK_CUDA_REALS_CUH
#define TORCHMASK_CUDA_REALS_CUH

#include "../half.h"
#include "vec.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

// `Dtype` is floating, TM_UINT8 or TM_UINT16.
template <tm_dtype Dtype>
constexpr int WIDTH_OF = Dtype == TM_FLOAT64   ? 8
                         : Dtype == TM_FLOAT32 ? 4
                         : Dtype == TM_UINT8   ? 1
                                               : 2;

template <tm_dtype Dtype> using Real = std::conditional_t<Dtype == TM_FLOAT64, double, float>;

template <tm_dtype Dtype> TM_DEVICE Real<Dtype> to_real(const Vec &element) {
  if constexpr (Dtype == TM_FLOAT64) {
    return __longlong_as_double(static_cast<int64_t>(bits_of(element)));
  } else if constexpr (Dtype == TM_FLOAT32) {
    return __uint_as_float(element.word[0]);
  } else if constexpr (Dtype == TM_BFLOAT16) {
    return __uint_as_float(element.word[0] << 16);
  } else if constexpr (Dtype == TM_FLOAT16) {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(element.word[0])));
  } else {
    return static_cast<float>(element.word[0]);
  }
}

TM_DEVICE float exp_of(float x) {
  return expf(x);
}

TM_DEVICE double exp_of(double x) {
  return exp(x);
}

// Rounds once, to nearest even.
template <tm_dtype Dtype, class Value> TM_DEVICE Vec from_real(Value value) {
  if constexpr (Dtype == TM_FLOAT64) {
    return from_bits(static_cast<uint64_t>(__double_as_longlong(value)));
  } else if constexpr (Dtype == TM_FLOAT32) {
    return from_bits(__float_as_uint(static_cast<float>(value)));
  } else if constexpr (std::is_same_v<Value, double>) {
    return from_real<Dtype>(tm_narrow_for_half(value));
  } else if constexpr (Dtype == TM_BFLOAT16) {
    return from_bits(__bfloat16_as_ushort(__float2bfloat16_rn(value)));
  } else {
    return from_bits(__half_as_ushort(__float2half_rn(value)));
  }
}

#endif
