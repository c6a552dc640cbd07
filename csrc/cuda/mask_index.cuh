// What scan.cu leaves in scratch: the mask as bits, and how many are set before each tile.
#ifndef TORCHMASK_CUDA_MASK_INDEX_CUH
#define TORCHMASK_CUDA_MASK_INDEX_CUH

#include "walk.cuh"

constexpr int WORD = 32;          // positions
constexpr int TILE = WORD * WARP; // positions: a word for each thread of a warp
constexpr int GROUP = WARP;       // tiles: what one block scans

template <class Walk> struct MaskIndex {
  const char *mask;
  bool in_vectors; // whether every whole vector is one aligned load
  int64_t groups;
  int64_t *before_group; // one for each group, and then the total
  uint16_t *before_tile; // within its group
  uint32_t *bits;        // null where the mask repeats: it is then read again
  Walk walk;
};

static inline int64_t group_count(const tm_selection &plan) {
  return divide_up(plan.tiles, GROUP);
}

// The bits, if any, come after this many bytes of scratch.
static inline int64_t count_bytes(const tm_selection &plan) {
  return (group_count(plan) + 1) * 8 + divide_up(plan.tiles * 2, 8) * 8;
}

template <class Walk> static MaskIndex<Walk> mask_index_of(const tm_selection &plan) {
  const tm_walk &mask = plan.mask;
  const int64_t groups = group_count(plan);
  bool in_vectors = mask.stride[0] == 1 && misalignment(mask.data, VEC_BYTES) == 0;
  for (int d = 1; d < mask.ndim; d++) {
    in_vectors &= mask.size[0] % VEC_BYTES == 0 && mask.stride[d] % VEC_BYTES == 0;
  }
  return {mask.data,
          in_vectors,
          groups,
          plan.tile_counts,
          reinterpret_cast<uint16_t *>(plan.tile_counts + groups + 1),
          reinterpret_cast<uint32_t *>(plan.bits),
          Walk(mask)};
}

TM_DEVICE uint32_t bit_for_each_byte(const Vec &bytes) {
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < VEC_WORDS; i++) {
    bits |= (to_bools(bytes.word[i]) * 0x01020408U) >> 24 << (4 * i);
  }
  return bits;
}

// Neighbouring threads read neighbouring bytes, which coalesces at any alignment.
template <class Walk>
TM_DEVICE uint32_t pack_by_ballot(const MaskIndex<Walk> &index, typename Walk::Index first,
                                  int count) {
  constexpr int IN_FLIGHT = 4;
  uint32_t own = 0;
#pragma unroll 1
  for (int word = 0; word * WORD < count; word += IN_FLIGHT) {
    char bytes[IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; k++) {
      const int at = (word + k) * WORD + thread_in_warp();
      bytes[k] = at < count ? index.mask[offset_of(index.walk, first + at)] : '\0';
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; k++) {
      const uint32_t votes = __ballot_sync(WHOLE_WARP, bytes[k] != 0);
      own = thread_in_warp() == word + k ? votes : own;
    }
  }
  return own;
}

// For a whole warp. Gives each thread its word of the `count` positions from `first`, which is a
// multiple of WORD. Later bits are clear. With `stored`, the scan has run.
template <class Walk>
TM_DEVICE uint32_t mask_word(const MaskIndex<Walk> &index, typename Walk::Index first, int count,
                             bool stored) {
  count = clamped(difference(index.walk.numel, first), count);
  const bool from_bits = stored && index.bits;
  const bool in_vectors = index.in_vectors && first + TILE <= index.walk.numel;
  if (!from_bits && !in_vectors) {
    return pack_by_ballot(index, first, count);
  }
  const int skipped = thread_in_warp() * WORD;
  if (skipped >= count) {
    return 0;
  }
  const auto own = first + skipped;
  if (from_bits) {
    return index.bits[own / WORD] & low_bits(count - skipped);
  }
  const Vec low = load_aligned<VEC_BYTES>(index.mask + offset_of(index.walk, own));
  const Vec high = load_aligned<VEC_BYTES>(index.mask + offset_of(index.walk, own + VEC_BYTES));
  const uint32_t word = bit_for_each_byte(low) | bit_for_each_byte(high) << VEC_BYTES;
  return word & low_bits(count - skipped);
}

#endif
