// If.
#include "plugins/control/values.hpp"

namespace tenon {
namespace {

const char* branch_for(TensorView condition) { return condition.scalar<bool>() ? "then_branch" : "else_branch"; }

void check_branches(const AttributeReader& node, int outputs) {
  for (const char* name : {"then_branch", "else_branch"}) {
    const auto body = node.attribute<Body>(name);
    require(body.input_count() == 0 && body.output_count() == outputs, name, " has ", body.input_count(),
            " inputs and ", body.output_count(), " outputs, but 0 and ", outputs, " are expected");
  }
}

Values inline_known_branch(Rule& r) {
  check_branches(r, r.output_count());
  const TensorView condition = r.input(0).constant();
  return condition ? inline_body(r.attribute<Body>(branch_for(condition)), {}) : Values();
}

std::vector<Type> either_branch(const Infer& c) {
  std::vector<Type> types = c.infer_body("then_branch", {});
  const std::vector<Type> others = c.infer_body("else_branch", {});
  for (size_t i = 0; i < types.size(); ++i) types[i] = either(types[i], others[i], text("output ", i));
  return types;
}

void infer_if(Infer& c) {
  const std::vector<Type> types = c.has_value(0) ? c.infer_body(branch_for(c.value(0)), {}) : either_branch(c);
  for (int i = 0; i < c.output_count(); ++i) c.set_type(i, types[i]);
}

// Another If, whose branches compute these again and differentiate them.
void if_gradient(Gradient& g) {
  refuse_random_body(g);
  const Values captures = g.captures();
  Values wanted;
  for (int k = 0; k < std::ssize(captures); ++k) {
    if (g.needs(1 + k)) wanted.push_back(captures[k]);
  }
  // What follows the If may fix a gradient's sizes to those of one branch. The other must not see them: it then fails
  // only if it runs.
  Values unsized;
  for (int i = 0; i < g.output_count(); ++i) {
    const bool is_tensor = g.output_grad(i) && !g.output(i).is_sequence() && !g.output(i).type().optional;
    unsized.push_back(is_tensor ? reshape(g.output_grad(i), shape_of(g.output(i))) : Value());
  }
  const auto seed = [&](int i, Value y) {
    const Value dy = g.output_grad(i);
    const bool clashes = unsized[i] && dy.has_rank() && y.has_rank() && differs(dy.dims(), y.dims());
    return clashes ? reshape(unsized[i], shape_of(y)) : dy;
  };
  const auto backward = [&](const char* name) {
    const auto build = [&](const Values&) {
      const Values outputs = inline_body(g.attribute<Body>(name), {});
      Values seeds;
      for (int i = 0; i < g.output_count(); ++i) seeds.push_back(seed(i, outputs[i]));
      return gradients(outputs, seeds, wanted);
    };
    return Attribute(name, make_body({}, build));
  };
  const Values found =
      emit(static_cast<int>(wanted.size()), "If", {g.input(0)}, {backward("then_branch"), backward("else_branch")});
  auto next = found.begin();
  for (int i = 1; i < g.operand_count(); ++i) {
    if (g.needs(i)) g.set(i, *next++);
  }
}

void run_if(Call& call) {
  const std::vector<Handle> results = call.run_body(branch_for(call.input(0)), {});
  for (int i = 0; i < call.output_count(); ++i) call.set_output(i, results[i]);
}

}  // namespace

TENON_OPS(pack) {
  pack.op("If", 1)
      .doc("Runs one of two graphs.")
      .input("cond", DType::boolean)
      .output("outputs", any_or_string, param::variadic | param::any_kind)
      .required<Body>("then_branch")
      .required<Body>("else_branch")
      .simplify(inline_known_branch)
      .shape(infer_if)
      .gradient(if_gradient)
      .kernel(DType::boolean, run_if)
      .example(
          "(bool c, float[3] x) => (float[3] y) { y = If <then_branch = t () => (float[3] a) { "
          "a = Sin(x) }, else_branch = e () => (float[3] b) { b = Exp(x) }> (c) }");
}

}  // namespace tenon
