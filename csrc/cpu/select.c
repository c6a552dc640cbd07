// The second pass of a selection: each tile moves its own rows, to or from where the scan put them.
#include "../layout.h"
#include "cpu.h"

enum {
  SHORTEST_VECTOR_RUN = 32, // below this, lining up a run's bits costs more than it saves
  LONG_ROW_BYTES = 128,     // from here, writing a row twice costs more than choosing
  SLICE_BYTES = 16 * 1024,  // longer rows are shared between tasks
  OFFSETS = 512,
  FILL_TASK_BYTES = 64 * 1024,
};

typedef enum { COMPRESS, EXPAND, ACCUMULATE } direction;

typedef struct {
  const tm_selection *plan;
  direction direction;
  bool by_vector;
  int64_t slices, slice_bytes;
} job;

// Up to TM_BLOCK positions, and the bytes [from, to) of their rows.
typedef struct {
  const uint64_t *bits;
  int64_t first, n;
  int64_t from, to;
  int64_t row;  // the next packed row
  int64_t stop; // the first packed row that is not this tile's
} block;

// Writes the base to `bytes` at `offset` of the spread side.
static void write_base(const tm_selection *plan, int64_t offset, int64_t bytes) {
  if (plan->base_kind == TM_BASE_CONTIGUOUS) {
    memcpy(plan->spread.data + offset, plan->base + offset, (size_t)bytes);
  } else if (plan->base_kind == TM_BASE_UNIFORM) {
    tm_fill(plan->spread.data + offset, bytes, plan->base, plan->width);
  }
}

// The `n` bits from bit `start` on, moved down to bit 0.
static void shift_bits(uint64_t *to, const uint64_t *from, int64_t start, int64_t n) {
  const int shift = (int)(start % 64);
  from += start / 64;
  for (; n > 0; n -= 64, from++) {
    const uint64_t word =
        from[0] >> shift | (shift > 0 && shift + n > 64 ? from[1] << (64 - shift) : 0);
    *to++ = n < 64 ? word & ((UINT64_C(1) << n) - 1) : word;
  }
}

// Rows of 1, 2, 4, 8 or 16 bytes that lie side by side in long runs.
static void move_by_vector(const job *work, block *part) {
  const tm_selection *plan = work->plan;
  const int width = tm_width_index(plan->row_bytes);
  uint64_t shifted[TM_BLOCK_WORDS];
  tm_cursor cursor;
  tm_cursor_seek(&cursor, &plan->spread, part->first);
  for (int64_t done = 0; done < part->n;) {
    const int64_t n = tm_cursor_run(&cursor, part->n - done);
    const uint64_t *bits = part->bits;
    if (n < part->n) {
      shift_bits(shifted, bits, done, n);
      bits = shifted;
    }
    char *spread = plan->spread.data + cursor.offset;
    char *packed = plan->packed + part->row * plan->row_bytes;
    if (work->direction == COMPRESS) {
      part->row +=
          tm_kernels->select->compress[width](packed, spread, bits, n, part->stop - part->row);
    } else {
      const char *base = spread;
      if (plan->base_kind == TM_BASE_CONTIGUOUS) {
        base = plan->base + cursor.offset;
      } else {
        write_base(plan, cursor.offset, n * plan->row_bytes);
      }
      part->row += tm_kernels->select->expand[width](spread, base, packed, bits, n,
                                                     plan->capacity - part->row);
    }
    tm_cursor_advance(&cursor, n);
    done += n;
  }
}

TM_INLINE void move_bytes(direction way, tm_dtype dtype, char *spread, char *packed,
                          int64_t bytes) {
  if (way == ACCUMULATE) {
    tm_kernels->reduce->add(spread, packed, dtype, bytes);
  } else {
    tm_copy_short(way == EXPAND ? spread : packed, way == EXPAND ? packed : spread, bytes);
  }
}

