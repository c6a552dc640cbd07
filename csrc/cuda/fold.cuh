// How a kernel runs the reducers of reducers.h.
//
// A few vectors are folded as terms, in a cheap type. Their result is added to a state, in double
// or int64, so that a long sum loses no more than a short one.
#ifndef TORCHMASK_CUDA_FOLD_CUH
#define TORCHMASK_CUDA_FOLD_CUH

#include "../reducers.h"
#include "reals.cuh"

struct Rule {
  tm_reduce_op op;
  tm_dtype dtype, result;
  int out_width;
  uint32_t sign_bit; // of an integer dtype narrower than int64; 0 if unsigned
  bool counts_clear;
  int64_t reduced; // elements for each output
  int64_t multiplicity;
  double correction, eps;
  Vec empty;
};

template <tm_dtype Dtype> struct RealElements {
  static constexpr int WIDTH = WIDTH_OF<Dtype>;
  static constexpr tm_arithmetic ARITHMETIC = TM_REALS; // a tree of sums needs no compensation
  using Term = Real<Dtype>;

  TM_DEVICE Term term(const Vec &element, const Rule & /*rule*/) { return to_real<Dtype>(element); }
  TM_DEVICE tm_wide widened(Term term) { return tm_real(term); }
};

template <int Width> struct IntegerElements {
  static constexpr int WIDTH = Width;
  static constexpr tm_arithmetic ARITHMETIC = TM_INTEGERS;
  using Term = std::conditional_t<(Width < 4), int32_t, int64_t>;

  TM_DEVICE Term term(const Vec &element, const Rule &rule) {
    const uint64_t bits =
        Width == 1 && rule.dtype == TM_BOOL ? element.word[0] != 0 : bits_of(element);
    return static_cast<Term>(Width == 8 ? bits : (bits ^ rule.sign_bit) - rule.sign_bit);
  }
  TM_DEVICE tm_wide widened(Term term) { return tm_integer(term); }
};

// For a result that is wider than the elements, or real where they are not.
template <int Width> struct AsDoubles {
  static constexpr int WIDTH = Width;
  static constexpr tm_arithmetic ARITHMETIC = TM_REALS;
  using Term = double;

  TM_DEVICE Term term(const Vec &element, const Rule &rule) {
    if (Width == 2 && tm_is_floating(rule.dtype)) {
      return rule.dtype == TM_FLOAT16 ? to_real<TM_FLOAT16>(element)
                                      : to_real<TM_BFLOAT16>(element);
    }
    return Width == 4 && rule.dtype == TM_FLOAT32
               ? to_real<TM_FLOAT32>(element)
               : static_cast<double>(IntegerElements<Width>::term(element, rule));
  }
  TM_DEVICE tm_wide widened(Term term) { return tm_real(term); }
};

// A kind of state, in one arithmetic. This one, for a mask alone, has nothing to do.
template <tm_state_kind Kind, tm_arithmetic In> struct Reducer {
  static constexpr tm_state_kind KIND = Kind;
  static constexpr tm_arithmetic ARITHMETIC = In;
  static constexpr bool BATCHED = false;
  static constexpr int FIELDS = 0;

  TM_DEVICE void start(tm_state * /*state*/) {}
  TM_DEVICE void combine(tm_state * /*state*/, const tm_state * /*other*/) {}
};

