// tm_overlaps_itself and tm_may_overlap, against marking every address.
#include "harness.h"

#include <string.h>

enum { MAX_SIZE = 5, MAX_STRIDE = 40, MAX_OFFSET = 200, RANK = 4, WIDTH = 2 };
enum { ARENA = (MAX_OFFSET + RANK * MAX_SIZE * MAX_STRIDE) * WIDTH };

static char arena[ARENA];

typedef struct {
  tensor strided;
  bool repeats;
  const char *first, *last; // NULL if empty
} footprint;

static void random_footprint(footprint *made) {
  *made = (footprint){.strided.shape.ndim = (int)below(RANK + 1)};
  tensor *strided = &made->strided;
  for (int d = 0; d < strided->shape.ndim; d++) {
    strided->shape.size[d] = one_in(40) ? 0 : 1 + below(MAX_SIZE);
    strided->strides[d] = below(MAX_STRIDE);
  }
  strided->view = (tm_view){.data = arena + below(MAX_OFFSET) * WIDTH,
                            .sizes = strided->shape.size,
                            .strides = strided->strides,
                            .ndim = strided->shape.ndim,
                            .width = WIDTH};
  memset(arena, 0, sizeof arena);
  for (int64_t i = 0, end = numel(&strided->shape); i < end; i++) {
    char *element = actual(strided, &strided->shape, i);
    made->repeats |= *element != 0;
    *element = 1;
    made->first = made->first && made->first < element ? made->first : element;
    made->last = made->last && made->last > element ? made->last : element;
  }
}

void check_overlap(void) {
  for (int i = 0; i < 20000; i++) {
    footprint a;
    footprint b;
    random_footprint(&a);
    random_footprint(&b);
    EXPECT(tm_overlaps_itself(&a.strided.view) == a.repeats);
    const bool meet = a.first && b.first && a.first <= b.last && b.first <= a.last;
    EXPECT(tm_may_overlap(&a.strided.view, &b.strided.view) == meet);
  }
}
