#include "harness.h"

static uint64_t state;

void seed(uint64_t value) {
  state = value;
  state = random_bits();
}

// SplitMix64.
uint64_t random_bits(void) {
  state += 0x9e3779b97f4a7c15U;
  uint64_t bits = state;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31);
}

int64_t below(int64_t limit) {
  return (int64_t)(random_bits() % (uint64_t)limit);
}

bool one_in(int64_t odds) {
  return below(odds) == 0;
}

void random_order(int64_t *order, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    const int64_t other = below(i + 1);
    order[i] = i;
    order[i] = order[other];
    order[other] = i;
  }
}
