// A selection for each sample.
//
// A block takes a chunk of one sample's positions. In a short sample it counts those before it for
// itself, and for long ones an earlier launch has counted each chunk. Where rows are wide, several
// blocks share a chunk, each with a slice of the copying. Rows move in units, the widest that every
// address allows.
#include "asserts.cuh"
#include "walk.cuh"

#include <initializer_list>

namespace {

constexpr int OWN = 4; // positions of a tile for each thread, and units that it has in flight
constexpr int TILE = OWN * THREADS;
constexpr int LONGEST_SHORT_SAMPLE = 32 * TILE;
constexpr int BUSY_BLOCKS = 1024;

struct Check {
  Name name;
  tm_check check;
  tm_purpose purpose;
  int64_t samples, offered;
  const int64_t *counts;
};

struct Division {
  int64_t chunk;
  unsigned chunks, slices;
};

struct Walks {
  tm_walk mask_starts, spread_starts, mask, spread, row;
};

template <class Walk> struct SampleArgs {
  const char *mask;
  char *spread; // null for positions
  char *packed;
  const int64_t *counts;
  typename Walk::Index *chunk_counts; // null for short samples
  int64_t capacity;
  bool expands;
  Vec fill;
  Division work;
  Divisor<typename Walk::Index> units; // in a row
  Walk mask_starts, spread_starts, mask_walk, spread_walk, row;
};

} // namespace

TM_KERNEL check_samples(const __grid_constant__ Check args) {
  __shared__ int fails[THREADS];
  const int64_t sample = block_in_grid() * THREADS + thread_in_block();
  const bool bad =
      sample < args.samples && !tm_count_fits(args.check, args.counts[sample], args.offered);
  fails[thread_in_block()] = bad;
  if (__syncthreads_or(bad) && thread_in_block() == 0) { // one voice, so that lines do not mix
    int64_t culprit = sample;
    while (!fails[culprit - sample]) {
      culprit++;
    }
    check_count(args.name, args.check, args.purpose, args.counts[culprit], args.offered, culprit);
  }
}

// For a whole block. Returns the sum over earlier threads, and adds that over all to `total`.
template <class Index> TM_DEVICE Index sum_before(Index own, Index &total) {
  __shared__ Index by_warp[WARPS];
  const Index through = warp_running_sum(own);
  __syncthreads();
  if (thread_in_warp() == WARP - 1) {
    by_warp[warp_in_block()] = through;
  }
  __syncthreads();
  Index before = through - own;
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++) {
    before += warp < warp_in_block() ? by_warp[warp] : 0;
    total += by_warp[warp];
  }
  return before;
}

template <class Index> TM_DEVICE Index block_sum(Index own) {
  Index total = 0;
  sum_before(own, total);
  return total;
}

// This thread's share of the set positions. `end` is a multiple of a tile, or the mask's.
template <class Walk, class Index = typename Walk::Index>
TM_DEVICE Index count_own(const Walk &walk, const char *mask, Index start, Index end) {
  Index own = 0;
  for (Index at = start + threadIdx.x * VEC_BYTES; at < end; at += THREADS * VEC_BYTES) {
    const Vec set = to_bools(load_lanes<1>(walk, mask, at));
    own += __popc(set.word[0] | set.word[1] << 1 | set.word[2] << 2 | set.word[3] << 3);
  }
  return own;
}

template <class Walk> TM_KERNEL count_chunks(const __grid_constant__ SampleArgs<Walk> args) {
  using Index = typename Walk::Index;
  const Index sample = blockIdx.x / args.work.chunks;
  const auto chunk = static_cast<Index>(args.work.chunk);
  const Index start = blockIdx.x % args.work.chunks * chunk;
  const Index end = args.mask_walk.numel - start < chunk ? args.mask_walk.numel : start + chunk;
  const char *mask = args.mask + offset_of(args.mask_starts, sample);
  const Index count = block_sum(count_own(args.mask_walk, mask, start, end));
  if (thread_in_block() == 0) {
    args.chunk_counts[blockIdx.x] = count;
  }
}

