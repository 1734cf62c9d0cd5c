#include "plugins/rnn/layer.hpp"

#include <strings.h>

#include <cmath>
#include <optional>

namespace tenon {
namespace {

/// This many rows bring a product close to its peak, while a chunk's gates still fit in the L2 cache.
constexpr int64_t chunk_rows = 256;

struct KnownFunction {
  const char* name;
  ActivationFunction::Kind kind;
  std::optional<double> alpha;  // the default, if the function takes one
  std::optional<double> beta;
};

constexpr KnownFunction known_functions[] = {
    {"Sigmoid", ActivationFunction::sigmoid},
    {"Tanh", ActivationFunction::tanh},
    {"Relu", ActivationFunction::relu},
    {"Affine", ActivationFunction::affine, 1, 0},
    {"LeakyRelu", ActivationFunction::leaky_relu, 0.01},
    {"ThresholdedRelu", ActivationFunction::thresholded_relu, 1},
    {"ScaledTanh", ActivationFunction::scaled_tanh, 1, 1},
    {"HardSigmoid", ActivationFunction::hard_sigmoid, 0.2, 0.5},
    {"Elu", ActivationFunction::elu, 1},
    {"Softsign", ActivationFunction::softsign},
    {"Softplus", ActivationFunction::softplus},
};

const KnownFunction& find_function(const std::string& name) {
  Strings names;
  for (const KnownFunction& known : known_functions) {
    if (strcasecmp(known.name, name.c_str()) == 0) return known;
  }
  for (const KnownFunction& known : known_functions) names.emplace_back(known.name);
  fail("the activation '", name, "' is not one of ", join(names));
}

/// Hands out a list attribute's values to the functions that take one.
struct Parameters {
  double take(std::optional<double> fallback) {
    return fallback && used < values.size() ? values[used++] : fallback.value_or(0);
  }

  Floats values;
  size_t used = 0;
};

void read_functions(const AttributeReader& node, Cell& cell) {
  const Strings defaults = cell.kind == CellKind::rnn   ? Strings{"Tanh"}
                           : cell.kind == CellKind::gru ? Strings{"Sigmoid", "Tanh"}
                                                        : Strings{"Sigmoid", "Tanh", "Tanh"};
  const size_t each = defaults.size();
  const size_t needed = each * direction_count(node);
  const auto names = node.attribute_or("activations", Strings());
  // ONNX's own default for an RNN lists two, whatever the direction.
  require(names.empty() || names.size() == needed || (cell.kind == CellKind::rnn && names.size() == 2),
          "activations lists ", names.size(), " functions, but ", needed, " are expected");
  Parameters alphas{node.attribute_or("activation_alpha", Floats())};
  Parameters betas{node.attribute_or("activation_beta", Floats())};
  for (size_t i = 0; i < needed; ++i) {
    const KnownFunction& usual = find_function(defaults[i % each]);
    const KnownFunction& known = names.empty() ? usual : find_function(names[i]);
    cell.functions[i / each][i % each] = {known.kind, alphas.take(known.alpha), betas.take(known.beta)};
    cell.usual = cell.usual && known.kind == usual.kind;
  }
}

Recompute read_recompute(const AttributeReader& node) {
  const auto mode = node.attribute_or<std::string_view>("recompute", "none");
  return mode == "none" ? Recompute::none : mode == "full" ? Recompute::full : Recompute::cell_and_tanh;
}

}  // namespace

CellKind cell_kind(std::string_view op_type) {
  return op_type == "LSTM" ? CellKind::lstm : op_type == "GRU" ? CellKind::gru : CellKind::rnn;
}

int direction_count(const AttributeReader& node) {
  return node.attribute<std::string_view>("direction") == "bidirectional" ? 2 : 1;
}

Cell read_cell(const AttributeReader& node, CellKind kind, bool peepholes) {
  Cell cell{.kind = kind,
            .linear_before_reset = node.attribute_or("linear_before_reset", false),
            .input_forget = node.attribute_or("input_forget", false),
            .peepholes = peepholes,
            .clip = node.attribute_or<double>("clip", INFINITY),
            .usual = !node.has_attribute("clip"),
            .bf16 = node.attribute_or("bf16", node.allows_bf16())};
  require(cell.clip > 0, "clip is ", cell.clip, ", but must be positive");
  read_functions(node, cell);
  return cell;
}

Axes::Axes(const AttributeReader& node) {
  const auto layout = node.attribute<int64_t>("layout");
  require(layout == 0 || layout == 1, "layout is ", layout, ", but must be 0 or 1");
  const Ints plain = {0, 1, 2, 3};
  x_time = node.attribute_or("x_batch_first", layout == 1) ? 1 : 0;
  state_direction = layout == 1 ? 1 : 0;
  y_order = node.attribute_or("y_perm", layout == 1 ? Ints{2, 0, 1, 3} : plain);
  require(std::is_permutation(y_order.begin(), y_order.end(), plain.begin(), plain.end()) && y_order[3] == 3,
          "y_perm is ", y_order, ", but must reorder the first three of four axes");
}

Layer::Layer(const Signature& node, CellKind kind)
    : cell(read_cell(node, kind)),
      directions(direction_count(node)),
      reverse(node.attribute<std::string_view>("direction") == "reverse"),
      recompute(read_recompute(node)) {
  const Axes axes(node);
  steps = node.input(x_input).size(axes.x_time);
  batch = node.input(x_input).size(1 - axes.x_time);
  inputs = node.input(x_input).size(2);
  hidden = node.input(r_input) ? node.input(r_input).size(2) : node.attribute<int64_t>("hidden_size");

  // A direction's stride in X serves X's gradient, which has a part for each.
  const Strides x_strides = row_major(node.input(x_input).shape());
  x = {x_strides[axes.x_time], node.input(x_input).count(), x_strides[1 - axes.x_time]};
  state =
      axes.state_direction == 0 ? StepStrides{0, batch * hidden, hidden} : StepStrides{0, hidden, directions * hidden};
  const Shape sizes = {steps, directions, batch};
  Strides y_strides = sizes;
  for (int64_t axis = 2, stride = hidden; axis >= 0; --axis) {
    y_strides[axes.y_order[axis]] = stride;
    stride *= sizes[axes.y_order[axis]];
  }
  y = {y_strides[0], y_strides[1], y_strides[2]};

  slot = round_up(hidden, line_elements);
  input_stride = row_stride(inputs);
  gate_stride = row_stride(cell.gate_slots() * slot);
  gradient_stride = row_stride(cell.gradient_slots() * slot);
  state_stride = row_stride(cell.state_slots() * slot);

  const double share = node.attribute_or("__available_memory", 1.0);
  require(share > 0 && share <= 1, "__available_memory is ", share, ", but must be in (0, 1]");
  const auto rows = static_cast<int64_t>(std::ceil(share * chunk_rows));
  chunk = std::max<int64_t>(1, std::min(steps, ceil_div(rows, std::max<int64_t>(batch, 1))));
  // The square root makes the checkpoints and a recomputed segment equally small.
  segment = round_up(static_cast<int64_t>(std::sqrt(steps)) + 1, chunk);
}

int64_t Layer::taped_states() const {
  return (recompute == Recompute::none ? steps + 1 : ceil_div(steps, segment)) * batch;
}

int64_t Layer::tape_size() const {
  return (Dim(taped_states()) * state_stride + Dim(taped_gates()) * gate_stride).raw();
}

}  // namespace tenon
