#include "frontend/check/guarded_run.hpp"

#include <cstring>
#include <deque>

#include "frontend/check/compare.hpp"
#include "frontend/data/formats.hpp"
#include "tenon/support/text.hpp"

namespace tenon::checking {
namespace {

// What fresh memory holds in two runs of a kernel. As floats, they are NaN and a huge number.
constexpr char poisons[] = {'\xFF', '\x7F'};

/// A tensor between two margins, on the host or a device.
class Fenced {
 public:
  /// It is all poison, but for the elements of `like`, if that has any.
  Fenced(const Tensor& like, char poison) : poison_(poison) {
    const Tensor image(DType::uint8, {static_cast<int64_t>(like.bytes() + 2 * margin)});
    std::memset(image.raw(), poison, image.bytes());
    if (like.raw() != nullptr) image.view(like.dtype(), like.shape(), margin).copy_from(like);
    memory_ = image.on(like.device());
    tensor = memory_.view(like.dtype(), like.shape(), margin);
  }

  void check_margins(const std::string& name) const {
    const Tensor image = memory_.on(nullptr);
    const std::string_view bytes = bytes_of(image);
    if (bytes.find_first_not_of(poison_) < margin) throw Fault("writes before the start of " + name);
    if (bytes.find_first_not_of(poison_, bytes.size() - margin) != std::string_view::npos) {
      throw Fault("writes past the end of " + name);
    }
  }

  Tensor tensor;

 private:
  static constexpr size_t margin = 4096;

  Tensor memory_;
  char poison_;
};

/// As in a plan, strings keep memory of their own.
bool is_plain(const Tensor& value) { return value.has_shape() && value.dtype() != DType::string; }

bool has_same_bytes(const Tensor& a, const Tensor& b) {
  if (a.is_sequence()) return std::ranges::equal(a.items(), b.items(), has_same_bytes);
  if (a.has_shape() && a.dtype() == DType::string) return a.strings() == b.strings();
  return a.is_none() || bytes_of(a.on(nullptr)) == bytes_of(b.on(nullptr));
}

/// One node, whose inputs and outputs are copies that it can be given again.
class Watch {
 public:
  Watch(const Trial& trial, size_t node, const std::vector<Tensor>& inputs)
      : trial_(trial), number_(node), node_(trial.nodes[node]), inputs_(inputs) {}

  std::vector<Tensor> run() {
    const auto [first, in_place] = run_fenced(poisons[0]);
    if ((node_.traits & (TENON_OP_SIDE_EFFECT | TENON_OP_COLLECTIVE)) != 0) return first;
    const std::vector<Tensor> second = run_fenced(poisons[1]).outputs;
    for (size_t i = 0; i < first.size(); ++i) check_written(i, first[i].on(nullptr), second[i].on(nullptr));
    expect(first, second, "reads memory that it has not been given or has not written, or varies from run to run");
    for (const auto& [output, input] : in_place) {
      if (!is_plain(first[output]) || first[output].bytes() != inputs_[input].bytes()) continue;
      expect(first, run_fenced(poisons[0], {output, input}).outputs,
             text("is wrong when ", output_name(output), " takes the place of ", input_name(input),
                  ", as may_overwrite allows"));
    }
    return first;
  }

 private:
  /// An output that is made in the memory of an input.
  struct InPlace {
    int output;
    int input;
  };

  std::string input_name(size_t i) const {
    return i < node_.input_count ? "the input " + node_.op->input(i).name : "a captured value";
  }
  std::string output_name(size_t i) const { return "the output " + node_.op->output(i).name; }

  bool is_judged(size_t output) const {
    return node_.outputs[output] >= 0 && !node_.op->output(output).has(TENON_PARAM_OPAQUE);
  }

  Trial::Results run_fenced(char poison, InPlace in_place = {-1, -1}) const {
    std::deque<std::pair<std::string, Fenced>> fences;
    const auto fence = [&](const std::string& name, const Tensor& like) {
      return fences.emplace_back(name, Fenced(like, poison)).second.tensor;
    };
    std::vector<Tensor> copies = inputs_;
    for (size_t i = 0; i < copies.size(); ++i) {
      if (node_.is_read[i]) copies[i] = is_plain(copies[i]) ? fence(input_name(i), copies[i]) : copies[i].clone();
    }
    const auto allocate = [&](int output, const Tensor& type) {
      if (output < 0) return fence("its scratch memory", Tensor::of_type(*type.abi()));
      if (output == in_place.output) return copies[in_place.input].view(type.dtype(), type.shape());
      return fence(output_name(output), Tensor::of_type(*type.abi()));
    };
    Trial::Results results;
    try {
      results = trial_.run_node(number_, copies, allocate);
    } catch (const Trial::Contradiction& error) {
      throw Fault(text("disagrees with the shape rule: ", error.what()));
    }

    for (const auto& [name, fenced] : fences) fenced.check_margins(name);
    for (int i = 0; i < std::ssize(copies); ++i) {
      if (!node_.is_read[i] || i == in_place.input) continue;
      if (!has_same_bytes(copies[i], inputs_[i])) throw Fault("writes into " + input_name(i));
    }
    for (Tensor& output : results.outputs) {
      if (output.has_shape()) output = output.clone();
    }
    return results;
  }

