// What compress and expand share.
//
// Both see the spread tensor as a sequence of units: the widest pieces, up to 16 bytes, that every
// row and address divides into. A warp takes a span of units, wherever rows begin and end, so that
// a few long rows fill the GPU as well as many short ones. Only the rows were scanned: the warp
// widens their bits to a bit for each unit. The set units of a span are consecutive on the packed
// side, and pass through shared memory so that both sides use whole vectors.
#ifndef TORCHMASK_CUDA_SPAN_CUH
#define TORCHMASK_CUDA_SPAN_CUH

#include "mask_index.cuh"

#include <initializer_list>

constexpr int SPAN_BYTES = 4096;
constexpr int STAGE_BYTES = 2048;

TM_SHARED constexpr int units_in(int bytes, int width) {
  return bytes / width < TILE ? bytes / width : TILE;
}

template <int Width> constexpr int SPAN = units_in(SPAN_BYTES, Width);
// A span is moved in rounds of this many units.
template <int Width> constexpr int ROUND = units_in(STAGE_BYTES, Width);
template <int Width> constexpr int ROUND_VECTORS = ROUND<Width> * Width / (WARP * VEC_BYTES);

template <class Walk> struct Selection {
  using Index = typename Walk::Index;
  char *spread, *packed;
  Index capacity;     // in units, and no more than there are
  Divisor<Index> row; // in units
  int span_rows;      // the most rows that a span can touch
  MaskIndex<Walk> index;
  Walk walk; // over the units of `spread`
};

// Each thread holds one word of its warp's span.
struct Span {
  char *packed;  // the place of its first set unit
  uint32_t bits; // the set units that fit on the packed side
  int before;    // such units in earlier words
};

// The set units of one round, on the packed side and in shared memory.
struct Round {
  int first; // unit within the span
  int before, count;
  char *packed, *stage;
};

// One thread's vector within a round.
struct Picks {
  int first;     // unit within the span
  uint32_t bits; // for each lane
  char *stage;   // the place of the first set lane
};

// `also` holds any further addresses and sizes that a unit must divide.
static inline int unit_width(const tm_selection &plan, uintptr_t also) {
  uintptr_t addresses = also | reinterpret_cast<uintptr_t>(plan.spread.data) |
                        reinterpret_cast<uintptr_t>(plan.packed);
  for (const tm_walk *walk : {&plan.spread, &plan.pieces}) {
    for (int d = 0; d < walk->ndim; d++) {
      addresses |= static_cast<uintptr_t>(walk->stride[d]);
    }
  }
  int width = plan.width;
  while (width < VEC_BYTES &&
         (addresses | plan.piece_bytes) % (2 * static_cast<size_t>(width)) == 0) {
    width *= 2;
  }
  return width;
}

static inline tm_walk walk_of_units(const tm_selection &plan, int width) {
  tm_walk units = {plan.spread.data, 1, {plan.piece_bytes / width}, {width}};
  extend(units, plan.pieces.ndim, plan.pieces.size, plan.pieces.stride);
  extend(units, plan.spread.ndim, plan.spread.size, plan.spread.stride);
  return units;
}

template <class Walk>
static Selection<Walk> selection_of(const tm_selection &plan, const tm_walk &units, int width) {
  using Index = typename Walk::Index;
  const int64_t row = plan.row_bytes / width;
  const int64_t rows = plan.capacity < plan.positions ? plan.capacity : plan.positions;
  const int span = units_in(SPAN_BYTES, width);
  return {units.data,
          plan.packed,
          static_cast<Index>(rows * row),
          divisor<Index>(row),
          row == 1 ? span : static_cast<int>(span / row) + 2,
          mask_index_of<Walk>(plan),
          Walk(units)};
}

static inline int64_t blocks_for_spans(int64_t units, int width) {
  return divide_up(divide_up(units, units_in(SPAN_BYTES, width)), WARPS);
}

template <int Width, class Index> TM_DEVICE Index span_start() {
  return (Index{blockIdx.x} * WARPS + warp_in_block()) * SPAN<Width>;
}

// Turns a warp's words of row bits into words of unit bits. The span starts `within` units into the
// row at bit `first_row`.
template <class Index>
TM_DEVICE uint32_t widen(uint32_t row_word, int first_row, Index within,
                         const Divisor<Index> &row) {
  Index rows_on = within + static_cast<Index>(thread_in_warp()) * WORD;
  int run = clamped(row.value - take_coordinate(rows_on, row), WORD);
  const int at = first_row + static_cast<int>(rows_on);
  const uint32_t low = __shfl_sync(WHOLE_WARP, row_word, at / WORD);
  const uint32_t high = __shfl_sync(WHOLE_WARP, row_word, at / WORD + 1);
  uint32_t rows = __funnelshift_r(low, high, at % WORD);
  uint32_t units = 0;
  for (int done = 0; done < WORD; done += run, run = clamped(row.value, WORD), rows >>= 1) {
    units |= (rows & 1 ? low_bits(run) : 0) << done;
  }
  return units;
}

