// The nest is cut into tiles over two of its dimensions. Within a tile, an operand is used where it
// lies if it is contiguous or uniform there, and is otherwise gathered into a buffer in cache.
#include "tiles.h"

#include "../plan/layout.h"

enum {
  BUFFER_BYTES = 16 * 1024,
  // Small, so that the memory streams of gathering and of computing stay active together.
  STREAMING_TILE_BYTES = 2 * 1024,
  DIRECT_TILE_BYTES = 64 * 1024,
  UNCACHED_BYTES = 8 << 20, // below this, prefetching for a gather costs more than it saves
  SHORT_ROW_BYTES = 192,    // shorter rows are joined, so that one kernel call serves a whole tile
  TRANSPOSE_ROWS = 64,
  MOST_CHANNELS = 4, // that the gather kernels interleave without a square transpose
};

typedef enum { DIRECT, UNIFORM, STAGED } access;

typedef struct {
  const tm_elementwise *what;
  tm_nest nest;          // dimension 0 has the columns, and dimension 1 the rows
  int64_t columns, rows; // of a whole tile
  int64_t tiles_across, tiles_down;
  bool joined;
  bool long_runs;   // the tiles of a row run as one, which lets a kernel look ahead
  bool rows_follow; // in every operand that is read in place, one row starts where the last ends
  access access[TM_OPERANDS];
} tiling;

typedef struct {
  _Alignas(64) char bytes[BUFFER_BYTES + TM_GATHER_SLACK];
  tm_rectangle holds; // a broadcast operand is gathered once for many tiles
} buffer;
TM_FITS_WORKSPACE(buffer[TM_OPERANDS]);

static access access_to(const tm_elementwise *what, int index, bool contiguous, bool constant) {
  if (contiguous || what->strided >> index & 1) {
    return DIRECT;
  }
  return constant && index != TM_OUT && !(what->never_uniform >> index & 1) ? UNIFORM : STAGED;
}

TM_INLINE void scatter_as(const tm_rectangle *to, const char *from, int width) {
  for (int64_t row = 0; row < to->rows; row++) {
    char *target = (char *)to->data + row * to->row_stride;
    const int64_t stride = to->column_stride;
    for (int64_t left = to->columns; left > 0; left--, from += width, target += stride) {
      memcpy(target, from, (size_t)width);
    }
  }
}

static void scatter(const tm_rectangle *to, const char *from) {
  switch (to->width) {
  case 1:
    scatter_as(to, from, 1);
    break;
  case 2:
    scatter_as(to, from, 2);
    break;
  case 4:
    scatter_as(to, from, 4);
    break;
  case 8:
    scatter_as(to, from, 8);
    break;
  default:
    scatter_as(to, from, TM_MAX_WIDTH);
  }
}

// How many rows, of at most `most`, have the first one's value in every uniform operand.
static int64_t rows_alike(const tiling *work, const tm_run *runs, const int64_t *steps,
                          int64_t most) {
  for (int i = 0; i < TM_OPERANDS; i++) {
    if (!runs[i].uniform || steps[i] == 0) {
      continue;
    }
    if (work->nest.operand[i].width > 1) {
      return 1; // only masks are likely to repeat
    }
    int64_t alike = 1;
    while (alike < most && runs[i].data[alike * steps[i]] == *runs[i].data) {
      alike++;
    }
    most = alike;
  }
  return most;
}

// Tiles that lie close together in memory form a stream. Since the operands take turns, the
// hardware's prefetcher falls behind on it. Unless this is inlined, gcc drops it as having no
// effect.
TM_INLINE void prefetch_beyond(const tm_rectangle *part) {
  const int64_t span =
      (part->columns - 1) * part->column_stride + (part->rows - 1) * part->row_stride + part->width;
  if (span <= MOST_CHANNELS * part->columns * part->rows * part->width) {
    tm_prefetch_row_ahead(part->data, span);
  }
}

