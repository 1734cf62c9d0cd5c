#include "frontend/check/races.hpp"

#include <unistd.h>

#include <cstring>
#include <fstream>
#include <future>
#include <optional>

#include "frontend/check/fault.hpp"
#include "frontend/check/sample.hpp"
#include "frontend/check/turns.hpp"

namespace tenon::checking {
namespace {

using Buffer = FencedCall::Buffer;

constexpr Order three_threads = {.threads = 3};
/// A kernel with more has them in a loop, which repeats the first ones.
constexpr int most_regions = 6;
/// For a thread that spins on a lock which the stopped one holds.
constexpr std::chrono::seconds longest_stop(3);

/// Where a thread is stopped: just before its `count`th access of some kind.
struct Stop {
  std::string when;
  int count = 1;
  std::optional<size_t> buffer;  ///< only writes to this one count; otherwise all accesses to any
  std::vector<bool> bytes;       ///< and of those, only the ones that start at these
  std::optional<int> region;     ///< only in this parallel_for
  int range = 0;
};

bool is_asleep(pid_t thread) {
  std::string line;
  std::getline(std::ifstream(text("/proc/self/task/", thread, "/stat")), line);
  return line.find(") S ") != std::string::npos;
}

/// A thread that is stopped once, while `others` runs on another until it ends or waits for the first.
class Preemption {
 public:
  Preemption(const Stop& stop, std::function<void()> others)
      : stop_(stop),
        others_(std::move(others)),
        wire_(stop.buffer ? Tripwire::Access::write : Tripwire::Access::any,
              [this](const std::byte* address) { return goes_on(address); }) {}

  /// The call's buffers, in order.
  void meet(const Buffer& buffer) {
    const size_t number = buffers_met_++;
    if (stop_.buffer.value_or(number) != number) return;
    start_ = buffer.memory.tensor.raw();
    wire_.watch(buffer.memory.pages);
  }

  /// Once the thread is done. False if it never came to the stop, and so the others have not run.
  bool finish() {
    wire_.lift();
    if (!helper_.valid()) return false;
    helper_.get();
    return true;
  }

 private:
  bool goes_on(const std::byte* address) {
    const auto offset = static_cast<size_t>(address - start_);
    const bool counts = stop_.bytes.empty() || (offset < stop_.bytes.size() && stop_.bytes[offset]);
    if (!counts || ++accesses_ < stop_.count) return true;
    wire_.lift();
    helper_ = std::async(std::launch::async, [this] {
      helper_id_ = gettid();
      others_();
    });
    const auto deadline = std::chrono::steady_clock::now() + longest_stop;
    while (helper_.wait_for(std::chrono::milliseconds(2)) != std::future_status::ready) {
      if ((helper_id_ != 0 && is_asleep(helper_id_)) || std::chrono::steady_clock::now() > deadline) break;
    }
    return false;
  }

  const Stop& stop_;
  std::function<void()> others_;
  Tripwire wire_;
  size_t buffers_met_ = 0;
  const std::byte* start_ = nullptr;
  int accesses_ = 0;
  std::atomic<pid_t> helper_id_ = 0;
  std::future<void> helper_;
};

/// Runs the ranges in order, and gives a stop for each buffer of which two change the same bytes.
class Overlaps : public Turns {
 public:
  explicit Overlaps(const FencedCall& call) : Turns(three_threads), call_(call) {}

  void run_ranges(int count, const Part& range) override {
    if (regions >= most_regions) return Turns::run_ranges(count, range);
    std::map<size_t, Ledger> ledgers;
    for (size_t b = 0; b < call_.buffers.size(); ++b) {
      if (!call_.buffers[b].is_input) ledgers.emplace(b, call_.buffers[b].memory.tensor);
    }
    for (int i = 0; i < count; ++i) {
      range(i);
      for (auto& [b, ledger] : ledgers) ledger.note_changes(i);
    }
    for (const auto& [b, ledger] : ledgers) {
      if (ledger.shared.empty()) continue;
      const std::string when = "at a write to a part of " + call_.buffers[b].name + " that another range writes too";
      // The first write may only set the memory up.
      for (const int writes : {1, 2, 7})
        stops.push_back({when, writes, b, ledger.shared, regions, ledger.first_writer});
    }
    ++regions;
  }

  std::vector<Stop> stops;

 private:
  /// Which range first changed each element of a buffer. Those of scratch memory are taken to have four bytes.
  struct Ledger {
    explicit Ledger(const Tensor& watched)
        : tensor(watched), copy(watched.clone()), writers(watched.bytes() / word + 1, -1) {}

