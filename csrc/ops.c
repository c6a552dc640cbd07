// Validates each operation and plans it, for every device.
#include "half.h"
#include "layout.h"

#include <inttypes.h>
#include <string.h>

static const uint8_t BYTE_FALSE = 0;
static const uint8_t BYTE_TRUE = 1;

static tm_view host_value(const void *value, int width) {
  return (tm_view){.data = (void *)value, .width = width, .dtype = TM_BOOL, .on_host = true};
}

static tm_status check_mask_values(tm_context *context, const tm_view *mask) {
  tm_nest nest;
  TM_TRY(tm_nest_shape(context, &nest, mask, 0));
  TM_TRY(tm_nest_add(context, &nest, TM_MASK, mask, mask, 0, 0));
  tm_nest_sort(&nest, TM_MASK);
  int distinct = 0;
  int64_t numel = 1;
  for (; distinct < nest.ndim && nest.operand[TM_MASK].stride[distinct] != 0; distinct++) {
    numel *= nest.size[distinct];
  }
  tm_walk walk;
  tm_nest_walk(&nest, TM_MASK, 0, distinct, &walk);
  const tm_backend *owner = mask->on_host ? tm_cpu_backend() : context->backend;
  return owner->check_mask(context, &walk, numel);
}

// The first step of every call that takes a mask.
static tm_status begin(tm_context *context, const tm_view *mask, bool will_sync) {
  if (mask->dtype != TM_BOOL && mask->dtype != TM_UINT8) {
    return tm_fail(context, TM_BAD_ARGUMENT, "a mask must be bool or uint8");
  }
  TM_TRY(context->backend->begin(context, will_sync));
  return mask->dtype == TM_UINT8 && tm_numel(mask) > 0 ? check_mask_values(context, mask) : TM_OK;
}

// Blend

// Adds an input of an elementwise plan. A single value on the host travels inside the plan.
static tm_status add_input(tm_context *context, tm_nest *nest, int operand, const tm_view *view,
                           const tm_view *out) {
  TM_TRY(tm_nest_add(context, nest, operand, view, out, 0, 0));
  if (view->on_host && view->ndim == 0) {
    memcpy(&nest->operand[operand].value, view->data, (size_t)view->width);
    nest->operand[operand].data = NULL;
  }
  return TM_OK;
}

static tm_status blend(tm_context *context, const tm_view *out, const tm_view *mask,
                       const tm_view *if_set, const tm_view *if_clear, bool to_bool) {
  if (if_set->width != out->width || if_clear->width != out->width) {
    return tm_fail(context, TM_BAD_ARGUMENT, "both branches must have the width of the output");
  }
  tm_blend_plan plan;
  plan.to_bool = to_bool;
  TM_TRY(tm_nest_shape(context, &plan.nest, out, 0));
  TM_TRY(tm_nest_add(context, &plan.nest, TM_OUT, out, out, 0, 0));
  TM_TRY(add_input(context, &plan.nest, TM_MASK, mask, out));
  TM_TRY(add_input(context, &plan.nest, TM_IF_SET, if_set, out));
  TM_TRY(add_input(context, &plan.nest, TM_IF_CLEAR, if_clear, out));
  if (plan.nest.numel == 0) {
    return TM_OK;
  }
  tm_nest_sort(&plan.nest, TM_OUT);
  tm_nest_merge(&plan.nest);
  return context->backend->blend(context, &plan);
}

static tm_status copy(tm_context *context, const tm_view *out, const tm_view *from) {
  static const tm_value unused;
  const tm_view always = host_value(&BYTE_TRUE, 1);
  const tm_view never_taken = host_value(&unused, out->width);
  return blend(context, out, &always, from, &never_taken, false);
}

static tm_status fill_array(tm_context *context, void *data, int64_t length, const void *value,
                            int width) {
  const int64_t stride = 1;
  const tm_view out = {
      .data = data, .sizes = &length, .strides = &stride, .ndim = 1, .width = width};
  const tm_view from = host_value(value, width);
  return copy(context, &out, &from);
}

