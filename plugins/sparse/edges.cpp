// Products over a graph's edges that make no tensor of edges by features. fusions.cpp finds where they apply.
#include "plugins/sparse/edges.hpp"

#include <numeric>

#include "plugins/sparse/scatter.hpp"

#define HWY_TARGET_INCLUDE "plugins/sparse/edges.cpp"
#include "plugins/common/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

/// The row that an unchecked index names, for a prefetch, which does no harm anywhere.
HWY_INLINE const void* likely_row(const float* table, int64_t index, int64_t width) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(table) +
                                       static_cast<uint64_t>(index) * width * sizeof(float));
}

/// Sums `vectors` vectors of each row, from `column` on, in registers. The last of them is read through `last`.
template <int vectors, class Part>
void sum_columns(EdgeLists g, int64_t first_row, int64_t last_row, int64_t column, Part last) {
  const float* x = g.x + column;
  int64_t edge = first_row == 0 ? 0 : g.ends[first_row - 1];
  for (int64_t row = first_row; row < last_row; ++row) {
    Vec sums[vectors];
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) sums[v] = zeros();
    for (const int64_t end = g.ends[row]; edge < end; ++edge) {
      prefetch_row(likely_row(x, g.sources[std::min(edge + rows_ahead, g.edges - 1)], g.width), sizeof sums);
      const float* source = x + checked_index(g.sources[edge], g.rows) * g.width;
      const Vec weight = splat(g.weights != nullptr ? g.weights[edge] : 1);
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v) {
        sums[v] =
            hn::MulAdd(weight, v + 1 < vectors ? load(source + v * lanes) : last.load(source + v * lanes), sums[v]);
      }
    }
    float* y = g.y + row * g.width + column;
#pragma GCC unroll 8
    for (int v = 0; v + 1 < vectors; ++v) store(sums[v], y + v * lanes);
    last.store(sums[vectors - 1], y + (vectors - 1) * lanes);
  }
}

void sum_edges(const EdgeLists& g, int64_t first_row, int64_t last_row) {
  int64_t column = 0;
  for (; g.width - column >= 8 * lanes; column += 8 * lanes) sum_columns<8>(g, first_row, last_row, column, Whole{});
  for (; g.width - column >= 4 * lanes; column += 4 * lanes) sum_columns<4>(g, first_row, last_row, column, Whole{});
  for (; g.width - column >= 2 * lanes; column += 2 * lanes) sum_columns<2>(g, first_row, last_row, column, Whole{});
  const int64_t rest = g.width - column;
  if (rest > lanes) {
    sum_columns<2>(g, first_row, last_row, column, Tail{rest - lanes});
  } else if (rest > 0) {
    sum_columns<1>(g, first_row, last_row, column, Tail{rest});
  }
}

