// Claiming parts of a graph. A pack describes a compiled region by a class, whose functions throw on failure and mean
// what those of TenonRegionCompiler do:
//
//   struct Compiled {
//     static bool claims(const Node& node, const Options& options);
//     static void compile(const Region& region);
//     Compiled(std::string_view bytes, void* stream);
//     Run prepare(Prepare& p) const;
//   };
//
//   TENON_OPS(pack) { compile_regions<Compiled>(pack); }
#pragma once

#include "tenon/pack.hpp"
#include "tenon/regions.h"

namespace tenon {

/// This pack's, as the session has them.
class Options {
 public:
  explicit Options(const TenonEditor* editor) : editor_(editor) {}

  template <class T>
  T option(const char* name) const {
    auto found = detail::sized<TenonAttribute>();
    require(detail::host->option(editor_, name, &found) != 0, "the pack has no option '", name, "'");
    return detail::decode<T>(found);
  }

 private:
  const TenonEditor* editor_;
};

class Region : public Options {
 public:
  explicit Region(TenonRegion* region) : Options(region->editor), region_(region) {}

  /// Each comes after its inputs' producers.
  std::vector<Node> nodes() const { return std::vector<Node>(region_->nodes, region_->nodes + region_->node_count); }
  /// In the order in which a run has them. Constants are no inputs.
  Values inputs() const { return Values(region_->inputs, region_->inputs + region_->input_count); }
  Values outputs() const { return Values(region_->outputs, region_->outputs + region_->output_count); }

  /// Appends to the compiled form.
  template <class T>
  void write(const T* items, size_t count) const {
    static_assert(std::is_trivially_copyable_v<T>);
    detail::check(region_->write(region_, items, count * sizeof(T)));
  }

 private:
  TenonRegion* region_;
};

/// `target` is all that a compiled form depends on, besides the region and the pack's version and options.
template <class Compiled>
void compile_regions(const Pack& pack, const char* device = "cpu", std::string target = "") {
  static const std::string kept_device = device;
  static const std::string kept_target = std::move(target);
  static auto compiler = detail::sized<TenonRegionCompiler>();
  compiler.device = kept_device.c_str();
  compiler.target = kept_target.c_str();
  compiler.claims = [](void* /*user*/, const TenonEditor* editor, const TenonNode* node, int32_t* claimed) {
    return detail::guarded([&] { *claimed = Compiled::claims(Node(node), Options(editor)) ? 1 : 0; });
  };
  compiler.compile = [](void* /*user*/, TenonRegion* region) {
    return detail::guarded([&] { Compiled::compile(Region(region)); });
  };
  compiler.load = [](void* /*user*/, void* stream, const void* bytes, size_t count, void** loaded) {
    return detail::guarded([&] { *loaded = new Compiled({static_cast<const char*>(bytes), count}, stream); });
  };
  compiler.release = [](void* loaded) { delete static_cast<Compiled*>(loaded); };
  compiler.prepare = [](void* loaded, TenonCall* call, TenonPrepared* prepared) {
    const auto prepare = [&](Prepare& p) { return static_cast<const Compiled*>(loaded)->prepare(p); };
    return detail::call_prepare(prepare, call, prepared);
  };
  pack.service(TENON_REGION_COMPILER, &compiler);
}

}  // namespace tenon
