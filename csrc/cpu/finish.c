// The last step of a reduction: from states to elements of the result.
#include "cpu.h"

typedef struct {
  const tm_reduction *plan;
  int64_t stride;
  tm_states states;
  const int64_t *counts;
  int64_t n;
} outputs;

// Without a branch on the data, since outputs with nothing kept may come at random.
// `dtype` is floating, or else any integer of `width` bytes.
TM_INLINE void store_as(char *restrict out, outputs all, tm_reduce_op op, tm_dtype dtype,
                        int width) {
  const tm_state_kind kind = tm_reducer_of(op).state;
  const tm_arithmetic in = dtype == TM_FLOAT64     ? TM_COMPENSATED
                           : tm_is_floating(dtype) ? TM_REALS
                                                   : TM_INTEGERS;
  const tm_value empty = all.plan->empty;
  const int64_t multiplicity = all.plan->multiplicity;
  for (int64_t i = 0; i < all.n; i++) {
    const tm_state state = tm_load_state(all.states, i, tm_fields_of(kind, in));
    tm_wide value = tm_finish(kind, op, &state, in, (tm_tally){all.counts[i], multiplicity});
    if (in == TM_REALS) { // little-endian, so the low bytes come first
      const float narrow = (float)value.real;
      value.integer = dtype == TM_FLOAT32   ? tm_float_bits(narrow)
                      : dtype == TM_FLOAT16 ? tm_to_float16(narrow)
                                            : tm_to_bfloat16(narrow);
    }
    if (kind == TM_MASK_ALONE) { // a choice between integers, which needs no branch as it is
      value.integer = all.counts[i] ? value.integer : (int64_t)empty.words[0];
      memcpy(out + i * all.stride, &value, (size_t)width);
      continue;
    }
    tm_pick(out + i * all.stride, all.counts[i] != 0, (const char *)&value, (const char *)&empty,
            width);
  }
}

TM_INLINE void store(char *out, outputs all, tm_reduce_op op) {
  const tm_reducer reducer = tm_reducer_of(op);
  const tm_dtype dtype = reducer.state == TM_MASK_ALONE ? TM_BOOL : all.plan->dtype;
  const int width = all.plan->kept.operand[TM_OUT].width;
  if (dtype == TM_FLOAT64) {
    store_as(out, all, op, TM_FLOAT64, 8);
  } else if (dtype == TM_FLOAT32) {
    store_as(out, all, op, TM_FLOAT32, 4);
  } else if (dtype == TM_FLOAT16) {
    store_as(out, all, op, TM_FLOAT16, 2);
  } else if (dtype == TM_BFLOAT16) {
    store_as(out, all, op, TM_BFLOAT16, 2);
  } else if (width == 8) {
    store_as(out, all, op, TM_INT64, 8);
  } else if (width == 4) {
    store_as(out, all, op, TM_INT32, 4);
  } else if (width == 2) {
    store_as(out, all, op, TM_INT16, 2);
  } else {
    store_as(out, all, op, TM_INT8, 1);
  }
}

#define STORE_CASE(op, ...)                                                                        \
  case op:                                                                                         \
    store(out, all, op);                                                                           \
    break;

void tm_store_results(const tm_reduction *plan, char *out, int64_t stride, tm_states states,
                      const int64_t *counts, int64_t n) {
  const outputs all = {plan, stride, states, counts, n};
  switch (plan->op) { TM_REDUCTIONS(STORE_CASE) }
}
