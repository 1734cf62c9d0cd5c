#include "core/train/stages.hpp"

#include <unordered_set>

#include "core/session/compilation.hpp"
#include "core/train/weights.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

/// What PopART's Builder writes, in order of preference.
constexpr const char* annotations[] = {"__pipeline_stage", "__ipu_number"};
/// With M micro-batches, S stages idle for (S - 1) / (M + S - 1) of a step: under a fifth, with this many per stage.
constexpr int64_t micro_batches_per_stage = 4;

class Cutter {
 public:
  explicit Cutter(const TrainedGraph& graph) : graph_(graph) {
    for (const Value* input : graph.source.inputs) {
      if (!input->is_constant()) varying_.insert(input);
    }
    for (const Value* initializer : graph.source.initializers) {
      if (graph.weights.contains(initializer->name)) trained_.insert(initializer);
    }
    varying_.insert(trained_.begin(), trained_.end());
    for (Node* node : graph.nodes) {
      if (spread(*node, varying_)) nodes_.push_back(node);
      spread(*node, trained_);
    }
  }

  /// Numbers the stages that are given from 0, and returns how many there are.
  int read_stages(const Setting& patterns) {
    std::unordered_map<const Node*, int64_t> given;
    for (const char* name : annotations) {
      if (!given.empty() || patterns) break;
      for (const Node* node : nodes_) {
        const ir::Attribute* mark = node->attribute(name);
        if (mark != nullptr && mark->ints.size() == 1) given[node] = mark->ints[0];
      }
    }
    for (const Setting& entry : patterns.entries()) {
      bool matched = false;
      for (const Node* node : nodes_) {
        if (!is_named(*node, entry.key)) continue;
        given[node] = entry.as_integer();
        matched = true;
      }
      if (!matched) entry.refuse("the pattern '" + entry.key + "' matches no node, result or weight of the model");
    }
    std::set<int64_t> numbers;
    for (const auto& [node, number] : given) numbers.insert(number);
    for (const auto& [node, number] : given) {
      stages_[node] = static_cast<int>(std::distance(numbers.begin(), numbers.find(number)));
    }
    last_ = static_cast<int>(numbers.size()) - 1;
    return last_ + 1;
  }

