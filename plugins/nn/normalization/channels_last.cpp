// The ops that normalize channels-last images by their own statistics and then activate them, and the rewrites to them.
#include "plugins/common/derivatives.hpp"
#include "plugins/common/images.hpp"
#include "plugins/common/patterns.hpp"
#include "plugins/nn/normalization/statistics.hpp"

namespace tenon {
namespace {

constexpr const char* batch_op = "ai.tenon.NormalizeBatch";
constexpr const char* groups_op = "ai.tenon.NormalizeGroups";

/// Input 0 is an image, as is output 0.
Dims statistics_dims(const Infer& c) {
  const Dim channels = c.input(0).dim(-1);
  c.expect(1, "scale", {channels});
  c.expect(2, "B", {channels});
  if (!c.has_attribute("groups")) return {channels};
  spatial_dims(c.input(0));
  const auto groups = c.attribute<int64_t>("groups");
  require(groups > 0 && !differs(channels / groups * groups, channels), "groups is ", groups, ", but must divide the ",
          channels, " channels");
  return {c.input(0).dim(0), groups};
}

void infer_normalized(Infer& c) {
  like_input(c);
  c.set(1, statistics_dims(c));
  c.set(2, statistics_dims(c));
}

void infer_normalized_gradient(Infer& c) {
  like_input(c);
  c.expect(3, "mean", statistics_dims(c));
  c.expect(4, "var", statistics_dims(c));
  c.expect(5, "dY", c.input(0).dims());
  c.set(1, {c.input(0).dim(-1)});
  c.set(2, {c.input(0).dim(-1)});
}

/// The node's statistics, in standard ops.
class Pooling {
 public:
  explicit Pooling(const Node& node)
      : node_(node), x_(node.input(0)), groups_(node.attribute_or<int64_t>("groups", 0)) {}

  /// How many elements each is taken over.
  Value count() const {
    if (groups_ == 0) return cast(reduce("ReduceProd", shape_of(x_, 0, -1)), x_.dtype());
    return cast(reduce("ReduceProd", shape_of(x_, 1)), x_.dtype()) / static_cast<double>(groups_);
  }

  Value average(Value image) const {
    if (groups_ == 0) return sum_like(image, node_.input(1)) / count();
    return reduce("ReduceSum", split_axis(merge_axes(image, 1, -1), 2, groups_), {1, 3}) / count();
  }

  /// As it broadcasts to the image.
  Value spread(Value statistic) const {
    if (groups_ == 0) return statistic;
    const Value channels = shape_of(x_, -1);
    const Value repeated = expand(unsqueeze(statistic, {2}), channels / ints({groups_}));
    return reshape(repeated, concat({shape_of(x_, 0, 1), full_like(shape_of(x_, 1, -1), 1), channels}));
  }

  Value inverse_deviation(Value variance) const {
    return spread(1 / emit("Sqrt", {variance + node_.attribute<double>("epsilon")}));
  }

