// Pack, unpack and mask_indices for each sample of a batch.
#include "harness.h"

#include <string.h>

typedef enum { PACK, UNPACK, INDICES } operation;

typedef struct {
  operation kind;
  const tensor *self, *mask, *rows, *counts;
  int64_t positions, row, size;
  const char *fill;
} batch;

static void model_sample(const batch *of, int64_t sample) {
  const size_t width = (size_t)of->rows->view.width;
  int64_t count = 0;
  for (int64_t position = 0; position < of->positions; position++) {
    const int64_t at = sample * of->positions + position;
    const bool set = *modelled(of->mask, &of->mask->shape, at) != 0;
    for (int64_t i = 0; set && count < of->size && i < of->row; i++) {
      char *dense = modelled(of->rows, &of->rows->shape, (sample * of->size + count) * of->row + i);
      char *loose = of->kind == INDICES ? (char *)&position
                                        : modelled(of->self, &of->self->shape, at * of->row + i);
      memcpy(of->kind == UNPACK ? loose : dense, of->kind == UNPACK ? dense : loose, width);
    }
    count += set;
  }
  for (int64_t i = count * of->row; of->kind != UNPACK && i < of->size * of->row; i++) {
    memcpy(modelled(of->rows, &of->rows->shape, sample * of->size * of->row + i), of->fill, width);
  }
  write_integer(modelled(of->counts, &of->counts->shape, sample), TM_INT64, count);
}

static int64_t product(const extents *shape, int first, int end) {
  int64_t size = 1;
  for (int d = first; d < end; d++) {
    size *= shape->size[d];
  }
  return size;
}

void check_samples(const scenario *given) {
  const extents *shape = &given->shape;
  if (shape->ndim < 2 || numel(shape) > 20000) {
    return;
  }
  extents mask_shape = *shape;
  mask_shape.ndim = 1 + (int)below(shape->ndim);
  const int batch_dims = 1 + (int)below(mask_shape.ndim);
  const int64_t samples = product(shape, 0, batch_dims);
  if (samples > 40) { // each is a block, which is slow to emulate
    return;
  }
  batch of = {.kind = (operation)below(3),
              .positions = product(shape, batch_dims, mask_shape.ndim)};
  const int width = of.kind == INDICES ? 8 : given->width;
  of.row = of.kind == INDICES ? 1 : product(shape, mask_shape.ndim, shape->ndim);
  of.size = below(of.positions + 3);
  of.self = new_tensor(shape, TM_OPAQUE, width, of.kind == UNPACK ? DISJOINT : input_layout(given));
  of.mask = new_mask(&mask_shape, input_layout(given));
  of.rows = new_array(samples * of.size * of.row, TM_OPAQUE, width);
  tensor *counts = new_array(samples, TM_INT64, sizeof(int64_t));
  counts->view.data = counts->memory; // a count is always aligned
  of.counts = counts;
  of.fill = new_host_tensor(&(extents){0}, TM_OPAQUE, width)->view.data;
  const tm_packed packed = {of.rows->view.data, of.size, counts->view.data, TM_CHECK_NONE};
  const tm_view *self = of.kind == INDICES ? NULL : &of.self->view;
  SUCCEEDS(of.kind == UNPACK
               ? tm_unpack_samples(begin_call(), self, self, &of.mask->view, batch_dims, &packed)
               : tm_pack_samples(begin_call(), &packed, self, &of.mask->view, batch_dims, of.fill));
  for (int64_t sample = 0; sample < samples; sample++) {
    model_sample(&of, sample);
  }
}