static void run_tile(const tiling *work, const tm_rectangle *parts, buffer *buffers) {
  tm_run runs[TM_OPERANDS];
  int64_t steps[TM_OPERANDS];
  const int64_t columns = parts[TM_OUT].columns;
  const int64_t rows = parts[TM_OUT].rows;
  for (int i = 0; i < TM_OPERANDS; i++) {
    runs[i] = (tm_run){parts[i].data, work->access[i] == UNIFORM};
    steps[i] = parts[i].row_stride;
    if (work->access[i] != STAGED) {
      continue;
    }
    tm_rectangle *holds = &buffers[i].holds;
    if (i != TM_OUT &&
        (holds->data != parts[i].data || holds->columns != columns || holds->rows < rows)) {
      if (work->nest.numel * parts[i].width >= UNCACHED_BYTES) {
        prefetch_beyond(&parts[i]);
      }
      tm_kernels.gather(buffers[i].bytes, &parts[i]);
      *holds = parts[i];
    }
    runs[i].data = buffers[i].bytes;
    steps[i] = columns * parts[i].width;
  }
  for (int64_t row = 0, together = 0; row < rows; row += together) {
    for (int i = 0; i < TM_OPERANDS; i++) {
      runs[i].data += together * steps[i];
    }
    together = work->joined        ? rows
               : work->rows_follow ? rows_alike(work, runs, steps, rows - row)
                                   : 1;
    work->what->kernel(work->what->options, (char *)runs[TM_OUT].data, runs, columns * together);
  }
  if (work->access[TM_OUT] == STAGED) {
    scatter(&parts[TM_OUT], buffers[TM_OUT].bytes);
  }
}

static void run_tiles(int64_t begin, int64_t end, void *job, void *workspace) {
  const tiling *work = job;
  const tm_nest *nest = &work->nest;
  buffer *buffers = workspace;
  for (int i = 0; i < TM_OPERANDS; i++) {
    buffers[i].holds = (tm_rectangle){0};
  }
  int64_t across = begin % work->tiles_across;
  int64_t down = begin / work->tiles_across % work->tiles_down;
  tm_place place;
  tm_place_seek(&place, nest, 2, begin / work->tiles_across / work->tiles_down);
  for (int64_t tile = begin, together; tile < end; tile += together) {
    together = work->long_runs ? tm_min(end - tile, work->tiles_across - across) : 1;
    const int64_t column = across * work->columns;
    const int64_t row = down * work->rows;
    tm_rectangle parts[TM_OPERANDS];
    for (int i = 0; i < TM_OPERANDS; i++) {
      const tm_operand *operand = &nest->operand[i];
      const int64_t *stride = operand->stride;
      parts[i] = (tm_rectangle){tm_start_of(operand) + place.offset[i] + column * stride[0] +
                                    row * stride[1],
                                tm_min(together * work->columns, nest->size[0] - column),
                                tm_min(work->rows, nest->size[1] - row),
                                stride[0],
                                stride[1],
                                operand->width};
    }
    run_tile(work, parts, buffers);
    across += together;
    if (across == work->tiles_across) {
      across = 0;
      if (++down == work->tiles_down) {
        down = 0;
        tm_place_next(&place, nest, 2);
      }
    }
  }
  if (work->what->finish) {
    work->what->finish();
  }
}

// The dimension along which the widest input that is strided across the columns lies closest in
// memory, or 0 if there is no such input.
static int transposed_dim(const tm_nest *nest) {
  int best = 0;
  int best_width = 0;
  for (int i = TM_OUT + 1; i < TM_OPERANDS; i++) {
    const tm_operand *operand = &nest->operand[i];
    int closest = 0;
    for (int d = 1; d < nest->ndim; d++) {
      closest = operand->stride[d] && operand->stride[d] < operand->stride[closest] ? d : closest;
    }
    if (closest && operand->stride[0] > operand->width && operand->width > best_width) {
      best = closest;
      best_width = operand->width;
    }
  }
  return best;
}

