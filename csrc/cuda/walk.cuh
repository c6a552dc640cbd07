// Reads and writes consecutive logical elements of a tensor of any layout.
//
// A thread takes a vector's worth of elements. Where they are contiguous and aligned, that is one
// access. Each operand decides for itself, so that one odd operand does not slow down the others.
//
// Every kernel is built for two kinds of walk. NarrowWalk has 32-bit indices and no loop, and
// serves nearly every call. WideWalk serves the rest.
#ifndef TORCHMASK_CUDA_WALK_CUH
#define TORCHMASK_CUDA_WALK_CUH

#include "vec.cuh"

// Divides by multiplying, after Granlund and Montgomery. The top bit of a dividend must be clear.
template <class Index> struct Divisor {
  Index value, magic;
  int shift;
};

template <class Index> static Divisor<Index> divisor(int64_t value) {
  using Double = std::conditional_t<sizeof(Index) == 4, uint64_t, __uint128_t>;
  const int shift = value > 1 ? 64 - __builtin_clzll(static_cast<uint64_t>(value - 1)) : 0;
  const Double scale = Double{1} << (8 * sizeof(Index) - 1 + shift);
  const auto by = static_cast<Index>(value);
  return {by, static_cast<Index>(scale / by + 1), shift};
}

TM_DEVICE uint32_t high_product(uint32_t a, uint32_t b) {
  return __umulhi(a, b);
}

TM_DEVICE uint64_t high_product(uint64_t a, uint64_t b) {
  return __umul64hi(a, b);
}

template <class Index> TM_DEVICE Index divide(Index index, Index magic, int shift) {
  return high_product(magic, index * 2) >> shift;
}

// Splits off the coordinate along a dimension, and leaves the rest in `index`.
template <class Index> TM_DEVICE Index take_coordinate(Index &index, const Divisor<Index> &size) {
  const Index whole = index;
  index = divide(whole, size.magic, size.shift);
  return whole - index * size.value;
}

// Adds outer dimensions to a walk, merging them where it can.
static inline void extend(tm_walk &walk, int ndim, const int64_t *size, const int64_t *stride) {
  for (int d = 0; d < ndim; d++) {
    const int last = walk.ndim - 1;
    if (size[d] == 1 || (walk.size[last] > 1 && stride[d] == walk.stride[last] * walk.size[last])) {
      walk.size[last] *= size[d];
      continue;
    }
    walk.ndim += walk.size[last] > 1;
    walk.size[walk.ndim - 1] = size[d];
    walk.stride[walk.ndim - 1] = stride[d];
  }
}

static inline tm_walk walk_of(const tm_nest &nest, int operand) {
  tm_walk walk = {nest.operand[operand].data, 1, {1}, {0}};
  extend(walk, nest.ndim, nest.size, nest.operand[operand].stride);
  return walk;
}

static inline int64_t numel_of(const tm_walk &walk) {
  int64_t numel = 1;
  for (int d = 0; d < walk.ndim; d++) {
    numel *= walk.size[d];
  }
  return numel;
}

// The address moves by `stride` with each element, and by a further jump after each row, each
// plane and so on.
template <class Unsigned, int Jumps> struct BasicWalk {
  using Index = Unsigned;

  explicit BasicWalk(const tm_walk &from)
      : numel(static_cast<Index>(numel_of(from))), row(static_cast<Index>(from.size[0])),
        jumps(from.ndim - 1),
        row_remainder(jumps == 0 ? 0 : static_cast<int>(from.size[0] % VEC_BYTES)),
        stride(from.stride[0]) {
    int64_t period = 1;
    for (int d = 0; d < jumps; d++) {
      period *= from.size[d];
      const Divisor<Index> by = divisor<Index>(period);
      magic[d] = by.magic;
      shift[d] = by.shift;
      jump[d] = from.stride[d + 1] - from.size[d] * from.stride[d];
    }
  }

  Index numel, row;
  int jumps;
  int row_remainder; // no vector straddles two rows if its lanes divide this
  int64_t stride;
  int64_t jump[Jumps] = {};
  Index magic[Jumps] = {};
  int shift[Jumps] = {};
};

constexpr int NARROW_JUMPS = 2;
constexpr int64_t NARROW_NUMEL = INT32_MAX - (1 << 20); // the last block counts on past the end
using NarrowWalk = BasicWalk<uint32_t, NARROW_JUMPS>;
using WideWalk = BasicWalk<uint64_t, TM_MAX_DIMS - 1>;

template <class... Walks> static bool all_narrow(const Walks &...walks) {
  return ((walks.ndim <= NARROW_JUMPS + 1 && numel_of(walks) <= NARROW_NUMEL) && ...);
}

// The terms may wrap, and their sum does not.
template <class Walk> TM_DEVICE int64_t offset_of(const Walk &walk, typename Walk::Index index) {
  constexpr bool NARROW = std::is_same_v<Walk, NarrowWalk>;
  uint64_t offset = index * static_cast<uint64_t>(walk.stride);
  if (walk.jumps == 0) {
    return static_cast<int64_t>(offset);
  }
#pragma unroll(NARROW ? NARROW_JUMPS : 1)
  for (int d = 0; d < (NARROW ? NARROW_JUMPS : walk.jumps); d++) {
    offset += divide(index, walk.magic[d], walk.shift[d]) * static_cast<uint64_t>(walk.jump[d]);
  }
  return static_cast<int64_t>(offset);
}

template <int Lanes, class Walk>
TM_DEVICE bool is_in_one_row(const Walk &walk, typename Walk::Index first) {
  return first + Lanes <= walk.numel && (walk.row_remainder & (Lanes - 1)) == 0;
}

