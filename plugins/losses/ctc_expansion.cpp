// The CTC loss in standard ops, for other runtimes and devices: the forward-backward algorithm as two Scans over
// logarithms. A sample's states are its labels with a blank before, between and after them.
#include <cmath>

#include "plugins/losses/ctc.hpp"

namespace tenon {
namespace {

/// Stands for log 0. It is finite, so that differences of it are too.
constexpr double impossible = -1e30;

/// 0, 1, ... along an axis of x.
Value positions(Value x, int64_t axis) {
  const Value count = squeeze(shape_of(x, axis, axis + 1), {0});
  return emit("Range", {scalar(DType::int64, 0), count, scalar(DType::int64, 1)});
}

/// x[n, s + offset] at [n, s], or `fill` beyond the ends.
Value shifted(Value x, int64_t offset, double fill) {
  const Ints pads = {0, std::max<int64_t>(-offset, 0), 0, std::max<int64_t>(offset, 0)};
  const Value padded = emit("Pad", {x, ints(pads), scalar(x.dtype(), fill)});
  return offset < 0 ? slice(padded, 1, 0, offset) : slice(padded, 1, offset, INT64_MAX);
}

Value log_sum(Values terms) {
  for (Value& term : terms) term = unsqueeze(term, {0});
  return reduce("ReduceLogSumExp", concat(terms), {0});
}

/// The class of each state, [batch, 2 length + 1]. Padding becomes blanks.
Value state_classes(Value targets, Value lengths, int64_t blank) {
  const Value labels = unsqueeze(where(positions(targets, 1) < lengths, targets, blank), {2});
  const Value pairs = emit("Flatten", {concat({full_like(labels, blank), labels}, 2)});
  return emit("Pad", {pairs, ints({0, 0, 0, 1}), scalar(DType::int64, blank)});
}

/// The log probabilities of the paths from the state `start` to each state, after the last step and after each. A state
/// is entered from the one at `side`, which is -1 going forward and 1 going backward.
Values sweep(Value classes, Value emissions, Value running, Value start, int64_t side) {
  const DType dtype = emissions.dtype();
  const Value is_start = expand(equal(positions(classes, 1), start), shape_of(classes));
  const Value needs_blank = equal(classes, shifted(classes, 2 * side, -1));
  const Type states{dtype, unknown_dims(2)};
  const Body body = make_body({states, states, {DType::boolean, unknown_dims(2)}}, [&](const Values& inputs) {
    const Value before = inputs[0];
    const Value skipping = where(needs_blank, impossible, shifted(before, 2 * side, impossible));
    const Value entered = log_sum({before, shifted(before, side, impossible), skipping});
    const Value after = where(inputs[2], entered + inputs[1], before);
    return Values{after, emit("Identity", {after})};
  });
  const int64_t backwards = side > 0 ? 1 : 0;
  return emit(2, "Scan", {where(is_start, scalar(dtype, 0), impossible), emissions, running},
              {{"body", body},
               {"num_scan_inputs", 2},
               {"scan_input_directions", Ints{backwards, backwards}},
               {"scan_output_directions", Ints{backwards}}});
}

}  // namespace

Values ctc_formula(const AttributeReader& node, const Values& inputs) {
  const auto reordered = [&](Value x) { return node.attribute<bool>("batch_first") ? transpose(x, {1, 0, 2}) : x; };
  const auto column = [&](int input) { return unsqueeze(cast(inputs[input], DType::int64), {1}); };
  const Value scores = reordered(inputs[0]);
  const Value log_probs = node.attribute<bool>("softmax") ? emit("LogSoftmax", {scores}) : scores;
  const Value running = unsqueeze(positions(scores, 0), {1, 2}) < column(2);
  const Value lengths = column(3);
  const Value classes = state_classes(cast(inputs[1], DType::int64), lengths, node.attribute<int64_t>("blank"));
  const Value emitted_classes = expand(classes, concat({shape_of(scores, 0, 1), ints({1, 1})}));
  const Value emissions = emit(
      "Max", {emit("GatherElements", {log_probs, emitted_classes}, {{"axis", 2}}), scalar(scores.dtype(), impossible)});

  const Values forward = sweep(classes, emissions, running, scalar(DType::int64, 0), -1);
  const Values backward = sweep(classes, emissions, running, lengths * 2, 1);
  // A path starts in the first blank or the first label.
  const Value total = reduce("ReduceLogSumExp", slice(backward[0], 1, 0, 2), {1}, true);
  const Value hopeless = total < impossible / 2;
  const Value losses = where(hopeless, node.attribute<bool>("zero_infinity") ? 0 : INFINITY, -total);

  const Value counts = emit("And", {running, emit("Not", {hopeless})});
  const Value posterior = emit("Exp", {where(counts, forward[1] + (backward[1] - emissions) - total, 0)});
  const Value by_class =
      emit("ScatterElements", {zeros_like(log_probs), emitted_classes, posterior}, {{"axis", 2}, {"reduction", "add"}});
  const Value gradient = where(counts, emit("Exp", {log_probs}) - by_class, 0);
  return {squeeze(losses, {1}), reordered(gradient)};
}

}  // namespace tenon
