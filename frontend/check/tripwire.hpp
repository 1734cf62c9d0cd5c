// Stopping a kernel at the very instruction that touches some memory.
#pragma once

#include <csignal>
#include <cstddef>
#include <functional>
#include <span>
#include <vector>

namespace tenon::checking {

using Bytes = std::span<std::byte>;

inline bool holds(Bytes bytes, const std::byte* address) {
  return !std::less()(address, bytes.data()) && std::less()(address, bytes.data() + bytes.size());
}

/// While it lives, an access to the watched pages first calls `on_access`, on the thread that makes it. The access then
/// goes ahead. Once that has returned false, no later one is reported; nor is any but the first to each page, on a
/// processor other than x86-64. The process has one tripwire at a time.
class Tripwire {
 public:
  enum class Access { any, write };

  Tripwire(Access access, std::function<bool(const std::byte* address)> on_access);
  Tripwire(const Tripwire&) = delete;
  Tripwire& operator=(const Tripwire&) = delete;
  ~Tripwire();

  /// Whole pages, which can be read and written and outlast this.
  void watch(Bytes pages);
  /// Ends the watch at once, for all threads.
  void lift();

 private:
  static void on_fault(int signal, siginfo_t* info, void* context);
  static void on_step(int signal, siginfo_t* info, void* context);

  int protection_;
  std::function<bool(const std::byte*)> on_access_;
  std::vector<Bytes> watched_;
  std::vector<Bytes> opened_;  // for the instruction that is under way
  bool is_lifted_ = false;
  struct sigaction outer_fault_ = {};
  struct sigaction outer_step_ = {};
};

}  // namespace tenon::checking
