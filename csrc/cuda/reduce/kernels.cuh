// The kernels of masked reductions, and of count, any and all.
//
// A thread's vectors run along whatever is contiguous: the reduced elements of one output (inner),
// or neighbouring outputs (outer). A team of threads shares each output. Where that is too little
// work for the GPU, several blocks each take a split of it, and a last kernel joins their partials.
#ifndef TORCHMASK_CUDA_REDUCE_KERNELS_CUH
#define TORCHMASK_CUDA_REDUCE_KERNELS_CUH

#include "args.cuh"

// A batched state on the wide walk would spill at two blocks to a multiprocessor.
#define REDUCE_KERNEL                                                                              \
  static __global__ __launch_bounds__(                                                             \
      THREADS, (Reducer::BATCHED && std::is_same_v<Walk, WideWalk> ? 1 : 2)) void

template <class Walk> TM_DEVICE typename Walk::Index split_of_block(const ReduceArgs<Walk> &args) {
  return blockIdx.x / args.split_blocks;
}

// The first of the `THREADS / team` outputs, or vectors of outputs, that this block takes.
template <class Walk>
TM_DEVICE typename Walk::Index first_item_of_block(const ReduceArgs<Walk> &args) {
  return typename Walk::Index{blockIdx.x % args.split_blocks} * (THREADS / args.team);
}

template <class Reducer, class Walk>
TM_DEVICE void emit(const ReduceArgs<Walk> &args, typename Walk::Index output,
                    const Partial<Reducer> &total) {
  if (args.splits > 1) {
    auto *partials = static_cast<Partial<Reducer> *>(args.partials);
    partials[uint64_t{split_of_block(args)} * args.out_walk.numel + output] = total;
  } else {
    store_result(args.out + offset_of(args.out_walk, output), args.rule, total);
  }
}

template <class Elements, class Reducer, class Walk>
TM_DEVICE Partial<Reducer> fold_inner(const ReduceArgs<Walk> &args, typename Walk::Index output,
                                      int member) {
  constexpr int LANES = VEC_BYTES / Elements::WIDTH;
  const char *mask = args.mask.data + offset_of(args.mask.kept, output);
  const char *self = args.self.data + offset_of(args.self.kept, output);
  const auto spacing = static_cast<typename Walk::Index>(args.team) * LANES;
  tm_state state = started<Reducer>();
  int64_t kept = 0;
  for (auto first = (split_of_block(args) * VECTORS * args.team + member) * LANES;
       first < args.mask.reduced.numel; first += VECTORS * spacing * args.splits) {
    Batch batch = {{}, {}, static_cast<int64_t>(first), static_cast<int64_t>(spacing)};
#pragma unroll
    for (int k = 0; k < VECTORS; k++) {
      batch.keep[k] = load_lanes<1, LANES>(args.mask.reduced, mask, first + k * spacing);
    }
    settle_masks(batch);
    if constexpr (Reducer::KIND != TM_MASK_ALONE) {
#pragma unroll
      for (int k = 0; k < VECTORS; k++) {
        batch.values[k] =
            union_of_words(batch.keep[k])
                ? load_lanes<Elements::WIDTH>(args.self.reduced, self, first + k * spacing)
                : Vec{};
      }
      add_batch<Elements, Reducer, LANES, 1>(batch, args.rule, &state);
    }
    const Vec counts = count_lanes(batch);
    const uint32_t bytes = counts.word[0] + counts.word[1] + counts.word[2] + counts.word[3];
    kept += (bytes * 0x01010101U) >> 24; // their sum
  }
  return partial_of<Reducer>(state, kept);
}

template <class Elements, class Reducer, class Walk>
REDUCE_KERNEL reduce_inner(const __grid_constant__ ReduceArgs<Walk> args) {
  const int member = thread_in_block() % args.team;
  const auto output = first_item_of_block(args) + thread_in_block() / args.team;
  const bool exists = output < args.out_walk.numel;
  const Partial<Reducer> own =
      exists ? fold_inner<Elements, Reducer>(args, output, member) : Partial<Reducer>{};
  const Partial<Reducer> total = join_team(own, 1, args.team);
  if (exists && member == 0) {
    emit(args, output, total);
  }
}

