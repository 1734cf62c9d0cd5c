// Finds chains of elementwise ops, and joins each into an ai.tenon.Chain node, which passes over memory once.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "plugins/common/op_name.hpp"
#include "tenon/pack.hpp"

namespace tenon {

/// After the packs have taken what they can fuse into their own ops, and have settled the layouts.
inline constexpr auto chain_stage = static_cast<Stage>(static_cast<int>(Stage::layout) + 50);

/// The rewrite, for the chains that one kernel can run.
class ChainFusion {
 public:
  struct Kernel {
    size_t max_links;
    size_t max_inputs;
    bool (*has_op)(const std::string& name);
    std::array<double, 2> (*parameters)(const Node& link);
  };

  explicit ChainFusion(const Kernel& kernel) : kernel_(kernel) {}

  Values operator()(Rule& r) const {
    if (!is_link(r)) return {};
    const Links links = gather_links(r);
    // A full chain does not wait, or a long run would lose only its last ops in each of the host's sweeps.
    if (links.size() == 1 || (links.size() < kernel_.max_links && joins_later_chain(r))) return {};

    const Values inputs = inputs_of(links);
    Values all = inputs;
    Strings ops;
    Ints operands;
    Floats parameters;
    for (const Node& link : links) {
      ops.push_back(qualified_name(link));
      for (const Value x : link.inputs()) operands.push_back(std::find(all.begin(), all.end(), x) - all.begin());
      for (const double parameter : kernel_.parameters(link)) parameters.push_back(parameter);
      all.push_back(link.output(0));
    }
    return emit("ai.tenon.Chain", inputs, {{"ops", ops}, {"operands", operands}, {"parameters", parameters}});
  }

 private:
  using Links = std::vector<Node>;

  static bool has(const Links& links, const Node& node) {
    return std::find(links.begin(), links.end(), node) != links.end();
  }

  bool is_link(const Node& node) const {
    if (!node || !kernel_.has_op(qualified_name(node))) return false;
    const DType dtype = node.input(node.input_count() - 1).dtype();
    return dtype == DType::float32 || dtype == DType::boolean;
  }

  /// Whether a chain may compute x on its way to `result`. If x were broadcast, its elements would be computed
  /// repeatedly.
  static bool is_same_size(Value x, Value result) {
    if (!x.has_rank() || !result.has_rank()) return false;
    const auto alike = [](Dim a, Dim b) { return a.known() ? a == b : !b.known(); };
    const Dims dims = x.dims();
    const Dims whole = result.dims();
    return std::equal(dims.begin(), dims.end(), whole.begin(), whole.end(), alike);
  }

  static bool is_read_only_by(Value x, const Links& links) {
    int uses = 0;
    for (const Node& node : links) {
      for (int i = 0; i < node.input_count(); ++i) uses += node.input(i) == x ? 1 : 0;
    }
    return x.use_count() == uses;
  }

  static Values inputs_of(const Links& links) {
    Values inputs;
    for (const Node& link : links) {
      for (const Value x : link.inputs()) {
        if (!has(links, x.producer()) && std::find(inputs.begin(), inputs.end(), x) == inputs.end())
          inputs.push_back(x);
      }
    }
    return inputs;
  }

  /// The ops that end in one result and whose values nothing else reads, with operands before their readers.
  Links gather_links(const Node& last) const {
    Links links = {last};
    size_t operands = last.input_count();  // no fewer than the inputs, and quicker to count
    for (size_t i = 0; i < links.size(); ++i) {
      for (const Value x : links[i].inputs()) {
        const Node producer = x.producer();
        if (links.size() == kernel_.max_links || !is_link(producer) || has(links, producer)) continue;
        if (!is_same_size(x, last.output(0)) || !is_read_only_by(x, links)) continue;
        links.push_back(producer);
        operands += producer.input_count() - 1;
        if (operands > kernel_.max_inputs && inputs_of(links).size() > kernel_.max_inputs) links.pop_back();
      }
    }
    std::reverse(links.begin(), links.end());
    return links;
  }

  /// Whether a later op, which the host has yet to offer, will gather this one.
  bool joins_later_chain(const Node& node) const {
    const Links readers = node.output(0).consumers();
    const auto joins = [&](const Node& reader) { return is_link(reader); };
    if (readers.empty() || !std::all_of(readers.begin(), readers.end(), joins)) return false;
    // Any chain that holds this op holds all its readers, so following one of them is enough.
    Node last = readers[0];
    for (size_t depth = 1; depth < kernel_.max_links; ++depth) {
      if (has(gather_links(last), node)) return true;
      const Links next = last.output(0).consumers();
      if (next.empty() || !is_link(next[0])) break;
      last = next[0];
    }
    return false;
  }

  Kernel kernel_;
};

}  // namespace tenon
