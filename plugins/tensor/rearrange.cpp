// Ops that reorder or repeat the elements of one tensor.
#include <numeric>

#include "plugins/common/index_arithmetic.hpp"
#include "plugins/common/strided_copy.hpp"
#include "plugins/tensor/movement.hpp"

namespace tenon {
namespace {

void infer_transpose(Infer& c) {
  const int rank = c.has_attribute("perm") ? static_cast<int>(c.attribute<Ints>("perm").size()) : c.input(0).rank();
  const Dims dims = c.dims(0, "data", rank);
  Dims permuted;
  for (const int64_t axis : permutation(c, rank)) permuted.push_back(dims[axis]);
  c.set(0, permuted);
}

void transpose_gradient(Gradient& g) {
  if (!g.has_attribute("perm")) return g.set(0, emit("Transpose", {g.output_grad(0)}));
  const Ints perm = permutation(g, g.output(0).rank());
  Ints inverse(perm.size());
  for (size_t axis = 0; axis < perm.size(); ++axis) inverse[perm[axis]] = static_cast<int64_t>(axis);
  g.set(0, transpose(g.output_grad(0), inverse));
}

Values drop_idle_transpose(Rule& r) {
  if (!r.input(0).has_rank()) return {};
  const Ints perm = permutation(r, r.input(0).rank());
  return std::is_sorted(perm.begin(), perm.end()) ? Values(r.input(0)) : Values();
}

Run prepare_transpose(Prepare& p) {
  const Strides dense = row_major(p.input(0).shape());
  Placement from;
  for (const int64_t axis : permutation(p, dense.size())) from.strides.push_back(dense[axis]);
  return read_box(p, p.output(0).shape(), from);
}

/// The elements of a vector of sizes, none of which may be negative.
Dims read_sizes(const Infer& c, int i, const char* name) {
  c.dims(i, name, 1);
  const Dims sizes = c.sizes(i);
  for (const Dim size : sizes) require(!size.known() || size.raw() >= 0, name, " has a negative size: ", sizes);
  return sizes;
}

Run prepare_expand(Prepare& p) {
  const Shape shape = p.output(0).shape();
  return read_box(p, shape, {broadcast_strides(p.input(0).shape(), shape)});
}

void infer_tile(Infer& c) {
  const Dims repeats = read_sizes(c, 1, "repeats");
  Dims dims = c.dims(0, "input", repeats.size());
  for (int axis = 0; axis < dims.size(); ++axis) dims[axis] = dims[axis] * repeats[axis];
  c.set(0, dims);
}

// The output is [repeats[0], size[0], repeats[1], size[1], ...] with each pair merged.
void tile_gradient(Gradient& g) {
  const Value x = g.input(0);
  if (x.rank() == 0) return g.set(0, g.output_grad(0));
  Values pairs;
  Ints repeated;
  for (int axis = 0; axis < x.rank(); ++axis) {
    pairs.append({slice(g.input(1), 0, axis, axis + 1), axis_size(x, axis)});
    repeated.push_back(2 * axis);
  }
  g.set(0, reduce("ReduceSum", reshape(g.output_grad(0), concat(pairs)), repeated));
}

Run prepare_tile(Prepare& p) {
  const Shape shape = p.input(0).shape();
  const Strides dense = row_major(shape);
  const Ints repeats = p.value(1).ints();
  Shape box;
  Placement from;
  const auto add_axis = [&](int64_t size, int64_t stride) {
    if (size == 1) return;
    box.push_back(size);
    from.strides.push_back(stride);
  };
  for (int axis = 0; axis < shape.size(); ++axis) {
    add_axis(repeats[axis], 0);
    add_axis(shape[axis], dense[axis]);
  }
  return read_box(p, box, from);
}

/// The parts of an image's shape, and the side of the blocks that DepthToSpace or SpaceToDepth moves.
struct Blocks {
  explicit Blocks(const Rule& r) : image(r.input(0)), side(r.attribute<int32_t>("blocksize")), block(ints({side})) {
    require(side > 0, "blocksize must be positive, but is ", side);
    require(!image.has_rank() || image.rank() == 4, "the input must have rank 4");
  }

  Value size(int axis) const { return axis_size(image, axis); }

  Value size_over(int axis, int64_t divisor) const {
    const Dim dim = image.has_rank() ? image.dim(axis) : Dim();
    require(!dim.known() || dim.raw() % divisor == 0, "the size ", dim, " of axis ", axis, " is no multiple of ",
            divisor);
    return size(axis) / ints({divisor});
  }

