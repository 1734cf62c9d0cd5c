// The functions through which a pack says what it offers. They only take notes; the loader checks the whole.
#include "core/packs/host.hpp"
#include "core/packs/op.hpp"

namespace tenon {
namespace {

LoadedPack& unwrap(TenonPack* pack) { return *static_cast<LoadedPack*>(pack); }
OpEntry& unwrap(TenonOp* op) { return *static_cast<OpEntry*>(op); }
std::string or_empty(const char* chars) { return chars != nullptr ? chars : ""; }
std::string domain_name(const char* domain) { return or_empty(domain) == "ai.onnx" ? "" : or_empty(domain); }

/// A mistake refuses the pack once its entry returns.
template <class F>
void record(const LoadedPack& pack, F f) noexcept {
  if (guarded(f) != TENON_OK && pack.refusal.empty()) const_cast<LoadedPack&>(pack).refusal = host().error();
}

void describe_pack(TenonPack* handle, const char* name, const char* version, uint32_t major, uint32_t minor) {
  LoadedPack& pack = unwrap(handle);
  pack.name = or_empty(name);
  pack.version = or_empty(version);
  record(pack, [&] {
    require(major == TENON_ABI_MAJOR && minor <= TENON_ABI_MINOR, "it needs version ", major, ".", minor,
            " of the pack interface, and this Tenon has version ", TENON_ABI_MAJOR, ".", TENON_ABI_MINOR);
  });
}

template <bool defines>
TenonOp* start_op(TenonPack* pack, const char* domain, const char* op_type, int32_t since) {
  return &unwrap(pack).ops.emplace_back(
      OpEntry{{}, domain_name(domain), or_empty(op_type), since, &unwrap(pack), defines});
}

Parameter to_parameter(const TenonParameter& given) {
  return {or_empty(given.name), or_empty(given.type_variable), TypeSet(given.types), given.flags, given.replaced_by};
}

AttributeSchema to_schema(const TenonAttribute& value, uint32_t flags, const TenonAttribute* choices) {
  return {ir::Attribute::from_abi(value), value.data != nullptr, flags,
          choices != nullptr ? ir::Attribute::from_abi(*choices).strings() : std::vector<std::string>()};
}

}  // namespace

void serve_registration(TenonHost& table) {
  table.describe_pack = describe_pack;
  table.know_opset = [](TenonPack* pack, const char* domain, int32_t opset) {
    unwrap(pack).opsets[domain_name(domain)] = opset;
  };
  table.define_op = start_op<true>;
  table.extend_op = start_op<false>;
  table.set_doc = [](TenonOp* op, const char* doc) { unwrap(op).doc = or_empty(doc); };
  table.add_example = [](TenonOp* op, const char* example) { unwrap(op).examples.push_back(or_empty(example)); };
  table.add_traits = [](TenonOp* op, uint32_t traits) { unwrap(op).traits |= traits; };
  table.add_role = [](TenonOp* op, const char* role) { unwrap(op).roles.push_back(or_empty(role)); };
  table.add_type_variable = [](TenonOp* op, const char* name, uint64_t types) {
    unwrap(op).type_variables.emplace_back(or_empty(name), TypeSet(types));
  };
  table.add_input = [](TenonOp* op, const TenonParameter* input) { unwrap(op).inputs.push_back(to_parameter(*input)); };
  table.add_output = [](TenonOp* op, const TenonParameter* output) {
    unwrap(op).outputs.push_back(to_parameter(*output));
  };
  table.add_attribute = [](TenonOp* op, const TenonAttribute* value, uint32_t flags, const TenonAttribute* choices) {
    record(*unwrap(op).pack, [&] { unwrap(op).attributes.push_back(to_schema(*value, flags, choices)); });
  };
  table.set_shape_rule = [](TenonOp* op, TenonCallback rule, void* user) {
    unwrap(op).shape_rule = {rule, user, unwrap(op).pack};
  };
  table.set_rule = [](TenonOp* handle, int32_t kind, TenonRule rule, void* user) {
    OpEntry& op = unwrap(handle);
    record(*op.pack, [&] {
      require(kind >= 0 && kind < std::ssize(op.rules), op.op_type, " has a rule of the unknown kind ", kind);
      op.rules[kind] = {rule, user, op.pack};
    });
  };
  table.add_kernel = [](TenonOp* op, const TenonKernel* kernel) {
    unwrap(op).kernels.push_back({or_empty(kernel->device),
                                  TypeSet(kernel->types),
                                  {kernel->prepare, kernel->user, unwrap(op).pack},
                                  kernel->host_inputs,
                                  kernel->accepts});
  };
  table.add_rewrite = [](TenonPack* pack, const char* name, const char* domain, const char* op_type, int32_t stage,
                         TenonRule rule, void* user) {
    const std::string op = op_type != nullptr ? qualified(domain_name(domain), op_type) : "";
    unwrap(pack).rewrites.push_back({or_empty(name), op, stage, {rule, user, &unwrap(pack)}});
  };
  table.add_option = [](TenonPack* pack, const TenonAttribute* value, const TenonAttribute* choices) {
    record(unwrap(pack), [&] { unwrap(pack).options.push_back(to_schema(*value, 0, choices)); });
  };
  table.add_device = [](TenonPack* pack, const TenonDevice* device) {
    unwrap(pack).devices.push_back({or_empty(device->name), *device, &unwrap(pack)});
  };
  table.add_service = [](TenonPack* pack, const char* name, const void* service) {
    unwrap(pack).services[or_empty(name)] = service;
  };
}

}  // namespace tenon
