// The gradients of softmax, log-softmax, whitening, variance and its root, for the CPU and for
// CUDA.
//
// A back end reads a group twice. It first adds the kept elements up to a tm_group, from which
// follow the group's tm_slopes, and then writes each element's gradient from those. With `g` for
// the result's gradient, the values `x` are the result of a softmax, and the input of the others.
#ifndef TORCHMASK_GRADIENTS_H
#define TORCHMASK_GRADIENTS_H

#include "statistics.h"

// An empty one is zero bytes.
typedef struct {
  tm_state moments;
  double grads;    // the sum of g, or for softmax of g * x
  double products; // the sum of g * (x - mean), for whitening
} tm_group;

// A scale of 0 marks a group with moments and no gradient, whatever its elements are.
typedef struct {
  double shift, scale; // (x - shift) * scale is x whitened, or the slope of a variance or its root
  double total, along;
} tm_slopes;

TM_REDUCER bool tm_has_moments(tm_reduce_op op) {
  return op != TM_SOFTMAX && op != TM_LOG_SOFTMAX;
}

// The others have a g for each group.
TM_REDUCER bool tm_has_grad_for_each_element(tm_reduce_op op) {
  return op == TM_WHITEN || !tm_has_moments(op);
}

// `products` are those of g with an element less the pivot.
TM_REDUCER tm_group tm_group_of(tm_batch batch, double grads, double products) {
  const tm_group group = {tm_moments_of(batch), grads,
                          products - grads * (batch.sum / (double)batch.count)};
  return group;
}

TM_REDUCER void tm_group_combine(tm_reduce_op op, tm_group *group, const tm_group *other) {
  const double own = group->moments.field[TM_WEIGHT].real;
  const double added = other->moments.field[TM_WEIGHT].real;
  if (op == TM_WHITEN && own > 0 && added > 0) { // both sums move to the common mean
    const double gap = other->moments.field[TM_CENTRE].real - group->moments.field[TM_CENTRE].real;
    group->products += gap * ((other->grads * own - group->grads * added) / (own + added));
  }
  group->grads += other->grads;
  group->products += other->products;
  if (tm_has_moments(op)) {
    tm_moments_combine(&group->moments, TM_REALS, &other->moments);
  }
}

// `grad` is the group's g, if it has one.
TM_REDUCER tm_slopes tm_slopes_of(tm_reduce_op op, const tm_group *group, double grad,
                                  double correction, double eps) {
  tm_slopes slopes = {0, 0, group->grads, 0};
  if (!tm_has_moments(op)) {
    return slopes;
  }
  const double count = group->moments.field[TM_WEIGHT].real;
  // Without a branch, since groups with too few elements may come at random.
  const double enough = (count > 0) & (count > correction);
  const double share = 1 / ((count - correction) * enough + (1 - enough));
  const double variance = group->moments.field[TM_SQUARES].real * share;
  double scale = 2 * share;
  slopes.total = grad;
  if (op == TM_WHITEN) {
    scale = 1 / sqrt(variance + eps);
    slopes.total = group->grads / count;
    slopes.along = scale * group->products * share;
  } else if (op == TM_STD) { // as in torch.std, a root of 0 has no slope
    scale = variance == 0 ? 0 : share / sqrt(variance);
  }
  slopes.shift = group->moments.field[TM_CENTRE].real;
  slopes.scale = enough != 0 ? scale : 0;
  return slopes;
}

#endif
