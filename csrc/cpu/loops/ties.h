// The elements that equal an extreme, in loops that the compiler vectorises. Floats of every type
// are compared by their bits.

// NOLINTBEGIN(bugprone-macro-parentheses): an argument is a type
#define DEFINE_TIES(name, type, loose)                                                             \
  TM_INLINE void name(char *restrict out, const char *values, tm_run extreme, int64_t n,           \
                      type infinity) {                                                             \
    const type magnitude = (type)(UINT64_MAX >> (65 - 8 * sizeof(type)));                          \
    const type first = *(const loose *)extreme.data;                                               \
    for (int64_t i = 0; i < n; i++) {                                                              \
      const type x = ((const loose *)values)[i];                                                   \
      const type wanted = extreme.uniform ? first : ((const loose *)extreme.data)[i];              \
      out[i] = (char)((x == wanted) | (((x | wanted) & magnitude) == 0) |                          \
                      ((type)(x & magnitude) > infinity));                                         \
    }                                                                                              \
  }

DEFINE_TIES(ties_2, uint16_t, tm_u16)
DEFINE_TIES(ties_4, uint32_t, tm_u32)
DEFINE_TIES(ties_8, uint64_t, tm_u64)
// NOLINTEND(bugprone-macro-parentheses)

TM_INLINE void ties_with(char *out, const char *values, tm_run extreme, int64_t n, int width,
                         uint64_t infinity) {
  if (width == 2) {
    ties_2(out, values, extreme, n, (uint16_t)infinity);
  } else if (width == 4) {
    ties_4(out, values, extreme, n, (uint32_t)infinity);
  } else {
    ties_8(out, values, extreme, n, infinity);
  }
}

static void ties(char *restrict out, tm_run mask, const char *values, tm_run extreme, int64_t n,
                 int width, uint64_t infinity) {
  if (mask.uniform && !*mask.data) {
    memset(out, 0, (size_t)n);
    return;
  }
  if (extreme.uniform) {
    ties_with(out, values, (tm_run){extreme.data, true}, n, width, infinity);
  } else {
    ties_with(out, values, (tm_run){extreme.data, false}, n, width, infinity);
  }
  for (int64_t i = 0; !mask.uniform && i < n; i++) {
    out[i] = (char)(out[i] & (mask.data[i] != 0));
  }
}
