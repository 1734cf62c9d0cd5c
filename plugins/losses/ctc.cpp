// The CTC loss, as Graphcore's op and as a session's loss.
#include "plugins/losses/ctc.hpp"

#include <atomic>
#include <cmath>

#include "plugins/common/derivatives.hpp"
#include "plugins/losses/alignment.hpp"

namespace tenon {
namespace {

enum CtcInput { frames_input, targets_input, input_lengths_input, target_lengths_input };

/// Steps times classes and labels per thread, worth a few microseconds.
constexpr int64_t grain_cells = 4096;

int batch_axis(const AttributeReader& node) { return node.attribute<bool>("batch_first") ? 0 : 1; }

void ctc_shape(Infer& c) {
  const Dims scores = c.dims(frames_input, "the input of class scores", 3);
  const Dim batch = scores[batch_axis(c)];
  c.expect(targets_input, "the padded target", {batch, Dim()});
  c.expect(input_lengths_input, "input_lengths", {batch});
  c.expect(target_lengths_input, "target_lengths", {batch});
  check_blank(c, scores[2]);
  c.set(0, {batch});
  c.set(1, scores);
}

template <class T>
class CtcKernel {
 public:
  explicit CtcKernel(Prepare& p)
      : batch_(p.input(frames_input).size(batch_axis(p))),
        steps_(p.input(frames_input).size(1 - batch_axis(p))),
        classes_(p.input(frames_input).size(2)),
        width_(p.input(targets_input).size(1)),
        sample_stride_(batch_axis(p) == 0 ? steps_ * classes_ : classes_),
        step_stride_(batch_axis(p) == 0 ? classes_ : batch_ * classes_),
        blank_(p.attribute<int64_t>("blank")),
        softmax_(p.attribute<bool>("softmax")),
        zero_infinity_(p.attribute<bool>("zero_infinity")),
        threads_(std::clamp<int64_t>(batch_ * steps_ * (classes_ + width_) / grain_cells, 1, thread_count())),
        workspace_size_(alignment_workspace(steps_, width_)),
        given_targets_(p.scratch<double>(batch_ * width_)),
        targets_(p.scratch<int64_t>(batch_ * width_)),
        input_lengths_(p.scratch<int64_t>(batch_)),
        target_lengths_(p.scratch<int64_t>(batch_)),
        normalizers_(p.scratch<LogSoftmax<T>>(threads_ * steps_)),
        workspaces_(p.scratch<T>(threads_ * workspace_size_)) {}

  void operator()(Call& call) const {
    load_lengths(call.input(input_lengths_input), "input_lengths", steps_, input_lengths_(call));
    load_lengths(call.input(target_lengths_input), "target_lengths", width_, target_lengths_(call));
    load_as(call.input(targets_input).dtype(), call.input(targets_input).raw(), batch_ * width_, given_targets_(call));
    // Samples differ in cost, so each thread takes the next when it is free.
    std::atomic<int64_t> next = 0;
    parallel_for(threads_, 1, [&](int64_t /*begin*/, int64_t /*end*/, int thread) {
      for (int64_t n = next++; n < batch_; n = next++) call.out<T>(0)[n] = sample_loss(call, n, thread);
    });
  }

 private:
  /// Sample n's target, checked. Its padding may hold anything.
  const int64_t* read_target(const Call& call, int64_t n) const {
    const double* given = given_targets_(call) + n * width_;
    const int64_t length = target_lengths_(call)[n];
    int64_t* target = targets_(call) + n * width_;
    for (int64_t i = 0; i < length; ++i) {
      require(given[i] >= 0 && given[i] < classes_, "target ", n, " holds the label ", given[i],
              ", which is out of range for ", classes_, " classes");
      target[i] = static_cast<int64_t>(given[i]);
      require(target[i] == given[i], "target ", n, " holds ", given[i], ", but a label is a whole number");
      require(target[i] != blank_, "target ", n, " holds the blank, ", blank_, ", within its length of ", length);
    }
    return target;
  }

  T sample_loss(const Call& call, int64_t n, int thread) const {
    LogSoftmax<T>* normalizer = normalizers_(call) + thread * steps_;
    T* gradient = call.output(1) ? call.out<T>(1) + n * sample_stride_ : nullptr;
    const Alignment<T> problem{.steps = input_lengths_(call)[n],
                               .stride = step_stride_,
                               .scores = call.in<T>(frames_input) + n * sample_stride_,
                               .normalizer = normalizer,
                               .gradient = gradient,
                               .target = read_target(call, n),
                               .length = target_lengths_(call)[n],
                               .blank = blank_};

    for (int64_t t = 0; t < problem.steps; ++t) {
      const T* row = problem.scores + t * step_stride_;
      T* probabilities = gradient != nullptr ? gradient + t * step_stride_ : nullptr;
      normalizer[t] = softmax_ ? softmax_row(row, classes_, T{1}, probabilities) : LogSoftmax<T>{0, 0};
      if (!softmax_ && gradient != nullptr) exp_row(row, classes_, probabilities);
    }
    const double loss = align(problem, workspaces_(call) + thread * workspace_size_);

    const bool impossible = std::isinf(loss);
    if (gradient != nullptr) {
      for (int64_t t = impossible ? 0 : problem.steps; t < steps_; ++t) {
        std::fill_n(gradient + t * step_stride_, classes_, T{0});
      }
    }
    return impossible && zero_infinity_ ? 0 : loss;
  }

