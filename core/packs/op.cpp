#include "core/packs/op.hpp"

namespace tenon {

const AttributeSchema* OpEntry::attribute(std::string_view name) const {
  for (const AttributeSchema& schema : attributes) {
    if (schema.value.name == name) return &schema;
  }
  return nullptr;
}

const KernelEntry* OpEntry::kernel(std::string_view device, DType dtype) const {
  for (const KernelEntry& entry : kernels) {
    if (entry.device == device && (entry.types.contains(dtype) || dtype == DType::undefined)) return &entry;
  }
  return nullptr;
}

std::string qualified(std::string_view domain, std::string_view op_type) {
  return domain.empty() ? std::string(op_type) : std::string(domain).append(".").append(op_type);
}

}  // namespace tenon
