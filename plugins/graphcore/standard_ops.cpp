// The nodes of standard ops that PopART reads differently from ONNX. What ONNX forbids is taken from any file. Where
// both give a node a meaning, PopART's holds only for a node that its Builder has marked.
#include <cmath>
#include <numeric>

#include "plugins/graphcore/schema.hpp"

namespace tenon {
namespace {

constexpr const char* builder_mark = "__debug_info_id";

bool is_marked(const Rule& r) { return r.has_attribute(builder_mark); }
bool has_type(Value x, TypeSet types) { return x && types.contains(x.dtype()); }

/// An op whose inputs from `first` on, as many as `count`, are indices or sizes. ONNX allows them the types `allowed`.
struct IndexedOp {
  const char* name;
  int first;
  int count;
  TypeSet allowed;
};

constexpr TypeSet signed_indices = DType::int32 | DType::int64;
constexpr IndexedOp indexed_ops[] = {
    {"Gather", 1, 1, signed_indices},
    {"GatherElements", 1, 1, signed_indices},
    {"GatherND", 1, 1, DType::int64},
    {"Scatter", 1, 1, signed_indices},
    {"ScatterElements", 1, 1, signed_indices},
    {"ScatterND", 1, 1, DType::int64},
    {"Slice", 1, 4, signed_indices},
    {"Reshape", 1, 1, DType::int64},
    {"Expand", 1, 1, DType::int64},
    {"Tile", 1, 1, DType::int64},
    {"Pad", 1, 1, DType::int64},
    {"TopK", 1, 1, DType::int64},
    {"ConstantOfShape", 0, 1, DType::int64},
    {"Loop", 0, 1, DType::int64},
};

/// An IPU has no int64. What ONNX makes in that type, as ArgMax does, meets int32 in these ops.
constexpr const char* combining_ops[] = {"Add", "Sub",  "Mul",     "Div",    "Mod",   "Max",
                                         "Min", "Less", "Greater", "Concat", "Where", "Equal"};

constexpr const char* reductions[] = {"ReduceL1",   "ReduceL2",  "ReduceLogSum", "ReduceLogSumExp", "ReduceMax",
                                      "ReduceMean", "ReduceMin", "ReduceProd",   "ReduceSum",       "ReduceSumSquare"};

Values emit_again(const Rule& r, const Values& inputs) {
  return emit(r.output_count(), r.is("Scatter") ? "ScatterElements" : r.op_type(), inputs,
              r.attributes({builder_mark}));
}

Values with_wide_indices(const Rule& r, const IndexedOp& op) {
  Values inputs = r.inputs();
  const int end = std::min(op.first + op.count, r.input_count());
  bool is_standard = true;
  for (int i = op.first; i < end; ++i) {
    if (has_type(inputs[i], integers) && !has_type(inputs[i], op.allowed)) is_standard = false;
  }
  if (is_standard) return {};
  for (int i = op.first; i < end; ++i) {
    if (has_type(inputs[i], integers)) inputs[i] = cast(inputs[i], DType::int64);
  }
  return emit_again(r, inputs);
}

Values with_one_integer_type(const Rule& r) {
  Values inputs = r.inputs();
  const auto any_is = [&](DType dtype) {
    return std::ranges::any_of(inputs, [&](Value x) { return has_type(x, dtype); });
  };
  if (!any_is(DType::int32) || !any_is(DType::int64)) return {};
  for (Value& input : inputs) {
    if (has_type(input, DType::int64)) input = cast(input, DType::int32);
  }
  return emit_again(r, inputs);
}

/// float16 times one float32 number is float16.
Values scale_halves(const Rule& r) {
  for (const int i : {0, 1}) {
    const Value x = r.input(i);
    const Value factor = r.input(1 - i);
    if (has_type(x, DType::float16) && has_type(factor, DType::float32) && factor.has_shape() && factor.count() == 1)
      return cast(widened(x) * factor, DType::float16);
  }
  return {};
}

/// PopART's running variance is unbiased, as that of its own op is. Each of the inputs may be float16 or float32.
Values read_batch_normalization(const Rule& r) {
  if (r.input_count() != 5 || !std::ranges::all_of(r.inputs(), [](Value x) { return has_type(x, floats); })) return {};
  const bool is_mixed = r.input(1).dtype() != r.input(2).dtype() || r.input(3).dtype() != r.input(4).dtype();
  const bool tracks = is_marked(r) && r.output_count() == 5;
  if (!tracks && !(is_mixed && r.output_count() == 1)) return {};
  if (r.attribute_or("is_test", 0) != 0 || r.attribute_or("training_mode", 0) != 0) return {};
  Values inputs = r.inputs();
  if (inputs[1].dtype() != inputs[2].dtype()) {
    for (const int i : {1, 2}) inputs[i] = widened(inputs[i]);
  }
  const Attributes attributes = {{"epsilon", r.attribute<double>("epsilon")},
                                 {"momentum", r.attribute<double>("momentum")}};
  if (r.attribute_or("spatial", 1) != 0)
    return emit(r.output_count(), "ai.graphcore.BatchNormalization", inputs, attributes);

  // Each element of a sample is a channel.
  for (int i = 0; i < 5; ++i) inputs[i] = i == 0 ? emit("Flatten", {inputs[i]}) : reshape(inputs[i], ints({-1}));
  Values results = emit(r.output_count(), "ai.graphcore.BatchNormalization", inputs, attributes);
  for (int i = 0; i < r.output_count(); ++i) results[i] = reshape(results[i], shape_of(r.input(i == 0 ? 0 : 3)));
  return results;
}

/// An empty list of axes means none, where ONNX takes it for all.
Values read_reduction(const Rule& r) {
  if (!is_marked(r) || !r.input(0) || !r.has_attribute("axes") || !r.attribute<Ints>("axes").empty()) return {};
  return reduce(r.op_type(), unsqueeze(r.input(0), {-1}), {-1});
}

/// The bounds of float16 may be float32.
Values read_clip(const Rule& r) {
  Values inputs = r.inputs();
  const auto is_wide = [](Value x) { return has_type(x, DType::float32); };
  if (!has_type(r.input(0), DType::float16) || std::ranges::none_of(inputs, is_wide)) return {};
  for (Value& bound : inputs) bound = is_wide(bound) ? cast(bound, DType::float16) : bound;
  return emit_again(r, inputs);
}

/// The scales, with 1 where an axis keeps its length.
Value scales_that_act(Value x, Value scales) {
  const Value lengths = cast(shape_of(x), scales.dtype());
  return where(equal(emit("Floor", {lengths * scales}), lengths), 1.0, scales);
}

/// The nearest_mode "pytorch" rounds down, takes asymmetric coordinates whatever the node says, and leaves an axis
/// alone if its length stays.
Values read_resize(const Rule& r) {
  const bool is_pytorch = r.attribute_or("nearest_mode", std::string()) == "pytorch";
  const bool has_narrow_sizes = has_type(r.input(3), integers) && !has_type(r.input(3), DType::int64);
  if (!r.input(0) || (!is_pytorch && !has_narrow_sizes)) return {};
  Values inputs = r.inputs();
  if (has_narrow_sizes) inputs[3] = cast(inputs[3], DType::int64);
  if (!is_pytorch) return emit_again(r, inputs);

  if (r.input_count() == 2) inputs.insert(inputs.begin() + 1, Value());  // opset 10 has no roi
  const bool by_scales = inputs.size() == 3 || (inputs.size() > 3 && !inputs[3]);
  if (by_scales && inputs[2] && r.attribute<std::string_view>("mode") == "nearest")
    inputs[2] = scales_that_act(inputs[0], inputs[2]);
  Attributes attributes = r.attributes({builder_mark, "nearest_mode", "coordinate_transformation_mode"});
  attributes.emplace_back("nearest_mode", "floor");
  attributes.emplace_back("coordinate_transformation_mode", "asymmetric");
  return emit("Resize", inputs, attributes);
}

/// Of an odd padding that output_shape implies, PopART puts the larger part at the other end than ONNX does.
Values read_conv_transpose(const Rule& r) {
  if (!is_marked(r) || !r.has_attribute("output_shape")) return {};
  Attributes attributes = r.attributes({builder_mark, "auto_pad", "pads"});
  attributes.emplace_back("auto_pad",
                          r.attribute<std::string_view>("auto_pad") == "SAME_UPPER" ? "SAME_LOWER" : "SAME_UPPER");
  return emit("ConvTranspose", r.inputs(), attributes);
}

/// Joins the items of a stack along one of their axes.
Value joined(Value stack, int64_t item_axis) {
  const int axis = normalize_axis(item_axis, stack.rank() - 1);
  Ints perm(stack.rank() - 1);
  std::iota(perm.begin(), perm.end(), 1);
  perm.insert(perm.begin() + axis, 0);
  const Value x = transpose(stack, perm);
  const Value length = shape_of(x, axis, axis + 1) * shape_of(x, axis + 1, axis + 2);
  return reshape(x, concat({shape_of(x, 0, axis), length, shape_of(x, axis + 2)}));
}

/// PopART's slices keep the scanned axis, with the size 1, and its results are concatenated instead of stacked.
Values read_scan(const Rule& r) {
  if (!is_marked(r) || !r.has_attribute("num_scan_inputs") || !r.input(0) || r.has_attribute("directions")) return {};
  const auto scanned = r.attribute<int>("num_scan_inputs");
  const int states = r.input_count() - scanned;
  if (scanned < 1 || states < 0) return {};
  const auto axis_of = [&](const char* name, int k) {
    const Ints axes = r.attribute_or(name, Ints());
    return k < std::ssize(axes) ? axes[k] : 0;
  };
  Values inputs = r.inputs();
  Ints input_axes;
  for (int k = 0; k < scanned; ++k) {
    Value& table = inputs[states + k];
    require(table && table.has_rank(), "the rank of scanned input ", k, " must be known");
    input_axes.push_back(normalize_axis(axis_of("scan_input_axes", k), table.rank()));
    table = unsqueeze(table, {input_axes.back() + 1});
  }
  Attributes attributes = r.attributes({builder_mark, "scan_input_axes", "scan_output_axes"});
  attributes.emplace_back("scan_input_axes", input_axes);
  Values results = emit(r.output_count(), "Scan", inputs, attributes);
  for (int k = states; k < r.output_count(); ++k)
    results[k] = joined(results[k], axis_of("scan_output_axes", k - states));
  return results;
}

/// Nothing, for a node that means what ONNX says.
Values read_node(Rule& r) {
  if (r.is("BatchNormalization")) return read_batch_normalization(r);
  if (r.is("Resize")) return read_resize(r);
  if (r.is("ConvTranspose")) return read_conv_transpose(r);
  if (r.is("Scan")) return read_scan(r);
  if (r.is("Clip")) return read_clip(r);
  if (r.op_type().starts_with("Reduce")) return read_reduction(r);
  for (const IndexedOp& op : indexed_ops) {
    if (r.is(op.name)) return with_wide_indices(r, op);
  }
  if (r.is("Mul")) {
    if (Values product = scale_halves(r); !product.empty()) return product;
  }
  return is_marked(r) ? with_one_integer_type(r) : Values();
}

}  // namespace

TENON_OPS(pack) {
  const Op reader = pack.op("ai.tenon", "PopartImport", 1)
                        .doc("x. Its roles have it read the standard ops of PopART's files.")
                        .type("T", any_type)
                        .input("x", "T")
                        .output("y", "T")
                        .simplify(read_node)
                        .expansion([](Rule& r) { return r.input(0); });
  const auto reads = [&](const char* op) { reader.role(text("import:", op).c_str()); };
  for (const char* op : {"BatchNormalization", "Resize", "ConvTranspose", "Scan", "Clip"}) reads(op);
  for (const char* op : reductions) reads(op);
  for (const char* op : combining_ops) reads(op);
  for (const IndexedOp& op : indexed_ops) reads(op.name);
}

}  // namespace tenon
