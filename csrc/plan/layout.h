// Turns tensor views into loop nests: broadcasting, ordering and merging of dimensions.
#ifndef TORCHMASK_LAYOUT_H
#define TORCHMASK_LAYOUT_H

#include "../backend.h"

int64_t tm_numel(const tm_view *view);

// Starts a nest over the dimensions of `shape` that are not of size 1, with every operand absent.
// Dimension d is left out if bit d of `skip` is set. The last bit stands for all later ones too.
tm_status tm_nest_shape(tm_context *context, tm_nest *nest, const tm_view *shape, uint64_t skip);

// Adds `view` as an operand of a nest started from `shape` and `skip`. The view is broadcast, with
// its last dimension `trailing` places before the last of `shape`.
tm_status tm_nest_add(tm_context *context, tm_nest *nest, int operand, const tm_view *view,
                      const tm_view *shape, uint64_t skip, int trailing);

// Orders dimensions by the strides of one operand, with those that it repeats over outermost.
void tm_nest_sort(tm_nest *nest, int operand);

// Moves dimension `from` inward to `to`, keeping the order of the others.
void tm_nest_move(tm_nest *nest, int from, int to);

// The longest dimension from `first` on.
int tm_nest_longest(const tm_nest *nest, int first);

// Joins neighbouring dimensions that every operand can walk as one.
void tm_nest_merge(tm_nest *nest);

// One operand's walk over dimensions [first, last), merged on its own.
void tm_nest_walk(const tm_nest *nest, int operand, int first, int last, tm_walk *walk);

// Whether `walk` visits consecutive items of `bytes` each.
static inline bool tm_walk_is_dense(const tm_walk *walk, int64_t bytes) {
  return walk->ndim == 1 && (walk->size[0] == 1 || walk->stride[0] == bytes);
}

#endif
