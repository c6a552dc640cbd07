// Calls that must fail, name the cause, and write nothing. selection.c covers wrong counts.
#include "harness.h"

#include <string.h>

static void rejected(tm_status status, const char *message_part) {
  end_call(status, TM_BAD_ARGUMENT, message_part);
}

static tensor *new_uniform_mask(const extents *shape, layout kind, tm_dtype dtype, char byte) {
  tensor *mask = new_tensor(shape, dtype, 1, kind);
  memset(mask->memory, byte, mask->bytes);
  return mask;
}

static void check_arguments(void) {
  const tm_view *x = &new_array(6, TM_FLOAT32, 4)->view;
  const tm_view *out = &new_array(6, TM_FLOAT32, 4)->view;
  const tm_view *wide = &new_array(6, TM_UINT64, 8)->view;
  const tm_view *opaque = &new_array(6, TM_OPAQUE, 4)->view;
  const tm_view *integers = &new_array(6, TM_INT32, 4)->view;
  const tm_view *mask = &new_mask(&(extents){1, {6}}, CONTIGUOUS)->view;
  const tm_view *shorter = &new_mask(&(extents){1, {5}}, CONTIGUOUS)->view;
  const tm_view *deeper = &new_mask(&(extents){2, {2, 6}}, CONTIGUOUS)->view;
  tm_packed rows = {.data = new_array(6, TM_OPAQUE, 4)->view.data, .rows = 6};
  const tm_packed unsized = {.rows = TM_ROWS_AS_NEEDED};
  const int64_t zero = 0;

  rejected(tm_where(begin_call(), out, x, x, x), "bool or uint8");
  rejected(tm_where(begin_call(), out, shorter, x, x), "size 5 to 6");
  rejected(tm_where(begin_call(), out, deeper, x, x), "2 dimensions to 1");
  rejected(tm_where(begin_call(), out, mask, wide, x), "width");
  rejected(tm_masked_select(begin_call(), &rows, x, shorter), "size 5 to 6");
  rejected(tm_pack(begin_call(), &rows, x, shorter, &zero), "leading sizes");
  rejected(tm_unpack(begin_call(), out, x, deeper, &rows, false), "leading sizes");
  rejected(tm_unpack(begin_call(), opaque, opaque, mask, &rows, true), "accumulate");
  rejected(tm_masked_scatter(begin_call(), out, x, mask, &unsized), "number of rows");
  rejected(tm_masked_scatter(begin_call(), out, wide, mask, &rows), "width");
  rejected(tm_masked_reduce(begin_call(), out->data, integers, mask,
                            &(tm_statistic){.op = TM_MEAN, .dims = 1, .empty = &zero}),
           "dtype");
  rejected(tm_masked_reduce(begin_call(), out->data, wide, mask,
                            &(tm_statistic){.op = TM_SUM, .dims = 1, .empty = &zero}),
           "dtype");
  rejected(tm_masked_reduce(begin_call(), out->data, x, shorter,
                            &(tm_statistic){.op = TM_SUM, .dims = 1, .empty = &zero}),
           "size 5 to 6");
  rejected(tm_bool_reduce(begin_call(), out->data, mask, 1, TM_SUM), "count, any or all");

  const tm_view *image = &new_tensor(&(extents){3, {1, 2, 2}}, TM_FLOAT32, 4, CONTIGUOUS)->view;
  rejected(tm_normalize(begin_call(), image, image, x, x, 1), "size 6 to 1");
  rejected(tm_normalize(begin_call(), image, image, integers, x, 1), "dtype");
  end_case();
}

static void check_too_many_dimensions(void) {
  int64_t sizes[33];
  const int64_t strides[LENGTH(sizes)] = {0};
  for (int d = 0; d < LENGTH(sizes); d++) {
    sizes[d] = 2;
  }
  tm_view mask = new_mask(&(extents){0}, CONTIGUOUS)->view;
  mask.sizes = sizes;
  mask.strides = strides;
  mask.ndim = LENGTH(sizes);
  void *out = new_array(1, TM_BOOL, 1)->view.data;
  rejected(tm_bool_reduce(begin_call(), out, &mask, UINT64_MAX, TM_ANY), "at most 32 dimensions");
  end_case();
}