  void check_written(size_t output, const Tensor& first, const Tensor& second) const {
    if (!is_judged(output) || !first.has_shape() || first.shape() != second.shape()) return;
    const auto width = static_cast<size_t>(size_of(first.dtype()));
    const auto holds = [&](const Tensor& tensor, int64_t i, char poison) {
      return bytes_of(tensor).substr(i * width, width).find_first_not_of(poison) == std::string_view::npos;
    };
    for (int64_t i = 0; i < first.count(); ++i) {
      if (holds(first, i, poisons[0]) && holds(second, i, poisons[1])) {
        throw Fault(text("leaves element ", i, " of ", output_name(output),
                         " unwritten, or only adds to it; it is inferred as ", first));
      }
    }
  }

  void expect(const std::vector<Tensor>& wanted, const std::vector<Tensor>& got, const std::string& otherwise) const {
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!is_judged(i)) continue;
      const Tensor reference = wanted[i].on(nullptr);
      or_fault(otherwise,
               [&] { require_close(output_name(i), got[i].on(nullptr), reference, rounding_of(reference, inputs_)); });
    }
  }

  const Trial& trial_;
  size_t number_;
  const Trial::Node& node_;
  const std::vector<Tensor>& inputs_;
};

/// What the shape rules said before the sizes were known, where equal symbols stand for equal sizes.
class Promises {
 public:
  bool hold_for(const Tensor& inferred, const Tensor& found) {
    if (found.is_none()) return inferred.is_optional() || inferred.is_none();
    if (found.dtype() != inferred.dtype() || found.is_sequence() != inferred.is_sequence()) return false;
    if (found.rank() >= 0 && inferred.rank() >= 0 && differs(found.dims(), inferred.dims())) return false;
    for (int axis = 0; found.has_shape() && axis < inferred.rank(); ++axis) {
      const int64_t symbol = inferred.shape()[axis];
      if (symbol < TENON_UNKNOWN && sizes_.emplace(symbol, found.shape()[axis]).first->second != found.shape()[axis])
        return false;
    }
    return true;
  }

 private:
  std::map<int64_t, int64_t> sizes_;
};

}  // namespace

std::vector<Tensor> run_guarded(const Trial& trial, const std::vector<Tensor>& feeds, const std::string& pack,
                                const KernelObserver& has_run) {
  std::vector<Tensor> values = trial.values;
  std::ranges::copy(feeds, values.begin());
  Promises promises;
  for (size_t v = 0; v < feeds.size(); ++v) promises.hold_for(trial.values[v], feeds[v]);
  const auto tensors_of = [&](const std::vector<int>& numbers) {
    std::vector<Tensor> tensors;
    for (const int v : numbers) tensors.push_back(v >= 0 ? values[v] : Tensor());
    return tensors;
  };

  for (size_t n = 0; n < trial.nodes.size(); ++n) {
    const Trial::Node& node = trial.nodes[n];
    const std::string op = node.op->name();
    const bool is_watched = node.kernel.pack == pack && !node.only_checks;
    const std::vector<Tensor> inputs = tensors_of(node.inputs);
    const auto run = [&] { return is_watched ? Watch(trial, n, inputs).run() : trial.run_node(n, inputs).outputs; };
    std::vector<Tensor> results;
    try {
      results = within([&] { return op; }, run);
    } catch (const Fault& fault) {
      throw Fault(text("the ", node.kernel.device, " kernel of ", op, " ", fault.what()));
    }
    if (is_watched) has_run(*node.op, node.kernel);
    for (size_t i = 0; i < results.size(); ++i) {
      const int v = node.outputs[i];
      if (v < 0) continue;
      if (!promises.hold_for(trial.values[v], results[i])) {
        throw Fault(text("the shape rule of ", op, ", given sizes that are not known yet, infers ", trial.values[v],
                         " for the output ", node.op->output(i).name, ", or a wrong equality of sizes; it is ",
                         results[i]));
      }
      values[v] = results[i];
    }
  }
  return tensors_of(trial.outputs);
}

}  // namespace tenon::checking