template <int Width, int Lanes> TM_DEVICE bool is_one_vector(const char *first, int64_t stride) {
  return (Lanes == 1 || stride == Width) && misalignment(first, Width * Lanes) == 0;
}

template <int Width, int Lanes> TM_DEVICE Vec load_strided(const char *from, int64_t stride) {
  if (is_one_vector<Width, Lanes>(from, stride)) {
    return load_aligned<Width * Lanes>(from);
  }
  if (stride == 0) {
    return splat<Width, Lanes>(load_element<Width>(from));
  }
  Vec lanes = {};
#pragma unroll
  for (int lane = 0; lane < Lanes; lane++, from += stride) {
    set_lane<Width>(lanes, lane, load_element<Width>(from));
  }
  return lanes;
}

// Only a few loads are unrolled, or this rare path would be most of every kernel's code.
template <int Width, int Lanes, class Walk>
TM_DEVICE Vec load_one_by_one(const Walk &walk, const char *data, typename Walk::Index first) {
  constexpr int AT_ONCE = std::is_same_v<Walk, WideWalk> ? 1 : (Lanes < 4 ? Lanes : 4);
  Vec lanes = {};
#pragma unroll 1
  for (int done = 0; done < Lanes; done += AT_ONCE) {
    drop_first_lane<Width * AT_ONCE>(lanes);
#pragma unroll
    for (int lane = Lanes - AT_ONCE; lane < Lanes; lane++, first++) {
      if (first < walk.numel) {
        set_lane<Width>(lanes, lane, load_element<Width>(data + offset_of(walk, first)));
      }
    }
  }
  return lanes;
}

// Whether vectors may run from one row into the next, but never into a third.
static inline bool straddles_two_rows(const tm_walk &walk, int lanes) {
  return walk.ndim > 1 && walk.size[0] % lanes != 0 && walk.size[0] > lanes;
}

// For a whole vector of such a walk. With no branch, all its loads are in flight together.
template <int Width, int Lanes>
TM_DEVICE Vec load_from_two_rows(const NarrowWalk &walk, const char *data, uint32_t first) {
  const uint32_t next_row = (divide(first, walk.magic[0], walk.shift[0]) + 1) * walk.row;
  const int left = static_cast<int>(next_row - first);
  const int64_t jump = offset_of(walk, next_row) - offset_of(walk, next_row - 1);
  int64_t offset = offset_of(walk, first);
  Vec lanes = {};
#pragma unroll
  for (int lane = 0; lane < Lanes; offset += ++lane == left ? jump : walk.stride) {
    set_lane<Width>(lanes, lane, load_element<Width>(data + offset));
  }
  return lanes;
}

template <int Width, int Lanes, class Walk>
TM_DEVICE Vec load_any_layout(const Walk &walk, const char *data, typename Walk::Index first) {
  if (is_in_one_row<Lanes>(walk, first)) {
    return load_strided<Width, Lanes>(data + offset_of(walk, first), walk.stride);
  }
  return first < walk.numel ? load_one_by_one<Width, Lanes>(walk, data, first) : Vec{};
}

// Copies of this would be most of the wide kernels' code, and of the time that a build takes.
// The narrow kernels keep theirs, since a call would cost them a third more registers.
template <int Width, int Lanes>
static __device__ __noinline__ Vec load_by_call(const WideWalk &walk, const char *data,
                                                uint64_t first) {
  return load_any_layout<Width, Lanes>(walk, data, first);
}

// `first` is a multiple of `Lanes`. Lanes past the end of the walk are zero.
template <int Width, int Lanes = VEC_BYTES / Width, class Walk>
TM_DEVICE Vec load_lanes(const Walk &walk, const char *data, typename Walk::Index first) {
  if constexpr (std::is_same_v<Walk, NarrowWalk>) {
    return load_any_layout<Width, Lanes>(walk, data, first);
  } else {
    const char *from = data + first * Width;
    const bool is_dense = walk.jumps == 0 && walk.stride == Width;
    return is_dense && first + Lanes <= walk.numel && misalignment(data, Width * Lanes) == 0
               ? load_aligned<Width * Lanes>(from)
               : load_by_call<Width, Lanes>(walk, data, first);
  }
}

// `first` is a multiple of `Lanes`. Lanes past the end of the walk are left out.
template <int Width, int Lanes = VEC_BYTES / Width, class Walk>
TM_DEVICE void store_lanes(const Walk &walk, char *data, typename Walk::Index first, Vec lanes) {
  if (is_in_one_row<Lanes>(walk, first)) {
    char *const to = data + offset_of(walk, first);
    if (is_one_vector<Width, Lanes>(to, walk.stride)) {
      store_aligned<Width * Lanes>(to, lanes);
      return;
    }
  }
#pragma unroll 1
  for (auto index = first; index < first + Lanes && index < walk.numel; index++) {
    store_element<Width>(data + offset_of(walk, index), lanes);
    drop_first_lane<Width>(lanes);
  }
}

// The first index of this thread's vector `k`, where each block takes `Vectors` for each thread.
template <class Walk, int Lanes, int Vectors> TM_DEVICE typename Walk::Index vector_start(int k) {
  return ((typename Walk::Index{blockIdx.x} * Vectors + k) * THREADS + threadIdx.x) * Lanes;
}

static inline int64_t blocks_for(int64_t numel, int per_thread) {
  return divide_up(numel, static_cast<int64_t>(per_thread) * THREADS);
}

#endif
