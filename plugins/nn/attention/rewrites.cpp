// Finds layer normalization and attention in the arithmetic that exporters write for them. These run before
// differentiation, so the backward pass is fused too.
#include <cmath>
#include <numeric>

#include "plugins/common/patterns.hpp"
#include "plugins/nn/attention/attention.hpp"

namespace tenon {
namespace {

/// The node of that op which computes x, if nothing else needs x.
Node private_producer(Value x, std::string_view op) { return x && x.used_once() ? x.producer(op) : Node(); }

/// The first of the trailing axes over which a ReduceMean that keeps them runs, counted from the end; otherwise 0.
int64_t first_averaged_axis(const Node& mean) {
  if (!mean || !mean.attribute<bool>("keepdims") || !mean.input(1).constant()) return 0;
  Ints axes = mean.input(1).constant().ints();
  for (int64_t& axis : axes) {
    if (axis >= 0 && mean.input(0).has_rank()) axis -= mean.input(0).rank();
  }
  Ints trailing(axes.size());
  std::iota(trailing.begin(), trailing.end(), -std::ssize(axes));
  return std::is_permutation(axes.begin(), axes.end(), trailing.begin()) ? -std::ssize(axes) : 0;
}

bool is_square_of(Value square, Value x) {
  const Node node = square.producer();
  if (node.is("Pow")) return node.input(0) == x && scalar_beside(node.input(1), x) == 2;
  return node.is("Mul") && node.input(0) == x && node.input(1) == x;
}

/// For x / root, where root = sqrt(mean(x^2) + epsilon), and x may be y - mean(y).
Value normalization(Value x, Value root) {
  const Node sqrt = root.producer("Sqrt");
  const Node sum = sqrt ? sqrt.input(0).producer("Add") : Node();
  if (!sum || x.dtype() != DType::float32) return {};
  const Node mean_square = sum.input(0).producer("ReduceMean");
  const std::optional<double> epsilon = scalar_beside(sum.input(1), sum.input(0));
  const int64_t axis = first_averaged_axis(mean_square);
  if (!epsilon || axis == 0 || !is_square_of(mean_square.input(0), x)) return {};

  const Node difference = x.producer("Sub");
  const Node mean = difference ? difference.input(1).producer("ReduceMean") : Node();
  const bool centered = first_averaged_axis(mean) == axis && mean.input(0) == difference.input(0);
  return emit("ai.tenon.Normalize", {centered ? mean.input(0) : x},
              {{"axis", axis}, {"epsilon", *epsilon}, {"centered", centered}});
}

/// The x of 1 / x.
Value denominator(Value y) {
  const Node node = y.producer();
  if (node.is("Reciprocal")) return node.input(0);
  return node.is("Div") && scalar_beside(node.input(0), node.input(1)) == 1 ? node.input(1) : Value();
}

/// Gives a Normalize the scale (input 1) or the bias (input 2) that is applied to its result.
Value with_parameter(Value y, int position, Value parameter) {
  const Node norm = private_producer(y, "ai.tenon.Normalize");
  if (!norm || norm.input(position) || norm.input(2) || !y.has_rank() || !parameter.has_rank()) return {};
  if (parameter.dims() != y.dims().slice(normalize_axis(norm.attribute<int64_t>("axis"), y.rank()))) return {};
  Values inputs{norm.input(0), norm.input(1), Value()};
  inputs[position] = parameter;
  return emit("ai.tenon.Normalize", inputs, norm.attributes());
}

/// A rewrite from a function of a commutative op's operands, which gives a false value to decline.
Replacement either_way(Value (*rule)(Value, Value)) {
  return [=](Rule& r) -> Values {
    const Value found = rule(r.input(0), r.input(1));
    return found ? found : rule(r.input(1), r.input(0));
  };
}

/// PyTorch swaps the last two axes of K as a stack of matrices, between two reshapes. Gives that K.
Value before_stacked_transpose(Value y) {
  const Node outer = y.producer("Reshape");
  const Node swap = outer ? outer.input(0).producer("Transpose") : Node();
  const Node inner =
      swap && swap.attribute_or("perm", Ints()) == Ints{0, 2, 1} ? swap.input(0).producer("Reshape") : Node();
  if (!inner || !inner.input(0).has_rank() || inner.input(0).rank() != y.rank() || !inner.output(0).has_rank())
    return {};
  Dims dims = inner.input(0).dims();
  if (dims.slice(dims.size() - 2) != inner.output(0).dims().slice(1)) return {};
  std::swap(dims[-1], dims[-2]);
  return dims == y.dims() ? inner.input(0) : Value();
}

/// Scores as factor * product + mask.
struct Scores {
  explicit Scores(Value given) {
    const Node node = given.used_once() ? given.producer() : Node();
    if (take(given)) return;
    for (int side = 0; side < 2; ++side) {
      if (node.is("Add") && take(node.input(side))) {
        mask = node.input(1 - side);
        return;
      }
      const Value fill = node.input(2 - side);
      if (node.is("Where") && scalar_beside(fill, node.input(1 + side)) == -INFINITY && take(node.input(1 + side))) {
        mask = side == 0 ? where(node.input(0), 0, fill) : where(node.input(0), fill, 0);
        selects = true;
        return;
      }
    }
  }

