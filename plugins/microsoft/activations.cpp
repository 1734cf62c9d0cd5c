// Activations, alone and after a product or a convolution.
#include <numeric>

#include "plugins/common/patterns.hpp"
#include "plugins/microsoft/schema.hpp"

namespace tenon {
namespace {

Value biased_gelu(const Rule& r, const char* approximation) {
  const Value x = r.input(0);
  expect_dims(r.input(1), "the bias", {dim_of(x, -1)});
  return cast(emit("Gelu", {plus(widened(x), r.input(1))}, {{"approximate", approximation}}), x.dtype());
}

/// The batch flag moves the first axis to just before the last, and then the other flag swaps the last two.
Value matmul_operand(const Rule& r, int side) {
  const Value x = r.input(side);
  const bool swaps = r.attribute<bool>(side == 0 ? "transA" : "transB");
  const bool rotates = r.attribute<bool>(side == 0 ? "transBatchA" : "transBatchB");
  if (!swaps && !rotates) return x;
  require(!rotates || x.rank() >= 3, "an operand of the shape ", x.dims(), " has no batch axes to transpose");
  if (x.rank() < 2) return x;
  Ints perm(x.rank());
  std::iota(perm.begin(), perm.end(), 0);
  if (rotates) std::rotate(perm.begin(), perm.begin() + 1, perm.end() - 1);
  if (swaps) std::swap(perm[x.rank() - 2], perm[x.rank() - 1]);
  return transpose(x, perm);
}

Values fused_matmul(Rule& r) {
  const Value y = emit("MatMul", {widened(matmul_operand(r, 0)), widened(matmul_operand(r, 1))});
  const auto alpha = r.attribute<double>("alpha");
  return cast(alpha == 1 ? y : y * alpha, r.input(0).dtype());
}

/// An attribute activation_x is the activation's x.
Values fused_gemm(Rule& r) {
  const Value y =
      emit("Gemm", r.inputs(), r.attributes({"activation", "activation_alpha", "activation_beta", "activation_gamma"}));
  const auto activation = r.attribute<std::string_view>("activation");
  const auto parameter = [&](const char* name) { return r.attribute<double>(text("activation_", name).c_str()); };
  if (activation.empty()) return y;
  if (activation == "ScaledTanh") return emit("Tanh", {y * parameter("beta")}) * parameter("alpha");
  if (activation == "ParametricSoftplus") return emit("Softplus", {y * parameter("beta")}) * parameter("alpha");
  Attributes attributes;
  for (const char* name : {"alpha", "beta", "gamma"}) {
    if (r.has_attribute(text("activation_", name).c_str())) attributes.emplace_back(name, parameter(name));
  }
  return emit(activation, {y}, attributes);
}

Values fused_conv(Rule& r) {
  const Value sums =
      emit("Conv", {r.input(0), r.input(1), r.input(2)}, r.attributes({"activation", "activation_params"}));
  if (sums.has_rank()) expect_dims(r.input(3), "Z", sums.dims());
  const Value y = plus(sums, r.input(3));
  const auto activation = r.attribute<std::string_view>("activation");
  const Floats given = r.attribute_or("activation_params", Floats());
  const size_t needed = activation == "Clip" || activation == "HardSigmoid" ? 2 : activation == "LeakyRelu" ? 1 : 0;
  require(needed == 0 || given.size() == needed, "activation_params is ", given, ", but ", activation, " takes ",
          needed);
  if (activation == "Clip") return emit("Clip", {y, scalar(y.dtype(), given[0]), scalar(y.dtype(), given[1])});
  if (activation == "HardSigmoid") return emit("HardSigmoid", {y}, {{"alpha", given[0]}, {"beta", given[1]}});
  if (activation == "LeakyRelu") return emit("LeakyRelu", {y}, {{"alpha", given[0]}});
  return activation.empty() ? y : emit(activation, {y});
}

Op activation_schema(const Pack& pack, const char* name, const char* doc) {
  return microsoft_op(pack, name, doc).type("T", floats).input("X", "T").output("Y", "T");
}

Op product_schema(const Pack& pack, const char* name, const char* doc) {
  return microsoft_op(pack, name, doc)
      .traits(trait::safe_in_bf16)
      .type("T", floats)
      .input("A", "T")
      .input("B", "T")
      .output("Y", "T")
      .attribute("alpha", 1.0F)
      .attribute("transA", 0)
      .attribute("transB", 0);
}

}  // namespace

TENON_OPS(pack) {
  activation_schema(pack, "Gelu", "X times the standard normal distribution function of X.").expansion([](Rule& r) {
    return emit("Gelu", r.inputs());
  });
  activation_schema(pack, "BiasGelu", "Gelu of X + bias.")
      .input("bias", "T")
      .expansion([](Rule& r) { return biased_gelu(r, "none"); })
      .example("[2, 19], [19]");
  activation_schema(pack, "FastGelu", "Gelu of X + bias, approximated by tanh.")
      .input("bias", "T", param::optional)
      .expansion([](Rule& r) { return biased_gelu(r, "tanh"); })
      .example("[2, 19], [19]");
  activation_schema(pack, "QuickGelu", "X sigmoid(alpha X)").attribute("alpha", 1.702F).expansion([](Rule& r) {
    return emit("Swish", r.inputs(), {{"alpha", r.attribute<double>("alpha")}});
  });

  product_schema(pack, "FusedMatMul", "alpha A B, where the matrices and the batch axes may be transposed.")
      .attribute("transBatchA", 0)
      .attribute("transBatchB", 0)
      .expansion(fused_matmul)
      .example("[2, 5, 3], [2, 5, 4] <transA = 1, alpha = 0.5>");

  product_schema(pack, "FusedGemm", "An activation of Gemm.")
      .input("C", "T", param::optional)
      .attribute("beta", 1.0F)
      .choice("activation", {"", "Elu", "HardSigmoid", "LeakyRelu", "ParametricSoftplus", "Relu", "ScaledTanh", "Selu",
                             "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"})
      .optional<float>("activation_alpha")
      .optional<float>("activation_beta")
      .optional<float>("activation_gamma")
      .expansion(fused_gemm)
      .example("[2, 5], [5, 4], [4] <activation = \"Tanh\">");

  with_window(microsoft_op(pack, "FusedConv", "An activation of Conv + Z."))
      .traits(trait::safe_in_bf16)
      .type("T", floats)
      .input("X", "T")
      .input("W", "T")
      .input("B", "T", param::optional)
      .input("Z", "T", param::optional)
      .output("Y", "T")
      .attribute("group", 1)
      .choice("activation", {"", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"})
      .optional<Floats>("activation_params")
      .expansion(fused_conv)
      .example("[1, 2, 4, 4], [3, 2, 2, 2], [3], [1, 3, 3, 3] <activation = \"Tanh\">");
}

}  // namespace tenon