    void note_changes(int range) {
      for (size_t at = 0; at < tensor.bytes(); at += word) {
        const size_t length = std::min(word, tensor.bytes() - at);
        if (std::memcmp(tensor.raw() + at, copy.raw() + at, length) == 0) continue;
        int& writer = writers[at / word];
        if (writer < 0) writer = range;
        if (writer == range || (!shared.empty() && writer != first_writer)) continue;
        first_writer = writer;
        shared.resize(tensor.bytes());
        std::fill_n(shared.begin() + static_cast<ptrdiff_t>(at), length, true);
      }
      copy.copy_from(tensor);
    }

    static constexpr size_t word = 4;
    Tensor tensor;
    Tensor copy;
    std::vector<int> writers;
    std::vector<bool> shared;  ///< by byte: `first_writer` changed it, and then a later range
    int first_writer = 0;
  };

  const FencedCall& call_;
};

/// Runs the other ranges of a parallel_for while one is stopped.
class Interleaving : public Turns {
 public:
  Interleaving(const FencedCall& call, const Stop& stop) : Turns(three_threads), call_(call), stop_(stop) {}

  void run_ranges(int count, const Part& range) override {
    if (regions >= most_regions || stop_.region.value_or(regions) != regions || stop_.range >= count)
      return Turns::run_ranges(count, range);
    ++regions;
    const auto others = [&] {
      for (int i = 0; i < count; ++i) {
        if (i != stop_.range) range(i);
      }
    };
    Preemption preemption(stop_, others);
    for (const Buffer& buffer : call_.buffers) preemption.meet(buffer);
    range(stop_.range);
    if (!preemption.finish()) others();
  }

 private:
  const FencedCall& call_;
  const Stop& stop_;
};

/// Places at which a kernel is likely to have something in hand: early in its loops, and as it begins each result.
std::vector<Stop> stops_in_passing(const FencedCall& call) {
  std::vector<Stop> stops;
  for (const int count : {2, 3, 7, 20, 90})
    stops.push_back({text("at its access number ", count, " to memory"), count});
  for (size_t b = 0; b < call.buffers.size(); ++b) {
    if (!call.buffers[b].is_input) stops.push_back({"at its first write to " + call.buffers[b].name, 1, b});
  }
  return stops;
}

void check_ranges(const Task& task, const Stop& stop, const std::vector<Tensor>& wanted) {
  const std::string race =
      "has a race: it is wrong if one range of a parallel_for waits " + stop.when + " while the others run";
  FencedCall call(task, {.has_pages = true});
  const Interleaving interleaving(call, stop);
  or_fault(race, [&] { call.run(); });
  task.expect(wanted, call.results().outputs, race);
}

void check_calls(const Task& task, const Stop& stop, const std::vector<Tensor>& wanted) {
  const std::string race =
      "has a race: it is wrong if one call waits " + stop.when + " while another thread makes a call";
  const ThreadScope alone(1);
  FencedCall call(task, {.has_pages = true});
  Preemption preemption(stop, [&] {
    const ThreadScope also_alone(1);
    try {
      task.trial.run_node(task.number, halved(task.inputs));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it may refuse the other values
    }
  });
  or_fault(race, [&] { call.run([&](const Buffer& buffer) { preemption.meet(buffer); }); });
  if (preemption.finish()) task.expect(wanted, call.results().outputs, race);
}

/// What decides the path through a kernel, as far as the node shows it.
std::string configuration_of(const Task& task, int regions) {
  std::string made = text(task.node.op->name(), task.node.op->since, " ", std::min(regions, most_regions));
  for (const Tensor& input : task.inputs) made += text(" ", input.dtype());
  for (const int v : task.node.outputs) made += v >= 0 ? '+' : '-';
  return made;
}

}  // namespace

void check_races(const Task& task, const std::function<bool(const std::string&)>& is_new) {
  FencedCall in_order(task, {});
  std::vector<Stop> stops;
  int regions = 0;
  {
    Overlaps overlaps(in_order);
    or_fault(text("fails ", three_threads), [&] { in_order.run(); });
    stops = std::move(overlaps.stops);
    regions = overlaps.regions;
  }
  const std::vector<Tensor> wanted = in_order.results().outputs;
  for (const Stop& stop : stops) check_ranges(task, stop, wanted);
  if (!is_new(configuration_of(task, regions))) return;

  stops = stops_in_passing(in_order);
  if (regions > 0) {
    for (const Stop& stop : stops) check_ranges(task, stop, wanted);
  }
  const ThreadScope alone(1);
  const std::vector<Tensor> undisturbed = run_fenced(task, {}).outputs;
  for (const Stop& stop : stops) check_calls(task, stop, undisturbed);
}

}  // namespace tenon::checking
