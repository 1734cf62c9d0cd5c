// The kernel under every loss over labels. It makes a row's loss and gradient together, while the row is in cache.
#include <numeric>

#include "plugins/common/derivatives.hpp"
#include "plugins/common/index_arithmetic.hpp"
#include "plugins/losses/rules.hpp"
#include "plugins/losses/softmax_row.hpp"

namespace tenon {
namespace {

enum Input { scores_input, labels_input, weights_input, loss_grad_input };

/// Scores per thread, worth a few microseconds.
constexpr int64_t grain_elements = 4096;

bool is_summed(const AttributeReader& node) { return node.attribute<std::string_view>("reduction") == "sum"; }

void class_loss_shape(Infer& c) {
  require(!c.output(1) || c.input(loss_grad_input), "scores_grad needs the input loss_grad");
  if (is_summed(c)) c.set(0, {});
  const Dims scores = c.input(scores_input).dims();
  const Dim classes = scores[-1];
  const Dims positions = scores.slice(0, scores.size() - 1);
  const Dims loss = is_summed(c) ? Dims() : positions;
  c.expect(labels_input, "labels", positions);
  c.expect(weights_input, "the class weight", {classes});
  c.expect(loss_grad_input, "loss_grad", loss);
  c.set(0, loss);
  c.set(1, scores);
}

/// With log probabilities p, class weights w, the label y and smoothing s, a row's loss is
///   -(1 - s) w[y] p[y] - s / classes * sum of w[c] p[c].
template <class T>
struct RowLoss {
  T weight(int64_t c) const { return weights != nullptr ? weights[c] : T{1}; }

  /// Also writes `scale` times the loss's gradient, unless `gradient` is null.
  T operator()(const T* scores, int64_t label, T scale, T* gradient) const {
    require(label >= ignored_label && label < classes, "the label ", label, " is out of range for ", classes,
            " classes");
    if (gradient != nullptr && (label == ignored_label || !softmax)) std::fill_n(gradient, classes, T{0});
    if (label == ignored_label) return 0;

    const T own = (1 - smoothing) * weight(label);
    const T each = smoothing / classes;
    const LogSoftmax<T> log_probability =
        softmax ? softmax_row(scores, classes, scale * (own + each * total_weight), gradient) : LogSoftmax<T>{0, 0};
    double loss = -own * log_probability(scores[label]);
    if (gradient != nullptr) gradient[label] -= scale * own;
    if (smoothing == 0) return loss;

    for (int64_t c = 0; c < classes; ++c) loss -= each * weight(c) * log_probability(scores[c]);
    if (gradient != nullptr) {
      for (int64_t c = 0; c < classes; ++c) gradient[c] -= scale * each * weight(c);
    }
    return loss;
  }

  int64_t classes;
  bool softmax;
  T smoothing;
  const T* weights;
  T total_weight;
};

template <class T>
Run class_loss_kernel(Prepare& p) {
  const int64_t rows = p.input(labels_input).count();
  const int64_t classes = p.input(scores_input).size(-1);
  const bool softmax = p.attribute<bool>("softmax");
  const auto smoothing = p.attribute<T>("label_smoothing");
  const bool summed = is_summed(p);
  const Scratch<T> scratch = p.scratch<T>(summed ? rows : 0);
  return [=](Call& call) {
    const T* scores = call.in<T>(scores_input);
    const auto* labels = call.in<int64_t>(labels_input);
    const T* weights = call.in<T>(weights_input);
    const T* loss_grad = call.in<T>(loss_grad_input);
    T* losses = summed ? scratch(call) : call.out<T>(0);
    T* gradient = call.out<T>(1);
    const T total_weight = weights != nullptr ? std::accumulate(weights, weights + classes, 0.0) : classes;
    const RowLoss<T> row_loss{classes, softmax, smoothing, weights, total_weight};
    parallel_for(rows, grain_elements / (classes + 1) + 1, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T scale = gradient != nullptr ? loss_grad[summed ? 0 : row] : 0;
        T* row_gradient = gradient != nullptr ? gradient + row * classes : nullptr;
        losses[row] = row_loss(scores + row * classes, labels[row], scale, row_gradient);
      }
    });
    if (summed) *call.out<T>(0) = std::accumulate(losses, losses + rows, 0.0);
  };
}

/// RowLoss in other ops, for the derivatives that the kernel does not give.
Formula loss_formula(const Node& node) {
  return [&node](const Values& inputs) -> Values {
    const Value scores = inputs[scores_input];
    const Value labels = unsqueeze(inputs[labels_input], {-1});
    const Value classes = axis_size(scores, -1);
    const auto smoothing = node.attribute<double>("label_smoothing");
    const Value own = cast(equal(iota(classes), labels), scores.dtype());
    const Value shares = where(labels >= 0, own * (1 - smoothing) + smoothing / cast(classes, scores.dtype()), 0);
    const Value log_probabilities = node.attribute<bool>("softmax") ? emit("LogSoftmax", {scores}) : scores;
    Value terms = shares * where(shares > 0, -log_probabilities, 0);  // the score of another class may be -inf
    if (std::ssize(inputs) > weights_input && inputs[weights_input]) terms = terms * inputs[weights_input];
    return is_summed(node) ? sum(terms) : reduce("ReduceSum", terms, {-1});
  };
}

void class_loss_gradient(Gradient& g) {
  const Formula loss = loss_formula(g);
  if (g.input(loss_grad_input)) {
    return differentiate_as(g, [&](const Values& inputs) {
      return loss(inputs).append(gradients_of(loss, inputs, inputs[loss_grad_input])[scores_input]);
    });
  }
  const Value loss_grad = g.output_grad(0);
  if (g.needs(weights_input)) g.set(weights_input, gradients_of(loss, g.inputs(), loss_grad)[weights_input]);
  if (!g.needs(scores_input)) return;
  const Values both =
      emit(2, "ai.tenon.ClassLoss", {g.input(scores_input), g.input(labels_input), g.input(weights_input), loss_grad},
           g.attributes());
  g.set(scores_input, both[1]);
  // The backward node serves as the forward one too, unless its input is computed from the loss.
  if (!depends_on(loss_grad, g)) replace(g.output(0), both[0]);
}

}  // namespace

TENON_OPS(pack) {
  pack.op("ai.tenon", "ClassLoss", 1)
      .doc("Minus the log probability of each label that is not -1 and, given loss_grad, the gradient of the scores.")
      .type("T", floats)
      .input("scores", "T")
      .input("labels", DType::int64)
      .input("weights", "T", param::optional | param::setting)
      .input("loss_grad", "T", param::optional)
      .output("loss", "T")
      .output("scores_grad", "T", param::optional)
      .attribute("softmax", 1)
      .attribute("label_smoothing", 0.0)
      .choice("reduction", {"sum", "none"})
      .shape(class_loss_shape)
      .gradient(class_loss_gradient)
      .kernel<float>(class_loss_kernel<float>)
      .kernel<double>(class_loss_kernel<double>);
}

}  // namespace tenon
