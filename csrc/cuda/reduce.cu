// Masked reductions, and count, any and all.
//
// A thread's vectors run along whatever is contiguous: the reduced elements of one output (inner),
// or neighbouring outputs (outer). A team of threads shares each output. Where that is too little
// work for the GPU, several blocks each take a split of it, and a last kernel joins their partials.
// The division of work depends on shapes alone, so results do not vary between runs or GPUs.
#include "batch.cuh"
#include "walk.cuh"

namespace {

constexpr int64_t BUSY_THREADS = 1 << 18; // enough for a large GPU
constexpr int64_t SPLIT_FOLDS = 4;        // the least work for a thread that is worth a split
constexpr int64_t BUSY_BLOCKS = 132;      // one for each of its multiprocessors
constexpr int FEWEST_COLUMNS = 4;         // of vectors in a block: two sectors of a row
constexpr int MAX_OUTER_LANES = 8;        // each needs registers for its state

template <class Walk> struct Strided {
  const char *data;
  Walk kept, reduced;
};

template <class Walk> struct ReduceArgs {
  char *out;
  void *partials; // by split, then by output
  int team;       // a power of two
  int splits;
  unsigned split_blocks;
  Rule rule;
  Walk out_walk;
  Strided<Walk> mask, self;
};

template <class Walk> struct Kernels {
  void (*inner)(ReduceArgs<Walk>);
  void (*outer)(ReduceArgs<Walk>);
  void (*whole_rows)(ReduceArgs<Walk>); // a faster `outer` with the same result; may be null
  void (*finish)(ReduceArgs<Walk>);
  int64_t partial_bytes;
};

struct Division {
  bool outer;
  int team;
  int64_t splits, split_blocks;
};

struct Walks {
  tm_walk out, mask_kept, mask_reduced, self_kept, self_reduced;
};

} // namespace

// A batched state on the wide walk would spill at two blocks to a multiprocessor.
#define REDUCE_KERNEL                                                                              \
  static __global__ __launch_bounds__(                                                             \
      THREADS, (Reducer::BATCHED && std::is_same_v<Walk, WideWalk> ? 1 : 2)) void

TM_SHARED constexpr int outer_lanes(int width) {
  return VEC_BYTES / width < MAX_OUTER_LANES ? VEC_BYTES / width : MAX_OUTER_LANES;
}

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

template <class Elements, tm_state_kind Kind, class Walk> static Kernels<Walk> kernels_of() {
  using Own = Reducer<Kind, Elements::ARITHMETIC>;
  Kernels<Walk> made = {reduce_inner<Elements, Own, Walk>, reduce_outer<Elements, Own, Walk>,
                        nullptr, finish<Own, Walk>, sizeof(Partial<Own>)};
  if constexpr (std::is_same_v<Walk, NarrowWalk> && Own::ARITHMETIC == TM_REALS && !Own::BATCHED) {
    made.whole_rows = reduce_outer<Elements, Own, Walk, true>;
  }
  return made;
}

#define TM_TAKES_INTEGERS_IF(op, state, finish, traits, empty)                                     \
  || (kind == (state) && ((traits) & TM_TAKES_INTEGERS) != 0)

// So that no kernel is built for elements that never come.
static constexpr bool takes_integers(tm_state_kind kind) {
  return false TM_REDUCTIONS(TM_TAKES_INTEGERS_IF); // NOLINT(misc-redundant-expression)
}

static constexpr bool locates(tm_state_kind kind) {
  return kind == TM_STATE_ARGMAX || kind == TM_STATE_ARGMIN;
}

static bool converts(const tm_reduction &plan) {
  return plan.compute == TM_FLOAT64 && plan.dtype != TM_FLOAT64;
}

// To keep the library small, these have kernels for the wide walk alone.
static bool is_rare(const tm_reduction &plan) {
  return converts(plan) || (locates(tm_reducer_of(plan.op).state) && plan.compute == TM_INT64);
}