template <class Walk, class Index = typename Walk::Index>
TM_DEVICE Index count_before(const SampleArgs<Walk> &args, const char *mask, Index sample,
                             unsigned chunk) {
  if (!args.chunk_counts) {
    const auto end = static_cast<Index>(chunk * args.work.chunk);
    return block_sum(count_own(args.mask_walk, mask, Index{0}, end));
  }
  Index own = 0;
  for (unsigned earlier = threadIdx.x; earlier < chunk; earlier += THREADS) {
    own += args.chunk_counts[sample * args.work.chunks + earlier];
  }
  return block_sum(own);
}

// Moves this block's slice of `rows` rows, which lie at `places` from position `tile` on.
template <int Unit, class Walk, class Index = typename Walk::Index>
TM_DEVICE void move_rows(const SampleArgs<Walk> &args, char *spread, char *packed, Index tile,
                         const uint16_t *places, Index rows) {
  const Index items = rows * args.units.value;
  const Index step = Index{args.work.slices} * TILE;
  for (Index first = Index{blockIdx.x % args.work.slices} * TILE + threadIdx.x; first < items;
       first += step) {
    Vec values[OWN];
    char *targets[OWN];
#pragma unroll
    for (int k = 0; k < OWN; k++) {
      Index item = first + k * THREADS;
      targets[k] = nullptr;
      if (item < items) {
        char *const dense = packed + uint64_t{item} * Unit;
        const Index column = take_coordinate(item, args.units);
        const Index position = tile + places[item];
        char *const loose =
            spread ? spread + offset_of(args.spread_walk, position) + offset_of(args.row, column)
                   : nullptr;
        values[k] = loose ? load_aligned<Unit>(args.expands ? dense : loose) : from_bits(position);
        targets[k] = args.expands ? loose : dense;
      }
    }
#pragma unroll
    for (int k = 0; k < OWN; k++) {
      if (targets[k]) {
        store_aligned<Unit>(targets[k], values[k]);
      }
    }
  }
}

template <int Unit, class Walk>
TM_KERNEL move_samples(const __grid_constant__ SampleArgs<Walk> args) {
  using Index = typename Walk::Index;
  __shared__ uint16_t places[TILE];
  const unsigned blocks = args.work.chunks * args.work.slices; // for each sample
  const Index sample = blockIdx.x / blocks;
  const auto capacity = static_cast<Index>(args.capacity);
  const uint64_t row_bytes = uint64_t{args.units.value} * Unit;
  const char *mask = args.mask + offset_of(args.mask_starts, sample);
  char *spread = args.spread ? args.spread + offset_of(args.spread_starts, sample) : nullptr;
  char *packed = args.packed + uint64_t{sample} * capacity * row_bytes;

  const unsigned chunk = blockIdx.x % blocks / args.work.slices;
  const auto start = static_cast<Index>(chunk * args.work.chunk);
  Index done = chunk ? count_before(args, mask, sample, chunk) : 0;
  for (Index tile = start; tile < args.mask_walk.numel && done < capacity &&
                           tile - start < static_cast<Index>(args.work.chunk);
       tile += TILE) {
    const uint32_t set =
        to_bools(load_lanes<1, OWN>(args.mask_walk, mask, tile + threadIdx.x * OWN).word[0]);
    Index rows = 0;
    Index slot = sum_before(static_cast<Index>(__popc(set)), rows);
#pragma unroll
    for (int k = 0; k < OWN; k++) {
      if (set >> 8 * k & 1) {
        places[slot++] = static_cast<uint16_t>(thread_in_block() * OWN + k);
      }
    }
    __syncthreads();
    move_rows<Unit>(args, spread, packed + done * row_bytes, tile, places,
                    rows < capacity - done ? rows : capacity - done);
    done += rows;
  }

  const uint64_t end = args.expands ? 0 : uint64_t{capacity} * args.units.value;
  const uint64_t used = static_cast<uint64_t>(args.counts[sample]) * args.units.value;
  for (uint64_t item = used + uint64_t{blockIdx.x % blocks} * THREADS + threadIdx.x; item < end;
       item += uint64_t{blocks} * THREADS) {
    const bool second_half = Unit == 8 && item % 2 == 1; // of an element of 16 bytes
    store_aligned<Unit>(packed + item * Unit, second_half ? lane_of<8>(args.fill, 1) : args.fill);
  }
}

