#include "core/train/shared_step.hpp"

#include <deque>
#include <utility>

#include "core/session/feeds.hpp"

namespace tenon {
namespace {

using Part = SharedStep::Part;

/// The first pieces take what is left over, so replica 0, whose running statistics are saved, always has samples.
Part piece_of(Part whole, int64_t index, int64_t pieces) {
  const auto start = [&](int64_t i) { return whole.count / pieces * i + std::min(i, whole.count % pieces); };
  return {whole.first + start(index), start(index + 1) - start(index)};
}

/// A lane without samples has one empty part.
std::vector<Part> parts_of_lane(int64_t samples, int lane, const Layout& layout, const Stage* stage) {
  const Part share = piece_of({0, samples}, lane, layout.lanes());
  const int64_t pieces = stage == nullptr ? 1 : std::clamp<int64_t>(share.count, 1, stage->micro_batches);
  std::vector<Part> parts;
  for (int64_t i = 0; i < pieces; ++i) parts.push_back(piece_of(share, i, pieces));
  return parts;
}

/// Many models cannot run on no samples, so an empty part runs on the batch's first, with a share of 0.
Part to_run(Part part) { return part.count > 0 ? part : Part{0, 1}; }

double take_number(Tensors& results, const std::string& name) { return scalar_of(results.extract(name).mapped()); }

Tensors from_all_replicas(Tensors own, const Replicas& replicas) {
  if (!replicas.leads()) replicas.send(0, own);
  for (int rank = 1; rank < replicas.count() && replicas.leads(); ++rank) own.merge(replicas.receive(rank));
  return replicas.broadcast(own);
}

}  // namespace

std::set<int64_t> part_sizes(int64_t samples, const Layout& layout, const Stage* stage) {
  std::set<int64_t> sizes;
  for (const int lane : {0, layout.lanes() - 1}) {
    for (const Part part : parts_of_lane(samples, lane, layout, stage)) sizes.insert(to_run(part).count);
  }
  return sizes;
}

Batch split_along_first_axis(const Tensors& arrays, const std::vector<ValueInfo>& inputs) {
  Tensors needed;
  std::optional<int64_t> samples;
  for (const ValueInfo& input : inputs) {
    const Tensor& array = needed[input.name] = feed_for(arrays, input.name);
    require(array.has_shape(), "replicas cannot share '", input.name, "', which is ", array);
    if (array.rank() == 0) continue;
    if (!samples) samples = array.shape()[0];
    require(array.shape()[0] == *samples && *samples > 0,
            "replicas share a batch along axis 0, so each array needs the ", "same positive size there; '", input.name,
            "' is ", array, ", and the first has ", *samples);
  }
  const auto take = [needed](int64_t first, int64_t count) {
    Tensors part = needed;
    for (auto& [name, array] : part) {
      if (array.rank() == 0) continue;
      Shape shape = array.shape();
      const size_t sample_bytes = array.bytes() / std::exchange(shape[0], count);
      array = array.view(array.dtype(), shape, first * sample_bytes);
    }
    return part;
  };
  return {samples.value_or(1), take};
}

SharedStep::SharedStep(const TrainingSetup& setup, TrainingVariables& variables, const Batch& batch, RunPass run)
    : setup_(setup),
      variables_(variables),
      batch_(batch),
      run_(std::move(run)),
      parts_(parts_of_lane(batch.samples, setup.layout.lane(), setup.layout, setup.model.stage())) {}

Tensors SharedStep::run_part(Pass pass, size_t index, Tensors received) {
  // A loss op weighs its own samples. A loss that the model reduces itself is taken for a mean over them.
  const auto count = static_cast<double>(parts_[index].count);
  *variables_.share.data<double>() = std::min(count, 1.0);
  *variables_.share_of_samples.data<double>() = count / static_cast<double>(batch_.samples);
  const Part part = to_run(parts_[index]);
  received.merge(batch_.take(part.first, part.count));
  return run_(pass, received, part.first);
}

Tensors SharedStep::receive_from_stage(int offset) const {
  const Layout& layout = setup_.layout;
  const int stage = layout.stage() + offset;
  if (stage < 0 || stage >= layout.stages) return {};
  return layout.replicas.receive(stage * layout.lanes() + layout.lane());
}

void SharedStep::post_to_stage(int offset, const Tensors& tensors) const {
  const Layout& layout = setup_.layout;
  const int stage = layout.stage() + offset;
  if (stage >= 0 && stage < layout.stages) layout.replicas.post(stage * layout.lanes() + layout.lane(), tensors);
}

/// One forward pass and one backward pass in turn, once the pipeline is full. A stage keeps only what it received for
/// the micro-batches in flight, at most one for each stage from itself on, and computes their other values again.
Mean SharedStep::run_micro_batches(double& divided) {
  set_to_zero(variables_.partial);
  const auto later_stages = static_cast<size_t>(setup_.layout.stages - 1 - setup_.layout.stage());
  std::deque<Tensors> in_flight;
  Mean loss;
  for (size_t turn = 0; turn < parts_.size() + later_stages; ++turn) {
    if (turn < parts_.size()) {
      in_flight.push_back(receive_from_stage(-1));
      if (later_stages > 0) post_to_stage(+1, run_part(Pass::stage_forward, turn, in_flight.back()));
    }
    if (turn < later_stages) continue;
    Tensors received = receive_from_stage(+1);
    received.merge(in_flight.front());
    in_flight.pop_front();
    Tensors results = run_part(Pass::stage_backward, turn - later_stages, std::move(received));
    if (later_stages == 0) {
      const bool is_divided = results.contains(loss_weight_name);
      loss += {take_number(results, loss_sum_name), is_divided ? take_number(results, loss_weight_name) : 0};
      if (is_divided) divided = 1;
    }
    post_to_stage(-1, results);
  }
  return loss;
}

Mean SharedStep::train(Pass pass) {
  if (setup_.model.stage() != nullptr) return train_in_stages(pass);
  Tensors results = run_part(pass, 0);
  return {take_number(results, "loss"),
          results.contains(loss_weight_name) ? take_number(results, loss_weight_name) : 0};
}

Mean SharedStep::train_in_stages(Pass pass) {
  // The micro-batches update the running statistics before the step can be refused.
  Tensors statistics;
  for (const auto& [name, tensor] : variables_.initializers) {
    if (!setup_.model.weights().contains(name)) statistics[name] = tensor.clone();
  }
  try {
    double divided = 0;
    const Mean own = run_micro_batches(divided);
    const std::vector<double> total = setup_.layout.replicas.sum("the sum of the loss", {own.sum, own.weight, divided});
    const bool is_divided = total[2] > 0;
    const bool is_kept = keeps_sum(pass, setup_.recipe);
    const double divisor = is_divided && !is_kept ? total[1] : 1;
    *variables_.loss.data<double>() = total[0] / divisor;
    *variables_.loss_weight.data<double>() = divisor;
    if (is_divided && pass == Pass::accumulated_update && is_kept) {
      *variables_.scale.data<double>() = 1 / (scalar_of(variables_.earlier_weight) + total[1]);
    }
    return {scalar_of(run_part(pass, 0).at("loss")), is_kept ? total[1] : 0};
  } catch (const Error&) {
    for (const auto& [name, tensor] : statistics) variables_.initializers[name].copy_from(tensor);
    throw;
  }
}

Tensors SharedStep::gradients() {
  require(setup_.model.stage() == nullptr, "a pipeline does not give its gradients; set train.pipeline to false");
  return setup_.layout.collect_everywhere(run_part(Pass::gradients, 0));
}

Tallies SharedStep::evaluate() {
  const std::vector<Measure> measures = setup_.recipe.measures();
  std::vector<double> numbers(2 * measures.size());
  Tensors arrays;  // by "<measure>/<replica>/<part>"
  for (size_t part = 0; part < parts_.size(); ++part) {
    Tensors results = run_part(Pass::evaluate, part, receive_from_stage(-1));
    post_to_stage(+1, results);
    const bool is_scored = setup_.model.stage() == nullptr || setup_.model.stage()->is_last;
    for (size_t k = 0; k < numbers.size() && is_scored && parts_[part].count > 0; ++k) {
      const Measure& measure = measures[k / 2];
      if (k % 2 == 0 && measure.result_op != nullptr) {
        arrays[text(k / 2, "/", setup_.layout.replicas.rank(), "/", part)] =
            results.at(to_text(k)).converted(DType::float64);
      } else {
        numbers[k] +=
            take_number(results, to_text(k)) * static_cast<double>(measure.op != nullptr ? 1 : parts_[part].count);
      }
    }
  }
  const Replicas& replicas = setup_.layout.replicas;
  numbers = replicas.sum("the sum of the validation results", numbers);
  if (std::ranges::any_of(measures, &Measure::result_op)) arrays = from_all_replicas(std::move(arrays), replicas);
  Tallies tallies;
  for (size_t k = 0; k < numbers.size(); k += 2) tallies.push_back({{numbers[k], numbers[k + 1]}});
  for (const auto& [name, array] : arrays) tallies[std::stoul(name)].arrays.push_back(array);
  return tallies;
}

}  // namespace tenon