template <tm_state_kind Kind, class Walk>
static Kernels<Walk> kernels_for(const tm_reduction &plan) {
  constexpr bool WIDE = std::is_same_v<Walk, WideWalk>;
  if constexpr (WIDE && !locates(Kind) && Kind != TM_STATE_MAX && Kind != TM_STATE_MIN) {
    if (converts(plan)) {
      const Kernels<Walk> by_width[] = {
          kernels_of<AsDoubles<1>, Kind, Walk>(), kernels_of<AsDoubles<2>, Kind, Walk>(),
          kernels_of<AsDoubles<4>, Kind, Walk>(), kernels_of<AsDoubles<8>, Kind, Walk>()};
      return by_width[width_slot(plan.kept.operand[TM_SELF].width)];
    }
  }
  if constexpr (takes_integers(Kind) && (WIDE || !locates(Kind))) {
    if (!tm_is_floating(plan.dtype)) {
      const Kernels<Walk> by_width[] = {kernels_of<IntegerElements<1>, Kind, Walk>(),
                                        kernels_of<IntegerElements<2>, Kind, Walk>(),
                                        kernels_of<IntegerElements<4>, Kind, Walk>(),
                                        kernels_of<IntegerElements<8>, Kind, Walk>()};
      return by_width[width_slot(plan.kept.operand[TM_SELF].width)];
    }
  }
  switch (plan.dtype) {
  case TM_FLOAT16:
    return kernels_of<RealElements<TM_FLOAT16>, Kind, Walk>();
  case TM_BFLOAT16:
    return kernels_of<RealElements<TM_BFLOAT16>, Kind, Walk>();
  case TM_FLOAT32:
    return kernels_of<RealElements<TM_FLOAT32>, Kind, Walk>();
  default:
    return kernels_of<RealElements<TM_FLOAT64>, Kind, Walk>();
  }
}

#define TM_KERNELS_CASE(kind, ...)                                                                 \
  case kind:                                                                                       \
    return kernels_for<kind, Walk>(plan);

template <class Walk> static Kernels<Walk> kernels_for(const tm_reduction &plan) {
  switch (tm_reducer_of(plan.op).state) {
    TM_STATES(TM_KERNELS_CASE)
    TM_BATCHED_STATES(TM_KERNELS_CASE)
  default:
    return kernels_of<IntegerElements<1>, TM_MASK_ALONE, Walk>();
  }
}

static Rule rule_of(const tm_reduction &plan) {
  const int out_width = plan.kept.operand[TM_OUT].width;
  const int width = plan.kept.operand[TM_SELF].width;
  return {plan.op,
          plan.dtype,
          plan.result,
          out_width,
          tm_is_signed_integer(plan.dtype) && width < 8 ? 1U << (8 * width - 1) : 0,
          (tm_reducer_of(plan.op).traits & TM_COUNTS_CLEAR) != 0,
          plan.reduced.numel,
          plan.multiplicity,
          plan.correction,
          plan.eps,
          repeat_value(plan.empty, out_width)};
}

// The operand whose layout the kernels follow.
static int leader_of(const tm_reduction &plan) {
  return tm_reducer_of(plan.op).state == TM_MASK_ALONE ? int{TM_MASK} : int{TM_SELF};
}

static bool is_outer(const tm_reduction &plan, int width) {
  const int leader = leader_of(plan);
  const int64_t kept_stride = plan.kept.operand[leader].stride[0];
  const int64_t reduced_stride = plan.reduced.operand[leader].stride[0];
  const bool kept_is_closer =
      kept_stride != 0 && (reduced_stride == 0 || kept_stride < reduced_stride);
  return plan.reduced.numel < VEC_BYTES / width ||
         (kept_is_closer && plan.kept.size[0] >= outer_lanes(width));
}

// Whether the mask is the same for a vector of outputs, and each vector of self is one load.
static bool keeps_whole_rows(const Walks &walks, int width) {
  const tm_walk &self = walks.self_kept;
  const int lanes = outer_lanes(width);
  bool aligned = misalignment(self.data, VEC_BYTES) == 0;
  for (int d = 1; d < self.ndim; d++) {
    aligned &= self.stride[d] % VEC_BYTES == 0;
  }
  return aligned && self.stride[0] == width && self.size[0] % lanes == 0 &&
         walks.mask_kept.stride[0] == 0 && walks.mask_kept.size[0] % lanes == 0 &&
         walks.mask_reduced.ndim == 1 && walks.self_reduced.ndim == 1 &&
         walks.self_reduced.stride[0] % VEC_BYTES == 0;
}

