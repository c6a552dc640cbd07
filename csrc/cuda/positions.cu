// mask_indices. It has nothing to read but bits, so a warp takes a tile and stores straight out.
#include "mask_index.cuh"

namespace {

// Up to this many in a tile, each thread stores the positions of its own word.
constexpr int SPARSE_TILE = 3 * WARP;

template <class Walk> struct PositionArgs {
  int64_t *packed;
  int64_t capacity, length;
  int64_t fill;
  MaskIndex<Walk> index;
};

} // namespace

// For a whole warp.
template <class Walk>
TM_DEVICE void store_tile(const PositionArgs<Walk> &args, typename Walk::Index tile) {
  const MaskIndex<Walk> &index = args.index;
  const int64_t rank = index.before_group[tile / GROUP] + index.before_tile[tile];
  const auto first = tile * TILE;
  uint32_t word = mask_word(index, first, TILE, true);
  const int lane = thread_in_warp();
  const int through = warp_running_sum(__popc(word));
  const int room = clamped(args.capacity - rank, TILE);
  int64_t *const to = args.packed + (room > 0 ? rank : 0);
  int before = through - __popc(word);
  if (__shfl_sync(WHOLE_WARP, through, WARP - 1) <= SPARSE_TILE) {
    for (; word && before < room; word &= word - 1) {
      to[before++] = static_cast<int64_t>(first + lane * WORD + __ffs(static_cast<int>(word)) - 1);
    }
    return;
  }
#pragma unroll 4
  for (int owner = 0; owner < WARP; owner++) { // a word at a time, so that the stores coalesce
    const uint32_t bits = __shfl_sync(WHOLE_WARP, word, owner);
    const int at = __shfl_sync(WHOLE_WARP, before, owner) + __popc(bits & low_bits(lane));
    if (bits >> lane & 1 && at < room) {
      const auto position = first + owner * WORD + lane;
      to[at] = static_cast<int64_t>(position);
    }
  }
}

template <class Walk> TM_KERNEL store_positions(const __grid_constant__ PositionArgs<Walk> args) {
  const int64_t tile = block_in_grid() * WARPS + warp_in_block();
  const int64_t first = tile * TILE;
  if (first < static_cast<int64_t>(args.index.walk.numel)) {
    store_tile(args, static_cast<typename Walk::Index>(tile));
  }
  if (first >= args.length) {
    return;
  }
  // The warp also pads the entries that have the numbers of its tile.
  const int64_t set = args.index.before_group[args.index.groups];
  const int begin = clamped((set < args.capacity ? set : args.capacity) - first, TILE);
  const int end = clamped(args.length - first, TILE);
  for (int at = begin + thread_in_warp(); at < end; at += WARP) {
    args.packed[first + at] = args.fill;
  }
}

template <class Walk>
static tm_status launch_positions(tm_context *context, const tm_selection &plan) {
  const int64_t length = plan.packed_bytes / plan.width;
  const int64_t tiles = divide_up(length > plan.positions ? length : plan.positions, TILE);
  return launch(context, store_positions<Walk>, divide_up(tiles, WARPS),
                {reinterpret_cast<int64_t *>(plan.packed), plan.capacity, length,
                 static_cast<int64_t>(plan.fill.words[0]), mask_index_of<Walk>(plan)});
}

tm_status tm_cuda_positions(tm_context *context, const tm_selection *plan) {
  return all_narrow(plan->mask) ? launch_positions<NarrowWalk>(context, *plan)
                                : launch_positions<WideWalk>(context, *plan);
}
