#include "frontend/train/evaluation.hpp"

#include "frontend/train/data_sets.hpp"
#include "tenon/support/text.hpp"

namespace tenon {

ValidationResults evaluate_feed(TrainingSession& session, Feed& feed) {
  session.start_validation();
  for (feed.start(std::nullopt, 0); feed.has_next();) {
    FedBatch batch = feed.next();
    // A loss that the model computes itself counts for the batch's samples, which arrays alone do not tell.
    if (const auto* arrays = std::get_if<Tensors>(&batch.arrays); arrays != nullptr && session.replicas().count() == 1)
      batch.arrays = Batch(batch.samples, [whole = *arrays](int64_t, int64_t) { return whole; });
    const auto evaluate_one = [&](const auto& arrays) { session.evaluate(arrays); };
    within([&] { return feed.key(); }, [&] { std::visit(evaluate_one, batch.arrays); });
  }
  ValidationResults results;
  for (const auto& [name, value] : session.finish_validation()) results[text(validation_prefix, name)] = value;
  return results;
}

ValidationResults evaluate(TrainingSession& session, const SessionFile& settings, const Tensors& arrays) {
  return evaluate_feed(session, *open_validation_feed(session, settings, arrays, {}));
}

ValidationResults evaluate_batches(TrainingSession& session, const SessionFile& settings, const BatchStream& batches) {
  return evaluate_feed(session, *open_validation_feed(session, settings, {}, batches));
}

}  // namespace tenon
