// Mixtures of experts. Each expert works only on the tokens that are routed to it.
#include <array>
#include <cmath>

#include "plugins/microsoft/schema.hpp"

namespace tenon {
namespace {

/// For each token, its experts and the weights of their results: both [tokens, k].
struct Routing {
  Value experts;
  Value weights;
};

Value picked(Value x, Value experts) { return emit("GatherElements", {x, experts}, {{"axis", 1}}); }

/// As in Phi-3.5: each choice gets its share of a softmax over the experts that are left and come close to it.
Value sparse_mixer_weights(Value logits, Value experts) {
  constexpr double jitter = 0.01;
  Values weights;
  for (int choice = 0; choice < 2; ++choice) {
    const Value expert = slice(experts, 1, choice, choice + 1);
    const Value best = picked(logits, expert);
    Value is_out = best - logits > emit("Max", {emit("Abs", {logits}), best}) * (2 * jitter);
    if (choice == 1) is_out = emit("Or", {is_out, equal(iota(axis_size(logits, 1)), slice(experts, 1, 0, 1))});
    weights.push_back(picked(emit("Softmax", {where(is_out, -INFINITY, logits)}), expert));
  }
  return concat(weights, 1);
}

/// The weights are `given`, or else the softmax of the router's logits.
Routing route(const Rule& r, Value given, bool normalizes) {
  const Value logits = widened(r.input(1));
  const int64_t k = positive_attribute(r, "k");
  const Value experts = emit(2, "TopK", {logits, ints({k})})[1];
  if (r.attribute<bool>("use_sparse_mixer")) {
    require(k == 2 && !given, "use_sparse_mixer needs k = 2, and no router_weights");
    return {experts, sparse_mixer_weights(logits, experts)};
  }
  const Value weights = picked(given ? widened(given) : emit("Softmax", {logits}), experts);
  return {experts, normalizes ? weights / reduce("ReduceSum", weights, {1}, true) : weights};
}

bool is_gated(const Rule& r) { return r.attribute<std::string_view>("activation_type").ends_with("glu"); }

/// The activation of x, times `up` if that is present.
Value activate_expert(const Rule& r, Value x, Value up) {
  const auto name = r.attribute<std::string_view>("activation_type");
  if (name == "swiglu") {
    const Value limit = scalar(x.dtype(), r.attribute_or<double>("swiglu_limit", INFINITY));
    const bool limits_last = r.attribute<bool>("swiglu_limit_after_activation");
    const Value gate = emit("Swish", {limits_last ? x : emit("Min", {x, limit})},
                            {{"alpha", r.attribute<double>("activation_alpha")}});
    return (limits_last ? emit("Min", {gate, limit}) : gate) *
           (emit("Clip", {up, -limit, limit}) + r.attribute<double>("activation_beta"));
  }
  if (name.starts_with("relu")) x = emit("Relu", {x});
  if (name == "relu2") x = x * x;
  if (name == "gelu" || name == "geglu") x = emit("Gelu", {x}, {{"approximate", "tanh"}});
  if (name == "silu") x = emit("Swish", {x});
  return up ? x * up : x;
}

/// One of the three linear layers of all experts.
struct ExpertLayer {
  Value weights;  // [experts, outputs, inputs], perhaps packed
  Value bias;
  /// Multiplies by one expert's weights.
  std::function<Value(Value x, Value expert)> multiply;

