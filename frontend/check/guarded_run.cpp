#include "frontend/check/guarded_run.hpp"

#include <cstring>
#include <deque>

#include "core/tensor/device.hpp"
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

bool has_same_bytes(const Tensor& a, const Tensor& b) {
  if (a.is_sequence()) return std::ranges::equal(a.items(), b.items(), has_same_bytes);
  return a.is_none() || bytes_of(a.on(nullptr)) == bytes_of(b.on(nullptr));
}

/// One node, whose inputs and outputs are copies that it can be given again.
class Trial {
 public:
  Trial(const Program::Instruction& instruction, const std::vector<Tensor>& values)
      : instruction_(instruction), node_(*instruction.node), values_(values) {}

  /// As a plan would run it.
  std::vector<Tensor> run_plainly() {
    start();
    if (!is_inferred_whole()) call_->run_alone();
    return outputs_;
  }

  std::vector<Tensor> run_watched() {
    const std::vector<Tensor> first = run_fenced(poisons[0]);
    if (node_.has(TENON_OP_SIDE_EFFECT | TENON_OP_COLLECTIVE)) return first;
    const std::vector<Alias> overwrites = call_->overwrites;
    const std::vector<Tensor> second = run_fenced(poisons[1]);
    for (size_t i = 0; i < first.size(); ++i) check_written(i, first[i].on(nullptr), second[i].on(nullptr));
    expect(first, second, "reads memory that it has not been given or has not written, or varies from run to run");
    for (const Alias& alias : overwrites) {
      if (!first[alias.output].has_shape() || first[alias.output].bytes() != inputs_[alias.input].bytes()) continue;
      expect(first, run_fenced(poisons[0], &alias),
             "is wrong when " + output_name(alias.output) + " takes the place of " + input_name(alias.input) +
                 ", as may_overwrite allows");
    }
    return first;
  }

 private:
  std::string input_name(size_t i) const {
    return i < node_.input_count ? "the input " + node_.op->input(i).name : "a captured value";
  }
  std::string output_name(size_t i) const { return "the output " + node_.op->output(i).name; }

  bool is_judged(size_t output) const {
    return node_.outputs[output] != nullptr && !node_.op->output(output).has(TENON_PARAM_OPAQUE);
  }

  /// Makes the call, and runs the shape rule.
  void start() {
    inputs_.assign(node_.inputs.size(), {});
    outputs_.assign(node_.outputs.size(), {});
    std::vector<const Tensor*> operands(inputs_.size());
    std::vector<Tensor*> results(outputs_.size());
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (node_.inputs[i] != nullptr) operands[i] = &(inputs_[i] = values_[instruction_.inputs[i]]);
    }
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (node_.outputs[i] != nullptr) results[i] = &(outputs_[i] = without_shape(node_.outputs[i]->type));
    }
    call_ = std::make_unique<Call>(node_, operands, results);
    call_->runtime = instruction_.runtime;
    call_->run_key = &key_;
    call_->infer();
  }

  /// Whether no kernel is needed: the shape rule gave the values, or was all that the node is for.
  bool is_inferred_whole() const {
    const auto is_known = [](const Tensor& output) { return output.has_value() || output.dtype() == DType::undefined; };
    return node_.only_checks || (!outputs_.empty() && std::ranges::all_of(outputs_, is_known));
  }

  Tensor fence(const std::string& name, const Tensor& like, char poison) {
    return fences_.emplace_back(name, Fenced(like, poison)).second.tensor;
  }

  std::vector<Tensor> run_fenced(char poison, const Alias* in_place = nullptr) {
    start();
    if (is_inferred_whole()) return outputs_;
    fences_.clear();
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (node_.reads(i))
        inputs_[i] = inputs_[i].has_shape() ? fence(input_name(i), inputs_[i], poison) : inputs_[i].clone();
    }
    for (int i = 0; i < call_->output_count; ++i) call_->fixed[i] = outputs_[i].has_shape();
    if (!call_->outputs_are_empty()) call_->prepare();
    call_->allocator = [&](int output, const Tensor& type) {
      return fence(output >= 0 ? output_name(output) : "its scratch memory", Tensor::of_type(*type.abi()), poison);
    };
    for (int i = 0; i < call_->output_count; ++i) {
      if (call_->fixed[i]) outputs_[i] = call_->allocate(i, outputs_[i]);
    }
    if (in_place != nullptr) outputs_[in_place->output].bind(inputs_[in_place->input], 0);
    try {
      call_->run_alone();
      if (Device* device = instruction_.runtime->device) device->synchronize();
    } catch (const Error& error) {
      if (call_->contradicted) throw Fault(text("disagrees with the shape rule: ", error.what()));
      throw;
    }

    for (const auto& [name, fenced] : fences_) fenced.check_margins(name);
    for (int i = 0; i < std::ssize(inputs_); ++i) {
      if (!node_.reads(i) || (in_place != nullptr && in_place->input == i)) continue;
      if (!has_same_bytes(inputs_[i], values_[instruction_.inputs[i]])) throw Fault("writes into " + input_name(i));
    }
    std::vector<Tensor> results = outputs_;
    for (Tensor& result : results) result = result.has_shape() ? result.clone() : result;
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

  const Program::Instruction& instruction_;
  const ir::Node& node_;
  const std::vector<Tensor>& values_;
  uint64_t key_ = 0;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> outputs_;
  std::unique_ptr<Call> call_;
  std::deque<std::pair<std::string, Fenced>> fences_;
};

/// What the shape rules said before the sizes were known, where equal symbols stand for equal sizes.
class Promises {
 public:
  bool hold_for(const Tensor& inferred, const Tensor& found) {
    if (!is_compatible(found, inferred)) return false;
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

std::vector<Tensor> run_guarded(const Program& program, const std::vector<Tensor>& feeds, const LoadedPack& pack,
                                const KernelObserver& has_run) {
  std::vector<Tensor> values = feeds;
  for (size_t v = feeds.size(); v < program.values.size(); ++v) values.push_back(program.values[v]->type);
  Promises promises;
  for (size_t v = 0; v < feeds.size(); ++v) promises.hold_for(program.values[v]->type, feeds[v]);

  for (const Program::Instruction& instruction : program.instructions) {
    const ir::Node& node = *instruction.node;
    const KernelEntry& kernel = *instruction.runtime->kernel;
    const std::string op = qualified(node.domain, node.op_type);
    const bool is_watched = kernel.pack == &pack && !node.only_checks;
    Trial trial(instruction, values);
    std::vector<Tensor> results;
    try {
      results = within([&] { return op; }, [&] { return is_watched ? trial.run_watched() : trial.run_plainly(); });
    } catch (const Fault& fault) {
      throw Fault(text("the ", kernel.device, " kernel of ", op, " ", fault.what()));
    }
    if (is_watched) has_run(*node.op, kernel);
    for (size_t i = 0; i < results.size(); ++i) {
      if (node.outputs[i] == nullptr) continue;
      if (!promises.hold_for(node.outputs[i]->type, results[i])) {
        throw Fault(text("the shape rule of ", op, ", given sizes that are not known yet, infers ",
                         node.outputs[i]->type, " for the output ", node.op->output(i).name,
                         ", or a wrong equality of sizes; it is ", results[i]));
      }
      values[instruction.outputs[i]] = results[i];
    }
  }
  std::vector<Tensor> outputs;
  for (const int v : program.outputs) outputs.push_back(values[v]);
  return outputs;
}

}  // namespace tenon::checking
