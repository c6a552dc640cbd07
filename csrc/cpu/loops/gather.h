// Gathers a rectangle, in loops that the compiler vectorises for the instruction set of the file
// that includes this one.

#define DEFINE_CHANNEL_LOOPS(type)                                                                 \
  /* Planes into pixels. */                                                                        \
  TM_INLINE void interleave_##type(char *restrict to, const char *restrict from, int64_t plane,    \
                                   int64_t pixels, int channels) {                                 \
    for (int64_t i = 0; i < pixels; i++) {                                                         \
      for (int c = 0; c < channels; c++) {                                                         \
        ((type *)to)[i * channels + c] = ((const type *)(from + c * plane))[i];                    \
      }                                                                                            \
    }                                                                                              \
  }                                                                                                \
  /* The first `planes` channels of pixels into planes. */                                         \
  TM_INLINE void deinterleave_##type(char *restrict to, const char *restrict from, int64_t pixels, \
                                     int channels, int planes) {                                   \
    for (int64_t i = 0; i < pixels; i++) {                                                         \
      for (int c = 0; c < planes; c++) {                                                           \
        ((type *)to)[c * pixels + i] = ((const type *)from)[i * channels + c];                     \
      }                                                                                            \
    }                                                                                              \
  }

// NOLINTBEGIN(bugprone-macro-parentheses)
DEFINE_CHANNEL_LOOPS(uint8_t)
DEFINE_CHANNEL_LOOPS(tm_u16)
DEFINE_CHANNEL_LOOPS(tm_u32)
// NOLINTEND(bugprone-macro-parentheses)

#define CALL_FOR_WIDTH(loop, width, ...)                                                           \
  ((width) == 1   ? loop##_uint8_t(__VA_ARGS__)                                                    \
   : (width) == 2 ? loop##_tm_u16(__VA_ARGS__)                                                     \
                  : loop##_tm_u32(__VA_ARGS__))

// The layouts of images, and of rows of a few elements. Returns whether `from` has one.
TM_INLINE bool gather_channels(char *to, const tm_rectangle *from, int width, int channels) {
  const bool pixels_in_columns = from->column_stride == (int64_t)channels * width;
  if (from->row_stride == width && from->columns == channels && from->column_stride == 0) {
    CALL_FOR_WIDTH(interleave, width, to, from->data, 0, from->rows, channels);
  } else if (from->row_stride == width && from->columns == channels) {
    CALL_FOR_WIDTH(interleave, width, to, from->data, from->column_stride, from->rows, channels);
  } else if (pixels_in_columns && from->row_stride == width && from->rows == channels) {
    CALL_FOR_WIDTH(deinterleave, width, to, from->data, from->columns, channels, channels);
  } else if (pixels_in_columns && from->rows == 1) {
    CALL_FOR_WIDTH(deinterleave, width, to, from->data, from->columns, channels, 1);
  } else {
    return false;
  }
  return true;
}

// Each row is one element, repeated. The last store of a row runs into the next, or the slack.
TM_INLINE void gather_repeats(char *to, tm_rectangle from, int width) {
  const int64_t row_bytes = from.columns * width;
  for (int64_t row = 0; row < from.rows; row++, to += row_bytes) {
    char copies[TM_MAX_WIDTH];
    for (int at = 0; at < TM_MAX_WIDTH; at += width) {
      memcpy(copies + at, from.data + row * from.row_stride, (size_t)width);
    }
    for (int64_t at = 0; at < row_bytes; at += TM_MAX_WIDTH) {
      memcpy(to + at, copies, TM_MAX_WIDTH);
    }
  }
}

TM_INLINE void copy_strided(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                            int64_t n, int width) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < n; i++) {
    memcpy(to + i * to_stride, from + i * from_stride, (size_t)width);
  }
}

typedef uint8_t line __attribute__((vector_size(16), aligned(1), may_alias));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (line){__VA_ARGS__})
#endif

// Takes elements from `a` and `b` in turn, starting at byte `half`.
#define ZIP_INDEX(i, w, half) ((i) / (w) % 2 * 16 + (half) + (i) / (2 * (w)) * (w) + (i) % (w))
#define ZIP_4(i, w, half)                                                                          \
  ZIP_INDEX(i, w, half), ZIP_INDEX((i) + 1, w, half), ZIP_INDEX((i) + 2, w, half),                 \
      ZIP_INDEX((i) + 3, w, half)
