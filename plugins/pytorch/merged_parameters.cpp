// Both exporters store equal parameters as one. An untrained model has many: its norms' gains, and biases of zero.
#include <algorithm>
#include <cstring>

#include "rules.hpp"

namespace tenon {
namespace {

/// Parameters that are tied on purpose are shared too, but seldom hold a single value.
bool is_uniform(TensorView weight) {
  if (!weight || weight.count() < 2 || !floats.contains(weight.dtype())) return false;
  const size_t element = size_of(weight.dtype());
  return std::memcmp(weight.raw(), weight.raw() + element, weight.bytes() - element) == 0;
}

bool reads_as_another_parameter(const Import& model, const Node& reader, Value initializer) {
  if (!reader) return false;
  // torch.export's node still names the parameters that it was given.
  const std::string own = model.metadata(initializer, "pkg.torch.onnx.original_node_name");
  const Strings arguments = fx_arguments(fx_node(model, reader));
  const auto is_parameter = [](const std::string& name) { return name.starts_with("p_"); };
  if (!own.empty()) return std::ranges::count(arguments, own) == 0 && std::ranges::any_of(arguments, is_parameter);
  // The tracing exporter makes the other parameter with an Identity.
  return reader.is("Identity") && model.name(reader).starts_with("Identity_");
}

}  // namespace

void find_merged_parameters(const Import& model) {
  for (const Value initializer : model.initializers()) {
    const auto is_anothers = [&](const Node& reader) { return reads_as_another_parameter(model, reader, initializer); };
    if (std::ranges::any_of(initializer.consumers(), is_anothers) && is_uniform(initializer.constant())) {
      model.mark_merged(initializer, "Export with dynamo=True and optimize=False to keep them apart");
    }
  }
}

}  // namespace tenon
