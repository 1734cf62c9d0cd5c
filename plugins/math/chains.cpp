// Runs chains of elementwise ops as one node, which passes over memory once.
#include <algorithm>

#include "plugins/math/program.hpp"
#include "plugins/math/rules.hpp"

namespace tenon {
namespace {

/// After the packs have taken what they can fuse into their own ops, and have settled the layouts.
constexpr auto chain_stage = static_cast<Stage>(static_cast<int>(Stage::layout) + 50);
/// Each op may bring two further inputs, and all of them must fit into a program.
constexpr size_t max_links = (max_program_values - 1) / max_operands;

bool is_link(const Node& node) {
  if (!node || !find_elementwise(qualified_name(node))) return false;
  const DType dtype = node.input(node.input_count() - 1).dtype();
  return dtype == DType::float32 || dtype == DType::boolean;
}

/// Whether a chain may compute x on its way to `result`. If x were broadcast, its elements would be computed
/// repeatedly.
bool is_same_size(Value x, Value result) {
  if (!x.has_rank() || !result.has_rank()) return false;
  const auto alike = [](Dim a, Dim b) { return a.known() ? a == b : !b.known(); };
  const Dims dims = x.dims();
  const Dims whole = result.dims();
  return std::equal(dims.begin(), dims.end(), whole.begin(), whole.end(), alike);
}

bool is_read_only_by(Value x, const std::vector<Node>& nodes) {
  int uses = 0;
  for (const Node& node : nodes) {
    for (int i = 0; i < node.input_count(); ++i) uses += node.input(i) == x ? 1 : 0;
  }
  return x.use_count() == uses;
}

/// The ops that end in one result and whose values nothing else reads, with operands before their readers.
std::vector<Node> gather_links(const Node& last) {
  std::vector<Node> links = {last};
  const auto is_inside = [&](const Node& node) { return std::find(links.begin(), links.end(), node) != links.end(); };
  for (size_t i = 0; i < links.size(); ++i) {
    for (const Value x : links[i].inputs()) {
      const Node producer = x.producer();
      if (links.size() == max_links || !is_link(producer) || is_inside(producer) || !is_same_size(x, last.output(0)))
        continue;
      if (is_read_only_by(x, links)) links.push_back(producer);
    }
  }
  std::reverse(links.begin(), links.end());
  return links;
}

/// Whether a later op, which the host has yet to offer, will gather this one.
bool joins_later_chain(const Node& node) {
  const std::vector<Node> readers = node.output(0).consumers();
  if (readers.empty() || !std::all_of(readers.begin(), readers.end(), is_link)) return false;
  // Any chain that holds this op holds all its readers, so following one of them is enough.
  Node last = readers[0];
  for (size_t depth = 1; depth < max_links; ++depth) {
    const std::vector<Node> links = gather_links(last);
    if (std::find(links.begin(), links.end(), node) != links.end()) return true;
    const std::vector<Node> next = last.output(0).consumers();
    if (next.empty() || !is_link(next[0])) break;
    last = next[0];
  }
  return false;
}

Values fuse_chain(Rule& r) {
  if (r.device() != "cpu" || !is_link(r)) return {};
  const std::vector<Node> links = gather_links(r);
  // A full chain does not wait, or a long run would lose only its last ops in each of the host's sweeps.
  if (links.size() == 1 || (links.size() < max_links && joins_later_chain(r))) return {};

  Values inputs;
  Values results;
  for (const Node& link : links) results.push_back(link.output(0));
  const auto position = [](const Values& among, Value x) {
    return std::find(among.begin(), among.end(), x) - among.begin();
  };
  for (const Node& link : links) {
    for (const Value x : link.inputs()) {
      if (position(results, x) == std::ssize(results) && position(inputs, x) == std::ssize(inputs)) inputs.push_back(x);
    }
  }
  const Values all = Values(inputs).append(results);
  Strings ops;
  Ints operands;
  Floats parameters;
  for (const Node& link : links) {
    ops.push_back(qualified_name(link));
    for (const Value x : link.inputs()) operands.push_back(position(all, x));
    const Parameters read = find_elementwise(ops.back())->read_parameters(link);
    parameters.insert(parameters.end(), {read.alpha, read.beta});
  }
  return emit("ai.tenon.Chain", inputs, {{"ops", ops}, {"operands", operands}, {"parameters", parameters}});
}

struct Chain {
  std::vector<Step> steps;
  DType result;
};

/// Reads a node's steps, and checks that each gets operands of the types that its loop reads.
Chain read_chain(const Signature& s) {
  const auto ops = s.attribute<Strings>("ops");
  const auto operands = s.attribute<Ints>("operands");
  const auto parameters = s.attribute<Floats>("parameters");
  require(!ops.empty() && s.input_count() + ops.size() <= max_program_values && parameters.size() == 2 * ops.size(),
          "there are ", s.input_count(), " inputs, ", ops.size(), " ops and ", parameters.size(),
          " parameters, but two parameters for each op and at most ", max_program_values, " values are expected");
  std::vector<DType> types;
  for (int i = 0; i < s.input_count(); ++i) types.push_back(s.input(i).dtype());

  Chain chain;
  auto next = operands.begin();
  for (size_t i = 0; i < ops.size(); ++i) {
    const Loops* loops = find_elementwise(ops[i]);
    require(loops != nullptr, "'", ops[i], "' is not an elementwise op");
    const int arity = loops->by_type[0].arity;
    require(operands.end() - next >= arity, "the operands ", operands, " end before those of ", ops[i]);
    const Ints own(next, next + arity);
    next += arity;
    for (const int64_t operand : own)
      require(operand >= 0 && operand < std::ssize(types), ops[i], " has no operand ", operand);
    const DType dtype = types[own.back()];
    for (int k = 0; k < arity; ++k) {
      const DType wanted = ops[i] == "Where" && k == 0 ? DType::boolean : dtype;
      require(types[own[k]] == wanted, ops[i], " is given ", types[own[k]], ", but ", wanted, " is expected");
    }
    const Step& step =
        chain.steps.emplace_back(Step{loops->find(dtype), {parameters[2 * i], parameters[2 * i + 1]}, own});
    types.push_back(step.loop.gives_bool ? DType::boolean : dtype);
  }
  chain.result = types.back();
  return chain;
}

}  // namespace

TENON_OPS(pack) {
  const TypeSet types = DType::float32 | DType::boolean;
  pack.op("ai.tenon", "Chain", 1)
      .doc("Elementwise ops in one pass. Their operands are numbered through the inputs, and then the ops' results.")
      .input("inputs", types, param::variadic)
      .output("output", types)
      .required<Strings>("ops")
      .required<Ints>("operands")
      .required<Floats>("parameters")
      .shape([](Infer& c) {
        c.set_dtype(0, read_chain(c).result);
        broadcast_inputs(c);
      })
      .kernel(types, [](Prepare& p) { return prepare_program(p, read_chain(p).steps); });

  pack.rewrite("elementwise chains", "*", chain_stage, fuse_chain);
}

}  // namespace tenon
