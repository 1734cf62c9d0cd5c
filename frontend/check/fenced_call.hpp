// One run of a kernel, on copies of its operands that lie between margins.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "frontend/check/tripwire.hpp"
#include "tenon/trial.hpp"

namespace tenon::checking {

/// What fresh memory holds in two runs of a kernel. As floats, they are NaN and a huge number.
inline constexpr char poisons[] = {'\xFF', '\x7F'};

/// As in a plan, strings keep memory of their own.
inline bool is_plain(const Tensor& value) { return value.has_shape() && value.dtype() != DType::string; }

/// A node with its inputs, which can be run any number of times.
struct Task {
  std::string input_name(size_t i) const;
  std::string output_name(size_t i) const;
  bool is_judged(size_t output) const;
  /// A Fault that starts with `otherwise`, unless the outputs agree within rounding.
  void expect(const std::vector<Tensor>& wanted, const std::vector<Tensor>& got, const std::string& otherwise) const;

  const Trial& trial;
  size_t number;
  const Trial::Node& node;
  std::vector<Tensor> inputs;
};

/// A tensor between two margins, on the host or a device. It is all poison, but for the elements that it was made from.
class Fenced {
 public:
  Fenced(const Tensor& like, char poison);
  /// On the host, in pages of its own, and as near to their end as the alignment allows.
  Fenced(const Tensor& like, char poison, size_t alignment);

  void check_margins(const std::string& name) const;

  Tensor tensor;
  /// For one in pages of its own: those, and unused ones on either side.
  Bytes pages;
  Bytes pages_before;
  Bytes pages_after;

 private:
  void fill(const Tensor& image, const Tensor& like);

  Tensor memory_;
  size_t start_ = 0;
  char poison_;
};

struct Fencing {
  /// An output that is made in the memory of an input.
  struct InPlace {
    int output = -1;
    int input = -1;
  };

  char poison = poisons[0];
  bool has_pages = false;
  InPlace in_place;
  std::vector<int> unread;  ///< optional outputs
};

class FencedCall {
 public:
  struct Buffer {
    std::string name;
    Fenced memory;
    bool is_input;
  };

  FencedCall(const Task& task, Fencing fencing);

  /// `meet` sees each buffer before the kernel does.
  void run(const std::function<void(const Buffer&)>& meet = nullptr);
  /// After the run. It is a Fault if that wrote into a margin or an input.
  Trial::Results results() const;

  std::deque<Buffer> buffers;  ///< in the same order in every run

 private:
  const Buffer& add_buffer(const std::string& name, const Tensor& like, bool is_input);

  const Task& task_;
  Fencing fencing_;
  std::vector<Tensor> copies_;
  Trial::Results results_;
};

Trial::Results run_fenced(const Task& task, const Fencing& fencing);

}  // namespace tenon::checking
