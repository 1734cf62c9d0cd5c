// A model is loaded and run, with and without rewrites. Then it is differentiated, saved, and run again.
#include "tests/fuzz/model.hpp"

#include "core/onnx/tensor_proto.hpp"
#include "tenon/session.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace tenon::fuzz {
namespace {

/// Ones, with 2 for each size that the model leaves open.
Tensor made_up(const Tensor& type) {
  Shape shape;
  for (const Dim size : type.dims()) shape.push_back(size.known() ? size.raw() : 2);
  const Tensor ones = Tensor::filled(type.dtype(), shape, 1);
  return type.is_sequence() ? Tensor::sequence(type.dtype(), {ones, ones}) : ones;
}

Tensors run(const InferenceSession& session, const Tensors& given) {
  Tensors inputs;
  for (const auto& [name, type, symbols] : session.inputs()) {
    inputs[name] = given.contains(name) ? given.at(name) : made_up(type);
  }
  return session.run(inputs);
}

bool is_float(const Tensor& value) { return !value.is_sequence() && floats.contains(value.dtype()); }

void exercise(const Model& model, Tensors given) {
  attempt([&] { run(InferenceSession(model, {.threads = 1, .optimize = false}), given); });
  const InferenceSession session(model, {.threads = 1});
  std::vector<std::string> of;
  std::vector<std::string> wrt;
  for (const auto& [name, output] : run(session, given)) {
    if (!is_float(output)) continue;
    of.push_back(name);
    given[name + ".grad"] = output;
  }
  for (const ValueInfo& input : session.inputs()) {
    if (is_float(input.type)) wrt.push_back(input.name);
  }
  run(InferenceSession(Model::from_bytes(grad(model, of, wrt).to_bytes()), {.threads = 1}), given);
}

void exercise(std::string_view bytes) {
  if (bytes.starts_with('<')) return exercise(Model::from_text(bytes), {});
  onnx::ModelProto proto;
  if (!proto.ParseFromString(std::string(bytes))) return exercise(Model::from_bytes(bytes), {});
  Tensors given;
  TensorSource source;
  auto& initializers = *proto.mutable_graph()->mutable_initializer();
  for (auto tensor = initializers.begin(); tensor != initializers.end();) {
    if (is_fed(*tensor)) given[tensor->name()] = take_tensor(*tensor, source);
    tensor = is_fed(*tensor) ? initializers.erase(tensor) : tensor + 1;
  }
  exercise(Model::from_bytes(proto.SerializeAsString()), given);
}

}  // namespace
}  // namespace tenon::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tenon::fuzz;
  attempt([&] { exercise(as_chars(data, size)); });
  return 0;
}
