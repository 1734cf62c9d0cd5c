// Ops that ONNX once had as experiments. They are in the default domain, and old files of image models still hold them.
#include "plugins/microsoft/schema.hpp"

namespace tenon {
namespace {

Values scale_image(Rule& r) {
  const Value x = r.input(0);
  expect_dims(x, "input", unknown_dims(4));
  const Value scaled = widened(x) * r.attribute<double>("scale");
  const Floats bias = r.attribute_or("bias", Floats());
  if (bias.empty()) return cast(scaled, x.dtype());
  require(!differs(dim_of(x, 1), std::ssize(bias)), "bias has ", bias.size(), " numbers, but there are ", dim_of(x, 1),
          " channels");
  return cast(scaled + per_channel(constant(scaled.dtype(), {std::ssize(bias)}, bias), x), x.dtype());
}

/// Slice clamps its bounds, so Reshape sees to it that the result has the size that was asked for.
Values crop(Rule& r) {
  const Value x = r.input(0);
  expect_dims(x, "input", unknown_dims(4));
  const auto border = r.attribute<Ints>("border");
  const Ints scale = r.attribute_or("scale", Ints());
  const auto are_sizes = [](const Ints& items) {
    return std::ranges::all_of(items, [](int64_t item) { return item >= 0 && item <= INT32_MAX; });
  };
  require(border.size() == 4 && are_sizes(border), "border is ", border,
          ", but left, top, right and bottom are expected");
  require((scale.empty() || scale.size() == 2) && are_sizes(scale), "scale is ", scale,
          ", but a height and a width are expected");
  const Value start = ints({border[1], border[0]});
  const Value size = scale.empty() ? shape_of(x, 2) - start - ints({border[3], border[2]}) : ints(scale);
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t needed = border[1 - axis] + (scale.empty() ? border[3 - axis] : scale[axis]);
    const Dim found = dim_of(x, 2 + axis);
    require(!found.known() || needed <= found.raw(), "the crop needs ", needed, " pixels along an axis of ", found);
  }
  return reshape(emit("Slice", {x, start, start + size, ints({2, 3})}), concat({shape_of(x, 0, 2), size}));
}

Op image_schema(const Pack& pack, const char* name, const char* doc) {
  return pack.op(name, 1).doc(doc).type("T", floats).input("input", "T").output("output", "T");
}

}  // namespace

TENON_OPS(pack) {
  image_schema(pack, "Affine", "alpha input + beta")
      .attribute("alpha", 1.0F)
      .attribute("beta", 0.0F)
      .expansion([](Rule& r) {
        return cast(widened(r.input(0)) * r.attribute<double>("alpha") + r.attribute<double>("beta"),
                    r.input(0).dtype());
      });

  image_schema(pack, "ImageScaler", "Scales images [N, C, H, W], and adds a bias for each channel.")
      .attribute("scale", 1.0F)
      .optional<Floats>("bias")
      .expansion(scale_image)
      .example("[1, 2, 3, 4] <scale = 0.5, bias = [1.0, 2.0]>");

  image_schema(pack, "Crop", "Cuts borders off images [N, C, H, W]; or with scale, keeps that height and width.")
      .required<Ints>("border")
      .optional<Ints>("scale")
      .expansion(crop)
      .example("[1, 2, 5, 6] <border = [1, 2, 1, 0]>");
}

}  // namespace tenon
