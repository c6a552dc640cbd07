// The first pass of a selection: from mask bytes to bits, and to where each tile's rows start.
#include "../plan/layout.h"
#include "cpu.h"

tm_status tm_cpu_check_mask(tm_context *context, const tm_walk *mask, int64_t numel) {
  tm_cursor cursor;
  tm_cursor_seek(&cursor, mask, 0);
  const int64_t run = mask->size[0];
  const int64_t stride = mask->stride[0];
  uint8_t highest = 0;
  for (int64_t done = 0; done < numel; done += run) {
    const uint8_t *bytes = (const uint8_t *)mask->data + cursor.offset;
    for (int64_t i = 0; i < run; i++) {
      highest = bytes[i * stride] > highest ? bytes[i * stride] : highest;
    }
    tm_cursor_advance(&cursor, run);
  }
  return highest <= 1 ? TM_OK
                      : tm_fail(context, TM_BAD_MASK_VALUE,
                                "a uint8 mask may hold only 0 and 1, but holds %d", highest);
}

static void gather_mask(char *bytes, const tm_walk *mask, int64_t first, int64_t n) {
  tm_cursor cursor;
  for (int64_t done = 0; done < n;) {
    tm_cursor_seek(&cursor, mask, first + done);
    tm_rectangle part = {.data = mask->data + cursor.offset,
                         .columns = tm_cursor_run(&cursor, n - done),
                         .rows = 1,
                         .column_stride = mask->stride[0],
                         .width = 1};
    if (mask->ndim > 1 && part.columns == mask->size[0]) {
      part.rows = tm_min((n - done) / part.columns, mask->size[1] - cursor.index[1]);
      part.row_stride = mask->stride[1];
    }
    tm_kernels.gather(bytes + done, &part);
    done += part.columns * part.rows;
  }
}

int64_t tm_load_bits(uint64_t *bits, const tm_walk *mask, int64_t first, int64_t n,
                     tm_mask_buffers *room) {
  if (tm_walk_is_dense(mask, 1)) {
    return tm_kernels.select.to_bits(bits, (const uint8_t *)mask->data + first, n);
  }
  const int64_t step = mask->stride[0] > 1 ? TM_GATHER_POSITIONS : TM_BLOCK;
  int64_t count = 0;
  for (int64_t done = 0; done < n; done += step) {
    const int64_t part = tm_min(step, n - done);
    gather_mask(room->gathered, mask, first + done, part);
    count += tm_kernels.select.to_bits(bits + done / 64, (const uint8_t *)room->gathered, part);
  }
  return count;
}

static void count_tiles(int64_t begin, int64_t end, void *job, void *workspace) {
  const tm_selection *plan = job;
  tm_mask_buffers *room = workspace;
  for (int64_t tile = begin; tile < end; tile++) {
    const int64_t first = tile * plan->tile;
    plan->tile_counts[tile + 1] =
        tm_load_bits(plan->bits ? plan->bits + first / 64 : room->bits, &plan->mask, first,
                     tm_min(plan->tile, plan->positions - first), room);
  }
}

static void count_indexed_tiles(const tm_selection *plan) {
  const int64_t words = tm_ceil_div(plan->positions, 64);
  for (int64_t tile = 0; tile < plan->tiles; tile++) {
    const int64_t first = tile * (plan->tile / 64);
    plan->tile_counts[tile + 1] = tm_kernels.select.count_bits(
        (const uint64_t *)plan->index + first, tm_min(plan->tile / 64, words - first));
  }
}

int64_t tm_cpu_divide(tm_selection *plan) {
  plan->tile = tm_max(TM_TILE_BYTES / tm_max(plan->row_bytes, 1) / 64, 1) * 64;
  plan->tiles = tm_ceil_div(plan->positions, plan->tile);
  const bool has_bits = !plan->mask_repeats && !plan->index;
  return (plan->tiles + 1 + (has_bits ? tm_ceil_div(plan->positions, 64) : 0)) * 8;
}

// Afterwards tile_counts[t] is the number of set positions before tile t, for t up to `tiles`.
tm_status tm_cpu_scan(tm_context *context, tm_selection *plan, bool report) {
  plan->tile_counts = context->scratch(context, (size_t)tm_cpu_divide(plan));
  if (!plan->tile_counts) {
    return tm_fail(context, TM_CALLBACK_FAILED, "no memory for scratch");
  }
  int64_t *const bits = plan->index ? plan->index : plan->tile_counts + plan->tiles + 1;
  plan->bits = plan->mask_repeats ? NULL : (uint64_t *)bits;
  if (plan->index && plan->scanned) {
    count_indexed_tiles(plan);
  } else {
    tm_run_tasks(context, plan->tiles, plan->positions, count_tiles, plan);
  }
  plan->tile_counts[0] = 0;
  for (int64_t tile = 0; tile < plan->tiles; tile++) {
    plan->tile_counts[tile + 1] += plan->tile_counts[tile];
  }
  if (report) {
    *plan->count = plan->tile_counts[plan->tiles] * plan->multiplicity;
  }
  return TM_OK;
}
