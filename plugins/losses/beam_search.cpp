// Decoding CTC's outputs by prefix beam search, and the label error rate of the result.
#include <cmath>
#include <limits>
#include <numeric>

#include "plugins/losses/ctc.hpp"

namespace tenon {
namespace {

constexpr double log_zero = -std::numeric_limits<double>::infinity();
constexpr int64_t none = -1;

double log_add(double a, double b) {
  const auto [low, high] = std::minmax(a, b);
  return low == log_zero ? high : high + std::log1p(std::exp(low - high));
}

/// A node of the tree of all prefixes that have been in the beam.
struct Prefix {
  int64_t parent = none;
  int64_t label = none;
  int64_t length = 0;
  int64_t first_child = none;
  int64_t next_sibling = none;
  int64_t rank = none;  // its place in the beam
};

/// A prefix with the log probabilities of ending in a blank, of ending in its last label, and of either.
struct Hypothesis {
  int64_t prefix;
  int64_t added_label;  // lengthens `prefix`, until the hypothesis has survived its step
  double in_blank;
  double in_label;
  double total;
};

class BeamSearch {
 public:
  BeamSearch(int64_t classes, int64_t blank, int64_t width) : blank_(blank), width_(width), by_probability_(classes) {}

  /// Starts from the empty prefix.
  void restart() {
    prefixes_.assign(1, Prefix{.rank = 0});
    beam_.assign(1, {0, none, 0, log_zero, 0});
  }

  void advance(const double* log_probs) {
    next_.clear();
    for (const Hypothesis& hypothesis : beam_) offer(kept(hypothesis, log_probs));

    std::iota(by_probability_.begin(), by_probability_.end(), 0);
    std::sort(by_probability_.begin(), by_probability_.end(),
              [&](int64_t a, int64_t b) { return log_probs[a] > log_probs[b]; });
    for (const Hypothesis& hypothesis : beam_) {
      for (const int64_t label : by_probability_) {
        if (!has_room_for(hypothesis.total + log_probs[label])) break;
        if (label == blank_) continue;
        // kept() has already merged this extension into a prefix that is in the beam.
        const int64_t child = find_child(hypothesis.prefix, label);
        if (child != none && prefixes_[child].rank != none) continue;
        const double in_label = lengthened(hypothesis, label) + log_probs[label];
        offer({hypothesis.prefix, label, log_zero, in_label, in_label});
      }
    }
    adopt_next();
  }

  /// Best first.
  const std::vector<Hypothesis>& beam() const { return beam_; }

  /// Writes a hypothesis's labels and returns their number.
  int64_t spell(const Hypothesis& hypothesis, uint32_t* labels) const {
    for (const Prefix* at = &prefixes_[hypothesis.prefix]; at->length > 0; at = &prefixes_[at->parent]) {
      labels[at->length - 1] = at->label;
    }
    return prefixes_[hypothesis.prefix].length;
  }

 private:
  static bool better(const Hypothesis& a, const Hypothesis& b) { return a.total > b.total; }

  /// A label that repeats the last one lengthens a prefix only after a blank.
  double lengthened(const Hypothesis& from, int64_t label) const {
    return prefixes_[from.prefix].label == label ? from.in_blank : from.total;
  }

  /// The same prefix a step later: by a blank, by its own last label, or from its parent.
  Hypothesis kept(const Hypothesis& hypothesis, const double* log_probs) const {
    const Prefix& prefix = prefixes_[hypothesis.prefix];
    const double in_blank = hypothesis.total + log_probs[blank_];
    double in_label = hypothesis.in_label;
    if (prefix.parent != none) {
      const int64_t parent_rank = prefixes_[prefix.parent].rank;
      if (parent_rank != none) in_label = log_add(in_label, lengthened(beam_[parent_rank], prefix.label));
      in_label += log_probs[prefix.label];
    }
    return {hypothesis.prefix, none, in_blank, in_label, log_add(in_blank, in_label)};
  }

  bool is_full() const { return std::ssize(next_) == width_; }
  bool has_room_for(double total) const { return total > (is_full() ? next_.front().total : log_zero); }

