// Attention whose memory is one matrix S for each head. For each token:
//
//   S = exp(decay) S            if gated
//   u = beta (v - S^T k)        with the delta rule, and otherwise v
//   S = S + k u^T
//   o = scale S^T q
#include "plugins/common/images.hpp"
#include "plugins/common/index_arithmetic.hpp"

namespace tenon {
namespace {

struct LinearHeads {
  explicit LinearHeads(const AttributeReader& node)
      : query(node.attribute<int64_t>("q_num_heads")), key(node.attribute<int64_t>("kv_num_heads")) {
    const auto given = node.attribute<int64_t>("v_num_heads");
    require(query > 0 && key > 0 && query % key == 0, "q_num_heads is ", query, " and kv_num_heads ", key,
            ", but the first must be a positive multiple of the second");
    require(given == 0 || (given > 0 && query == key && given % key == 0), "v_num_heads is ", given,
            ", but must be a multiple of q_num_heads and kv_num_heads, and those equal; they are ", query, " and ",
            key);
    value = given > 0 ? given : key;
  }

  int64_t query;
  int64_t key;
  int64_t value;  // and states
};

Dim head_width(Dim packed, int64_t heads, const char* name) {
  require(!packed.known() || (packed.raw() > 0 && packed.raw() % heads == 0), name, " has ", packed,
          " channels, which cannot be split into ", heads, " heads");
  return packed / heads;
}

/// Decay and beta are given exactly where the update rule uses them, with one of two widths.
void expect_gate(const Infer& c, int i, const char* name, std::string_view used_by, Dim width, Dim other_width) {
  const auto rule = c.attribute<std::string_view>("update_rule");
  const bool is_used = rule.find(used_by) != std::string_view::npos;
  require(is_used == static_cast<bool>(c.input(i)), "update_rule is '", rule, "', so ", name, " must be ",
          is_used ? "given" : "left out");
  if (!is_used) return;
  const Dims query = c.dims(0, "query", 3);
  c.expect(i, name, {query[0], query[1], differs(c.dims(i, name, 3)[2], width) ? other_width : width});
}

void infer_linear_attention(Infer& c) {
  const LinearHeads heads(c);
  const DType state_type = c.input(c.input(3) ? 3 : 0).dtype();
  c.set_dtype(1, state_type);
  c.set_dtype(2, state_type);
  const Dims query = c.dims(0, "query", 3);
  const Dim batch = query[0];
  const Dim length = query[1];
  const Dim key_width = head_width(query[2], heads.query, "query");
  const Dim value_width = head_width(c.dims(2, "value", 3)[2], heads.value, "value");
  c.expect(1, "key", {batch, length, key_width * heads.key});
  c.expect(2, "value", {batch, length, Dim()});
  c.expect(3, "past_state", {batch, heads.value, key_width, value_width});
  expect_gate(c, 4, "decay", "gated", heads.value, key_width * heads.value);
  expect_gate(c, 5, "beta", "delta", heads.value, 1);
  c.set(0, {batch, length, value_width * std::max(heads.query, heads.value)});
  c.set(1, {batch, heads.value, key_width, value_width});
  c.set(2, {batch, length, heads.value, key_width, value_width});
}

Values expand_linear_attention(Rule& r) {
  const LinearHeads heads(r);
  const DType dtype = r.input(0).dtype();
  const DType inner = dtype == DType::float64 ? dtype : DType::float32;
  // As [length, batch, key heads, the states of each, rows, width].
  const auto by_head = [&](int i, int64_t key_heads, int64_t states, int64_t rows) {
    const Value x = transpose(cast(r.input(i), inner), {1, 0, 2});
    return split_axis(split_axis(split_axis(x, 2, key_heads), 3, states), 4, rows);
  };
  const auto as_column = [](Value x) { return transpose(x, {0, 1, 2, 3, 5, 4}); };
  const int64_t states = heads.value / heads.key;
  const Value q = by_head(0, heads.key, 1, heads.query / heads.key);
  const Value k = by_head(1, heads.key, 1, 1);
  const Value v = by_head(2, heads.key, states, 1);
  const Value decay = r.input(4) ? emit("Exp", {as_column(by_head(4, heads.key, states, 1))}) : Value();
  Value beta;
  if (r.input(5)) {
    const Value per_head = expand(cast(r.input(5), inner), ints({heads.value}));
    beta = unsqueeze(split_axis(transpose(per_head, {1, 0, 2}), 2, heads.key), {4, 5});
  }
  const Value state_shape = concat({shape_of(v, 1, 4), shape_of(k, -1), shape_of(v, -1)});
  const Value start =
      r.input(3) ? reshape(cast(r.input(3), inner), state_shape) : expand(scalar(inner, 0), state_shape);

  const std::vector<Type> carried = {{DType::int64, Dims{}}, {DType::boolean, Dims{}}, {inner, unknown_dims(5)}};
  const Body step = make_body(carried, [&](const Values& given) {
    const auto now = [&](Value x) { return gather(x, given[0]); };
    Value state = decay ? given[2] * now(decay) : given[2];
    const Value update = beta ? now(beta) * (now(v) - emit("MatMul", {now(k), state})) : now(v);
    state = state + transpose(now(k), {0, 1, 2, 4, 3}) * update;
    Values results = {given[1], state, emit("MatMul", {now(q), state})};
    if (r.output(2)) results.push_back(state);
    return results;
  });
  const Value length = axis_size(q, 0);
  const Values results = emit(step.output_count() - 1, "Loop", {as_scalar(length), Value(), start}, {{"body", step}});

  // Without tokens, a loop cannot tell the sizes of what it stacks.
  const auto batch_first = [&](Value stack, Value sizes) {
    const Value shaped = reshape(stack, concat({length, axis_size(q, 1), sizes}));
    return shaped.rank() == 3 ? transpose(shaped, {1, 0, 2}) : transpose(shaped, {1, 0, 2, 3, 4});
  };
  const Value scale = r.attribute<double>("scale") != 0 ? scalar(inner, r.attribute<double>("scale"))
                                                        : 1 / emit("Sqrt", {cast(shape_of(k, -1), inner)});
  const Value y = batch_first(results[1], shape_of(v, -1) * ints({std::max(heads.query, heads.value)})) * scale;
  const DType state_type = r.output(1).dtype();
  const Value last = merge_axes(results[0], 1, 3);
  const Value all = r.output(2) ? cast(batch_first(results[2], shape_of(last, 1)), state_type) : Value();
  return {cast(y, dtype), cast(last, state_type), all};
}

}  // namespace

TENON_OPS(pack) {
  pack.op("LinearAttention", 27)
      .doc("Attention that sums keys times values into a state, with a decay and the delta rule as options.")
      .type("T", floats)
      .type("S", floats)
      .input("query", "T")
      .input("key", "T")
      .input("value", "T")
      .input("past_state", "S", param::optional)
      .input("decay", "T", param::optional)
      .input("beta", "T", param::optional)
      .output("output", "T")
      .output("present_state", "S")
      .output("states", "S", param::optional)
      .required<int64_t>("q_num_heads")
      .required<int64_t>("kv_num_heads")
      .attribute("v_num_heads", 0)
      .attribute("scale", 0.0F)
      .attribute("chunk_size", 64)
      .choice("update_rule", {"gated_delta", "linear", "gated", "delta"})
      .shape(infer_linear_attention)
      .expansion(expand_linear_attention)
      .example("[2, 3, 8], [2, 3, 4], [2, 3, 6], _, [2, 3, 2], [2, 3, 2] <q_num_heads = 4, kv_num_heads = 2>");
}

}  // namespace tenon