template <class Elements, class Reducer, int Lanes, class Walk>
TM_DEVICE void fold_outer(const ReduceArgs<Walk> &args, typename Walk::Index output, int member,
                          tm_state *states, uint32_t *kept) {
  const auto spacing = static_cast<typename Walk::Index>(args.team);
  for (auto first = split_of_block(args) * VECTORS * spacing + member;
       first < args.mask.reduced.numel; first += VECTORS * spacing * args.splits) {
    Batch batch = {{}, {}, static_cast<int64_t>(first), static_cast<int64_t>(spacing)};
#pragma unroll
    for (int k = 0; k < VECTORS; k++) {
      if (first + k * spacing < args.mask.reduced.numel) {
        const char *mask = args.mask.data + offset_of(args.mask.reduced, first + k * spacing);
        batch.keep[k] = load_lanes<1, Lanes>(args.mask.kept, mask, output);
      }
    }
    settle_masks(batch);
    if constexpr (Reducer::KIND != TM_MASK_ALONE) {
#pragma unroll
      for (int k = 0; k < VECTORS; k++) {
        if (union_of_words(batch.keep[k])) {
          const char *self = args.self.data + offset_of(args.self.reduced, first + k * spacing);
          batch.values[k] = load_lanes<Elements::WIDTH, Lanes>(args.self.kept, self, output);
        }
      }
      add_batch<Elements, Reducer, Lanes, Lanes>(batch, args.rule, states);
    }
    const Vec counts = count_lanes(batch);
#pragma unroll
    for (int lane = 0; lane < Lanes; lane++) {
      kept[lane] += lane_of<1>(counts, lane).word[0];
    }
  }
}

// As fold_outer, where keeps_whole_rows holds. A row's mask is one byte, which is loaded a step
// early, so that no load of data waits for it.
template <class Elements, class Reducer, int Lanes, class Walk>
TM_DEVICE void fold_whole_rows(const ReduceArgs<Walk> &args, uint32_t output, int member,
                               tm_state *states, uint32_t *kept) {
  const char *mask = args.mask.data + offset_of(args.mask.kept, output);
  const char *self = args.self.data + offset_of(args.self.kept, output);
  const auto spacing = static_cast<uint32_t>(args.team);
  const uint32_t step = VECTORS * spacing * args.splits;
  char keep[VECTORS];
  const auto load_masks = [&](uint32_t row) {
#pragma unroll
    for (int k = 0; k < VECTORS; k++, row += spacing) {
      keep[k] = row < args.mask.reduced.numel ? mask[row * args.mask.reduced.stride] : '\0';
    }
  };
  uint32_t first = split_of_block(args) * VECTORS * spacing + member;
  uint32_t count = 0;
  load_masks(first);
#pragma unroll 1
  for (; first < args.mask.reduced.numel; first += step) {
    Batch batch = {{}, {}, first, spacing};
#pragma unroll
    for (int k = 0; k < VECTORS; k++) {
      if (keep[k]) {
        batch.values[k] =
            load_aligned<VEC_BYTES>(self + (first + k * spacing) * args.self.reduced.stride);
      }
      batch.keep[k] = splat<1, Lanes>(from_bits(keep[k] != 0));
      count += keep[k] != 0;
    }
    load_masks(first + step);
    add_batch<Elements, Reducer, Lanes, Lanes>(batch, args.rule, states);
  }
#pragma unroll
  for (int lane = 0; lane < Lanes; lane++) {
    kept[lane] = count;
  }
}

template <class Elements, class Reducer, class Walk, bool WholeRows = false>
REDUCE_KERNEL reduce_outer(const __grid_constant__ ReduceArgs<Walk> args) {
  constexpr int LANES = outer_lanes(Elements::WIDTH);
  const int columns = THREADS / args.team;
  const int member = thread_in_block() / columns;
  const auto first = (first_item_of_block(args) + thread_in_block() % columns) * LANES;
  tm_state states[LANES];
  uint32_t kept[LANES] = {};
#pragma unroll
  for (int lane = 0; lane < LANES; lane++) {
    states[lane] = started<Reducer>();
  }
  if (first < args.out_walk.numel) {
    if constexpr (WholeRows) {
      fold_whole_rows<Elements, Reducer, LANES>(args, first, member, states, kept);
    } else {
      fold_outer<Elements, Reducer, LANES>(args, first, member, states, kept);
    }
  }
#pragma unroll 1
  for (auto output = first; output < first + LANES; output++) {
    const Partial<Reducer> total =
        join_team(partial_of<Reducer>(states[0], kept[0]), columns, THREADS);
    if (output < args.out_walk.numel && member == 0) {
      emit(args, output, total);
    }
#pragma unroll
    for (int lane = 1; lane < LANES; lane++) { // keeps them in registers in a rolled loop
      states[lane - 1] = states[lane];
      kept[lane - 1] = kept[lane];
    }
  }
}

template <class Reducer, class Walk>
TM_KERNEL finish(const __grid_constant__ ReduceArgs<Walk> args) {
  const auto *partials = static_cast<const Partial<Reducer> *>(args.partials);
  const uint64_t outputs = args.out_walk.numel;
  const int member = thread_in_block() % args.team;
  const auto output = first_item_of_block(args) + thread_in_block() / args.team;
  Partial<Reducer> own = partial_of<Reducer>(started<Reducer>(), 0);
  for (int split = member; output < outputs && split < args.splits; split += args.team) {
    own = join(own, partials[split * outputs + output]);
  }
  own = join_team(own, 1, args.team);
  if (output < outputs && member == 0) {
    store_result(args.out + offset_of(args.out_walk, output), args.rule, own);
  }
}

#endif
