// masked_select, pack, mask_indices, masked_scatter and unpack.
#include "harness.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

// A selection from `shape`, whose leading dimensions form `positions`.
typedef struct {
  extents shape, positions;
  int64_t row_length;
  int width;
  tensor *mask;

  int64_t count;
  tm_packed packed;
  tensor *rows, *reported;
} selection;

static selection by_elements(const scenario *given) {
  const extents mask_shape = given->plain ? given->shape : broadcastable(&given->shape);
  return (selection){.shape = given->shape,
                     .positions = given->shape,
                     .row_length = 1,
                     .width = given->width,
                     .mask = new_mask(&mask_shape, input_layout(given))};
}

static selection by_rows(const scenario *given) {
  selection made = {.shape = given->shape, .positions = given->shape, .row_length = 1};
  while (made.positions.ndim > 0 && !one_in(made.positions.ndim == 1 ? 1 + one_in(8) : 4)) {
    made.row_length *= made.positions.size[--made.positions.ndim];
  }
  made.width = given->width;
  made.mask = new_mask(&made.positions, input_layout(given));
  return made;
}

static bool is_set(const selection *of, int64_t position) {
  return *actual(of->mask, &of->positions, position) != 0;
}

// Chooses the check, and a number of rows that passes or fails it.
static void offer_rows(selection *to, bool as_needed) {
  static const tm_check CHECKS[] = {TM_CHECK_AT_MOST, TM_CHECK_AT_MOST, TM_CHECK_EXACT,
                                    TM_CHECK_NONE, TM_CHECK_NONE};
  for (int64_t position = 0; position < numel(&to->positions); position++) {
    to->count += is_set(to, position);
  }
  to->packed.check = PICK(CHECKS);
  if (as_needed || one_in(2)) {
    to->reported = new_array(2, TM_INT64, sizeof(int64_t));
    to->reported->view.data = to->reported->memory; // a count is always aligned
    to->packed.count = to->reported->view.data;
  }
  if (as_needed) {
    to->packed.rows = TM_ROWS_AS_NEEDED;
    provided_row_length = to->row_length;
    provided_width = to->width;
    return;
  }
  const int64_t fewer = one_in(2) ? below(to->count + 1) : to->count - (to->count > 0);
  const int64_t more = to->count + 1 + below(one_in(2) ? 3 : 1 + 5000 / (to->row_length + 1));
  const bool seldom = one_in(8);
  to->packed.rows = to->count;
  if (to->packed.check == TM_CHECK_NONE ? one_in(2) : seldom && one_in(2)) {
    to->packed.rows = fewer;
  } else if (to->packed.check == TM_CHECK_EXACT ? seldom : one_in(2)) {
    to->packed.rows = more;
  }
  to->rows = new_array(to->packed.rows * to->row_length, TM_OPAQUE, to->width);
  to->packed.data = to->rows->view.data;
}

static void check_scratch(const selection *of) {
  int64_t distinct = 1;
  for (int d = 0; d < of->mask->shape.ndim; d++) {
    distinct *= of->mask->strides[d] == 0 ? 1 : of->mask->shape.size[d];
  }
  EXPECT((int64_t)scratch_bytes <= distinct / 8 + numel(&of->shape) / 128 + 256);
}

// Checks the status and the count, and returns whether the call was to succeed.
static bool conclude(selection *of, const char *wording, tm_status status) {
  const int64_t spare = of->packed.rows - of->count;
  if (of->packed.check != TM_CHECK_NONE &&
      (spare < 0 || (spare > 0 && of->packed.check == TM_CHECK_EXACT))) {
    char cause[120];
    (void)snprintf(cause, sizeof cause, "operator: mask selects %" PRId64 " %s %" PRId64, of->count,
                   wording, of->packed.rows);
    // Only a device assert has the name, which the shim adds to other errors.
    end_call(status, TM_BAD_COUNT, target_assertion() ? cause : strstr(cause, "mask selects"));
    return false;
  }
  SUCCEEDS(status);
  check_scratch(of);
  if (of->reported) {
    write_integer(of->reported->model, TM_INT64, of->count);
  }
  if (!of->rows) {
    EXPECT(provided_rows != NULL && of->packed.rows == of->count);
    of->rows = provided_rows;
  }
  return true;
}

