// Recognizes a causal mask by what it holds rather than by how it is spelt: one number up to the diagonal, and another
// after it. The attention then needs no tensor of queries by keys.
#include <cmath>

#include "plugins/common/patterns.hpp"
#include "plugins/nn/attention/blocks.hpp"

namespace tenon::fused {
namespace {

/// No exporter takes more steps, and each may branch.
constexpr int max_mask_steps = 10;

/// The elements whose key is not after their query, and the others.
struct Triangles {
  double early, late;
};

/// by_query * query + by_key * key + offset
struct Position {
  double by_query, by_key, offset;
};

bool is_view(const Node& node) { return node.is("Unsqueeze") || node.is("Squeeze") || node.is("Reshape"); }

std::optional<bool> compare(const Node& node, double a, double b) {
  if (node.is("Less")) return a < b;
  if (node.is("LessOrEqual")) return a <= b;
  if (node.is("Greater")) return a > b;
  if (node.is("GreaterOrEqual")) return a >= b;
  return std::nullopt;
}

/// An elementwise op on numbers that float32 holds.
std::optional<double> evaluate(const Node& node, const Floats& x) {
  if (node.is("Where")) return x[0] != 0 ? x[1] : x[2];
  if (node.is("Not")) return x[0] == 0;
  if (node.is("Equal")) return x[0] == x[1];
  if (node.is("And")) return x[0] != 0 && x[1] != 0;
  const DType dtype = node.output(0).dtype();
  if (node.is("Cast") && dtype == DType::boolean) return x[0] != 0;
  if (node.is("Cast") && (dtype == DType::float32 || x[0] == 0 || x[0] == 1)) return static_cast<float>(x[0]);
  if (node.is("Sub") && dtype == DType::float32) return static_cast<float>(x[0] - x[1]);
  if (node.is("Mul") && dtype == DType::float32) return static_cast<float>(x[0] * x[1]);
  return x.size() == 2 ? compare(node, x[0], x[1]) : std::optional<double>();
}

/// Reads values as they would broadcast to matrices of queries by keys.
class MaskReader {
 public:
  MaskReader(Dim queries, Dim keys) : queries_(queries), keys_(keys) {}

  std::optional<Triangles> triangles(Value x, int steps = max_mask_steps) const {
    if (!x || !x.has_rank() || steps == 0) return std::nullopt;
    if (x.constant()) return constant_triangles(x.constant());
    const Node node = x.producer();
    if (!node) return std::nullopt;
    if (node.is("Expand") || is_view(node)) {
      const std::optional<Triangles> inner = triangles(node.input(0), steps - 1);
      const bool keeps_places = inner && (inner->early == inner->late || fills_matrices(x.dims()));
      return keeps_places ? inner : std::nullopt;
    }
    if (const std::optional<Triangles> found = compared_positions(node, steps)) return found;
    Floats early, late;
    for (const Value operand : node.inputs()) {
      const std::optional<Triangles> inner = triangles(operand, steps - 1);
      if (!inner) return std::nullopt;
      early.push_back(inner->early);
      late.push_back(inner->late);
    }
    const std::optional<double> first = evaluate(node, early);
    const std::optional<double> second = evaluate(node, late);
    return first && second ? std::optional(Triangles{*first, *second}) : std::nullopt;
  }

 private:
  bool fills_matrices(const Dims& dims) const { return dims.size() >= 2 && dims[-2] == queries_ && dims[-1] == keys_; }

  std::optional<Triangles> constant_triangles(TensorView x) const {
    if (x.count() == 0 || !(numbers | DType::boolean).contains(x.dtype())) return std::nullopt;
    if (x.count() == 1) return Triangles{x.scalar<double>(), x.scalar<double>()};
    const int64_t columns = x.size(-1);
    Floats row(columns);
    Triangles found{};
    bool is_uniform = true;
    for (int64_t i = 0; i < x.count() / columns; ++i) {
      load_as(x.dtype(), x.raw() + i * columns * size_of(x.dtype()), columns, row.data());
      if (i == 0) found = {row.front(), row.back()};
      is_uniform = found.early == found.late;
      if (!is_uniform && !fills_matrices(x.dims())) return std::nullopt;
      const auto late = row.begin() + (is_uniform ? 0 : std::min(i % x.size(-2) + 1, columns));
      const bool fits = std::all_of(row.begin(), late, [&](double item) { return item == found.early; }) &&
                        std::all_of(late, row.end(), [&](double item) { return item == found.late; });
      if (!fits) return std::nullopt;
    }
    return found;
  }

