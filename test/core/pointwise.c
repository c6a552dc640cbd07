// where, bool algebra and normalize.
#include "../../csrc/cpu/kernels.h"
#include "harness.h"

#include <math.h>
#include <string.h>

static tensor *new_output(const scenario *given, const extents *shape, tm_dtype dtype, int width) {
  return new_tensor(shape, dtype, width, input_layout(given) == CONTIGUOUS ? CONTIGUOUS : DISJOINT);
}

static extents input_shape(const scenario *given) {
  return given->plain || one_in(2) ? given->shape : broadcastable(&given->shape);
}

static tensor *new_condition(const scenario *given) {
  const extents shape = one_in(30) ? (extents){0} : input_shape(given);
  tensor *mask = new_mask(&shape, input_layout(given));
  mask->view.on_host |= shape.ndim == 0 && one_in(2);
  return mask;
}

static tensor *new_branch(const scenario *given) {
  const extents shape = one_in(4) ? (extents){0} : input_shape(given);
  return shape.ndim == 0 && one_in(2)
             ? new_host_tensor(&shape, TM_OPAQUE, given->width)
             : new_tensor(&shape, TM_OPAQUE, given->width, input_layout(given));
}

static void call_where(const tensor *out, const tensor *mask, const tensor *if_set,
                       const tensor *if_clear) {
  const extents *shape = &out->shape;
  SUCCEEDS(tm_where(begin_call(), &out->view, &mask->view, &if_set->view, &if_clear->view));
  EXPECT(scratch_bytes == 0);
  for (int64_t i = 0, end = numel(shape); i < end; i++) {
    const tensor *taken = *modelled(mask, shape, i) ? if_set : if_clear;
    memmove(modelled(out, shape, i), modelled(taken, shape, i), (size_t)out->view.width);
  }
}

void check_where(const scenario *given) {
  const tensor *out = new_output(given, &given->shape, TM_OPAQUE, given->width);
  const tensor *mask = new_condition(given);
  const tensor *if_set = one_in(8) ? out : new_branch(given);
  const tensor *if_clear = one_in(3) ? out : new_branch(given);
  call_where(out, mask, if_set, if_clear);
}

// From 1 MB on, the CPU reads less of a branch that is seldom taken, and looks ahead in the mask.
static void check_lopsided_mask(int width, bool mostly_set, int written_branch) {
  static const int64_t ONCE_IN[] = {5000, 100, 25, 2};
  const int64_t length = ((1 << 20) + TM_AHEAD_BYTES) / width - (written_branch == 1);
  const extents shape = {1, {length}};
  const tensor *mask = new_tensor(&shape, TM_BOOL, 1, CONTIGUOUS);
  for (int64_t i = 0; i < length; i++) {
    const int64_t stretch = (length - 1 - i) / 10000;
    const bool set = one_in(ONCE_IN[(stretch + 1) % LENGTH(ONCE_IN)]) != mostly_set;
    *actual(mask, &shape, i) = (char)(!set ? 0 : one_in(100) ? 1 + below(255) : 1);
  }
  const tensor *tensors[3];
  for (int i = 0; i < LENGTH(tensors); i++) {
    tensors[i] = new_tensor(&shape, TM_OPAQUE, width, CONTIGUOUS);
  }
  call_where(tensors[written_branch], mask, tensors[1], tensors[2]);
  end_case();
}

void check_lopsided_masks(void) {
  for (int i = 0; i < 18 && !TARGET_IS_DEVICE; i++) {
    check_lopsided_mask(4 << i / 6, i % 2, i / 2 % 3);
  }
}

