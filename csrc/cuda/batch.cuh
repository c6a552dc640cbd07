// The few vectors that a thread has in registers at once, and how they are added to its states.
#ifndef TORCHMASK_CUDA_BATCH_CUH
#define TORCHMASK_CUDA_BATCH_CUH

#include "fold.cuh"

constexpr int VECTORS = 4; // that a thread folds at once

// The masks and values of the vectors that a thread folds at once.
struct Batch {
  Vec keep[VECTORS]; // 0 or 1 in each byte
  Vec values[VECTORS];
  int64_t first, spacing; // positions among the reduced: of the first vector, and between two
};

template <class Elements, tm_fold Fold, int Lanes>
TM_DEVICE void fold_lanes(const Batch &batch, const Rule &rule, typename Elements::Term *terms) {
  using Term = typename Elements::Term;
#pragma unroll
  for (int lane = 0; lane < Lanes; lane++) {
    terms[lane] = identity<Fold, Term>();
#pragma unroll
    for (int k = 0; k < VECTORS; k++) {
      const Term term = Elements::term(lane_of<Elements::WIDTH>(batch.values[k], lane), rule);
      if (lane_of<1>(batch.keep[k], lane).word[0]) {
        terms[lane] = folded<Fold>(terms[lane], term);
      }
    }
  }
}

// Apart from the loads, so that all of them are issued before the first is waited for.
TM_DEVICE void settle_masks(Batch &batch) {
#pragma unroll
  for (int k = 0; k < VECTORS; k++) {
    batch.keep[k] = to_bools(batch.keep[k]);
  }
}

// The number of kept elements in each lane, a byte for each.
TM_DEVICE Vec count_lanes(const Batch &batch) {
  Vec counts = {};
#pragma unroll
  for (int k = 0; k < VECTORS; k++) {
#pragma unroll
    for (int i = 0; i < VEC_WORDS; i++) {
      counts.word[i] += batch.keep[k].word[i];
    }
  }
  return counts;
}

// Measures the lanes of a batch that belong to state `own` of `States`, and adds them to it.
template <class Elements, class Reducer, int Lanes, int States>
TM_DEVICE void add_measured(const Batch &batch, const Rule &rule, typename Elements::Term pivot,
                            int own, tm_state *state) {
  using Term = typename Elements::Term;
  if constexpr (Reducer::MEASURE == TM_EXPONENTIALS) { // spares most batches an exp in double
    pivot = folded<TM_FOLD_MAX>(pivot, static_cast<Term>(state->field[TM_PEAK].real));
  }
  Term sum = 0;
  Term squares = 0;
  int count = 0;
  int match = 0;
#pragma unroll
  for (int i = VECTORS * Lanes - States + own; i >= 0; i -= States) {
    const Term x =
        Elements::term(lane_of<Elements::WIDTH>(batch.values[i / Lanes], i % Lanes), rule);
    const bool kept = lane_of<1>(batch.keep[i / Lanes], i % Lanes).word[0] != 0;
    count += kept;
    if constexpr (Reducer::MEASURE == TM_FIRST_MATCH) {
      const Term same = x;
      match = kept && (x == pivot || x != same) ? i : match;
    } else if constexpr (Reducer::MEASURE == TM_EXPONENTIALS) {
      sum += kept ? exp_of(x - pivot) : 0;
    } else {
      const Term d = kept ? x - pivot : 0;
      sum += d;
      squares += d * d;
    }
  }
  const int64_t position =
      batch.first + match / Lanes * batch.spacing + (States == 1 ? match % Lanes : 0);
  if (count > 0) {
    const tm_state added = Reducer::of({Elements::widened(pivot), count, static_cast<double>(sum),
                                        static_cast<double>(squares), position});
    Reducer::combine(state, &added);
  }
}

// Adds a batch to `States` states: one for each lane, or one for all.
template <class Elements, class Reducer, int Lanes, int States>
TM_DEVICE void add_batch(const Batch &batch, const Rule &rule, tm_state *states) {
  if constexpr (Reducer::FOLD == TM_NO_FOLD) {
#pragma unroll
    for (int i = 0; i < VECTORS * Lanes; i++) {
      const Vec element = lane_of<Elements::WIDTH>(batch.values[i / Lanes], i % Lanes);
      if (lane_of<1>(batch.keep[i / Lanes], i % Lanes).word[0]) {
        Reducer::add(&states[i % States], Elements::widened(Elements::term(element, rule)));
      }
    }
  } else {
    typename Elements::Term terms[Lanes];
    fold_lanes<Elements, Reducer::FOLD, Lanes>(batch, rule, terms);
#pragma unroll
    for (int lane = Lanes - 1; lane >= States; lane--) { // as a tree
      const int parent = (lane - 1) / 2;
      terms[parent] = folded<Reducer::FOLD>(terms[parent], terms[lane]);
    }
#pragma unroll
    for (int lane = 0; lane < States; lane++) {
      if constexpr (Reducer::BATCHED) {
        add_measured<Elements, Reducer, Lanes, States>(batch, rule, terms[lane], lane,
                                                       &states[lane]);
      } else {
        Reducer::add(&states[lane], Elements::widened(terms[lane]));
      }
    }
  }
}

// The smallest power of two that reaches `wanted`, up to `most`.
static inline int team_of(int64_t wanted, int most) {
  int team = 1;
  while (team < wanted && team < most) {
    team *= 2;
  }
  return team;
}

#endif