static void plan_tiles(tiling *work, int widest) {
  tm_nest *nest = &work->nest;
  if (nest->ndim == 1) {
    nest->size[nest->ndim++] = 1;
    for (int i = 0; i < TM_OPERANDS; i++) {
      nest->operand[i].stride[1] = 0;
    }
  }
  const int transposed = transposed_dim(nest);
  tm_nest_move(nest, transposed ? transposed : 1, 1);
  if (nest->size[0] * nest->size[1] < 32) { // such tiles would be all overhead
    tm_nest_move(nest, tm_nest_longest(nest, 1), 1);
  }
  work->joined =
      !work->what->strided && nest->size[0] * nest->operand[TM_OUT].width < SHORT_ROW_BYTES;
  int widest_staged = 0;
  for (int i = 0; i < TM_OPERANDS; i++) {
    const tm_operand *operand = &nest->operand[i];
    const int64_t *stride = operand->stride;
    const bool one_row = !work->joined || nest->size[1] == 1;
    work->access[i] = access_to(work->what, i,
                                stride[0] == operand->width &&
                                    (one_row || stride[1] == nest->size[0] * stride[0]),
                                stride[0] == 0 && (one_row || stride[1] == 0));
    if (work->access[i] == STAGED && operand->width > widest_staged) {
      widest_staged = operand->width;
    }
  }
  const bool squares = transposed && tm_min(nest->size[0], nest->size[1]) > MOST_CHANNELS;
  const int64_t elements = widest_staged == 0
                               ? DIRECT_TILE_BYTES / widest
                               : (squares ? BUFFER_BYTES : STREAMING_TILE_BYTES) / widest_staged;
  const int64_t least_rows =
      transposed && !work->joined ? tm_min(nest->size[1], TRANSPOSE_ROWS) : 1;
  // Whole vectors where there is room, so that only the last tile of a row has a tail.
  const int64_t room = elements / least_rows;
  const int64_t most_columns = room < 64 ? room : room / 64 * 64;
  work->columns = tm_min(nest->size[0], most_columns);
  work->rows = tm_min(nest->size[1], elements / work->columns);
  work->long_runs = widest_staged == 0 && work->rows == 1;
  work->rows_follow = true;
  for (int i = 0; i < TM_OPERANDS; i++) {
    const tm_operand *operand = &nest->operand[i];
    work->rows_follow &=
        work->access[i] != DIRECT || operand->stride[1] == work->columns * operand->stride[0];
  }
  work->rows_follow &= work->columns == nest->size[0];
  work->tiles_across = tm_ceil_div(nest->size[0], work->columns);
  work->tiles_down = tm_ceil_div(nest->size[1], work->rows);
}

// A small call on contiguous tensors needs no plan.
static bool run_at_once(const tm_nest *nest, const tm_elementwise *what) {
  tm_run runs[TM_OPERANDS];
  for (int i = 0; i < TM_OPERANDS; i++) {
    const tm_operand *operand = &nest->operand[i];
    const access how =
        access_to(what, i, operand->stride[0] == operand->width, operand->stride[0] == 0);
    if (how == STAGED) {
      return false;
    }
    runs[i] = (tm_run){tm_start_of(operand), how == UNIFORM};
  }
  what->kernel(what->options, nest->operand[TM_OUT].data, runs, nest->numel);
  return true;
}

void tm_run_elementwise(tm_context *context, const tm_nest *nest, const tm_elementwise *what) {
  int widest = 1;
  for (int i = 0; i < TM_OPERANDS; i++) {
    widest = nest->operand[i].width > widest ? nest->operand[i].width : widest;
  }
  const int64_t bytes = nest->numel * widest * 2;
  if (nest->ndim == 1 && bytes < TM_BYTES_PER_THREAD && !what->finish && run_at_once(nest, what)) {
    return;
  }
  tiling work;
  work.what = what;
  work.nest = *nest;
  plan_tiles(&work, widest);
  const int64_t planes = nest->numel / (work.nest.size[0] * work.nest.size[1]);
  tm_run_tasks(context, work.tiles_across * work.tiles_down * planes, bytes, run_tiles, &work);
}