static char *packed_element(const selection *of, int64_t index) {
  return modelled(of->rows, &of->rows->shape, index);
}

// A NULL `self` selects positions.
static void model_compress(const selection *of, const tensor *self, const void *fill) {
  const int64_t room = numel(&of->rows->shape);
  int64_t next = 0;
  for (int64_t i = 0, end = numel(&of->shape); i < end && next < room; i++) {
    if (is_set(of, i / of->row_length)) {
      const void *from = self ? (const void *)modelled(self, &of->shape, i) : &i;
      memcpy(packed_element(of, next++), from, (size_t)of->width);
    }
  }
  for (; next < room; next++) {
    memcpy(packed_element(of, next), fill, (size_t)of->width);
  }
}

static void model_sum(char *model, const char *result, const char *addend, const tm_view *of) {
  const tm_dtype dtype = of->dtype;
  for (int at = 0; at < of->width; at += dtype_width(dtype)) {
    if (is_floating(dtype)) {
      model_real(model + at, result + at, dtype,
                 read_real(model + at, dtype) + read_real(addend + at, dtype));
    } else {
      const uint64_t sum =
          (uint64_t)read_integer(model, dtype) + (uint64_t)read_integer(addend, dtype);
      write_integer(model, dtype, (int64_t)sum);
    }
  }
}

static void model_expand(const selection *of, const tensor *out, const tensor *self,
                         bool accumulate) {
  const int64_t offered = numel(&of->rows->shape);
  int64_t next = 0;
  for (int64_t i = 0, end = numel(&of->shape); i < end; i++) {
    char *model = modelled(out, &of->shape, i);
    memmove(model, modelled(self, &of->shape, i), (size_t)of->width);
    if (next == offered || !is_set(of, i / of->row_length)) {
      continue;
    }
    const char *from = packed_element(of, next++);
    if (accumulate) {
      model_sum(model, actual(out, &of->shape, i), from, &out->view);
    } else {
      memcpy(model, from, (size_t)of->width);
    }
  }
}

void check_masked_select(const scenario *given) {
  static const char ZERO[16];
  selection chosen = by_elements(given);
  extents self_shape = given->shape;
  const int lead = self_shape.ndim - chosen.mask->shape.ndim;
  for (int d = lead; d < self_shape.ndim; d++) {
    if (!given->plain && chosen.mask->shape.size[d - lead] == self_shape.size[d] && one_in(8)) {
      self_shape.size[d] = 1;
    }
  }
  const tensor *self = new_tensor(&self_shape, TM_OPAQUE, given->width, input_layout(given));
  offer_rows(&chosen, one_in(2));
  if (conclude(&chosen, "elements, but the output has",
               tm_masked_select(begin_call(), &chosen.packed, &self->view, &chosen.mask->view))) {
    model_compress(&chosen, self, ZERO);
  }
}

static void pack_rows(const scenario *given, selection chosen) {
  const tensor *self = new_tensor(&given->shape, TM_OPAQUE, given->width, input_layout(given));
  const void *fill = new_host_tensor(&(extents){0}, TM_OPAQUE, given->width)->view.data;
  offer_rows(&chosen, one_in(4));
  if (conclude(&chosen, "rows, but size is",
               tm_pack(begin_call(), &chosen.packed, &self->view, &chosen.mask->view, fill))) {
    model_compress(&chosen, self, fill);
  }
}

void check_pack(const scenario *given) {
  pack_rows(given, by_rows(given));
}

void check_mask_indices(const scenario *given) {
  selection chosen = {.shape = given->shape,
                      .positions = given->shape,
                      .row_length = 1,
                      .width = sizeof(int64_t),
                      .mask = new_mask(&given->shape, input_layout(given))};
  const int64_t fill = (int64_t)random_bits();
  offer_rows(&chosen, one_in(4));
  if (conclude(&chosen, "positions, but size is",
               tm_mask_indices(begin_call(), &chosen.packed, &chosen.mask->view, fill))) {
    model_compress(&chosen, NULL, &fill);
  }
}