void check_bool_algebra(const scenario *given) {
  const extents *shape = &given->shape;
  const tensor *out = new_output(given, shape, TM_BOOL, 1);
  const tensor *self = new_condition(given);
  const tensor *other = new_condition(given);
  const bool negate = one_in(3);
  const tm_bool_op op = one_in(2) ? TM_OR : TM_AND;
  SUCCEEDS(negate ? tm_bool_not(begin_call(), &out->view, &self->view)
                  : tm_bool_binary(begin_call(), &out->view, &self->view, &other->view, op));
  for (int64_t i = 0, end = numel(shape); i < end; i++) {
    const bool a = *modelled(self, shape, i) != 0;
    const bool b = *modelled(other, shape, i) != 0;
    const bool combined = op == TM_OR ? a || b : a && b;
    *modelled(out, shape, i) = (char)(negate ? !a : combined);
  }
}

static tensor *new_few_values(const extents *shape, tm_dtype dtype, layout kind) {
  static const double VALUES[] = {0.0, -0.0, 1, -1, INFINITY, -INFINITY, NAN, -NAN};
  tensor *made = new_tensor(shape, dtype, dtype_width(dtype), kind);
  for (int64_t i = 0, end = numel(shape); i < end; i++) {
    write_real(actual(made, shape, i), dtype, PICK(VALUES));
  }
  return made;
}

void check_ties(const scenario *given) {
  static const tm_dtype REALS[] = {TM_FLOAT16, TM_BFLOAT16, TM_FLOAT32, TM_FLOAT64};
  if (TARGET_IS_DEVICE) {
    return;
  }
  const extents *shape = &given->shape;
  const extents shapes[] = {input_shape(given), broadcastable(shape)};
  const tm_dtype dtype = PICK(REALS);
  const tensor *out = new_output(given, shape, TM_BOOL, 1);
  const tensor *mask = new_mask(&shapes[0], input_layout(given));
  const tensor *self = new_few_values(shape, dtype, input_layout(given));
  const tensor *extreme = new_few_values(&shapes[1], dtype, input_layout(given));
  SUCCEEDS(tm_masked_ties(begin_call(), &out->view, &self->view, &mask->view, &extreme->view));
  for (int64_t i = 0, end = numel(shape); i < end; i++) {
    const double x = read_real(modelled(self, shape, i), dtype);
    const bool ties = isnan(x) || x == read_real(modelled(extreme, shape, i), dtype);
    *modelled(out, shape, i) = (char)(ties && *modelled(mask, shape, i));
  }
}

// The scenario's shape as [..., C, H, W].
static extents image_shape(const scenario *given) {
  static const int64_t CHANNELS[] = {1, 2, 3, 3, 3, 4, 5};
  if (given->shape.ndim >= 3) {
    return given->shape;
  }
  const int64_t pixels = numel(&given->shape);
  if (given->shape.ndim == 2 && one_in(2)) {
    return (extents){3, {given->shape.size[0], 1, given->shape.size[1]}};
  }
  return (extents){4, {1 + (pixels < 1000), pixels < 10000 ? PICK(CHANNELS) : 1, 1, pixels}};
}

static void interleave_channels(tensor *image) {
  const int64_t *size = image->shape.size + image->shape.ndim - 3;
  int64_t *stride = image->strides + image->shape.ndim - 3;
  stride[0] = 1;
  stride[1] = size[0] * size[2];
  stride[2] = size[0];
}

static tensor *new_image(const scenario *given, const extents *shape, tm_dtype dtype) {
  const bool dense = given->plain || !one_in(3);
  tensor *image = new_tensor(shape, dtype, dtype_width(dtype), dense ? CONTIGUOUS : DISJOINT);
  if (dense && one_in(2)) {
    interleave_channels(image);
  }
  return image;
}

static double random_real(double low, double high) {
  return low + (high - low) * ldexp((double)(random_bits() >> 11), -53);
}

static tensor *new_statistic(int64_t channels, tm_dtype dtype, double low) {
  tensor *values = new_array(one_in(5) ? 1 : channels, dtype, dtype_width(dtype));
  values->view.on_host |= one_in(2);
  for (int64_t c = 0; c < values->shape.size[0]; c++) {
    write_real(actual(values, &values->shape, c), dtype, random_real(low, 2));
  }
  return values;
}

