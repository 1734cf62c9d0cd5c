// Rotary positions: each pair of a head's channels is turned by an angle, in one pass.
#include "plugins/common/patterns.hpp"
#include "plugins/common/thread_work.hpp"

namespace tenon {
namespace {

constexpr const char* rotate_op = "ai.tenon.RotatePairs";

Dims without_channels(const Dims& dims) { return dims.slice(0, dims.size() - 1); }

void infer_rotation(Infer& c) {
  const Dims x = c.input(0).dims();
  const Dims cos = c.input(1).dims();
  const Dims sin = c.input(2).dims();
  require(!x.empty() && !cos.empty() && !sin.empty(), "X, cos and sin need an axis of channels");
  const Dim angles = same(cos[-1], sin[-1], "the channels of cos and sin");
  const Dim width =
      same(x[-1], c.attribute<bool>("per_channel") ? angles : angles * 2, "the channels of X and of its angles");
  require(!width.known() || width.raw() % 2 == 0, "X has ", width, " channels, which make no pairs");
  c.set(0, broadcast(broadcast(without_channels(x), without_channels(cos)), without_channels(sin)).append({width}));
}

Values expand_rotation(Rule& r) {
  const bool interleaved = r.attribute<bool>("interleaved");
  // The first or the second channel of each pair.
  const auto side = [&](Value x, int64_t which) {
    if (interleaved) return emit("Slice", {x, ints({which}), ints({INT64_MAX}), ints({-1}), ints({2})});
    const Value half = shape_of(x, -1) / ints({2});
    return emit("Slice", {x, which == 0 ? ints({0}) : half, which == 0 ? half : ints({INT64_MAX}), ints({-1})});
  };
  const auto table = [&](int i, int64_t which) {
    return r.attribute<bool>("per_channel") ? side(r.input(i), which) : r.input(i);
  };
  const Value a = side(r.input(0), 0);
  const Value b = side(r.input(0), 1);
  const Value first = a * table(1, 0) - b * table(2, 0);
  const Value second = b * table(1, 1) + a * table(2, 1);
  if (!interleaved) return concat({first, second}, -1);
  const Value pairs = concat({unsqueeze(first, {-1}), unsqueeze(second, {-1})}, -1);
  return reshape(pairs, concat({shape_of(first, 0, -1), shape_of(r.input(0), -1)}));
}

class Rotation {
 public:
  explicit Rotation(const Prepare& p)
      : shape_(p.output(0).shape()),
        pairs_(shape_[-1] / 2),
        interleaved_(p.attribute<bool>("interleaved")),
        per_channel_(p.attribute<bool>("per_channel")) {
    for (int i = 0; i < 3; ++i) strides_[i] = broadcast_strides(p.input(i).shape(), shape_);
  }

  void operator()(Call& call) const {
    const int64_t rows = shape_.product(0, shape_.size() - 1);
    parallel_for(rows, ceil_div(min_thread_elements, 2 * pairs_ + 1), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const float* operands[] = {call.in<float>(0), call.in<float>(1), call.in<float>(2)};
        int64_t rest = row;
        for (int axis = shape_.size() - 2; rest > 0; rest /= shape_[axis--]) {
          for (int i = 0; i < 3; ++i) operands[i] += rest % shape_[axis] * strides_[i][axis];
        }
        float* y = call.out<float>(0) + row * 2 * pairs_;
        interleaved_ ? turn<2>(operands[0], operands[1], operands[2], y)
                     : turn<1>(operands[0], operands[1], operands[2], y);
      }
    });
  }

 private:
  /// `step` leads from one pair to the next.
  template <int64_t step>
  void turn(const float* x, const float* cos, const float* sin, float* __restrict y) const {
    const int64_t partner = step == 1 ? pairs_ : 1;
    const int64_t table_step = step > 1 && per_channel_ ? step : 1;
    const int64_t table_partner = per_channel_ ? partner : 0;
    for (int64_t i = 0; i < pairs_; ++i) {
      const float a = x[i * step];
      const float b = x[i * step + partner];
      const int64_t angle = i * table_step;
      y[i * step] = a * cos[angle] - b * sin[angle];
      y[i * step + partner] = b * cos[angle + table_partner] + a * sin[angle + table_partner];
    }
  }

  Shape shape_;
  int64_t pairs_;
  bool interleaved_, per_channel_;
  Strides strides_[3];
};

/// Whether `part` is the first half of x's channels (0), or the second (1).
bool is_half_of(Value part, Value x, int which) {
  const Node slice = part.producer("Slice");
  if (!slice || slice.input(0) != x || !part.has_rank() || part.dim(-1) * 2 != x.dim(-1)) return false;
  const std::optional<double> start = constant_number(slice.input(1));
  const std::optional<double> axis = constant_number(slice.input(3));
  const bool is_dense = !slice.input(4) || constant_number(slice.input(4)) == 1;
  return is_dense && (axis == -1 || axis == x.rank() - 1) && start == which * part.size(-1);
}

bool has_channels_of(Value table, Value x) {
  return table.has_rank() && table.rank() > 0 && table.dim(-1) == x.dim(-1);
}

/// Exporters write x cos + Concat(-second half, first half) sin.
Values recognize_rotation(Rule& r) {
  const Node plain = r.input(0).producer("Mul");
  const Node crossed = r.input(1).producer("Mul");
  const Node join = plain && crossed ? crossed.input(0).producer("Concat") : Node();
  const Node negation = join && join.input_count() == 2 ? join.input(0).producer("Neg") : Node();
  if (!negation || r.training() || r.device() != "cpu") return {};
  const Value x = plain.input(0);
  if (x.dtype() != DType::float32 || !has_channels_of(x, x) || !x.dim(-1).known()) return {};
  const bool swaps_halves = is_half_of(negation.input(0), x, 1) && is_half_of(join.input(1), x, 0) &&
                            normalize_axis(join.attribute<int64_t>("axis"), x.rank()) == x.rank() - 1;
  if (!swaps_halves || !has_channels_of(plain.input(1), x) || !has_channels_of(crossed.input(1), x)) return {};
  return emit(rotate_op, {x, plain.input(1), crossed.input(1)}, {{"per_channel", 1}});
}

}  // namespace

TENON_OPS(pack) {
  pack.op("ai.tenon", "RotatePairs", 1)
      .doc(
          "Turns pairs (a, b) along the last axis into (a cos - b sin, b cos + a sin). A pair has a channel of each "
          "half, "
          "or neighbours if `interleaved`. cos and sin have an entry for each pair, or with `per_channel` for each "
          "channel.")
      .input("X", "T")
      .input("cos", "T")
      .input("sin", "T")
      .output("Y", "T")
      .type("T", floats)
      .attribute("interleaved", 0)
      .attribute("per_channel", 0)
      .shape(infer_rotation)
      .expansion(expand_rotation)
      .kernel<float>([](Prepare& p) -> Run { return Rotation(p); })
      .example("[2, 3, 4, 6], [2, 1, 4, 3], [4, 3]");

  pack.rewrite("rotary positions", "Add", Stage::fuse, recognize_rotation);
}

}  // namespace tenon
