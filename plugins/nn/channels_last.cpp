// Keeps a stack of convolutions channels-last. An op that reads an image which was just transposed to channels-first
// is moved before that Transpose, which so sinks until it cancels with the next layer's.
#include <numeric>

#include "plugins/common/images.hpp"
#include "plugins/common/patterns.hpp"

namespace tenon {
namespace {

constexpr const char* elementwise_ops[] = {
    "Abs",         "Add",       "Cast",      "Clip",     "Div",         "Elu",
    "Equal",       "Erf",       "Exp",       "Gelu",     "Greater",     "GreaterOrEqual",
    "HardSigmoid", "HardSwish", "LeakyRelu", "Less",     "LessOrEqual", "Log",
    "Max",         "Min",       "Mul",       "Neg",      "Pow",         "PRelu",
    "Reciprocal",  "Relu",      "Sigmoid",   "Softplus", "Sqrt",        "Sub",
    "Swish",       "Tanh",      "Where"};

/// The channels-last image of which x is the channels-first form, if it is one.
Value channels_last_source(Value x) {
  const Node node = x.producer("Transpose");
  if (!node || !x.has_rank() || x.rank() < 3) return {};
  return node.attribute_or("perm", Ints()) == channels_first_order(x.rank()) ? node.input(0) : Value();
}

/// Where an axis of a channels-first image lies in the channels-last one.
int64_t moved_axis(int64_t axis, int rank) { return channels_first_order(rank)[normalize_axis(axis, rank)]; }

Ints moved_axes(Ints axes, int rank) {
  for (int64_t& axis : axes) axis = moved_axis(axis, rank);
  return axes;
}

/// An operand that broadcasts against images of that rank, in channels-last form. False if that would take a copy.
Value channels_last_operand(Value x, int rank) {
  if (!x.has_rank() || x.rank() > rank) return {};
  if (x.rank() == rank && channels_last_source(x)) return channels_last_source(x);
  for (const Node& reader : x.consumers()) {
    // At rank 3 both orders are the same, and the op would be moved back through that Transpose.
    if (rank > 3 && reader.is("Transpose") && reader.attribute_or("perm", Ints()) == channels_last_order(rank))
      return reader.output(0);
  }
  const Dims dims = Dims::filled(rank - x.rank(), 1).append(x.dims());
  if (dims.product() == 1) return x;
  if (!x.constant() && dims.product(2) != 1) return {};
  Ints added(rank - x.rank());
  std::iota(added.begin(), added.end(), 0);
  return to_channels_last(added.empty() ? x : unsqueeze(x, added), rank);
}

Values sink_through_elementwise(Rule& r) {
  if (!r.output(0).has_rank()) return {};
  const int rank = r.output(0).rank();
  Values inputs = r.inputs();
  // At rank 3, a per-channel operand that this rule has transposed must not pass for an image.
  const auto is_image = [&](Value x) {
    return channels_last_source(x) && x.rank() == rank && (rank > 3 || x.dim(1) != 1);
  };
  if (std::none_of(inputs.begin(), inputs.end(), is_image)) return {};
  for (Value& x : inputs) {
    if (x && !(x = channels_last_operand(x, rank))) return {};
  }
  return to_channels_first(emit(r.op_type(), inputs, r.attributes()), rank);
}

/// For Concat, whose inputs are all images, and Split.
Values sink_through_axis(Rule& r) {
  Values inputs = r.inputs();
  for (int i = 0; i < (r.is("Concat") ? r.input_count() : 1); ++i) {
    if (!(inputs[i] = channels_last_source(inputs[i]))) return {};
  }
  const int rank = r.input(0).rank();
  Attributes attributes = r.attributes({"axis"});
  attributes.emplace_back("axis", moved_axis(r.attribute<int64_t>("axis"), rank));
  Values results = emit(r.output_count(), r.op_type(), inputs, attributes);
  for (Value& y : results) y = to_channels_first(y, rank);
  return results;
}

/// For Slice and Pad, which list their axes in input 3.
Values sink_through_axes(Rule& r) {
  Values inputs = r.inputs();
  inputs.resize(std::max(r.input_count(), 4));
  inputs[0] = channels_last_source(inputs[0]);
  if (!inputs[0] || (inputs[3] ? !inputs[3].constant() : r.is("Slice"))) return {};
  const int rank = r.input(0).rank();
  const Ints axes = inputs[3] ? moved_axes(inputs[3].constant().ints(), rank) : channels_first_order(rank);
  inputs[3] = cast(ints(axes), inputs[1].dtype());
  return to_channels_first(emit(r.op_type(), inputs, r.attributes()), rank);
}

/// With one scale for the whole tensor.
Values sink_through_quantization(Rule& r) {
  const bool is_per_tensor = r.input(1).has_rank() && r.input(1).rank() == 0;
  return is_per_tensor ? sink_through_elementwise(r) : Values();
}

Values sink_through_resize(Rule& r) {
  Values inputs = r.inputs();
  inputs[0] = channels_last_source(inputs[0]);
  if (!inputs[0]) return {};
  const int rank = r.input(0).rank();
  Attributes attributes = r.attributes({"axes"});
  attributes.emplace_back(
      "axes", r.has_attribute("axes") ? moved_axes(r.attribute<Ints>("axes"), rank) : channels_first_order(rank));
  return to_channels_first(emit("Resize", inputs, attributes), rank);
}

Values sink_through_reduction(Rule& r) {
  const Value image = channels_last_source(r.input(0));
  if (!image || !r.input(1).constant() || r.input(1).count() == 0) return {};
  const int rank = r.input(0).rank();
  const Ints axes = r.input(1).constant().ints();
  const Value y = to_channels_first(reduce(r.op_type(), image, moved_axes(axes, rank), true), rank);
  return r.attribute<bool>("keepdims") ? y : squeeze(y, axes);
}

}  // namespace

TENON_OPS(pack) {
  // Before differentiation, so that the backward pass is channels-last too; and after it, for the sums of gradients.
  for (const Stage stage : {Stage::recognize, Stage::simplify}) {
    const auto add = [&](const char* op, Values (*rule)(Rule&)) {
      pack.rewrite("keep channels last", op, stage, rule);
    };
    for (const char* op : elementwise_ops) add(op, sink_through_elementwise);
    for (const char* op : {"Concat", "Split"}) add(op, sink_through_axis);
    for (const char* op : {"Slice", "Pad"}) add(op, sink_through_axes);
    for (const char* op : {"ReduceMean", "ReduceSum", "ReduceMax"}) add(op, sink_through_reduction);
    for (const char* op : {"QuantizeLinear", "DequantizeLinear"}) add(op, sink_through_quantization);
    add("Resize", sink_through_resize);
  }
}

}  // namespace tenon
