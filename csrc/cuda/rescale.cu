// Softmax, log-softmax and whitening.
//
// A team of threads holds a short row in registers, so that it is read once. Any other layout comes
// with its terms, and is elementwise.
#include "batch.cuh"
#include "walk.cuh"

namespace {

struct Job {
  char *out; // contiguous
  const char *mask, *self, *terms;
  const double *weights; // for each group, or null
  int team;
  Rule rule;
};

template <class Walk> struct RowArgs {
  Job job;
  Walk mask_starts, self_starts;
  NarrowWalk mask_row, self_row;
};

template <class Walk> struct TermArgs {
  Job job;
  Walk mask, self, terms;
};

// `rest` is what rounding took from the shift.
template <class Term> struct Terms {
  Term shift, rest, scale;
};

} // namespace

template <class Elements> constexpr int LANES_OF = VEC_BYTES / sizeof(typename Elements::Term);

template <tm_dtype Dtype, int Lanes, class Term>
TM_DEVICE void store_as(char *out, uint64_t first, int count, const Term *results) {
  constexpr int WIDTH = WIDTH_OF<Dtype>;
  Vec lanes = {};
#pragma unroll
  for (int lane = 0; lane < Lanes; lane++) {
    set_lane<WIDTH>(lanes, lane, from_real<Dtype>(results[lane]));
  }
  char *to = out + first * WIDTH;
  if (count == Lanes && misalignment(to, WIDTH * Lanes) == 0) {
    return store_aligned<WIDTH * Lanes>(to, lanes);
  }
#pragma unroll 1
  for (int lane = 0; lane < count; lane++, to += WIDTH) {
    store_element<WIDTH>(to, lanes);
    drop_first_lane<WIDTH>(lanes);
  }
}

// Stores the first `count` results from element `first` on, with the fill where they are dropped.
template <int Lanes, class Term>
TM_DEVICE void store_results(const Job &job, uint64_t first, int count, const Vec &keep,
                             Term *results) {
  const auto fill = static_cast<Term>(to_real<TM_FLOAT64>(job.rule.empty));
#pragma unroll
  for (int lane = 0; lane < Lanes; lane++) {
    results[lane] = lane_of<1>(keep, lane).word[0] ? results[lane] : fill;
  }
  if (job.rule.result == TM_FLOAT32) {
    store_as<TM_FLOAT32, Lanes>(job.out, first, count, results);
  } else if (job.rule.result == TM_FLOAT16) {
    store_as<TM_FLOAT16, Lanes>(job.out, first, count, results);
  } else if (job.rule.result == TM_BFLOAT16) {
    store_as<TM_BFLOAT16, Lanes>(job.out, first, count, results);
  } else if constexpr (sizeof(Term) == sizeof(double)) {
    store_as<TM_FLOAT64, Lanes>(job.out, first, count, results);
  }
}

template <class Elements, class Walk>
TM_KERNEL softmax_rows(const __grid_constant__ RowArgs<Walk> args) {
  using Term = typename Elements::Term;
  constexpr int LANES = LANES_OF<Elements>;
  const Job &job = args.job;
  const auto row = typename Walk::Index{blockIdx.x} * (THREADS / job.team) + threadIdx.x / job.team;
  const bool exists = row < args.mask_starts.numel;
  const auto start = [&](int k) -> uint32_t {
    return (k * job.team + thread_in_block() % job.team) * LANES;
  };
  Batch batch = {};
  if (exists) {
    const char *mask = job.mask + offset_of(args.mask_starts, row);
    const char *self = job.self + offset_of(args.self_starts, row);
#pragma unroll
    for (int k = 0; k < VECTORS; k++) {
      batch.keep[k] = load_lanes<1, LANES>(args.mask_row, mask, start(k));
      batch.values[k] = load_lanes<Elements::WIDTH, LANES>(args.self_row, self, start(k));
    }
  }
  Term x[VECTORS * LANES];
  Term peak = identity<TM_FOLD_MAX, Term>();
#pragma unroll
  for (int i = 0; i < VECTORS * LANES; i++) {
    const Vec element = lane_of<Elements::WIDTH>(batch.values[i / LANES], i % LANES);
    x[i] = lane_of<1>(batch.keep[i / LANES], i % LANES).word[0] ? Elements::term(element, job.rule)
                                                                : identity<TM_FOLD_MAX, Term>();
    peak = folded<TM_FOLD_MAX>(peak, x[i]);
  }
  peak = fold_team<TM_FOLD_MAX>(peak, job.team);
  const bool logs = job.rule.op == TM_LOG_SOFTMAX;
  Term mass = 0;
#pragma unroll
  for (Term &each : x) {
    const Term power = exp_of(each - peak);
    each = logs ? each - peak : power;
    mass += power;
  }
  mass = fold_team<TM_FOLD_ADD>(mass, job.team);
  const Term weight = job.weights && exists ? static_cast<Term>(job.weights[row]) : 1;
  const Term scale = logs ? log(mass) : weight / mass;
#pragma unroll
  for (Term &each : x) {
    each = logs ? each - scale : each * scale;
  }
  const uint32_t length = args.mask_row.numel;
#pragma unroll
  for (int k = 0; k < VECTORS; k++) {
    if (exists && start(k) < length) {
      store_results<LANES>(job, uint64_t{row} * length + start(k),
                           clamped(length - start(k), LANES), batch.keep[k], &x[k * LANES]);
    }
  }
}

