#include "plugins/math/elementwise.hpp"

#include <map>
#include <numeric>

#include "plugins/math/program.hpp"

namespace tenon {
namespace {

std::map<std::string, Loops>& defined_loops() {
  static auto* const defined = new std::map<std::string, Loops>;  // outlives sessions that end at exit
  return *defined;
}

Run prepare_one_step(Prepare& p, const Loops& loops) {
  Step step{loops.find(p.input(p.input_count() - 1).dtype()), loops.read_parameters(p), Ints(p.input_count())};
  std::iota(step.operands.begin(), step.operands.end(), 0);
  return prepare_program(p, {step});
}

Op binary_signature(const Op& op, BinarySignature signature) {
  return op.type("T", signature.types)
      .input("A", "T", param::broadcasts | signature.flags)
      .input("B", "T", param::broadcasts | signature.flags)
      .output("C", signature.compares ? Constraint(DType::boolean) : Constraint("T"));
}

// B's axes line up with those of A that start at `axis`, or without it with the last ones.
Values align_legacy_operand(Rule& r) {
  Value b = r.input(1);
  if (r.attribute<bool>("broadcast") && r.has_attribute("axis")) {
    const int rank = r.input(0).rank();
    const int64_t axis = normalize_axis(r.attribute<int64_t>("axis"), rank);
    require(axis + b.rank() <= rank, "the shape ", b.dims(), " does not fit into ", r.input(0).dims(), " at axis ",
            axis);
    Ints trailing(rank - axis - b.rank());
    std::iota(trailing.begin(), trailing.end(), b.rank());
    if (!trailing.empty()) b = unsqueeze(b, trailing);
  }
  return emit(r.op_type(), {r.input(0), b});
}

}  // namespace

const TypedLoop& Loops::find(DType dtype) const {
  for (const TypedLoop& loop : by_type) {
    if (loop.types.contains(dtype)) return loop;
  }
  fail("the element type ", dtype, " is not supported here");
}

Loops operator+(Loops some, const Loops& more) {
  some.by_type.insert(some.by_type.end(), more.by_type.begin(), more.by_type.end());
  return some;
}

Loops with_parameters(Parameters (*parameters)(const AttributeReader&), Loops loops) {
  loops.parameters = parameters;
  return loops;
}

Op elementwise(const Pack& pack, const char* name, int since, const Loops& loops) {
  const Loops& kept = defined_loops()[name] = loops;
  TypeSet types;
  for (const TypedLoop& loop : loops.by_type) types = types | loop.types;
  const std::string_view internal = "ai.tenon.";
  const Op op = std::string_view(name).starts_with(internal) ? pack.op("ai.tenon", name + internal.size(), since)
                                                             : pack.op(name, since);
  if (types.contains(DType::int64)) op.traits(trait::widens_ints);
  return op.shape(broadcast_inputs).kernel(types, [&kept](Prepare& p) { return prepare_one_step(p, kept); });
}

const Loops* find_elementwise(const std::string& name) {
  const auto found = defined_loops().find(name);
  return found != defined_loops().end() ? &found->second : nullptr;
}

Op unary_signature(const Op& op, UnaryNames names, TypeSet types) {
  return op.type("T", types).input(names.input, "T").output(names.output, "T");
}

Op unary(const Pack& pack, const char* name, int since, UnaryNames names, TypeSet types, const Loops& loops) {
  return unary_signature(elementwise(pack, name, since, loops), names, types);
}

Op binary(const Pack& pack, const char* name, int since, const char* doc, BinarySignature signature,
          const Loops& loops) {
  if (since == 7) legacy_broadcast(binary_signature(pack.op(name, 1), signature).doc(doc));
  return binary_signature(elementwise(pack, name, since, loops), signature).doc(doc);
}

void legacy_broadcast(const Op& op) {
  op.attribute("broadcast", 0).optional<int64_t>("axis").expansion(align_legacy_operand);
}

std::function<void(Gradient&)> derivative(Value (*rule)(Value dy, Value x, Value y)) {
  return [rule](Gradient& g) { g.set(0, rule(g.output_grad(0), g.input(0), g.output(0))); };
}

}  // namespace tenon
