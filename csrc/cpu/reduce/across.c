// Reduces with vectors that run along the reduced dimension.
#include "job.h"

enum { COUNT_STEP = 16 * 1024 }; // mask bytes between two looks at whether the answer is known

// One contiguous or strided run of one output. Returns whether that output is now decided.
static bool reduce_run(const job *work, buffers *room, results into, int64_t mask_offset,
                       int64_t self_offset, int64_t position, int64_t length) {
  const char *mask_data = work->kept.operand[TM_MASK].data + mask_offset;
  const int64_t mask_stride = work->reduced.operand[TM_MASK].stride[0];
  const int64_t self_stride = work->reduced.operand[TM_SELF].stride[0];
  if (work->loops && mask_stride == 0 && !*mask_data) {
    return false;
  }
  const int64_t step = !work->loops && mask_stride == 1 ? COUNT_STEP : LANES;
  for (int64_t done = 0; done < length; done += step) {
    const int64_t n = tm_min(step, length - done);
    const uint8_t *mask = NULL;
    int64_t count = *mask_data ? n : 0;
    if (mask_stride != 0) {
      mask = (const uint8_t *)tm_contiguous(room->mask, mask_data + done * mask_stride, mask_stride,
                                            1, n);
      count = tm_kernels.reduce.count(mask, n);
    }
    *into.counts += work->counts_clear ? n - count : count;
    if (work->loops && count > 0) {
      const char *values =
          lane_values(work, room, self_offset + done * self_stride, self_stride, n);
      mask = count < n ? mask : NULL;
      if (work->pivots) {
        work->loops->add_batch(into.states, values, mask, n, count, position + done);
      } else {
        work->loops->across(into.states, values, mask, n);
      }
    } else if (work->stops_early && *into.counts > 0) {
      return true;
    }
  }
  return false;
}

void tm_reduce_across(job *work, buffers *room, results into, const int64_t *start, int64_t n,
                      int64_t first, int64_t last) {
  const tm_nest *reduced = &work->reduced;
  const int64_t run = reduced->size[0];
  const int64_t first_run = first / run;
  for (int64_t output = 0; output < n; output++) {
    tm_place place;
    tm_place_seek(&place, reduced, 1, first_run);
    for (int64_t at = first, column = first - first_run * run; at < last; column = 0) {
      int64_t offset[TM_OPERANDS];
      for (int i = TM_MASK; i <= TM_SELF; i++) {
        offset[i] = start[i] + output * work->kept.operand[i].stride[0] + place.offset[i] +
                    column * reduced->operand[i].stride[0];
      }
      const int64_t length = tm_min(run - column, last - at);
      if (reduce_run(work, room, skip(into, output), offset[TM_MASK], offset[TM_SELF], at,
                     length)) {
        if (work->kept.numel == 1) {
          atomic_store_explicit(&work->decided, true, memory_order_relaxed);
        }
        break;
      }
      at += length;
      tm_place_next(&place, reduced, 1);
    }
  }
}

// An operand's `rows` short rows from `offset` on, without gaps.
static const char *short_rows(const job *work, char *buffer, int operand, int64_t offset,
                              int64_t rows) {
  const tm_operand *kept = &work->kept.operand[operand];
  const tm_rectangle part = {kept->data + offset,
                             work->reduced.size[0],
                             rows,
                             work->reduced.operand[operand].stride[0],
                             kept->stride[0],
                             kept->width};
  return tm_without_gaps(buffer, &part);
}

void tm_reduce_short_rows(const job *work, buffers *room, results into, const int64_t *start,
                          int64_t outputs) {
  const tm_operand *kept = work->kept.operand;
  const int64_t n = work->reduced.size[0];
  for (int64_t done = 0, most = LANES / n; done < outputs; done += most) {
    const results own = skip(into, done);
    tm_short_rows all = {.counts = own.counts, .rows = tm_min(most, outputs - done), .n = n};
    all.mask = (const uint8_t *)short_rows(
        work, room->mask, TM_MASK, start[TM_MASK] + done * kept[TM_MASK].stride[0], all.rows);
    uint64_t bits[LANES / 64 + 1];
    const int64_t set = tm_kernels.select.to_bits(bits, all.mask, all.rows * n);
    tm_kernels.reduce.count_rows(own.counts, bits, all.rows, n);
    for (int64_t i = 0; work->counts_clear && i < all.rows; i++) {
      own.counts[i] = n - own.counts[i];
    }
    if (work->loops && set > 0) {
      const char *values = short_rows(work, room->gathered, TM_SELF,
                                      start[TM_SELF] + done * kept[TM_SELF].stride[0], all.rows);
      all.values =
          tm_in_lanes(room->widened, values, work->plan->dtype, work->lane_type, all.rows * n);
      work->loops->across_rows(own.states, all);
    }
  }
}
