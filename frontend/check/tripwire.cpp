#include "frontend/check/tripwire.hpp"

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace tenon::checking {
namespace {

constexpr int open_pages = PROT_READ | PROT_WRITE;

Tripwire* armed = nullptr;

void protect(Bytes pages, int protection) { mprotect(pages.data(), pages.size(), protection); }

/// Whether the thread gets SIGTRAP after its next instruction.
void set_stepping([[maybe_unused]] void* context, [[maybe_unused]] bool steps) {
#if defined(__x86_64__)
  constexpr greg_t trap_flag = 0x100;
  greg_t& flags = static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_EFL];
  flags = steps ? flags | trap_flag : flags & ~trap_flag;
#endif
}

void install(int signal, void (*handler)(int, siginfo_t*, void*), struct sigaction& outer) {
  struct sigaction action = {};
  action.sa_sigaction = handler;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  sigaction(signal, &action, &outer);
}

}  // namespace

Tripwire::Tripwire(Access access, std::function<bool(const std::byte*)> on_access)
    : protection_(access == Access::write ? PROT_READ : PROT_NONE), on_access_(std::move(on_access)) {
  armed = this;
  install(SIGSEGV, on_fault, outer_fault_);
  install(SIGTRAP, on_step, outer_step_);
}

Tripwire::~Tripwire() {
  lift();
  sigaction(SIGSEGV, &outer_fault_, nullptr);
  sigaction(SIGTRAP, &outer_step_, nullptr);
  armed = nullptr;
}

void Tripwire::watch(Bytes pages) {
  if (!is_lifted_) protect(watched_.emplace_back(pages), protection_);
}

void Tripwire::lift() {
  if (std::exchange(is_lifted_, true)) return;
  for (const Bytes pages : watched_) protect(pages, open_pages);
  opened_.clear();
}

// The signal comes from the thread's own access to a tensor, and so never from inside the allocator.
void Tripwire::on_fault(int signal, siginfo_t* info, void* context) {
  auto* address = static_cast<std::byte*>(info->si_addr);
  if (std::ranges::none_of(armed->watched_, [&](Bytes pages) { return holds(pages, address); })) {
    sigaction(signal, &armed->outer_fault_, nullptr);  // the instruction faults again, as the crash that it is
    return;
  }
  if (armed->is_lifted_ || !armed->on_access_(address)) return armed->lift();
  const auto page = static_cast<size_t>(getpagesize());
  protect(armed->opened_.emplace_back(address - reinterpret_cast<uintptr_t>(address) % page, page), open_pages);
  set_stepping(context, true);
}

void Tripwire::on_step(int /*signal*/, siginfo_t* /*info*/, void* context) {
  for (const Bytes pages : armed->opened_) protect(pages, armed->protection_);
  armed->opened_.clear();
  set_stepping(context, false);
}

}  // namespace tenon::checking
