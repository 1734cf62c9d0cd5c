// Runs a kernel's items one at a time. Each has a stack of its own, on which it waits at a barrier.
#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <numeric>
#include <random>

#include "tests/gpu/stand_in/gpu.hpp"

namespace stand_in {
namespace {

constexpr unsigned most_items = 1024;

/// After its start it is switched by _longjmp, since swapcontext makes a system call.
struct Fiber {
  alignas(64) char stack[size_t{32} << 10];
  jmp_buf place;
  bool has_started;
  bool has_finished;
} fibers[most_items];

jmp_buf scheduler;
bool is_on_fiber = false;
const Entry* running_kernel = nullptr;
void** running_arguments = nullptr;

void yield() {
  expect(is_on_fiber, "all items of a group reach a barrier, or none");
  if (_setjmp(fibers[lane().thread.x].place) == 0) _longjmp(scheduler, 1);
}

[[noreturn]] void serve() {
  while (true) {
    running_kernel->call(running_arguments);
    fibers[lane().thread.x].has_finished = true;
    yield();
  }
}

/// Runs an item up to its next barrier, and returns whether it has finished instead.
[[gnu::noinline]] bool advance(unsigned item) {
  static ucontext_t start;
  lane().thread.x = item;
  fibers[item].has_finished = false;
  is_on_fiber = true;
  if (_setjmp(scheduler) == 0) {
    Fiber& fiber = fibers[lane().thread.x];
    if (fiber.has_started) _longjmp(fiber.place, 1);
    fiber.has_started = true;
    getcontext(&start);
    start.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    makecontext(&start, serve, 0);
    setcontext(&start);
  }
  is_on_fiber = false;
  return fibers[lane().thread.x].has_finished;
}

std::minstd_rand shuffler;

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), shuffler);
  return order;
}

void run_group(std::vector<unsigned>& items) {
  bool has_finished = advance(items[0]);
  // If the first meets no barrier, no other may, and they need no stacks.
  for (size_t i = 1; has_finished && i < items.size(); ++i) {
    lane().thread.x = items[i];
    running_kernel->call(running_arguments);
  }
  if (has_finished) return;
  while (true) {
    for (size_t i = 1; i < items.size(); ++i) {
      expect(advance(items[i]) == has_finished, "all items of a group reach a barrier, or none");
    }
    if (has_finished) return;
    if (shuffler() % 2 == 0) std::reverse(items.begin(), items.end());
    has_finished = advance(items[0]);
  }
}

}  // namespace

Lane& lane() {
  static Lane only = {{0}, {0}, yield};
  return only;
}

void run_grid(const Entry& kernel, unsigned groups, unsigned items, void** arguments) {
  expect(items <= most_items, "a group has at most 1024 items");
  running_kernel = &kernel;
  running_arguments = arguments;
  std::vector<unsigned> order = shuffled(items);
  for (const unsigned group : shuffled(groups)) {
    lane().block.x = group;
    run_group(order);
  }
}

}  // namespace stand_in
