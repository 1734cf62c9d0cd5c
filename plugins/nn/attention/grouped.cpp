// Attention that reads a decoder's keys and values where they are: heads that several queries share are not repeated,
// and a cache with room to spare is not copied out of its buffer.
#include "plugins/common/strided_copy.hpp"
#include "plugins/nn/attention/operands.hpp"

namespace tenon::fused {
namespace {

constexpr const char* grouped_op = "ai.tenon.GroupedAttention";
constexpr const char* repeat_op = "ai.tenon.RepeatHeads";

void infer_repeat(Infer& c) {
  Dims dims = c.dims(0, "X", 4);
  const auto groups = c.attribute<int64_t>("groups");
  require(groups >= 1, "groups is ", groups, ", but must be positive");
  dims[1] = dims[1] * groups;
  c.set(0, dims);
}

Run prepare_repeat(Prepare& p) {
  const Shape shape = p.input(0).shape();
  const int64_t head = shape.product(2);
  const Shape box = {shape.product(0, 2), p.attribute<int64_t>("groups"), head};
  const StridedCopy copy(p.input(0).dtype(), box, Placement::dense(box), {{head, 0, 1}});
  return [copy](Call& call) { copy(call.output(0).raw(), call.input(0).raw()); };
}

/// The x of which y is a view with an axis of size 1 after the heads.
Value before_group_axis(Value y) {
  const Node view = y.producer();
  if (!(view.is("Unsqueeze") || view.is("Reshape")) || !y.has_rank() || y.rank() != 5 || y.dim(2) != 1) return {};
  Dims dims = y.dims();
  dims.erase(2);
  return view.input(0).has_rank() && view.input(0).dims() == dims ? view.input(0) : Value();
}

/// Exporters write Reshape(Expand(Unsqueeze(x, 2))). The sizes tell that no axis but the new one was expanded.
Values recognize_repeat(Rule& r) {
  const Node expand = r.input(0).producer("Expand");
  const Value x = expand ? before_group_axis(expand.input(0)) : Value();
  if (!x || r.device() != "cpu" || x.dtype() != DType::float32 || !r.output(0).has_rank()) return {};
  if (!r.input(0).has_rank() || r.input(0).rank() != 5 || !r.input(0).dim(2).known() || !x.dim(1).known()) return {};
  const int64_t groups = r.input(0).size(2);
  const Dims found = r.output(0).dims();
  Dims dims = x.dims();
  dims[1] = dims[1] * groups;
  Dims expanded = x.dims();
  expanded.insert(2, groups);
  // The heads of a shape with -1 may not be known.
  const bool has_heads = found.size() == 4 && (found[1] == dims[1] || r.input(0).dims() == expanded);
  const bool repeats = groups > 0 && has_heads && found[0] == dims[0] && found.slice(2) == dims.slice(2);
  return repeats ? Values(emit(repeat_op, {x}, {{"groups", groups}})) : Values();
}

bool reads_as_stored(const Rule& r) {
  if (!r.input(key).has_rank() || r.input(key).dtype() != DType::float32) return false;
  const int rank = r.input(key).rank();
  return std::ranges::is_sorted(order_of(r, key, rank)) && std::ranges::is_sorted(order_of(r, value, rank));
}

Values absorb_repeats(Rule& r) {
  const Node keys = r.input(key).producer(repeat_op);
  const Node values = r.input(value).producer(repeat_op);
  if (!keys || !values || !reads_as_stored(r)) return {};
  const auto groups = keys.attribute<int64_t>("groups");
  if (values.attribute<int64_t>("groups") != groups) return {};
  Attributes attributes = r.attributes();
  attributes.emplace_back("groups", groups);
  return emit(grouped_op, {r.input(query), keys.input(0), values.input(0), r.input(mask)}, attributes);
}

/// A buffer with x's rank, of which x is the valid rows; and a value that tells how many those are.
Values cache_of(Value x) {
  const Value plain = before_group_axis(x);
  const Node part = (plain ? plain : x).producer("ai.tenon.LeadingPart");
  const Node append = part ? part.input(0).producer("ai.tenon.Append") : Node();
  const int rank = plain ? plain.rank() : x.rank();
  if (!append || rank < 3 || normalize_axis(append.attribute<int64_t>("axis"), rank) != rank - 2) return {};
  return {plain ? unsqueeze(part.input(0), {2}) : part.input(0), part.input(1)};
}

Values absorb_caches(Rule& r) {
  if (!reads_as_stored(r) || r.input_count() > extent_input) return {};
  const Values keys = cache_of(r.input(key));
  const Values values = cache_of(r.input(value));
  if (keys.empty() || values.empty()) return {};
  Attributes attributes = r.attributes({"groups"});
  attributes.emplace_back("groups", r.attribute_or<int64_t>("groups", 1));
  return emit(grouped_op, {r.input(query), keys[0], values[0], r.input(mask), keys[1], values[1]}, attributes);
}

void infer_grouped(Infer& c) {
  if (c.input(extent_input) && c.input(extent_input + 1)) {
    same(c.input(extent_input).dims()[-2], c.input(extent_input + 1).dims()[-2], "the lengths of K and V");
  }
  c.set(0, stored_dims(c, result));
}

}  // namespace

TENON_OPS(pack) {
  pack.op("ai.tenon", "RepeatHeads", 1)
      .doc("Repeats each head of [batch, heads, length, width], `groups` times in a row.")
      .input("X", DType::float32)
      .output("Y", DType::float32)
      .required<int64_t>("groups")
      .shape(infer_repeat)
      .kernel(DType::float32, prepare_repeat)
      .example("[2, 3, 4, 5] <groups = 2>");

  attention_schema(pack, "GroupedAttention")
      .doc(
          "FusedAttention in which `groups` neighbouring heads of Q share one of K and V. Of those, only as many rows "
          "count as their extents have. With `queries_are_last`, causality's diagonal ends at the last key.")
      .input("K_extent", "T", param::optional | param::shape_only)
      .input("V_extent", "T", param::optional | param::shape_only)
      .output("Y", "T")
      .required<int64_t>("groups")
      .attribute("queries_are_last", 0)
      .shape(infer_grouped)
      .kernel(DType::float32, prepare_attention)
      .example("[2, 6, 1, 8], [2, 3, 9, 8], [2, 3, 9, 5] <groups = 2>");

  pack.rewrite("repeated heads", "Reshape", Stage::fuse, recognize_repeat);
  pack.rewrite("grouped heads into attention", "ai.tenon.FusedAttention", Stage::fuse, absorb_repeats);
  for (const char* op : {"ai.tenon.FusedAttention", grouped_op})
    pack.rewrite("caches into attention", op, Stage::fuse, absorb_caches);
}

}  // namespace tenon::fused