// A block takes a warp of columns, or fewer where that fills the GPU with no second launch.
static int outer_team(int64_t items, int64_t folds, int wanted) {
  const int usual = team_of(wanted, team_of(folds, THREADS / team_of(items, WARP)));
  int team = usual;
  while (divide_up(items, THREADS / team) < BUSY_BLOCKS && THREADS / team > FEWEST_COLUMNS &&
         team < folds) {
    team *= 2;
  }
  return folds < 2 * SPLIT_FOLDS * team ? team : usual;
}

static Division divide_work(const tm_reduction &plan) {
  const int width = plan.kept.operand[leader_of(plan)].width;
  const bool outer = is_outer(plan, width);
  const int64_t items = divide_up(plan.kept.numel, outer ? outer_lanes(width) : 1);
  const int64_t steps = divide_up(plan.reduced.numel, outer ? 1 : VEC_BYTES / width);
  const int64_t folds = divide_up(steps, VECTORS);

  // A warp's threads must read neighbouring vectors: inner ones are a team, and outer ones are not.
  const int wanted = static_cast<int>(divide_up(BUSY_THREADS, items));
  const int team = outer ? outer_team(items, folds, wanted)
                         : team_of(wanted > WARP ? wanted : WARP, team_of(folds, THREADS));
  const int worthwhile = clamped(folds / (team * SPLIT_FOLDS), wanted / team);
  const int64_t needed = divide_up(steps, INT32_MAX); // for a thread's count to fit in 32 bits
  return {outer, team, worthwhile > needed ? worthwhile : needed, divide_up(items, THREADS / team)};
}

template <class Walk>
static tm_status launch_reduce(tm_context *context, const tm_reduction &plan, const Walks &walks) {
  const Kernels<Walk> kernels = kernels_for<Walk>(plan);
  const Division work = divide_work(plan);
  ReduceArgs<Walk> args = {walks.out.data,
                           nullptr,
                           work.team,
                           static_cast<int>(work.splits),
                           static_cast<unsigned>(work.split_blocks),
                           rule_of(plan),
                           Walk(walks.out),
                           {walks.mask_kept.data, Walk(walks.mask_kept), Walk(walks.mask_reduced)},
                           {walks.self_kept.data, Walk(walks.self_kept), Walk(walks.self_reduced)}};
  const bool whole_rows =
      kernels.whole_rows && keeps_whole_rows(walks, plan.kept.operand[TM_SELF].width);
  const auto kernel = !work.outer ? kernels.inner : whole_rows ? kernels.whole_rows : kernels.outer;
  if (work.splits == 1) {
    return launch(context, kernel, work.split_blocks, args);
  }
  const int64_t partials = work.splits * plan.kept.numel;
  TM_TRY(take_scratch(context, partials * kernels.partial_bytes, &args.partials));
  TM_TRY(launch(context, kernel, work.splits * work.split_blocks, args));
  args.team = team_of(divide_up(work.splits, VECTORS), THREADS);
  args.split_blocks = static_cast<unsigned>(divide_up(plan.kept.numel, THREADS / args.team));
  return launch(context, kernels.finish, args.split_blocks, args);
}

tm_status tm_cuda_reduce(tm_context *context, const tm_reduction *plan) {
  const int leader = leader_of(*plan);
  const Walks walks = {walk_of(plan->kept, TM_OUT), walk_of(plan->kept, TM_MASK),
                       walk_of(plan->reduced, TM_MASK), walk_of(plan->kept, leader),
                       walk_of(plan->reduced, leader)};
  return !is_rare(*plan) && all_narrow(walks.out, walks.mask_kept, walks.mask_reduced,
                                       walks.self_kept, walks.self_reduced)
             ? launch_reduce<NarrowWalk>(context, *plan, walks)
             : launch_reduce<WideWalk>(context, *plan, walks);
}