TM_INLINE void move_pieces(const tm_selection *plan, direction way, const block *part, char *spread,
                           char *packed, int64_t piece) {
  const int64_t stride = plan->pieces.stride[0];
  int64_t left = (part->to - part->from) / piece;
  tm_cursor cursor;
  tm_cursor_seek(&cursor, &plan->pieces, part->from / piece);
  packed += part->from;
  while (left > 0) {
    const int64_t run = tm_cursor_run(&cursor, left);
    char *first = spread + cursor.offset;
    for (int64_t i = 0; i < run; i++, packed += piece) {
      move_bytes(way, plan->dtype, first + i * stride, packed, piece);
    }
    tm_cursor_advance(&cursor, run);
    left -= run;
  }
}

// `piece` is the plan's piece_bytes, as a constant where it is small.
TM_INLINE void move_set_rows(const tm_selection *plan, direction way, block *part,
                             const uint64_t *bits, const int64_t *offsets, int64_t n,
                             int64_t piece) {
  const int64_t row_bytes = plan->row_bytes;
  const int64_t from = part->from;
  const int64_t bytes = part->to - from;
  char *const spread = plan->spread.data;
  int64_t row = part->row;
  char *packed = plan->packed + row * row_bytes;
  for (int64_t i = 0; i < n; i += 64) {
    for (uint64_t word = bits[i / 64]; word; word &= word - 1, row++, packed += row_bytes) {
      char *own = spread + offsets[i + __builtin_ctzll(word)];
      if (piece != row_bytes) {
        move_pieces(plan, way, part, own, packed, piece);
      } else if (piece <= SLICE_BYTES) {
        move_bytes(way, plan->dtype, own, packed, piece);
      } else {
        move_bytes(way, plan->dtype, own + from, packed + from, bytes);
      }
    }
  }
  part->row = row;
}

TM_INLINE void move_set_rows_by_piece(const tm_selection *plan, direction way, block *part,
                                      const uint64_t *bits, const int64_t *offsets, int64_t n) {
  switch (plan->piece_bytes) {
  case 1:
    move_set_rows(plan, way, part, bits, offsets, n, 1);
    break;
  case 2:
    move_set_rows(plan, way, part, bits, offsets, n, 2);
    break;
  case 4:
    move_set_rows(plan, way, part, bits, offsets, n, 4);
    break;
  case 8:
    move_set_rows(plan, way, part, bits, offsets, n, 8);
    break;
  default:
    move_set_rows(plan, way, part, bits, offsets, n, plan->piece_bytes);
  }
}

static void list_offsets(int64_t *offsets, const tm_walk *walk, int64_t first, int64_t n) {
  const int64_t stride = walk->stride[0];
  tm_cursor cursor;
  tm_cursor_seek(&cursor, walk, first);
  while (n > 0) {
    const int64_t run = tm_cursor_run(&cursor, n);
    for (int64_t i = 0, offset = cursor.offset; i < run; i++, offset += stride) {
      *offsets++ = offset;
    }
    tm_cursor_advance(&cursor, run);
    n -= run;
  }
}

static void write_base_rows(const tm_selection *plan, const block *part, const uint64_t *bits,
                            int64_t first, int64_t n) {
  if (plan->row_bytes < LONG_ROW_BYTES) {
    write_base(plan, first * plan->row_bytes, n * plan->row_bytes);
    return;
  }
  for (int64_t i = 0; i < n; i++) {
    if (!(bits[i / 64] >> i % 64 & 1)) {
      write_base(plan, (first + i) * plan->row_bytes + part->from, part->to - part->from);
    }
  }
}

// Rows of any size and layout.
static void move_by_row(const job *work, block *part) {
  const tm_selection *plan = work->plan;
  int64_t offsets[OFFSETS];
  for (int64_t done = 0; done < part->n; done += OFFSETS) {
    const int64_t n = tm_min(OFFSETS, part->n - done);
    const uint64_t *bits = part->bits + done / 64;
    if (plan->base_kind != TM_BASE_IN_PLACE) {
      write_base_rows(plan, part, bits, part->first + done, n);
    }
    uint64_t any = 0;
    for (int64_t i = 0; i < n; i += 64) {
      any |= bits[i / 64];
    }
    if (!any) {
      continue;
    }
    list_offsets(offsets, &plan->spread, part->first + done, n);
    if (work->direction == COMPRESS) {
      move_set_rows_by_piece(plan, COMPRESS, part, bits, offsets, n);
    } else if (work->direction == EXPAND) {
      move_set_rows_by_piece(plan, EXPAND, part, bits, offsets, n);
    } else {
      move_set_rows(plan, ACCUMULATE, part, bits, offsets, n, plan->piece_bytes);
    }
  }
}

