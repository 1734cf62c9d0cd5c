// Padding and cropping.
#include "plugins/common/index_arithmetic.hpp"
#include "plugins/tensor/movement.hpp"

namespace tenon {
namespace {

/// What is added before and after each axis; a negative amount crops.
struct Margins {
  Margins(const Signature& node, int rank) : before(Shape::filled(rank, 0)), after(before) {
    const Ints axes = chosen_axes(node, 3, rank, rank);
    const Ints pads = node.value(1).ints();
    require(pads.size() == 2 * axes.size(), "pads has ", pads.size(), " elements, but ", 2 * axes.size(),
            " are expected");
    for (size_t k = 0; k < axes.size(); ++k) {
      before[axes[k]] = pads[k];
      after[axes[k]] = pads[axes.size() + k];
    }
  }

  Shape before;
  Shape after;
};

void infer_pad(Infer& c) {
  Dims dims = c.input(0).dims();
  c.set(0, unknown_dims(dims.size()));
  const TypeView fill = c.input(2);
  require(!fill || !fill.has_shape() || fill.count() <= 1, "constant_value must be a scalar");
  const Margins margins(c, dims.size());
  for (int axis = 0; axis < dims.size(); ++axis) {
    const Dim added = Dim(margins.before[axis]) + margins.after[axis];
    dims[axis] = dims[axis] + added;
    require(added.known() && (!dims[axis].known() || dims[axis].raw() >= 0), "the pads ", c.value(1).ints(),
            " crop more than the shape ", c.input(0).dims(), " has");
  }
  c.set(0, dims);
}

void pad_gradient(Gradient& g) {
  const Value x = g.input(0);
  const Value pads = g.input(1);
  const Value axes = g.input(3);
  const Value dy = g.output_grad(0);
  if (g.attribute<std::string_view>("mode") != "constant") {
    g.zero(2);
    const auto pad = [&](Value positions) { return emit("Pad", {positions, pads, Value(), axes}, g.attributes()); };
    return g.set(0, gradient_by_positions(x, dy, pad));
  }
  g.set(0, emit("Pad", {dy, -pads, Value(), axes}));
  if (g.needs(2)) {
    const Value border = emit("Pad", {zeros_like(x), pads, scalar(x.dtype(), 1), axes});
    g.set(2, expand(reduce("ReduceSum", dy * border), shape_of(g.input(2))));
  }
}

/// Plans the copies that fill the output around its written box, one axis at a time.
class Border {
 public:
  Border(const Prepare& p, const Shape& box, const Placement& placement)
      : dtype_(p.input(0).dtype()), mode_(p.attribute<std::string>("mode")), box_(box), placement_(placement) {}

  /// Extends the written box by `amount` positions: after its end if `side` is 1, and before its start if it is -1.
  /// `size` is the axis's size before any padding.
  void grow(int axis, int side, int64_t amount, int64_t size) {
    require(amount <= 0 || size > 0 || mode_ == "constant", "an empty axis cannot be padded in the mode ", mode_);
    while (amount > 0) {
      // Edge and constant padding repeat one element. The others copy the whole periods that are written so far.
      const int64_t period = mode_ == "wrap" ? size : mode_ == "reflect" ? size - 1 : 0;
      const int64_t reach = period > 0 ? (box_[axis] - (size - period)) / period * period : amount;
      const int64_t length = std::min(amount, reach);
      const int64_t edge = side > 0 ? box_[axis] - 1 : 0;
      const Placement to = placement_.shifted(axis, side > 0 ? edge + 1 : -length);
      Placement from = placement_.shifted(axis, edge);
      if (mode_ == "constant") {
        from = {Strides::filled(box_.size(), 0)};
      } else if (period == 0) {
        from.strides[axis] = 0;
      } else if (mode_ == "wrap") {
        from = to.shifted(axis, -side * reach);
      } else {
        from = from.shifted(axis, side > 0 ? -1 : length);
        from.strides[axis] *= -1;
      }
      Shape strip = box_;
      strip[axis] = length;
      copies.emplace_back(dtype_, strip, to, from);
      box_[axis] += length;
      if (side < 0) placement_ = to;
      amount -= length;
    }
  }

