// Graphcore's fused LSTM, which is ONNX's with its weights in another order.
#include "tenon/pack.hpp"

namespace tenon {
namespace {

void check_shape(Value x, const char* name, const Dims& expected) {
  require(!x || !x.has_rank() || !differs(x.dims(), expected), name, " has the shape ", x ? x.dims() : Dims(), ", but ",
          expected, " is expected");
}

/// From forget, input, candidate, output to ONNX's input, output, forget, candidate.
Value in_onnx_order(Value by_gate) { return emit("Gather", {by_gate, ints({1, 3, 0, 2})}); }

Values fused_lstm(Rule& node) {
  const Value x = node.input(0);
  const Value weights = node.input(1);
  const Value bias = node.input(2);
  const Value state = node.input(3);
  check_shape(x, "X", unknown_dims(3));
  check_shape(weights, "Weights", {4, Dim(), Dim()});
  const Dims x_dims = x.has_rank() ? x.dims() : unknown_dims(3);
  const Dim hidden = weights.has_rank() ? weights.dim(2) : Dim();
  check_shape(weights, "Weights", {4, x_dims[2] + hidden, hidden});
  check_shape(bias, "Bias", {4, hidden});
  check_shape(state, "InitState", {2, x_dims[1], hidden});

  // [1, 4 hidden, inputs + hidden]
  const Value joined = unsqueeze(emit("Flatten", {transpose(in_onnx_order(weights), {0, 2, 1})}, {{"axis", 2}}), {0});
  const Value hidden_size = shape_of(weights, 2);
  const Values w_and_r =
      emit(2, "Split", {joined, concat({shape_of(weights, 1, 2) - hidden_size, hidden_size})}, {{"axis", 2}});
  Value b;
  if (bias) {
    const Value flat = emit("Flatten", {in_onnx_order(bias)}, {{"axis", 0}});
    b = concat({flat, zeros_like(flat)}, 1);
  }
  const Value lengths = node.input(4) ? cast(node.input(4), DType::int32) : Value();
  const Value initial_h = state ? slice(state, 0, 0, 1) : Value();
  const Value initial_c = state ? slice(state, 0, 1, 2) : Value();
  Attributes attributes;
  if (hidden.known()) attributes.emplace_back("hidden_size", hidden.raw());

  const Values results = emit(3, "LSTM", {x, w_and_r[0], w_and_r[1], b, lengths, initial_h, initial_c}, attributes);
  const bool full_sequence = node.attribute<bool>("output_full_sequence");
  return {full_sequence ? squeeze(results[0], {1}) : squeeze(results[1], {0}), squeeze(results[2], {0})};
}

}  // namespace

TENON_OPS(pack) {
  pack.know_opset("ai.graphcore", 1);
  pack.op("ai.graphcore", "LSTM", 1)
      .doc(
          "An LSTM with one weight tensor [4, inputs + hidden, hidden]; the gates are forget, input, candidate, "
          "output.")
      .traits(trait::safe_in_bf16)
      .type("T", floats)
      .input("X", "T")
      .input("Weights", "T")
      .input("Bias", "T", param::optional)
      .input("InitState", "T", param::optional | param::setting)
      .input("SeqLengths", integers, param::optional)
      .output("Output", "T")
      .output("CellState", "T", param::optional)
      .attribute("output_full_sequence", 1)
      .expansion(fused_lstm)
      .example("[5, 3, 4], [4, 10, 6], [4, 6] -> 2");
}

}  // namespace tenon