  /// `next_` is a heap with its worst in front.
  void offer(const Hypothesis& hypothesis) {
    if (!has_room_for(hypothesis.total)) return;
    if (is_full()) {
      std::pop_heap(next_.begin(), next_.end(), better);
      next_.pop_back();
    }
    next_.push_back(hypothesis);
    std::push_heap(next_.begin(), next_.end(), better);
  }

  int64_t find_child(int64_t parent, int64_t label) const {
    int64_t child = prefixes_[parent].first_child;
    while (child != none && prefixes_[child].label != label) child = prefixes_[child].next_sibling;
    return child;
  }

  int64_t make_child(int64_t parent, int64_t label) {
    if (const int64_t child = find_child(parent, label); child != none) return child;
    prefixes_.push_back({parent, label, prefixes_[parent].length + 1, none, prefixes_[parent].first_child});
    return prefixes_[parent].first_child = std::ssize(prefixes_) - 1;
  }

  void adopt_next() {
    for (const Hypothesis& hypothesis : beam_) prefixes_[hypothesis.prefix].rank = none;
    std::sort_heap(next_.begin(), next_.end(), better);
    beam_.swap(next_);
    for (int64_t rank = 0; rank < std::ssize(beam_); ++rank) {
      Hypothesis& hypothesis = beam_[rank];
      if (hypothesis.added_label != none) hypothesis.prefix = make_child(hypothesis.prefix, hypothesis.added_label);
      prefixes_[hypothesis.prefix].rank = rank;
    }
  }