static int unit_of(const tm_samples &plan) {
  const tm_selection &one = plan.first;
  uint64_t bits = VEC_BYTES | static_cast<uint64_t>(one.piece_bytes) |
                  reinterpret_cast<uintptr_t>(one.spread.data) |
                  reinterpret_cast<uintptr_t>(one.packed);
  for (const tm_walk *walk : {&plan.spread_starts, &one.spread, &one.pieces}) {
    for (int d = 0; one.spread.data && d < walk->ndim; d++) {
      bits |= static_cast<uint64_t>(walk->stride[d]);
    }
  }
  return 1 << __builtin_ctzll(bits);
}

static Division divide_work(const tm_samples &plan, int64_t units) {
  const int64_t positions = plan.first.positions;
  const int wanted = clamped(divide_up(BUSY_BLOCKS, plan.samples), BUSY_BLOCKS);
  const int64_t chunk = divide_up(divide_up(positions, wanted), TILE) * TILE;
  const int64_t chunks = divide_up(positions, chunk);
  const int64_t in_tile = divide_up(clamped(positions, TILE) * units, 2 * TILE);
  const int slices = clamped(in_tile, static_cast<int>(divide_up(wanted, chunks)));
  return {chunk, static_cast<unsigned>(chunks), static_cast<unsigned>(slices)};
}

template <class Walk>
static tm_status launch_samples(tm_context *context, const tm_samples &plan, const Walks &walks,
                                int unit) {
  void (*const kernels[])(SampleArgs<Walk>) = {move_samples<1, Walk>, move_samples<2, Walk>,
                                               move_samples<4, Walk>, move_samples<8, Walk>,
                                               move_samples<16, Walk>};
  const tm_selection &one = plan.first;
  const int64_t units = one.row_bytes / unit;
  const Division work = divide_work(plan, units);
  using Index = typename Walk::Index;
  const int64_t chunks = plan.samples * work.chunks;
  Index *chunk_counts = nullptr;
  if (work.chunks > 1 && one.positions > LONGEST_SHORT_SAMPLE) {
    TM_TRY(take_scratch(context, chunks * static_cast<int64_t>(sizeof(Index)), &chunk_counts));
  }
  const SampleArgs<Walk> args = {one.mask.data,
                                 one.spread.data,
                                 one.packed,
                                 plan.counts,
                                 chunk_counts,
                                 one.capacity,
                                 plan.expands,
                                 repeat_value(one.fill, one.width),
                                 work,
                                 divisor<Index>(units),
                                 Walk(walks.mask_starts),
                                 Walk(walks.spread_starts),
                                 Walk(walks.mask),
                                 Walk(walks.spread),
                                 Walk(walks.row)};
  if (chunk_counts) {
    TM_TRY(launch(context, count_chunks<Walk>, chunks, args));
  }
  return launch(context, kernels[width_slot(unit)], chunks * work.slices, args);
}

tm_status tm_cuda_move_samples(tm_context *context, const tm_samples *plan) {
  const tm_selection &one = plan->first;
  if (one.check != TM_CHECK_NONE) {
    TM_TRY(launch(
        context, check_samples, divide_up(plan->samples, THREADS),
        {name_of(context), one.check, one.purpose, plan->samples, one.offered, plan->counts}));
  }
  if (one.packed_bytes == 0) {
    return TM_OK;
  }
  const int unit = unit_of(*plan);
  Walks walks = {plan->mask_starts,
                 plan->spread_starts,
                 one.mask,
                 one.spread,
                 {nullptr, 1, {one.piece_bytes / unit}, {unit}}};
  extend(walks.row, one.pieces.ndim, one.pieces.size, one.pieces.stride);
  const bool narrow =
      one.capacity <= NARROW_NUMEL && one.row_bytes / unit <= NARROW_NUMEL / TILE / 2 &&
      all_narrow(walks.mask_starts, walks.spread_starts, walks.mask, walks.spread, walks.row);
  return narrow ? launch_samples<NarrowWalk>(context, *plan, walks, unit)
                : launch_samples<WideWalk>(context, *plan, walks, unit);
}
