// The cross entropy of rows of logits, and its gradient in their place. A block reads a row twice.
#include "fold.cuh"

template <class Term> TM_DEVICE Term sum_of_block(Term own) {
  __syncthreads(); // the last sum may still be read
  return fold_team<TM_FOLD_ADD>(own, THREADS);
}

template <tm_dtype Dtype> TM_KERNEL cross_entropy(const __grid_constant__ tm_cross_entropy plan) {
  using Term = Real<Dtype>;
  constexpr int WIDTH = WIDTH_OF<Dtype>;
  char *row = plan.logits + block_in_grid() * plan.classes * WIDTH;
  const int64_t target = reinterpret_cast<const int64_t *>(plan.targets)[block_in_grid()];
  if (target < 0 || target >= plan.classes) {
    if (thread_in_block() == 0) {
      TM_DEVICE_FAIL("a target is out of bounds for the classes");
    }
    return;
  }
  const bool caps = plan.softcap != 0, smooths = plan.smoothing != 0;
  const auto unit = static_cast<Term>(caps ? plan.softcap : 1);
  const auto inner = static_cast<Term>(plan.scale / (caps ? plan.softcap : 1));
  const auto in_units = [&](int64_t i) {
    const Term x = to_real<Dtype>(load_element<WIDTH>(row + i * WIDTH)) * inner;
    return caps ? tanh(x) : x;
  };
  const auto weight = [&](int64_t i) {
    return plan.weights ? reinterpret_cast<const Term *>(plan.weights)[i] : Term{1};
  };
  const Term chosen = in_units(target) * unit;
  Term own_peak = identity<TM_FOLD_MAX, Term>(), mass = 0;
  double weighted = 0, weights = 0;
#pragma unroll 4
  for (int64_t i = thread_in_block(); i < plan.classes; i += THREADS) {
    const Term z = in_units(i) * unit;
    if (z > own_peak) {
      mass = mass * exp_of(own_peak - z) + 1;
      own_peak = z;
    } else if (z != -INFINITY) {
      mass += exp_of(z - own_peak);
    }
    if (smooths) {
      weighted += static_cast<double>(weight(i)) * z;
      weights += weight(i);
    }
  }
  const Term peak = fold_team<TM_FOLD_MAX>(own_peak, THREADS);
  mass = sum_of_block(mass * exp_of(own_peak - peak));
  if (smooths) {
    weights = sum_of_block(weights);
    weighted = sum_of_block(weighted) - weights * peak;
  }
  const tm_row_loss terms =
      tm_row_loss_of(&plan, weight(target), chosen - peak, mass, weighted, weights);
  if (thread_in_block() == 0) {
    reinterpret_cast<Term *>(plan.losses)[block_in_grid()] = static_cast<Term>(terms.loss);
  }
  if (!plan.shares) {
    return;
  }
  const double share = reinterpret_cast<const Term *>(plan.shares)[block_in_grid()] * plan.scale;
  const auto of_power = static_cast<Term>(terms.of_power * share);
  const auto of_weight = static_cast<Term>(terms.of_weight * share);
  const auto of_target = static_cast<Term>(terms.of_target * share);
#pragma unroll 4
  for (int64_t i = thread_in_block(); i < plan.classes; i += THREADS) {
    const Term x = in_units(i);
    Term gradient = exp_of(x * unit - peak) * of_power - (smooths ? weight(i) * of_weight : 0);
    gradient -= i == target ? of_target : 0;
    store_element<WIDTH>(row + i * WIDTH,
                         from_real<Dtype>(caps ? gradient * (1 - x * x) : gradient));
  }
}

tm_status tm_cuda_cross_entropy(tm_context *context, const tm_cross_entropy *plan) {
  const auto kernel = plan->dtype == TM_FLOAT64   ? cross_entropy<TM_FLOAT64>
                      : plan->dtype == TM_FLOAT32 ? cross_entropy<TM_FLOAT32>
                      : plan->dtype == TM_FLOAT16 ? cross_entropy<TM_FLOAT16>
                                                  : cross_entropy<TM_BFLOAT16>;
  return launch(context, kernel, plan->rows, *plan);
}
