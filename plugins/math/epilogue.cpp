// Moves the additions and activations that follow a product into it.
#include <algorithm>

#include "plugins/common/product_operands.hpp"
#include "plugins/math/rules.hpp"

namespace tenon {
namespace {

/// The ops whose schemas are with_epilogue().
constexpr const char* fused_products[] = {"ai.tenon.FusedMatMul", "ai.tenon.QuantizedMatMul", "ai.tenon.QuantizedConv",
                                          "ai.tenon.PackedDequantizeMatMul", "ai.tenon.AdjointMatMul"};

/// The product that gives a float32 value, if its epilogue has no activation yet.
Node open_product(Value y) {
  const Node node = y.producer();
  const bool fused = std::ranges::any_of(fused_products, [&](const char* op) { return node.is(op); });
  const bool open = fused && y.dtype() == DType::float32 && node.attribute<std::string_view>("activation") == "none";
  return open ? node : Node();
}

Value with_activation(const Node& product, const char* activation) {
  Attributes attributes = product.attributes({"activation"});
  attributes.emplace_back("activation", activation);
  return emit(qualified_name(product), product.inputs(), attributes);
}

/// A vector, or one with leading axes of size 1, that has an element for each column of y.
bool is_bias(Value x, Value y) {
  return fits_into(x, y) && x.rank() > 0 && x.dim(-1) == y.dim(-1) && x.dims().product(0, x.rank() - 1) == 1;
}

Values absorb_addition(Rule& r) {
  for (int side = 0; side < 2; ++side) {
    const Value y = r.input(side);
    const Value addend = r.input(1 - side);
    const Node product = open_product(y);
    if (!product || !y.used_once()) continue;
    const int slot = !product.input(bias_input) && is_bias(addend, y) ? bias_input : residual_input;
    if (slot == residual_input && (product.input(slot) || !same_dims(addend, y))) continue;
    return emit_with_input(product, slot, addend);
  }
  return {};
}

Values absorb_activation(Rule& r, const char* activation) {
  const Node product = open_product(r.input(0));
  return product && r.input(0).used_once() ? Values(with_activation(product, activation)) : Values();
}

}  // namespace

TENON_OPS(pack) {
  pack.rewrite("addition into product", "Add", Stage::fuse, absorb_addition);
  pack.rewrite("Relu into product", "Relu", Stage::fuse, [](Rule& r) { return absorb_activation(r, "relu"); });
  pack.rewrite("Sigmoid into product", "Sigmoid", Stage::fuse, [](Rule& r) { return absorb_activation(r, "sigmoid"); });
  pack.rewrite("Tanh into product", "Tanh", Stage::fuse, [](Rule& r) { return absorb_activation(r, "tanh"); });
  pack.rewrite("Gelu into product", "Gelu", Stage::fuse, [](Rule& r) {
    return absorb_activation(r, r.attribute<std::string_view>("approximate") == "tanh" ? "gelu_tanh" : "gelu");
  });
  pack.rewrite("Swish into product", "Swish", Stage::fuse,
               [](Rule& r) { return r.attribute<double>("alpha") == 1 ? absorb_activation(r, "swish") : Values(); });
}

}  // namespace tenon
