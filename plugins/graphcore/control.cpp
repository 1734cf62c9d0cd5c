// Calls, ops that pass a tensor on, and ops that are there for their side effect.
#include "plugins/common/strided_copy.hpp"
#include "plugins/graphcore/schema.hpp"

namespace tenon {
namespace {

Values pass_on(Rule& r) { return r.input(0); }

int64_t enumerator(const Node& node, const char* name, int64_t count) {
  const auto number = node.attribute<int64_t>(name);
  require(number >= 0 && number < count, name, " is ", number, ", but must be from 0 to ", count - 1);
  return number;
}

Values expand_init(Rule& r) {
  using enum DType;
  // In the order of PopART's DataType.
  constexpr DType types[] = {uint8,  int8,   float8e4m3fnuz, float8e5m2fnuz, uint16,  int16,    int32,  int64,
                             uint32, uint64, boolean,        float32,        float16, bfloat16, float64};
  const DType dtype = types[enumerator(r, "data_type", std::size(types))];
  enumerator(r, "init_type", 2);
  const auto shape = r.attribute<Ints>("shape");
  for (const int64_t size : shape) require(size >= 0, "shape is ", shape, ", but no size may be negative");
  return expand(cast(scalar(float32, 0), dtype), ints(shape));
}

Values expand_call(Rule& r) {
  const auto callee = r.attribute<Body>("callee");
  require(callee.input_count() == r.input_count() && callee.output_count() == r.output_count(), "it has ",
          r.input_count(), " inputs and ", r.output_count(), " outputs, but its callee has ", callee.input_count(),
          " and ", callee.output_count());
  return inline_body(callee, r.inputs());
}

void infer_abort(Infer& c) {
  if (c.input(0))
    require(c.input(0).count() == 1, "condition has the shape ", c.input(0).dims(), ", but must have one element");
}

void run_abort(Call& call) {
  require(static_cast<bool>(call.input(0)), "the run is aborted");
  const auto condition = call.input(0).scalar<double>();
  require(condition == 0, "the run is aborted, since the condition is ", condition);
}

}  // namespace

TENON_OPS(pack) {
  graphcore_unary(pack, "Nop", any_type, "x").traits(trait::identity).expansion(pass_on);

  graphcore_unary(pack, "Detach", any_type, "x, with no gradient flowing back.")
      .role("stop_gradient")
      .traits(trait::identity | trait::surrogate_gradient)
      // Folding would make a new constant, and state could not be traced back to its initializer.
      .simplify([](Rule& r) { return r.input(0).constant() ? pass_on(r) : Values(); })
      .shape(like_input)
      .gradient(zero_gradient)
      .expansion(pass_on)
      .kernel(any_type, view_input);

  graphcore_unary(pack, "TensorRemap", any_type, "x; the rest is a hint about an IPU's memory.")
      .input("like", any_type, param::optional | param::shape_only)
      .required<int64_t>("remap_type")
      .traits(trait::identity)
      .expansion([](Rule& r) {
        enumerator(r, "remap_type", 3);
        return pass_on(r);
      })
      .example("[2, 3] <remap_type = 0>");

  graphcore_op(pack, "Init", "Zeros of `shape`, in the element type that PopART numbers `data_type`.")
      .output("y", any_type)
      .required<Ints>("shape")
      .required<int64_t>("data_type")
      .required<int64_t>("init_type")
      .optional<int64_t>("tensor_type")
      .optional<int64_t>("batch_axis")
      .expansion(expand_init)
      .example("<shape = [2, 3], data_type = 9, init_type = 1>");

  graphcore_op(pack, "Call", "Runs the graph `callee`, whose inputs and outputs match by position.")
      .input("inputs", any_type, param::variadic | param::optional | param::any_kind)
      .output("outputs", any_type, param::variadic | param::any_kind)
      .required<Body>("callee")
      .optional<int64_t>("num_outputs")
      .expansion(expand_call)
      .example("[3] <callee = b (float[3] x) => (float[3] y) { y = Sin(x) }>");

  graphcore_op(pack, "Abort", "Ends the run with an error, unless there is a condition and it is 0.")
      .input("condition", numbers | DType::boolean, param::optional)
      .traits(trait::side_effect)
      .shape(infer_abort)
      .kernel(any_type | DType::undefined, Run(run_abort))
      .example("[]{0}");

  graphcore_op(pack, "CopyVarUpdate", "Gives `value`, which the initializer `variable` holds in later runs.")
      .type("T", any_type)
      .state("variable", "T", 0)
      .input("value", "T")
      .output("updated", "T")
      .traits(trait::side_effect)
      .shape([](Infer& c) {
        like_input(c);
        c.expect(1, "value", c.input(0).dims());
      })
      .kernel(any_type, Run([](Call& call) { copy_tensor(call.output(0), call.input(1)); }))
      .example("[2]{1, 2}, [2]");
}

}  // namespace tenon
