#include "harness.h"

#include <math.h>
#include <string.h>

int dtype_width(tm_dtype dtype) {
  static const int WIDTHS[] = {
      [TM_BOOL] = 1,     [TM_UINT8] = 1,   [TM_UINT16] = 2,  [TM_UINT32] = 4, [TM_UINT64] = 8,
      [TM_INT8] = 1,     [TM_INT16] = 2,   [TM_INT32] = 4,   [TM_INT64] = 8,  [TM_FLOAT16] = 2,
      [TM_BFLOAT16] = 2, [TM_FLOAT32] = 4, [TM_FLOAT64] = 8,
  };
  return WIDTHS[dtype];
}

bool is_floating(tm_dtype dtype) {
  return dtype == TM_FLOAT16 || dtype == TM_BFLOAT16 || dtype == TM_FLOAT32 || dtype == TM_FLOAT64;
}

static int fraction_bits(tm_dtype half) {
  return half == TM_FLOAT16 ? 10 : 7;
}

static int half_bias(tm_dtype dtype) {
  return dtype == TM_FLOAT16 ? 15 : 127;
}

static double decode_half(int bits, tm_dtype dtype) {
  const int one = 1 << fraction_bits(dtype);
  const int exponent = (bits & 0x7fff) / one;
  const int fraction = bits % one;
  const int unit = -half_bias(dtype) - fraction_bits(dtype);
  double size = exponent ? ldexp(one + fraction, exponent + unit) : ldexp(fraction, 1 + unit);
  if (exponent == 0x7fff / one) {
    size = fraction ? NAN : INFINITY;
  }
  return bits & 0x8000 ? -size : size;
}

static uint16_t encode_half(double value, tm_dtype dtype) {
  const int one = 1 << fraction_bits(dtype);
  const int bias = half_bias(dtype);
  const double size = fabs(value);
  int bits = (2 * bias + 1) * one + (isnan(value) ? 1 : 0);
  if (size < ldexp(1, bias + 1)) {
    const int exponent = size < ldexp(1, 1 - bias) ? 1 - bias : ilogb(size);
    const int units = (int)nearbyint(ldexp(size, fraction_bits(dtype) - exponent));
    bits = (exponent + bias - 1) * one + units;
  }
  return (uint16_t)(bits + (signbit(value) ? 0x8000 : 0));
}

int64_t read_integer(const char *element, tm_dtype dtype) {
  uint64_t bits = 0;
  memcpy(&bits, element, (size_t)dtype_width(dtype));
  if (dtype == TM_BOOL) {
    return bits != 0;
  }
  const bool is_signed = dtype == TM_INT8 || dtype == TM_INT16 || dtype == TM_INT32;
  const uint64_t sign = (uint64_t)is_signed << (8 * dtype_width(dtype) - 1);
  return (int64_t)((bits ^ sign) - sign);
}

void write_integer(char *element, tm_dtype dtype, int64_t value) {
  const int64_t stored = dtype == TM_BOOL ? value != 0 : value;
  memcpy(element, &stored, (size_t)dtype_width(dtype));
}

double read_real(const char *element, tm_dtype dtype) {
  if (dtype == TM_FLOAT64) {
    double value;
    memcpy(&value, element, sizeof value);
    return value;
  }
  if (dtype == TM_FLOAT32) {
    float value;
    memcpy(&value, element, sizeof value);
    return value;
  }
  return is_floating(dtype) ? decode_half((int)read_integer(element, TM_UINT16), dtype)
                            : (double)read_integer(element, dtype);
}

void write_real(char *element, tm_dtype dtype, double value) {
  if (dtype == TM_FLOAT64) {
    memcpy(element, &value, sizeof value);
  } else if (dtype == TM_FLOAT32) {
    const float narrow = (float)value;
    memcpy(element, &narrow, sizeof narrow);
  } else {
    write_integer(element, TM_UINT16, encode_half(value, dtype));
  }
}

double round_to(double value, tm_dtype dtype) {
  char element[sizeof value];
  write_real(element, dtype, value);
  return read_real(element, dtype);
}

void model_real(char *model, const char *result, tm_dtype dtype, double value) {
  if (isnan(value) && isnan(read_real(result, dtype))) {
    memcpy(model, result, (size_t)dtype_width(dtype));
  } else {
    write_real(model, dtype, value);
  }
}
