// A reduction as tasks. A task takes a strip of outputs and a chunk of what each reduces.
#ifndef TORCHMASK_CPU_REDUCE_JOB_H
#define TORCHMASK_CPU_REDUCE_JOB_H

#include "../cpu.h"

#include <stdatomic.h>

enum {
  LANES = 1024,      // outputs in a strip, and the most elements in one call of a fold
  SHORT = 16,        // a dimension too short to vectorise along
  SHORT_ROW = 128,   // up to this, one call folds many outputs
  COUNT_DEPTH = 255, // what a byte can count
};

// The running results of some outputs.
typedef struct {
  tm_states states;
  int64_t *counts;
} results;

typedef struct {
  const tm_reduction *plan;
  tm_nest kept, reduced;
  const tm_state_kernels *loops;  // NULL when the mask alone is reduced
  const tm_state_kernels *pivots; // of a batched state: those of its fold
  tm_fold fold;
  tm_lane_type lane_type;
  bool across; // vectorise along the reduced dimension rather than the kept one
  bool stops_early, counts_clear;
  int64_t strip, strips_in_row, strips;
  int64_t chunk, chunks;
  results partial;     // by chunk, then output, if there are several chunks
  atomic_bool decided; // of a lone output
} job;

// Where one reduced position starts, for a strip of outputs.
typedef struct {
  const char *mask;
  int64_t self;
  int number; // among the rows visited, dropped ones too
} row;

typedef struct {
  // Up to LANES elements of self and of the mask, made contiguous.
  _Alignas(64) char gathered[LANES * 8 + TM_GATHER_SLACK];
  _Alignas(64) char widened[LANES * 8];
  _Alignas(64) char mask[LANES + TM_GATHER_SLACK];
  // The rows that are being folded, and what they add up to.
  row rows[COUNT_DEPTH];
  _Alignas(64) char lanes[LANES * 8];
  _Alignas(64) char sums[LANES * 8];
  _Alignas(64) char squares[LANES * 8];
  // The results of a strip.
  _Alignas(64) tm_wide fields[TM_MOST_FIELDS * LANES];
  _Alignas(64) int64_t counts[LANES];
} buffers;
TM_FITS_WORKSPACE(buffers);

static inline const char *lane_values(const job *work, buffers *room, int64_t offset,
                                      int64_t stride, int64_t n) {
  const tm_operand *self = &work->kept.operand[TM_SELF];
  const char *values = tm_contiguous(room->gathered, self->data + offset, stride, self->width, n);
  return tm_in_lanes(room->widened, values, work->plan->dtype, work->lane_type, n);
}

static inline results skip(results all, int64_t outputs) {
  return (results){{all.states.first + outputs, all.states.pitch}, all.counts + outputs};
}

// Whether each output reduces one short run, under a mask of its own.
static inline bool has_short_rows(const job *work) {
  const tm_nest *reduced = &work->reduced;
  return reduced->ndim == 1 && reduced->size[0] <= SHORT_ROW &&
         reduced->operand[TM_MASK].stride[0] != 0;
}

// Fills in a job for `plan`, all but its partial results.
void tm_divide_reduction(job *work, const tm_reduction *plan);

// Folds positions [first, last) of each of `n` outputs, one output at a time.
void tm_reduce_across(job *work, buffers *room, results into, const int64_t *start, int64_t n,
                      int64_t first, int64_t last);

// Folds all of `outputs` outputs, where has_short_rows holds.
void tm_reduce_short_rows(const job *work, buffers *room, results into, const int64_t *start,
                          int64_t outputs);

// Folds positions [first, last) of `n` outputs. A row that the mask drops as a whole is not read.
void tm_reduce_down(const job *work, buffers *room, results into, const int64_t *start, int64_t n,
                    int64_t first, int64_t last);

#endif
