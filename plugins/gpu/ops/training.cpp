// Losses and optimizers.
#include "plugins/gpu/ops/parts.hpp"

namespace tenon::gpu {
namespace {

int type_of(TypeView operand) { return static_cast<int>(operand.dtype()); }

Run prepare_labels(Prepare& p) {
  const int64_t count = p.input(0).count();
  const int64_t classes = p.input(1).size(p.attribute<int64_t>("class_axis"));
  const bool ignores = p.has_attribute("ignore_index");
  const auto ignored = static_cast<double>(p.attribute_or<int64_t>("ignore_index", 0));
  const Kernel kernel(p, "check_labels", p.input(0).dtype() == DType::float64 ? DType::float64 : DType::float32);
  return [=](Call& call) {
    kernel.items(count, {count, classes, ignores, ignored, call.input(0).dtype(), call.input(0), call.output(0)});
  };
}

Run prepare_class_loss(Prepare& p) {
  const DType dtype = p.input(0).dtype();
  const int64_t rows = p.input(1).count();
  const bool softmax = p.attribute<bool>("softmax");
  const auto smoothing = p.attribute<double>("label_smoothing");
  const bool summed = p.attribute<std::string_view>("reduction") == "sum";
  const Workspace terms(p, dtype, summed ? rows : 0);
  const Reduction sum(p, dtype, combine_add, {rows}, {1}, {1});
  return [=, kernel = Kernel(p, "class_loss", dtype)](Call& call) {
    const Array losses = summed ? terms(call) : call.output(0);
    kernel.groups(rows, {call.input(0).size(-1), softmax, smoothing, summed, call.input(0), call.input(1),
                         call.input(2), call.input(3), losses, call.output(1)});
    if (summed) sum(call, call.output(0), losses);
  };
}

Ctc read_ctc(const Prepare& p) {
  const Shape scores = p.input(0).shape();
  const int batch_axis = p.attribute<bool>("batch_first") ? 0 : 1;
  return {.batch = narrow(scores[batch_axis]),
          .steps = narrow(scores[1 - batch_axis]),
          .classes = narrow(scores[2]),
          .width = narrow(p.input(1).size(1)),
          .sample_stride = narrow(row_major(scores)[batch_axis]),
          .step_stride = narrow(row_major(scores)[1 - batch_axis]),
          .blank = p.attribute<int>("blank"),
          .softmax = p.attribute<int>("softmax"),
          .zero_infinity = p.attribute<int>("zero_infinity"),
          .target_type = type_of(p.input(1)),
          .input_lengths_type = type_of(p.input(2)),
          .target_lengths_type = type_of(p.input(3))};
}

Run prepare_ctc(Prepare& p) {
  const DType dtype = p.input(0).dtype();
  const Ctc ctc = read_ctc(p);
  const int64_t rows = int64_t{ctc.batch} * ctc.steps;
  const int64_t cells = rows * (2 * int64_t{ctc.width} + 1);
  const int64_t walks = p.output(1) ? 2 : 1;
  const Workspace emissions(p, dtype, cells);
  const Workspace paths(p, DType::float64, walks * cells);
  const Workspace totals(p, DType::float64, ctc.batch);
  const Kernel emit_states(p, "ctc_emissions", dtype);
  const Kernel walk(p, "ctc_paths", dtype);
  const Kernel subtract_posteriors(p, "ctc_gradient", dtype);
  return [=](Call& call) {
    const Array targets = call.input(1);
    const Array gradient = call.output(1);
    emit_states.groups(rows, {ctc, call.input(0), targets, emissions(call), gradient});
    walk.groups(walks * ctc.batch, {ctc, targets, call.input(2), call.input(3), emissions(call), paths(call),
                                    totals(call), call.output(0)});
    if (!gradient) return;
    subtract_posteriors.groups(
        rows, {ctc, targets, call.input(2), call.input(3), emissions(call), paths(call), totals(call), gradient});
  };
}

enum UpdateInput { weight_input, gradient_input, rate_input, step_input, scale_input, rows_input, state_input };
constexpr int state_slots = 3;

Optimizer read_optimizer(const AttributeReader& node, int kind) {
  const Floats betas = node.attribute_or("betas", Floats{0, 0});
  return {.kind = kind,
          .decoupled = node.attribute_or("decoupled_weight_decay", 0),
          .nesterov = node.attribute_or("nesterov", 0),
          .weight_decay = node.attribute<double>("weight_decay"),
          .eps = node.attribute_or("eps", 0.0),
          .momentum = node.attribute_or("momentum", 0.0),
          .dampening = node.attribute_or("dampening", 0.0),
          .lr_decay = node.attribute_or("lr_decay", 0.0),
          .smoothing = node.attribute_or("alpha", node.attribute_or("rho", 0.0)),
          .betas = {betas.at(0), betas.at(1)}};
}

Run prepare_update(Prepare& p, int kind) {
  p.may_overwrite(0, weight_input);
  for (int slot = 0; slot < state_slots; ++slot) p.may_overwrite(1 + slot, state_input + slot);
  const int64_t count = p.input(gradient_input).count();
  const int64_t height = p.input(rows_input) ? p.input(weight_input).size(0) : 1;
  const int64_t width = p.input(weight_input).count() / height;
  const Kernel kernel(p, "update", p.input(weight_input).dtype());
  return [=, optimizer = read_optimizer(p, kind)](Call& call) {
    const auto state = [&](int slot) { return updated_in_place(call, 1 + slot, state_input + slot); };
    kernel.items(count, {count, height, width, optimizer, call.input(rate_input), call.input(step_input),
                         call.input(scale_input), call.input(rows_input), call.input(gradient_input),
                         updated_in_place(call, 0, weight_input), state(0), state(1), state(2)});
  };
}

}  // namespace

TENON_OPS(pack) {
  add_kernel(pack, "ai.tenon.Labels", numbers | DType::boolean, prepare_labels);
  add_kernel(pack, "ai.tenon.ClassLoss", reals, prepare_class_loss);
  add_kernel(pack, "ai.tenon.CtcLosses", reals, prepare_ctc);

  const auto add_optimizer = [&](const char* op, int kind) {
    add_kernel(pack, op, reals, [kind](Prepare& p) { return prepare_update(p, kind); });
  };
  add_optimizer("ai.tenon.SGDUpdate", optimizer_sgd);
  add_optimizer("ai.tenon.AdamUpdate", optimizer_adam);
  add_optimizer("ai.tenon.AdamWUpdate", optimizer_adam);
  add_optimizer("ai.tenon.RMSpropUpdate", optimizer_rmsprop);
  add_optimizer("ai.tenon.AdagradUpdate", optimizer_adagrad);
  add_optimizer("ai.tenon.AdadeltaUpdate", optimizer_adadelta);
}

}  // namespace tenon::gpu
