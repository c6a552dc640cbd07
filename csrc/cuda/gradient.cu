// The gradients of gradients.h.
//
// A team of threads adds up a group and then writes it, so the second read comes from a cache.
// Where that would leave the GPU idle, groups are split: one launch adds up the parts, and a second
// joins them and writes. The division depends on shapes alone, so results do not vary between runs.
#include "../gradients.h"
#include "batch.cuh"
#include "walk.cuh"

namespace {

constexpr int AT_ONCE = 4;                // elements that a thread has in flight
constexpr int64_t BUSY_THREADS = 1 << 18; // enough for a large GPU
constexpr int64_t LEAST_SHARE = 16;       // of elements, for a thread that a split adds

// A nest for all operands at once. Eight of walk.cuh's wide walks would not fit the arguments.
struct Dimensions {
  int ndim;
  int64_t numel;
  Divisor<uint64_t> size[TM_MAX_DIMS];
  int64_t stride[TM_MAX_DIMS][TM_OPERANDS];
};

struct Place {
  char *at[TM_OPERANDS];
};

struct GradientArgs {
  Place first;
  tm_reduce_op op;
  tm_dtype grad, result;
  double correction, eps;
  bool across; // a team's threads are neighbours, as its elements are
  bool adds, writes;
  int team, splits;
  unsigned split_blocks;
  tm_group *partials; // by split, then group
  Dimensions kept, reduced;
};

// The elements of one thread: `first`, and then every `step`th.
struct Share {
  Place group;
  int64_t first, step, end;
};

template <class Term> struct Elements {
  bool kept[AT_ONCE];
  Term x[AT_ONCE], g[AT_ONCE];
  char *out[AT_ONCE]; // null past the end
};

} // namespace

TM_DEVICE Place moved(Place place, const Dimensions &along, uint64_t index) {
#pragma unroll 1
  for (int d = 0; d < along.ndim; d++) {
    const uint64_t coordinate = d + 1 < along.ndim ? take_coordinate(index, along.size[d]) : index;
#pragma unroll
    for (int i = 0; i < TM_OPERANDS; i++) {
      place.at[i] += static_cast<int64_t>(coordinate) * along.stride[d][i];
    }
  }
  return place;
}

template <tm_dtype Dtype> TM_DEVICE Real<Dtype> load_real(const char *from) {
  return to_real<Dtype>(load_element<WIDTH_OF<Dtype>>(from));
}

TM_DEVICE double load_any_real(const char *from, tm_dtype dtype) {
  return dtype == TM_FLOAT64   ? load_real<TM_FLOAT64>(from)
         : dtype == TM_FLOAT32 ? load_real<TM_FLOAT32>(from)
         : dtype == TM_FLOAT16 ? load_real<TM_FLOAT16>(from)
                               : load_real<TM_BFLOAT16>(from);
}

template <class Term> TM_DEVICE void store_any_real(char *to, tm_dtype dtype, Term value) {
  if (dtype == TM_FLOAT32) {
    store_element<4>(to, from_real<TM_FLOAT32>(value));
  } else if (dtype == TM_FLOAT16) {
    store_element<2>(to, from_real<TM_FLOAT16>(value));
  } else if (dtype == TM_BFLOAT16) {
    store_element<2>(to, from_real<TM_BFLOAT16>(value));
  } else if constexpr (sizeof(Term) == sizeof(double)) {
    store_element<8>(to, from_real<TM_FLOAT64>(value));
  }
}

// A place past the end reads the element at `at` again, so that no load waits behind a branch.
template <tm_dtype Dtype>
TM_DEVICE Elements<Real<Dtype>> load_elements(const GradientArgs &args, const Share &share,
                                              int64_t at) {
  Place places[AT_ONCE];
#pragma unroll
  for (int k = 0; k < AT_ONCE; k++) {
    const int64_t index = at + k * share.step;
    places[k] = moved(share.group, args.reduced, index < share.end ? index : at);
  }
  Elements<Real<Dtype>> loaded;
#pragma unroll
  for (int k = 0; k < AT_ONCE; k++) {
    const bool exists = at + k * share.step < share.end;
    loaded.kept[k] = load_element<1>(places[k].at[TM_MASK]).word[0] != 0 && exists;
    loaded.x[k] = load_real<Dtype>(places[k].at[TM_SELF]);
    loaded.g[k] =
        tm_has_grad_for_each_element(args.op) ? load_real<Dtype>(places[k].at[TM_GRAD]) : 0;
    loaded.out[k] = exists ? places[k].at[TM_OUT] : nullptr;
  }
  return loaded;
}

