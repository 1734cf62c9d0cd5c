// Keeps activations in bytes between the products: arithmetic, pooling and movement that stand between a
// DequantizeLinear and a QuantizeLinear work on the codes.
#include <algorithm>
#include <numeric>

#include "plugins/common/patterns.hpp"
#include "plugins/common/thread_work.hpp"
#include "plugins/quantized/integers/layer_kernels.hpp"
#include "plugins/quantized/quantization.hpp"

namespace tenon {
namespace {

/// In the order of ByteOperation, and of BytePoolKind.
const std::initializer_list<const char*> operation_names = {"Add", "Sub", "Mul"};
const std::initializer_list<const char*> pool_names = {"maximum", "average", "average_with_padding"};

template <class Enum>
Enum chosen(const AttributeReader& node, const char* name, std::initializer_list<const char*> names) {
  return static_cast<Enum>(std::ranges::find(names, node.attribute<std::string_view>(name)) - names.begin());
}

Run prepare_arithmetic(Prepare& p) {
  const Shape shape = p.output(0).shape();
  const Walk<3> walk(shape, {broadcast_strides(p.input(0).shape(), shape), broadcast_strides(p.input(1).shape(), shape),
                             row_major(shape)});
  const auto operation = chosen<ByteOperation>(p, "operation", operation_names);
  const std::array quantizations{read_quantization(p, "a_quantization"), read_quantization(p, "b_quantization"),
                                 read_quantization(p, "y_quantization")};
  for (const int i : {0, 1}) {
    if (p.input(i).dtype() == p.output(0).dtype() && p.input(i).shape() == shape) p.may_overwrite(0, i);
  }
  return [=](Call& call) {
    const Bytes operands[] = {Bytes(call.input(0)), Bytes(call.input(1))};
    auto* y = call.output(0).raw<uint8_t>();
    parallel_for(walk.count(), min_thread_elements, [&](int64_t begin, int64_t end) {
      walk.runs(begin, end, [&](const Walk<3>::Offsets& at, int64_t length) {
        const auto run_of = [&](int i) {
          ByteRun run{operands[i], walk.inner_stride(i), quantizations[i]};
          run.codes.data += at[i];
          return run;
        };
        combine_bytes(operation, run_of(0), run_of(1), length, quantizations[2], y + at[2]);
      });
    });
  };
}

/// Without kernel_shape, the window is the whole image.
Dims pool_kernel(const Signature& s) {
  return s.has_attribute("kernel_shape") ? s.attribute<Ints>("kernel_shape") : spatial_dims(s.input(0));
}

void infer_byte_pool(Infer& c) {
  const TypeView x = c.input(0);
  c.set_dtype(0, x.dtype());
  if (chosen<BytePoolKind>(c, "kind", pool_names) != BytePoolKind::maximum) set_quantized_output(c);
  const Dims positions = window_positions(c, spatial_dims(x), pool_kernel(c));
  const Dims image = c.has_attribute("kernel_shape") ? positions : Dims::filled(positions.size(), 1);
  c.set(0, Dims{x.dim(0)}.append(image).append({x.dim(-1)}));
}

Run prepare_byte_pool(Prepare& p) {
  const TypeView x = p.input(0);
  BytePool pool{make_window(p, x.size(0), spatial_dims(x), pool_kernel(p)), x.size(-1),
                chosen<BytePoolKind>(p, "kind", pool_names)};
  if (pool.kind != BytePoolKind::maximum) {
    pool.x_quantization = read_quantization(p, "x_quantization");
    pool.y_quantization = read_quantization(p, "y_quantization");
  }
  return [pool](Call& call) {
    const Window& window = pool.window;
    parallel_for(window.images() * window.output_pixels(), ceil_div(min_thread_elements, window.taps() * pool.channels),
                 [&](int64_t begin, int64_t end) {
                   pool_bytes(pool, {begin, end}, Bytes(call.input(0)), call.output(0).raw<uint8_t>());
                 });
  };
}

/// Bytes, and what they stand for.
struct Codes {
  /// Of a value that a DequantizeLinear gives.
  static std::optional<Codes> of(Value x) {
    const Node node = x.producer("DequantizeLinear");
    const std::optional<Quantization> quantization = fixed_quantization(node);
    return quantization ? std::optional(Codes{node.input(0), *quantization}) : std::nullopt;
  }

