#include "core/compile/placement.hpp"

#include <unordered_set>
#include <utility>

#include "core/compile/rewrite.hpp"
#include "core/packs/host.hpp"
#include "core/packs/schema.hpp"
#include "core/run/call.hpp"
#include "tenon/support/log.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

constexpr int max_expansion_rounds = 32;

/// The step that copies a value to the other side, and there over the variable, if it is given one. It is no op of any
/// model, and no registry lists it.
const OpEntry& transfer_step() {
  static const LoadedPack core{{}, {}, "core"};
  static const OpEntry entry = [] {
    OpEntry made{{}, {.op_type = "Transfer", .since = 1, .pack_name = core.name}, &core, true};
    made.inputs = made.outputs = {{"value", "", any_type}};
    made.inputs.push_back({"variable", "", any_type});
    made.shape_rule.function = [](void*, TenonCall* call) {
      const Tensor type = Tensor::of_type(*call->inputs[0]);
      return host().set_output_type(call, 0, type.abi());
    };
    made.kernels.push_back({"cpu", any_type, &core});
    made.kernels[0].prepare = [](void*, TenonCall* preparing, TenonPrepared* prepared) {
      if (preparing->input_count > 1) host().may_overwrite(preparing, 0, 1);
      prepared->run = [](void*, TenonCall* call) {
        return guarded([&] { Tensor::from_abi(call->outputs[0]).copy_from(Tensor::from_abi(call->inputs[0])); });
      };
      return guarded([] {});
    };
    return made;
  }();
  return entry;
}

class Placement {
 public:
  explicit Placement(Emitter& emitter)
      : emitter_(emitter),
        context_(emitter.context()),
        graph_(emitter.graph()),
        device_(context_.stream.get()),
        has_phases_(context_.limit && !emitter.is_body()) {}

  void run(bool variables_on_device) {
    for (int round = 0; round < max_expansion_rounds && expand_unsupported(); ++round) rewrite_for_device(emitter_);
    if (has_phases_) divide_into_phases(graph_, context_.thrift);
    const std::unordered_set<const Node*> shape_arithmetic = find_shape_arithmetic();
    for (Value* input : graph_.inputs) {
      const bool lives_there = variables_on_device && !has_phases_ && input->is_variable && input->type.rank() > 0;
      if (lives_there) input->type.set_device(device_);
    }
    std::set<std::string> fallbacks;
    for (Node* node : std::vector(graph_.nodes)) {
      const bool is_shapes = shape_arithmetic.contains(node);
      node->device_kernel = is_shapes && !makes_float_matrix(*node) ? nullptr : device_kernel(*node);
      if (node->device_kernel == nullptr && !is_shapes && !belongs_on_host(*node)) {
        require(context_.allow_fallback, describe(*node), " has no kernel on the device ", device_->name(), " for ",
                kernel_type(*node), " and these attributes, and `fallback` is error");
        fallbacks.insert(qualified(node->domain, node->op_type));
      }
      connect(*node);
    }
    for (ir::Output& output : graph_.outputs) output.value = copy_on(nullptr, output.value);
    for (ir::Update& update : graph_.updates) update.value = stored(update);
    graph_.prune();
    for (const size_t k : doubled_captures_) {
      Value& capture = *graph_.captures[k];
      if (capture.reader_count == 0 && !capture.is_result) capture.type.set_device(device_);
    }
    if (!fallbacks.empty())
      log::warning(text("with no kernel on ", device_->name(), ", these run on the CPU: ", join(fallbacks)));
  }

 private:
  const KernelEntry* device_kernel(const Node& node) const {
    const auto is_tensor = [](const Value* value) {
      return value == nullptr || !(value->type.is_sequence() || value->type.is_optional());
    };
    return std::ranges::all_of(node.inputs, is_tensor) ? find_kernel(node, device_->name()) : nullptr;
  }

  /// Control flow, checks, prints and transfers among replicas. An expansion would lose a side effect.
  static bool belongs_on_host(const Node& node) {
    return node.has(TENON_OP_SIDE_EFFECT | TENON_OP_COLLECTIVE) || node.has_bodies();
  }

  /// Such as a zero state or a mask, which are no sizes or scales, and may be large.
  static bool makes_float_matrix(const Node& node) {
    return std::any_of(node.outputs.begin(), node.outputs.end(), [](const Value* output) {
      return output != nullptr && floats.contains(output->type.dtype()) && output->type.rank() > 1;
    });
  }

  /// The nodes that follow from shapes and constants alone, and which plans therefore fold where they are small.
  std::unordered_set<const Node*> find_shape_arithmetic() const {
    std::unordered_set<const Node*> found;
    for (const Node* node : graph_.nodes) {
      bool follows = !node->has(ir::impure) && !node->op->has_opaque_output() && find_kernel(*node, "cpu") != nullptr;
      for (size_t i = 0; i < node->inputs.size() && follows; ++i) {
        follows = !node->reads(i) || node->inputs[i]->is_constant() || found.contains(node->inputs[i]->producer);
      }
      if (follows) found.insert(node);
    }
    return found;
  }

