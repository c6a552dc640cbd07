// The passes over a mask alone: its values, its bits, its counts and the check of their total.
#include "asserts.cuh"
#include "mask_index.cuh"

namespace {

template <class Walk> struct MaskArgs {
  Name name;
  const char *mask;
  Walk walk;
};

struct Tally {
  Name name;
  int64_t groups;
  int64_t *before_group;
  int64_t multiplicity, offered;
  tm_check check;
  tm_purpose purpose;
  int64_t *count; // may be null
};

template <class Walk> struct ScanArgs {
  Tally tally;
  MaskIndex<Walk> index;
};

} // namespace

template <class Walk> TM_KERNEL check_mask(const __grid_constant__ MaskArgs<Walk> args) {
  const Vec bytes = load_lanes<1>(args.walk, args.mask, vector_start<Walk, VEC_BYTES, 1>(0));
  if (__syncthreads_or((union_of_words(bytes) & 0xfefefefeU) != 0) && thread_in_block() == 0) {
    printf("%s: a uint8 mask may hold only 0 and 1\n", printable(args.name));
    TM_DEVICE_FAIL("a uint8 mask may hold only 0 and 1");
  }
}

// For one thread. The kernel that moves the data starts only if this passes.
TM_DEVICE void conclude(const Tally &args, int64_t total) {
  args.before_group[args.groups] = total;
  const int64_t count = total * args.multiplicity;
  check_count(args.name, args.check, args.purpose, count, args.offered);
  if (args.count) {
    *args.count = count;
  }
}

constexpr int WARP_TILES = GROUP / WARPS;

// For a whole warp. Gives each thread its word in each of the warp's tiles of a contiguous mask, at
// any alignment, after one round of loads. The mask's aligned middle is read in vectors, of which
// a word spans up to three. The few bytes before and after the middle come from a vote.
template <class Walk>
TM_DEVICE void contiguous_words(const MaskIndex<Walk> &index, typename Walk::Index first_tile,
                                uint32_t *words) {
  using Signed = std::make_signed_t<typename Walk::Index>;
  const auto numel = static_cast<Signed>(index.walk.numel);
  const int lane = thread_in_warp();
  const int skew = misalignment(index.mask, VEC_BYTES);
  const int head = clamped(numel, (VEC_BYTES - skew) % VEC_BYTES);
  const Signed tail = numel - (numel - head) % VEC_BYTES;
  const auto position = [&](int k) {
    return static_cast<Signed>((first_tile + k * WARPS) * TILE) + lane * WORD;
  };
  Vec bytes[WARP_TILES][3];
#pragma unroll
  for (int k = 0; k < WARP_TILES; k++) {
#pragma unroll
    for (int part = 0; part < 3; part++) {
      const Signed at = position(k) - skew + part * VEC_BYTES;
      const bool wanted = at >= 0 && at < tail && (part < 2 || skew != 0);
      bytes[k][part] = wanted ? load_aligned<VEC_BYTES>(index.mask + at) : Vec{};
    }
  }
  const Signed edge = lane < VEC_BYTES ? lane : tail + (lane - VEC_BYTES);
  const bool has_edge = edge < (lane < VEC_BYTES ? head : numel);
  const uint32_t edges = __ballot_sync(WHOLE_WARP, has_edge && index.mask[edge] != 0);
#pragma unroll
  for (int k = 0; k < WARP_TILES; k++) {
    const uint32_t low = bit_for_each_byte(bytes[k][0]) | bit_for_each_byte(bytes[k][1]) << 16;
    words[k] = skew ? __funnelshift_r(low, bit_for_each_byte(bytes[k][2]), skew) : low;
    words[k] |= position(k) == 0 ? edges & 0xffffU : 0;
    const Signed shift = tail - position(k) + VEC_BYTES;
    if (shift >= 0 && shift < WORD + VEC_BYTES) {
      words[k] |= static_cast<uint32_t>(uint64_t{edges >> 16} << shift >> VEC_BYTES);
    }
  }
}

// For a whole warp. Keeps its words of a tile, and their count.
template <class Walk>
TM_DEVICE void record_tile(const MaskIndex<Walk> &index, typename Walk::Index tile, uint32_t word,
                           int *tile_counts) {
  const auto slot = tile * WARP + thread_in_warp();
  if (index.bits && slot * WORD < index.walk.numel) {
    index.bits[slot] = word;
  }
  const int count = warp_sum(__popc(word));
  if (thread_in_warp() == 0) {
    tile_counts[tile % GROUP] = count;
  }
}

