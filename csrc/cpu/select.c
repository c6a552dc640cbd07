// The second pass of a selection: each tile moves its own rows, to or from where the scan put them.
#include "select.h"
#include "../plan/layout.h"

enum {
  SHORTEST_VECTOR_RUN = 32,    // below this, lining up a run's bits costs more than it saves
  LONG_ROW_BYTES = 128,        // from here, writing a row twice costs more than choosing
  LONG_COPY_BYTES = 16 * 1024, // from here, memcpy and the hardware's prefetcher do best alone
  IN_CACHE_BYTES = 16 * 1024,
  PREFETCH_BYTES = 6 * 1024,
  SLICE_BYTES = 16 * 1024, // longer rows are shared between tasks
  FILL_TASK_BYTES = 64 * 1024,
};

typedef enum { POSITIONS, SHORT_ROWS, LONG_ROWS, SCATTERED } method;

typedef struct {
  const tm_selection *plan;
  direction direction;
  method method;
  int64_t slices, slice_bytes;
  pattern pattern; // for SCATTERED
} job;

typedef struct {
  tm_mask_buffers mask;
  uint16_t set[TM_TILE_BYTES / LONG_ROW_BYTES]; // the positions of a tile's long rows
} buffers;
TM_FITS_WORKSPACE(buffers);

// Writes the base to `bytes` at `offset` of the spread side.
static void write_base(const tm_selection *plan, int64_t offset, int64_t bytes) {
  if (plan->base_kind == TM_BASE_CONTIGUOUS) {
    memcpy(plan->spread.data + offset, plan->base + offset, (size_t)bytes);
  } else if (plan->base_kind == TM_BASE_UNIFORM) {
    tm_fill(plan->spread.data + offset, bytes, plan->base, plan->width);
  }
}

static int kind_of_rows(int64_t bytes) {
#define LIST_KIND(kind) kind,
  static const int KINDS[] = {TM_ROW_KINDS(LIST_KIND)};
  int index = 0;
  while (KINDS[index] < bytes) {
    index++;
  }
  return index;
}

// Short rows that lie side by side in long runs.
static void move_short_rows(const job *work, const block *part) {
  int64_t row = part->row;
  const tm_selection *plan = work->plan;
  const int kind = kind_of_rows(plan->row_bytes);
  // A uniform base is written first, and bits may need shifting: both are done in cache.
  const int64_t in_cache = tm_min(TM_BLOCK, IN_CACHE_BYTES / plan->row_bytes / 64 * 64);
  const int64_t most =
      plan->spread.ndim == 1 && plan->base_kind != TM_BASE_UNIFORM ? part->n : in_cache;
  uint64_t shifted[TM_BLOCK_WORDS];
  tm_cursor cursor;
  tm_cursor_seek(&cursor, &plan->spread, part->first);
  for (int64_t done = 0; done < part->n;) {
    const int64_t n = tm_cursor_run(&cursor, tm_min(most, part->n - done));
    const uint64_t *bits = part->bits + done / 64;
    if (done % 64 != 0 || (n % 64 != 0 && done + n < part->n)) {
      for (int64_t i = 0; i < n; i += 64) {
        shifted[i / 64] = tm_bits_at(part->bits, done + i, tm_min(64, n - i));
      }
      bits = shifted;
    }
    char *spread = plan->spread.data + cursor.offset;
    char *packed = plan->packed + row * plan->row_bytes;
    const int64_t stop = work->direction == COMPRESS ? part->stop : plan->capacity;
    const tm_picks picks = {bits, n, stop - row, (int)plan->row_bytes};
    if (work->direction == COMPRESS) {
      row += tm_kernels.select.compress[kind](packed, spread, picks);
    } else {
      const char *base = spread;
      if (plan->base_kind == TM_BASE_CONTIGUOUS) {
        base = plan->base + cursor.offset;
      } else {
        write_base(plan, cursor.offset, n * plan->row_bytes);
      }
      row += tm_kernels.select.expand[kind](spread, base, packed, picks);
    }
    tm_cursor_advance(&cursor, n);
    done += n;
  }
}

