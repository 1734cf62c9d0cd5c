#include "frontend/train/batch_size.hpp"

#include "tenon/support/log.hpp"

namespace tenon {
namespace {

/// The sizes that examples for an export tend to have.
constexpr int64_t likely_sizes[] = {1, 2, 3, 4, 5, 8, 10, 16, 32, 64};

/// The error on a batch of `size` copies of one sample, so that its values play no part; or empty.
std::string error_at(TrainingSession& session, Batches& batches, int64_t size) {
  try {
    session.start_validation();
    session.evaluate(batches.gather(std::vector<int64_t>(size, batches.samples_of(0)[0])));
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

/// Why the model refuses `size` and takes another; or empty. Exporters also bake sizes into the nodes of a model whose
/// inputs are free.
std::string why_not(TrainingSession& session, Batches& batches, int64_t size) {
  const bool is_shared = session.replicas().count() > 1;
  for (const int64_t part : session.part_sizes(size)) {
    const std::string fixed = batches.fixed_size_other_than(part);
    if (!fixed.empty())
      return is_shared ? text("the replicas run it on ", part, " samples at a time, and ", fixed) : fixed;
  }
  // A trial that failed on some replicas would leave the others waiting.
  if (is_shared) return "";
  const std::string error = error_at(session, batches, size);
  if (error.empty()) return "";
  std::vector<int64_t> others = {batches.size(0)};
  others.insert(others.end(), std::begin(likely_sizes), std::end(likely_sizes));
  for (const int64_t other : others) {
    if (other != size && error_at(session, batches, other).empty()) {
      return text("it runs on a batch of ", other, ", and otherwise says: ", error);
    }
  }
  return "";
}

}  // namespace

void check_batch_sizes(TrainingSession& session, Batches& batches, bool may_drop) {
  if (batches.is_whole()) return;
  const int64_t full = batches.size(0);
  const int64_t last = batches.size(batches.count() - 1);
  const std::string remedy =
      "\nExport it with a free batch size (dynamic_shapes or dynamic_axes in torch.onnx.export, and an example of at "
      "least 2 samples), or set ";
  if (const std::string why = why_not(session, batches, full); !why.empty()) {
    fail("the model's batch size is fixed, and ", batches.key(), " has batches of ", full, ": ", why, remedy,
         "data.batch_size to the model's and data.drop_last to true. If its samples lie along another axis, set "
         "data.batch_axis.");
  }
  const std::string why = last == full ? "" : why_not(session, batches, last);
  if (why.empty()) return;
  require(may_drop, "the model's batch size is fixed, and the last batch of ", batches.key(), " has only ", last,
          " samples: ", why, remedy, "data.drop_last to true.");
  log::warning(
      text("the model's batch size is fixed, so the last ", last, " samples of ", batches.key(), " are left out"));
  batches.drop_last();
}

}  // namespace tenon