  /// A node without a stage joins the latest that feeds it, or if none does, the earliest that it feeds.
  void place_the_rest() {
    for (const Node* node : nodes_) {
      int latest = -1;
      for (const Value* input : node->inputs) {
        if (input == nullptr || !stages_.contains(input->producer)) continue;
        latest = std::max(latest, stages_.at(input->producer));
        require(!stages_.contains(node) || latest <= stages_.at(node), describe(*node), " reads '", input->name,
                "' from a later stage than its own");
      }
      if (latest >= 0) stages_.emplace(node, latest);
    }
    for (const Value* value : graph_.loss_sources) readers_[value].insert(last_);
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
      std::set<int>& stages = runs_in_[*node];
      for (const Value* output : (*node)->outputs) {
        if (output != nullptr) stages.insert(readers_[output].begin(), readers_[output].end());
      }
      // Each stage computes for itself what follows from constants alone.
      if (reads_any(**node, varying_)) stages = {stages_.emplace(*node, *stages.begin()).first->second};
      for (const Value* input : (*node)->inputs) readers_[input].insert(stages.begin(), stages.end());
    }
  }

  /// A weight that several stages read lives in the first, and travels on as any other value does.
  std::map<std::string, std::set<int>> holders() {
    std::map<std::string, std::set<int>> found;
    for (const Value* initializer : graph_.source.initializers) {
      const std::set<int>& stages = readers_[initializer];
      if (!stages.empty())
        found[initializer->name] = trained_.contains(initializer) ? std::set{*stages.begin()} : stages;
    }
    return found;
  }

  Stage cut(int number, const Context& context) {
    // Lowering the whole model gives the types of the values between its stages.
    Context training = context;
    training.training = true;
    training.optimize = false;
    Compilation whole(graph_.source, training, graph_.weights);
    Stage stage{.is_last = number == last_};
    for (const Node* node : graph_.nodes) {
      whole.emitter.lower(*node, whole.bindings);
      if (runs_in_[node].contains(number)) stage.positions.insert(node->position);
    }
    const auto add_crossings = [&](const Value* value, int made_in) {
      const int last_read_in = *readers_[value].rbegin();
      if (made_in == last_read_in) return;
      const Tensor& type = whole.emitter.resolve(value, whole.bindings)->type;
      require(!type.is_sequence() && !type.is_optional(), "'", value->name, "' is ", type,
              ", but only tensors can pass between stages");
      const Crossing crossing{value->name, Tensor::of_type(*type.abi()),
                              trained_.contains(value) && floats.contains(type.dtype())};
      if (made_in < number && number <= last_read_in) stage.received.push_back(crossing);
      if (made_in <= number && number < last_read_in) stage.sent.push_back(crossing);
    };
    for (const Value* weight : graph_.source.initializers) {
      if (trained_.contains(weight) && !readers_[weight].empty()) add_crossings(weight, *readers_[weight].begin());
    }
    for (const Node* node : nodes_) {
      for (const Value* output : node->outputs) {
        if (output != nullptr && !readers_[output].empty()) add_crossings(output, stages_.at(node));
      }
    }
    return stage;
  }

 private:
  using ValueSet = std::unordered_set<const Value*>;

  static bool reads_any(const Node& node, const ValueSet& values) {
    return std::any_of(node.inputs.begin(), node.inputs.end(),
                       [&](const Value* input) { return input != nullptr && values.contains(input); });
  }

  /// Adds the node's outputs if it reads any of the values, and says whether it does.
  static bool spread(const Node& node, ValueSet& values) {
    const bool reads = reads_any(node, values);
    if (reads) values.insert(node.outputs.begin(), node.outputs.end());
    return reads;
  }

  bool is_named(const Node& node, const std::string& pattern) const {
    const auto fits = [&](const Value* value) {
      return value != nullptr && matches(graph_.source, pattern, value->name);
    };
    return (!node.name.empty() && matches(graph_.source, pattern, node.name)) ||
           std::any_of(node.outputs.begin(), node.outputs.end(), fits) ||
           std::any_of(node.inputs.begin(), node.inputs.end(),
                       [&](const Value* input) { return fits(input) && input->is_constant(); });
  }

  const TrainedGraph& graph_;
  ValueSet varying_;          // what depends on the batch or on a weight
  ValueSet trained_;          // what depends on a weight
  std::vector<Node*> nodes_;  // those that make varying values; each runs in one stage
  int last_ = 0;
  std::unordered_map<const Node*, int> stages_;
  std::unordered_map<const Node*, std::set<int>> runs_in_;
  std::unordered_map<const Value*, std::set<int>> readers_;
};

/// A stage runs its nodes twice, and at other times than the other stages.
void refuse_effects(const ir::Graph& source, const Registry& registry) {
  source.visit([&](const Node& node) {
    if (!registry.find(node.domain, node.op_type, node.opset)->has(TENON_OP_SIDE_EFFECT | TENON_OP_COLLECTIVE)) return;
    fail(describe(node), " is a collective or has a side effect, which a pipeline does not support; set ",
         "train.pipeline to false");
  });
}

}  // namespace

std::optional<Stage> plan_stage(const TrainedGraph& graph, const Context& context, const Setting& pipeline,
                                Layout& layout) {
  const bool is_switch = pipeline.kind == Setting::Kind::scalar;
  if (is_switch && !pipeline.as_boolean()) return std::nullopt;
  const Setting settings = is_switch ? Setting() : pipeline;
  settings.allow_only({"stages", "micro_batches"});
  const Setting& micro_batches = settings["micro_batches"];
  if (micro_batches && micro_batches.as_integer() < 1) {
    micro_batches.refuse(text("is ", micro_batches.text, "; expected at least 1"));
  }
  const int replicas = layout.replicas.count();
  if (!pipeline && replicas == 1) return std::nullopt;

  Cutter cutter(graph);
  const int stages = cutter.read_stages(settings["stages"]);
  if (pipeline && stages < 2) pipeline.refuse("needs at least two stages, from the model's annotations or `stages`");
  if (stages < 2 || replicas == 1) return std::nullopt;
  require(replicas % stages == 0, "the model has ", stages, " stages, which does not divide the ", replicas,
          " replicas; change either, or set train.pipeline to false");
  if (!layout.groupings.empty()) {
    fail("'", layout.groupings.begin()->first,
         "' differs between groups of replicas, which a pipeline does not support");
  }
  refuse_effects(graph.source, *context.registry);
  cutter.place_the_rest();
  layout.stages = stages;
  layout.holders = cutter.holders();
  Stage stage = cutter.cut(layout.stage(), context);
  stage.micro_batches = micro_batches ? micro_batches.as_integer() : micro_batches_per_stage * stages;
  return stage;
}

}  // namespace tenon