  Value image;
  int64_t side;
  Value block;
};

Values expand_depth_to_space(Rule& r) {
  const Blocks b(r);
  const Value channels = b.size_over(1, b.side * b.side);
  const bool blocks_first = r.attribute<std::string_view>("mode") == "DCR";
  const Value depth = blocks_first ? concat({b.block, b.block, channels}) : concat({channels, b.block, b.block});
  const Value split = reshape(b.image, concat({b.size(0), depth, b.size(2), b.size(3)}));
  const Value moved = transpose(split, blocks_first ? Ints{0, 3, 4, 1, 5, 2} : Ints{0, 1, 4, 2, 5, 3});
  return reshape(moved, concat({b.size(0), channels, b.size(2) * b.block, b.size(3) * b.block}));
}

Values expand_space_to_depth(Rule& r) {
  const Blocks b(r);
  const Value height = b.size_over(2, b.side);
  const Value width = b.size_over(3, b.side);
  const Value split = reshape(b.image, concat({b.size(0), b.size(1), height, b.block, width, b.block}));
  const bool blocks_first = r.attribute<std::string_view>("mode") == "DCR";
  const Value moved = transpose(split, blocks_first ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4});
  return reshape(moved, concat({b.size(0), b.size(1) * b.block * b.block, height, width}));
}

void infer_reverse_sequence(Infer& c) {
  const auto batch_axis = c.attribute<int>("batch_axis");
  const auto time_axis = c.attribute<int>("time_axis");
  require(std::min(batch_axis, time_axis) == 0 && std::max(batch_axis, time_axis) == 1,
          "batch_axis and time_axis must be 0 and 1 in some order, but are ", batch_axis, " and ", time_axis);
  like_input(c);
  require(c.input(0).rank() >= 2, "the input has the shape ", c.input(0).dims(), ", but needs two axes");
  c.expect(1, "sequence_lens", {c.input(0).dim(batch_axis)});
}

void run_reverse_sequence(Call& call) {
  const TensorView x = call.input(0);
  const auto time_axis = call.attribute<int>("time_axis");
  const Strides strides = row_major(x.shape());
  const int64_t steps = x.size(time_axis);
  const int64_t row = strides[1] * size_of(x.dtype());
  const int64_t step = strides[time_axis] * size_of(x.dtype());
  for (int64_t sample = 0; sample < x.size(1 - time_axis); ++sample) {
    const int64_t length = call.in<int64_t>(1)[sample];
    require(length >= 0 && length <= steps, "the length ", length, " is out of range for ", steps, " steps");
    const int64_t start = sample * strides[1 - time_axis] * size_of(x.dtype());
    for (int64_t t = 0; t < steps; ++t) {
      const int64_t source = t < length ? length - 1 - t : t;
      std::memcpy(call.output(0).raw() + start + t * step, x.raw() + start + source * step, row);
    }
  }
}

}  // namespace

Ints permutation(const AttributeReader& transpose, int rank) {
  Ints reversed(rank);
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  Ints perm = transpose.attribute_or("perm", reversed);
  require(std::is_permutation(perm.begin(), perm.end(), reversed.begin(), reversed.end()), "perm ", perm,
          " is not an order of ", rank, " axes");
  return perm;
}

Run read_box(Prepare& p, const Shape& box, const Placement& from) {
  const StridedCopy copy(p.input(0).dtype(), box, Placement::dense(box), from);
  if (!copy.contiguous()) return [copy](Call& call) { copy(call.output(0).raw(), call.input(0).raw()); };
  p.view(0, 0, from.offset);
  return {};
}

TENON_OPS(pack) {
  pack.op("Transpose", 1)
      .doc("Reorders the axes; by default it reverses them.")
      .role("transpose")
      .input("data", "T")
      .output("transposed", "T")
      .type("T", any_or_string)
      .optional<Ints>("perm")
      .simplify(drop_idle_transpose)
      .shape(infer_transpose)
      .gradient(transpose_gradient)
      .kernel(any_or_string, prepare_transpose)
      .example(
          "(float[2, 3, 4] x) => (float[4, 3, 2] y) { t = Transpose <perm = [1, 0, 2]> (x)  "
          "y = Transpose <perm = [2, 0, 1]> (t) }");

  pack.op("Expand", 8)
      .doc("Broadcasts the input against a shape.")
      .input("input", "T", param::broadcasts)
      .input("shape", DType::int64)
      .output("output", "T")
      .type("T", any_or_string)
      .shape([](Infer& c) { c.set(0, broadcast(c.input(0).dims(), read_sizes(c, 1, "shape"))); })
      .gradient([](Gradient& g) { g.set(0, g.output_grad(0)); })
      .kernel(any_or_string, prepare_expand);

  pack.op("Tile", 6)
      .doc("Repeats the whole input along each axis.")
      .input("input", "T")
      .input("repeats", DType::int64)
      .output("output", "T")
      .type("T", any_or_string)
      .shape(infer_tile)
      .gradient(tile_gradient)
      .kernel(any_or_string, prepare_tile)
      .example("[2, 3], [2]{2, 3}")
      .example("[2, 3], [2]{1, 1}");

  pack.op("DepthToSpace", 1)
      .doc("Spreads an image's channels over square blocks of pixels.")
      .input("input", "T")
      .output("output", "T")
      .type("T", any_or_string)
      .required<int64_t>("blocksize")
      .choice("mode", {"DCR", "CRD"})
      .expansion(expand_depth_to_space)
      .example("[2, 8, 2, 3] <blocksize = 2>");

  pack.op("SpaceToDepth", 1)
      .doc("Stacks an image's square blocks of pixels into channels.")
      .input("input", "T")
      .output("output", "T")
      .type("T", any_or_string)
      .required<int64_t>("blocksize")
      .choice("mode", {"DCR", "CRD"})
      .expansion(expand_space_to_depth)
      .example("[2, 3, 4, 6] <blocksize = 2>");

  pack.op("ReverseSequence", 10)
      .doc("Reverses the first sequence_lens[b] steps of each sample b.")
      .input("input", "T")
      .input("sequence_lens", DType::int64)
      .output("Y", "T")
      .type("T", any_or_string)
      .attribute("batch_axis", 1)
      .attribute("time_axis", 0)
      .shape(infer_reverse_sequence)
      .gradient([](Gradient& g) {
        g.set(0, emit("ReverseSequence", {g.output_grad(0), g.input(1)}, g.attributes()));
      })
      .kernel(any_or_string, run_reverse_sequence)
      .example("[4, 3, 2], [3] in 0..4");
}

}  // namespace tenon
