#include "frontend/check/guarded_run.hpp"

#include "frontend/check/fenced_call.hpp"
#include "frontend/check/races.hpp"
#include "frontend/check/tripwire.hpp"
#include "frontend/data/formats.hpp"
#include "tenon/support/text.hpp"
#include "tenon/support/threads.hpp"

namespace tenon::checking {
namespace {

void check_written(const Task& task, size_t output, const Tensor& first, const Tensor& second) {
  if (!task.is_judged(output) || !first.has_shape() || first.shape() != second.shape()) return;
  const auto width = static_cast<size_t>(size_of(first.dtype()));
  const auto holds = [&](const Tensor& tensor, int64_t i, char poison) {
    return bytes_of(tensor).substr(i * width, width).find_first_not_of(poison) == std::string_view::npos;
  };
  for (int64_t i = 0; i < first.count(); ++i) {
    if (holds(first, i, poisons[0]) && holds(second, i, poisons[1])) {
      throw Fault(text("leaves element ", i, " of ", task.output_name(output),
                       " unwritten, or only adds to it; it is inferred as ", first));
    }
  }
}

/// Finds even a read whose value is not used: in a session, the next page may not be there.
void check_reach(const Task& task) {
  const ThreadScope alone(1);
  FencedCall call(task, {.has_pages = true});
  const FencedCall::Buffer* overrun = nullptr;
  bool is_before = false;
  {
    Tripwire wire(Tripwire::Access::any, [&](const std::byte* address) {
      for (const FencedCall::Buffer& buffer : call.buffers) {
        is_before = holds(buffer.memory.pages_before, address);
        if (!is_before && !holds(buffer.memory.pages_after, address)) continue;
        overrun = &buffer;
        break;
      }
      return false;
    });
    call.run([&](const FencedCall::Buffer& buffer) {
      wire.watch(buffer.memory.pages_before);
      wire.watch(buffer.memory.pages_after);
    });
  }
  if (overrun != nullptr)
    throw Fault(text("reaches ", is_before ? "before the start" : "past the end", " of ", overrun->name));
}

/// A plan leaves out the optional outputs that nothing reads: here each in turn, and then all.
void check_unread_outputs(const Task& task, const std::vector<Tensor>& wanted) {
  std::vector<int> optional = task.node.optional_outputs;
  std::erase_if(optional, [&](int i) { return task.node.outputs[i] < 0; });
  std::vector<std::vector<int>> choices;
  for (const int i : optional) choices.push_back({i});
  if (optional.size() > 1) choices.push_back(optional);
  const auto present = std::ranges::count_if(task.node.outputs, [](int v) { return v >= 0; });
  for (const std::vector<int>& unread : choices) {
    if (std::ssize(unread) == present) continue;
    std::vector<std::string> names;
    for (const int i : unread) names.push_back(task.output_name(i));
    const std::string when = " when nothing reads " + join(names, " or ");
    std::vector<Tensor> got = or_fault("fails" + when, [&] { return run_fenced(task, {.unread = unread}).outputs; });
    for (const int i : unread) got[i] = wanted[i];
    task.expect(wanted, got, "is wrong" + when);
  }
}

std::vector<Tensor> run_watched(const Task& task, const Guard& guard) {
  const auto [first, in_place] = run_fenced(task, {});
  if ((task.node.traits & (TENON_OP_SIDE_EFFECT | TENON_OP_COLLECTIVE)) != 0) return first;
  const std::vector<Tensor> second = run_fenced(task, {.poison = poisons[1]}).outputs;
  for (size_t i = 0; i < first.size(); ++i) check_written(task, i, first[i].on(nullptr), second[i].on(nullptr));
  const bool is_on_host = task.node.kernel.device == "cpu";
  if (guard.is_thorough && is_on_host) check_reach(task);
  task.expect(first, second, "reads memory that it has not been given or has not written, or varies from run to run");
  for (const auto& [output, input] : in_place) {
    if (!is_plain(first[output]) || first[output].bytes() != task.inputs[input].bytes()) continue;
    task.expect(first, run_fenced(task, {.in_place = {output, input}}).outputs,
                text("is wrong when ", task.output_name(output), " takes the place of ", task.input_name(input),
                     ", as may_overwrite allows"));
  }
  if (guard.is_thorough) check_unread_outputs(task, first);
  if (guard.is_new && is_on_host) check_races(task, guard.is_new);
  return first;
}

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

std::vector<Tensor> run_guarded(const Trial& trial, const std::vector<Tensor>& feeds, const Guard& guard) {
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
    const bool is_watched = node.kernel.pack == guard.pack && !node.only_checks;
    const std::vector<Tensor> inputs = tensors_of(node.inputs);
    const auto run = [&] {
      return is_watched ? run_watched({trial, n, node, inputs}, guard) : trial.run_node(n, inputs).outputs;
    };
    std::vector<Tensor> results;
    try {
      results = within([&] { return op; }, run);
    } catch (const Fault& fault) {
      throw Fault(text("the ", node.kernel.device, " kernel of ", op, " ", fault.what()));
    }
    if (is_watched) guard.has_run(*node.op, node.kernel);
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