// Writes the base to the rows of positions [first, last) of a block.
static void write_base_rows(const tm_selection *plan, const block *part, int64_t first,
                            int64_t last) {
  const int64_t bytes = part->to - part->from;
  const int64_t together = bytes == plan->row_bytes ? last - first : 1;
  for (int64_t i = first; i < last; i += together) {
    write_base(plan, (part->first + i) * plan->row_bytes + part->from, together * bytes);
  }
}

// Long rows that lie side by side. The gaps between set ones defeat the hardware's prefetcher, so
// each copy fetches a row further on.
static void move_long_rows(const job *work, const block *part, uint16_t *set) {
  const tm_selection *plan = work->plan;
  const int64_t row_bytes = plan->row_bytes;
  const int64_t bytes = part->to - part->from;
  int64_t count = 0;
  for (int64_t i = 0; i < part->n; i += 64) {
    for (uint64_t word = part->bits[i / 64]; word; word &= word - 1) {
      set[count++] = (uint16_t)(i + __builtin_ctzll(word));
    }
  }
  char *const spread = plan->spread.data + part->first * row_bytes + part->from;
  const int64_t lookahead = tm_ceil_div(PREFETCH_BYTES, bytes);
  const int64_t long_run = bytes == row_bytes ? tm_ceil_div(LONG_COPY_BYTES, bytes) : count + 1;
  for (int64_t k = 0; k < tm_min(lookahead, count) && bytes < LONG_COPY_BYTES; k++) {
    tm_prefetch(spread + set[k] * row_bytes, bytes);
  }
  int64_t passed = 0;
  for (int64_t k = 0, rows = 1; k < count; k += rows) {
    // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): long_run is at least 1
    rows = k + long_run <= count && set[k + long_run - 1] - set[k] == long_run - 1 ? long_run : 1;
    while (rows >= long_run && k + rows < count && set[k + rows] - set[k] == rows) {
      rows++;
    }
    if (plan->base_kind != TM_BASE_IN_PLACE) {
      write_base_rows(plan, part, passed, set[k]);
    }
    passed = set[k] + rows;
    char *own = spread + set[k] * row_bytes;
    char *packed = plan->packed + (part->row + k) * row_bytes + part->from;
    char *to = work->direction == COMPRESS ? packed : own;
    const char *from = work->direction == COMPRESS ? own : packed;
    if (rows * bytes >= LONG_COPY_BYTES || bytes < LONG_ROW_BYTES) { // a last slice may be short
      memcpy(to, from, (size_t)(rows * bytes));
    } else {
      const char *later = spread + set[tm_max(k, tm_min(k + lookahead, count - 1))] * row_bytes;
      tm_kernels.select.copy_and_prefetch(to, from, bytes, later);
    }
  }
  write_base_rows(plan, part, passed, part->n);
}

static void clear_last_bits(uint64_t *bits, int64_t n, int64_t excess) {
  for (uint64_t *word = bits + (n - 1) / 64; excess > 0; excess--) {
    while (!*word) {
      word--;
    }
    *word ^= UINT64_C(1) << (63 - __builtin_clzll(*word));
  }
}

static void move_tile(const job *work, buffers *room, int64_t tile, int64_t from, int64_t to) {
  const tm_selection *plan = work->plan;
  const int64_t first = tile * plan->tile;
  block part = {.first = first,
                .n = tm_min(plan->tile, plan->positions - first),
                .from = from,
                .to = to,
                .row = tm_min(plan->tile_counts[tile], plan->capacity),
                .stop = tm_min(plan->tile_counts[tile + 1], plan->capacity)};
  if (part.row == part.stop && plan->base_kind == TM_BASE_IN_PLACE) {
    return;
  }
  if (plan->bits && plan->tile_counts[tile + 1] <= plan->capacity) {
    part.bits = plan->bits + first / 64;
  } else {
    uint64_t *reloaded = room->mask.bits;
    const int64_t count = tm_load_bits(reloaded, &plan->mask, first, part.n, &room->mask);
    clear_last_bits(reloaded, part.n, count - (part.stop - part.row));
    part.bits = reloaded;
  }
  switch (work->method) {
  case POSITIONS:
    tm_kernels.select.positions(plan->packed + part.row * plan->row_bytes, first,
                                (tm_picks){part.bits, part.n, part.stop - part.row, plan->width});
    break;
  case SHORT_ROWS:
    move_short_rows(work, &part);
    break;
  case LONG_ROWS:
    move_long_rows(work, &part, room->set);
    break;
  default:
    write_base_rows(plan, &part, 0, part.n);
    tm_move_scattered(&work->pattern, work->direction, &part);
  }
}

