#include "core/graph/op.hpp"

namespace tenon {

const AttributeSchema* OpEntry::attribute(std::string_view name) const {
  for (const AttributeSchema& schema : attributes) {
    if (schema.value.name == name) return &schema;
  }
  return nullptr;
}

bool OpEntry::has_kernel(std::string_view device, DType dtype) const {
  return std::ranges::any_of(kernels, [&](const KernelEntry& kernel) { return kernel.serves(device, dtype); });
}

bool OpEntry::has_opaque_output() const {
  return std::ranges::any_of(outputs, [](const Parameter& output) { return output.has(TENON_PARAM_OPAQUE); });
}

std::string qualified(std::string_view domain, std::string_view op_type) {
  return domain.empty() ? std::string(op_type) : std::string(domain).append(".").append(op_type);
}

}  // namespace tenon
