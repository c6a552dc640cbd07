#include "layout.h"

#include <inttypes.h>
#include <string.h>

int64_t tm_numel(const tm_view *view) {
  uint64_t numel = 1; // may wrap on the way to a size of 0
  for (int d = 0; d < view->ndim; d++) {
    numel *= (uint64_t)view->sizes[d];
  }
  return (int64_t)numel;
}

bool tm_size_fits(const int64_t *sizes, int ndim, int width) {
  int64_t product = width;
  for (int d = 0; d < ndim; d++) {
    if (sizes[d] > 1 && __builtin_mul_overflow(product, sizes[d], &product)) {
      return false;
    }
  }
  return true;
}

static bool is_walked(const tm_view *shape, uint64_t skip, int d) {
  return shape->sizes[d] != 1 && !(skip >> (d < 64 ? d : 63) & 1);
}

tm_status tm_nest_shape(tm_context *context, tm_nest *nest, const tm_view *shape, uint64_t skip) {
  uint64_t numel = 1;
  nest->ndim = 0;
  for (int d = shape->ndim - 1; d >= 0; d--) {
    if (!is_walked(shape, skip, d)) {
      continue;
    }
    if (nest->ndim == TM_MAX_DIMS) {
      return tm_fail(context, TM_BAD_ARGUMENT, "at most %d dimensions may have a size other than 1",
                     TM_MAX_DIMS);
    }
    for (int i = 0; i < TM_OPERANDS; i++) {
      nest->operand[i].stride[nest->ndim] = 0;
    }
    nest->size[nest->ndim++] = shape->sizes[d];
    numel *= (uint64_t)shape->sizes[d];
  }
  nest->numel = (int64_t)numel;
  for (int i = 0; i < TM_OPERANDS; i++) {
    nest->operand[i].data = NULL;
    nest->operand[i].value = (tm_value){{0, 0}};
    nest->operand[i].width = 0;
  }
  return TM_OK;
}

tm_status tm_nest_add(tm_context *context, tm_nest *nest, int operand, const tm_view *view,
                      const tm_view *shape, uint64_t skip, int trailing) {
  const int lead = shape->ndim - trailing - view->ndim;
  if (lead < 0) {
    return tm_fail(context, TM_BAD_ARGUMENT, "cannot broadcast %d dimensions to %d", view->ndim,
                   shape->ndim - trailing);
  }
  tm_operand *target = &nest->operand[operand];
  target->data = view->data;
  target->width = view->width;
  for (int d = shape->ndim - 1, slot = 0; d >= lead; d--) {
    const int own = d - lead;
    const bool varies = own < view->ndim && view->sizes[own] != 1;
    if (varies && view->sizes[own] != shape->sizes[d]) {
      return tm_fail(context, TM_BAD_ARGUMENT,
                     "cannot broadcast size %" PRId64 " to %" PRId64 " in dimension %d",
                     view->sizes[own], shape->sizes[d], d);
    }
    if (is_walked(shape, skip, d)) {
      target->stride[slot++] = varies ? view->strides[own] * view->width : 0;
    }
  }
  return TM_OK;
}

static void swap(int64_t *values, int d) {
  const int64_t inner = values[d - 1];
  values[d - 1] = values[d];
  values[d] = inner;
}

void tm_nest_move(tm_nest *nest, int from, int to) {
  for (int d = from; d > to; d--) {
    swap(nest->size, d);
    for (int i = 0; i < TM_OPERANDS; i++) {
      swap(nest->operand[i].stride, d);
    }
  }
}

int tm_nest_longest(const tm_nest *nest, int first) {
  int longest = first;
  for (int d = first + 1; d < nest->ndim; d++) {
    longest = nest->size[d] > nest->size[longest] ? d : longest;
  }
  return longest;
}

void tm_nest_sort(tm_nest *nest, int operand) {
  const int64_t *key = nest->operand[operand].stride;
  for (int next = 1; next < nest->ndim; next++) {
    for (int d = next; d > 0 && key[d] != 0 && (key[d - 1] == 0 || key[d] < key[d - 1]); d--) {
      tm_nest_move(nest, d, d - 1);
    }
  }
}