tm_status tm_where(tm_context *context, const tm_view *out, const tm_view *mask,
                   const tm_view *if_set, const tm_view *if_clear) {
  TM_TRY(begin(context, mask, false));
  return blend(context, out, mask, if_set, if_clear, false);
}

tm_status tm_bool_binary(tm_context *context, const tm_view *out, const tm_view *self,
                         const tm_view *other, tm_bool_op op) {
  TM_TRY(begin(context, self, false));
  const tm_view decided = host_value(op == TM_OR ? &BYTE_TRUE : &BYTE_FALSE, 1);
  return op == TM_OR ? blend(context, out, self, &decided, other, true)
                     : blend(context, out, self, other, &decided, true);
}

tm_status tm_bool_not(tm_context *context, const tm_view *out, const tm_view *self) {
  const tm_view no = host_value(&BYTE_FALSE, 1);
  const tm_view yes = host_value(&BYTE_TRUE, 1);
  return tm_where(context, out, self, &no, &yes);
}

// Compress and expand

// One selection as its caller sees it.
typedef struct {
  const tm_view *spread; // broadcast to `shape`; NULL to select positions
  const tm_view *mask;
  const tm_view *shape;
  int row_dims; // trailing dimensions of `shape` that the mask does not have
  tm_purpose purpose;
} request;

static tm_status check_count(tm_context *context, const request *asked, const tm_packed *packed,
                             int64_t count) {
  if (tm_count_fits(packed->check, count, packed->rows)) {
    return TM_OK;
  }
  return tm_fail(context, TM_BAD_COUNT, "mask selects %" PRId64 " %s %" PRId64 "%s", count,
                 tm_count_wording(asked->purpose), packed->rows,
                 packed->check == TM_CHECK_EXACT ? " and check is \"exact\"" : "");
}

static void attach_packed(tm_selection *plan, const tm_packed *packed) {
  plan->packed = packed->data;
  plan->offered = packed->rows;
  plan->capacity = packed->rows / plan->multiplicity;
  plan->packed_bytes = packed->rows * (plan->row_bytes / plan->multiplicity);
  plan->check = packed->check;
  plan->count = packed->count;
}

// Describes the row that dimensions [0, dims) of `nest` form.
static void plan_row(tm_selection *plan, const tm_nest *nest, int dims) {
  const int64_t *stride = nest->operand[TM_SELF].stride;
  int contiguous = 0;
  plan->piece_bytes = plan->width;
  for (; contiguous < dims && stride[contiguous] == plan->piece_bytes; contiguous++) {
    plan->piece_bytes *= nest->size[contiguous];
  }
  plan->row_bytes = plan->piece_bytes;
  for (int d = contiguous; d < dims; d++) {
    plan->row_bytes *= nest->size[d];
  }
  tm_nest_walk(nest, TM_SELF, contiguous, dims, &plan->pieces);
}