  std::vector<StridedCopy> copies;

 private:
  DType dtype_;
  std::string mode_;
  Shape box_;
  Placement placement_;
};

Run prepare_pad(Prepare& p) {
  const Shape padded = p.output(0).shape();
  Shape kept = p.input(0).shape();
  Placement from = Placement::dense(kept);
  Placement to = Placement::dense(padded);
  Margins margins(p, kept.size());
  for (int axis = 0; axis < kept.size(); ++axis) {
    const int64_t cropped = std::clamp<int64_t>(margins.before[axis], -kept[axis], 0);
    margins.before[axis] = std::clamp<int64_t>(margins.before[axis], 0, padded[axis]);
    kept[axis] = std::min(kept[axis] + cropped, padded[axis] - margins.before[axis]);
    from = from.shifted(axis, -cropped);
    to = to.shifted(axis, margins.before[axis]);
  }
  if (kept == padded) return read_box(p, kept, from);

  const StridedCopy inside(p.input(0).dtype(), kept, to, from);
  Border border(p, kept, to);
  for (int axis = kept.size() - 1; axis >= 0; --axis) {
    border.grow(axis, 1, padded[axis] - kept[axis] - margins.before[axis], kept[axis]);
    border.grow(axis, -1, margins.before[axis], kept[axis]);
  }
  const bool constant = p.attribute<std::string_view>("mode") == "constant";
  return [inside, constant, copies = std::move(border.copies)](Call& call) {
    alignas(uint64_t) static constexpr std::byte zero[sizeof(uint64_t)] = {};
    std::byte* y = call.output(0).raw();
    const std::byte* fill = call.input(2) && call.input(2).count() > 0 ? call.input(2).raw() : zero;
    inside(y, call.input(0).raw());
    for (const StridedCopy& copy : copies) copy(y, constant ? fill : y);
  };
}

Values pads_as_input(Rule& r) {
  const Value x = r.input(0);
  const Value fill = scalar(x.dtype(), r.attribute<double>("value"));
  return emit("Pad", {x, ints(r.attribute<Ints>("pads")), fill}, r.attributes({"pads", "value"}));
}

// Division rounds towards zero, so an odd element is added or removed at the end.
Values expand_center_crop_pad(Rule& r) {
  const Value x = r.input(0);
  const Value axes = r.has_attribute("axes") ? ints(r.attribute<Ints>("axes")) : Value();
  const Value added = cast(r.input(1), DType::int64) - (axes ? gather(shape_of(x), axes) : shape_of(x));
  const Value before = added / 2;
  return emit("Pad", {x, concat({before, added - before}), Value(), axes});
}

}  // namespace

TENON_OPS(pack) {
  const char* pad_doc = "Adds elements before and after each axis, or removes them where pads are negative.";
  pack.op("Pad", 2)
      .doc(pad_doc)
      .input("data", "T")
      .output("output", "T")
      .type("T", numbers)
      .required<Ints>("pads")
      .attribute("value", 0.0F)
      .choice("mode", {"constant", "reflect", "edge"})
      .expansion(pads_as_input)
      .example("[2, 3] <pads = [1, 0, 0, 2]>");
  pack.op("Pad", 11)
      .doc(pad_doc)
      .input("data", "T")
      .input("pads", DType::int64)
      .input("constant_value", "T", param::optional | param::setting)
      .input("axes", index_types, param::optional)
      .output("output", "T")
      .type("T", any_or_string)
      .choice("mode", {"constant", "reflect", "edge", "wrap"})
      .shape(infer_pad)
      .gradient(pad_gradient)
      .kernel(any_or_string, prepare_pad)
      .example("[2, 3], [4]{1, 0, 0, 2}, []")
      .example(R"([3, 4], [4]{1, 0, -1, 2} <mode = "reflect">)");

  pack.op("CenterCropPad", 18)
      .doc("Crops or pads with zeros to the given sizes, keeping the centre.")
      .input("input_data", "T")
      .input("shape", index_types)
      .output("output_data", "T")
      .type("T", any_or_string)
      .optional<Ints>("axes")
      .expansion(expand_center_crop_pad);
}

}  // namespace tenon
