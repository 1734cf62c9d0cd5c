// Ops that report a shape, or change it and keep the elements in their order.
#include "tenon/pack.hpp"

namespace tenon {
namespace {

void infer_shape(Infer& c) {
  c.set(0, {Dim()});
  const int rank = c.input(0).rank();
  const auto bound = [&](int64_t axis) { return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank); };
  const int64_t start = bound(c.attribute<int64_t>("start"));
  const int64_t end = bound(c.attribute_or<int64_t>("end", rank));
  const Dims sizes = c.input(0).dims().slice(start, end);
  c.set_value(0, {sizes.size()}, sizes);
}

void run_shape(Call& call) {
  const Shape shape = call.input(0).shape();
  const auto start = call.attribute<int64_t>("start");
  const int64_t first = std::max<int64_t>(start < 0 ? start + shape.size() : start, 0);
  std::copy_n(shape.begin() + first, call.output(0).count(), call.out<int64_t>(0));
}

void infer_size(Infer& c) {
  c.set(0, {});
  c.set_value(0, {}, {c.input(0).dims().product()});
}

/// The size that -1 stands for. Sizes on both sides cancel first, which settles it even if they are unknown or 0.
Dim missing_size(const Dims& input, const Dims& others) {
  Dims left = input;
  Dim divisor = 1;
  for (const Dim size : others) {
    const Dim* twin = std::find(left.begin(), left.end(), size);
    if (twin != left.end()) {
      left.erase(static_cast<int>(twin - left.begin()));
    } else {
      divisor = divisor * size;
    }
  }
  require(divisor.raw() != 0, "the size -1 beside ", others, " is ambiguous for the shape ", input);

  // A lone unknown size survives when the known ones divide out exactly.
  Dim known = 1;
  Dim unknown = 1;
  for (const Dim size : left) {
    Dim& product = size.known() ? known : unknown;
    product = product * size;
  }
  return known == divisor ? unknown : left.product() / divisor;
}

void infer_reshape(Infer& c) {
  c.dims(1, "shape", 1);
  const TypeView data = c.input(0);
  const Dims requested = c.sizes(1);
  const bool literal_zero = c.attribute<bool>("allowzero");
  Dims dims = requested;
  int inferred = -1;
  bool may_copy = false;  // a size that is not known yet may turn out as 0, and then stands for another
  for (int axis = 0; axis < dims.size(); ++axis) {
    if (dims[axis] == -1) {
      require(inferred < 0, "the shape ", requested, " has more than one -1");
      inferred = axis;
    } else if (dims[axis] == 0 && !literal_zero) {
      dims[axis] = data.has_rank() ? data.dim(axis) : Dim();
    } else {
      require(!dims[axis].known() || dims[axis].raw() >= 0, "the shape ", requested, " has a negative size");
      const bool has_other = data.has_rank() && axis < data.rank() && data.dim(axis) != dims[axis];
      may_copy = may_copy || (!literal_zero && !dims[axis].known() && has_other);
    }
  }
  if (inferred >= 0) {
    dims.erase(inferred);
    dims.insert(inferred, data.has_rank() && !may_copy ? missing_size(data.dims(), dims) : Dim());
  }
  if (data.has_rank()) {
    require(!differs(data.dims().product(), dims.product()), "the shape ", data.dims(), " cannot become ", requested);
  }
  c.set(0, dims);
}

void infer_flatten(Infer& c) {
  c.set(0, unknown_dims(2));
  const Dims dims = c.input(0).dims();
  const auto given = c.attribute<int64_t>("axis");
  const int axis = given == dims.size() ? dims.size() : normalize_axis(given, dims.size());
  c.set(0, {dims.product(0, axis), dims.product(axis)});
}

/// Which of `rank` axes are listed.
PerAxis<bool> listed_axes(const Ints& axes, int rank) {
  auto listed = PerAxis<bool>::filled(rank, false);
  for (const int64_t axis : axes) {
    require(!std::exchange(listed[normalize_axis(axis, rank)], true), "the axes ", axes, " name an axis twice");
  }
  return listed;
}

void infer_squeeze(Infer& c) {
  const Dims dims = c.input(0).dims();
  Dims kept;
  if (c.input(1)) {
    c.set(0, unknown_dims(dims.size() - c.input(1).count()));
    const PerAxis<bool> listed = listed_axes(c.value(1).ints(), dims.size());
    for (int axis = 0; axis < dims.size(); ++axis) {
      require(!listed[axis] || !differs(dims[axis], 1), "axis ", axis, " of the shape ", dims, " is not of size 1");
      if (!listed[axis]) kept.push_back(dims[axis]);
    }
  } else {
    for (const int64_t size : c.input(0).shape()) {
      if (size != 1) kept.push_back(size);
    }
  }
  c.set(0, kept);
}

void infer_unsqueeze(Infer& c) {
  Dims dims = c.input(0).dims();
  const Dims unknown = unknown_dims(dims.size() + c.input(1).count());
  c.set(0, unknown);
  const PerAxis<bool> listed = listed_axes(c.value(1).ints(), unknown.size());
  for (int axis = 0; axis < listed.size(); ++axis) {
    if (listed[axis]) dims.insert(axis, 1);
  }
  c.set(0, dims);
}

/// Completes an op whose output is its first input under another shape.
Op reshapes(const Op& op, void (*infer)(Infer&)) {
  return op.type("T", any_or_string)
      .shape(infer)
      .gradient([](Gradient& g) { g.set(0, reshape(g.output_grad(0), shape_of(g.input(0)))); })
      .kernel(any_or_string, view_input);
}

Values axes_as_input(Rule& r) {
  return emit(r.op_type(), {r.input(0), r.has_attribute("axes") ? ints(r.attribute<Ints>("axes")) : Value()});
}

Values pass_through(Rule& r) { return r.input(0); }

}  // namespace

