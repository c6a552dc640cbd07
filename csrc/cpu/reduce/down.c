// Reduces with vectors that run along the kept dimension: each output has a lane.
#include "job.h"

enum { SUM_DEPTH = 16 }; // additions into a lane before it is flushed, which bounds the error

// Adds byte counts, of `rows` rows, to the results. Returns whether every output is now decided.
static bool flush_counts(const job *work, results into, uint8_t *counts, int64_t n, int rows,
                         int whole_rows) {
  const bool count_clear = work->counts_clear;
  for (int64_t i = 0; i < n; i++) {
    const uint8_t set = (uint8_t)(counts[i] + whole_rows);
    into.counts[i] += count_clear ? (uint8_t)(rows - set) : set;
    counts[i] = 0;
  }
  int64_t decided = 0;
  while (work->stops_early && decided < n && into.counts[decided] > 0) {
    decided++;
  }
  return decided == n;
}

// Folds some rows into `n` outputs, each in its own lane, and counts their mask bytes by lane.
static void fold_rows(const job *work, buffers *room, results into, uint8_t *counts, int length,
                      int64_t n) {
  const tm_operand *self = &work->kept.operand[TM_SELF];
  const int64_t mask_stride = work->kept.operand[TM_MASK].stride[0];
  const int depth =
      work->fold == TM_FOLD_ADD && work->lane_type != TM_LANE_INTEGER ? SUM_DEPTH : length;
  const row *rows = room->rows;
  char *lanes = room->lanes;
  for (int i = 0; i < length; i++) {
    // Rows are too short, or too far apart, for the hardware to see the next one coming.
    if (i + 1 < length && work->loops && self->stride[0] == self->width) {
      tm_prefetch(self->data + rows[i + 1].self, n * self->width);
      tm_prefetch(rows[i + 1].mask, mask_stride == 1 ? n : 0);
    }
    const uint8_t *mask = NULL;
    if (mask_stride != 0) {
      mask = (const uint8_t *)tm_contiguous(room->mask, rows[i].mask, mask_stride, 1, n);
      tm_kernels.reduce.count_down(counts, mask, n);
    }
    if (!work->loops) {
      continue;
    }
    const char *values = lane_values(work, room, rows[i].self, self->stride[0], n);
    if (work->fold == TM_NO_FOLD) {
      work->loops->down(into.states, values, mask, n);
      continue;
    }
    if (i % depth == 0) {
      work->loops->reset_lanes(lanes, n);
    }
    work->loops->fold_lanes(lanes, values, mask, n);
    if ((i + 1) % depth == 0 || i + 1 == length) {
      work->loops->down(into.states, lanes, NULL, n);
    }
  }
}

// As fold_rows, for a batched state: one pass for the pivots, and one to measure against them.
static void measure_rows(const job *work, buffers *room, results into, uint8_t *counts, int length,
                         int64_t n, int64_t position) {
  const int64_t self_stride = work->kept.operand[TM_SELF].stride[0];
  const int64_t mask_stride = work->kept.operand[TM_MASK].stride[0];
  tm_batch_lanes lanes = {room->lanes, room->sums, room->squares, 0, 0};
  const int64_t padded = tm_ceil_div(n, SHORT) * SHORT;
  work->pivots->reset_lanes(room->lanes, padded);
  work->loops->start_pivots(room->lanes, into.states, n);
  memset(room->sums, 0, (size_t)padded * 8);
  memset(room->squares, 0, (size_t)padded * 8);
  for (int pass = 0; pass < 2; pass++) {
    for (const row *each = room->rows; each < room->rows + length; each++) {
      const char *values = lane_values(work, room, each->self, self_stride, n);
      const uint8_t *mask =
          mask_stride ? (const uint8_t *)tm_contiguous(room->mask, each->mask, mask_stride, 1, n)
                      : NULL;
      if (pass == 1) {
        // There is nothing to fetch after a buffer.
        const bool is_direct = values == work->kept.operand[TM_SELF].data + each->self;
        lanes.next_values = is_direct * TM_BATCH_ROWS * work->reduced.operand[TM_SELF].stride[0];
        lanes.next_mask =
            (mask_stride == 1) * TM_BATCH_ROWS * work->reduced.operand[TM_MASK].stride[0];
        work->loops->measure_lanes(lanes, values, mask, n, each->number);
        continue;
      }
      work->pivots->fold_lanes(room->lanes, values, mask, n);
      if (mask) {
        tm_kernels.reduce.count_down(counts, mask, n);
      }
    }
  }
  work->loops->add_lanes(into.states, lanes, counts, mask_stride ? 0 : length, n, position);
}

void tm_reduce_down(const job *work, buffers *room, results into, const int64_t *start, int64_t n,
                    int64_t first, int64_t last) {
  const tm_operand *mask = &work->kept.operand[TM_MASK];
  const bool by_lane = mask->stride[0] != 0;
  _Alignas(64) uint8_t counts[LANES] = {0};
  row *rows = room->rows;
  tm_place place;
  tm_place_seek(&place, &work->reduced, 0, first);
  const int depth = work->pivots ? TM_BATCH_ROWS : COUNT_DEPTH;
  for (int64_t at = first; at < last; at += depth) {
    const int visited = (int)tm_min(depth, last - at);
    int kept = 0;
    for (int i = 0; i < visited; i++, tm_place_next(&place, &work->reduced, 0)) {
      rows[kept] = (row){mask->data + start[TM_MASK] + place.offset[TM_MASK],
                         start[TM_SELF] + place.offset[TM_SELF], i};
      kept += by_lane || *rows[kept].mask;
    }
    if (work->pivots) {
      measure_rows(work, room, into, counts, kept, n, at);
    } else {
      fold_rows(work, room, into, counts, kept, n);
    }
    if (flush_counts(work, into, counts, n, visited, by_lane ? 0 : kept)) {
      return;
    }
  }
}
