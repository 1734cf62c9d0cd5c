// Targets: checking them against the output that they belong to, and bringing them into its form.
#include <cmath>
#include <unordered_set>

#include "plugins/losses/rules.hpp"

namespace tenon {
namespace {

Dims without_unit_axes(const Dims& dims) {
  Dims kept;
  for (const Dim dim : dims) {
    if (!(dim == 1)) kept.push_back(dim);
  }
  return kept;
}

/// Gives the output `dims`. Broadcasting a target would compute another loss than was meant, so only unit axes may
/// differ.
void fit_to(Infer& c, const Dims& dims, const std::string& remark = "") {
  c.set(0, dims);
  const Dims given = c.input(0).dims();
  if (!all_known(given) || !all_known(dims)) return;
  require(without_unit_axes(given) == without_unit_axes(dims), "the target has the shape ", given, ", but ", dims,
          " is expected for an output of shape ", c.input(1).dims(), remark);
}

int class_axis(const AttributeReader& node, TypeView scores) {
  return normalize_axis(node.attribute<int64_t>("class_axis"), scores.rank());
}

void labels_shape(Infer& c) {
  Dims dims = c.input(1).dims();
  const int axis = class_axis(c, c.input(1));
  dims.erase(axis);
  fit_to(c, dims,
         dims.size() > 1 ? ", which has scores for each position, and class_axis " + std::to_string(axis) : "");
}

Run labels_kernel(Prepare& p) {
  const int64_t count = p.input(0).count();
  const int64_t classes = p.input(1).size(class_axis(p, p.input(1)));
  // No label equals NaN.
  const double ignored =
      p.has_attribute("ignore_index") ? static_cast<double>(p.attribute<int64_t>("ignore_index")) : NAN;
  const Scratch<double> scratch = p.scratch<double>(count);
  return [=](Call& call) {
    double* given = scratch(call);
    load_as(call.input(0).dtype(), call.input(0).raw(), count, given);
    auto* labels = call.out<int64_t>(0);
    for (int64_t i = 0; i < count; ++i) {
      if (given[i] == ignored) {
        labels[i] = ignored_label;
        continue;
      }
      require(given[i] >= 0 && given[i] < classes, "the target holds the label ", given[i], " at position ", i,
              ", which is out of range for ", classes, " classes");
      labels[i] = static_cast<int64_t>(given[i]);
      require(labels[i] == given[i], "the target holds ", given[i], " at position ", i,
              ", but a label is a whole number");
    }
  };
}

Values expand_labels(Rule& node) {
  const Value scores = node.input(1);
  const int axis = class_axis(node, scores);
  const Value shape = concat({shape_of(scores, 0, axis), shape_of(scores, axis + 1)});
  const Value labels = reshape(cast(node.input(0), DType::int64), shape);
  if (!node.has_attribute("ignore_index")) return labels;
  const Value ignored = constant(DType::int64, {}, Ints{node.attribute<int64_t>("ignore_index")});
  return where(equal(labels, ignored), ignored_label, labels);
}

}  // namespace

Op session_op(const Pack& pack, const char* op_type, const char* role) {
  return pack.op("ai.tenon", op_type, 1)
      .role(role)
      .type("T", floats)
      .input("output", "T")
      .input("target", numbers | DType::boolean)
      .output("sum", "T")
      .output("weight", "T");
}

Values session_outputs(const Rule& node, Value total, Value weight) {
  const DType dtype = node.input(0).dtype();
  const bool divides = node.attribute_or<std::string_view>("reduction", "mean") == "mean";
  return {cast(total, dtype), divides ? cast(weight, dtype) : scalar(dtype, 0)};
}

Op result_op(const Pack& pack, const char* op_type, const char* role) {
  return pack.op("ai.tenon", op_type, 1)
      .role(role)
      .input("sum", DType::float64, param::setting)
      .input("weight", DType::float64, param::setting)
      .output("result", DType::float64);
}

Value focal_factor(const Rule& node, Value miss) {
  const auto gamma = node.attribute<double>("gamma");
  require(gamma >= 0, "gamma is ", gamma, ", but must not be negative");
  // At 0, a power below 1 has no slope.
  constexpr double least_miss = 1e-30;
  return emit("Pow", {emit("Max", {miss, scalar(miss.dtype(), least_miss)}), scalar(miss.dtype(), gamma)});
}

bool depends_on(Values values, const Node& source) {
  std::unordered_set<const TenonValue*> seen;
  while (!values.empty()) {
    const Value value = values.back();
    values.pop_back();
    const Node producer = value.producer();
    if (!producer || !seen.insert(value.handle()).second) continue;
    if (producer == source) return true;
    values.append(producer.inputs()).append(producer.captures());
  }
  return false;
}

Value vector_attribute(const Rule& node, const char* name, DType dtype) {
  if (!node.has_attribute(name)) return {};
  const auto items = node.attribute<Floats>(name);
  return constant(dtype, {static_cast<int64_t>(items.size())}, items);
}

Op graphcore_loss(const Pack& pack, const char* op_type, TypeSet types) {
  return pack.op("ai.graphcore", op_type, 1).type("T", types).choice("reduction", {"Mean", "Sum", "None"});
}

Value graphcore_reduce(const Rule& node, Value losses, Value count) {
  const auto reduction = node.attribute<std::string_view>("reduction");
  if (reduction == "None") return losses;
  return reduction == "Sum" ? sum(losses) : sum(losses) / count;
}

TENON_OPS(pack) {
  pack.know_opset("ai.graphcore", 1);

  pack.op("ai.tenon", "FitTarget", 1)
      .doc("A loss's target in the shape of its output, from which it may differ in unit axes only.")
      .type("T", numbers | DType::boolean)
      .input("target", "T")
      .input("output", floats, param::shape_only)
      .output("fitted", "T")
      .shape([](Infer& c) { fit_to(c, c.input(1).dims()); })
      .gradient([](Gradient& g) { g.set(0, reshape(g.output_grad(0), shape_of(g.input(0)))); })
      .expansion([](Rule& node) { return reshape(node.input(0), shape_of(node.input(1))); })
      .kernel(numbers | DType::boolean, view_input);

  pack.op("ai.tenon", "Labels", 1)
      .doc("A class index for each position of the scores, checked against their classes; -1 where it is ignored.")
      .type("T", numbers | DType::boolean)
      .input("target", "T")
      .input("scores", floats, param::shape_only)
      .output("labels", DType::int64)
      .attribute("class_axis", 1)
      .optional<int64_t>("ignore_index")
      .shape(labels_shape)
      .expansion(expand_labels)
      .kernel(numbers | DType::boolean, labels_kernel);
}

}  // namespace tenon