TENON_OPS(pack) {
  pack.op("Identity", 1)
      .role("identity")
      .doc("Gives its input.")
      .input("input", "V", param::any_kind)
      .output("output", "V", param::any_kind)
      .type("V", any_or_string)
      .traits(trait::identity)
      .simplify(pass_through)
      .expansion(pass_through);

  pack.op("Shape", 1)
      .doc("The sizes of axes [start, end).")
      .input("data", "T", param::shape_only)
      .output("shape", DType::int64)
      .type("T", any_or_string)
      .attribute("start", 0)
      .optional<int64_t>("end")
      .shape(infer_shape)
      .kernel(any_or_string, run_shape);

  pack.op("Size", 1)
      .doc("The number of elements.")
      .input("data", "T", param::shape_only)
      .output("size", DType::int64)
      .type("T", any_or_string)
      .shape(infer_size)
      .kernel(any_or_string, [](Call& call) { *call.out<int64_t>(0) = call.input(0).count(); });

  reshapes(pack.op("Reshape", 5)
               .doc("The same elements in another shape, where -1 is inferred and 0 keeps a size unless allowzero.")
               .role("reshape")
               .input("data", "T", param::moved)
               .input("shape", DType::int64)
               .output("reshaped", "T")
               .attribute("allowzero", 0),
           infer_reshape)
      .example("[2, 3, 4], [2]{0, -1}")
      .example("[2, 3, 4], [2]{4, 6}");

  reshapes(pack.op("Flatten", 1)
               .doc("A matrix whose rows are the axes before `axis`, and whose columns are the rest.")
               .input("input", "T")
               .output("output", "T")
               .attribute("axis", 1),
           infer_flatten);

  const char* squeeze_doc = "Removes the given axes of size 1, or all of them.";
  pack.op("Squeeze", 1)
      .doc(squeeze_doc)
      .input("data", "T")
      .output("squeezed", "T")
      .type("T", any_or_string)
      .optional<Ints>("axes")
      .expansion(axes_as_input);
  reshapes(pack.op("Squeeze", 13)
               .doc(squeeze_doc)
               .input("data", "T", param::moved)
               .input("axes", DType::int64, param::optional)
               .output("squeezed", "T"),
           infer_squeeze);

  const char* unsqueeze_doc = "Inserts axes of size 1, which are numbered as in the result.";
  pack.op("Unsqueeze", 1)
      .doc(unsqueeze_doc)
      .input("data", "T")
      .output("expanded", "T")
      .type("T", any_or_string)
      .required<Ints>("axes")
      .expansion(axes_as_input)
      .example("[2, 3] <axes = [1]>");
  reshapes(pack.op("Unsqueeze", 13)
               .doc(unsqueeze_doc)
               .input("data", "T", param::moved)
               .input("axes", DType::int64)
               .output("expanded", "T"),
           infer_unsqueeze)
      .example("[2, 3], [1]{1}");
}

}  // namespace tenon
