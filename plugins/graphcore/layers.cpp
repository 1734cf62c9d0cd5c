// Normalization, convolution and dropout, as the standard ops with Graphcore's conventions around them.
#include "plugins/graphcore/schema.hpp"

namespace tenon {
namespace {

/// The product of the sizes from `axis` on, as a vector of one.
Value size_from(Value x, int64_t axis) { return reduce("ReduceProd", shape_of(x, axis), {}, true); }

Values expand_group_normalization(Rule& r) {
  const DType dtype = r.input(0).dtype();
  Values inputs = r.inputs();
  if (integers.contains(dtype)) std::ranges::transform(inputs, inputs.begin(), as_real);
  const Value y = cast(emit("GroupNormalization", inputs, r.attributes()), dtype);
  const Value x = widened(inputs[0]);
  const auto groups = r.attribute<int64_t>("num_groups");
  const Value rows = reshape(x, concat({shape_of(x, 0, 1) * ints({groups}), size_from(x, 1) / ints({groups})}));
  const Value mean = reduce("ReduceMean", rows, {1});
  const Value deviation = rows - unsqueeze(mean, {1});
  const Value variance = reduce("ReduceMean", deviation * deviation, {1});
  return {y, cast(mean, y.dtype()), cast(1 / emit("Sqrt", {variance + r.attribute<double>("epsilon")}), y.dtype())};
}

Values expand_batch_normalization(Rule& r) {
  require(r.output_count() == 1 || r.output_count() == 5, "it has ", r.output_count(), " outputs, but makes 1 or 5");
  const Attribute epsilon("epsilon", r.attribute<double>("epsilon"));
  const Value x = r.input(0);
  const Value mean = widened(r.input(3));
  const Value variance = cast(r.input(4), mean.dtype());
  if (r.output_count() == 1) return emit("BatchNormalization", {x, r.input(1), r.input(2), mean, variance}, {epsilon});

  // From zeros and with no momentum, ONNX's running statistics are the batch's own.
  const Values batch =
      emit(3, "BatchNormalization", {x, r.input(1), r.input(2), zeros_like(mean), zeros_like(variance)},
           {epsilon, {"momentum", 0.0}, {"training_mode", 1}});
  const Value count = cast(shape_of(x, 0, 1) * size_from(x, 2), mean.dtype());
  const Value unbiased = batch[2] * where(count > 1, count / (count - 1), 1);
  // An empty batch has no statistics, and leaves the running ones as they are.
  const Value step = cast(count > 0, mean.dtype()) * (1 - r.attribute<double>("momentum"));
  const auto like = [&](int input, Value statistic) { return cast(statistic, r.input(input).dtype()); };
  return {batch[0], like(3, mean + (batch[1] - mean) * step), like(4, variance + (unbiased - variance) * step),
          like(3, batch[1]), like(4, unbiased)};
}

Values expand_normalize_image(Rule& r) {
  const Value image = r.input(0);
  const DType dtype = image.dtype() == DType::uint8 ? DType::float16 : image.dtype();
  const auto scale = r.attribute<double>("scale");
  require(scale != 0, "scale is 0, which would erase the image");
  require(r.input(1).dtype() == dtype, "offsets and scales have the type ", r.input(1).dtype(), ", but an image of ",
          image.dtype(), " needs ", dtype);
  if (image.has_rank()) {
    require(image.rank() > 0 && !differs(image.dim(-1), 3), "image has the shape ", image.dims(),
            ", but its last size must be 3");
  }
  expect_dims(r.input(1), "offsets", {3});
  expect_dims(r.input(2), "scales", {3});
  const Value offsets = as_real(r.input(1));
  const Value colors = (cast(image, offsets.dtype()) * scale - offsets) * as_real(r.input(2));
  return cast(pad_end(colors, -1, 1), dtype);
}

/// An attribute of MultiConv, which holds the values of one convolution after another.
class SharedList {
 public:
  SharedList(const Node& node, const char* name, int64_t total, int64_t fallback)
      : items_(node.attribute_or(name, Ints())) {
    if (items_.empty()) items_.assign(total, fallback);
    require(std::ssize(items_) == total, name, " has ", items_.size(), " values, but the convolutions need ", total);
  }