static tm_status plan_selection(tm_context *context, tm_selection *plan, const request *asked,
                                const tm_packed *packed) {
  const tm_view *shape = asked->shape;
  plan->width = asked->spread ? asked->spread->width : (int)sizeof(int64_t);
  plan->dtype = asked->spread ? asked->spread->dtype : TM_INT64;
  if (!tm_size_fits(shape->sizes, shape->ndim, plan->width)) {
    return tm_fail(context, TM_BAD_ARGUMENT, "the size in bytes overflows after broadcasting");
  }
  tm_nest nest;
  TM_TRY(tm_nest_shape(context, &nest, shape, 0));
  TM_TRY(tm_nest_add(context, &nest, TM_MASK, asked->mask, shape, 0, asked->row_dims));
  if (asked->spread) {
    TM_TRY(tm_nest_add(context, &nest, TM_SELF, asked->spread, shape, 0, 0));
  }

  int row_dims = 0;
  for (int d = shape->ndim - asked->row_dims; d < shape->ndim; d++) {
    row_dims += shape->sizes[d] != 1;
  }
  // Where the mask repeats, it selects longer rows, unless the last of them could be cut short.
  const int64_t *mask_stride = nest.operand[TM_MASK].stride;
  const bool may_cut = packed->check == TM_CHECK_NONE && packed->rows != TM_ROWS_AS_NEEDED;
  plan->multiplicity = 1;
  for (; asked->spread && nest.numel > 0 && row_dims < nest.ndim; row_dims++) {
    const int64_t longer = plan->multiplicity * nest.size[row_dims];
    if (mask_stride[row_dims] != 0 || (may_cut && packed->rows % longer != 0)) {
      break;
    }
    plan->multiplicity = longer;
  }
  plan_row(plan, &nest, row_dims);

  plan->positions = 1;
  plan->mask_repeats = false;
  for (int d = row_dims; d < nest.ndim; d++) {
    plan->positions *= nest.size[d];
    plan->mask_repeats |= mask_stride[d] == 0;
  }
  tm_nest_walk(&nest, TM_MASK, row_dims, nest.ndim, &plan->mask);
  tm_nest_walk(&nest, TM_SELF, row_dims, nest.ndim, &plan->spread);
  attach_packed(plan, packed);
  plan->purpose = asked->purpose;
  plan->fill = (tm_value){{0, 0}};
  plan->base_kind = TM_BASE_IN_PLACE;
  plan->base = NULL;
  plan->accumulate = false;
  return TM_OK;
}

static tm_status count_set(tm_context *context, int64_t *count, const tm_view *mask, int64_t times);

// Whether a scan would take so much longer than a count of the mask's own bytes that a refusal
// should not wait for it.
static bool counts_first(const tm_selection *plan) {
  return plan->mask_repeats && plan->positions >= 1 << 20;
}

static tm_status count_broadcast(tm_context *context, const tm_selection *plan,
                                 const request *asked, int64_t *count) {
  const int64_t times = plan->positions * plan->multiplicity / tm_numel(asked->mask);
  return count_set(context, count, asked->mask, times);
}

// Counts, and checks the count wherever the host can know it without waiting.
static tm_status scan(tm_context *context, tm_selection *plan, const request *asked,
                      const tm_packed *packed) {
  const bool as_needed = packed->rows == TM_ROWS_AS_NEEDED;
  int64_t count = 0;
  if (plan->positions > 0 && !context->backend->synchronous) {
    return context->backend->scan(context, plan, as_needed);
  }
  if (counts_first(plan) && packed->check != TM_CHECK_NONE) {
    TM_TRY(count_broadcast(context, plan, asked, &count));
    TM_TRY(check_count(context, asked, packed, count));
  }
  if (plan->positions > 0) {
    plan->count = &count;
    const tm_status status = context->backend->scan(context, plan, true);
    plan->count = NULL;
    TM_TRY(status);
  }
  if (!as_needed) {
    TM_TRY(check_count(context, asked, packed, count));
  }
  if (packed->count && context->backend->synchronous) {
    *packed->count = count;
  } else if (packed->count) {
    return fill_array(context, packed->count, 1, &count, sizeof count);
  }
  return TM_OK;
}

static tm_status compress(tm_context *context, const request *asked, tm_packed *out,
                          const void *fill) {
  const bool as_needed = out->rows == TM_ROWS_AS_NEEDED;
  TM_TRY(begin(context, asked->mask, as_needed));
  tm_selection plan;
  TM_TRY(plan_selection(context, &plan, asked, out));
  const bool allocates_first = as_needed && counts_first(&plan);
  TM_TRY(allocates_first ? count_broadcast(context, &plan, asked, out->count)
                         : scan(context, &plan, asked, out));
  if (as_needed) {
    if (!context->provide_rows(context, out)) {
      return tm_fail(context, TM_CALLBACK_FAILED, "no memory for the result");
    }
    attach_packed(&plan, out);
    if (plan.packed_bytes == 0) {
      return TM_OK;
    }
  }
  if (allocates_first) {
    const tm_packed counted = {out->data, out->rows, NULL, TM_CHECK_NONE};
    attach_packed(&plan, &counted);
    TM_TRY(scan(context, &plan, asked, &counted));
  }
  if (fill) {
    memcpy(&plan.fill, fill, (size_t)plan.width);
  }
  if (plan.positions == 0) {
    return fill_array(context, plan.packed, plan.packed_bytes / plan.width, &plan.fill, plan.width);
  }
  return context->backend->compress(context, &plan);
}