template <class Term> TM_DEVICE Terms<Term> terms_at(const Job &job, int64_t offset) {
  const Vec both = load_aligned<sizeof(tm_terms)>(job.terms + offset);
  const double weight =
      job.weights ? job.weights[static_cast<uint64_t>(offset) / sizeof(tm_terms)] : 1;
  const double shift = to_real<TM_FLOAT64>(lane_of<8>(both, 0));
  return {static_cast<Term>(shift), static_cast<Term>(shift - static_cast<Term>(shift)),
          static_cast<Term>(to_real<TM_FLOAT64>(lane_of<8>(both, 1)) * weight)};
}

template <class Term> TM_DEVICE Term rescaled(tm_reduce_op op, Term x, const Terms<Term> &terms) {
  const Term d = x - terms.shift;
  if (op == TM_WHITEN) {
    return terms.scale == 0 ? 0 : (d - terms.rest) * terms.scale;
  }
  return op == TM_SOFTMAX ? exp_of(d) * terms.scale : d - terms.scale;
}

template <class Elements, class Walk>
TM_KERNEL apply_terms(const __grid_constant__ TermArgs<Walk> args) {
  using Term = typename Elements::Term;
  constexpr int LANES = LANES_OF<Elements>;
  const Job &job = args.job;
  Batch batch = {};
#pragma unroll
  for (int k = 0; k < VECTORS; k++) {
    const auto first = vector_start<Walk, LANES, VECTORS>(k);
    batch.keep[k] = load_lanes<1, LANES>(args.mask, job.mask, first);
    batch.values[k] = load_lanes<Elements::WIDTH, LANES>(args.self, job.self, first);
  }
#pragma unroll
  for (int k = 0; k < VECTORS; k++) {
    const auto first = vector_start<Walk, LANES, VECTORS>(k);
    const int count = clamped(difference(args.self.numel, first), LANES);
    const bool same = args.terms.stride == 0 && is_in_one_row<LANES>(args.terms, first);
    Terms<Term> terms = {};
    Term results[LANES];
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) {
      if (lane < count && (lane == 0 || !same)) {
        terms = terms_at<Term>(job, offset_of(args.terms, first + lane));
      }
      const Term x = Elements::term(lane_of<Elements::WIDTH>(batch.values[k], lane), job.rule);
      results[lane] = rescaled(job.rule.op, x, terms);
    }
    store_results<LANES>(job, first, count, batch.keep[k], results);
  }
}

static tm_walk starts_of(const tm_nest &nest, int operand) {
  tm_walk walk = {nullptr, 1, {1}, {0}};
  extend(walk, nest.ndim - 1, nest.size + 1, nest.operand[operand].stride + 1);
  return walk;
}

static NarrowWalk row_of(const tm_nest &nest, int operand) {
  return NarrowWalk({nullptr, 1, {nest.size[0]}, {nest.operand[operand].stride[0]}});
}

template <class Elements, class Walk>
static tm_status launch_rescale(tm_context *context, const tm_nest &nest, Job job) {
  constexpr int PER_THREAD = VECTORS * LANES_OF<Elements>;
  static_assert(sizeof(typename Elements::Term) * PER_THREAD * THREADS >= TM_SHORT_ROW_BYTES);
  if (job.terms) {
    return launch(context, apply_terms<Elements, Walk>, blocks_for(nest.numel, PER_THREAD),
                  {job, Walk(walk_of(nest, TM_MASK)), Walk(walk_of(nest, TM_SELF)),
                   Walk(walk_of(nest, TM_TERMS))});
  }
  job.team = team_of(divide_up(nest.size[0], PER_THREAD), THREADS);
  return launch(context, softmax_rows<Elements, Walk>,
                divide_up(nest.numel / nest.size[0], THREADS / job.team),
                {job, Walk(starts_of(nest, TM_MASK)), Walk(starts_of(nest, TM_SELF)),
                 row_of(nest, TM_MASK), row_of(nest, TM_SELF)});
}

template <class Elements>
static tm_status launch_for(tm_context *context, const tm_nest &nest, const Job &job) {
  const auto walked = job.terms ? walk_of : starts_of;
  const bool narrow =
      nest.numel <= NARROW_NUMEL &&
      all_narrow(walked(nest, TM_MASK), walked(nest, TM_SELF), walked(nest, TM_TERMS));
  return narrow ? launch_rescale<Elements, NarrowWalk>(context, nest, job)
                : launch_rescale<Elements, WideWalk>(context, nest, job);
}

tm_status tm_cuda_rescale(tm_context *context, const tm_rescaling *plan) {
  const tm_nest &nest = plan->nest;
  Job job = {nest.operand[TM_OUT].data,
             nest.operand[TM_MASK].data,
             nest.operand[TM_SELF].data,
             nest.operand[TM_TERMS].data,
             static_cast<const double *>(plan->weights),
             1,
             {}};
  job.rule.op = plan->op;
  job.rule.dtype = plan->dtype;
  job.rule.result = plan->result;
  memcpy(&job.rule.empty, &plan->fill, sizeof plan->fill);
  if (plan->compute == TM_FLOAT64) {
    return plan->dtype == TM_FLOAT64   ? launch_for<RealElements<TM_FLOAT64>>(context, nest, job)
           : plan->dtype == TM_FLOAT32 ? launch_rescale<AsDoubles<4>, WideWalk>(context, nest, job)
                                       : launch_rescale<AsDoubles<2>, WideWalk>(context, nest, job);
  }
  return plan->dtype == TM_FLOAT32   ? launch_for<RealElements<TM_FLOAT32>>(context, nest, job)
         : plan->dtype == TM_FLOAT16 ? launch_for<RealElements<TM_FLOAT16>>(context, nest, job)
                                     : launch_for<RealElements<TM_BFLOAT16>>(context, nest, job);
}
