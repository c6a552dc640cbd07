// float16 and bfloat16 conversions, rounding to nearest even. They have no branches, so that loops
// over them vectorise.
#ifndef TORCHMASK_HALF_H
#define TORCHMASK_HALF_H

#include "backend.h"

#include <string.h>

TM_SHARED uint32_t tm_float_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

TM_SHARED float tm_bits_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

TM_SHARED uint32_t tm_pick32(bool first, uint32_t a, uint32_t b) {
  return b ^ ((a ^ b) & (0U - (uint32_t)first));
}

TM_SHARED float tm_from_bfloat16(uint16_t half) {
  return tm_bits_float((uint32_t)half << 16);
}

TM_SHARED uint16_t tm_to_bfloat16(float value) {
  const uint32_t bits = tm_float_bits(value);
  const uint32_t rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
  return (uint16_t)tm_pick32((bits & 0x7fffffffU) > 0x7f800000U, 0x7fc0U, rounded);
}

TM_SHARED float tm_from_float16(uint16_t half) {
  const uint32_t magnitude = half & 0x7fffU;
  const uint32_t rebias = tm_pick32(magnitude >= 0x7c00U, 224U << 23, 112U << 23);
  const uint32_t subnormal = tm_float_bits((float)(int32_t)magnitude * 0x1p-24F);
  const uint32_t bits = tm_pick32(magnitude < 0x400U, subnormal, (magnitude << 13) + rebias);
  return tm_bits_float(bits | ((uint32_t)(half & 0x8000U) << 16));
}

TM_SHARED uint16_t tm_to_float16(float value) {
  const uint32_t bits = tm_float_bits(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  const uint32_t normal = (magnitude - (112U << 23) + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
  // The spacing of floats next to 0.5 is that of float16 subnormals, so the addition rounds.
  const uint32_t subnormal = tm_float_bits(tm_bits_float(magnitude) + 0.5F) - tm_float_bits(0.5F);
  uint32_t half = tm_pick32(magnitude < (113U << 23), subnormal, normal);
  half = tm_pick32(magnitude >= (143U << 23), 0x7c00U, half);
  half = tm_pick32(magnitude > 0x7f800000U, 0x7e00U | ((magnitude >> 13) & 0x3ffU), half);
  return (uint16_t)(half | ((bits >> 16) & 0x8000U));
}

// Rounds to odd, so that a second rounding to a half type gives what a single one would.
TM_SHARED float tm_narrow_for_half(double value) {
  const float nearest = (float)value;
  const bool away = value > 0 ? (double)nearest > value : (double)nearest < value;
  const bool inexact = (double)nearest < value || (double)nearest > value;
  return tm_bits_float((tm_float_bits(nearest) - (uint32_t)away) | (uint32_t)inexact);
}

// Whether torch's cast of `value` to a floating `dtype`, which goes through float32, gives zero.
TM_SHARED bool tm_rounds_to_zero(double value, tm_dtype dtype) {
  switch (dtype) {
  case TM_FLOAT16:
    return (tm_to_float16((float)value) & 0x7fffU) == 0;
  case TM_BFLOAT16:
    return (tm_to_bfloat16((float)value) & 0x7fffU) == 0;
  case TM_FLOAT32:
    return (float)value == 0;
  default:
    return value == 0;
  }
}

#endif