// Finds what `out` starts from. A layout that no kernel reads on the way is copied first.
static tm_status plan_base(tm_context *context, tm_selection *plan, const tm_view *out,
                           const tm_view *self, bool *copy_first) {
  tm_nest nest;
  tm_walk walk;
  TM_TRY(tm_nest_shape(context, &nest, out, 0));
  TM_TRY(tm_nest_add(context, &nest, TM_SELF, self, out, 0, 0));
  tm_nest_walk(&nest, TM_SELF, 0, nest.ndim, &walk);
  const bool dense = tm_walk_is_dense(&walk, self->width);
  *copy_first = plan->accumulate || !(dense || tm_walk_is_dense(&walk, 0));
  if (!*copy_first) {
    plan->base_kind = dense ? TM_BASE_CONTIGUOUS : TM_BASE_UNIFORM;
    plan->base = self->data;
  }
  return TM_OK;
}

static tm_status expand(tm_context *context, const request *asked, const tm_view *self,
                        const tm_packed *rows, bool accumulate) {
  const tm_view *out = asked->spread;
  if (rows->rows < 0 || self->width != out->width) {
    return tm_fail(context, TM_BAD_ARGUMENT, "needs a number of rows, and elements of one width");
  }
  if (accumulate && out->dtype == TM_OPAQUE) {
    return tm_fail(context, TM_BAD_ARGUMENT, "cannot accumulate in this dtype");
  }
  TM_TRY(begin(context, asked->mask, false));
  tm_selection plan;
  TM_TRY(plan_selection(context, &plan, asked, rows));
  plan.accumulate = accumulate;
  bool copy_first = false;
  if (out->data != self->data) {
    TM_TRY(plan_base(context, &plan, out, self, &copy_first));
  }
  TM_TRY(scan(context, &plan, asked, rows));
  if (copy_first) {
    TM_TRY(copy(context, out, self));
  }
  return plan.positions == 0 ? TM_OK : context->backend->expand(context, &plan);
}

static tm_status check_leading(tm_context *context, const tm_view *self, const tm_view *mask) {
  bool leads = mask->ndim <= self->ndim;
  for (int d = 0; leads && d < mask->ndim; d++) {
    leads = mask->sizes[d] == self->sizes[d];
  }
  return leads ? TM_OK
               : tm_fail(context, TM_BAD_ARGUMENT, "mask must have the leading sizes of self");
}

static int64_t size_from_end(const tm_view *view, int back) {
  return back <= view->ndim ? view->sizes[view->ndim - back] : 1;
}

tm_status tm_masked_select(tm_context *context, tm_packed *out, const tm_view *self,
                           const tm_view *mask) {
  int64_t sizes[64];
  const tm_view shape = {.sizes = sizes, .ndim = self->ndim > mask->ndim ? self->ndim : mask->ndim};
  if (shape.ndim > 64) {
    return tm_fail(context, TM_BAD_ARGUMENT, "at most 64 dimensions, but got %d", shape.ndim);
  }
  for (int back = 1; back <= shape.ndim; back++) {
    const int64_t own = size_from_end(self, back);
    sizes[shape.ndim - back] = own == 1 ? size_from_end(mask, back) : own;
  }
  const request asked = {self, mask, &shape, 0, TM_MASKED_SELECT};
  return compress(context, &asked, out, NULL);
}

