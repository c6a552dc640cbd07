// Selection in layouts that no vector kernel reads: it visits the set bits one by one.
#include "../plan/layout.h"
#include "select.h"

enum { BAND = 16 };

TM_INLINE void move_bytes(direction way, tm_dtype dtype, char *spread, char *packed,
                          int64_t bytes) {
  if (way == ACCUMULATE) {
    tm_kernels.reduce.add(spread, packed, dtype, bytes);
  } else {
    tm_copy_short(way == COMPRESS ? packed : spread, way == COMPRESS ? spread : packed, bytes);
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

// Moves the rows at the set bits of `word`, and returns the next packed row. `piece` is the plan's
// piece_bytes, and `simple` says that a row is one piece and one slice.
TM_INLINE char *move_word(const tm_selection *plan, direction way, const block *part, char *spread,
                          const int64_t *offsets, uint64_t word, char *packed, int64_t piece,
                          bool simple) {
  const int64_t step = way == FILL ? 0 : simple ? piece : plan->row_bytes;
  if (way == FILL && word >> 63 && __builtin_popcountll(word) > 48) {
    // A fixed number of stores, so that no mispredicted branch interrupts their cache misses.
    const tm_value value = plan->fill;
#pragma GCC unroll 8
    for (int i = 0; i < 64; i++) {
      memcpy(spread + offsets[word >> i & 1 ? i : 63], &value, (size_t)tm_min(piece, sizeof value));
    }
    return packed;
  }
  for (; word; word &= word - 1, packed += step) {
    char *own = spread + offsets[__builtin_ctzll(word)];
    if (simple) {
      move_bytes(way, plan->dtype, own, packed, piece);
    } else if (piece == step) {
      move_bytes(way, plan->dtype, own + part->from, packed + part->from, part->to - part->from);
    } else {
      move_pieces(plan, way, part, own, packed, piece);
    }
  }
  return packed;
}

// Part of a run of the pattern.
typedef struct {
  char *spread, *packed;
  int64_t start;     // within the run
  int64_t first_bit; // within the block
  int64_t length;
} stretch;

static int64_t count_bits(const uint64_t *bits, int64_t start, int64_t n) {
  int64_t count = 0;
  for (int64_t i = 0; i < n; i += 64) {
    count += __builtin_popcountll(tm_bits_at(bits, start + i, tm_min(64, n - i)));
  }
  return count;
}

// Goes along a band of runs together.
TM_INLINE void move_set_rows(const pattern *layout, direction way, const block *part, int64_t piece,
                             bool simple) {
  const tm_selection *plan = layout->plan;
  char *packed = way == FILL ? (char *)&plan->fill : plan->packed + part->row * plan->row_bytes;
  tm_cursor cursor;
  tm_cursor_seek(&cursor, &layout->runs, part->first);
  for (int64_t done = 0; done < part->n;) {
    stretch band[BAND];
    int runs = 0;
    int64_t longest = 0;
    for (; runs < layout->band && done < part->n; runs++) {
      if (runs > 0 && way != FILL) {
        const stretch *last = &band[runs - 1];
        packed += count_bits(part->bits, last->first_bit, last->length) * plan->row_bytes;
      }
      const int64_t length = tm_cursor_run(&cursor, part->n - done);
      band[runs] =
          (stretch){plan->spread.data + cursor.offset, packed, cursor.index[0], done, length};
      longest = tm_max(longest, length);
      tm_cursor_advance(&cursor, length);
      done += length;
    }
    for (int64_t i = 0; i < longest; i += layout->step) {
      for (stretch *run = band; run < band + runs; run++) {
        const uint64_t word = i < run->length ? tm_bits_at(part->bits, run->first_bit + i,
                                                           tm_min(layout->step, run->length - i))
                                              : 0;
        if (word) {
          const int64_t at = run->start + i;
          const int64_t periods = layout->period == 1 ? at : at / layout->period;
          run->packed = move_word(plan, way, part, run->spread + periods * layout->stride,
                                  layout->offsets + (at - periods * layout->period), word,
                                  run->packed, piece, simple);
        }
      }
    }
    packed = runs > 0 ? band[runs - 1].packed : packed;
  }
}

TM_INLINE void move_set_rows_of(const pattern *layout, direction way, const block *part,
                                int64_t piece) {
  if (way == FILL || (piece == layout->plan->row_bytes && piece == part->to - part->from)) {
    move_set_rows(layout, way, part, piece, true);
  } else {
    move_set_rows(layout, way, part, piece, false);
  }
}

TM_INLINE void move_set_rows_by_piece(const pattern *layout, direction way, const block *part) {
  switch (layout->plan->piece_bytes) {
  case 1:
    move_set_rows_of(layout, way, part, 1);
    break;
  case 2:
    move_set_rows_of(layout, way, part, 2);
    break;
  case 4:
    move_set_rows_of(layout, way, part, 4);
    break;
  case 8:
    move_set_rows_of(layout, way, part, 8);
    break;
  default:
    move_set_rows_of(layout, way, part, layout->plan->piece_bytes);
  }
}

void tm_move_scattered(const pattern *layout, direction way, const block *part) {
  if (way == COMPRESS) {
    move_set_rows_by_piece(layout, COMPRESS, part);
  } else if (way == EXPAND) {
    move_set_rows_by_piece(layout, EXPAND, part);
  } else {
    move_set_rows_of(layout, ACCUMULATE, part, layout->plan->piece_bytes);
  }
}

void tm_find_pattern(pattern *layout, const tm_selection *plan) {
  const tm_walk *spread = &plan->spread;
  layout->plan = plan;
  int folded = 0;
  layout->period = 1;
  for (; folded < spread->ndim - 1 && layout->period * spread->size[folded] < 64; folded++) {
    layout->period *= spread->size[folded];
  }
  layout->stride = spread->stride[folded];
  tm_walk *runs = &layout->runs;
  runs->ndim = spread->ndim - folded;
  runs->size[0] = layout->period * spread->size[folded];
  runs->stride[0] = 0;
  for (int d = 1; d < runs->ndim; d++) {
    runs->size[d] = spread->size[folded + d];
    runs->stride[d] = spread->stride[folded + d];
  }
  layout->band = runs->ndim > 1 && runs->stride[1] < tm_min(layout->stride, 64) ? BAND : 1;
  // Lines this far apart compete for a few cache sets, so only a few stay for the next run.
  layout->step = layout->band > 1 && layout->stride % 1024 == 0 ? 8 : 64;
  tm_cursor cursor;
  tm_cursor_seek(&cursor, spread, 0);
  for (int64_t i = 0; i < tm_min(runs->size[0], layout->period + 64); i++) {
    layout->offsets[i] = cursor.offset;
    tm_cursor_advance(&cursor, 1);
  }
}

static void fill_blocks(int64_t begin, int64_t end, void *opaque, void *workspace) {
  const pattern *layout = opaque;
  tm_mask_buffers *room = workspace;
  for (int64_t index = begin; index < end; index++) {
    block part = {.bits = room->bits, .first = index * TM_BLOCK};
    part.n = tm_min(TM_BLOCK, layout->plan->positions - part.first);
    tm_load_bits(room->bits, &layout->plan->mask, part.first, part.n, room);
    move_set_rows_by_piece(layout, FILL, &part);
  }
}

void tm_fill_set_elements(tm_context *context, const tm_nest *nest, const void *element) {
  tm_selection plan;
  plan.positions = nest->numel;
  plan.dtype = TM_OPAQUE;
  plan.piece_bytes = plan.row_bytes = nest->operand[TM_OUT].width;
  memcpy(&plan.fill, element, (size_t)plan.row_bytes);
  tm_nest_walk(nest, TM_MASK, 0, nest->ndim, &plan.mask);
  tm_nest_walk(nest, TM_OUT, 0, nest->ndim, &plan.spread);
  pattern layout;
  tm_find_pattern(&layout, &plan);
  tm_run_tasks(context, tm_ceil_div(nest->numel, TM_BLOCK), nest->numel * plan.row_bytes,
               fill_blocks, &layout);
}
