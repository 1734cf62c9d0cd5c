// The host's functions for shape rules and kernels.

#include "core/packs/host.hpp"
#include "core/run/call.hpp"
#include "core/run/program.hpp"
#include "core/support/hash.hpp"

namespace tenon {
namespace {

Call& unwrap(TenonCall* call) { return *static_cast<Call*>(call); }
TenonTensor* to_handle(Tensor tensor) { return const_cast<TenonTensor*>((new Tensor(std::move(tensor)))->abi()); }

uint64_t random_key(const TenonCall* handle) {
  const Call& call = *static_cast<const Call*>(handle);
  return mix(call.run_key != nullptr ? *call.run_key : 0, call.graph_node().random_id);
}

const TenonTensor* input_value(TenonCall* handle, int32_t input) {
  Call& call = unwrap(handle);
  if (input < 0 || input >= call.input_count || call.operands[input] == nullptr) return nullptr;
  const Tensor& tensor = *call.operands[input];
  if (tensor.device() != nullptr) return nullptr;
  call.values_read.push_back(input);
  if (!tensor.has_value()) call.missed_value = true;
  return tensor.raw() != nullptr ? tensor.abi() : nullptr;
}

void set_output_type(Call& call, int output, const TenonTensor& described) {
  Tensor* slot = call.output(output);
  if (slot == nullptr) return;
  Tensor type = Tensor::of_type(described);
  type.set_device(slot->device());
  if (call.fixed[output]) {
    return require(is_compatible(type, *slot), "output ", output, " is ", type, ", but ", *slot, " had been inferred");
  }
  if (described.data != nullptr && type.device() == nullptr) {
    type.bind(described.data);
    type = type.clone();
    if (type.dtype() == DType::int64 && !all_known(type.to_vector<int64_t>()))
      type.set_kind(TENON_TENSOR, TENON_IS_PARTIAL);
  }
  *slot = std::move(type);
}

/// The types of a lowered body's outputs, with the sizes that these inputs and the call's captures give its symbols.
std::vector<Tensor> specialized_outputs(const Call& call, const ir::Body& body, std::span<const size_t> captures,
                                        std::span<const TenonTensor* const> inputs) {
  std::map<int64_t, Dim> sizes;
  const auto bind = [&](const Tensor& general, const Tensor& given) {
    if (general.is_sequence() || general.is_optional() || general.rank() != given.rank()) return;
    for (int axis = 0; axis < general.rank(); ++axis) {
      if (!Dim(general.shape()[axis]).known()) sizes.emplace(general.shape()[axis], given.shape()[axis]);
    }
  };
  for (size_t i = 0; i < inputs.size(); ++i) bind(body.graph->inputs.at(i)->type, Tensor::of_type(*inputs[i]));
  for (size_t i = 0; i < captures.size(); ++i) bind(body.graph->captures[i]->type, *call.operands[captures[i]]);
  sizes.erase(TENON_UNKNOWN);

  std::vector<Tensor> types;
  for (const ir::Output& output : body.graph->outputs) {
    Tensor& type = types.emplace_back(output.value->type);
    if (type.rank() < 0 || type.has_shape() || type.is_sequence() || type.is_optional()) continue;
    Dims dims = type.dims();
    for (Dim& dim : dims) dim = sizes.contains(dim.raw()) ? sizes[dim.raw()] : dim;
    type = Tensor::of_type(type.dtype(), dims);
  }
  return types;
}

void infer_body(Call& call, const char* name, std::span<const TenonTensor* const> inputs,
                std::span<const TenonTensor*> outputs) {
  const ir::Attribute* attribute = call.graph_node().attribute(name);
  require(attribute != nullptr && attribute->body.graph, "there is no graph attribute '", name, "'");
  if (call.lower_body) {
    std::vector<Tensor> types;
    for (const TenonTensor* input : inputs) types.push_back(Tensor::of_type(*input));
    call.lower_body(name, types);
  }
  const std::vector<ir::Output>& made = attribute->body.graph->outputs;
  require(made.size() == outputs.size(), "'", name, "' has ", made.size(), " outputs, not ", outputs.size());
  if (!call.lower_body) {
    call.body_types = specialized_outputs(call, attribute->body, call.runtime->bodies.at(name).captures, inputs);
  }
  for (size_t i = 0; i < made.size(); ++i)
    outputs[i] = (call.lower_body ? made[i].value->type : call.body_types[i]).abi();
}

void allocate(Call& call, int output, const Shape& shape) {
  Tensor* slot = call.output(output);
  if (slot == nullptr || (slot->raw() != nullptr && slot->shape() == shape)) return;
  call.contradicted = call.fixed[output];
  require(!call.contradicted, "output ", output, " has the shape ", shape, ", but ", *slot, " had been inferred");
  Tensor type = Tensor::of_type(slot->dtype(), Dims(shape.begin(), shape.end()));
  type.set_device(slot->device());
  *slot = call.allocate(output, type);
}

void set_output(Call& call, int output, const Tensor& tensor) {
  Tensor* slot = output < call.output_count ? call.output(output) : nullptr;
  if (slot == nullptr) return;
  const Tensor& inferred = call.fixed[output] ? *slot : call.graph_node().outputs[output]->type;
  call.contradicted = !is_compatible(tensor, inferred);
  require(!call.contradicted, "output ", output, " is ", tensor, ", but ", inferred, " had been inferred");
  if (call.fixed[output]) {
    slot->copy_from(tensor);
  } else {
    *slot = tensor.on(slot->device()).owned();
  }
}

void run_body(Call& call, const char* name, int64_t iteration, std::span<const TenonTensor* const> inputs,
              std::span<TenonTensor*> outputs) {
  const auto body = call.runtime->bodies.find(name);
  require(body != call.runtime->bodies.end(), "there is no graph attribute '", name, "'");
  std::vector<const Tensor*> feeds;
  feeds.reserve(inputs.size() + body->second.captures.size());
  for (const TenonTensor* input : inputs) {
    require(input != nullptr, "an input of '", name, "' is absent");
    feeds.push_back(&Tensor::from_abi(input));
  }
  for (const size_t capture : body->second.captures) feeds.push_back(call.operands[capture]);
  std::vector<Tensor> results = body->second.program->run(feeds, mix(*call.run_key, iteration));
  require(results.size() == outputs.size(), "'", name, "' has ", results.size(), " outputs, not ", outputs.size());
  for (const Tensor& result : results) {
    if (result.dtype() == DType::string) call.lent_strings.push_back(result);
  }
  for (size_t i = 0; i < results.size(); ++i) outputs[i] = to_handle(std::move(results[i]));
}

TenonStatus shared(TenonCall* handle, const char* key, TenonStatus (*make)(void*, void**), void* user,
                   void (*release)(void*), void** object) {
  NodeRuntime& runtime = *unwrap(handle).runtime;
  const std::lock_guard lock(runtime.mutex);
  if (!runtime.shared.contains(key)) {
    if (const TenonStatus status = make(user, object); status != TENON_OK) return status;
    runtime.shared[key] = std::shared_ptr<void>(*object, release);
  }
  *object = runtime.shared[key].get();
  return TENON_OK;
}

/// One that names an absent operand is ignored.
template <std::vector<Alias> Call::*list>
void add_alias(TenonCall* call, int32_t output, int32_t input, size_t offset) {
  const bool has_input = input >= 0 && input < call->input_count && call->inputs[input] != nullptr;
  if (has_input && output >= 0 && output < call->output_count) (unwrap(call).*list).push_back({output, input, offset});
}

void serve_handles(TenonHost& table) {
  table.new_tensor = [](const TenonTensor* described, TenonTensor** handle) {
    return guarded([&] {
      const Tensor type = Tensor::of_type(*described);
      *handle = to_handle(type.is_none() ? Tensor::none(type.dtype()) : Tensor(type.dtype(), type.shape()));
    });
  };
  table.new_sequence = [](int32_t dtype, const TenonTensor* const* items, int64_t count, TenonTensor** handle) {
    return guarded([&] {
      std::vector<Tensor> tensors;
      tensors.reserve(count);
      for (const TenonTensor* item : std::span(items, count)) tensors.push_back(Tensor::from_abi(item));
      *handle = to_handle(Tensor::sequence(to_dtype(dtype), std::move(tensors)));
    });
  };
  table.new_maps = [](const TenonTensor* keys, const TenonTensor* values, TenonTensor** handle) {
    return guarded([&] {
      require(keys != nullptr && values != nullptr, "an operand that is needed is absent");
      *handle = to_handle(Tensor::maps(Tensor::from_abi(keys), Tensor::from_abi(values)));
    });
  };
  table.retain = [](const TenonTensor* tensor, TenonTensor** handle) {
    return guarded([&] {
      require(tensor != nullptr, "an operand that is needed is absent");
      *handle = to_handle(Tensor::from_abi(tensor).owned());
    });
  };
  table.release = [](TenonTensor* handle) {
    if (handle != nullptr) delete &Tensor::from_abi(handle);
  };
  table.sequence_item = [](const TenonTensor* sequence, int64_t index) {
    const std::span<const Tensor> items = Tensor::from_abi(sequence).items();
    return index >= 0 && index < std::ssize(items) ? items[index].abi() : nullptr;
  };
}

}  // namespace

const HostFunctions call_functions([](TenonHost& table) {
  table.input_value = input_value;
  table.set_output_type = [](TenonCall* call, int32_t output, const TenonTensor* type) {
    return guarded([&] { set_output_type(unwrap(call), output, *type); });
  };
  table.infer_body = [](TenonCall* call, const char* name, const TenonTensor* const* inputs, int32_t input_count,
                        const TenonTensor** outputs, int32_t output_count) {
    return guarded(
        [&] { infer_body(unwrap(call), name, std::span(inputs, input_count), std::span(outputs, output_count)); });
  };
  table.view = add_alias<&Call::views>;
  table.may_embed = add_alias<&Call::embeddings>;
  table.may_overwrite = [](TenonCall* call, int32_t output, int32_t input) {
    add_alias<&Call::overwrites>(call, output, input, 0);
  };
  table.shared = shared;
  table.allocate = [](TenonCall* call, int32_t output, const int64_t* shape, int32_t rank) {
    return guarded([&] {
      if (output < call->output_count) allocate(unwrap(call), output, Shape(shape, shape + rank));
    });
  };
  table.set_output = [](TenonCall* call, int32_t output, const TenonTensor* tensor) {
    return guarded([&] {
      require(tensor != nullptr, "output ", output, " was set to an absent operand");
      set_output(unwrap(call), output, Tensor::from_abi(tensor));
    });
  };
  table.random_key = random_key;
  table.run_body = [](TenonCall* call, const char* name, int64_t iteration, const TenonTensor* const* inputs,
                      int32_t input_count, TenonTensor** outputs, int32_t output_count) {
    return guarded([&] {
      run_body(unwrap(call), name, iteration, std::span(inputs, input_count), std::span(outputs, output_count));
    });
  };
  serve_handles(table);
});

}  // namespace tenon