  Value bytes;
  Quantization quantization;
};

Value combined(std::string_view operation, const Codes& a, const Codes& b, const Quantizer& quantizer) {
  Attributes attributes = quantizer.attributes();
  attributes.insert(attributes.end(), {{"operation", operation},
                                       {"a_quantization", to_numbers(a.quantization)},
                                       {"b_quantization", to_numbers(b.quantization)}});
  return emit("ai.tenon.QuantizedArithmetic", {a.bytes, b.bytes}, attributes);
}

/// For QuantizeLinear(DequantizeLinear(x)).
Values requantize(Rule& r) {
  const std::optional<Quantizer> quantizer = Quantizer::of(r);
  const std::optional<Codes> x = quantizer ? Codes::of(quantizer->x) : std::nullopt;
  if (!x) return {};
  if (x->quantization == quantizer->quantization && x->bytes.dtype() == quantizer->dtype) return x->bytes;
  return combined("Add", *x, {scalar(DType::uint8, 0), {}}, *quantizer);
}

Values combine_codes(Rule& r) {
  const std::optional<Quantizer> quantizer = Quantizer::of(r);
  const Node node = quantizer && quantizer->x.used_once() ? quantizer->x.producer() : Node();
  if (std::ranges::none_of(operation_names, [&](const char* op) { return node.is(op); })) return {};
  const std::optional<Codes> a = Codes::of(node.input(0));
  const std::optional<Codes> b = Codes::of(node.input(1));
  return a && b ? Values(combined(node.op_type(), *a, *b, *quantizer)) : Values();
}

/// Whether a ReduceMean takes the whole of channels-last images, and keeps their axes.
bool averages_images(const Node& mean) {
  if (!mean.is("ReduceMean") || !mean.attribute<bool>("keepdims") || !mean.input(1).constant()) return false;
  if (!mean.input(0).has_rank() || mean.input(0).rank() < 3) return false;
  Ints axes = mean.input(1).constant().ints();
  for (int64_t& axis : axes) axis = normalize_axis(axis, mean.input(0).rank());
  Ints spatial(mean.input(0).rank() - 2);
  std::iota(spatial.begin(), spatial.end(), 1);
  return std::ranges::is_permutation(axes, spatial);
}

Values average_codes(Rule& r) {
  const std::optional<Quantizer> quantizer = Quantizer::of(r);
  const Node node = quantizer && quantizer->x.used_once() ? quantizer->x.producer() : Node();
  const bool has_window = node.is("ai.tenon.ChannelsLastAveragePool") && !node.attribute<bool>("sums");
  const std::optional<Codes> x = has_window || averages_images(node) ? Codes::of(node.input(0)) : std::nullopt;
  if (!x) return {};
  Attributes attributes = has_window ? node.attributes({"count_include_pad", "sums"}) : Attributes();
  attributes.emplace_back("kind",
                          has_window && node.attribute<bool>("count_include_pad") ? "average_with_padding" : "average");
  attributes.emplace_back("x_quantization", to_numbers(x->quantization));
  for (const Attribute& attribute : quantizer->attributes()) attributes.push_back(attribute);
  return emit("ai.tenon.QuantizedPool", {x->bytes}, attributes);
}

/// A Cast and a DequantizeLinear keep the order of the codes, so the maxima can be taken first.
Values take_maxima_first(Rule& r) {
  const Node conversion = r.input(0).producer();
  const bool casts = conversion.is("Cast") && byte_types.contains(conversion.input(0).dtype());
  if (!casts && !Codes::of(r.input(0))) return {};
  Values inputs = conversion.inputs();
  inputs[0] = emit("ai.tenon.QuantizedPool", {inputs[0]}, r.attributes());
  return emit(conversion.op_type(), inputs, conversion.attributes());
}

Values skip_casts_of_codes(Rule& r) {
  const Node widening = r.input(0).producer("Cast");
  const bool returns = widening && widening.input(0).dtype() == r.output(0).dtype();
  return returns && byte_types.contains(r.output(0).dtype()) ? Values(widening.input(0)) : Values();
}

/// The ops that only move the elements of their first input, or of all.
constexpr const char* moving_ops[] = {"Reshape",   "Flatten", "Squeeze", "Unsqueeze",
                                      "Transpose", "Slice",   "Expand",  "Concat"};

bool only_moves(const Node& node) {
  return std::ranges::any_of(moving_ops, [&](const char* op) { return node.is(op); });
}

/// Whether x has only moved since it was dequantized.
bool was_dequantized(Value x) {
  while (x.used_once() && only_moves(x.producer())) x = x.producer().input(0);
  return static_cast<bool>(byte_dequantizer(x));
}

Values quantize_before_moving(Rule& r) {
  const Node move = r.input(0).producer();
  if (!fixed_quantization(r) || !only_moves(move) || !was_dequantized(r.input(0))) return {};
  Values inputs = move.inputs();
  for (int i = 0; i < (move.is("Concat") ? move.input_count() : 1); ++i)
    inputs[i] = emit("QuantizeLinear", {inputs[i], r.input(1), r.input(2)}, r.attributes());
  return emit(move.op_type(), inputs, move.attributes());
}

/// Bytes are cheaper to transpose, and the Transpose may then cancel with a convolution's.
Values quantize_before_transposing(Rule& r) {
  const Node reordering = r.input(0).producer("Transpose");
  if (!reordering) return {};
  Values results = emit(3, "DynamicQuantizeLinear", {reordering.input(0)});
  results[0] = emit("Transpose", {results[0]}, reordering.attributes());
  return results;
}

/// Other rewrites know a scale for the whole tensor by its rank of 0.
Values make_parameters_scalar(Rule& r) {
  if (!is_per_tensor(r.input(1)) || r.input(1).rank() == 0) return {};
  return emit(r.op_type(), {r.input(0), as_scalar(r.input(1)), r.input(2) ? as_scalar(r.input(2)) : Value()},
              r.attributes({"block_size"}));
}

}  // namespace

TENON_OPS(pack) {
  with_quantized_output(pack.op("ai.tenon", "QuantizedArithmetic", 1))
      .doc("Adds, subtracts or multiplies the numbers that two tensors of bytes stand for, and quantizes the result.")
      .input("A", byte_types)
      .input("B", byte_types)
      .output("Y", byte_types)
      .choice("operation", operation_names)
      .required<Floats>("a_quantization")
      .required<Floats>("b_quantization")
      .shape([](Infer& c) {
        set_quantized_output(c);
        broadcast_inputs(c);
      })
      .kernel(byte_types, prepare_arithmetic)
      .example(
          "uint8[3, 19] in 0..255, int8[19] in -99..99 <a_quantization = [0.5, 3.0, 0.0, 255.0], "
          "b_quantization = [0.25, 0.0, -128.0, 127.0], y_quantization = [1.0, 9.0, 0.0, 255.0], output_dtype = 2>")
      .example(
          "(uint8[3, 19] x) => (uint8[19, 6] y) <float[1] s = {0.5}, float t = {0.25}> { a = DequantizeLinear(x, s)  "
          "b = Add(a, a)  q = QuantizeLinear(b, s)  d = DequantizeLinear(q, s)  c = Concat <axis = 0> (d, a)  "
          "m = Transpose(c)  y = QuantizeLinear(m, t) }")
      .example("(float[3, 19] x) => (uint8[19, 3] y) { t = Transpose(x)  y, s, z = DynamicQuantizeLinear(t) }");

  with_quantized_output(with_window(pack.op("ai.tenon", "QuantizedPool", 1)))
      .doc("MaxPool or AveragePool of the bytes X [N, ..., C]; without kernel_shape, over whole images.")
      .input("X", byte_types)
      .output("Y", byte_types)
      .attribute("ceil_mode", 0)
      .choice("kind", pool_names)
      .optional<Floats>("x_quantization")
      .shape(infer_byte_pool)
      .kernel(byte_types, prepare_byte_pool)
      .example("[2, 5, 6, 70] in 0..99 <kernel_shape = [3, 2], pads = [1, 0, 1, 1]>")
      .example(
          "(uint8[1, 3, 5, 5] x) => (uint8[1, 3, 3, 3] y) <float s = {0.5}> { m = MaxPool <kernel_shape = [2, 2]> (x)  "
          "d = DequantizeLinear(m, s)  a = AveragePool <kernel_shape = [2, 2]> (d)  y = QuantizeLinear(a, s) }");

  for (const char* op : {"QuantizeLinear", "DequantizeLinear"})
    pack.rewrite("scalar quantization", op, Stage::recognize, make_parameters_scalar);
  pack.rewrite("quantize before transposing", "DynamicQuantizeLinear", Stage::simplify, quantize_before_transposing);
  pack.rewrite("quantize before moving", "QuantizeLinear", Stage::fuse, quantize_before_moving);
  pack.rewrite("requantize", "QuantizeLinear", Stage::fuse, requantize);
  pack.rewrite("arithmetic on codes", "QuantizeLinear", Stage::fuse, combine_codes);
  pack.rewrite("averages of codes", "QuantizeLinear", Stage::fuse, average_codes);
  pack.rewrite("maxima of codes", "ai.tenon.ChannelsLastMaxPool", Stage::fuse, take_maxima_first);
  pack.rewrite("codes that stay codes", "ai.tenon.CastCodes", Stage::fuse, skip_casts_of_codes);
}

}  // namespace tenon
