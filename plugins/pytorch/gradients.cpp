// ONNX cannot say that no gradient passes a value, so both exporters drop `detach` and `no_grad`. These are the traces.
#include <algorithm>

#include "rules.hpp"

namespace tenon {
namespace {

/// "detach", "detach_" in place, and "detach_3"
bool is_detach(const std::string& fx_name) {
  constexpr std::string_view word = "detach";
  return fx_name.starts_with(word) && fx_name.find_first_not_of("_0123456789", word.size()) == std::string::npos;
}

/// A `detach` is an Identity of that name. The exporter's optimizer removes it, and its readers then have an input that
/// is none of their arguments.
void mark_detached_inputs(const Import& model, const Node& node) {
  const std::string fx = fx_node(model, node);
  const Strings arguments = fx_arguments(fx);
  if (std::ranges::none_of(arguments, is_detach)) return;
  for (const Value input : node.inputs()) {
    if (!input.producer() || fx_node(model, input.producer()) == fx) continue;
    const std::string name(input.name());
    if (is_detach(name) || std::ranges::count(arguments, name) == 0) model.mark_lost_gradient(input, "detach()");
  }
}

/// torch.export moves a `no_grad` block into generated code, which then stands in its nodes' stack traces.
bool is_in_no_grad(const Import& model, const Node& node) {
  return node && model.metadata(node, "pkg.torch.onnx.stack_trace").starts_with("File \"<eval_with_key>");
}

void mark_results_of_no_grad(const Import& model, const Node& node) {
  if (!is_in_no_grad(model, node)) return;
  const auto is_inside = [&](const Node& reader) { return is_in_no_grad(model, reader); };
  for (int i = 0; i < node.output_count(); ++i) {
    const Value output = node.output(i);
    if (output && !std::ranges::all_of(output.consumers(), is_inside)) {
      model.mark_lost_gradient(output, "torch.no_grad(), or a block such as autocast that leaves the same trace");
    }
  }
}

/// x + (y - x) is only worth writing with the difference detached, as a straight-through estimator.
void mark_straight_through(const Import& model, const Node& node) {
  if (!node.is("Add")) return;
  for (int i = 0; i < 2; ++i) {
    const Node difference = node.input(i).producer("Sub");
    if (difference && difference.input(1) == node.input(1 - i) && node.input(i).used_once()) {
      model.mark_lost_gradient(node.input(i), "detach(), since it is the y - x of x + (y - x)");
    }
  }
}

}  // namespace

void find_lost_gradients(const Import& model) {
  for (const Node& node : model.nodes()) {
    mark_straight_through(model, node);
    mark_detached_inputs(model, node);
    mark_results_of_no_grad(model, node);
  }
}

}  // namespace tenon
