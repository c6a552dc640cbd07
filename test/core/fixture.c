// Tensors in exact-size buffers, and the context of a call.
#include "harness.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
enum { GUARD_BYTES = 0 };
#else
#define ASAN_POISON_MEMORY_REGION(memory, bytes) ((void)(memory), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION ASAN_POISON_MEMORY_REGION
enum { GUARD_BYTES = 64 }; // without ASan, the model sees a write past the end
#endif

enum { MAX_TENSORS = 32 };

static tensor tensors[MAX_TENSORS];
static int tensor_count;

char case_name[100];
tm_context call_context;
schedule call_schedule;
size_t scratch_bytes;
tensor *provided_rows;
int64_t provided_row_length;
int provided_width;

void fail(const char *format, ...) {
  printf("FAILED %s: ", case_name);
  va_list arguments;
  va_start(arguments, format);
  vprintf(format, arguments);
  va_end(arguments);
  for (int i = 0; i < tensor_count; i++) {
    const tm_view *view = &tensors[i].view;
    printf("\n  tensor %d: dtype %d, width %d, at %p, size:stride", i, (int)view->dtype,
           view->width, view->data);
    for (int d = 0; d < view->ndim; d++) {
      printf(" %" PRId64 ":%" PRId64, view->sizes[d], view->strides[d]);
    }
  }
  printf("\n");
  (void)fflush(stdout);
  _Exit(1);
}

int64_t numel(const extents *shape) {
  int64_t product = 1;
  for (int d = 0; d < shape->ndim; d++) {
    product *= shape->size[d];
  }
  return product;
}

extents broadcastable(const extents *shape) {
  extents smaller = {0};
  for (int d = one_in(4) ? (int)below(shape->ndim + 1) : 0; d < shape->ndim; d++) {
    smaller.size[smaller.ndim++] = one_in(3) ? 1 : shape->size[d];
  }
  return smaller;
}

layout input_layout(const scenario *given) {
  return given->plain || one_in(2) ? CONTIGUOUS : ANY_LAYOUT;
}

// Sets the strides, and returns the number of elements that they span.
static int64_t lay_out(tensor *made, layout kind) {
  const int ndim = made->shape.ndim;
  int64_t order[MAX_RANK];
  random_order(order, ndim);
  const bool transposed = kind != CONTIGUOUS && one_in(2);
  int64_t stride = kind != CONTIGUOUS && one_in(5) ? 2 : 1;
  int64_t span = 1;
  for (int i = 0; i < ndim; i++) {
    const int64_t d = transposed ? order[i] : ndim - 1 - i;
    const int64_t size = made->shape.size[d];
    made->strides[d] = kind == ANY_LAYOUT && one_in(5) ? 0 : stride;
    span += (size - 1) * made->strides[d];
    if (made->strides[d] != 0 && size > 0) {
      stride *= size + (kind != CONTIGUOUS && one_in(4));
    }
  }
  return numel(&made->shape) == 0 ? 0 : span;
}

static char *allocate(size_t bytes) {
  char *memory = malloc(bytes > 0 ? bytes : 1);
  EXPECT(memory != NULL);
  return memory;
}

static tensor *next_tensor(size_t bytes) {
  EXPECT(tensor_count < MAX_TENSORS);
  tensor *made = &tensors[tensor_count++];
  *made = (tensor){.memory = allocate(bytes), .bytes = bytes};
  size_t done = 0;
  for (; done + sizeof(uint64_t) <= bytes; done += sizeof(uint64_t)) {
    const uint64_t bits = random_bits();
    memcpy(made->memory + done, &bits, sizeof bits);
  }
  memset(made->memory + done, 0xa5, bytes - done);
  return made;
}

static void take_model(const tensor *of) {
  if (of->model) {
    memcpy(of->model, of->memory, of->bytes);
  }
}

tensor *new_tensor(const extents *shape, tm_dtype dtype, int width, layout kind) {
  tensor laid = {.shape = *shape};
  const int64_t span = lay_out(&laid, kind);
  const int64_t natural = width < 8 ? width : 8;
  const int64_t step = TARGET_IS_DEVICE || one_in(2) ? natural : 1;
  const int64_t offset = one_in(3) ? below(32 / step) * step : 0;

  tensor *made = next_tensor((size_t)(offset + span * width + GUARD_BYTES));
  made->shape = *shape;
  memcpy(made->strides, laid.strides, sizeof laid.strides);
  made->view = (tm_view){.data = made->memory + offset,
                         .sizes = made->shape.size,
                         .strides = made->strides,
                         .ndim = shape->ndim,
                         .width = width,
                         .dtype = dtype,
                         .on_host = !TARGET_IS_DEVICE};
  made->model = allocate(made->bytes);
  take_model(made);
  return made;
}

