// The host's functions for rules that emit nodes.
#include "core/compile/differentiate.hpp"
#include "core/compile/emitter.hpp"
#include "core/packs/host.hpp"

namespace tenon {
namespace {

Emitter& unwrap(TenonEditor* editor) {
  require(editor != nullptr, "nodes can be emitted only inside a rule");
  return *static_cast<Emitter*>(editor);
}

Values unwrap(TenonValue* const* handles, int32_t count) {
  Values values;
  for (TenonValue* handle : std::span(handles, count)) values.push_back(static_cast<ir::Value*>(handle));
  return values;
}

void emit(Emitter& emitter, const TenonNewNode& node, TenonValue** outputs) {
  const OpEntry* op = emitter.context().registry->find(node.domain, node.op_type, node.opset);
  require(op != nullptr, "it needs the op ", qualified(node.domain, node.op_type),
          ", which is missing; no pack offers it");
  std::vector<ir::Attribute> attributes;
  for (const TenonAttribute* given : std::span(node.attributes, node.attribute_count)) {
    ir::Attribute& attribute = attributes.emplace_back(ir::Attribute::from_abi(*given));
    const AttributeSchema* schema = op->attribute(attribute.name);
    if (schema != nullptr && schema->value.type == TENON_ATTRIBUTE_FLOAT && attribute.type == TENON_ATTRIBUTE_INT) {
      attribute = {attribute.name, TENON_ATTRIBUTE_FLOAT, {}, {static_cast<double>(attribute.ints[0])}};
    }
  }
  const Values results =
      emitter.emit(*op, unwrap(node.inputs, node.input_count), std::move(attributes), node.output_count);
  std::copy_n(results.begin(), node.output_count, outputs);
}

int32_t option(const TenonEditor* editor, const char* name, TenonAttribute* found) {
  const auto& emitter = *static_cast<const Emitter*>(editor);
  for (const ir::Attribute& value : emitter.context().options[emitter.agent.pack]) {
    if (value.name != name) continue;
    value.to_abi(*found);
    return 1;
  }
  return 0;
}

void gradients(Emitter& emitter, const Values& ys, const Values& y_gradients, const Values& xs, TenonValue** results) {
  const Values found = differentiate(emitter, ys, y_gradients, xs);
  for (size_t i = 0; i < xs.size(); ++i) {
    results[i] = found[i] != nullptr || xs[i] == nullptr ? found[i] : zeros_like(emitter, xs[i]);
  }
}

}  // namespace

const HostFunctions editor_functions([](TenonHost& table) {
  table.option = option;
  table.service = [](const TenonEditor* editor, const char* name) {
    return static_cast<const Emitter*>(editor)->context().registry->service(name);
  };
  table.emit = [](TenonEditor* editor, const TenonNewNode* node, TenonValue** outputs) {
    return guarded([&] { emit(unwrap(editor), *node, outputs); });
  };
  table.constant = [](TenonEditor* editor, const TenonTensor* described, TenonValue** value) {
    return guarded([&] {
      require(described != nullptr, "a constant needs a tensor");
      Tensor tensor = Tensor::of_type(*described);
      tensor.bind(described->data);
      *value = unwrap(editor).constant(tensor.clone());
    });
  };
  table.variable = [](TenonEditor* editor, const char* name, const TenonTensor* type, double fill, TenonValue** value) {
    return guarded([&] {
      const Context& context = unwrap(editor).context();
      require(context.make_variable != nullptr, "only an optimizer in a training step can have state");
      *value = context.make_variable(name, Tensor::of_type(*type), fill);
    });
  };
  table.replace = [](TenonEditor* editor, TenonValue* old_value, TenonValue* new_value) {
    return guarded([&] {
      unwrap(editor).agent.replacements.emplace_back(static_cast<ir::Value*>(old_value),
                                                     static_cast<ir::Value*>(new_value));
    });
  };
  table.begin_body = [](TenonEditor* editor, const TenonTensor* const* input_types, int32_t count, TenonEditor** body,
                        TenonValue** inputs) {
    return guarded([&] {
      std::vector<Tensor> types;
      for (const TenonTensor* type : std::span(input_types, count)) types.push_back(Tensor::of_type(*type));
      Emitter& inner = unwrap(editor).begin_body(types);
      std::copy_n(inner.graph().inputs.begin(), count, inputs);
      *body = &inner;
    });
  };
  table.end_body = [](TenonEditor* body, TenonValue* const* outputs, int32_t count, const TenonBody** made) {
    return guarded([&] { *made = &unwrap(body).end_body(unwrap(outputs, count)); });
  };
  table.inline_body = [](TenonEditor* editor, const TenonBody* body, TenonValue* const* inputs, int32_t input_count,
                         TenonValue** outputs, int32_t output_count) {
    return guarded([&] {
      const Values results =
          unwrap(editor).inline_body(*static_cast<const ir::Body*>(body), unwrap(inputs, input_count));
      require(std::ssize(results) == output_count, "the body has ", results.size(), " outputs, not ", output_count);
      std::copy(results.begin(), results.end(), outputs);
    });
  };
  table.gradients = [](TenonEditor* editor, TenonValue* const* ys, TenonValue* const* y_gradients, int32_t y_count,
                       TenonValue* const* xs, int32_t x_count, TenonValue** results) {
    return guarded([&] {
      gradients(unwrap(editor), unwrap(ys, y_count), unwrap(y_gradients, y_count), unwrap(xs, x_count), results);
    });
  };
});

}  // namespace tenon
