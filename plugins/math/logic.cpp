// Comparisons, logic, bit operations and selection.
#include <cmath>
#include <limits>
#include <utility>

#include "plugins/math/elementwise.hpp"

namespace tenon {
namespace {

template <class F>
Loops ordered_loops(F formula) {
  return loops<2, float, double>(formula) + integer_loops<2>(formula);
}

void define_comparisons(const Pack& pack) {
  const BinarySignature ordering{.types = numbers, .compares = true};
  const auto equals = [](auto a, auto b) { return a == b; };
  binary(pack, "Equal", 7, "A == B", {.types = numbers | DType::boolean | DType::string, .compares = true},
         ordered_loops(equals) + loops<2, bool>(equals));
  binary(pack, "Less", 7, "A < B", ordering, ordered_loops([](auto a, auto b) { return a < b; }));
  binary(pack, "Greater", 7, "A > B", ordering, ordered_loops([](auto a, auto b) { return a > b; }));
  binary(pack, "LessOrEqual", 12, "A <= B", ordering, ordered_loops([](auto a, auto b) { return a <= b; }));
  binary(pack, "GreaterOrEqual", 12, "A >= B", ordering, ordered_loops([](auto a, auto b) { return a >= b; }));
}

/// A test of each float. Those of 8 bits are tested as float32.
template <class F>
Op float_test(const Pack& pack, const char* name, int since, Parameters (*parameters)(const AttributeReader&),
              F formula) {
  return elementwise(pack, name, since, with_parameters(parameters, loops<1, float, double>(formula)))
      .type("T1", floats | DType::float8e4m3fn | DType::float8e4m3fnuz | DType::float8e5m2 | DType::float8e5m2fnuz)
      .input("X", "T1")
      .output("Y", DType::boolean)
      .simplify([name](Rule& r) -> Values {
        if (floats.contains(r.input(0).dtype())) return {};
        return emit(name, {cast(r.input(0), DType::float32)}, r.attributes());
      });
}

/// The values that IsInf looks for. Nothing equals NaN.
Parameters read_infinities(const AttributeReader& node) {
  using Limits = std::numeric_limits<double>;
  return {node.attribute<bool>("detect_negative") ? -Limits::infinity() : Limits::quiet_NaN(),
          node.attribute<bool>("detect_positive") ? Limits::infinity() : Limits::quiet_NaN()};
}

Parameters read_direction(const AttributeReader& node) {
  const auto direction = node.attribute<std::string_view>("direction");
  require(direction == "LEFT" || direction == "RIGHT", "direction is '", direction, "', but LEFT or RIGHT is expected");
  return {direction == "LEFT" ? 1.0 : 0.0};
}

template <class F>
void define_bit_operation(const Pack& pack, const char* logical, const char* logical_doc, const char* bitwise,
                          const char* bitwise_doc, F formula) {
  binary(pack, logical, 7, logical_doc, {DType::boolean}, loops<2, bool>(formula));
  binary(pack, bitwise, 18, bitwise_doc, {integers}, wrapping_loops<2>(formula));
}

void define_bit_operations(const Pack& pack) {
  define_bit_operation(pack, "And", "Whether both are true.", "BitwiseAnd", "The bits that are set in both.",
                       []<class T>(T a, T b) -> T { return a & b; });
  define_bit_operation(pack, "Or", "Whether either is true.", "BitwiseOr", "The bits that are set in either.",
                       []<class T>(T a, T b) -> T { return a | b; });
  define_bit_operation(pack, "Xor", "Whether exactly one is true.", "BitwiseXor",
                       "The bits that are set in exactly one.", []<class T>(T a, T b) -> T { return a ^ b; });
  unary(pack, "Not", 1, x_to_y, DType::boolean, loops<1, bool>([](uint8_t x) { return x == 0; }))
      .doc("Whether X is false.");
  unary(pack, "BitwiseNot", 18, x_to_y, integers, wrapping_loops<1>([](auto x) { return ~x; })).doc("Flips every bit.");

  const auto shift = []<class T>(T x, T by, Parameters p) -> T {
    const bool left = p.alpha != 0;
    if (static_cast<uint64_t>(by) >= 8 * sizeof(T)) return !left && std::cmp_less(x, 0) ? T(-1) : T(0);
    return left ? x << by : x >> by;
  };
  elementwise(pack, "BitShift", 11,
              with_parameters(read_direction, loops<2, uint8_t, uint16_t, uint32_t, uint64_t, int32_t, int64_t>(shift)))
      .doc("Shifts X by Y bits; those that leave are lost, and a negative X stays so to the right.")
      .type("T", integers)
      .input("X", "T")
      .input("Y", "T")
      .output("Z", "T")
      .required<std::string>("direction")
      .example(R"([2, 19] in 0..99, [2, 19] in 0..7 <direction = "LEFT">)");
}

/// Where's loop for all elements of the size of T.
template <class T>
Loops selection_loop() {
  TypeSet types;
  for (const DType dtype : any_or_string.members()) {
    if (size_of(dtype) == sizeof(T)) types = types | dtype;
  }
  const auto select = [](uint8_t condition, T x, T y) { return condition != 0 ? x : y; };
  return {{loop_of<3, T, bool>(select, types)}};
}

/// PyTorch's expand() replaces each -1 in a shape, with Where(Equal(shape, -1), 1, shape). A size is never -1, and the
/// shape itself tells Expand's rule which sizes it has.
Values drop_test_for_minus_one(Rule& r) {
  const Value shape = r.input(2);
  const Node test = r.input(0).producer("Equal");
  if (!test || test.input(0) != shape || !test.input(1).constant() || shape.dtype() != DType::int64) return {};
  const auto* sizes = static_cast<const int64_t*>(shape.abi()->data);  // partly known
  const auto fits = [&](Value other) {
    return other.has_rank() && (other.rank() == 0 || other.dims() == shape.dims());
  };
  if (sizes == nullptr || !fits(test.input(1)) || !fits(r.input(1))) return {};
  const bool are_sizes =
      std::all_of(sizes, sizes + shape.count(), [](Dim size) { return !size.known() || size.raw() >= 0; });
  return are_sizes && std::ranges::all_of(test.input(1).constant().ints(), [](int64_t n) { return n < 0; })
             ? Values(shape)
             : Values();
}

}  // namespace

TENON_OPS(pack) {
  define_comparisons(pack);
  define_bit_operations(pack);

  float_test(pack, "IsNaN", 9, nullptr, [](auto x) { return std::isnan(x); }).doc("Whether X is not a number.");
  float_test(pack, "IsInf", 10, read_infinities, [](auto x, Parameters p) { return x == p.alpha || x == p.beta; })
      .doc("Whether X is infinite, with one of the signs asked for.")
      .attribute("detect_negative", 1)
      .attribute("detect_positive", 1);

  elementwise(
      pack, "Where", 9,
      selection_loop<uint8_t>() + selection_loop<uint16_t>() + selection_loop<float>() + selection_loop<uint64_t>())
      .doc("X where the condition holds, and elsewhere Y.")
      .type("T", any_or_string)
      .input("condition", DType::boolean)
      .input("X", "T", param::broadcasts)
      .input("Y", "T", param::broadcasts)
      .output("output", "T")
      .simplify(drop_test_for_minus_one)
      .gradient([](Gradient& g) {
        g.set(1, where(g.input(0), g.output_grad(0), 0));
        g.set(2, where(g.input(0), 0, g.output_grad(0)));
      });
}

}  // namespace tenon