tm_status tm_pack(tm_context *context, tm_packed *out, const tm_view *self, const tm_view *mask,
                  const void *fill) {
  TM_TRY(check_leading(context, self, mask));
  const request asked = {self, mask, self, self->ndim - mask->ndim, TM_PACK};
  return compress(context, &asked, out, fill);
}

tm_status tm_mask_indices(tm_context *context, tm_packed *out, const tm_view *mask, int64_t fill) {
  const request asked = {NULL, mask, mask, 0, TM_MASK_INDICES};
  return compress(context, &asked, out, &fill);
}

tm_status tm_masked_scatter(tm_context *context, const tm_view *out, const tm_view *self,
                            const tm_view *mask, const tm_packed *source) {
  const request asked = {out, mask, out, 0, TM_MASKED_SCATTER};
  return expand(context, &asked, self, source, false);
}

tm_status tm_unpack(tm_context *context, const tm_view *out, const tm_view *self,
                    const tm_view *mask, const tm_packed *rows, bool accumulate) {
  TM_TRY(check_leading(context, out, mask));
  const request asked = {out, mask, out, out->ndim - mask->ndim, TM_UNPACK};
  return expand(context, &asked, self, rows, accumulate);
}

// Normalize

tm_status tm_check_std(tm_context *context, const tm_view *std, tm_dtype out) {
  for (int64_t c = 0; c < std->sizes[0]; c++) {
    const char *element = (const char *)std->data + c * std->width;
    double value;
    if (std->dtype == TM_FLOAT64) {
      memcpy(&value, element, sizeof value);
    } else {
      float narrow;
      memcpy(&narrow, element, sizeof narrow);
      value = narrow;
    }
    if (tm_rounds_to_zero(value, out)) {
      return tm_fail(context, TM_ZERO_STD,
                     "std[%" PRId64 "] = %g is zero in the output dtype, leading to division by "
                     "zero",
                     c, value);
    }
  }
  return TM_OK;
}

tm_status tm_normalize(tm_context *context, const tm_view *out, const tm_view *self,
                       const tm_view *mean, const tm_view *std, double scale) {
  tm_normalize_plan plan;
  plan.image = self->dtype;
  plan.out = out->dtype;
  plan.compute = plan.image == TM_FLOAT64 || plan.out == TM_FLOAT64 ? TM_FLOAT64 : TM_FLOAT32;
  if (!tm_is_floating(plan.out) || !(tm_is_floating(plan.image) || plan.image == TM_UINT8) ||
      mean->dtype != plan.compute || std->dtype != plan.compute || mean->ndim != 1 ||
      std->ndim != 1) {
    return tm_fail(context, TM_BAD_ARGUMENT, "wrong dtype or rank of image, mean, std or output");
  }
  plan.scale = scale;
  plan.means = mean->sizes[0];
  plan.stds = std->sizes[0];
  plan.means_on_host = mean->on_host;
  plan.stds_on_host = std->on_host;
  TM_TRY(context->backend->begin(context, false));
  TM_TRY(tm_nest_shape(context, &plan.nest, out, 0));
  TM_TRY(tm_nest_add(context, &plan.nest, TM_OUT, out, out, 0, 0));
  TM_TRY(tm_nest_add(context, &plan.nest, TM_IMAGE, self, out, 0, 0));
  TM_TRY(tm_nest_add(context, &plan.nest, TM_MEANS, mean, out, 0, 2));
  TM_TRY(tm_nest_add(context, &plan.nest, TM_STDS, std, out, 0, 2));
  if (std->on_host) {
    TM_TRY(tm_check_std(context, std, plan.out));
  }
  if (plan.nest.numel == 0) {
    return TM_OK;
  }
  tm_nest_sort(&plan.nest, TM_OUT);
  tm_nest_merge(&plan.nest);
  return context->backend->normalize(context, &plan);
}

// Reduce

