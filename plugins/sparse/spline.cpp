// B-spline convolution on a graph's edges.
#include "plugins/sparse/scatter.hpp"

#define HWY_TARGET_INCLUDE "plugins/sparse/spline.cpp"
#include "plugins/common/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

/// For each i: to[i * to_stride + :width] += factor * x[i] * from[i * from_stride + :width]. A `to_stride` of 0 makes
/// it a vector times a matrix, and a `from_stride` of 0 an outer product.
template <class T>
void add_products(T factor, const T* x, int64_t count, const T* __restrict from, int64_t from_stride, T* __restrict to,
                  int64_t to_stride, int64_t width) {
  for (int64_t i = 0; i < count; ++i, from += from_stride, to += to_stride) {
    const T scale = factor * x[i];
    for (int64_t j = 0; j < width; ++j) to[j] += scale * from[j];
  }
}

}  // namespace
}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {
namespace {

/// Fewer multiplications are done faster than another thread starts.
constexpr int64_t thread_products = 65536;

/// The m + 1 pieces of the uniform B-spline of degree m, times m!: a row for each power of f, from the highest.
std::vector<Floats> piece_coefficients(int64_t degree) {
  if (degree == 1) return {{-1, 1}, {1, 0}};
  if (degree == 2) return {{1, -2, 1}, {-2, 2, 0}, {1, 1, 0}};
  require(degree == 3, "degree is ", degree, ", but 1, 2 or 3 is expected");
  return {{-1, 3, -3, 1}, {3, -6, 3, 0}, {-3, 0, 3, 0}, {1, 4, 1, 0}};
}

Values expand_spline_basis(Rule& r) {
  const auto degree = r.attribute<int64_t>("degree");
  const std::vector<Floats> coefficients = piece_coefficients(degree);
  const DType real = halves.contains(r.input(0).dtype()) ? DType::float32 : r.input(0).dtype();
  const Value pseudo = cast(r.input(0), real);
  const Value rank = axis_size(pseudo, 1);
  const Value sizes = reshape(cast(r.input(1), DType::int64), rank);
  const Value open = reshape(cast(r.input(2), DType::int64), rank);
  const Value pieces = ints({degree + 1});

  // What each piece contributes along each dimension: [E, D, m + 1].
  const Value position = unsqueeze(pseudo * cast(sizes - open * ints({degree}), real), {-1});
  const Value cell = emit("Floor", {position});
  Value heights = scalar(real, 0);
  for (const Floats& row : coefficients) heights = heights * (position - cell) + constant(real, {degree + 1}, row);
  heights = heights / (degree == 3 ? 6.0 : static_cast<double>(degree));
  const Value dimensions = iota(rank);
  const Value earlier_sizes = where(dimensions < along_axis(dimensions, 1), sizes, 1.0);
  const Value strides = reduce("ReduceProd", earlier_sizes, {1}, true);
  const Value offsets = emit("Mod", {cast(cell, DType::int64) + iota(pieces), along_axis(sizes, 1)}) * strides;

  // Basis function s takes piece digits[s, d] along dimension d.
  const Value functions = along_axis(iota(emit("Pow", {pieces, rank})), 1);
  const Value digits = emit("Mod", {functions / emit("Pow", {pieces, dimensions}), pieces});
  const auto chosen = [&](Value table) { return gather(emit("Flatten", {table}), dimensions * pieces + digits, 1); };
  return {cast(reduce("ReduceProd", chosen(heights), {2}), r.input(0).dtype()),
          cast(reduce("ReduceSum", chosen(offsets), {2}), DType::int32)};
}

/// Checks x, weight, basis and weight_index, and returns y's dims.
Dims weighted_dims(const Infer& c) {
  const Dims x = c.dims(0, "x", 2);
  const Dims weight = c.dims(1, "weight", 3);
  const Dims basis = c.dims(2, "basis", 2);
  same(x[1], weight[1], "the input channels of x and weight");
  c.expect(3, "weight_index", basis);
  return {same(x[0], basis[0], "the edges of x and basis"), weight[2]};
}

Value spline_weighting(Value x, Value weight, Value basis, Value index) {
  return emit("ai.graphcore.SplineWeighting", {x, weight, basis, index});
}

void spline_weighting_gradient(Gradient& g) {
  const Value x = g.input(0);
  const Value weight = g.input(1);
  const Value basis = g.input(2);
  const Value index = g.input(3);
  const Value dy = g.output_grad(0);
  g.set(0, spline_weighting(dy, transpose(weight, {0, 2, 1}), basis, index));
  g.set(1, emit("ai.tenon.SplineWeightGrad", g.inputs().append(dy)));

  // Each basis function as an edge of its own, with the weight 1.
  const auto as_rows = [](Value tensor) { return emit("Flatten", {tensor}, {{"axis", 2}}); };
  const Value repeated = as_rows(expand(unsqueeze(x, {1}), concat({shape_of(basis), axis_size(x, 1)})));
  const Value terms = spline_weighting(repeated, weight, full_like(as_rows(basis), 1), as_rows(index));
  g.set(2, reduce("ReduceSum", reshape(terms, concat({shape_of(basis), axis_size(dy, 1)})) * unsqueeze(dy, {1}), {2}));
}

Value wide_index(const Rule& r) { return cast(r.input(3), DType::int64); }

Values expand_spline_weighting(Rule& r) {
  const Value terms = emit("MatMul", {unsqueeze(r.input(0), {1, 2}), gather(r.input(1), wide_index(r))});
  return reduce("ReduceSum", terms * unsqueeze(r.input(2), {2, 3}), {1, 2});
}

Values expand_spline_weight_grad(Rule& r) {
  const Value outer = unsqueeze(r.input(0), {1, 3}) * unsqueeze(r.input(4), {1, 2});
  return gather_grad(outer * unsqueeze(r.input(2), {2, 3}), wide_index(r), r.input(1));
}

/// The sizes and checked indices of SplineWeighting or its weight gradient.
struct Weighting {
  explicit Weighting(const Prepare& p)
      : edges(p.input(2).size(0)),
        functions(p.input(2).size(1)),
        matrices(p.input(1).size(0)),
        inputs(p.input(1).size(1)),
        outputs(p.input(1).size(2)),
        scratch(p.scratch<int64_t>(edges * functions)) {}

  const int64_t* indices(const Call& call) const {
    return check_indices(call.input(3), matrices, scratch(call), Negative::refused);
  }

  /// The grain for splitting the work into `parts`.
  int64_t grain(int64_t parts) const {
    return 1 + thread_products * parts / (edges * functions * inputs * outputs + 1);
  }

  int64_t edges;
  int64_t functions;
  int64_t matrices;
  int64_t inputs;
  int64_t outputs;
  Scratch<int64_t> scratch;
};

template <class T>
Run prepare_spline_weighting(Prepare& p) {
  return [s = Weighting(p)](Call& call) {
    const int64_t* index = s.indices(call);
    const T* x = call.in<T>(0);
    const T* weight = call.in<T>(1);
    const T* basis = call.in<T>(2);
    T* y = call.out<T>(0);
    const auto add = TENON_DISPATCH(add_products<T>);
    parallel_for(s.edges, s.grain(s.edges), [&](int64_t begin, int64_t end) {
      std::fill(y + begin * s.outputs, y + end * s.outputs, T{});
      for (int64_t k = begin * s.functions; k < end * s.functions; ++k) {
        const int64_t e = k / s.functions;
        const T* matrix = weight + index[k] * s.inputs * s.outputs;
        add(basis[k], x + e * s.inputs, s.inputs, matrix, s.outputs, y + e * s.outputs, 0, s.outputs);
      }
    });
  };
}

// Each thread owns some of the matrices, and takes their edges in order.
template <class T>
Run prepare_spline_weight_grad(Prepare& p) {
  return [s = Weighting(p)](Call& call) {
    const int64_t* index = s.indices(call);
    const T* x = call.in<T>(0);
    const T* basis = call.in<T>(2);
    const T* dy = call.in<T>(4);
    T* sums = call.out<T>(0);
    const int64_t size = s.inputs * s.outputs;
    const auto add = TENON_DISPATCH(add_products<T>);
    parallel_for(s.matrices, s.grain(s.matrices), [&](int64_t begin, int64_t end) {
      std::fill(sums + begin * size, sums + end * size, T{});
      for (int64_t k = 0; k < s.edges * s.functions; ++k) {
        if (index[k] < begin || index[k] >= end) continue;
        const int64_t e = k / s.functions;
        add(basis[k], x + e * s.inputs, s.inputs, dy + e * s.outputs, 0, sums + index[k] * size, s.outputs, s.outputs);
      }
    });
  };
}

Op weighting_inputs(const Op& op, uint32_t weight_flags) {
  return op.type("T", floats)
      .input("x", "T")
      .input("weight", "T", weight_flags)
      .input("basis", "T")
      .input("weight_index", integers);
}

}  // namespace

TENON_OPS(pack) {
  pack.op("ai.graphcore", "SplineBasis", 1)
      .doc("The B-spline basis functions that are not zero at each edge's coordinates, and their weights' numbers.")
      .input("pseudo", "T")
      .input("kernel_size", integers)
      .input("is_open_spline", integers | DType::boolean)
      .output("basis", "T")
      .output("weight_index", DType::int32)
      .type("T", floats)
      .attribute("degree", 1)
      .expansion(expand_spline_basis)
      .example("[5, 2] in 0..1, [2]{3, 4}, [2]{1, 0} <degree = 2>");

  weighting_inputs(pack.op("ai.graphcore", "SplineWeighting", 1), 0)
      .doc("y[e] = sum over s of basis[e, s] * x[e] weight[weight_index[e, s]]")
      .output("y", "T")
      .shape([](Infer& c) { c.set(0, weighted_dims(c)); })
      .gradient(spline_weighting_gradient)
      .expansion(expand_spline_weighting)
      .kernel<float>(prepare_spline_weighting<float>)
      .kernel<double>(prepare_spline_weighting<double>)
      .example("[5, 3], [4, 3, 19], [5, 2], [5, 2] in 0..3");

  weighting_inputs(pack.op("ai.tenon", "SplineWeightGrad", 1), param::shape_only)
      .doc("The gradient of SplineWeighting's weight.")
      .input("dY", "T")
      .output("dWeight", "T")
      .shape([](Infer& c) {
        c.expect(4, "dY", weighted_dims(c));
        c.set(0, c.dims(1, "weight", 3));
      })
      .expansion(expand_spline_weight_grad)
      .kernel<float>(prepare_spline_weight_grad<float>)
      .kernel<double>(prepare_spline_weight_grad<double>);
}

}  // namespace tenon
#endif
