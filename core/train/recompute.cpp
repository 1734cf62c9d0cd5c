#include "core/train/recompute.hpp"

#include <cmath>
#include <unordered_set>
#include <utility>

#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;
using NodeSet = std::unordered_set<const Node*>;

// The values of the annotation, as PopART's Builder writes them.
constexpr std::string_view annotation = "__recompute_output_in_backward_pass";
enum Mark { unmarked = 0, checkpoint = 1, recomputed = 2 };

int64_t mark_of(const Node& node) {
  const ir::Attribute* mark = node.origin->annotation(annotation);
  return mark != nullptr && mark->ints.size() == 1 ? mark->ints[0] : int64_t{unmarked};
}

/// With a typical size for each unknown one, which is enough to compare values.
double estimated_bytes(const Value& value) {
  constexpr double typical_size = 32;
  double bytes = static_cast<double>(size_of(value.type.dtype()));
  for (const Dim dim : value.type.dims()) bytes *= dim.known() ? static_cast<double>(dim.raw()) : typical_size;
  return bytes;
}

class Recomputation {
 public:
  Recomputation(ir::Graph& graph, const Node& last_forward)
      : graph_(graph),
        forward_(graph.nodes.begin(), graph.nodes.begin() + last_forward.position),
        end_(last_forward.position) {}

  /// Cuts after each node marked as a checkpoint. Returns whether there is one.
  bool cut_at_marks() {
    for (size_t i = 0; i < forward_.size(); ++i) {
      const bool is_last_of_origin = i + 1 == forward_.size() || forward_[i + 1]->origin != forward_[i]->origin;
      if (mark_of(*forward_[i]) == checkpoint && is_last_of_origin) cuts_.push_back(forward_[i]->position);
    }
    return !cuts_.empty();
  }

  /// Cuts into about sqrt(saved / crossing) segments of equal saved bytes, which minimizes what is held at the peak:
  /// one segment's saved values, and those that cross each cut. Each cut moves to the narrowest place near it.
  void cut_by_size() {
    std::vector<double> saved(forward_.size() + 1);     // by the nodes up to each position
    std::vector<double> crossing(forward_.size() + 2);  // from each position to the next
    for (const Node* node : forward_) {
      saved[node->position] = saved[node->position - 1];
      for (const Value* output : node->outputs) {
        if (output == nullptr) continue;
        if (is_saved(*output)) saved[node->position] += estimated_bytes(*output);
        crossing[node->position] += estimated_bytes(*output);
        crossing[last_forward_use(*output)] -= estimated_bytes(*output);
      }
    }
    double total_crossing = 0;
    for (size_t i = 1; i < crossing.size(); ++i) {
      crossing[i] += crossing[i - 1];
      total_crossing += crossing[i];
    }
    const double mean_crossing = total_crossing / static_cast<double>(forward_.size());
    const int segments =
        std::max(2, static_cast<int>(std::lround(std::sqrt(saved.back() / std::max(mean_crossing, 1.0)))));
    for (int k = 1; k < segments; ++k) {
      const auto position = [&](double share) {
        return std::lower_bound(saved.begin(), saved.end(), saved.back() * share / segments) - saved.begin();
      };
      constexpr double leeway = 0.25;  // of a segment
      cuts_.push_back(
          std::min_element(crossing.begin() + position(k - leeway), crossing.begin() + position(k + leeway) + 1) -
          crossing.begin());
    }
  }

  void apply() {
    for (Node* node : forward_) {
      // The last segment's values are needed at once, so dropping them would save nothing.
      const bool is_before_a_cut = !cuts_.empty() && node->position <= cuts_.back();
      const int64_t mark = mark_of(*node);
      const bool is_wanted = mark == recomputed || (is_before_a_cut && mark != checkpoint);
      if (is_wanted && !node->has(TENON_OP_SIDE_EFFECT | TENON_OP_COLLECTIVE)) droppable_.insert(node);
    }
    if (droppable_.empty()) return;
    const std::vector<Node*> backward(graph_.nodes.begin() + end_, graph_.nodes.end());
    // A copy has the last position, so that it runs only when the first node that reads it is due.
    late_ = graph_.last_position + 1;
    for (Node* node : forward_) {
      if (droppable_.contains(node)) copy(*node);
    }
    for (Node* node : backward) {
      for (size_t i = 0; i < node->input_count; ++i) {
        if (node->reads(i)) node->inputs[i] = copy_of(node->inputs[i]);
      }
    }
    graph_.prune();
  }

 private:
  bool is_saved(const Value& value) const {
    const std::vector<Node*> readers = value.readers();
    return std::any_of(readers.begin(), readers.end(), [&](const Node* reader) { return reader->position > end_; });
  }

  int64_t last_forward_use(const Value& value) const {
    int64_t last = value.producer->position;
    for (const Node* reader : value.readers()) {
      if (reader->position <= end_) last = std::max(last, reader->position);
    }
    return last;
  }

  size_t segment_of(int64_t position) const {
    return std::lower_bound(cuts_.begin(), cuts_.end(), position) - cuts_.begin();
  }

  Value* copy_of(Value* value) const {
    const auto found = copies_.find(value);
    return found == copies_.end() ? value : found->second;
  }

  /// A value that a later segment reads is kept. A random node's copy has its random_id, and so draws the same numbers.
  void copy(const Node& node) {
    Node again = node;
    again.position = late_;
    for (size_t i = 0; i < again.input_count; ++i) {
      if (again.reads(i)) again.inputs[i] = copy_of(again.inputs[i]);
    }
    for (Value*& output : again.outputs) {
      if (output == nullptr) continue;
      const Value* original = std::exchange(output, graph_.add_value(output->name, output->type));
      const bool crosses = segment_of(last_forward_use(*original)) != segment_of(node.position);
      if (!crosses || mark_of(node) == recomputed) copies_[original] = output;
    }
    graph_.add_node(std::move(again));
  }

  ir::Graph& graph_;
  std::vector<Node*> forward_;
  int64_t end_;
  int64_t late_ = 0;
  std::vector<int64_t> cuts_;  // each is the last position of a segment
  NodeSet droppable_;
  std::unordered_map<const Value*, Value*> copies_;
};

}  // namespace

void recompute(Emitter& emitter, const Setting& setting, const Node* last_forward) {
  const Context& context = emitter.context();
  const bool must_save = context.limit && context.thrift >= Thrift::recompute;
  const std::string mode = setting ? lowercase(setting.as_string()) : must_save ? "auto" : "marked";
  if (mode != "none" && mode != "marked" && mode != "auto") {
    setting.refuse("'" + setting.text + "' is not known" + suggest(mode, {"none", "marked", "auto"}));
  }
  if (mode == "none") return;
  Recomputation recomputation(emitter.graph(), *last_forward);
  if (!recomputation.cut_at_marks() && mode == "auto") recomputation.cut_by_size();
  recomputation.apply();
}

}  // namespace tenon
