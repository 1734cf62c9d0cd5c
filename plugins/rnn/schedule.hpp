// The order of the work: which sequences a step holds, and which thread computes what.
#pragma once

#include "plugins/rnn/layer.hpp"

namespace tenon {

struct Interval {
  int64_t size() const { return end - begin; }
  /// One of `parts` nearly equal pieces, whose edges are multiples of `granule` from `begin`.
  Interval part(int64_t index, int64_t parts, int64_t granule = 1) const {
    const int64_t granules = ceil_div(size(), granule);
    const auto edge = [&](int64_t i) { return std::min(end, begin + granules * i / parts * granule); };
    return {edge(index), edge(index + 1)};
  }
  Interval below(int64_t limit) const { return {std::min(begin, limit), std::min(end, limit)}; }

  int64_t begin = 0;
  int64_t end = 0;
};

/// The sequences sorted by falling length, so that those which still run at a step are its first rows. Work areas
/// hold these rows alone, step after step, and so padding costs nothing. A reversed sequence starts at its own end.
class Schedule {
 public:
  static int64_t scratch_size(const Layer& layer) { return 2 * layer.batch + layer.steps + 2; }

  /// Checks the lengths, which may be absent.
  Schedule(const Layer& layer, TensorView lengths, int64_t* scratch);

  /// Of the longest sequence.
  int64_t steps() const { return steps_; }
  bool is_ragged() const { return ragged_; }

  /// The rows of all steps before this one.
  int64_t offset(int64_t step) const { return offsets_[step]; }
  int64_t rows(int64_t step) const { return offsets_[step + 1] - offsets_[step]; }

  /// A row's place in the batch.
  int64_t sequence(int64_t row) const { return order_[row]; }
  int64_t length(int64_t row) const { return lengths_[order_[row]]; }
  int64_t time(int64_t step, int64_t row, bool reversed) const { return reversed ? length(row) - 1 - step : step; }

 private:
  int64_t* lengths_;
  int64_t* order_;
  int64_t* offsets_;
  int64_t steps_;
  bool ragged_;
};

/// Rows for `period` steps from `origin` on, which then start over.
template <class T>
struct Ring {
  Rows<T> at(const Schedule& schedule, int64_t step) const {
    const int64_t turn = (step - origin) % period;
    if (apart.size() > 0) return rows.from((period - 1) * apart.begin + turn * apart.size());
    return rows.from(schedule.offset(step) - schedule.offset(step - turn));
  }

  Rows<T> rows;
  int64_t period;
  int64_t origin = 0;
  Interval apart = {};  // if not empty, the only rows in use: those of all steps are adjacent, away from other threads'
};

/// How many ways the threads divide the directions, the hidden units and the batch. No sum is divided, so results do
/// not depend on it.
struct Split {
  /// The fastest with up to that many threads. `taped` gates lie in the order of their steps, whoever computes them.
  Split(const Layer& layer, int threads, bool may_be_ragged, bool taped = true);

  int threads() const { return directions * units * rows; }
  /// The most units that a thread gets, padded.
  int64_t widest(const Layer& layer) const;

  int directions = 1;
  int units = 1;
  int rows = 1;
};

/// A thread's part of every step.
struct Share {
  Share(const Layer& layer, const Split& split, const Team& team);

  /// Waits for the threads that have the other units of these rows. In a ragged batch the rows of one step lie where
  /// other threads' rows lay in another, so it then waits for all.
  void meet_units(const Schedule& schedule) const {
    if (split.units > 1 || (split.rows > 1 && schedule.is_ragged())) team.barrier();
  }
  /// Waits for the threads that have the other rows of these units.
  void meet_rows() const {
    if (split.rows > 1) team.barrier();
  }
  /// Waits for all threads of the direction.
  void meet() const {
    if (peers() > 1) team.barrier();
  }

  int peers() const { return split.units * split.rows; }

  Split split;
  Team team;
  int peer;  // among the threads of the direction
  int unit_part;
  int row_part;
  Interval directions;
  Interval units;  // padded to whole vectors
  Interval rows;
};

/// A thread's units are a multiple of this: whole panels of the packed weights, and whole cache lines.
int64_t unit_granule();

/// Calls work(share) on each thread of the split.
template <class F>
void run_shares(const Layer& layer, const Split& planned, const F& work) {
  const int64_t weights = layer.directions * layer.cell.gates() * layer.hidden * (layer.inputs + layer.hidden);
  run_team(planned.threads(), static_cast<double>(weights) * layer.steps * layer.batch, [&](const Team& team) {
    if (team.size == planned.threads()) return work(Share(layer, planned, team));
    // The host had fewer threads to give.
    if (team.index == 0) work(Share(layer, Split(layer, 1, false), team));
  });
}

}  // namespace tenon