  int64_t batch_, steps_, classes_, width_;
  int64_t sample_stride_, step_stride_;
  int64_t blank_;
  bool softmax_, zero_infinity_;
  int threads_;
  int64_t workspace_size_;
  Scratch<double> given_targets_;
  Scratch<int64_t> targets_, input_lengths_, target_lengths_;
  Scratch<LogSoftmax<T>> normalizers_;
  Scratch<T> workspaces_;
};

/// What the frames get through the first output, from the second.
Value through_losses(const Gradient& g) {
  const Values both = emit(2, "ai.tenon.CtcLosses", g.inputs(), g.attributes());
  replace(g.output(0), both[0]);
  replace(g.output(1), both[1]);
  return both[1] * unsqueeze(g.output_grad(0), {1 - batch_axis(g), 2});
}

/// What they get through the second output, which is a second derivative of the losses.
Value through_gradient(const Gradient& g) {
  const Formula gradient = [&](const Values& inputs) { return ctc_formula(g, inputs)[1]; };
  return gradients_of(gradient, g.inputs(), g.output_grad(1))[frames_input];
}

void ctc_gradient(Gradient& g) {
  Values parts;
  if (g.output_grad(0)) parts.push_back(through_losses(g));
  if (g.output_grad(1)) parts.push_back(through_gradient(g));
  g.set(frames_input, emit("Sum", parts));
  g.zero(targets_input);
}

/// The node's own operands, as ai.tenon.CtcLosses takes them.
Values ctc_losses(const Rule& node, Attributes attributes) {
  Values inputs = node.inputs();
  inputs[frames_input] = widen(inputs[frames_input]);
  attributes.emplace_back("blank", node.attribute<int64_t>("blank"));
  return emit(2, "ai.tenon.CtcLosses", inputs, attributes);
}

Value per_label(const Rule& node, Value losses) {
  return losses / emit("Max", {cast(node.input(target_lengths_input), losses.dtype()), scalar(losses.dtype(), 1)});
}

Values graphcore_ctc(Rule& node) {
  const int64_t named_type = node.attribute_or("dtype", node.attribute<int64_t>("outDataType"));
  const DType dtype = named_type != 0 ? to_dtype(named_type) : node.input(frames_input).dtype();
  require(floats.contains(dtype), "outDataType is ", dtype, ", but must be a float type");
  const Values both = ctc_losses(node, {{"zero_infinity", node.attribute<bool>("zeroInfinity")}});
  const Value losses = node.attribute<std::string_view>("reduction") == "Mean" ? per_label(node, both[0]) : both[0];
  return {cast(graphcore_reduce(node, losses, count_of(losses)), dtype), cast(both[1], dtype)};
}

Values session_ctc(Rule& node) {
  const Value losses = ctc_losses(
      node, {{"zero_infinity", node.attribute<bool>("zero_infinity")}, {"batch_first", true}, {"softmax", true}})[0];
  const bool mean = node.attribute<std::string_view>("reduction") == "mean";
  return session_outputs(node, sum(mean ? per_label(node, losses) : losses), count_of(losses));
}

}  // namespace

TENON_OPS(pack) {
  pack.op("ai.tenon", "CtcLosses", 1)
      .doc("Each sample's CTC loss and its gradient by the logits, from log probabilities or, with softmax, logits.")
      .type("T", floats)
      .input("scores", "T")
      .input("targets", numbers)
      .input("input_lengths", integers)
      .input("target_lengths", integers)
      .output("losses", "T")
      .output("gradient", "T", param::optional)
      .attribute("blank", 0)
      .attribute("zero_infinity", 0)
      .attribute("batch_first", 0)
      .attribute("softmax", 0)
      .shape(ctc_shape)
      .gradient(ctc_gradient)
      .expansion([](Rule& node) { return ctc_formula(node, node.inputs()); })
      .kernel<float, double>([](Prepare& p, auto zero) -> Run { return CtcKernel<decltype(zero)>(p); });

  graphcore_loss(pack, "Ctc")
      .traits(trait::surrogate_gradient)  // by the logits, as in PyTorch
      .doc("Minus the log probability of all alignments that collapse to each target, and its gradient by the logits.")
      .input("log_probs", "T")
      .input("targets", integers)
      .input("input_lengths", integers)
      .input("target_lengths", integers)
      .output("loss", floats)
      .output("gradient", floats, param::optional)
      .attribute("blank", 0)
      .attribute("zeroInfinity", 0)
      .attribute("outDataType", 0)
      .optional<int64_t>("dtype")
      .expansion(graphcore_ctc)
      .example("[9, 2, 5] in -3..-1, [2, 3] in 1..4, [2] in 7..9, [2] in 0..3");

  with_ctc_lengths(session_op(pack, "CtcLoss", "loss:ctc"))
      .doc("The CTC loss of logits [batch, time, classes]; a mean first divides each by its target's length.")
      .attribute("zero_infinity", 0)
      .choice("reduction", {"mean", "sum"})
      .expansion(session_ctc)
      .example("[2, 9, 5], int64[2, 3] in 1..4, [2] in 7..9, [2] in 0..3");
}

}  // namespace tenon