/// y[e] = a[i[e]] . b[j[e]], for checked indices.
void dot_edges(const float* a, const float* b, const int64_t* i, const int64_t* j, int64_t width, int64_t count,
               float* y) {
  for (int64_t e = 0; e < count; ++e) {
    const int64_t later = std::min(e + rows_ahead, count - 1);
    prefetch_row(a + i[later] * width, width * sizeof(float));
    prefetch_row(b + j[later] * width, width * sizeof(float));
    const float* left = a + i[e] * width;
    const float* right = b + j[e] * width;
    Vec sum = zeros();
    for_vectors(width, [&](int64_t k, auto part)
                           HWY_ATTR { sum = hn::MulAdd(part.load(left + k), part.load(right + k), sum); });
    y[e] = sum_of(sum);
  }
}

}  // namespace
}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {
namespace {

/// How many edges of this width are worth a thread. Looking one up costs about as much as 16 features.
int64_t edge_grain(int64_t width) { return ceil_div(32768, width + 16); }

void infer_sort_edges(Infer& c) {
  c.set(1, c.dims(0, "targets", 1));
  c.expect(1, "rows", {1});
  c.set(0, c.sizes(1));
}

// A counting sort, which is stable.
void run_sort_edges(Call& call) {
  const int64_t edges = call.input(0).count();
  const int64_t rows = call.output(0).count();
  const auto* targets = call.in<int64_t>(0);
  auto* ends = call.out<int64_t>(0);
  auto* order = call.out<int64_t>(1);
  std::fill_n(ends, rows, 0);
  for (int64_t e = 0; e < edges; ++e) ++ends[checked_index(targets[e], rows)];
  std::exclusive_scan(ends, ends + rows, ends, int64_t{0});
  for (int64_t e = 0; e < edges; ++e) order[ends[checked_index(targets[e], rows)]++] = e;
}

void infer_edge_sum(Infer& c) {
  c.expect(3, "weights", c.dims(2, "sources", 1));
  Dims dims = c.input(0).dims();
  dims[0] = c.dims(1, "ends", 1)[0];
  c.set(0, dims);
}

void run_edge_sum(Call& call) {
  const Shape shape = call.input(0).shape();
  const EdgeLists g{call.in<float>(0),   shape[0],          shape.product(1),      call.in<int64_t>(1),
                    call.in<int64_t>(2), call.in<float>(3), call.input(2).count(), call.out<float>(0)};
  const int64_t rows = call.input(1).count();
  require(g.ends[0] >= 0 && g.ends[rows - 1] == g.edges && std::is_sorted(g.ends, g.ends + rows),
          "ends must ascend from 0 or more to the number of edges, ", g.edges);

  // Threads get equal shares of the rows plus the edges, however uneven the degrees are.
  const auto row_at = [&](int64_t work) {
    return std::partition_point(g.ends, g.ends + rows,
                                [&](const int64_t& end) { return end + (&end - g.ends) < work; }) -
           g.ends;
  };
  parallel_for(g.edges + rows, edge_grain(g.width), [&](int64_t begin, int64_t end) {
    TENON_DISPATCH(sum_edges)(g, row_at(begin), row_at(end));
  });
}

void infer_edge_dot(Infer& c) {
  same(c.dims(0, "a", 2)[1], c.dims(1, "b", 2)[1], "the widths of a and b");
  c.set(0, {same(c.dims(2, "a_rows", 1)[0], c.dims(3, "b_rows", 1)[0], "the numbers of edges")});
}

Run prepare_edge_dot(Prepare& p) {
  const int64_t edges = p.output(0).count();
  const int64_t width = p.input(0).size(1);
  const auto a_rows = p.scratch<int64_t>(edges);
  const auto b_rows = p.scratch<int64_t>(edges);
  return [=](Call& call) {
    const int64_t* i = check_indices(call.input(2), call.input(0).size(0), a_rows(call));
    const int64_t* j = check_indices(call.input(3), call.input(1).size(0), b_rows(call));
    parallel_for(edges, edge_grain(width), [&](int64_t begin, int64_t end) {
      const auto dot = TENON_DISPATCH(dot_edges);
      dot(call.in<float>(0), call.in<float>(1), i + begin, j + begin, width, end - begin, call.out<float>(0) + begin);
    });
  };
}

}  // namespace

TENON_OPS(pack) {
  pack.op("ai.tenon", "SortEdges", 1)
      .doc("Orders edges by their targets, and says where the edges of each of the rows end.")
      .input("targets", DType::int64)
      .input("rows", DType::int64)
      .output("ends", DType::int64)
      .output("order", DType::int64)
      .shape(infer_sort_edges)
      .kernel<int64_t>(run_sort_edges);

  pack.op("ai.tenon", "EdgeSum", 1)
      .doc("y[r] = sum of weights[e] * x[sources[e]] over the edges e in [ends[r - 1], ends[r])")
      .input("x", DType::float32)
      .input("ends", DType::int64)
      .input("sources", DType::int64)
      .input("weights", DType::float32, param::optional)
      .output("y", DType::float32)
      .shape(infer_edge_sum)
      .kernel<float>(run_edge_sum)
      .example(
          "(float[6, 19] x, int64[9] from, int64[9, 1] to, float[9, 1] w) "
          "=> (float[6, 19] y) <int64[2] edges = {9, 19}, int64[2] nodes = {6, 19}> { g = Gather(x, from)  "
          "m = Mul(g, w)  i = Expand(to, edges)  z = ConstantOfShape(nodes)  "
          "y = ScatterElements <reduction = \"add\"> (z, i, m) }");

  pack.op("ai.tenon", "EdgeDot", 1)
      .doc("y[e] = the dot product of a[a_rows[e]] and b[b_rows[e]]")
      .input("a", DType::float32)
      .input("b", DType::float32)
      .input("a_rows", index_types)
      .input("b_rows", index_types)
      .output("y", DType::float32)
      .shape(infer_edge_dot)
      .kernel<float>(prepare_edge_dot);
}

}  // namespace tenon
#endif
