// All that a pack includes. Each of its source files registers its own ops:
//
//   TENON_OPS(pack) { pack.op("com.acme", "Cube", 1).input(...)...; }
#pragma once

#include "tenon/sdk/device.hpp"
#include "tenon/sdk/op.hpp"
#include "tenon/sdk/walk.hpp"

namespace tenon {

enum class Stage : int32_t {
  recognize = TENON_STAGE_RECOGNIZE,
  simplify = TENON_STAGE_SIMPLIFY,
  fuse = TENON_STAGE_FUSE,
  layout = TENON_STAGE_LAYOUT,
};

class Pack {
 public:
  explicit Pack(TenonPack* handle) : pack_(handle) {}

  /// A schema that holds from opset `since` until the op's next one.
  Op op(const char* domain, const char* op_type, int since) const {
    return Op(detail::host->define_op(pack_, domain, op_type, since));
  }

  /// An op of ONNX's default domain.
  Op op(const char* op_type, int since) const {
    detail::host->know_opset(pack_, "", onnx_opset);
    return op("", op_type, since);
  }

  /// For adding a kernel or a rule to an op that any pack defines.
  Op extend(const char* domain, const char* op_type, int opset) const {
    return Op(detail::host->extend_op(pack_, domain, op_type, opset));
  }

  /// A model that needs a later opset of the domain is refused.
  void know_opset(const char* domain, int opset) const { detail::host->know_opset(pack_, domain, opset); }

  /// Names a pack whose ops this one extends or emits. Without it, this one is not used, and the user is told why.
  void relies_on(const char* pack_name, const char* least_version = nullptr) const {
    if (TENON_HAS(TenonHost, detail::host, rely_on)) detail::host->rely_on(pack_, pack_name, least_version);
  }

  /// Offers `rule` each node of `op` ("Relu", "ai.tenon.SumLike", or "*" for all) when a graph is optimized. It looks
  /// around with producer() and consumers(), and must decline what it has made itself.
  [[gnu::noinline]] void rewrite(const char* name, std::string_view op, Stage stage, Replacement rule) const {
    const std::string domain(detail::split_op(op).first);
    const std::string op_type(detail::split_op(op).second);
    detail::host->add_rewrite(pack_, name, domain.c_str(), op == "*" ? nullptr : op_type.c_str(),
                              static_cast<int32_t>(stage), detail::call_replacement, detail::keep(std::move(rule)));
  }

  /// A key under `options.<pack>` in session files, with its default.
  void option(const Attribute& fallback, const Strings& choices = {}) const {
    const Attribute all(fallback.name(), choices);
    const TenonAttribute described[] = {fallback.abi(), all.abi()};
    detail::host->add_option(pack_, &described[0], choices.empty() ? nullptr : &described[1]);
  }

  /// Adds a device, each of whose streams is an S; sdk/device.hpp says what S has.
  template <class S>
  void device(const char* name) const {
    const TenonDevice described = detail::describe_device<S>(name);
    detail::host->add_device(pack_, &described);
  }

  void service(const char* name, const void* table) const { detail::host->add_service(pack_, name, table); }

 private:
  TenonPack* pack_;
};

namespace detail {

/// A link in the list of the pack's TENON_OPS blocks.
struct Registration {
  explicit Registration(void (*block)(const Pack&)) : run(block), next(std::exchange(first, this)) {}

  static inline const Registration* first = nullptr;
  void (*run)(const Pack&);
  const Registration* next;
};

}  // namespace detail
}  // namespace tenon

// Each block has names of its own, so that several files can be compiled as one.
#define TENON_OPS(pack) TENON_DETAIL_NUMBERED_OPS(pack, __COUNTER__)
#define TENON_DETAIL_NUMBERED_OPS(pack, number) TENON_DETAIL_OPS(pack, number)
#define TENON_DETAIL_OPS(pack, number)                                                           \
  [[gnu::cold]] static void tenon_register_##number(const tenon::Pack&);                         \
  static const tenon::detail::Registration tenon_registration_##number(tenon_register_##number); \
  static void tenon_register_##number(const tenon::Pack&(pack))

// The oldest minor version of the interface that the pack needs. Whatever a later one adds to these headers asks
// TENON_HAS before it calls the host, so a pack loads on older hosts unless its author raises this.
#ifndef TENON_PACK_NEEDS_MINOR
#define TENON_PACK_NEEDS_MINOR 0
#endif

// tenon_add_pack() defines the name and the version.
#ifdef TENON_PACK_NAME
extern "C" [[gnu::used]] inline TenonStatus tenon_pack_entry(const TenonHost* host, TenonPack* pack) {
  tenon::detail::host = host;
  constexpr int64_t needed_minor = TENON_PACK_NEEDS_MINOR;
  host->describe_pack(pack, TENON_PACK_NAME, TENON_PACK_VERSION, TENON_ABI_MAJOR, needed_minor);
  if (host->abi_major != TENON_ABI_MAJOR || int64_t{host->abi_minor} < needed_minor) return TENON_ERROR;
  return tenon::detail::guarded([&] {
    for (const auto* block = tenon::detail::Registration::first; block != nullptr; block = block->next) {
      block->run(tenon::Pack(pack));
    }
  });
}
#endif
