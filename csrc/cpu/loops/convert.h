// Converts between dtypes, and adds in any, in loops that the compiler vectorises.

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types

#define WIDEN(to_type, from_type, convert)                                                         \
  for (; i < n; i++) {                                                                             \
    ((to_type *)to)[i] = convert(((const from_type *)from)[i]);                                    \
  }                                                                                                \
  break

static void widen(char *restrict to, const char *restrict from, tm_dtype dtype, int64_t n) {
  int64_t i = 0;
  switch (dtype) {
  case TM_FLOAT16:
    i = widen_float16(to, from, n);
    WIDEN(tm_f32, tm_u16, tm_from_float16);
  case TM_BFLOAT16:
    WIDEN(tm_f32, tm_u16, tm_from_bfloat16);
  case TM_BOOL:
    WIDEN(tm_i64, uint8_t, (bool));
  case TM_UINT8:
    WIDEN(tm_i64, uint8_t, (int64_t));
  case TM_UINT16:
    WIDEN(tm_i64, tm_u16, (int64_t));
  case TM_UINT32:
    WIDEN(tm_i64, tm_u32, (int64_t));
  case TM_INT8:
    WIDEN(tm_i64, int8_t, (int64_t));
  case TM_INT16:
    WIDEN(tm_i64, tm_i16, (int64_t));
  default:
    WIDEN(tm_i64, tm_i32, (int64_t));
  }
}

static void widen_to_double(char *restrict to, const char *restrict from, tm_dtype dtype,
                            int64_t n) {
  int64_t i = 0;
  switch (dtype) {
  case TM_FLOAT16:
    WIDEN(tm_f64, tm_u16, tm_from_float16);
  case TM_BFLOAT16:
    WIDEN(tm_f64, tm_u16, tm_from_bfloat16);
  case TM_FLOAT32:
    WIDEN(tm_f64, tm_f32, (double));
  default:
    WIDEN(tm_f64, tm_i64, (double));
  }
}

#define NARROW(to_type, from_type, converted)                                                      \
  for (; i < n; i++) {                                                                             \
    const from_type value = ((const from_type *)from)[i];                                          \
    ((to_type *)to)[i] = (converted);                                                              \
  }

static void narrow(char *restrict to, const char *restrict from, tm_dtype dtype, tm_lane_type type,
                   int64_t n) {
  int64_t i = 0;
#ifdef CONVERTS_FLOATS
  for (; type == TM_LANE_FLOAT && i + VECTOR_BYTES / 4 <= n; i += VECTOR_BYTES / 4) {
    store_floats(to, i, load_floats(from, i, TM_FLOAT32), dtype);
  }
#endif
  if (dtype == TM_FLOAT32) {
    NARROW(tm_f32, tm_f64, (float)value)
  } else if (type == TM_LANE_DOUBLE) {
    NARROW(tm_u16, tm_f64,
           dtype == TM_FLOAT16 ? tm_to_float16(tm_narrow_for_half(value))
                               : tm_to_bfloat16(tm_narrow_for_half(value)))
  } else if (dtype == TM_FLOAT16) {
    NARROW(tm_u16, tm_f32, tm_to_float16(value))
  } else {
    NARROW(tm_u16, tm_f32, tm_to_bfloat16(value))
  }
}

#define ADD(type, sum)                                                                             \
  for (int64_t i = 0; i < length / (int64_t)sizeof(type); i++) {                                   \
    const type a = ((const type *)to)[i];                                                          \
    const type b = ((const type *)from)[i];                                                        \
    ((type *)to)[i] = (type)(sum);                                                                 \
  }                                                                                                \
  break

static void add(char *restrict to, const char *restrict from, tm_dtype dtype, int64_t length) {
  switch (dtype) {
  case TM_BOOL:
    ADD(uint8_t, (a | b) != 0);
  case TM_UINT8:
  case TM_INT8:
    ADD(uint8_t, a + b);
  case TM_UINT16:
  case TM_INT16:
    ADD(tm_u16, a + b);
  case TM_UINT32:
  case TM_INT32:
    ADD(tm_u32, a + b);
  case TM_FLOAT16:
    ADD(tm_u16, tm_to_float16(tm_from_float16(a) + tm_from_float16(b)));
  case TM_BFLOAT16:
    ADD(tm_u16, tm_to_bfloat16(tm_from_bfloat16(a) + tm_from_bfloat16(b)));
  case TM_FLOAT32:
    ADD(tm_f32, a + b);
  case TM_FLOAT64:
    ADD(tm_f64, a + b);
  default:
    ADD(tm_u64, a + b);
  }
}

// NOLINTEND(bugprone-macro-parentheses)