  Value operator()(Value x, Value expert) const {
    const Value y = multiply(x, expert);
    return bias ? plus(y, gather(bias, expert)) : y;
  }
};

Value run_expert(const Rule& r, const std::array<ExpertLayer, 3>& layers, Value x, Value expert) {
  Value hidden = layers[0](x, expert);
  Value up = layers[2].weights ? layers[2](x, expert) : Value();
  if (is_gated(r) && !up) {
    const bool is_interleaved = r.attribute<int64_t>("swiglu_fusion") != 2;
    const Value half = axis_size(hidden, 1) / 2;
    const Value pairs = reshape(
        hidden, concat({axis_size(hidden, 0), is_interleaved ? half : ints({2}), is_interleaved ? ints({2}) : half}));
    hidden = gather(pairs, scalar(DType::int64, 0), is_interleaved ? 2 : 1);
    up = gather(pairs, scalar(DType::int64, 1), is_interleaved ? 2 : 1);
  }
  return layers[1](activate_expert(r, hidden, up), expert);
}

Value mix_experts(const Rule& r, const std::array<ExpertLayer, 3>& layers, const Routing& routing) {
  const Value input = r.input(0);
  const Dim count = dim_of(layers[0].weights, 0);
  require(count.known() && count.raw() > 0, "the number of experts must be positive, and known before the run");
  const auto fusion = r.attribute<int64_t>("swiglu_fusion");
  require(fusion >= 0 && fusion <= 2, "swiglu_fusion is ", fusion, ", but must be 0, 1 or 2");
  const Value tokens = emit("Flatten", {widened(input)}, {{"axis", -1}});
  expect_dims(r.input(1), "router_probs", {dim_of(tokens, 0), count});
  for (int i = 0; i < 3; ++i) {
    expect_dims(layers[i].weights, text("fc", i + 1, "_experts_weights"), {count, Dim(), Dim()});
    require(layers[i].weights || !layers[i].bias, "fc3_experts_bias is given without its weights");
    if (layers[i].weights)
      expect_dims(layers[i].bias, text("fc", i + 1, "_experts_bias"), {count, dim_of(layers[i].weights, 1)});
  }
  const Value experts = reshape(routing.experts, concat({axis_size(tokens, 0), axis_size(routing.experts, 1)}));
  Values rows;
  Values results;
  for (int64_t index = 0; index < count.raw(); ++index) {
    const Value expert = scalar(DType::int64, static_cast<double>(index));
    const Value choices = transpose(emit("NonZero", {equal(experts, expert)}), {1, 0});
    const Value weights = unsqueeze(emit("GatherND", {routing.weights, choices}), {1});
    rows.push_back(slice(choices, 1, 0, 1));
    results.push_back(run_expert(r, layers, emit("GatherND", {tokens, rows.back()}), expert) * weights);
  }
  const Value y = emit("ScatterND", {zeros_like(tokens), concat(rows), concat(results)}, {{"reduction", "add"}});
  return cast(reshape(y, shape_of(input)), input.dtype());
}

Values float_experts(Rule& r) {
  std::array<ExpertLayer, 3> layers;
  for (int i = 0; i < 3; ++i) {
    const Value weights = r.input(2 + 2 * i);
    layers[i] = {weights, r.input(3 + 2 * i), [=](Value x, Value expert) {
                   return emit("MatMul", {x, transpose(widened(gather(weights, expert)), {1, 0})});
                 }};
  }
  return mix_experts(r, layers, route(r, Value(), r.attribute<bool>("normalize_routing_weights")));
}

/// The first `count` codes along the last axis. Codes of 3 bits run across the bytes.
Value leading_codes(Value bytes, int bits, int64_t count) {
  if (bits != 3) return slice(unpack_codes(bytes, bits), -1, 0, count);
  const Value digits =
      reshape(slice(unpack_codes(bytes, 1), -1, 0, 3 * count), concat({shape_of(bytes, 0, -1), ints({count, 3})}));
  return cast(emit("MatMul", {cast(digits, DType::float32), constant(DType::float32, {3}, Ints{1, 2, 4})}),
              DType::uint8);
}

/// Of layer i, counted from 0.
int expert_bits(const Rule& r, int i) {
  return r.attribute_or(text("fc", i + 1, "_expert_weight_bits").c_str(), r.attribute<int>("expert_weight_bits"));
}

ExpertLayer quantized_layer(const Rule& r, int i) {
  const Value codes = r.input(2 + 3 * i);
  const Value scales = r.input(3 + 3 * i);
  const Value zero_points = r.input(11 + i);
  if (!codes) return {Value(), r.input(4 + 3 * i)};
  const std::string name = text("fc", i + 1);
  const int bits = expert_bits(r, i);
  require(bits == 2 || bits == 3 || bits == 4 || bits == 8, name, " has ", bits,
          " bits, but 2, 3, 4 or 8 are expected");
  require(scales && codes.has_shape() && codes.rank() == 3, name,
          " needs scales, and weights of rank 3 whose shape is known");
  const int64_t n = codes.size(1);
  const int64_t k = codes.size(2) * 8 / bits;
  const bool has_blocks = r.attribute_or<int64_t>("block_size", 0) != 0;
  const int64_t block_size = has_blocks ? positive_attribute(r, "block_size") : 0;
  const int64_t blocks = has_blocks ? ceil_div(k, block_size) : 1;
  const Dim experts = codes.dim(0);
  expect_dims(scales, name + "_scales", has_blocks ? Dims{experts, n, blocks} : Dims{experts, n});
  expect_dims(zero_points, name + "_zero_points",
              has_blocks ? Dims{experts, n, ceil_div(blocks * bits, 8)} : Dims{experts, ceil_div(n * bits, 8)});
  const auto multiply = [=](Value x, Value expert) {
    const auto as_matrix = [&](Value parameter) { return reshape(cast(parameter, x.dtype()), ints({n, blocks})); };
    const Value own = bits == 3 ? leading_codes(gather(codes, expert), bits, k) : gather(codes, expert);
    const Value own_zeros =
        zero_points ? as_matrix(leading_codes(gather(zero_points, expert), bits, has_blocks ? blocks : n)) : Value();
    return emit("ai.tenon.DequantizeMatMul", {x, own, as_matrix(gather(scales, expert)), own_zeros},
                {{"transB", 1},
                 {"bits", bits == 3 ? 8 : bits},
                 {"block_size", block_size},
                 {"zero_point", zero_points ? 0 : 1 << (bits - 1)},
                 {"int8_activations", r.attribute<int64_t>("accuracy_level") == 4}});
  };
  return {codes, r.input(4 + 3 * i), multiply};
}

Values quantized_experts(Rule& r) {
  for (int i = 15; i < r.input_count(); ++i)
    require(!r.input(i), "input ", i, " is a scale for weights of FP4 or FP8, but quant_type is int");
  require(r.attribute<int64_t>("weights_prepacked") != 1, "weights_prepacked names the layout of one GPU's kernels");
  const Value given = r.input(14);
  if (r.input(1).has_rank()) expect_dims(given, "router_weights", r.input(1).dims());
  // ONNX Runtime's CPU kernel normalizes a softmax whatever the attribute says, but for weights of 3 bits.
  const bool follows_attribute = given || expert_bits(r, 0) == 3 || expert_bits(r, 1) == 3;
  return mix_experts(r, {quantized_layer(r, 0), quantized_layer(r, 1), quantized_layer(r, 2)},
                     route(r, given, !follows_attribute || r.attribute<bool>("normalize_routing_weights")));
}

Op experts_schema(const Pack& pack, const char* name, const char* doc) {
  return microsoft_op(pack, name, doc)
      .type("T", floats)
      .input("input", "T")
      .input("router_probs", "T")
      .output("output", "T")
      .attribute("k", 1)
      .attribute("normalize_routing_weights", 0)
      .attribute("use_sparse_mixer", 0)
      .choice("activation_type", {"relu", "gelu", "silu", "swiglu", "identity", "relu2", "geglu"})
      .attribute("activation_alpha", 1.0F)
      .attribute("activation_beta", 0.0F)
      .attribute("swiglu_fusion", 0)
      .optional<float>("swiglu_limit")
      .attribute("swiglu_limit_after_activation", 0);
}

}  // namespace

TENON_OPS(pack) {
  const Op mixture =
      experts_schema(pack, "MoE", "The weighted sum of the k perceptrons that the router picks for each token.")
          .expansion(float_experts)
          .example("[5, 6], [5, 3], [3, 4, 6], _, [3, 6, 4] <k = 2, activation_type = \"silu\">");
  const Op quantized =
      experts_schema(pack, "QMoE", "MoE whose weights are quantized to integers of 2 to 8 bits.")
          .choice("quant_type", {"int"})
          .attribute("expert_weight_bits", 4)
          .optional<int64_t>("block_size")
          .attribute("accuracy_level", 0)
          .attribute("weights_prepacked", -1)
          .expansion(quantized_experts)
          .example(
              "[5, 6], [5, 3], uint8[3, 4, 3] in 0..255, [3, 4] in 0.1..0.2, _, uint8[3, 6, 2] in 0..255, "
              "[3, 6] in 0.1..0.2 <k = 2, activation_type = \"silu\">");
  for (const int i : {1, 2, 3}) {
    const auto named = [&](const char* part) { return text("fc", i, "_", part); };
    const uint32_t flags = i == 3 ? param::optional : uint32_t{0};
    mixture.input(named("experts_weights").c_str(), "T", flags)
        .input(named("experts_bias").c_str(), "T", param::optional);
    quantized.input(named("experts_weights").c_str(), DType::uint8, flags)
        .input(named("scales").c_str(), floats | small_floats, param::optional | param::setting)
        .input(named("experts_bias").c_str(), "T", param::optional)
        .optional<int64_t>(named("expert_weight_bits").c_str());
  }
  for (const char* name : {"fc1_zero_points", "fc2_zero_points", "fc3_zero_points"})
    quantized.input(name, DType::uint8, param::optional);
  quantized.input("router_weights", "T", param::optional);
  for (const char* name : {"fc1_global_scale", "fc2_global_scale", "fc1_act_scale", "fc2_act_scale",
                           "fc1_act_block_scale", "fc2_act_block_scale"})
    quantized.input(name, floats | small_floats, param::optional | param::setting);
}

}  // namespace tenon
