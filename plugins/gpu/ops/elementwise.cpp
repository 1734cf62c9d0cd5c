// Elementwise ops, casts and dropout.
#include "plugins/gpu/launch.hpp"

namespace tenon::gpu {
namespace {

struct Entry {
  const char* op_type;
  int op;
  TypeSet types;
};

// The types are those that the CPU has kernels for too, since it folds constants and shape arithmetic.
constexpr TypeSet ring = computed_types | DType::int32;
constexpr Entry entries[] = {
    {"Where", op_where, computed_types | DType::int32 | DType::boolean},
    {"Clip", op_clip, computed_types},
    {"Add", op_add, ring},
    {"Sub", op_sub, ring},
    {"Mul", op_mul, ring},
    {"Div", op_div, computed_types},
    {"Min", op_min, computed_types},
    {"Max", op_max, computed_types},
    {"Neg", op_neg, ring},
    {"Abs", op_abs, computed_types},
    {"Sign", op_sign, computed_types},
    {"Relu", op_relu, computed_types},
    {"Equal", op_equal, computed_types | DType::boolean},
    {"Less", op_less, computed_types},
    {"Greater", op_greater, computed_types},
    {"LessOrEqual", op_less_or_equal, computed_types},
    {"GreaterOrEqual", op_greater_or_equal, computed_types},
    {"And", op_and, DType::boolean},
    {"Or", op_or, DType::boolean},
    {"Xor", op_xor, DType::boolean},
    {"Not", op_not, DType::boolean},
    {"Pow", op_pow, reals},
    {"Reciprocal", op_reciprocal, reals},
    {"Sqrt", op_sqrt, reals},
    {"Exp", op_exp, reals},
    {"Log", op_log, reals},
    {"Erf", op_erf, reals},
    {"Sin", op_sin, reals},
    {"Cos", op_cos, reals},
    {"Floor", op_floor, reals},
    {"Ceil", op_ceil, reals},
    {"Round", op_round, reals},
    {"IsNaN", op_is_nan, reals},
    {"IsInf", op_is_inf, reals},
    {"Sigmoid", op_sigmoid, reals},
    {"Tanh", op_tanh, reals},
    {"Softplus", op_softplus, reals},
    {"Swish", op_swish, reals},
    {"Gelu", op_gelu, reals},
    {"ai.tenon.GeluSlope", op_gelu_slope, DType::float32},
    {"Elu", op_elu, reals},
    {"LeakyRelu", op_leaky_relu, reals},
    {"PRelu", op_prelu, reals},
    {"HardSigmoid", op_hard_sigmoid, reals},
    {"HardSwish", op_hard_swish, reals},
};

Formula read_formula(const Prepare& p, int op) {
  Formula formula{.op = op,
                  .output_type = static_cast<int>(p.output(0).dtype()),
                  .alpha = p.attribute_or("alpha", 0.0),
                  .beta = p.attribute_or("beta", 0.0)};
  for (int i = 0; i < p.input_count(); ++i) formula.input_types[i] = static_cast<int>(p.input(i).dtype());
  if (p.has_attribute("approximate")) formula.alpha = p.attribute<std::string_view>("approximate") == "tanh" ? 1 : 0;
  if (op == op_is_inf) {
    formula.alpha = p.attribute<bool>("detect_negative") ? 1 : 0;
    formula.beta = p.attribute<bool>("detect_positive") ? 1 : 0;
  }
  return formula;
}

Run prepare_elementwise(Prepare& p, int op) {
  const Shape shape = p.output(0).shape();
  const auto strides = [&](int i) {
    const bool varies = p.input(i) && p.input(i).count() > 1;
    return broadcast_strides(varies ? p.input(i).shape() : Shape(), shape);
  };
  for (int i = 0; i < p.input_count(); ++i) {
    if (p.input(i).dtype() == p.output(0).dtype() && p.input(i).count() == shape.product()) p.may_overwrite(0, i);
  }
  const Layout layout = make_layout(shape, {strides(0), strides(1), strides(2)});
  const Kernel kernel(p, "elementwise", computed_as(p.input(p.input_count() - 1).dtype()));
  return [=, formula = read_formula(p, op)](Call& call) {
    kernel.items(layout.count, {layout, formula, call.input(0), call.input(1), call.input(2), call.output(0)});
  };
}

/// The kernel reaches the 16-bit floats through float32, which would round wider types twice.
bool casts_exactly(const Node& node) {
  const auto to = node.attribute<DType>("to");
  const DType from = node.input(0).dtype();
  return convertible_types.contains(to) && (!halves.contains(to) || from == DType::float32 || bits_of(from) <= 16);
}

Run prepare_dropout(Prepare& p) {
  return [kernel = Kernel(p, "dropout", p.input(0).dtype())](Call& call) {
    const bool training = call.input(2) && call.input(2).scalar<bool>();
    const double ratio = !training ? 0 : call.input(1) ? call.input(1).scalar<double>() : 0.5;
    require(ratio >= 0 && ratio < 1, "ratio is ", ratio, ", but must be in [0, 1)");
    const auto seed = bit_cast<int64_t>(static_cast<double>(call.attribute_or<int64_t>("seed", 0)));
    const auto threshold = static_cast<uint64_t>(ratio * 0x1p64);
    const int64_t count = call.input(0).count();
    kernel.items(count, {count, call.random_key(), seed, threshold, 1 / (1 - ratio), call.input(0), call.output(0),
                         call.output(1)});
  };
}

}  // namespace

TENON_OPS(pack) {
  pack.relies_on("math");
  for (const Entry& entry : entries) {
    add_kernel(pack, entry.op_type, entry.types, [op = entry.op](Prepare& p) { return prepare_elementwise(p, op); });
  }
  add_kernel(
      pack, "Cast", convertible_types, [](Prepare& p) { return prepare_elementwise(p, op_cast); }, {}, casts_exactly);
  add_kernel(pack, "Dropout", reals, prepare_dropout, {1, 2});
}

}  // namespace tenon::gpu
