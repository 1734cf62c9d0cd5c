#include "core/replicas/layout.hpp"

namespace tenon {
namespace {

std::string initializer_of(const std::string& name, Layout::Kind kind) {
  return kind == Layout::Kind::optimizer ? name.substr(0, name.rfind('/')) : name;
}

Shape shard_shape(const Shape& whole, Grouping grouping) { return {ceil_div(whole.product(), grouping.size)}; }

/// Flattened, and padded with zeros.
Tensor shard_of(const Tensor& whole, Grouping grouping, int rank) {
  Tensor shard = Tensor::filled(whole.dtype(), shard_shape(whole.shape(), grouping), 0);
  const size_t first = std::min(grouping.index(rank) * shard.bytes(), whole.bytes());
  std::copy_n(whole.raw() + first, std::min(shard.bytes(), whole.bytes() - first), shard.raw());
  return shard;
}

/// State of another shape than its weight's, such as a counter, is not sharded.
bool is_shard(const Layout& layout, const std::string& initializer, Layout::Kind kind, const Tensor& part) {
  return kind == Layout::Kind::optimizer && layout.is_sharded(initializer) &&
         part.shape() == shard_shape(layout.shapes.at(initializer), layout.grouping(initializer));
}

/// Of the replicas that hold a part alike, the first supplies it.
bool supplies(const Layout& layout, const std::string& initializer, bool is_shard) {
  const int rank = layout.replicas.rank();
  const auto holders = layout.holders.find(initializer);
  const int first_stage = holders == layout.holders.end() ? 0 : *holders->second.begin();
  return layout.stage() == first_stage && (is_shard || layout.grouping(initializer).index(rank) == 0);
}

void put_in_place(const Layout& layout, const Tensors& parts, Layout::Kind kind, int rank, Tensors& wholes) {
  for (const auto& [name, part] : parts) {
    const std::string initializer = initializer_of(name, kind);
    const bool is_piece = is_shard(layout, initializer, kind, part);
    const bool is_grouped = layout.groupings.contains(initializer);
    Tensor& whole = wholes[name];
    if (!is_piece && !is_grouped) {
      whole = part;
      continue;
    }
    const Grouping grouping = layout.grouping(initializer);
    Shape shape = is_piece ? layout.shapes.at(initializer) : part.shape();
    const size_t entry_bytes = shape.product() * size_of(part.dtype());
    if (is_grouped) shape.insert(0, layout.replicas.count() / grouping.size);
    if (!whole.has_value()) whole = Tensor(part.dtype(), shape);
    std::byte* entry = whole.raw() + (is_grouped ? grouping.number(rank) * entry_bytes : 0);
    const size_t first = std::min(grouping.index(rank) * part.bytes(), entry_bytes);
    std::copy_n(part.raw(), std::min(part.bytes(), entry_bytes - first), entry + first);
  }
}

}  // namespace

bool Layout::holds(const std::string& initializer, int rank) const {
  const auto found = holders.find(initializer);
  return found == holders.end() || found->second.contains(rank / lanes());
}

Grouping Layout::grouping(const std::string& initializer) const {
  const auto found = groupings.find(initializer);
  return found == groupings.end() ? Grouping{1, lanes()} : found->second;
}

Tensors Layout::cut(const Tensors& whole, Kind kind, int rank) const {
  Tensors parts;
  for (const auto& [name, tensor] : whole) {
    const std::string initializer = initializer_of(name, kind);
    if (!holds(initializer, rank)) continue;
    const Grouping group = grouping(initializer);
    Tensor part =
        groupings.contains(initializer) ? entry_of_group(name, tensor, group, rank, replicas.count()) : tensor;
    const bool is_elementwise = shapes.contains(initializer) && part.shape() == shapes.at(initializer);
    if (kind == Kind::optimizer && is_sharded(initializer) && is_elementwise) part = shard_of(part, group, rank);
    parts[name] = std::move(part);
  }
  return parts;
}

Tensors Layout::distribute(const Tensors& whole, Kind kind) const {
  if (!replicas.leads()) return replicas.receive(0);
  for (int rank = 1; rank < replicas.count(); ++rank) replicas.send(rank, cut(whole, kind, rank));
  return cut(whole, kind, 0);
}

Tensors Layout::collect(const Tensors& own, Kind kind) const {
  Tensors supplied;
  for (const auto& [name, part] : own) {
    const std::string initializer = initializer_of(name, kind);
    if (supplies(*this, initializer, is_shard(*this, initializer, kind, part))) supplied[name] = part.on(nullptr);
  }
  Tensors wholes;
  if (!replicas.leads()) replicas.send(0, supplied);
  for (int rank = 0; replicas.leads() && rank < replicas.count(); ++rank) {
    put_in_place(*this, rank == 0 ? supplied : replicas.receive(rank), kind, rank, wholes);
  }
  return wholes;
}

Tensors Layout::collect_everywhere(const Tensors& own) const {
  return is_split() ? replicas.broadcast(collect(own, Kind::initializers)) : own;
}

void Layout::align(const Tensors& own) const {
  for (const auto& [name, tensor] : own) {
    const Grouping group = grouping(name);
    const int first = replicas.rank() - group.index(replicas.rank()) * group.stride;
    if (replicas.rank() != first) {
      tensor.copy_from(replicas.receive(first).at(name));
      continue;
    }
    for (int member = 1; member < group.size; ++member)
      replicas.send(first + member * group.stride, {{name, tensor.on(nullptr)}});
  }
}

}  // namespace tenon