  int64_t blank_;
  int64_t width_;
  Ints by_probability_;
  std::vector<Prefix> prefixes_;
  std::vector<Hypothesis> beam_;
  std::vector<Hypothesis> next_;
};

void decoder_shape(Infer& c) {
  const auto width = c.attribute<int64_t>("beam_width");
  const auto paths = c.attribute<int64_t>("top_paths");
  require(paths >= 1 && paths <= width, "top_paths is ", paths, ", but must be between 1 and beam_width, ", width);
  const Dims log_probs = c.dims(0, "log_probs", 3);
  c.expect(1, "data_lengths", {log_probs[1]});
  check_blank(c, log_probs[2]);
  c.set(0, {log_probs[1], paths});
  c.set(1, {log_probs[1], paths});
  c.set(2, {log_probs[1], paths, log_probs[0]});
}

/// A path beyond those that have any probability is empty, with the log probability -inf.
void decode(Call& call) {
  const TensorView input = call.input(0);
  const int64_t steps = input.size(0);
  const int64_t batch = input.size(1);
  const int64_t classes = input.size(2);
  const auto paths = call.attribute<int64_t>("top_paths");
  Ints lengths(batch);
  load_lengths(call.input(1), "data_lengths", steps, lengths.data());
  Floats label_probs(batch * paths, log_zero);
  auto* label_lengths = call.out<uint32_t>(1);
  auto* labels = call.out<uint32_t>(2);
  std::fill_n(label_lengths, batch * paths, 0);
  std::fill_n(labels, batch * paths * steps, 0);

  parallel_for(batch, 1, [&](int64_t begin, int64_t end) {
    BeamSearch search(classes, call.attribute<int64_t>("blank"), call.attribute<int64_t>("beam_width"));
    Floats row(classes);
    for (int64_t n = begin; n < end; ++n) {
      search.restart();
      for (int64_t t = 0; t < lengths[n]; ++t) {
        load_as(input.dtype(), input.raw() + (t * batch + n) * classes * size_of(input.dtype()), classes, row.data());
        for (const double log_prob : row) {
          require(log_prob < -log_zero, "log_probs holds ", log_prob, " at step ", t, " of sample ", n);
        }
        search.advance(row.data());
      }
      for (int64_t rank = 0; rank < std::min(paths, std::ssize(search.beam())); ++rank) {
        const int64_t path = n * paths + rank;
        label_probs[path] = search.beam()[rank].total;
        label_lengths[path] = search.spell(search.beam()[rank], labels + path * steps);
      }
    }
  });
  store_as(input.dtype(), label_probs.data(), batch * paths, call.output(0).raw());
}

void edit_distance_shape(Infer& c) {
  const Dim batch = c.dims(0, "a", 2)[0];
  c.expect(1, "a_lengths", {batch});
  c.expect(2, "b", {batch, Dim()});
  c.expect(3, "b_lengths", {batch});
  c.set(0, {batch});
}

void edit_distance(Call& call) {
  const int64_t batch = call.input(0).size(0);
  const int64_t a_width = call.input(0).size(1);
  const int64_t b_width = call.input(2).size(1);
  Ints a_lengths(batch);
  Ints b_lengths(batch);
  load_lengths(call.input(1), "a_lengths", a_width, a_lengths.data());
  load_lengths(call.input(3), "b_lengths", b_width, b_lengths.data());
  Ints distances(b_width + 1);  // from the first i labels of a to each prefix of b
  for (int64_t n = 0; n < batch; ++n) {
    const int64_t* a = call.in<int64_t>(0) + n * a_width;
    const int64_t* b = call.in<int64_t>(2) + n * b_width;
    std::iota(distances.begin(), distances.end(), 0);
    for (int64_t i = 0; i < a_lengths[n]; ++i) {
      int64_t diagonal = std::exchange(distances[0], i + 1);
      for (int64_t j = 0; j < b_lengths[n]; ++j) {
        const int64_t best = std::min({diagonal + (a[i] != b[j]), distances[j] + 1, distances[j + 1] + 1});
        diagonal = std::exchange(distances[j + 1], best);
      }
    }
    call.out<int64_t>(0)[n] = distances[b_lengths[n]];
  }
}

Values label_error_rate(Rule& node) {
  const Value log_probs = emit("LogSoftmax", {transpose(widen(node.input(0)), {1, 0, 2})});
  const Values best =
      emit(3, "ai.graphcore.CtcBeamSearchDecoder", {log_probs, node.input(2)},
           {{"blank", node.attribute<int64_t>("blank")}, {"beam_width", node.attribute<int64_t>("beam_width")}});
  const Value target_lengths = cast(node.input(3), DType::int64);
  const Value edits = emit("ai.tenon.EditDistance", {cast(squeeze(best[2], {1}), DType::int64), squeeze(best[1], {1}),
                                                     cast(node.input(1), DType::int64), target_lengths});
  return session_outputs(node, sum(edits), sum(target_lengths));
}

}  // namespace

TENON_OPS(pack) {
  pack.op("ai.graphcore", "CtcBeamSearchDecoder", 1)
      .doc("The most probable label sequences under CTC, best first, by prefix beam search.")
      .type("T", floats)
      .input("log_probs", "T")
      .input("data_lengths", integers)
      .output("label_probs", "T")
      .output("label_lengths", DType::uint32)
      .output("decoded_labels", DType::uint32)
      .attribute("blank", 0)
      .attribute("beam_width", 100)
      .attribute("top_paths", 1)
      .shape(decoder_shape)
      .kernel(floats, decode)
      .example("[9, 2, 5] in -3..-1, [2] in 0..9");

  pack.op("ai.tenon", "EditDistance", 1)
      .doc("The fewest insertions, deletions and substitutions that turn each padded row of a into that of b.")
      .input("a", DType::int64)
      .input("a_lengths", integers)
      .input("b", DType::int64)
      .input("b_lengths", integers)
      .output("distances", DType::int64)
      .shape(edit_distance_shape)
      .kernel<int64_t>(edit_distance);

  with_ctc_lengths(session_op(pack, "LabelErrorRate", "metric:label_error_rate"))
      .role("minimized_metric:label_error_rate")
      .doc("The edits from the beam search's best path to the target, per target label.")
      .attribute("beam_width", 16)
      .expansion(label_error_rate)
      .example("[2, 9, 5], int64[2, 3] in 1..4, [2] in 7..9, [2] in 0..3");
}

}  // namespace tenon