void tm_nest_merge(tm_nest *nest) {
  int kept = 0;
  for (int d = 0; d < nest->ndim; d++) {
    bool joins = kept > 0;
    for (int i = 0; joins && i < TM_OPERANDS; i++) {
      const int64_t *stride = nest->operand[i].stride;
      joins = stride[d] == stride[kept - 1] * nest->size[kept - 1];
    }
    if (joins) {
      nest->size[kept - 1] *= nest->size[d];
      continue;
    }
    for (int i = 0; i < TM_OPERANDS; i++) {
      nest->operand[i].stride[kept] = nest->operand[i].stride[d];
    }
    nest->size[kept++] = nest->size[d];
  }
  if (kept == 0) {
    for (int i = 0; i < TM_OPERANDS; i++) {
      nest->operand[i].stride[0] = 0;
    }
    nest->size[kept++] = 1;
  }
  nest->ndim = kept;
}

void tm_nest_walk(const tm_nest *nest, int operand, int first, int last, tm_walk *walk) {
  const int64_t *stride = nest->operand[operand].stride;
  int kept = 0;
  walk->size[0] = 1;
  walk->stride[0] = 0;
  for (int d = first; d < last; d++) {
    if (kept > 0 && stride[d] == walk->stride[kept - 1] * walk->size[kept - 1]) {
      walk->size[kept - 1] *= nest->size[d];
    } else {
      walk->size[kept] = nest->size[d];
      walk->stride[kept++] = stride[d];
    }
  }
  walk->data = nest->operand[operand].data;
  walk->ndim = kept > 0 ? kept : 1;
}

// The distance, in elements, from the first element of a non-empty view to the last.
static int64_t reach(const tm_view *view) {
  int64_t last = 0;
  for (int d = 0; d < view->ndim; d++) {
    last += (view->sizes[d] - 1) * view->strides[d];
  }
  return last;
}

bool tm_may_overlap(const tm_view *a, const tm_view *b) {
  if (a->on_host != b->on_host || tm_numel(a) == 0 || tm_numel(b) == 0) {
    return false;
  }
  const uintptr_t a_first = (uintptr_t)a->data;
  const uintptr_t b_first = (uintptr_t)b->data;
  return a_first < b_first + (uintptr_t)((reach(b) + 1) * b->width) &&
         b_first < a_first + (uintptr_t)((reach(a) + 1) * a->width);
}

typedef struct {
  int64_t size, stride;
} axis;

// Whether steps along `axes`, widest stride first, can undo `gap`; `moved` says that some step was
// taken. Only steps that the narrower axes can make up for are tried: in a usual layout, none.
// NOLINTNEXTLINE(misc-no-recursion): one level for each dimension
static bool can_cancel(const axis *axes, int count, int64_t remaining, int64_t gap, bool moved) {
  if (count == 0) {
    return moved && gap == 0;
  }
  const int64_t most = axes->size - 1;
  remaining -= most * axes->stride;
  const int64_t nearest = (-remaining - gap) / axes->stride;
  const int64_t lowest = moved ? -most : 0;
  for (int64_t step = nearest > lowest ? nearest : lowest;
       step <= most && gap + step * axes->stride <= remaining; step++) {
    if (can_cancel(axes + 1, count - 1, remaining, gap + step * axes->stride, moved || step != 0)) {
      return true;
    }
  }
  return false;
}

bool tm_overlaps_itself(const tm_view *view) {
  if (tm_numel(view) == 0) {
    return false;
  }
  axis axes[64]; // more sizes above 1 would overflow the element count
  int count = 0;
  for (int d = 0; d < view->ndim; d++) {
    if (view->sizes[d] == 1) {
      continue;
    }
    if (view->strides[d] == 0) {
      return true;
    }
    int slot = count++;
    for (; slot > 0 && axes[slot - 1].stride < view->strides[d]; slot--) {
      axes[slot] = axes[slot - 1];
    }
    axes[slot] = (axis){view->sizes[d], view->strides[d]};
  }
  return can_cancel(axes, count, reach(view), 0, false);
}