 private:
  const Node& node_;
  Value x_;
  int64_t groups_;
};

Value activated(const Node& node, Value y) {
  const Activation activation = norm_activation(node);
  if (activation == Activation::none) return y;
  return emit(activation == Activation::relu ? "Relu" : activation == Activation::swish ? "Swish" : "Gelu", {y});
}

Values expand_normalized(Rule& r) {
  const Pooling pooling(r);
  const Value mean = pooling.average(r.input(0));
  const Value deviation = r.input(0) - pooling.spread(mean);
  const Value variance = pooling.average(deviation * deviation);
  return {activated(r, deviation * (r.input(1) * pooling.inverse_deviation(variance)) + r.input(2)), mean, variance};
}

Values expand_normalized_gradient(Rule& r) {
  const Pooling pooling(r);
  const Value scale = r.input(1);
  const Value inverse = pooling.inverse_deviation(r.input(4));
  const Value normalized = (r.input(0) - pooling.spread(r.input(3))) * inverse;
  Value g = r.input(5);
  if (norm_activation(r) != Activation::none) {
    const auto formula = [&](const Values& operands) -> Values { return activated(r, operands[0]); };
    g = gradients_of(formula, {normalized * scale + r.input(2)}, {g})[0];
  }
  const Value h = g * scale;
  const Value fitted =
      pooling.spread(pooling.average(h)) + normalized * pooling.spread(pooling.average(h * normalized));
  return {(h - fitted) * inverse, sum_like(g * normalized, scale), sum_like(g, scale)};
}

void normalized_gradient(Gradient& g) {
  const Pooling pooling(g);
  const Value x = g.input(0);
  const Value dy = g.output_grad(0) ? g.output_grad(0) : zeros_like(x);
  const std::string op = text(g.is(batch_op) ? batch_op : groups_op, "Grad");
  const Values found = emit(3, op, g.inputs().append({g.output(1), g.output(2), dy}), g.attributes());
  Value dx = found[0];
  if (g.output_grad(1)) dx = dx + pooling.spread(g.output_grad(1) / pooling.count());
  if (g.output_grad(2))
    dx = dx + (x - pooling.spread(g.output(1))) * pooling.spread(2 * g.output_grad(2) / pooling.count());
  g.set(0, dx);
  g.set(1, found[1]);
  g.set(2, found[2]);
}

Values absorb_activation(Rule& r, const Attribute& activation) {
  const Node norm = r.input(0).producer();
  if (!(norm.is(batch_op) || norm.is(groups_op)) || norm.output(0) != r.input(0)) return {};
  if (norm_activation(norm) != Activation::none || !r.input(0).used_once()) return {};
  Attributes attributes = norm.attributes({"relu", "smooth"});
  attributes.push_back(activation);
  const Values fused = emit(3, norm.is(batch_op) ? batch_op : groups_op, norm.inputs(), attributes);
  replace(norm.output(1), fused[1]);
  replace(norm.output(2), fused[2]);
  return fused[0];
}

/// The only reader of y, if it is that op and y is its first input.
Node next_step(Value y, std::string_view op) {
  const Node reader = y.used_once() ? y.consumers()[0] : Node();
  return reader.is(op) && reader.input(0) == y ? reader : Node();
}

/// What follows y, if it only applies a constant that is all `neutral`; otherwise y.
Value after_neutral(Value y, std::string_view op, float neutral) {
  const Node step = next_step(y, op);
  if (!step || !step.input(1).constant() || !fits_into(step.input(1), y)) return y;
  const auto items = step.input(1).constant().to_vector<float>();
  return std::ranges::count(items, neutral) == std::ssize(items) ? step.output(0) : y;
}

/// The vector that `op` applies to the channels of y, which then advances past it; or a vector of `neutral`.
Value take_channel_vector(Value& y, std::string_view op, double neutral) {
  const Node step = next_step(y, op);
  const Value operand = step.input(1);
  const int axes = y.rank() - 1;
  if (!step || !fits_into(operand, y) || operand.rank() < axes || operand.dim(-axes) != y.dim(1) ||
      operand.dims().product() != y.dim(1)) {
    return expand(scalar(y.dtype(), neutral), ints({y.size(1)}));
  }
  y = step.output(0);
  return reshape(operand, ints({y.size(1)}));
}

/// Instance and group normalization of a channels-first image are a Normalize from axis 2 on, of the image or of a view
/// with an axis of groups. PyTorch's GroupNorm also scales that view by 1 and shifts it by 0.
Values recognize_groups(Rule& r) {
  const Value view = r.input(0);
  if (r.device() != "cpu" || view.dtype() != DType::float32 || !view.has_rank() || r.input(1) || r.input(2)) return {};
  if (r.attribute<int64_t>("axis") != 2 || !r.attribute<bool>("centered")) return {};
  const Value image = view.producer("Reshape") ? view.producer().input(0) : view;
  const Node turn = image.producer("Transpose");
  if (!turn || !image.has_rank() || image.rank() < 3) return {};
  if (turn.attribute_or("perm", Ints()) != channels_first_order(image.rank())) return {};
  if (view.dim(0) != image.dim(0) || !view.dim(1).known() || !image.dim(1).known()) return {};
  if (view.size(1) == 0 || image.size(1) % view.size(1) != 0) return {};

  Value y = r.output(0);
  if (view != image) {
    const Node restoring = next_step(after_neutral(after_neutral(y, "Mul", 1), "Add", 0), "Reshape");
    if (!restoring || !same_dims(restoring.output(0), image)) return {};
    y = restoring.output(0);
  }
  const Value scale = take_channel_vector(y, "Mul", 1);
  const Value bias = take_channel_vector(y, "Add", 0);
  const Values found = emit(3, groups_op, {turn.input(0), scale, bias},
                            {{"groups", view.size(1)}, {"epsilon", r.attribute<double>("epsilon")}});
  const Value result = to_channels_first(found[0], image.rank());
  if (y == r.output(0)) return result;
  replace(y, result);
  return {};
}

Op columns_schema(const Pack& pack, const std::string& name) {
  const Op op = pack.op("ai.tenon", name.c_str(), 1)
                    .input("X", "T")
                    .input("scale", "T")
                    .input("B", "T")
                    .type("T", floats)
                    .attribute("epsilon", 1e-5F)
                    .attribute("relu", 0)
                    .choice("smooth", {"none", "swish", "gelu"});
  return name.starts_with("NormalizeGroups") ? op.required<int64_t>("groups") : op;
}

/// Adds an op and the op of its gradients, and returns the first.
Op add_columns_ops(const Pack& pack, const std::string& name) {
  columns_schema(pack, name + "Grad")
      .doc(text("The gradients of ", name, ".").c_str())
      .input("mean", "T")
      .input("var", "T")
      .input("dY", "T")
      .output("dX", "T")
      .output("dscale", "T")
      .output("dB", "T")
      .shape(infer_normalized_gradient)
      .expansion(expand_normalized_gradient)
      .kernel<float>(prepare_normalize_columns_gradient);
  return columns_schema(pack, name)
      .output("Y", "T")
      .output("mean", "T")
      .output("var", "T")
      .shape(infer_normalized)
      .gradient(normalized_gradient)
      .expansion(expand_normalized)
      .kernel<float>(prepare_normalize_columns);
}

}  // namespace

TENON_OPS(pack) {
  add_columns_ops(pack, "NormalizeBatch")
      .doc("BatchNormalization of channels-last data by its own statistics, and then Relu or a smooth activation.")
      .example(
          "(float[6, 3] x, float[3] s, float[3] b) => (float[6, 3] y) { "
          "n, m, v = ai.tenon.NormalizeBatch(x, s, b)  y = Relu(n) }");
  add_columns_ops(pack, "NormalizeGroups")
      .doc("GroupNormalization of channels-last images, and then Relu or a smooth activation.")
      .example(
          "(float[2, 5, 6] x, float[6] s, float[6] b) => (float[2, 5, 6] y) { "
          "n, m, v = ai.tenon.NormalizeGroups <groups = 2> (x, s, b)  y = Gelu(n) }");

  constexpr Stage stage = Stage::recognize;
  pack.rewrite("channels-last groups", "ai.tenon.Normalize", stage, recognize_groups);
  pack.rewrite("activation into normalization", "Relu", stage, [](Rule& r) {
    return absorb_activation(r, {"relu", 1});
  });
  pack.rewrite("activation into normalization", "Swish", stage, [](Rule& r) {
    return r.attribute<double>("alpha") == 1 ? absorb_activation(r, {"smooth", "swish"}) : Values();
  });
  pack.rewrite("activation into normalization", "Gelu", stage, [](Rule& r) {
    return r.attribute<std::string_view>("approximate") == "none" ? absorb_activation(r, {"smooth", "gelu"}) : Values();
  });
}

}  // namespace tenon