// A block for each group. With several groups, `before_group` is left holding their own counts.
template <class Walk> TM_KERNEL scan_groups(const __grid_constant__ ScanArgs<Walk> args) {
  __shared__ int tile_counts[GROUP];
  const MaskIndex<Walk> &index = args.index;
  const auto first_tile = typename Walk::Index{blockIdx.x} * GROUP;
  const auto own_tile = first_tile + warp_in_block();
  const int lane = thread_in_warp();
  if (index.walk.jumps == 0 && index.walk.stride == 1) {
    uint32_t words[WARP_TILES];
    contiguous_words(index, own_tile, words);
#pragma unroll
    for (int k = 0; k < WARP_TILES; k++) {
      record_tile(index, own_tile + k * WARPS, words[k], tile_counts);
    }
  } else {
#pragma unroll 1
    for (auto tile = own_tile; tile < first_tile + GROUP; tile += WARPS) {
      record_tile(index, tile, mask_word(index, tile * TILE, TILE, false), tile_counts);
    }
  }
  __syncthreads();
  if (warp_in_block() != 0) {
    return;
  }
  const int through = warp_running_sum(tile_counts[lane]);
  if ((first_tile + lane) * TILE < index.walk.numel) {
    index.before_tile[first_tile + lane] = static_cast<uint16_t>(through - tile_counts[lane]);
  }
  if (lane == WARP - 1) {
    index.before_group[block_in_grid()] = index.groups == 1 ? 0 : through;
    if (index.groups == 1) {
      conclude(args.tally, through);
    }
  }
}

// One block turns the groups' counts into the sums before them.
TM_KERNEL sum_groups(const __grid_constant__ Tally args) {
  __shared__ int64_t warp_totals[WARPS];
  const int64_t share = divide_up(args.groups, THREADS);
  const int64_t first = thread_in_block() * share;
  const int owned = clamped(args.groups - first, static_cast<int>(share));
  int64_t *const counts = args.before_group;
  int64_t own = 0;
  for (int i = 0; i < owned; i++) {
    own += counts[first + i];
  }
  int64_t before = warp_running_sum(own) - own;
  if (thread_in_warp() == WARP - 1) {
    warp_totals[warp_in_block()] = before + own;
  }
  __syncthreads();
  for (int warp = 0; warp < warp_in_block(); warp++) {
    before += warp_totals[warp];
  }
  for (int i = 0; i < owned; i++) {
    const int64_t count = counts[first + i];
    counts[first + i] = before;
    before += count;
  }
  if (thread_in_block() == THREADS - 1) {
    conclude(args, before);
  }
}

tm_status tm_cuda_check_mask(tm_context *context, const tm_walk *mask, int64_t numel) {
  const int64_t blocks = blocks_for(numel, VEC_BYTES);
  return all_narrow(*mask) ? launch(context, check_mask<NarrowWalk>, blocks,
                                    {name_of(context), mask->data, NarrowWalk(*mask)})
                           : launch(context, check_mask<WideWalk>, blocks,
                                    {name_of(context), mask->data, WideWalk(*mask)});
}

tm_status tm_cuda_scan(tm_context *context, tm_selection *plan, bool report) {
  plan->tile = TILE;
  plan->tiles = divide_up(plan->positions, TILE);
  const int64_t bit_bytes = plan->mask_repeats ? 0 : divide_up(plan->positions, WORD) * 4;
  plan->tile_counts = plan->index;
  if (!plan->index) {
    TM_TRY(take_scratch(context, count_bytes(*plan) + bit_bytes, &plan->tile_counts));
  }
  uint64_t *const bits = reinterpret_cast<uint64_t *>(plan->tile_counts) + count_bytes(*plan) / 8;
  plan->bits = plan->mask_repeats ? nullptr : bits;
  if (plan->scanned) {
    return TM_OK;
  }

  const int64_t groups = group_count(*plan);
  // A caller that wants the count first will offer exactly that many rows.
  const tm_check check = report ? TM_CHECK_NONE : plan->check;
  const Tally tally = {name_of(context), groups, plan->tile_counts, plan->multiplicity,
                       plan->offered,    check,  plan->purpose,     plan->count};
  TM_TRY(all_narrow(plan->mask) ? launch(context, scan_groups<NarrowWalk>, groups,
                                         {tally, mask_index_of<NarrowWalk>(*plan)})
                                : launch(context, scan_groups<WideWalk>, groups,
                                         {tally, mask_index_of<WideWalk>(*plan)}));
  return groups == 1 ? TM_OK : launch(context, sum_groups, 1, tally);
}
