// The depthwise convolution over a sequence and its history that state-space and linear-attention layers start with.
#include "plugins/common/index_arithmetic.hpp"
#include "tenon/pack.hpp"

namespace tenon {
namespace {

void infer_causal_conv(Infer& c) {
  const Dims x = c.dims(0, "input", 3);
  const Dim taps = c.dims(1, "weight", 3)[2];
  const auto dilation = c.attribute<int64_t>("dilation");
  require(dilation >= 1 && !(taps == 0), "dilation is ", dilation, " and the kernel's size ", taps,
          ", but both must be at least 1");
  const Dims state = {x[0], x[1], (taps - 1) * dilation};
  c.expect(1, "weight", {x[1], 1, taps});
  c.expect(2, "bias", {x[1]});
  c.expect(3, "past_state", state);
  c.set(0, x);
  c.set(1, state);
}

/// Up to this many taps are shifted slices, whose products fuse into one loop. More are gathered.
constexpr int64_t most_sliced_taps = 8;

Value slice_positions(Value x, Value start, Value count) { return emit("Slice", {x, start, start + count, ints({2})}); }

/// y[t] is the sum of weight[j] padded[t + j dilation], for the first `length` positions.
Value sum_taps(Value padded, Value weight, Value length, int64_t dilation) {
  if (!weight.has_rank() || !weight.dim(2).known() || weight.size(2) > most_sliced_taps) {
    const Value positions = unsqueeze(iota(length), {1}) + iota(axis_size(weight, 2)) * ints({dilation});
    return reduce("ReduceSum", gather(padded, positions, 2) * weight, {3});
  }
  Value sum;
  for (int64_t tap = 0; tap < weight.size(2); ++tap) {
    const Value factors = squeeze(slice(weight, 2, tap, tap + 1), {2});
    const Value term = slice_positions(padded, ints({tap * dilation}), length) * factors;
    sum = sum ? sum + term : term;
  }
  return sum;
}

Values expand_causal_conv(Rule& r) {
  const DType dtype = r.input(0).dtype();
  const auto widened = [&](Value x) { return halves.contains(dtype) ? cast(x, DType::float32) : x; };
  const auto dilation = r.attribute<int64_t>("dilation");
  const Value x = r.input(0);
  const Value length = axis_size(x, 2);
  const Value history = (axis_size(r.input(1), 2) - 1) * ints({dilation});
  const Value state_shape = concat({shape_of(x, 0, 2), history});
  const Value past = r.input(3) ? reshape(r.input(3), state_shape) : expand(scalar(dtype, 0), state_shape);
  const Value padded = concat({past, x}, 2);

  Value y = sum_taps(widened(padded), widened(r.input(1)), length, dilation);
  if (r.input(2)) y = y + along_axis(widened(r.input(2)), 1);
  if (r.attribute<std::string_view>("activation") != "none") y = emit("Swish", {y});
  return {cast(y, dtype), slice_positions(padded, length, history)};
}

}  // namespace

TENON_OPS(pack) {
  pack.op("CausalConvWithState", 27)
      .doc("A depthwise convolution that sees only earlier positions, and carries the last of them to the next call.")
      .type("T", floats)
      .input("input", "T")
      .input("weight", "T")
      .input("bias", "T", param::optional)
      .input("past_state", "T", param::optional)
      .output("output", "T")
      .output("present_state", "T")
      .choice("activation", {"none", "silu", "swish"})
      .attribute("dilation", 1)
      .shape(infer_causal_conv)
      .expansion(expand_causal_conv)
      .example("[2, 3, 5], [3, 1, 4], [3], [2, 3, 3]");
}

}  // namespace tenon
