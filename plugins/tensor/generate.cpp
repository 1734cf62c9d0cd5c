// Constants, and tensors that are computed from their positions.
#include <cmath>

#include "plugins/common/index_arithmetic.hpp"
#include "tenon/pack.hpp"

namespace tenon {
namespace {

Values expand_constant(Rule& r) {
  Values given;
  for (const char* name : {"value", "sparse_value"}) {
    if (r.has_attribute(name)) given.push_back(constant(r.attribute<TensorView>(name)));
  }
  if (r.has_attribute("value_float")) given.push_back(scalar(DType::float32, r.attribute<double>("value_float")));
  if (r.has_attribute("value_floats")) {
    const auto items = r.attribute<Floats>("value_floats");
    given.push_back(constant(DType::float32, {static_cast<int64_t>(items.size())}, items));
  }
  if (r.has_attribute("value_int"))
    given.push_back(constant(DType::int64, {}, Ints{r.attribute<int64_t>("value_int")}));
  if (r.has_attribute("value_ints")) given.push_back(ints(r.attribute<Ints>("value_ints")));
  if (r.has_attribute("value_string"))
    given.push_back(constant(Handle::strings({}, Strings{r.attribute<std::string>("value_string")})));
  if (r.has_attribute("value_strings")) {
    const auto items = r.attribute<Strings>("value_strings");
    given.push_back(constant(Handle::strings({std::ssize(items)}, items)));
  }
  require(given.size() == 1, "exactly one attribute must give the value, but ", given.size(), " do");
  return given;
}

Values expand_constant_of_shape(Rule& r) {
  if (!r.has_attribute("value")) return expand(scalar(DType::float32, 0), r.input(0));
  const auto value = r.attribute<TensorView>("value");
  require(value.count() == 1, "value must have one element, but has the shape ", value.dims());
  return expand(as_scalar(constant(value)), r.input(0));
}

/// ceil((limit - start) / delta), without overflow.
Dim range_count(int64_t start, int64_t limit, int64_t delta) {
  if (delta > 0 ? limit <= start : limit >= start) return 0;
  const uint64_t span = static_cast<uint64_t>(std::max(start, limit)) - static_cast<uint64_t>(std::min(start, limit));
  const uint64_t step = delta > 0 ? delta : 0 - static_cast<uint64_t>(delta);
  return static_cast<int64_t>(std::min<uint64_t>((span - 1) / step + 1, INT64_MAX));
}

void infer_range(Infer& c) {
  c.set(0, {Dim()});
  const auto delta = c.value(2).scalar<double>();
  require(delta != 0, "delta is 0");
  if (floats.contains(c.input(0).dtype())) {
    const double count = std::ceil((c.value(1).scalar<double>() - c.value(0).scalar<double>()) / delta);
    require(count < 0x1p62, "the range would have ", count, " elements");
    return c.set(0, {static_cast<int64_t>(std::max(count, 0.0))});
  }
  const auto start = c.value(0).scalar<int64_t>();
  if (start == 0 && delta == 1 && !c.has_value(1) && c.input(1).count() == 1) c.set(0, c.sizes(1));
  c.set(0, {range_count(start, c.value(1).scalar<int64_t>(), c.value(2).scalar<int64_t>())});
}

void range_gradient(Gradient& g) {
  const Value dy = g.output_grad(0);
  g.set(0, sum_like(dy, g.input(0)));
  g.zero(1);
  g.set(2, sum_like(dy * cast(iota(shape_of(dy)), dy.dtype()), g.input(2)));
}

template <class T>
void run_range(Call& call) {
  using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;  // i * delta alone may overflow T
  const auto start = static_cast<Wide>(*call.in<T>(0));
  const auto delta = static_cast<Wide>(*call.in<T>(2));
  T* y = call.out<T>(0);
  const int64_t count = call.output(0).count();
  for (int64_t i = 0; i < count; ++i) y[i] = static_cast<T>(start + static_cast<Wide>(i) * delta);
}

/// For the matrices in the last two axes: each element's column minus its row.
Value diagonal_numbers(Value x) { return iota(axis_size(x, -1)) - along_axis(iota(axis_size(x, -2)), 1); }

Values expand_eye_like(Rule& r) {
  const Value x = r.input(0);
  if (x.has_rank()) require(x.rank() == 2, "the input has the shape ", x.dims(), ", but rank 2 is expected");
  return cast(equal(diagonal_numbers(x), ints({r.attribute<int64_t>("k")})), r.attribute_or("dtype", x.dtype()));
}

Values expand_trilu(Rule& r) {
  const Value x = r.input(0);
  if (x.has_rank()) require(x.rank() >= 2, "the input has the shape ", x.dims(), ", but needs two axes");
  const Value k = r.input(1) ? as_scalar(r.input(1)) : scalar(DType::int64, 0);
  return where(r.attribute<bool>("upper") ? diagonal_numbers(x) >= k : diagonal_numbers(x) <= k, x, 0.0);
}

Values expand_one_hot(Rule& r) {
  const Value indices = cast(r.input(0), DType::int64);
  const Value depth = as_scalar(cast(r.input(1), DType::int64));
  const Value values = reshape(r.input(2), ints({2}));
  if (depth.constant()) require(depth.constant().scalar<int64_t>() > 0, "depth must be positive");
  const auto axis = r.attribute<int>("axis");
  const Value hot = unsqueeze(where(indices < 0, indices + depth, indices), {axis});
  const Value classes = along_axis(iota(depth), axis < 0 ? -axis - 1 : indices.rank() - axis);
  return where(equal(hot, classes), slice(values, 0, 1, 2), slice(values, 0, 0, 1));
}

}  // namespace

TENON_OPS(pack) {
  pack.op("Constant", 1)
      .role("constant")
      .doc("The value that one of its attributes gives.")
      .output("output", any_or_string)
      .optional<TensorView>("value")
      .optional<TensorView>("sparse_value")
      .optional<float>("value_float")
      .optional<Floats>("value_floats")
      .optional<int64_t>("value_int")
      .optional<Ints>("value_ints")
      .optional<std::string>("value_string")
      .optional<Strings>("value_strings")
      .expansion(expand_constant)
      .example("<value_floats = [1.0, 2.0]>");

  pack.op("ConstantOfShape", 9)
      .doc("A tensor of the given shape that is filled with one value, by default the float 0.")
      .input("input", DType::int64)
      .output("output", any_type)
      .optional<TensorView>("value")
      .expansion(expand_constant_of_shape);

  pack.op("ai.tenon", "ZerosLike", 1)
      .doc("Zeros of the input's type and shape.")
      .input("like", "T", param::shape_only)
      .output("zeros", "T")
      .type("T", numbers | DType::boolean)
      .role("zeros_like")
      .expansion([](Rule& r) -> Values { return zeros_like(r.input(0)); });

  pack.op("Range", 11)
      .doc("start, start + delta, ... before limit.")
      .input("start", "T", param::setting)
      .input("limit", "T", param::setting)
      .input("delta", "T", param::setting)
      .output("output", "T")
      .type("T", floats | DType::int16 | index_types)
      .attribute("stash_type", DType::float32)  // each element is computed in float64, whatever this says
      .shape(infer_range)
      .gradient(range_gradient)
      .kernel<float, double, int16_t, int32_t, int64_t>([](Call& call, auto zero) { run_range<decltype(zero)>(call); })
      .example("[] in 0.1..0.2, []{5}, [] in 1.05..1.1");

  pack.op("EyeLike", 9)
      .doc("A matrix of the input's shape, with ones on diagonal k and zeros elsewhere.")
      .input("input", any_or_string, param::shape_only)
      .output("output", numbers | DType::boolean)
      .optional<DType>("dtype")
      .attribute("k", 0)
      .expansion(expand_eye_like);

  pack.op("Trilu", 14)
      .doc("Keeps what lies on diagonal k and above it (or below it), and zeroes the rest.")
      .input("input", "T")
      .input("k", DType::int64, param::optional)
      .output("output", "T")
      .type("T", numbers | DType::boolean)
      .attribute("upper", 1)
      .expansion(expand_trilu);

  pack.op("OneHot", 9)
      .doc("Adds an axis that holds values[1] at each index and values[0] elsewhere.")
      .input("indices", numbers, param::setting)
      .input("depth", numbers, param::setting)
      .input("values", "T", param::setting)
      .output("output", "T")
      .type("T", any_or_string)
      .attribute("axis", -1)
      .expansion(expand_one_hot)
      .example("int64[2, 3] in 0..3, int64[]{4}, [2]");
}

}  // namespace tenon