  Ints take(int64_t count) {
    taken_ += count;
    return {items_.begin() + taken_ - count, items_.begin() + taken_};
  }

 private:
  Ints items_;
  int64_t taken_ = 0;
};

/// Puts factor - 1 zeros between the elements along an axis.
Value dilate(Value x, int64_t axis, int64_t factor) {
  require(factor > 0, "inDilations holds ", factor, ", but each must be positive");
  if (factor == 1) return x;
  const Value shape =
      concat({shape_of(x, 0, axis), shape_of(x, axis, axis + 1) * ints({factor}), shape_of(x, axis + 1)});
  return slice(reshape(pad_end(unsqueeze(x, {axis + 1}), axis + 1, factor - 1), shape), axis, 0, 1 - factor);
}

int64_t group_count(Value x, Value w) {
  require(x.dim(1).known() && w.dim(1).known(), "the number of groups follows from the channels of x, ", x.dims(),
          ", and of w, ", w.dims(), ", so the model must fix them");
  require(w.size(1) > 0 && x.size(1) % w.size(1) == 0, "the channels of x, ", x.dims(),
          ", are no multiple of those of w, ", w.dims());
  return x.size(1) / w.size(1);
}

Value pad_and_add_bias(Value y, const Ints& pads, Value bias) {
  Ints spatial;
  for (int axis = 2; axis < y.rank(); ++axis) spatial.push_back(axis);
  const Value padded = emit("Pad", {y, ints(pads), Value(), ints(spatial)});
  expect_dims(bias, "a bias", {y.dim(1)});
  return bias ? padded + unsqueeze(unsqueeze(bias, {0}), spatial) : padded;
}

Values expand_multi_conv(Rule& r) {
  const int count = r.attribute<int>("numConvs");
  require(count > 0 && ceil_div(r.input_count(), 3) == count && r.output_count() == count, "numConvs is ", count,
          ", but it has ", r.input_count(), " inputs and ", r.output_count(),
          " outputs; each convolution takes x, w and a bias or \"\", and makes one output");
  int64_t all_axes = 0;
  for (int i = 0; i < count; ++i) {
    const Value x = r.input(3 * i);
    const Value w = r.input(3 * i + 1);
    require(x && w, "convolution ", i, " lacks x or w");
    require(x.rank() > 2 && x.rank() == w.rank(), "convolution ", i, " has an x of ", x.dims(), " and a w of ",
            w.dims(), ", but they need one rank of at least 3");
    all_axes += x.rank() - 2;
  }
  SharedList strides(r, "strides", all_axes, 1);
  SharedList dilations(r, "dilations", all_axes, 1);
  SharedList pads(r, "pads", 2 * all_axes, 0);
  SharedList in_dilations(r, "inDilations", all_axes, 1);
  SharedList out_pads(r, "outPads", 2 * all_axes, 0);

  Values results;
  for (int i = 0; i < count; ++i) {
    Value x = r.input(3 * i);
    const Value w = r.input(3 * i + 1);
    const Value bias = r.input(3 * i + 2);
    const int axes = x.rank() - 2;
    const Attributes window = {{"group", group_count(x, w)},
                               {"strides", strides.take(axes)},
                               {"dilations", dilations.take(axes)},
                               {"pads", pads.take(2 * axes)}};
    const Ints factors = in_dilations.take(axes);
    for (int axis = 0; axis < axes; ++axis) x = dilate(x, axis + 2, factors[axis]);
    const Ints margins = out_pads.take(2 * axes);
    results.push_back(margins == Ints(2 * axes, 0) ? emit("Conv", {x, w, bias}, window)
                                                   : pad_and_add_bias(emit("Conv", {x, w}, window), margins, bias));
  }
  return results;
}

Values expand_shaped_dropout(Rule& r) {
  const Value x = r.input(0);
  const auto shape = r.attribute<Ints>("shape");
  const auto ratio = r.attribute<double>("ratio");
  require(ratio >= 0 && ratio < 1, "ratio is ", ratio, ", but must be in [0, 1)");
  for (int back = 1; back <= std::ssize(shape) && x.has_rank(); ++back) {
    const int64_t size = shape.end()[-back];
    require(size >= 0 && back <= x.rank() && (size == 1 || !differs(x.dim(-back), size)), "shape is ", shape,
            ", which does not broadcast to ", x.dims());
  }
  if (!r.training()) return x;
  const Value ones = expand(scalar(x.dtype(), 1), ints(shape));
  return x * emit("Dropout", {ones, scalar(DType::float32, ratio), scalar(DType::boolean, 1)});
}

}  // namespace

TENON_OPS(pack) {
  graphcore_op(pack, "GroupNormalization", "Normalizes each run of channels, and gives its mean and 1 / deviation.")
      .type("T", numbers)
      .input("x", "T")
      .input("scale", "T")
      .input("bias", "T")
      .output("y", "T")
      .output("mean", "T", param::optional)
      .output("inv_std", "T", param::optional)
      .required<int64_t>("num_groups")
      .attribute("epsilon", 1e-5F)
      .expansion(expand_group_normalization)
      .example("[2, 4, 5], [4], [4] -> 3 <num_groups = 2>");

  constexpr uint32_t statistic = param::optional | param::training_only;
  graphcore_op(pack, "BatchNormalization",
               "With five outputs it uses the batch's statistics, and tracks them unbiased.")
      .type("T", floats)
      .type("T1", floats)
      .type("T2", floats)
      .type("T3", floats)
      .input("x", "T")
      .input("scale", "T1")
      .input("bias", "T1")
      .state("mean", "T2", 1, param::setting)
      .state("var", "T3", 2, param::setting)
      .output("y", "T")
      .output("new_mean", "T2", statistic)
      .output("new_var", "T3", statistic)
      .output("saved_mean", "T2", statistic)
      .output("saved_var", "T3", statistic)
      .attribute("epsilon", 1e-5F)
      .attribute("momentum", 0.9F)
      .optional<int64_t>("unbiased_variance")
      .optional<int64_t>("num_outputs")
      .expansion(expand_batch_normalization)
      .example("[2, 3, 4], [3], [3], [3], [3] in 0.5..1");

  for (const char* name : {"NormalizeImage", "NormalizeImageOp"}) {
    graphcore_op(pack, name, "(image scale - offsets) scales on three last-axis channels, and a fourth of zeros.")
        .type("T", numbers)
        .input("image", numbers)
        .input("offsets", "T", param::setting)
        .input("scales", "T", param::setting)
        .output("y", "T")
        .attribute("scale", 1.0F)
        .expansion(expand_normalize_image)
        .example("[2, 4, 3], [3], [3]");
  }

  graphcore_op(pack, "MultiConv",
               "Independent convolutions, each with three inputs: x, w and a bias that may be absent.")
      .type("T", floats)
      .input("inputs", "T", param::variadic | param::optional)
      .output("outputs", "T", param::variadic)
      .required<int64_t>("numConvs")
      .optional<Ints>("strides")
      .optional<Ints>("dilations")
      .optional<Ints>("pads")
      .optional<Ints>("inDilations")
      .optional<Ints>("outPads")
      .optional<std::string>("planType")
      .optional<int64_t>("perConvReservedTiles")
      .optional<float>("cycleBackOff")
      .hint<Floats>("__available_memory")
      .hint<Strings>("__partials_type")
      .hint<Ints>("__enable_conv_dithering")
      .expansion(expand_multi_conv)
      .example("[1, 2, 5, 5], [3, 2, 2, 2], [3] <numConvs = 1>");

  graphcore_unary(pack, "ShapedDropout", floats, "In training, dropout with a mask of `shape` that broadcasts to x.")
      .required<Ints>("shape")
      .attribute("ratio", 0.5F)
      .expansion(expand_shaped_dropout)
      .example("[2, 3, 4] <shape = [3, 1]>");
}

}  // namespace tenon
