// Softmax down the columns of a matrix, with one exponential for each element.
//
// A tile of TM_BATCH_ROWS rows is raised against its own peaks, straight into out. Once all tiles
// of a strip of columns are, each is multiplied by its share. A short strip is finished by one
// task, while it is in a cache.
#include "cpu.h"

enum { STRIP_BYTES = 4096, FEW_TILES = 8 };

typedef struct {
  _Alignas(64) char peaks[FEW_TILES * STRIP_BYTES], masses[FEW_TILES * STRIP_BYTES];
} buffers;
TM_FITS_WORKSPACE(buffers);

typedef enum { RAISES = 1, SHARES = 2, SCALES = 4, ALL = RAISES | SHARES | SCALES } steps;

typedef struct {
  const tm_rescaling *plan;
  const tm_rescale_kernels *loops;
  int width;
  int64_t columns, pitch; // in a strip, and the same in whole vectors
  int64_t strips_in_row, strips, tiles;
  int64_t parts;        // the tasks of a strip: 1, or one for each tile
  char *peaks, *masses; // by strip, then tile, unless the workspace holds them
  steps steps;
} job;

bool tm_is_softmax_of_columns(const tm_rescaling *plan) {
  const tm_nest *nest = &plan->nest;
  const int64_t *by_group = nest->operand[TM_TERMS].stride;
  bool holds = plan->op == TM_SOFTMAX && nest->ndim > 1;
  for (int d = 0; holds && d < nest->ndim; d++) {
    holds = (by_group[d] == 0) == (d == 1);
  }
  return holds;
}

static tm_tile tile_at(const job *work, const int64_t *start, int64_t n, int64_t number) {
  const tm_nest *nest = &work->plan->nest;
  const int64_t first = number * TM_BATCH_ROWS;
  tm_tile tile = {.rows = tm_min(TM_BATCH_ROWS, nest->size[1] - first), .n = n};
  tile.at[TM_GRAD] = nest->operand[TM_SELF].data; // which is not read
  for (int i = TM_OUT; i <= TM_SELF; i++) {
    tile.pitch[i] = nest->operand[i].stride[1];
    tile.at[i] = nest->operand[i].data + start[i] + first * tile.pitch[i];
    tile.ahead[i] = tm_bytes_ahead(tile.pitch[i], work->strips_in_row > 1);
  }
  return tile;
}

static void column_tasks(int64_t begin, int64_t end, void *opaque, void *workspace) {
  const job *work = opaque;
  const tm_rescaling *plan = work->plan;
  buffers *room = workspace;
  const int64_t tile_bytes = work->pitch * work->width;
  for (int64_t next = begin; next < end; next++) {
    // What was raised last is the likeliest to be in a cache still.
    const int64_t task = work->steps == SCALES ? begin + end - 1 - next : next;
    const int64_t strip = task / work->parts;
    const int64_t first = task % work->parts;
    const int64_t last = work->parts == 1 ? work->tiles : first + 1;
    const int64_t column = strip % work->strips_in_row * work->columns;
    const int64_t n = tm_min(work->columns, plan->nest.size[0] - column);
    char *peaks = work->peaks ? work->peaks + strip * work->tiles * tile_bytes : room->peaks;
    char *masses = work->peaks ? work->masses + strip * work->tiles * tile_bytes : room->masses;
    tm_place place;
    tm_place_seek(&place, &plan->nest, 2, strip / work->strips_in_row);
    for (int i = 0; i < TM_OPERANDS; i++) {
      place.offset[i] += column * plan->nest.operand[i].stride[0];
    }
    for (int64_t t = first; work->steps & RAISES && t < last; t++) {
      const tm_tile tile = tile_at(work, place.offset, n, t);
      work->loops->raise_columns(&tile, peaks + t * tile_bytes, masses + t * tile_bytes);
    }
    if (work->steps & SHARES) {
      work->loops->share_columns(peaks, masses, work->tiles, work->pitch, n,
                                 tm_weight_at(plan, place.offset[TM_TERMS]));
    }
    for (int64_t t = first; work->steps & SCALES && t < last; t++) {
      const tm_tile tile = tile_at(work, place.offset, n, t);
      work->loops->scale_columns(&tile, peaks + t * tile_bytes);
    }
  }
}

tm_status tm_softmax_of_columns(tm_context *context, const tm_rescaling *plan) {
  const tm_nest *nest = &plan->nest;
  const int width = tm_width_of(plan->compute);
  const int64_t lanes = TM_VECTOR_BYTES / width;
  job work = {.plan = plan,
              .loops = &tm_kernels.rescale[width == 8],
              .width = width,
              .columns = tm_min(nest->size[0], STRIP_BYTES / width),
              .tiles = tm_ceil_div(nest->size[1], TM_BATCH_ROWS),
              .parts = 1,
              .steps = ALL};
  work.pitch = tm_ceil_div(work.columns, lanes) * lanes;
  work.strips_in_row = tm_ceil_div(nest->size[0], work.columns);
  work.strips = work.strips_in_row * (nest->numel / (nest->size[0] * nest->size[1]));
  const int64_t bytes = tm_min(nest->numel, INT64_MAX / TM_MAX_WIDTH) * TM_MAX_WIDTH;
  if (work.tiles <= FEW_TILES) {
    tm_run_tasks(context, work.strips, bytes, column_tasks, &work);
    return TM_OK;
  }
  const int64_t each = work.strips * work.tiles * work.pitch * width;
  work.peaks = context->scratch(context, 2 * (size_t)each);
  if (!work.peaks) {
    return tm_fail(context, TM_CALLBACK_FAILED, "no memory for scratch");
  }
  work.masses = work.peaks + each;
  for (int step = RAISES; step <= SCALES; step *= 2) {
    work.steps = (steps)step;
    work.parts = step == SHARES ? 1 : work.tiles;
    tm_run_tasks(context, work.strips * work.parts, step == SHARES ? 2 * each : bytes, column_tasks,
                 &work);
  }
  return TM_OK;
}
