#include "core/replicas/buckets.hpp"

#include <utility>

namespace tenon {
namespace {

/// A transfer of this size takes milliseconds, which dwarfs a network's latency. Larger buckets would start later.
constexpr size_t full_bucket_bytes = size_t{4} << 20;

struct Bucket {
  Grouping grouping;
  DType dtype;
  std::vector<size_t> members;
  size_t bytes = 0;
  int64_t ready = 0;  ///< the position of the node that makes its last gradient
};

/// In the order in which they become ready.
std::vector<Bucket> fill_buckets(const ir::Graph& graph, const Layout& layout, const Values& weights,
                                 const Values& gradients) {
  std::multimap<int64_t, size_t> by_position;
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i] == nullptr || layout.grouping(weights[i]->name).size == 1) continue;
    const ir::Node* producer = ir::current(gradients[i])->producer;
    by_position.emplace(producer != nullptr ? producer->position : graph.last_position, i);
  }
  std::vector<Bucket> buckets;
  for (const auto& [position, i] : by_position) {
    Bucket bucket{layout.grouping(weights[i]->name), weights[i]->type.dtype()};
    const auto open = std::find_if(buckets.begin(), buckets.end(), [&](const Bucket& other) {
      return other.grouping == bucket.grouping && other.dtype == bucket.dtype && other.bytes < full_bucket_bytes;
    });
    if (open != buckets.end()) {
      bucket = std::move(*open);
      buckets.erase(open);
    }
    bucket.members.push_back(i);
    bucket.bytes += weights[i]->type.bytes();
    bucket.ready = position;
    buckets.push_back(std::move(bucket));
  }
  return buckets;
}

}  // namespace

Values sum_in_buckets(Emitter& emitter, const Layout& layout, const Values& weights, Values gradients, bool scatters) {
  const OpEntry& finish = emitter.context().registry->required_role("finish_bucket");
  const std::vector<Bucket> buckets = fill_buckets(emitter.graph(), layout, weights, gradients);
  const auto attributes_of = [&](const Bucket& bucket) {
    return std::vector{bucket.grouping.attribute(layout.replicas.count()),
                       ir::Attribute::integer("scatter", scatters ? 1 : 0)};
  };

  Values tickets;
  for (const Bucket& bucket : buckets) {
    Values contents;
    for (const size_t i : bucket.members) contents.push_back(gradients[i]);
    // Nothing is left to compute during the last one, so it spares the hand-over to another thread.
    std::vector<ir::Attribute> attributes = attributes_of(bucket);
    attributes.push_back(ir::Attribute::integer("overlap", &bucket != &buckets.back() ? 1 : 0));
    const int64_t outer = std::exchange(emitter.agent.position, bucket.ready);
    tickets.push_back(emitter.emit_role("start_bucket", contents, attributes));
    emitter.agent.position = outer;
  }
  for (size_t b = 0; b < buckets.size(); ++b) {
    const std::vector<size_t>& members = buckets[b].members;
    Values operands = {tickets[b]};
    for (const size_t i : members) operands.push_back(weights[i]);
    const Values sums = emitter.emit(finish, operands, attributes_of(buckets[b]), members.size());
    for (size_t k = 0; k < members.size(); ++k) gradients[members[k]] = sums[k];
  }
  return gradients;
}

}  // namespace tenon
