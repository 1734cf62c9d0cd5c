// Runs chains of elementwise ops as one node, which passes over memory once.
#include "plugins/common/chains.hpp"
#include "plugins/math/program.hpp"

namespace tenon {
namespace {

/// Each op may bring two further inputs, and all of them must fit into a program.
constexpr size_t max_links = (max_program_values - 1) / max_operands;

constexpr ChainFusion::Kernel chain_kernel = {
    .max_links = max_links,
    .max_inputs = max_program_values - max_links,
    .has_op = [](const std::string& name) { return find_elementwise(name) != nullptr; },
    .parameters =
        [](const Node& link) {
          const Parameters read = find_elementwise(qualified_name(link))->read_parameters(link);
          return std::array<double, 2>{read.alpha, read.beta};
        }};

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

  pack.rewrite("elementwise chains", "*", chain_stage, ChainFusion(chain_kernel));
}

}  // namespace tenon