// A count need not visit the reduced dimensions that the mask repeats over. They are sorted last.
static void factor_out_repeats(tm_reduction *plan) {
  tm_nest *reduced = &plan->reduced;
  while (reduced->ndim > 0 && reduced->operand[TM_MASK].stride[reduced->ndim - 1] == 0) {
    const int64_t repeats = reduced->size[--reduced->ndim];
    plan->multiplicity *= repeats;
    reduced->numel /= repeats;
  }
}

static tm_status reduce(tm_context *context, tm_reduction *plan, void *out, int out_width,
                        const tm_view *self, const tm_view *mask, uint64_t dims) {
  const tm_view *shape = self ? self : mask;
  if (shape->ndim > 64) {
    return tm_fail(context, TM_BAD_ARGUMENT, "at most 64 dimensions, but got %d", shape->ndim);
  }
  tm_nest *const nests[] = {&plan->kept, &plan->reduced};
  const uint64_t skips[] = {dims, ~dims};
  for (int i = 0; i < 2; i++) {
    TM_TRY(tm_nest_shape(context, nests[i], shape, skips[i]));
    TM_TRY(tm_nest_add(context, nests[i], TM_MASK, mask, shape, skips[i], 0));
    if (self) {
      TM_TRY(tm_nest_add(context, nests[i], TM_SELF, self, shape, skips[i], 0));
    }
  }
  if (plan->kept.numel == 0 || plan->reduced.numel == 0) {
    return fill_array(context, out, plan->kept.numel, &plan->empty, out_width);
  }
  tm_operand *result = &plan->kept.operand[TM_OUT];
  result->data = out;
  result->width = out_width;
  for (int d = 0; d < plan->kept.ndim; d++) {
    result->stride[d] = d == 0 ? out_width : result->stride[d - 1] * plan->kept.size[d - 1];
  }
  tm_nest_sort(&plan->kept, self ? TM_SELF : TM_MASK);
  tm_nest_sort(&plan->reduced, self ? TM_SELF : TM_MASK);
  if (!self) {
    factor_out_repeats(plan);
  }
  tm_nest_merge(&plan->kept);
  tm_nest_merge(&plan->reduced);
  return context->backend->reduce(context, plan);
}

static tm_status count_set(tm_context *context, int64_t *count, const tm_view *mask,
                           int64_t times) {
  tm_reduction plan = {.op = TM_COUNT, .dtype = TM_BOOL, .multiplicity = times};
  return reduce(context, &plan, count, sizeof *count, NULL, mask, ~UINT64_C(0));
}

tm_status tm_masked_reduce(tm_context *context, void *out, const tm_view *self, const tm_view *mask,
                           uint64_t dims, tm_reduce_op op, const void *empty) {
  const bool floating = tm_is_floating(self->dtype);
  if (op > TM_AMIN || self->dtype == TM_OPAQUE || self->dtype == TM_UINT64 ||
      (op == TM_MEAN && !floating)) {
    return tm_fail(context, TM_BAD_ARGUMENT, "cannot reduce this dtype with this operation");
  }
  const int out_width = op == TM_SUM && !floating ? (int)sizeof(int64_t) : self->width;
  tm_reduction plan;
  plan.op = op;
  plan.dtype = self->dtype;
  plan.empty = (tm_value){{0, 0}};
  plan.multiplicity = 1;
  memcpy(&plan.empty, empty, (size_t)out_width);
  TM_TRY(begin(context, mask, false));
  return reduce(context, &plan, out, out_width, self, mask, dims);
}

tm_status tm_bool_reduce(tm_context *context, void *out, const tm_view *self, uint64_t dims,
                         tm_reduce_op op) {
  if (op < TM_COUNT) {
    return tm_fail(context, TM_BAD_ARGUMENT, "a mask alone reduces by count, any or all");
  }
  tm_reduction plan;
  plan.op = op;
  plan.dtype = TM_BOOL;
  plan.empty = (tm_value){{op == TM_ALL, 0}};
  plan.multiplicity = 1;
  TM_TRY(begin(context, self, false));
  return reduce(context, &plan, out, op == TM_COUNT ? (int)sizeof(int64_t) : 1, NULL, self, dims);
}
