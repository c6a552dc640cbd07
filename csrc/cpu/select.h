// What the ways of moving selected rows share.
#ifndef TORCHMASK_CPU_SELECT_H
#define TORCHMASK_CPU_SELECT_H

#include "cpu.h"

// FILL is an EXPAND whose every packed row is the plan's `fill`.
typedef enum { COMPRESS, EXPAND, ACCUMULATE, FILL } direction;

// Some positions, and the bytes [from, to) of their rows.
typedef struct {
  const uint64_t *bits;
  int64_t first, n;
  int64_t from, to;
  int64_t row;  // the first packed row
  int64_t stop; // the first packed row that is not this block's
} block;

// The spread side, with its short inner dimensions folded into a table, so that any 64 positions of
// a run have known offsets.
typedef struct {
  const tm_selection *plan;
  tm_walk runs;           // gives the offset of a run, and a position within it
  int64_t period, stride; // within a run, the layout repeats after `period`, `stride` further on
  int band;               // neighbouring runs that share cache lines, as in a transposed tensor
  int step;               // positions to move in one run of a band before turning to the next
  int64_t offsets[128];   // of a run's first positions
} pattern;

void tm_find_pattern(pattern *layout, const tm_selection *plan);

// Moves the set rows of a block, whatever their size and layout.
void tm_move_scattered(const pattern *layout, direction way, const block *part);

#endif