// One byte above 1, anywhere in a uint8 mask of any layout.
static void check_mask_value(int operation) {
  static const int64_t LENGTHS[] = {1, 5, 16, 33, 1000, 70001};
  const extents shape = {2, {1 + below(3), PICK(LENGTHS)}};
  const int64_t count = numel(&shape);
  const tensor *mask = new_uniform_mask(&shape, one_in(2) ? CONTIGUOUS : ANY_LAYOUT, TM_UINT8, 1);
  *actual(mask, &shape, one_in(2) ? count - 1 : below(count)) = (char)(2 << below(7));
  const tm_view *x = &new_tensor(&shape, TM_FLOAT32, 4, CONTIGUOUS)->view;
  const tm_view *out = &new_tensor(&shape, TM_FLOAT32, 4, CONTIGUOUS)->view;
  tm_packed rows = {.data = out->data, .rows = count, .check = TM_CHECK_NONE};
  const float zero = 0;
  tm_status status;
  if (operation == 0) {
    status = tm_where(begin_call(), out, &mask->view, x, x);
  } else if (operation == 1) {
    status = tm_pack(begin_call(), &rows, x, &mask->view, &zero);
  } else if (operation == 2) {
    status = tm_masked_scatter(begin_call(), x, x, &mask->view, &rows);
  } else {
    status = tm_masked_reduce(begin_call(), out->data, x, &mask->view,
                              &(tm_statistic){.op = TM_SUM, .dims = 3, .empty = &zero});
  }
  end_call(status, TM_BAD_MASK_VALUE, target_assertion() ? "operator: a uint8 mask" : "uint8 mask");
  end_case();
}

static void check_zero_std(tm_dtype dtype, double tiny, bool on_host) {
  const tm_dtype compute = dtype == TM_FLOAT64 ? dtype : TM_FLOAT32;
  const tensor *image =
      new_tensor(&(extents){3, {3, 70, 50}}, dtype, dtype_width(dtype), CONTIGUOUS);
  tensor *std = new_array(3, compute, dtype_width(compute));
  std->view.on_host |= on_host;
  const int64_t faulty = below(3);
  for (int64_t c = 0; c < 3; c++) {
    write_real(actual(std, &std->shape, c), compute, c == faulty ? tiny : 1);
  }
  end_call(tm_normalize(begin_call(), &image->view, &image->view, &std->view, &std->view, 1),
           TM_ZERO_STD, "division by zero");
  end_case();
}

static void *refuse_scratch(tm_context *context, size_t bytes) {
  (void)context;
  (void)bytes;
  return NULL;
}

static bool refuse_rows(tm_context *context, tm_packed *packed) {
  (void)context;
  (void)packed;
  return false;
}

static void check_refused_memory(void) {
  const extents shape = {1, {1 << 20}};
  const tm_view *mask = &new_uniform_mask(&shape, CONTIGUOUS, TM_BOOL, 1)->view;
  const tm_view *x = &new_tensor(&shape, TM_FLOAT16, 2, CONTIGUOUS)->view;
  tm_packed rows = {
      .data = new_array(4, TM_FLOAT16, 2)->view.data, .rows = 4, .check = TM_CHECK_NONE};
  const int64_t zero = 0;

  begin_call()->scratch = refuse_scratch;
  end_call(tm_pack(&call_context, &rows, x, mask, &zero), TM_CALLBACK_FAILED, "memory");
  begin_call()->scratch = refuse_scratch;
  end_call(tm_masked_reduce(&call_context, rows.data, x, mask,
                            &(tm_statistic){.op = TM_SUM, .dims = 1, .empty = &zero}),
           TM_CALLBACK_FAILED, "memory");
  end_case();

  int64_t count;
  rows = (tm_packed){.rows = TM_ROWS_AS_NEEDED, .count = &count};
  mask = &new_mask(&(extents){1, {9}}, CONTIGUOUS)->view;
  begin_call()->provide_rows = refuse_rows;
  end_call(tm_mask_indices(&call_context, &rows, mask, 0), TM_CALLBACK_FAILED, "memory");
}

void check_errors(void) {
  check_arguments();
  check_too_many_dimensions();
  for (int i = 0; i < 60; i++) {
    check_mask_value(i % 4);
  }
  for (int on_host = 0; on_host < 2; on_host++) {
    check_zero_std(TM_FLOAT16, 1e-8, on_host);
    check_zero_std(TM_BFLOAT16, -1e-42, on_host);
    check_zero_std(TM_FLOAT32, -0.0, on_host);
    check_zero_std(TM_FLOAT64, 0, on_host);
  }
  check_refused_memory();
}
