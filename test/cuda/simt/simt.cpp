// Runs a grid one block at a time, and a block one thread at a time.
//
// A thread runs until it must wait for others, and a warp runs as far ahead of the other warps as
// barriers allow. A missing barrier thus shows as a wrong result in at least one of the orders.
#include "simt.h"

#include <stdarg.h>
#include <stdlib.h>

#include <algorithm>
#include <numeric>
#include <vector>

// Saves the callee-saved registers and the stack pointer in `*from`, and resumes `to`. swapcontext
// would make a system call each time.
extern "C" void simt_switch(void **from, void *to);
asm(R"(
  .pushsection .text
simt_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

dim3 threadIdx, blockIdx;

namespace simt {

Machine machine;

namespace {

constexpr int SAVED_REGISTERS = 6;
constexpr int MAX_THREADS = 1024;
constexpr int STACK_SLOTS = 8192 + 40; // not a power of two, which would thrash the cache

enum class Wait { ForWarp, ForBlock, Exited };

struct Fiber {
  void *stack_pointer;
  Wait wait;
  int line;
  uint64_t posted;
};

Fiber fibers[MAX_THREADS];
alignas(16) void *stacks[MAX_THREADS][STACK_SLOTS];
uint64_t published[MAX_THREADS];
bool block_vote;
void *scheduler;
const Thread *thread_body;

[[noreturn]] void give_up(const char *cause) {
  (void)fprintf(stderr, "FAILED in block %u: %s\n", blockIdx.x, cause);
  _Exit(1);
}

void suspend(Wait wait, uint64_t posted, int line) {
  Fiber &own = fibers[threadIdx.x];
  own = {nullptr, wait, line, posted};
  simt_switch(&own.stack_pointer, scheduler);
}

void fiber_main() {
  (*thread_body)();
  suspend(Wait::Exited, 0, 0);
}

void reset_fiber(int thread) {
  void **entry = &stacks[thread][STACK_SLOTS - 2]; // leaves the stack aligned as after a call
  *entry = reinterpret_cast<void *>(fiber_main);
  fibers[thread] = {static_cast<void *>(entry - SAVED_REGISTERS), Wait::ForWarp, 0, 0};
}

template <class Index> void arrange(Index *order, unsigned count) {
  std::iota(order, order + count, 0);
  if (machine.order == Order::Descending) {
    std::reverse(order, order + count);
  }
  for (unsigned i = 1; machine.order == Order::Shuffled && i < count; i++) {
    std::swap(order[i], order[(machine.random_bits() >> 32) * (i + 1) >> 32]);
  }
}

bool same_place(const Fiber &a, const Fiber &b) {
  return a.wait == b.wait && a.line == b.line;
}

// Runs each thread of a warp up to its next wait.
void step_warp(int first, const int *lanes) {
  for (int i = 0; i < WARP_SIZE && !machine.asserted; i++) {
    threadIdx.x = first + lanes[i];
    simt_switch(&scheduler, fibers[threadIdx.x].stack_pointer);
  }
  for (int thread = first; thread < first + WARP_SIZE && !machine.asserted; thread++) {
    if (!same_place(fibers[thread], fibers[first])) {
      give_up("the threads of a warp wait in different places");
    }
    published[thread] = fibers[thread].posted;
  }
}

// Runs until every warp has exited or waits for the block.
void run_warps(int warps) {
  for (bool any_ran = true; any_ran && !machine.asserted;) {
    any_ran = false;
    int order[MAX_THREADS / WARP_SIZE];
    arrange(order, warps);
    for (int i = 0; i < warps; i++) {
      const int first = order[i] * WARP_SIZE;
      int lanes[WARP_SIZE];
      arrange(lanes, WARP_SIZE);
      while (fibers[first].wait == Wait::ForWarp && !machine.asserted) {
        step_warp(first, lanes);
        any_ran = true;
        if (machine.order == Order::Shuffled && machine.random_bits() % 8 == 0) {
          break;
        }
      }
    }
  }
}

void run_block(int threads) {
  for (int thread = 0; thread < threads; thread++) {
    reset_fiber(thread);
  }
  for (;;) {
    run_warps(threads / WARP_SIZE);
    if (machine.asserted) {
      return;
    }
    block_vote = false;
    for (int thread = 0; thread < threads; thread++) {
      if (!same_place(fibers[thread], fibers[0])) {
        give_up("only part of a block reached a barrier");
      }
      block_vote |= fibers[thread].posted != 0;
    }
    if (fibers[0].wait == Wait::Exited) {
      return;
    }
    for (int thread = 0; thread < threads; thread++) {
      fibers[thread].wait = Wait::ForWarp;
    }
  }
}

} // namespace

bool is_valid(dim3 grid, dim3 block) {
  return grid.x > 0 && block.x > 0 && block.x <= MAX_THREADS && block.x % WARP_SIZE == 0;
}

void run_grid(dim3 grid, dim3 block, const Thread &thread) {
  thread_body = &thread;
  std::vector<unsigned> blocks(grid.x);
  arrange(blocks.data(), grid.x);
  for (unsigned i = 0; i < grid.x && !machine.asserted; i++) {
    blockIdx.x = blocks[i];
    run_block(static_cast<int>(block.x));
  }
}

const uint64_t *meet_warp(unsigned mask, uint64_t posted, int line) {
  if (mask != ~0U) {
    give_up("only whole warps are emulated");
  }
  suspend(Wait::ForWarp, posted, line);
  return &published[threadIdx.x - lane()];
}

bool meet_block(bool vote, int line) {
  suspend(Wait::ForBlock, vote, line);
  return block_vote;
}

void assert_fail(const char *message, const char * /*file*/, unsigned /*line*/,
                 const char * /*function*/) {
  print("%s\n", message);
  machine.asserted = true;
  suspend(Wait::Exited, 0, 0);
}

void print(const char *format, ...) {
  if (format[strlen(format) - 1] != '\n') {
    give_up("printf left a line open, which another block would write into");
  }
  const size_t used = strlen(machine.output);
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(machine.output + used, sizeof machine.output - used, format, arguments);
  va_end(arguments);
}

} // namespace simt
