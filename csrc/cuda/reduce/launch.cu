// Divides a reduction between threads and blocks, and launches it.
// The division depends on shapes alone, so results do not vary between runs or GPUs.
#include "args.cuh"

namespace {

constexpr int64_t BUSY_THREADS = 1 << 18; // enough for a large GPU
constexpr int64_t SPLIT_FOLDS = 4;        // the least work for a thread that is worth a split
constexpr int64_t BUSY_BLOCKS = 132;      // one for each of its multiprocessors
constexpr int FEWEST_COLUMNS = 4;         // of vectors in a block: two sectors of a row

struct Division {
  bool outer;
  int team;
  int64_t splits, split_blocks;
};

struct Walks {
  tm_walk out, mask_kept, mask_reduced, self_kept, self_reduced;
};

} // namespace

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
