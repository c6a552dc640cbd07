// Rows that lie gigabytes apart in a mapping where nothing else may be touched, not even the rows
// that the mask drops.
#define _DEFAULT_SOURCE // NOLINT(bugprone-reserved-identifier): for MAP_ANONYMOUS

#include "harness.h"

#include <string.h>
#include <sys/mman.h>

enum { ROWS = 3, DROPPED = 1, ROW_LENGTH = 1 << 14 }; // a row is whole pages of up to 64 KB

static const int64_t SIZES[] = {ROWS, ROW_LENGTH};
static const int64_t STRIDES[] = {(INT64_C(1) << 31) + ROW_LENGTH, 1};

static float *row_of(const tm_view *far, int64_t row) {
  return (float *)far->data + row * STRIDES[0];
}

static float value_at(int64_t row, int64_t column) {
  return (float)(row * 100 + column % 16);
}

static void check_sums(const tm_view *far, const tm_view *column_mask) {
  const float empty = -1;
  const tensor *down = new_array(ROW_LENGTH, TM_FLOAT32, sizeof(float));
  SUCCEEDS(tm_masked_reduce(begin_call(), down->view.data, far, column_mask,
                            &(tm_statistic){.op = TM_SUM, .dims = 1, .empty = &empty}));
  for (int64_t i = 0; i < ROW_LENGTH; i++) {
    EXPECT(read_real(actual(down, &down->shape, i), TM_FLOAT32) == value_at(0, i) + value_at(2, i));
  }
  const tensor *across = new_array(ROWS, TM_FLOAT32, sizeof(float));
  SUCCEEDS(tm_masked_reduce(begin_call(), across->view.data, far, column_mask,
                            &(tm_statistic){.op = TM_AMAX, .dims = 2, .empty = &empty}));
  for (int64_t row = 0; row < ROWS; row++) {
    write_real(modelled(across, &across->shape, row), TM_FLOAT32,
               row == DROPPED ? empty : value_at(row, 15));
  }
}

static void check_moves(const tm_view *far, const tm_view *mask) {
  const tensor *rows = new_array(INT64_C(2) * ROW_LENGTH, TM_FLOAT32, sizeof(float));
  tm_packed packed = {.data = rows->view.data, .rows = 2, .check = TM_CHECK_EXACT};
  const float zero = 0;
  SUCCEEDS(tm_pack(begin_call(), &packed, far, mask, &zero));
  SUCCEEDS(tm_unpack(begin_call(), far, far, mask, &packed, true));
  for (int64_t i = 0; i < ROW_LENGTH; i++) {
    EXPECT(row_of(far, 0)[i] == 2 * value_at(0, i) && row_of(far, 2)[i] == 2 * value_at(2, i));
  }
}

static void check_fill(const tm_view *far) {
  const int64_t sizes[] = {2, ROW_LENGTH};
  const int64_t strides[] = {2 * STRIDES[0], 1};
  tm_view kept = *far;
  kept.sizes = sizes;
  kept.strides = strides;
  const tensor *mask = new_mask(&(extents){1, {ROW_LENGTH}}, CONTIGUOUS);
  float mark = -5;
  const tm_view value = {.data = &mark, .width = sizeof mark, .on_host = true};
  SUCCEEDS(tm_where(begin_call(), &kept, &mask->view, &value, &kept));
  for (int64_t i = 0; i < ROW_LENGTH; i++) {
    EXPECT(row_of(far, 2)[i] == (*actual(mask, &mask->shape, i) ? mark : 2 * value_at(2, i)));
  }
}

void check_sparse_memory(void) {
  const size_t bytes = (size_t)(ROWS * STRIDES[0]) * sizeof(float);
  void *mapping = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  EXPECT(mapping != MAP_FAILED);
  const tm_view far = {mapping, SIZES, STRIDES, 2, sizeof(float), TM_FLOAT32, !TARGET_IS_DEVICE};
  const tensor *mask = new_tensor(&(extents){2, {ROWS, 1}}, TM_BOOL, 1, CONTIGUOUS);
  for (int64_t row = 0; row < ROWS; row++) {
    *actual(mask, &mask->shape, row) = (char)(row != DROPPED);
    if (row == DROPPED) {
      continue;
    }
    EXPECT(mprotect(row_of(&far, row), ROW_LENGTH * sizeof(float), PROT_READ | PROT_WRITE) == 0);
    for (int64_t i = 0; i < ROW_LENGTH; i++) {
      row_of(&far, row)[i] = value_at(row, i);
    }
  }
  check_sums(&far, &mask->view);
  end_case();

  mask = new_array(ROWS, TM_BOOL, 1);
  memcpy(mask->view.data, (char[ROWS]){1, 0, 1}, ROWS);
  check_moves(&far, &mask->view);
  check_fill(&far);
  EXPECT(munmap(mapping, bytes) == 0);
}
