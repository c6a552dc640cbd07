// Runs an elementwise kernel over a nest of any layout, a run of elements at a time.
#ifndef TORCHMASK_CPU_TILES_H
#define TORCHMASK_CPU_TILES_H

#include "cpu.h"

typedef struct {
  // `in` is indexed like the nest's operands.
  void (*kernel)(const void *options, char *out, const tm_run *in, int64_t n);
  const void *options;
  unsigned never_uniform; // a bit for each operand that the kernel wants in full
  unsigned strided;       // a bit for each that it reads in place, at the nest's first stride
  void (*finish)(void);   // if not NULL, each thread calls it after its last run
} tm_elementwise;

TM_INLINE const char *tm_start_of(const tm_operand *operand) {
  return operand->data ? operand->data : (const char *)&operand->value;
}

void tm_run_elementwise(tm_context *context, const tm_nest *nest, const tm_elementwise *what);

#endif