tensor *new_host_tensor(const extents *shape, tm_dtype dtype, int width) {
  tensor *made = new_tensor(shape, dtype, width, CONTIGUOUS);
  made->view.on_host = true;
  return made;
}

tensor *new_array(int64_t length, tm_dtype dtype, int width) {
  return new_tensor(&(extents){1, {length}}, dtype, width, CONTIGUOUS);
}

tensor *new_mask(const extents *shape, layout kind) {
  static const uint64_t DENSITIES[] = {0, 1, 10, 128, 128, 128, 250, 255, 256}; // of 256
  static const uint64_t RUNS[] = {1, 1, 1, 7, 100, 5000};
  tensor *mask = new_tensor(shape, one_in(6) ? TM_UINT8 : TM_BOOL, 1, kind);
  const uint64_t density = PICK(DENSITIES);
  const uint64_t run = PICK(RUNS);
  const bool any_byte = mask->view.dtype == TM_BOOL && one_in(2);
  bool set = false;
  for (size_t i = 0; i < mask->bytes; i++) {
    const uint64_t bits = random_bits();
    set = i == 0 || (bits >> 32) % run == 0 ? (bits & 255) < density : set;
    const uint64_t truth = any_byte ? 1 + (bits >> 8 & 0xffff) % 255 : 1;
    mask->memory[i] = (char)(set ? truth : 0);
  }
  return mask;
}

char *actual(const tensor *of, const extents *shape, int64_t index) {
  int64_t offset = 0;
  for (int d = of->shape.ndim - 1, outer = shape->ndim - 1; d >= 0; d--, outer--) {
    offset += of->shape.size[d] == 1 ? 0 : index % shape->size[outer] * of->strides[d];
    index /= shape->size[outer];
  }
  return (char *)of->view.data + offset * of->view.width;
}

char *modelled(const tensor *of, const extents *shape, int64_t index) {
  return of->model + (actual(of, shape, index) - of->memory);
}

void enter_memory_space(bool host) {
  for (int i = 0; TARGET_IS_DEVICE && i < tensor_count; i++) {
    ASAN_UNPOISON_MEMORY_REGION(tensors[i].memory, tensors[i].bytes);
    if (tensors[i].view.on_host != host) {
      ASAN_POISON_MEMORY_REGION(tensors[i].memory, tensors[i].bytes);
    }
  }
}

static void *give_scratch(tm_context *context, size_t bytes) {
  (void)context;
  scratch_bytes += bytes;
  return next_tensor(bytes)->memory;
}

static bool give_rows(tm_context *context, tm_packed *packed) {
  (void)context;
  EXPECT(provided_rows == NULL);
  enter_memory_space(false);
  packed->rows = *packed->count;
  provided_rows = new_array(packed->rows * provided_row_length, TM_OPAQUE, provided_width);
  packed->data = provided_rows->view.data;
  enter_memory_space(true);
  return true;
}

tm_context *begin_call(void) {
  for (int i = 0; i < tensor_count; i++) {
    take_model(&tensors[i]);
  }
  scratch_bytes = 0;
  provided_rows = NULL;
  call_context =
      (tm_context){.name = "operator", .scratch = give_scratch, .provide_rows = give_rows};
  target_configure(&call_context, call_schedule);
  enter_memory_space(true);
  return &call_context;
}

void end_call(tm_status status, tm_status expected, const char *message_part) {
  for (int i = 0; i < tensor_count; i++) {
    ASAN_UNPOISON_MEMORY_REGION(tensors[i].memory, tensors[i].bytes);
  }
  const char *assertion = target_assertion();
  const bool may_assert =
      expected == TM_BAD_COUNT || expected == TM_BAD_MASK_VALUE || expected == TM_ZERO_STD;
  const char *message = assertion ? assertion : call_context.message;
  if (assertion ? !may_assert : status != expected) {
    fail("status %d instead of %d: %s", (int)status, (int)expected, message);
  }
  if (message_part && !strstr(message, message_part)) {
    fail("no \"%s\" in \"%s\"", message_part, message);
  }
}

static void compare_with_model(int index) {
  const tensor *of = &tensors[index];
  if (!of->model || memcmp(of->memory, of->model, of->bytes) == 0) {
    return;
  }
  size_t at = 0;
  while (of->memory[at] == of->model[at]) {
    at++;
  }
  fail("byte %td of tensor %d is %#x instead of %#x", of->memory + at - (char *)of->view.data,
       index, (uint8_t)of->memory[at], (uint8_t)of->model[at]);
}

void end_case(void) {
  for (int i = 0; i < tensor_count; i++) {
    compare_with_model(i);
  }
  for (; tensor_count > 0; tensor_count--) {
    free(tensors[tensor_count - 1].memory);
    free(tensors[tensor_count - 1].model);
  }
}
