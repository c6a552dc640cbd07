// The last step of a reduction: from states to elements of the result.
#include "cpu.h"

typedef struct {
  const tm_reduction *plan;
  int64_t stride;
  tm_states states;
  const int64_t *counts;
  int64_t n;
} outputs;

// Little-endian, so the low bytes come first.
TM_INLINE tm_wide narrowed(tm_wide value, tm_dtype dtype) {
  if (!tm_is_floating(dtype) || dtype == TM_FLOAT64) {
    return value;
  }
  const float single = (float)value.real;
  return tm_integer(dtype == TM_FLOAT32   ? tm_float_bits(single)
                    : dtype == TM_FLOAT16 ? tm_to_float16(single)
                                          : tm_to_bfloat16(single));
}

// Without a branch on the data, since outputs with nothing kept may come at random.
// `dtype` is floating, or else any integer of `width` bytes.
TM_INLINE void store_as(char *restrict out, outputs all, tm_reduce_op op, tm_arithmetic in,
                        tm_dtype dtype, int width) {
  const tm_reducer reducer = tm_reducer_of(op);
  const tm_state_kind kind = reducer.state;
  const tm_value empty = all.plan->empty;
  tm_tally tally = {0, all.plan->multiplicity, all.plan->correction, all.plan->eps};
  for (int64_t i = 0; i < all.n; i++) {
    const tm_state state = tm_load_state(all.states, i, tm_fields_of(kind, in));
    tally.counted = all.counts[i];
    tm_wide value = narrowed(tm_finish(kind, op, &state, in, tally), dtype);
    if (kind == TM_MASK_ALONE) { // a choice between integers, which needs no branch as it is
      value.integer = tally.counted ? value.integer : (int64_t)empty.words[0];
      memcpy(out + i * all.stride, &value, (size_t)width);
      continue;
    }
    const bool too_few = reducer.traits & TM_CORRECTS && (double)tally.counted <= tally.correction;
    const tm_wide terms[] = {state.field[0], value};
    tm_pick(out + i * all.stride, tally.counted != 0 && !too_few,
            (const char *)(reducer.traits & TM_RESCALES ? terms : &value), (const char *)&empty,
            width);
  }
}

TM_INLINE void store_reals(char *out, outputs all, tm_reduce_op op, tm_arithmetic in) {
  const tm_dtype dtype = all.plan->result;
  if (dtype == TM_FLOAT64) {
    store_as(out, all, op, in, TM_FLOAT64, 8);
  } else if (dtype == TM_FLOAT32) {
    store_as(out, all, op, in, TM_FLOAT32, 4);
  } else if (dtype == TM_FLOAT16) {
    store_as(out, all, op, in, TM_FLOAT16, 2);
  } else {
    store_as(out, all, op, in, TM_BFLOAT16, 2);
  }
}

TM_INLINE void store(char *out, outputs all, tm_reduce_op op) {
  const tm_reducer reducer = tm_reducer_of(op);
  const tm_dtype compute = reducer.state == TM_MASK_ALONE ? TM_INT64 : all.plan->compute;
  const int width = reducer.traits & TM_LOCATES ? 8 : all.plan->kept.operand[TM_OUT].width;
  const bool is_real = !(reducer.traits & TM_LOCATES) &&
                       (compute != TM_INT64 || !(reducer.traits & TM_TAKES_INTEGERS));
  if (reducer.traits & TM_RESCALES) {
    store_as(out, all, op, TM_REALS, TM_FLOAT64, sizeof(tm_terms));
  } else if (is_real && compute == TM_FLOAT64) {
    store_reals(out, all, op, TM_COMPENSATED);
  } else if (is_real) {
    store_reals(out, all, op, TM_REALS);
  } else if (width == 8) {
    store_as(out, all, op, TM_INTEGERS, TM_INT64, 8);
  } else if (width == 4) {
    store_as(out, all, op, TM_INTEGERS, TM_INT32, 4);
  } else if (width == 2) {
    store_as(out, all, op, TM_INTEGERS, TM_INT16, 2);
  } else {
    store_as(out, all, op, TM_INTEGERS, TM_INT8, 1);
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