// The pivot of a batch is its first kept element.
template <tm_dtype Dtype>
TM_DEVICE tm_group add_share(const GradientArgs &args, const Share &share) {
  constexpr int BATCH = 64;
  tm_group total = {};
  for (int64_t at = share.first; at < share.end;) {
    tm_batch batch = {};
    double grads = 0;
    double products = 0;
#pragma unroll 1
    for (int done = 0; done < BATCH && at < share.end; done++, at += AT_ONCE * share.step) {
      const auto each = load_elements<Dtype>(args, share, at);
#pragma unroll
      for (int k = 0; k < AT_ONCE; k++) {
        if (each.kept[k]) {
          grads += args.op == TM_SOFTMAX ? each.g[k] * each.x[k] : each.g[k];
        }
        if (each.kept[k] && tm_has_moments(args.op)) {
          batch.pivot.real = batch.count++ == 0 ? each.x[k] : batch.pivot.real;
          const double d = each.x[k] - batch.pivot.real;
          batch.sum += d;
          batch.squares += d * d;
          products += d * each.g[k];
        }
      }
    }
    const tm_group added =
        batch.count > 0 ? tm_group_of(batch, grads, products) : tm_group{{}, grads, 0};
    tm_group_combine(args.op, &total, &added);
  }
  return total;
}

template <class Term>
TM_DEVICE Term gradient_of(tm_reduce_op op, Term x, Term g, const tm_slopes &slopes) {
  const auto total = static_cast<Term>(slopes.total);
  if (!tm_has_moments(op)) {
    return op == TM_SOFTMAX ? x * (g - total) : g - exp_of(x) * total;
  }
  const auto shift = static_cast<Term>(slopes.shift);
  const auto scale = static_cast<Term>(slopes.scale);
  const Term y = (x - shift - static_cast<Term>(slopes.shift - shift)) * scale;
  const Term whitened = (g - total - y * static_cast<Term>(slopes.along)) * scale;
  return scale == 0 ? 0 : op == TM_WHITEN ? whitened : y * total;
}

template <tm_dtype Dtype>
TM_DEVICE void write_share(const GradientArgs &args, const Share &share, const tm_group &group) {
  const double grad =
      tm_has_grad_for_each_element(args.op) ? 0 : load_any_real(share.group.at[TM_GRAD], args.grad);
  const tm_slopes slopes = tm_slopes_of(args.op, &group, grad, args.correction, args.eps);
#pragma unroll 1
  for (int64_t at = share.first; at < share.end; at += AT_ONCE * share.step) {
    const auto each = load_elements<Dtype>(args, share, at);
#pragma unroll
    for (int k = 0; k < AT_ONCE; k++) {
      const Real<Dtype> result = gradient_of(args.op, each.x[k], each.g[k], slopes);
      if (each.out[k]) {
        store_any_real(each.out[k], args.result, each.kept[k] ? result : 0);
      }
    }
  }
}

// For a whole block. Gives each thread of a team the team's total. They lie `spacing` apart.
TM_DEVICE tm_group join_group(const GradientArgs &args, tm_group own, int member, int spacing) {
  __shared__ tm_group exchange[THREADS];
  const int thread = thread_in_block();
  exchange[thread] = own;
#pragma unroll 1
  for (int half = args.team / 2; half > 0; half /= 2) {
    __syncthreads();
    if (member < half) {
      const tm_group other = exchange[thread + half * spacing];
      tm_group_combine(args.op, &own, &other);
      exchange[thread] = own;
    }
  }
  __syncthreads();
  return exchange[thread - member * spacing];
}