#define ZIP(a, b, w, half)                                                                         \
  SHUFFLE(a, b, ZIP_4(0, w, half), ZIP_4(4, w, half), ZIP_4(8, w, half), ZIP_4(12, w, half))
#define ZIP_ANY(a, b, width, half)                                                                 \
  ((width) == 1   ? ZIP(a, b, 1, half)                                                             \
   : (width) == 2 ? ZIP(a, b, 2, half)                                                             \
   : (width) == 4 ? ZIP(a, b, 4, half)                                                             \
                  : ZIP(a, b, 8, half))

// Transposes a square of 16 bytes a side. Zipping its two halves log2(side) times does that.
TM_INLINE void transpose_square(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                                int width) {
  const int side = 16 / width;
  line lines[16];
#pragma GCC unroll 16
  for (int i = 0; i < side; i++) {
    lines[i] = *(const line *)(from + i * from_stride);
  }
#pragma GCC unroll 4
  for (int round = 0; round < tm_width_index(side); round++) {
    line zipped[16];
#pragma GCC unroll 8
    for (int i = 0; i < side / 2; i++) {
      zipped[2 * i] = ZIP_ANY(lines[i], lines[i + side / 2], width, 0);
      zipped[2 * i + 1] = ZIP_ANY(lines[i], lines[i + side / 2], width, 8);
    }
#pragma GCC unroll 16
    for (int i = 0; i < side; i++) {
      lines[i] = zipped[i];
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < side; i++) {
    *(line *)(to + i * to_stride) = lines[i];
  }
}

// Columns are contiguous, and there is a square's worth both ways. The last squares overlap.
TM_INLINE void transpose(char *to, tm_rectangle from, int width) {
  const int side = 16 / width;
  for (int64_t next_column = 0; next_column < from.columns; next_column += side) {
    const int64_t column = tm_min(next_column, from.columns - side);
    for (int64_t next_row = 0; next_row < from.rows; next_row += side) {
      const int64_t row = tm_min(next_row, from.rows - side);
      transpose_square(to + (row * from.columns + column) * width, from.columns * width,
                       from.data + column * from.column_stride + row * width, from.column_stride,
                       width);
    }
  }
}

TM_INLINE void gather_distinct_rows(char *to, tm_rectangle from, int width) {
  const int64_t row_bytes = from.columns * width;
  if (from.column_stride == width) {
    for (int64_t row = 0; row < from.rows; row++) {
      tm_copy_short(to + row * row_bytes, from.data + row * from.row_stride, row_bytes);
    }
    return;
  }
  if (width <= 4 && (gather_channels(to, &from, width, 2) || gather_channels(to, &from, width, 3) ||
                     gather_channels(to, &from, width, 4))) {
    return;
  }
  if (from.column_stride == 0) {
    gather_repeats(to, from, width);
  } else if (from.row_stride == width && tm_min(from.rows, from.columns) * width >= 16) {
    transpose(to, from, width);
  } else if (from.rows >= 8 && (from.row_stride < from.column_stride || from.columns < 8)) {
    for (int64_t column = 0; column < from.columns; column++) {
      copy_strided(to + column * width, row_bytes, from.data + column * from.column_stride,
                   from.row_stride, from.rows, width);
    }
  } else {
    for (int64_t row = 0; row < from.rows; row++) {
      copy_strided(to + row * row_bytes, width, from.data + row * from.row_stride,
                   from.column_stride, from.columns, width);
    }
  }
}

TM_INLINE void gather_as(char *to, tm_rectangle from, int width) {
  const int64_t bytes = from.rows * from.columns * width;
  from.rows = from.row_stride == 0 ? 1 : from.rows;
  gather_distinct_rows(to, from, width);
  for (int64_t done = from.rows * from.columns * width; done < bytes; done *= 2) {
    memcpy(to + done, to, (size_t)tm_min(done, bytes - done));
  }
}

static void gather(char *to, const tm_rectangle *from) {
  switch (from->width) {
  case 1:
    gather_as(to, *from, 1);
    break;
  case 2:
    gather_as(to, *from, 2);
    break;
  case 4:
    gather_as(to, *from, 4);
    break;
  case 8:
    gather_as(to, *from, 8);
    break;
  default:
    gather_as(to, *from, TM_MAX_WIDTH);
  }
}
