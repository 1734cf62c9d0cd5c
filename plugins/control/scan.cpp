// Scan and SequenceMap, as Loops.
#include <numeric>

#include "plugins/control/values.hpp"

namespace tenon {
namespace {

Value reversed(Value x) { return emit("Slice", {x, ints({-1}), ints({INT64_MIN}), ints({0}), ints({-1})}); }

Value move_axis(Value x, int64_t from, int64_t to) {
  if (from == to) return x;
  Ints perm(x.rank());
  std::iota(perm.begin(), perm.end(), 0);
  perm.erase(perm.begin() + normalize_axis(from, x.rank()));
  perm.insert(perm.begin() + normalize_axis(to, x.rank()), normalize_axis(from, x.rank()));
  return transpose(x, perm);
}

/// An attribute with an entry for each of `count` operands, by default 0.
Ints per_operand(const Rule& r, const char* name, int count) {
  Ints entries = r.attribute_or(name, Ints(count, 0));
  require(std::ssize(entries) == count, name, " has ", entries.size(), " entries, but ", count, " are expected");
  return entries;
}

Ints directions(const Rule& r, const char* name, int count) {
  Ints entries = per_operand(r, name, count);
  for (const int64_t entry : entries) require(entry == 0 || entry == 1, name, " must hold 0 or 1, but is ", entries);
  return entries;
}

/// How many of a Scan's `operands` are states; the rest are scanned.
int count_states(const Rule& r, int operands) {
  const auto scanned = r.attribute<int>("num_scan_inputs");
  const auto body = r.attribute<Body>("body");
  require(scanned >= 1 && scanned <= operands, "num_scan_inputs is ", scanned, ", but must be from 1 to ", operands);
  require(body.input_count() == operands, "the body has ", body.input_count(), " inputs, but ", operands,
          " are expected");
  require(body.output_count() >= std::max(operands - scanned, r.output_count()), "the body has only ",
          body.output_count(), " outputs");
  return operands - scanned;
}

Values expand_scan(Rule& r) {
  const auto body = r.attribute<Body>("body");
  const Values inputs = r.inputs();
  const int states = count_states(r, r.input_count());
  const int scanned = r.input_count() - states;
  const int stacked = body.output_count() - states;
  const Ints input_axes = per_operand(r, "scan_input_axes", scanned);
  const Ints output_axes = per_operand(r, "scan_output_axes", stacked);
  const Ints input_reversed = directions(r, "scan_input_directions", scanned);
  const Ints output_reversed = directions(r, "scan_output_directions", stacked);

  const Value trips = axis_size(inputs[states], input_axes[0]);
  Values tables;
  for (int k = 0; k < scanned; ++k) {
    const Value table = move_axis(inputs[states + k], input_axes[k], 0);
    const Value checked = reshape(table, concat({trips, shape_of(table, 1)}));  // fails unless the lengths agree
    tables.push_back(input_reversed[k] != 0 ? reversed(checked) : checked);
  }
  Values results = counted_loop(trips, Values(inputs.begin(), inputs.begin() + states), [&](Value trip, Values given) {
    for (const Value table : tables) given.push_back(gather(table, trip));
    return inline_body(body, given);
  });
  for (int k = 0; k < stacked; ++k) {
    Value& stack = results[states + k];
    stack = move_axis(output_reversed[k] != 0 ? reversed(stack) : stack, 0, output_axes[k]);
  }
  return results;
}

// In opset 8 every operand has a batch axis. Each sample is scanned up to its length, and its stacks are padded.
Values expand_batched_scan(Rule& r) {
  const auto body = r.attribute<Body>("body");
  const int operands = r.input_count() - 1;
  const int states = count_states(r, operands);
  const Value longest = axis_size(r.input(1 + states), 1);
  const Value batch = axis_size(r.input(1 + states), 0);
  Values batched = r.inputs();
  if (!batched[0]) batched[0] = expand(longest, batch);
  std::vector<Type> types;
  for (const Value operand : batched) types.push_back(slice_type(operand));

  const Body one_sample = make_body(types, [&](const Values& given) {
    const Value length = as_vector(given[0]);
    Values sample(given.begin() + 1, given.end());
    for (int k = states; k < operands; ++k) sample[k] = gather(sample[k], iota(length));
    Values results = emit(body.output_count(), "Scan", sample,
                          {{"body", body},
                           {"num_scan_inputs", operands - states},
                           {"scan_input_directions", directions(r, "directions", operands - states)}});
    for (size_t k = states; k < results.size(); ++k) {
      results[k] = emit("Pad", {results[k], concat({ints({0}), longest - length}), Value(), ints({0})});
    }
    return results;
  });
  return emit(body.output_count(), "Scan", batched, {{"body", one_sample}, {"num_scan_inputs", operands + 1}});
}

Values expand_sequence_map(Rule& r) {
  const auto body = r.attribute<Body>("body");
  require(body.input_count() == r.input_count() && body.output_count() == r.output_count(), "the body has ",
          body.input_count(), " inputs and ", body.output_count(), " outputs, but the node ", r.input_count(), " and ",
          r.output_count());
  const auto map_item = [&](Value position) {
    Values items = r.inputs();
    for (Value& item : items) item = item.is_sequence() ? emit("SequenceAt", {item, position}) : item;
    return inline_body(body, items);
  };

  // The longest sequence sets the trips, so that a shorter one is an error.
  Values lengths;
  for (const Value input : r.inputs()) {
    if (input.is_sequence()) lengths.push_back(emit("SequenceLength", {input}));
  }
  Values empties;
  make_body({{DType::int64, Dims{}}}, [&](const Values& given) {  // only to learn the results' element types
    empties = map_item(given[0]);
    return empties;
  });
  for (Value& result : empties) result = emit("SequenceEmpty", {}, {{"dtype", result.dtype()}});
  return counted_loop(emit("Max", lengths), empties, [&](Value trip, Values results) {
    const Values items = map_item(trip);
    for (size_t k = 0; k < results.size(); ++k) results[k] = emit("SequenceInsert", {results[k], items[k]});
    return results;
  });
}

Op scan_schema(const Op& op) {
  return op.input("initial_state_and_scan_inputs", any_or_string, param::variadic)
      .output("final_state_and_scan_outputs", any_or_string, param::variadic)
      .required<Body>("body")
      .required<int64_t>("num_scan_inputs");
}

}  // namespace

TENON_OPS(pack) {
  scan_schema(pack.op("Scan", 8).input("sequence_lens", DType::int64, param::optional))
      .doc("Runs a graph on each step of each sample, carrying states and stacking its other outputs.")
      .optional<Ints>("directions")
      .expansion(expand_batched_scan)
      .example(
          "_, [2, 4], [2, 3, 4] <num_scan_inputs = 1, body = b (float[4] s, float[4] x) => (float[4] y) { "
          "y = Mul(s, x) }>");

  scan_schema(pack.op("Scan", 9))
      .doc("Runs a graph on each slice of the scanned inputs, carrying states and stacking its other outputs.")
      .optional<Ints>("scan_input_axes")
      .optional<Ints>("scan_input_directions")
      .optional<Ints>("scan_output_axes")
      .optional<Ints>("scan_output_directions")
      .expansion(expand_scan)
      .example(
          "[4], [3, 4] <num_scan_inputs = 1, body = b (float[4] s, float[4] x) => (float[4] y) { "
          "y = Mul(s, x) }>");

  pack.op("SequenceMap", 17)
      .doc("Runs a graph on each item of one or more sequences.")
      .input("input_sequence", any_or_string, param::sequence)
      .input("additional_inputs", any_or_string, param::optional | param::variadic | param::any_kind)
      .output("out_sequence", any_or_string, param::variadic | param::sequence)
      .required<Body>("body")
      .expansion(expand_sequence_map)
      .example("[4] <body = b (float[4] x) => (float[4] y) { y = Sin(x) }>");
}

}  // namespace tenon