  Node product;
  double factor = 1;
  Value mask;
  bool selects = false;  // the mask replaces scores, and is not just added

 private:
  bool take(Value x) {
    const Scaled scaled = without_factors(x);
    factor = scaled.factor;
    product = private_producer(scaled.value, "MatMul");
    return static_cast<bool>(product);
  }
};

/// The Softmax of PyTorch's safe form, y = Where(IsNaN(softmax), 0, softmax), if nothing else needs any of it.
Node safe_softmax(Value y) {
  const Node choice = private_producer(y, "Where");
  const Node test = choice ? private_producer(choice.input(0), "IsNaN") : Node();
  if (!test || test.input(0) != choice.input(2) || scalar_beside(choice.input(1), choice.input(2)) != 0) return Node();
  return test.input(0).use_count() == 2 ? test.input(0).producer("Softmax") : Node();
}

Values recognize_attention(Rule& r) {
  const Node safe = safe_softmax(r.input(0));
  const Node softmax = safe ? safe : private_producer(r.input(0), "Softmax");
  if (!softmax || r.output(0).dtype() != DType::float32 || !r.input(0).has_rank()) return {};
  const int rank = r.input(0).rank();
  if (rank < 2 || normalize_axis(softmax.attribute<int64_t>("axis"), rank) != rank - 1) return {};
  const Scores scores(softmax.input(0));
  if (!scores.product) return {};
  const Scaled q = without_factors(scores.product.input(0));
  const Scaled k = without_factors(scores.product.input(1));
  for (const Value operand : {q.value, k.value, r.input(1)}) {
    if (!operand.has_rank() || operand.rank() != rank) return {};
  }
  const Value keys = before_stacked_transpose(k.value);
  return emit("ai.tenon.FusedAttention", {q.value, keys ? keys : transpose_matrices(k.value), r.input(1), scores.mask},
              {{"scale", scores.factor * q.factor * k.factor},
               {"masking", scores.selects ? "select" : "add"},
               {"nan_to_zero", static_cast<bool>(safe)}});
}

Ints order_attribute(const Node& node, const char* name, int rank) {
  Ints identity(rank);
  std::iota(identity.begin(), identity.end(), 0);
  return node.attribute_or(name, identity);
}

/// The perm of a Transpose by `first` and then by `second`.
Ints composed(const Ints& first, Ints second) {
  for (int64_t& axis : second) axis = first[axis];
  return second;
}

Value with_order(const Node& attention, const Values& inputs, const char* name, const Ints& order) {
  Attributes attributes = attention.attributes({name});
  attributes.emplace_back(name, order);
  return emit("ai.tenon.FusedAttention", inputs, attributes);
}

Values absorb_transposed_operand(Rule& r) {
  Values inputs = r.inputs();
  const char* const names[] = {"q_perm", "k_perm", "v_perm"};
  for (int i = 0; i < 3 && inputs[i].has_rank(); ++i) {
    const int rank = inputs[i].rank();
    Ints order = order_attribute(r, names[i], rank);
    for (Node node = inputs[i].producer("Transpose"); node && node.has_attribute("perm");
         node = node.input(0).producer("Transpose")) {
      order = composed(node.attribute<Ints>("perm"), order);
      if (order.back() != rank - 1) continue;
      inputs[i] = node.input(0);
      return with_order(r, inputs, names[i], order);
    }
  }
  return {};
}

Values absorb_transposed_result(Rule& r) {
  const Node attention = private_producer(r.input(0), "ai.tenon.FusedAttention");
  const Ints perm = r.attribute_or("perm", Ints());
  const auto rank = static_cast<int>(perm.size());
  if (!attention || perm.empty() || perm.back() != rank - 1) return {};
  return with_order(attention, attention.inputs(), "y_perm",
                    composed(inverse_order(perm), order_attribute(attention, "y_perm", rank)));
}

}  // namespace

TENON_OPS(pack) {
  constexpr Stage stage = Stage::recognize;
  pack.rewrite("layer normalization", "Div", stage, [](Rule& r) { return normalization(r.input(0), r.input(1)); });
  pack.rewrite("layer normalization", "Mul", stage,
               either_way([](Value x, Value y) { return normalization(x, denominator(y)); }));
  pack.rewrite("scale into normalization", "Mul", stage,
               either_way([](Value y, Value scale) { return with_parameter(y, 1, scale); }));
  pack.rewrite("bias into normalization", "Add", stage,
               either_way([](Value y, Value bias) { return with_parameter(y, 2, bias); }));
  pack.rewrite("attention", "MatMul", stage, recognize_attention);
  pack.rewrite("transposes into attention", "ai.tenon.FusedAttention", stage, absorb_transposed_operand);
  pack.rewrite("transposes into attention", "Transpose", stage, absorb_transposed_result);
}

}  // namespace tenon