static void write_positions(const tm_selection *plan, block *part) {
  tm_i64 *indices = (tm_i64 *)plan->packed;
  int64_t row = part->row;
  for (int64_t i = 0; i < part->n; i += 64) {
    const int64_t first = part->first + i;
    for (uint64_t word = part->bits[i / 64]; word; word &= word - 1) {
      indices[row++] = first + __builtin_ctzll(word);
    }
  }
  part->row = row;
}

static void clear_last_bits(uint64_t *bits, int64_t n, int64_t excess) {
  for (uint64_t *word = bits + (n - 1) / 64; excess > 0; excess--) {
    while (!*word) {
      word--;
    }
    *word ^= UINT64_C(1) << (63 - __builtin_clzll(*word));
  }
}

static void move_tile(const job *work, int64_t tile, int64_t from, int64_t to) {
  const tm_selection *plan = work->plan;
  const bool all_fit = plan->tile_counts[tile + 1] <= plan->capacity;
  const int64_t last = tm_min((tile + 1) * plan->tile, plan->positions);
  uint64_t reloaded[TM_BLOCK_WORDS];
  block part = {.from = from,
                .to = to,
                .row = tm_min(plan->tile_counts[tile], plan->capacity),
                .stop = tm_min(plan->tile_counts[tile + 1], plan->capacity)};
  for (part.first = tile * plan->tile; part.first < last; part.first += TM_BLOCK) {
    part.n = tm_min(TM_BLOCK, last - part.first);
    if (part.row == part.stop) {
      if (plan->base_kind == TM_BASE_IN_PLACE) {
        return;
      }
      memset(reloaded, 0, sizeof reloaded);
      part.bits = reloaded;
    } else if (plan->bits && all_fit) {
      part.bits = plan->bits + part.first / 64;
    } else {
      const int64_t count = tm_load_bits(reloaded, &plan->mask, part.first, part.n);
      clear_last_bits(reloaded, part.n, count - (part.stop - part.row));
      part.bits = reloaded;
    }
    if (!plan->spread.data) {
      write_positions(plan, &part);
    } else if (work->by_vector) {
      move_by_vector(work, &part);
    } else {
      move_by_row(work, &part);
    }
  }
}

// A task is one slice of the rows of one tile. Neighbouring slices are moved as one.
static void move_tasks(int64_t begin, int64_t end, void *opaque) {
  const job *work = opaque;
  for (int64_t tile = begin / work->slices; tile * work->slices < end; tile++) {
    const int64_t first = tm_max(begin - tile * work->slices, 0);
    const int64_t last = tm_min(end - tile * work->slices, work->slices);
    move_tile(work, tile, first * work->slice_bytes,
              tm_min(last * work->slice_bytes, work->plan->row_bytes));
  }
}

static void move_rows(tm_context *context, const tm_selection *plan, direction way) {
  const int64_t bytes = plan->row_bytes;
  if (bytes == 0) {
    return;
  }
  const bool one_piece = bytes == plan->piece_bytes;
  job work = {plan, way, false, 1, bytes};
  work.by_vector = way != ACCUMULATE && one_piece && bytes <= TM_MAX_WIDTH &&
                   (bytes & (bytes - 1)) == 0 && plan->spread.stride[0] == bytes &&
                   (plan->spread.ndim == 1 || plan->spread.size[0] >= SHORTEST_VECTOR_RUN);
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

static void fill_tasks(int64_t begin, int64_t end, void *opaque) {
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