// A task is one slice of the rows of one tile. Neighbouring slices are moved as one.
static void move_tasks(int64_t begin, int64_t end, void *opaque, void *workspace) {
  const job *work = opaque;
  for (int64_t tile = begin / work->slices; tile * work->slices < end; tile++) {
    const int64_t first = tm_max(begin - tile * work->slices, 0);
    const int64_t last = tm_min(end - tile * work->slices, work->slices);
    move_tile(work, workspace, tile, first * work->slice_bytes,
              tm_min(last * work->slice_bytes, work->plan->row_bytes));
  }
}

static method choose_method(const tm_selection *plan) {
  const tm_walk *spread = &plan->spread;
  const int64_t bytes = plan->row_bytes;
  if (!spread->data) {
    return POSITIONS;
  }
  if (plan->accumulate || bytes != plan->piece_bytes) {
    return SCATTERED;
  }
  if (bytes >= LONG_ROW_BYTES && tm_walk_is_dense(spread, bytes)) {
    return LONG_ROWS;
  }
  const bool long_runs = spread->ndim == 1 || spread->size[0] >= SHORTEST_VECTOR_RUN;
  return bytes < LONG_ROW_BYTES && spread->stride[0] == bytes && long_runs ? SHORT_ROWS : SCATTERED;
}

static void move_rows(tm_context *context, const tm_selection *plan, direction way) {
  const int64_t bytes = plan->row_bytes;
  if (bytes == 0) {
    return;
  }
  const bool one_piece = bytes == plan->piece_bytes;
  job work;
  work.plan = plan;
  work.direction = way;
  work.slices = 1;
  work.slice_bytes = bytes;
  work.method = choose_method(plan);
  if (work.method == SCATTERED) {
    tm_find_pattern(&work.pattern, plan);
  }
  if (bytes > SLICE_BYTES) {
    work.slice_bytes =
        one_piece ? SLICE_BYTES : tm_ceil_div(SLICE_BYTES, plan->piece_bytes) * plan->piece_bytes;
    work.slices = tm_ceil_div(bytes, work.slice_bytes);
  }
  // Dropped rows cost nothing unless a base is written, or they share cache lines with kept ones.
  const int64_t kept = tm_min(plan->tile_counts[plan->tiles], plan->capacity);
  const int64_t touched = plan->base_kind != TM_BASE_IN_PLACE
                              ? plan->positions * bytes
                              : tm_min(plan->positions * bytes, kept * tm_max(bytes, 64));
  tm_run_tasks(context, plan->tiles * work.slices, touched + kept * bytes, move_tasks, &work);
}

typedef struct {
  const tm_selection *plan;
  int64_t start;
} padding;

static void fill_tasks(int64_t begin, int64_t end, void *opaque, void *workspace) {
  (void)workspace;
  const padding *work = opaque;
  const tm_selection *plan = work->plan;
  const int64_t from = work->start + begin * FILL_TASK_BYTES;
  const int64_t to = tm_min(work->start + end * FILL_TASK_BYTES, plan->packed_bytes);
  tm_fill(plan->packed + from, to - from, &plan->fill, plan->width);
}

tm_status tm_cpu_compress(tm_context *context, const tm_selection *plan) {
  move_rows(context, plan, COMPRESS);
  padding work = {plan, tm_min(plan->tile_counts[plan->tiles], plan->capacity) * plan->row_bytes};
  const int64_t bytes = plan->packed_bytes - work.start;
  if (bytes > 0) {
    tm_run_tasks(context, tm_ceil_div(bytes, FILL_TASK_BYTES), bytes, fill_tasks, &work);
  }
  return TM_OK;
}

tm_status tm_cpu_expand(tm_context *context, const tm_selection *plan) {
  if (plan->capacity > 0) {
    move_rows(context, plan, plan->accumulate ? ACCUMULATE : EXPAND);
  } else if (plan->row_bytes > 0) { // `packed` may be NULL
    write_base(plan, 0, plan->positions * plan->row_bytes);
  }
  return TM_OK;
}