  bool expand_unsupported() {
    const std::unordered_set<const Node*> shape_arithmetic = find_shape_arithmetic();
    bool changed = false;
    for (Node* node : std::vector(graph_.nodes)) {
      if (!node->op->rules[TENON_RULE_EXPANSION] || node->has(TENON_OP_SIDE_EFFECT) ||
          shape_arithmetic.contains(node) || unexpandable_.contains(node) || device_kernel(*node) != nullptr) {
        continue;
      }
      try {
        emitter_.expand_in_place(*node);
        // Its shape rule knows what the op requires, which its parts may not check, or not in the user's words.
        node->only_checks = !node->has(ir::impure) && !node->has_bodies() && find_kernel(*node, "cpu") != nullptr;
        changed = true;
      } catch (const Error& error) {
        // An expansion need not cover all that the CPU's kernel does.
        log::debug(text(describe(*node), " is not expanded: ", error.what()));
        node->set_retired(false);
        unexpandable_.insert(node);
      }
    }
    return changed;
  }

  /// Gives a placed node its inputs where it needs them.
  void connect(Node& node) {
    const KernelEntry* kernel = node.device_kernel;
    for (size_t i = 0; i < node.input_count; ++i) {
      if (!node.reads(i)) continue;
      const bool on_host = kernel == nullptr || (i < 64 && (kernel->host_inputs >> i & 1) != 0);
      node.inputs[i] = operand_for(node, node.inputs[i], on_host);
    }
    for (Value* output : node.outputs) {
      if (output == nullptr || kernel == nullptr) continue;
      output->type = Tensor::of_type(*output->type.abi());
      output->type.set_device(device_);
    }
    for (ir::Attribute& attribute : node.attributes) {
      if (attribute.body.graph) connect(node, attribute.body);
    }
    node.gather_captures();
  }

  /// Places a body, and gives it each capture on the side where it reads it, so that no trip of a loop copies one.
  void connect(const Node& node, ir::Body& body) {
    // A recomputed node shares its bodies with the original.
    const auto [placed, is_new] = placed_bodies_.try_emplace(body.graph.get());
    if (is_new) {
      Emitter inner(context_, body.graph, &emitter_);
      Placement placement(inner);
      placement.run(false);
      placed->second = placement.doubled_captures_;
    }
    for (const size_t k : placed->second) body.captured.push_back(body.captured[k]);
    for (size_t i = 0; i < body.captured.size(); ++i) {
      body.captured[i] = operand_for(node, body.captured[i], body.graph->captures[i]->type.device() == nullptr);
    }
  }

  /// The value itself if it is on that side. A constant is copied now, a capture by the enclosing graph, and anything
  /// else as soon as it is made.
  Value* copy_on(Device* side, Value* value) {
    value = ir::current(value);
    if (value->type.device() == side) return value;
    Value*& copy = copies_[value];
    if (copy != nullptr) return copy;
    if (value->is_constant()) return copy = graph_.add_value(value->name, value->type.on(side));
    const auto capture = std::ranges::find(graph_.captures, value);
    if (capture == graph_.captures.end()) return copy = transfer(side, {value}, value->producer);
    doubled_captures_.push_back(capture - graph_.captures.begin());
    return copy = graph_.captures.emplace_back(add_copy(side, *value));
  }

  Value* add_copy(Device* side, const Value& value) {
    Value* copy = graph_.add_value(value.name, Tensor::of_type(*value.type.abi()));
    copy->type.set_device(side);
    return copy;
  }

  /// Under a memory limit, what is large and on the host comes in for each phase that reads it.
  Value* operand_for(const Node& node, Value* value, bool on_host) {
    if (on_host) return copy_on(nullptr, value);
    value = ir::current(value);
    const bool is_outside = value->type.device() == nullptr ? may_be_large(*value) : is_fetched_for(node, *value);
    if (!has_phases_ || !is_outside) return copy_on(device_, value);
    Value*& copy = phase_copies_[{value, node.phase}];
    if (copy == nullptr) copy = transfer(device_, {copy_on(nullptr, value)}, &node);
    return copy;
  }

  /// The new value, on its variable's side.
  Value* stored(const ir::Update& update) {
    Value* value = ir::current(update.value);
    if (!has_phases_ || value->type.device() == nullptr) return copy_on(update.variable->type.device(), value);
    return transfer(nullptr, {value, update.variable}, value->producer);
  }

  /// It runs next to `neighbour`. Without one it runs before all else, so that it does not break up the launches.
  Value* transfer(Device* side, const Values& operands, const Node* neighbour) {
    const Value& value = *operands[0];
    Value* copy = add_copy(side, value);
    Node node{{}, "", "", transfer_step().op_type, 1, operands, operands.size(), {copy}};
    node.op = &transfer_step();
    node.origin = std::make_shared<ir::Origin>(
        ir::Origin{text("the copy of '", value.name, "' to the ", side != nullptr ? "device" : "host")});
    node.position = neighbour != nullptr ? neighbour->position : -1;
    node.phase = neighbour != nullptr ? neighbour->phase : 0;
    graph_.add_node(std::move(node));
    return copy;
  }

  Emitter& emitter_;
  Context& context_;
  ir::Graph& graph_;
  Device* device_;
  bool has_phases_;
  std::unordered_map<const Value*, Value*> copies_;
  std::map<std::pair<const Value*, int64_t>, Value*> phase_copies_;
  std::unordered_set<const Node*> unexpandable_;
  std::vector<size_t> doubled_captures_;  // those that the graph now captures a second time, on the device
  std::unordered_map<const ir::Graph*, std::vector<size_t>> placed_bodies_;  // each with its doubled captures
};

}  // namespace

void place(Emitter& emitter, bool variables_on_device) { Placement(emitter).run(variables_on_device); }

}  // namespace tenon