// For a whole warp whose span starts before the end.
template <int Width, class Walk> TM_DEVICE Span read_span(const Selection<Walk> &of) {
  using Index = typename Walk::Index;
  const MaskIndex<Walk> &index = of.index;
  Index row = span_start<Width, Index>();
  const Index within = take_coordinate(row, of.row);
  const Index tile = row / TILE;
  const int in_word = static_cast<int>(row % WORD);
  const int64_t before_group = index.before_group[tile / GROUP];
  const int before_tile = index.before_tile[tile];
  const uint32_t earlier = mask_word(index, tile * TILE, static_cast<int>(row % TILE), true);
  Span span;
  span.bits = mask_word(index, row - in_word, in_word + of.span_rows, true);
  Index rank = static_cast<Index>(before_group + before_tile + warp_sum(__popc(earlier)));
  if (of.row.value > 1) {
    span.bits = widen(span.bits, in_word, within, of.row);
    span.bits = thread_in_warp() < SPAN<Width> / WORD ? span.bits : 0;
    rank = rank * of.row.value + (__shfl_sync(WHOLE_WARP, span.bits, 0) & 1 ? within : 0);
  }

  const int room = clamped(difference(of.capacity, rank), SPAN<Width>);
  span.packed = of.packed + (room > 0 ? uint64_t{rank} * Width : 0);
  span.before = clamped(warp_running_sum(__popc(span.bits)) - __popc(span.bits), room);
  while (span.before + __popc(span.bits) > room) {
    span.bits &= low_bits(WORD - 1 - __clz(static_cast<int>(span.bits)));
  }
  return span;
}

// For a whole warp. The stage is as misaligned as the packed side.
template <int Width> TM_DEVICE Round read_round(const Span &span, int first) {
  __shared__ uint4 stages[WARPS][ROUND<Width> * Width / VEC_BYTES + 1];
  Round round;
  round.first = first;
  round.before = __shfl_sync(WHOLE_WARP, span.before, first / WORD);
  const int last_word = (first + ROUND<Width>) / WORD - 1;
  round.count = __shfl_sync(WHOLE_WARP, span.before + __popc(span.bits), last_word) - round.before;
  round.packed = span.packed + static_cast<ptrdiff_t>(round.before) * Width;
  round.stage =
      reinterpret_cast<char *>(stages[warp_in_block()]) + misalignment(round.packed, VEC_BYTES);
  return round;
}

// For a whole warp.
template <int Width> TM_DEVICE Picks read_picks(const Span &span, const Round &round, int k) {
  constexpr int LANES = VEC_BYTES / Width;
  const int at = round.first + (k * WARP + thread_in_warp()) * LANES;
  const uint32_t word = __shfl_sync(WHOLE_WARP, span.bits, at / WORD);
  const int before = __shfl_sync(WHOLE_WARP, span.before, at / WORD) - round.before;
  const int offset = (before + __popc(word & low_bits(at % WORD))) * Width;
  return {at, word >> (at % WORD) & low_bits(LANES), round.stage + offset};
}

// For a whole warp. Copies a round between two addresses that are equally misaligned: vectors in
// the middle, while half of the threads take the units before them and half those after.
template <int Width> TM_DEVICE void copy_round(char *to, const char *from, const Round &round) {
  constexpr int EDGE = Width < 8 ? Width : 8;
  const int lane = thread_in_warp();
  const int bytes = round.count * Width;
  const int head = clamped((VEC_BYTES - misalignment(round.packed, VEC_BYTES)) % VEC_BYTES, bytes);
  const int tail = bytes - (bytes - head) % VEC_BYTES;
  const int edge_at = lane < WARP / 2 ? lane * EDGE : tail + (lane - WARP / 2) * EDGE;
  const bool has_edge = edge_at < (lane < WARP / 2 ? head : bytes);

  Vec middle[ROUND_VECTORS<Width>];
#pragma unroll
  for (int k = 0; k < ROUND_VECTORS<Width>; k++) {
    const int at = head + (k * WARP + lane) * VEC_BYTES;
    middle[k] = at < tail ? load_aligned<VEC_BYTES>(from + at) : Vec{};
  }
  if (has_edge) {
    store_aligned<EDGE>(to + edge_at, load_aligned<EDGE>(from + edge_at));
  }
#pragma unroll
  for (int k = 0; k < ROUND_VECTORS<Width>; k++) {
    const int at = head + (k * WARP + lane) * VEC_BYTES;
    if (at < tail) {
      store_aligned<VEC_BYTES>(to + at, middle[k]);
    }
  }
}

#endif
