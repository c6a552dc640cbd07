// The arithmetic of reductions. There are two kinds: a sum, and a maximum. A minimum is the maximum
// of mirrored values, mirrored back.
//
// A few vectors are folded as terms, in a cheap type. Their result joins a total, in double or
// int64, so that a long sum loses no more than a short one.
#ifndef TORCHMASK_CUDA_FOLD_CUH
#define TORCHMASK_CUDA_FOLD_CUH

#include "reals.cuh"

#include <math.h>

struct Rule {
  tm_reduce_op op;
  tm_dtype dtype;
  int out_width;
  uint32_t sign_bit; // of an integer dtype narrower than int64; 0 if unsigned
  int64_t reduced;   // elements for each output
  int64_t multiplicity;
  Vec empty;
};

template <class Total> struct alignas(VEC_BYTES) Partial {
  Total value;
  int64_t kept;
};

template <tm_dtype Dtype> struct RealElements {
  static constexpr bool HAS_VALUES = true;
  static constexpr int WIDTH = WIDTH_OF<Dtype>;
  using Term = Real<Dtype>;
  using Total = double;

  TM_DEVICE Term term(const Vec &element, const Rule & /*rule*/) { return to_real<Dtype>(element); }
};

template <int Width> struct IntegerElements {
  static constexpr bool HAS_VALUES = true;
  static constexpr int WIDTH = Width;
  using Term = std::conditional_t<(Width < 4), int32_t, int64_t>;
  using Total = int64_t;

  TM_DEVICE Term term(const Vec &element, const Rule &rule) {
    const uint64_t bits =
        Width == 1 && rule.dtype == TM_BOOL ? element.word[0] != 0 : bits_of(element);
    return static_cast<Term>(Width == 8 ? bits : (bits ^ rule.sign_bit) - rule.sign_bit);
  }
};

// count, any and all need only the number kept.
struct NoElements : IntegerElements<1> {
  static constexpr bool HAS_VALUES = false;
};

TM_DEVICE bool is_sum(const Rule &rule) {
  return rule.op != TM_AMAX && rule.op != TM_AMIN;
}

template <class Number> TM_DEVICE Number identity(bool sum) {
  if constexpr (std::is_floating_point_v<Number>) {
    return sum ? 0 : -INFINITY;
  } else {
    return sum ? 0 : static_cast<Number>(sizeof(Number) == 4 ? INT32_MIN : INT64_MIN);
  }
}

template <class Number> TM_DEVICE Number join(bool sum, Number a, Number b) {
  if constexpr (std::is_floating_point_v<Number>) {
    return sum ? a + b : (b > a || isnan(b) ? b : a);
  } else {
    using Wrapping = std::make_unsigned_t<Number>;
    const auto wrapped = static_cast<Number>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
    return sum ? wrapped : (b > a ? b : a);
  }
}

// Reverses the order of values for a minimum. It is its own inverse, and never overflows.
template <class Number> TM_DEVICE Number mirrored(const Rule &rule, Number value) {
  if constexpr (std::is_floating_point_v<Number>) {
    return rule.op == TM_AMIN ? -value : value;
  } else {
    return rule.op == TM_AMIN ? ~value : value;
  }
}

template <class Total>
TM_DEVICE Partial<Total> join(bool sum, const Partial<Total> &a, const Partial<Total> &b) {
  return {join(sum, a.value, b.value), a.kept + b.kept};
}

// For a whole block. Joins the threads whose numbers differ only in the bits from `lowest` up to
// but not including `end`, always in the same order.
template <class Total>
TM_DEVICE Partial<Total> join_team(bool sum, Partial<Total> own, int lowest, int end) {
  __shared__ Partial<Total> exchange[THREADS];
#pragma unroll 1
  for (int distance = lowest; distance < end; distance *= 2) {
    Partial<Total> other;
    if (distance < WARP) {
      other.value = __shfl_xor_sync(WHOLE_WARP, own.value, distance);
      other.kept = __shfl_xor_sync(WHOLE_WARP, own.kept, distance);
    } else {
      exchange[thread_in_block()] = own;
      __syncthreads();
      other = exchange[thread_in_block() ^ distance];
      __syncthreads();
    }
    own = join(sum, own, other);
  }
  return own;
}

TM_DEVICE Vec result_of(const Rule &rule, const Partial<double> &total) {
  const double value = rule.op == TM_MEAN ? total.value / static_cast<double>(total.kept)
                                          : mirrored(rule, total.value);
  switch (rule.dtype) {
  case TM_FLOAT16:
    return from_real<TM_FLOAT16>(value);
  case TM_BFLOAT16:
    return from_real<TM_BFLOAT16>(value);
  case TM_FLOAT32:
    return from_real<TM_FLOAT32>(value);
  default:
    return from_real<TM_FLOAT64>(value);
  }
}

// Something is kept.
TM_DEVICE Vec result_of(const Rule &rule, const Partial<int64_t> &total) {
  switch (rule.op) {
  case TM_COUNT:
    return from_bits(static_cast<uint64_t>(total.kept * rule.multiplicity));
  case TM_ANY:
    return from_bits(1);
  case TM_ALL:
    return from_bits(total.kept == rule.reduced);
  default:
    return from_bits(static_cast<uint64_t>(mirrored(rule, total.value)));
  }
}

template <class Total>
TM_DEVICE void store_result(char *to, const Rule &rule, const Partial<Total> &total) {
  const Vec result = total.kept == 0 ? rule.empty : result_of(rule, total);
  switch (rule.out_width) {
  case 1:
    return store_element<1>(to, result);
  case 2:
    return store_element<2>(to, result);
  case 4:
    return store_element<4>(to, result);
  default:
    return store_element<8>(to, result);
  }
}

#endif