// Makes `out`, and returns `self`: the same tensor, one repeated element, or any other layout.
static tensor *new_destination(const scenario *given, tm_dtype dtype, tensor **out) {
  const bool in_place = one_in(2);
  const layout kind = in_place && input_layout(given) != CONTIGUOUS ? DISJOINT : CONTIGUOUS;
  *out = new_tensor(&given->shape, dtype, given->width, kind);
  if (in_place) {
    return *out;
  }
  tensor *self = new_tensor(&given->shape, dtype, given->width, input_layout(given));
  if (one_in(3)) {
    memset(self->strides, 0, sizeof self->strides);
  }
  return self;
}

void check_masked_scatter(const scenario *given) {
  selection chosen = by_elements(given);
  tensor *out;
  const tensor *self = new_destination(given, TM_OPAQUE, &out);
  if (self != out && !given->plain && numel(&given->shape) > 0 && one_in(4)) {
    const extents smaller = broadcastable(&given->shape);
    self = new_tensor(&smaller, TM_OPAQUE, given->width, input_layout(given));
  }
  offer_rows(&chosen, false);
  if (conclude(&chosen, "elements, but source has",
               tm_masked_scatter(begin_call(), &out->view, &self->view, &chosen.mask->view,
                                 &chosen.packed))) {
    model_expand(&chosen, out, self, false);
  }
}

// A real or a complex dtype whose elements have `width` bytes.
static tm_dtype summable_dtype(int width) {
  for (;;) {
    const tm_dtype dtype = (tm_dtype)(TM_BOOL + below(TM_FLOAT64));
    const bool complex_parts = is_floating(dtype) && dtype != TM_BFLOAT16;
    if (dtype_width(dtype) == width || (complex_parts && 2 * dtype_width(dtype) == width)) {
      return dtype;
    }
  }
}

static void unpack_rows(const scenario *given, selection chosen, bool accumulate) {
  tensor *out;
  const tensor *self =
      new_destination(given, accumulate ? summable_dtype(given->width) : TM_OPAQUE, &out);
  offer_rows(&chosen, false);
  if (conclude(&chosen, "rows, but rows has",
               tm_unpack(begin_call(), &out->view, &self->view, &chosen.mask->view, &chosen.packed,
                         accumulate))) {
    model_expand(&chosen, out, self, accumulate);
  }
}

void check_unpack(const scenario *given) {
  const selection chosen = by_rows(given);
  unpack_rows(given, chosen, one_in(2));
}

// The density changes along the mask, so that one call takes every way of moving a block.
static selection with_changing_density(const scenario *given) {
  static const int64_t IN_1000[] = {0, 2, 15, 40, 300, 500, 500, 900, 990, 1000};
  selection made = {.shape = given->shape,
                    .positions = {1, {given->shape.size[0]}},
                    .row_length = given->shape.size[1],
                    .width = given->width};
  made.mask = new_tensor(&made.positions, TM_BOOL, 1, CONTIGUOUS);
  const int64_t stretch = one_in(2) ? 1024 : 700;
  for (int64_t i = 0, density = 0; i < given->shape.size[0]; i++) {
    density = i % stretch == 0 ? PICK(IN_1000) : density;
    *actual(made.mask, &made.positions, i) = (char)(below(1000) < density);
  }
  return made;
}

// Rows of every size up to the first long one. Odd sizes have the most ways to overrun.
void check_short_rows(void) {
  for (int64_t bytes = 1; bytes <= 128; bytes++) {
    for (int round = 0; round < (bytes <= 17 && !TARGET_IS_DEVICE ? 8 : 1); round++) {
      const int64_t rows = 64 * (1 + below(bytes <= 17 ? 70 : 20)) + (one_in(2) ? below(4) : 63);
      const scenario given = {{2, {rows, bytes}}, 1, true};
      pack_rows(&given, with_changing_density(&given));
      end_case();
      unpack_rows(&given, with_changing_density(&given), false);
      end_case();
    }
  }
}