template <tm_dtype Dtype> TM_KERNEL group_gradients(const __grid_constant__ GradientArgs args) {
  const int teams = THREADS / args.team;
  const int member = args.across ? thread_in_block() % args.team : thread_in_block() / teams;
  const int own_team = args.across ? thread_in_block() / args.team : thread_in_block() % teams;
  const int64_t split = blockIdx.x / args.split_blocks;
  const int64_t number = int64_t{blockIdx.x % args.split_blocks} * teams + own_team;
  const bool exists = number < args.kept.numel;
  const Share share = {moved(args.first, args.kept, exists ? number : 0),
                       split * args.team + member, int64_t{args.splits} * args.team,
                       exists ? args.reduced.numel : 0};
  tm_group group = args.adds ? add_share<Dtype>(args, share) : tm_group{};
  for (int64_t part = member; !args.adds && exists && part < args.splits; part += args.team) {
    const tm_group other = args.partials[part * args.kept.numel + number];
    tm_group_combine(args.op, &group, &other);
  }
  group = join_group(args, group, member, args.across ? 1 : teams);
  if (args.writes) {
    write_share<Dtype>(args, share, group);
  } else if (exists && member == 0) {
    args.partials[split * args.kept.numel + number] = group;
  }
}

static void describe(Dimensions &to, const tm_nest &nest) {
  to.ndim = nest.ndim;
  to.numel = nest.numel;
  for (int d = 0; d < nest.ndim; d++) {
    to.size[d] = divisor<uint64_t>(nest.size[d]);
    for (int i = 0; i < TM_OPERANDS; i++) {
      to.stride[d][i] = nest.operand[i].stride[d];
    }
  }
}

// The threads of a warp read neighbouring elements: of one group, or of as many groups.
static void divide_groups(GradientArgs &args) {
  const int64_t groups = args.kept.numel;
  const int64_t length = args.reduced.numel;
  const int wanted = static_cast<int>(divide_up(BUSY_THREADS, groups));
  const int shares = team_of(divide_up(length, LEAST_SHARE), THREADS);
  args.team = args.across
                  ? team_of(divide_up(length, AT_ONCE), shares > WARP ? shares : WARP)
                  : team_of(wanted < shares ? wanted : shares, THREADS / team_of(groups, WARP));
  const int most = clamped(wanted / args.team, AT_ONCE * args.team);
  const int splits = clamped(length / (args.team * LEAST_SHARE), most);
  args.splits = splits > 1 ? splits : 1;
}

tm_status tm_cuda_gradient(tm_context *context, const tm_gradient_plan *plan) {
  GradientArgs args = {};
  for (int i = 0; i < TM_OPERANDS; i++) {
    args.first.at[i] = plan->kept.operand[i].data;
  }
  args.op = plan->op;
  args.grad = plan->grad;
  args.result = plan->result;
  args.correction = plan->correction;
  args.eps = plan->eps;
  args.across = tm_reduces_innermost(plan);
  describe(args.kept, plan->kept);
  describe(args.reduced, plan->reduced);
  divide_groups(args);
  const auto kernel = plan->dtype == TM_FLOAT64   ? group_gradients<TM_FLOAT64>
                      : plan->dtype == TM_FLOAT32 ? group_gradients<TM_FLOAT32>
                      : plan->dtype == TM_FLOAT16 ? group_gradients<TM_FLOAT16>
                                                  : group_gradients<TM_BFLOAT16>;
  const int64_t blocks = divide_up(plan->kept.numel, THREADS / args.team);
  args.split_blocks = static_cast<unsigned>(blocks);
  args.adds = true;
  if (args.splits > 1) {
    const int64_t bytes = args.splits * plan->kept.numel * int64_t{sizeof(tm_group)};
    TM_TRY(take_scratch(context, bytes, &args.partials));
    TM_TRY(launch(context, kernel, blocks * args.splits, args));
    args.adds = false;
  }
  args.writes = true;
  return launch(context, kernel, blocks * args.splits, args);
}
