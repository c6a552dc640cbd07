// What the launch of a reduction and its kernels agree on.
#ifndef TORCHMASK_CUDA_REDUCE_ARGS_CUH
#define TORCHMASK_CUDA_REDUCE_ARGS_CUH

#include "../batch.cuh"
#include "../walk.cuh"

constexpr int MAX_OUTER_LANES = 8; // each needs registers for its state

template <class Walk> struct Strided {
  const char *data;
  Walk kept, reduced;
};

template <class Walk> struct ReduceArgs {
  char *out;
  void *partials; // by split, then by output
  int team;       // a power of two
  int splits;
  unsigned split_blocks;
  Rule rule;
  Walk out_walk;
  Strided<Walk> mask, self;
};

template <class Walk> struct Kernels {
  void (*inner)(ReduceArgs<Walk>);
  void (*outer)(ReduceArgs<Walk>);
  void (*whole_rows)(ReduceArgs<Walk>); // a faster `outer` with the same result; may be null
  void (*finish)(ReduceArgs<Walk>);
  int64_t partial_bytes;
};

TM_SHARED constexpr int outer_lanes(int width) {
  return VEC_BYTES / width < MAX_OUTER_LANES ? VEC_BYTES / width : MAX_OUTER_LANES;
}

static constexpr bool locates(tm_state_kind kind) {
  return kind == TM_STATE_ARGMAX || kind == TM_STATE_ARGMIN;
}

static inline bool converts(const tm_reduction &plan) {
  return plan.compute == TM_FLOAT64 && plan.dtype != TM_FLOAT64;
}

// To keep the library small, these have kernels for the wide walk alone.
static inline bool is_rare(const tm_reduction &plan) {
  return converts(plan) || (locates(tm_reducer_of(plan.op).state) && plan.compute == TM_INT64);
}

// Each is built in a file of its own.
template <class Walk> Kernels<Walk> kernels_for(const tm_reduction &plan);

#endif