#define TM_DEFINE_REDUCER(kind, name, fold, fields, compensated)                                   \
  template <tm_arithmetic In> struct Reducer<kind, In> {                                           \
    static constexpr tm_state_kind KIND = kind;                                                    \
    static constexpr tm_arithmetic ARITHMETIC = In;                                                \
    static constexpr tm_fold FOLD = fold;                                                          \
    static constexpr bool BATCHED = false;                                                         \
    static constexpr int FIELDS = fields;                                                          \
    TM_DEVICE void start(tm_state *state) { tm_##name##_start(state, In); }                        \
    TM_DEVICE void add(tm_state *state, tm_wide x) { tm_##name##_add(state, In, x); }              \
    TM_DEVICE void combine(tm_state *state, const tm_state *other) {                               \
      tm_##name##_combine(state, In, other);                                                       \
    }                                                                                              \
  };
TM_STATES(TM_DEFINE_REDUCER)

#define TM_DEFINE_BATCHED(kind, name, fold, fields, measure)                                       \
  template <tm_arithmetic In> struct Reducer<kind, In> {                                           \
    static constexpr tm_state_kind KIND = kind;                                                    \
    static constexpr tm_arithmetic ARITHMETIC = In;                                                \
    static constexpr tm_fold FOLD = fold;                                                          \
    static constexpr tm_measure MEASURE = measure;                                                 \
    static constexpr bool BATCHED = true;                                                          \
    static constexpr int FIELDS = fields;                                                          \
    TM_DEVICE void start(tm_state *state) { tm_##name##_start(state, In); }                        \
    TM_DEVICE tm_state of(tm_batch batch) { return tm_##name##_of(batch); }                        \
    TM_DEVICE void combine(tm_state *state, const tm_state *other) {                               \
      tm_##name##_combine(state, In, other);                                                       \
    }                                                                                              \
  };
TM_BATCHED_STATES(TM_DEFINE_BATCHED)

template <tm_fold Fold, class Term> TM_DEVICE Term identity() {
  if constexpr (Fold == TM_FOLD_ADD) {
    return 0;
  } else if constexpr (std::is_floating_point_v<Term>) {
    return Fold == TM_FOLD_MAX ? -INFINITY : INFINITY;
  } else {
    const auto highest = static_cast<Term>(sizeof(Term) == 4 ? INT32_MAX : INT64_MAX);
    return Fold == TM_FOLD_MAX ? ~highest : highest;
  }
}

// tm_folded, in the type of a term.
template <tm_fold Fold, class Term> TM_DEVICE Term folded(Term a, Term b) {
  const bool beats = Fold == TM_FOLD_MAX ? b > a : b < a;
  if constexpr (std::is_floating_point_v<Term>) {
    return Fold == TM_FOLD_ADD ? a + b : (beats || isnan(b) ? b : a);
  } else {
    using Wrapping = std::make_unsigned_t<Term>;
    const auto wrapped = static_cast<Term>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
    return Fold == TM_FOLD_ADD ? wrapped : (beats ? b : a);
  }
}

// For a whole block. Folds the values of each `team` neighbouring threads, in one fixed order.
template <tm_fold Fold, class Term> TM_DEVICE Term fold_team(Term own, int team) {
  __shared__ Term by_warp[WARPS];
#pragma unroll 1
  for (int distance = 1; distance < team && distance < WARP; distance *= 2) {
    own = folded<Fold>(own, __shfl_xor_sync(WHOLE_WARP, own, distance));
  }
  if (team <= WARP) {
    return own;
  }
  if (thread_in_warp() == 0) {
    by_warp[warp_in_block()] = own;
  }
  __syncthreads();
  const int first = thread_in_block() / team * (team / WARP);
  own = by_warp[first];
  for (int warp = 1; warp < team / WARP; warp++) {
    own = folded<Fold>(own, by_warp[first + warp]);
  }
  return own;
}

// The fields that a state uses and, last, the number kept: what threads and blocks exchange.
template <class Reducer> struct alignas(Reducer::FIELDS % 2 ? VEC_BYTES : 8) Partial {
  tm_wide word[Reducer::FIELDS + 1];
};

template <class Reducer> TM_DEVICE tm_state started() {
  tm_state state = {};
  Reducer::start(&state);
  return state;
}

template <class Reducer>
TM_DEVICE Partial<Reducer> partial_of(const tm_state &state, int64_t kept) {
  Partial<Reducer> partial;
#pragma unroll
  for (int f = 0; f <= Reducer::FIELDS; f++) {
    partial.word[f] = f < Reducer::FIELDS ? state.field[f % TM_MOST_FIELDS] : tm_integer(kept);
  }
  return partial;
}

template <class Reducer> TM_DEVICE tm_state state_of(const Partial<Reducer> &partial) {
  tm_state state = {};
#pragma unroll
  for (int f = 0; f < Reducer::FIELDS; f++) {
    state.field[f] = partial.word[f];
  }
  return state;
}

template <class Reducer> TM_DEVICE int64_t kept_in(const Partial<Reducer> &partial) {
  return partial.word[Reducer::FIELDS].integer;
}

template <class Reducer>
TM_DEVICE Partial<Reducer> join(const Partial<Reducer> &a, const Partial<Reducer> &b) {
  tm_state state = state_of(a);
  const tm_state other = state_of(b);
  Reducer::combine(&state, &other);
  return partial_of<Reducer>(state, kept_in(a) + kept_in(b));
}

// For a whole block. Joins the threads whose numbers differ only in the bits from `lowest` up to
// but not including `end`, always in the same order.
template <class Reducer>
TM_DEVICE Partial<Reducer> join_team(Partial<Reducer> own, int lowest, int end) {
  __shared__ Partial<Reducer> exchange[THREADS];
#pragma unroll 1
  for (int distance = lowest; distance < end; distance *= 2) {
    Partial<Reducer> other;
    if (distance < WARP) {
#pragma unroll
      for (int i = 0; i <= Reducer::FIELDS; i++) {
        other.word[i].integer = __shfl_xor_sync(WHOLE_WARP, own.word[i].integer, distance);
      }
    } else {
      exchange[thread_in_block()] = own;
      __syncthreads();
      other = exchange[thread_in_block() ^ distance];
      __syncthreads();
    }
    own = join(own, other);
  }
  return own;
}

template <class Reducer> TM_DEVICE Vec result_of(const Rule &rule, const Partial<Reducer> &total) {
  const int64_t counted = rule.counts_clear ? rule.reduced - kept_in(total) : kept_in(total);
  if (counted == 0 ||
      (Reducer::KIND == TM_STATE_MOMENTS && static_cast<double>(counted) <= rule.correction)) {
    return rule.empty;
  }
  const tm_state state = state_of(total);
  const tm_wide value = tm_finish(Reducer::KIND, rule.op, &state, Reducer::ARITHMETIC,
                                  {counted, rule.multiplicity, rule.correction, rule.eps});
  if (rule.out_width == sizeof(tm_terms)) {
    const Vec shift = from_real<TM_FLOAT64>(state.field[0].real);
    const Vec scale = from_real<TM_FLOAT64>(value.real);
    return {{shift.word[0], shift.word[1], scale.word[0], scale.word[1]}};
  }
  if (!tm_is_floating(rule.result)) {
    return from_bits(static_cast<uint64_t>(value.integer));
  }
  switch (rule.result) {
  case TM_FLOAT16:
    return from_real<TM_FLOAT16>(value.real);
  case TM_BFLOAT16:
    return from_real<TM_BFLOAT16>(value.real);
  case TM_FLOAT32:
    return from_real<TM_FLOAT32>(value.real);
  default:
    return from_real<TM_FLOAT64>(value.real);
  }
}

template <class Reducer>
TM_DEVICE void store_result(char *to, const Rule &rule, const Partial<Reducer> &total) {
  const Vec result = result_of(rule, total);
  switch (rule.out_width) {
  case 1:
    return store_element<1>(to, result);
  case 2:
    return store_element<2>(to, result);
  case 4:
    return store_element<4>(to, result);
  case 8:
    return store_element<8>(to, result);
  default:
    return store_element<16>(to, result);
  }
}

#endif
