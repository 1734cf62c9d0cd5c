// Changing the element type.
#include "plugins/tensor/convert.hpp"
#include "plugins/tensor/text.hpp"

namespace tenon {
namespace {

void infer_cast(Infer& c) {
  const auto to = c.attribute<DType>("to");
  require(any_or_string.contains(to), "casting to ", to, " is not supported");
  c.set_dtype(0, to);
  like_input(c);
}

// The host gives a gradient its input's type.
void cast_gradient(Gradient& g) { g.set(0, g.output_grad(0)); }

Run prepare_cast(Prepare& p) {
  if (p.input(0).dtype() == DType::string) return parse_numbers;
  if (p.output(0).dtype() == DType::string) return print_numbers;
  using Exponent = Narrowing::Exponent;
  const auto mode = p.attribute<std::string_view>("round_mode");
  const Exponent exponent = mode == "up" ? Exponent::up : mode == "down" ? Exponent::down : Exponent::nearest;
  const Converter convert(p.input(0).dtype(), p.output(0).dtype(), {p.attribute<bool>("saturate"), exponent});
  return [convert](Call& call) { convert(call.input(0), call.output(0).raw()); };
}

Values drop_same_type(Rule& r) { return r.input(0).dtype() == r.attribute<DType>("to") ? r.inputs() : Values(); }

Values simplify_cast(Rule& r) {
  const DType from = r.input(0).dtype();
  const auto to = r.attribute<DType>("to");
  const DType number = from == DType::string ? to : from;
  if (from == to || (from != DType::string && to != DType::string) || printed_types.contains(number)) {
    return drop_same_type(r);
  }
  const bool is_whole = (integers | small_ints).contains(number) || from == DType::boolean;
  return emit("Cast", {cast(r.input(0), is_whole ? DType::int64 : DType::float32)}, r.attributes());
}

Values expand_cast_like(Rule& r) {
  Attributes attributes = r.attributes();
  attributes.emplace_back("to", r.input(1).dtype());
  return emit("Cast", {r.input(0)}, attributes);
}

void infer_bit_cast(Infer& c) {
  const DType from = c.input(0).dtype();
  const auto to = c.attribute<DType>("to");
  require(to != DType::string, "strings have no bits to read");
  require(bits_of(from) == bits_of(to), from, " has ", bits_of(from), " bits, but ", to, " has ", bits_of(to));
  infer_cast(c);
}

// A bool must hold 0 or 1, whatever the byte was.
Run prepare_bit_cast(Prepare& p) {
  if (p.output(0).dtype() != DType::boolean) return view_input(p);
  return
      [convert = Converter(DType::uint8, DType::boolean)](Call& call) { convert(call.input(0), call.output(0).raw()); };
}

Op with_rounding(const Op& op) { return op.attribute("saturate", 1).choice("round_mode", {"up", "down", "nearest"}); }

}  // namespace

TENON_OPS(pack) {
  with_rounding(pack.op("Cast", 6))
      .doc("Converts to another element type.")
      .input("input", "T1")
      .output("output", any_or_string)
      .type("T1", any_or_string)
      .required<DType>("to")
      .role("cast")
      .simplify(simplify_cast)
      .shape(infer_cast)
      .gradient(cast_gradient)
      .kernel(any_or_string, prepare_cast)
      .example("[2, 19] <to = 11>")
      .example("[2, 19] in 0..9 <to = 6>")
      .example("(float[3] x) => (float[3] y) { wide = Cast <to = 11> (x)  y = Cast <to = 1> (wide) }");

  with_rounding(pack.op("ai.tenon", "CastCodes", 1))
      .doc("Cast of quantized numbers that passed through a float type. Unlike Cast, it hands their gradient on.")
      .input("input", "T1")
      .output("output", any_type)
      .type("T1", floats)
      .required<DType>("to")
      .traits(trait::surrogate_gradient)
      .shape(infer_cast)
      .gradient(cast_gradient)
      .expansion([](Rule& r) { return emit("Cast", r.inputs(), r.attributes()); })
      .kernel(floats, prepare_cast)
      .example("[2, 19] in 0..9 <to = 6>");

  with_rounding(pack.op("CastLike", 15))
      .doc("Converts to the element type of another tensor.")
      .input("input", "T1")
      .input("target_type", "T2", param::shape_only)
      .output("output", "T2")
      .type("T1", any_or_string)
      .type("T2", any_or_string)
      .expansion(expand_cast_like);

  pack.op("BitCast", 26)
      .doc("Reads the same bits as another type of the same width.")
      .input("input", "T1")
      .output("output", any_type)
      .type("T1", any_type)
      .required<DType>("to")
      .simplify(drop_same_type)
      .shape(infer_bit_cast)
      .kernel(any_type, prepare_bit_cast)
      .example("float32[2, 3] <to = 6>");
}

}  // namespace tenon
