#include "plugins/rnn/schedule.hpp"

#include <cmath>
#include <numeric>

#include "plugins/rnn/products.hpp"

namespace tenon {
namespace {

// Costs, in the time of one multiplication.
constexpr double least_weight_cost = 3;  // of a weight in a product, however few rows use it
constexpr double exchange_cost = 150;    // of reading a unit's state from another core, which may be on another die
constexpr double barrier_cost = 60e3;
constexpr double thread_cost = 60e3;        // of a further thread in the parallel region
constexpr double cached_fetch_cost = 1;     // of a weight in a product, beside its multiplications
constexpr double distant_fetch_cost = 8;    // of one that the caches near the cores have no room for
constexpr double cached_weights = 3 << 18;  // 3 MiB of floats

/// The mean over a layer's weights.
double weight_fetch_cost(int64_t weights) {
  const double cached_share = std::min(cached_weights / static_cast<double>(weights), 1.0);
  return std::lerp(distant_fetch_cost, cached_fetch_cost, cached_share);
}

double cost(const Layer& layer, const Split& split, bool may_be_ragged, bool taped) {
  const auto units = static_cast<double>(split.widest(layer));
  double rows = ceil_div(layer.batch, split.rows);
  // The thread with the longest sequences does more than its part.
  if (may_be_ragged && split.rows > 1) rows *= 1.5;
  const int64_t unit_weights = layer.cell.gates() * (layer.inputs + layer.hidden);
  const double fetch_cost = weight_fetch_cost(unit_weights * layer.hidden);
  const auto weight_cost = [&](double used_by) { return std::max(used_by + fetch_cost, least_weight_cost); };
  const double projected = split.rows == 1 || !(taped || may_be_ragged) ? layer.chunk : 1;  // steps at once
  double step = units * layer.cell.gates() *
                (layer.inputs * weight_cost(projected * rows) / projected + layer.hidden * weight_cost(rows));
  if (split.units > 1) step += layer.cell.phases() * (barrier_cost + exchange_cost * rows * (layer.slot - units));
  return step * layer.steps * layer.directions / split.directions + thread_cost * (split.threads() - 1);
}

}  // namespace

Schedule::Schedule(const Layer& layer, TensorView lengths, int64_t* scratch)
    : lengths_(scratch), order_(lengths_ + layer.batch), offsets_(order_ + layer.batch) {
  const int64_t batch = layer.batch;
  std::iota(order_, order_ + batch, 0);
  if (lengths) {
    load_as(lengths.dtype(), lengths.raw(), batch, lengths_);
    for (int64_t b = 0; b < batch; ++b) {
      require(lengths_[b] >= 0 && lengths_[b] <= layer.steps, "sequence_lens[", b, "] is ", lengths_[b],
              ", but must be between 0 and the ", layer.steps, " steps of X");
    }
    std::sort(order_, order_ + batch,
              [&](int64_t a, int64_t b) { return lengths_[a] != lengths_[b] ? lengths_[a] > lengths_[b] : a < b; });
  } else {
    std::fill_n(lengths_, batch, layer.steps);
  }
  steps_ = batch > 0 ? length(0) : 0;
  ragged_ = batch > 0 && length(batch - 1) != steps_;
  offsets_[0] = 0;
  for (int64_t step = 0, running = batch; step <= steps_; ++step) {
    while (running > 0 && length(running - 1) <= step) --running;
    offsets_[step + 1] = offsets_[step] + running;
  }
}

int64_t unit_granule() {
  static const int64_t granule = std::max(packed_panel_width(), line_elements);
  return granule;
}

Split::Split(const Layer& layer, int threads, bool may_be_ragged, bool taped) {
  Split trial = *this;
  for (trial.directions = 1; trial.directions <= layer.directions; ++trial.directions) {
    for (trial.units = 1; trial.directions * trial.units <= threads; ++trial.units) {
      for (trial.rows = 1; trial.threads() <= threads; ++trial.rows) {
        if (cost(layer, trial, may_be_ragged, taped) < cost(layer, *this, may_be_ragged, taped)) *this = trial;
      }
    }
  }
}

int64_t Split::widest(const Layer& layer) const {
  return std::min(round_up(ceil_div(layer.slot, units), unit_granule()), layer.slot);
}

Share::Share(const Layer& layer, const Split& split, const Team& team)
    : split(split),
      team(team),
      peer(team.index % peers()),
      unit_part(peer / split.rows),
      row_part(peer % split.rows),
      directions(Interval{0, layer.directions}.part(team.index / peers(), split.directions)),
      units(Interval{0, round_up(layer.hidden, vector_width())}.part(unit_part, split.units, unit_granule())),
      rows(Interval{0, layer.batch}.part(row_part, split.rows)) {}

}  // namespace tenon