  std::optional<Triangles> compared_positions(const Node& node, int steps) const {
    if (!compare(node, 0, 0)) return std::nullopt;
    const std::optional<Position> difference = combined(node, -1, steps);
    if (!difference || difference->by_query != -difference->by_key) return std::nullopt;
    // A comparison changes only once as key - query grows. That must be just after the diagonal.
    const bool early = compare(node, difference->offset, 0) == true;
    const bool late = compare(node, difference->offset + difference->by_key, 0) == true;
    return early != late ? std::optional(Triangles{early ? 1.0 : 0.0, late ? 1.0 : 0.0}) : std::nullopt;
  }

  /// The node's first input, plus `sign` times its second.
  std::optional<Position> combined(const Node& node, double sign, int steps) const {
    const std::optional<Position> a = position(node.input(0), steps - 1);
    const std::optional<Position> b = a ? position(node.input(1), steps - 1) : std::nullopt;
    if (!a || !b) return std::nullopt;
    return Position{a->by_query + sign * b->by_query, a->by_key + sign * b->by_key, a->offset + sign * b->offset};
  }

  std::optional<Position> position(Value x, int steps) const {
    if (steps == 0 || !x.has_rank() || !(DType::int32 | DType::int64).contains(x.dtype())) return std::nullopt;
    if (const std::optional<double> number = constant_number(x)) return Position{0, 0, *number};
    if (const std::optional<double> start = first_counted(x, steps)) {
      const Dims dims = Dims{1, 1}.append(x.dims());
      if (dims.product(0, dims.size() - 2) != 1) return std::nullopt;
      if (dims[-2] == 1 && dims[-1] == keys_) return Position{0, 1, *start};
      if (dims[-2] == queries_ && dims[-1] == 1) return Position{1, 0, *start};
    }
    const Node node = x.producer();
    return node.is("Add") || node.is("Sub") ? combined(node, node.is("Add") ? 1 : -1, steps) : std::nullopt;
  }

  /// The first element of x, if they count up from it in steps of 1.
  static std::optional<double> first_counted(Value x, int steps) {
    if (x.constant()) {
      const Ints items = x.constant().ints();
      const auto skips = [](int64_t a, int64_t b) { return a == INT64_MAX || b != a + 1; };
      if (items.empty() || std::ranges::adjacent_find(items, skips) != items.end()) return std::nullopt;
      return static_cast<double>(items[0]);
    }
    const Node node = steps > 0 ? x.producer() : Node();
    if (is_view(node)) return first_counted(node.input(0), steps - 1);
    return node.is("Range") && constant_number(node.input(2)) == 1 ? constant_number(node.input(0)) : std::nullopt;
  }

  Dim queries_, keys_;
};

Dims logical_dims_of(const Rule& r, Operand i) {
  Dims dims;
  for (const int64_t axis : order_of(r, i, r.input(i).rank())) dims.push_back(r.input(i).dim(axis));
  return dims;
}

Values absorb_causal_mask(Rule& r) {
  const Values in = r.inputs();
  if (!r.input(mask) || r.attribute<bool>("is_causal") || r.input(query).dtype() != DType::float32) return {};
  if (!std::ranges::all_of(in, [](Value x) { return x.has_rank(); }) || in[mask].rank() < 2) return {};
  Dims scores = logical_dims_of(r, query);
  scores[-1] = logical_dims_of(r, key)[-2];
  // The mask must not be what widens the result.
  for (int back = -in[mask].rank(); back < 0; ++back) {
    if (in[mask].dim(back) != 1 && in[mask].dim(back) != scores[back]) return {};
  }
  const std::optional<Triangles> found = MaskReader(scores[-2], scores[-1]).triangles(in[mask]);
  if (!found || found->early != 0 || !(found->late < 0)) return {};

  const bool skips = masking_mode(r) == Masking::Mode::skip && found->late == -INFINITY;
  Attributes attributes = r.attributes({"is_causal"});
  attributes.push_back(skips ? Attribute("is_causal", 1) : Attribute("later_mask", found->late));
  return emit("ai.tenon.FusedAttention", {in[query], in[key], in[value]}, attributes);
}

}  // namespace

TENON_OPS(pack) {
  pack.rewrite("causal mask into attention", "ai.tenon.FusedAttention", Stage::recognize, absorb_causal_mask);
}

}  // namespace tenon::fused