static double statistic(const tensor *values, int64_t channel) {
  return read_real(modelled(values, &values->shape, channel % values->shape.size[0]),
                   values->view.dtype);
}

static const tm_dtype OUTS[] = {TM_FLOAT16, TM_BFLOAT16, TM_FLOAT32, TM_FLOAT32, TM_FLOAT64};

static void call_normalize(const tensor *out, const tensor *image) {
  static const double SCALES[] = {1, 1, 1 / 255.0, -3.7};
  const extents shape = out->shape;
  const int64_t channels = shape.size[shape.ndim - 3];
  const int64_t plane = shape.size[shape.ndim - 2] * shape.size[shape.ndim - 1];
  const tm_dtype from = image->view.dtype;
  const tm_dtype to = out->view.dtype;
  // Otherwise the image keeps its random bits, with their NaNs, infinities and subnormals.
  for (int64_t i = 0, end = is_floating(from) && one_in(2) ? numel(&shape) : 0; i < end; i++) {
    write_real(actual(image, &shape, i), from, random_real(-4, 4));
  }
  const tm_dtype compute = from == TM_FLOAT64 || to == TM_FLOAT64 ? TM_FLOAT64 : TM_FLOAT32;
  const tensor *mean = new_statistic(channels, compute, -2);
  const tensor *std = new_statistic(channels, compute, 0.01);
  const double scale = PICK(SCALES);

  SUCCEEDS(tm_normalize(begin_call(), &out->view, &image->view, &mean->view, &std->view, scale));
  for (int64_t i = 0, end = numel(&shape); i < end; i++) {
    const double x = read_real(modelled(image, &shape, i), from);
    const double m = statistic(mean, i / plane % channels);
    const double s = statistic(std, i / plane % channels);
    const double result = compute == TM_FLOAT64
                              ? (x * scale - m) / s
                              : (double)(((float)x * (float)scale - (float)m) / (float)s);
    model_real(modelled(out, &shape, i), actual(out, &shape, i), to, result);
  }
}

void check_normalize(const scenario *given) {
  const extents shape = image_shape(given);
  const tensor *out = new_image(given, &shape, PICK(OUTS));
  const tensor *image =
      one_in(5)
          ? out
          : new_image(given, &shape, one_in(3) ? (one_in(3) ? TM_UINT16 : TM_UINT8) : PICK(OUTS));
  call_normalize(out, image);
}

// Whole vectors of uint8 pixels or planes, into either.
static void check_whole_vectors(void) {
  for (int64_t i = 0; i < 96; i++) {
    const extents shape = {4, {1 + below(3), 3 + i % 2, 8, 1 + below(i % 16 < 2 ? 700 : 40)}};
    const tm_dtype to = OUTS[i / 8 % 3];
    tensor *image = new_tensor(&shape, TM_UINT8, 1, CONTIGUOUS);
    tensor *out = new_tensor(&shape, to, dtype_width(to), CONTIGUOUS);
    if (i / 2 % 4 > 0) {
      interleave_channels(image);
    }
    if (i / 2 % 4 == 1) {
      interleave_channels(out);
    }
    call_normalize(out, image);
    end_case();
  }
}

// uint8 pixels into planes, at lengths around a vector and a tile.
void check_ingest(void) {
  check_whole_vectors();
  for (int64_t i = 0; i < 120; i++) {
    const int64_t pixels = i % 20 == 0 ? 5440 + i / 20 * 1100 : 60 + i / 2;
    const extents shape = {4, {1 + below(2), 3 + (i + i / 20) % 2, 1, pixels}};
    const tm_dtype to = PICK(OUTS);
    tensor *image = new_tensor(&shape, TM_UINT8, 1, CONTIGUOUS);
    interleave_channels(image);
    call_normalize(new_tensor(&shape, to, dtype_width(to), one_in(4) ? DISJOINT : CONTIGUOUS),
                   image);
    end_case();
  }
}
