// The functions through which a pack says what it offers. They only take notes; the loader checks the whole.
#include <cstring>

#include "core/packs/host.hpp"
#include "core/packs/pack.hpp"
#include "tenon/importer.h"

namespace tenon {
namespace {

LoadedPack& unwrap(TenonPack* pack) { return *static_cast<LoadedPack*>(pack); }
OpEntry& unwrap(TenonOp* op) { return *static_cast<OpEntry*>(op); }
std::string or_empty(const char* chars) { return chars != nullptr ? chars : ""; }
std::string domain_name(const char* domain) { return or_empty(domain) == "ai.onnx" ? "" : or_empty(domain); }

/// A mistake refuses the pack once its entry returns.
template <class F>
void record(const LoadedPack& pack, F f) noexcept {
  if (guarded(f) != TENON_OK && pack.refusal.empty()) const_cast<LoadedPack&>(pack).refusal = last_error();
}

/// A pack's struct, with zeros for the fields that its version lacks. `last` is the end of those of version 1.0.
template <class Struct>
Struct read_struct(const Struct* given, const char* name, size_t last) {
  require(given != nullptr && given->size >= last, "it gives a ", name, " whose field `size` is not sizeof(", name,
          ")");
  Struct known = {};
  std::memcpy(&known, given, std::min<size_t>(given->size, sizeof known));
  return known;
}
#define READ_STRUCT(type, given, last_field) \
  read_struct(given, #type, offsetof(type, last_field) + sizeof(type::last_field))

void describe_pack(TenonPack* handle, const char* name, const char* version, uint32_t major, uint32_t minor) {
  LoadedPack& pack = unwrap(handle);
  pack.name = or_empty(name);
  pack.version = or_empty(version);
  pack.needed_minor = minor;
  record(pack, [&] {
    require(major == TENON_ABI_MAJOR && minor <= TENON_ABI_MINOR, "it needs version ", major, ".", minor,
            " of the pack interface, and this Tenon has version ", TENON_ABI_MAJOR, ".", TENON_ABI_MINOR);
  });
}

template <bool defines>
TenonOp* start_op(TenonPack* pack, const char* domain, const char* op_type, int32_t since) {
  OpEntry& op = unwrap(pack).ops.emplace_back();
  op.domain = domain_name(domain);
  op.op_type = or_empty(op_type);
  op.since = since;
  op.pack = &unwrap(pack);
  op.pack_name = op.pack->name;
  op.defined = defines;
  return &op;
}

template <std::vector<Parameter> Schema::*list>
void add_parameter(TenonOp* op, const TenonParameter* parameter) {
  record(*unwrap(op).pack, [&] {
    const auto given = READ_STRUCT(TenonParameter, parameter, replaced_by);
    (unwrap(op).*list)
        .push_back({or_empty(given.name), or_empty(given.type_variable), TypeSet(given.types), given.flags,
                    (given.flags & TENON_PARAM_STATE) != 0 ? given.replaced_by : -1});
  });
}

void add_kernel(TenonOp* handle, const TenonKernel* kernel) {
  OpEntry& op = unwrap(handle);
  record(*op.pack, [&] {
    const auto given = READ_STRUCT(TenonKernel, kernel, accepts);
    require((given.run == nullptr) != (given.prepare == nullptr), "a kernel of ", op.op_type,
            " must have either `run` or `prepare`");
    op.kernels.push_back({or_empty(given.device), TypeSet(given.types), op.pack, given.user, given.run, given.prepare,
                          given.host_inputs, given.accepts});
  });
}

void add_device(TenonPack* handle, const TenonDevice* device) {
  LoadedPack& pack = unwrap(handle);
  record(pack, [&] {
    const auto given = READ_STRUCT(TenonDevice, device, release_recording);
    const bool records = given.record && given.replay && given.release_recording;
    require(given.open && given.close && given.allocate && given.release && given.upload && given.download &&
                given.copy && given.synchronize && (records || !given.record),
            "its device '", or_empty(given.name), "' lacks a function");
    pack.devices.push_back({or_empty(given.name), given, &pack});
  });
}

void add_service(TenonPack* handle, const char* name, const void* service) {
  LoadedPack& pack = unwrap(handle);
  pack.services[or_empty(name)] = service;
  // Every model would meet a broken one of these.
  record(pack, [&] {
    if (or_empty(name) == TENON_IMPORTER)
      READ_STRUCT(TenonImporter, static_cast<const TenonImporter*>(service), annotations);
    if (or_empty(name) != TENON_REGION_COMPILER) return;
    const auto given = READ_STRUCT(TenonRegionCompiler, static_cast<const TenonRegionCompiler*>(service), prepare);
    require(given.device && given.claims && given.compile && given.load && given.release && given.prepare,
            "its compiler of regions lacks a device or a function");
    pack.region_compiler = given;
  });
}

AttributeSchema to_schema(const TenonAttribute& value, uint32_t flags, const TenonAttribute* choices) {
  return {ir::Attribute::from_abi(value), value.data != nullptr, flags,
          choices != nullptr ? ir::Attribute::from_abi(*choices).strings() : std::vector<std::string>()};
}

}  // namespace

const HostFunctions registration_functions([](TenonHost& table) {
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
  table.add_input = add_parameter<&OpEntry::inputs>;
  table.add_output = add_parameter<&OpEntry::outputs>;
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
  table.add_kernel = add_kernel;
  table.add_rewrite = [](TenonPack* pack, const char* name, const char* domain, const char* op_type, int32_t stage,
                         TenonRule rule, void* user) {
    const std::string op = op_type != nullptr ? qualified(domain_name(domain), op_type) : "";
    unwrap(pack).rewrites.push_back({or_empty(name), op, stage, {rule, user, &unwrap(pack)}});
  };
  table.add_option = [](TenonPack* pack, const TenonAttribute* value, const TenonAttribute* choices) {
    record(unwrap(pack), [&] { unwrap(pack).options.push_back(to_schema(*value, 0, choices)); });
  };
  table.add_device = add_device;
  table.add_service = add_service;
  table.rely_on = [](TenonPack* pack, const char* name, const char* least_version) {
    unwrap(pack).relies_on[or_empty(name)] = or_empty(least_version);
  };
});

}  // namespace tenon
