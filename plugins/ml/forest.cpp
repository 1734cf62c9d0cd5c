// A way down a tree is a chain of loads, and a jump on each comparison would be mispredicted half of the time. So every
// test is brought to one form whose outcome is added to an index, and several ways are walked side by side.
#include "plugins/ml/forest.hpp"

#include <cmath>
#include <limits>
#include <span>

namespace tenon {
namespace {

/// Ways that are walked at once: enough to hide the latency of the loads.
constexpr int walkers = 8;
/// The rows that pass through one tree before the next, while both stay in the cache.
constexpr int64_t block_rows = 256;
/// The steps down a tree that pay for a thread.
constexpr int64_t thread_steps = 4096;

/// For each branch, the most tests on a way from it to a leaf. A cycle, or a link to nothing, is an error.
Ints branch_heights(const Forest& forest) {
  const auto check = [&](Forest::Link link) {
    require(link < 0 ? ~link < std::ssize(forest.leaves) : link < std::ssize(forest.branches), "there is no ",
            link < 0 ? "leaf " : "node ", link < 0 ? ~link : link);
    return link;
  };
  std::ranges::for_each(forest.roots, check);
  Ints parents(forest.branches.size());
  for (const Forest::Branch& branch : forest.branches) {
    for (const Forest::Link child : {branch.if_true, branch.if_false}) {
      if (check(child) >= 0) ++parents[child];
    }
  }
  Ints from_top;
  for (int64_t i = 0; i < std::ssize(parents); ++i) {
    if (parents[i] == 0) from_top.push_back(i);
  }
  for (size_t i = 0; i < from_top.size(); ++i) {
    const Forest::Branch& branch = forest.branches[from_top[i]];
    for (const Forest::Link child : {branch.if_true, branch.if_false}) {
      if (child >= 0 && --parents[child] == 0) from_top.push_back(child);
    }
  }
  require(from_top.size() == parents.size(), "the nodes form a cycle, and so no tree");
  Ints heights(parents.size());
  const auto height = [&](Forest::Link link) { return link < 0 ? 0 : heights[link]; };
  for (auto i = from_top.rbegin(); i != from_top.rend(); ++i) {
    heights[*i] = 1 + std::max(height(forest.branches[*i].if_true), height(forest.branches[*i].if_false));
  }
  return heights;
}

/// The greatest T that is at most `limit`, or if `strictly` below it. If there is none NaN, which no number is at most.
template <class T>
T greatest_below(double limit, bool strictly) {
  constexpr T infinity = std::numeric_limits<T>::infinity();
  const auto nearest = static_cast<T>(limit);
  if (strictly ? nearest < limit : nearest <= limit) return nearest;
  return nearest == -infinity ? std::numeric_limits<T>::quiet_NaN() : std::nextafter(nearest, -infinity);
}

template <class T>
class PackedForest {
 public:
  explicit PackedForest(const Forest& forest)
      : targets_(forest.targets), aggregate_(forest.aggregate), base_(forest.base) {
    require(base_.empty() || std::ssize(base_) == targets_, "there are ", base_.size(), " base values for ", targets_,
            " targets");
    base_.resize(targets_);
    const Ints heights = branch_heights(forest);
    Ints first_votes;
    for (const std::vector<Forest::Vote>& leaf : forest.leaves) first_votes.push_back(add_votes(leaf));

    // The children of branch i are the nodes 2 i and 2 i + 1, and the roots come last.
    nodes_.resize(2 * forest.branches.size() + forest.roots.size());
    require(nodes_.size() + votes_.size() < INT32_MAX, "the trees have too many nodes");
    std::vector<Node> tests;
    std::vector<Forest::Link> links;
    for (const Forest::Branch& branch : forest.branches) {
      const bool true_is_first = pack_test(branch, tests.emplace_back(Node{.first_child = uint32_t(links.size())}));
      links.push_back(true_is_first ? branch.if_true : branch.if_false);
      links.push_back(true_is_first ? branch.if_false : branch.if_true);
    }
    for (const Forest::Link root : forest.roots) {
      trees_.push_back({static_cast<uint32_t>(links.size()), root < 0 ? 0 : heights[root]});
      steps_ += trees_.back().height + 1;
      links.push_back(root);
    }
    for (uint32_t i = 0; i < nodes_.size(); ++i) {
      nodes_[i] = links[i] >= 0 ? tests[links[i]] : Node{.sign = Bits(first_votes[~links[i]]), .first_child = i - 1};
    }
  }

  template <class Score>
  void run(TensorView x, Score* y) const {
    const int64_t width = x.size(1);
    require(width >= features_, "X has ", width, " features, but the trees read ", features_);
    parallel_for(x.size(0), ceil_div(thread_steps, steps_), [&](int64_t begin, int64_t end) {
      Floats totals(std::min(block_rows, end - begin) * (targets_ + 1));
      for (int64_t row = begin; row < end; row += block_rows) {
        const Block block{x.data<T>() + row * width, width, std::min(block_rows, end - row), totals.data()};
        const bool adds = aggregate_ == Aggregate::sum || aggregate_ == Aggregate::average;
        std::ranges::fill(totals, adds ? 0 : std::nan(""));
        adds&& sets_.empty() ? collect_votes<true>(block) : collect_votes<false>(block);
        finish(block, y + row * targets_);
      }
    });
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  static constexpr Bits sign_bit = Bits{1} << (8 * sizeof(T) - 1);

  /// Leads to its first child if the feature, with its bits flipped by `sign`, is at most the threshold, and otherwise
  /// to the node after that. No number is at most NaN, so that threshold frees `sign` for other uses.
  struct Node {
    T threshold = std::numeric_limits<T>::quiet_NaN();
    Bits sign = 0;  ///< of a leaf, its first vote; of a test for membership, sign_bit plus 1 plus its set
    uint32_t feature = 0;
    uint32_t first_child = 0;  ///< of a leaf, the node before itself
  };

  /// The members lead to the first child.
  struct Set {
    bool holds(T x) const { return std::isnan(x) ? holds_missing : std::ranges::binary_search(members, double{x}); }

    Floats members;
    bool holds_missing;
  };

  struct Vote {
    double weight;
    int32_t target;
    bool is_last;
  };

  struct Tree {
    uint32_t root;
    int64_t height;
  };

  struct Block {
    const T* x;
    int64_t width;
    int64_t rows;
    double* totals;  ///< each row has a spare one, for the leaves that have no vote
  };

  int64_t add_votes(const std::vector<Forest::Vote>& leaf) {
    const bool counts_zeros = aggregate_ == Aggregate::min || aggregate_ == Aggregate::max;
    const int64_t first = std::ssize(votes_);
    for (const auto& [target, weight] : leaf) {
      require(target >= 0 && target < targets_, "a leaf is for target ", target, ", but there are ", targets_);
      if (weight != 0 || counts_zeros) votes_.push_back({weight, static_cast<int32_t>(target), false});
    }
    if (std::ssize(votes_) == first) votes_.push_back({0, static_cast<int32_t>(targets_), false});
    votes_.back().is_last = true;
    return first;
  }

  /// Returns whether the first child is the one for which the branch's comparison is true.
  bool pack_test(const Forest::Branch& branch, Node& node) {
    using enum Comparison;
    require(branch.feature >= 0 && branch.feature < INT32_MAX, "there is no feature ", branch.feature);
    features_ = std::max(features_, branch.feature + 1);
    node.feature = static_cast<uint32_t>(branch.feature);
    if (branch.comparison >= equal || std::isnan(branch.values[0])) {
      const bool is_inverted = branch.comparison == not_equal;
      Set& set = sets_.emplace_back(Set{branch.values, branch.missing_is_true && !is_inverted});
      std::erase_if(set.members, [](double member) { return std::isnan(member); });
      std::ranges::sort(set.members);
      node.sign = sign_bit + static_cast<Bits>(sets_.size());
      return !is_inverted;
    }
    // NaN always goes to the second child. Where it counts as true, the first gets the opposite comparison.
    const bool is_upper_bound =
        (branch.comparison == less_or_equal || branch.comparison == less) != branch.missing_is_true;
    const bool is_strict = (branch.comparison == less || branch.comparison == greater) != branch.missing_is_true;
    node.threshold = greatest_below<T>(is_upper_bound ? branch.values[0] : -branch.values[0], is_strict);
    node.sign = is_upper_bound ? 0 : sign_bit;
    return !branch.missing_is_true;
  }

  /// Moves each walker from its node to a leaf. Their rows are `stride` apart. Plain forests add, and have no sets.
  template <bool Plain>
  [[gnu::always_inline]] void descend(const T* x, int64_t stride, int64_t height, uint32_t (&at)[walkers]) const {
    const Node* nodes = nodes_.data();
    for (uint32_t moved = 1; height > 0 && moved != 0; --height) {
      moved = 0;
#pragma GCC unroll 8
      for (int i = 0; i < walkers; ++i) {
        const Node& node = nodes[at[i]];
        const T feature = x[i * stride + node.feature];
        bool is_first = bit_cast<T>(bit_cast<Bits>(feature) ^ node.sign) <= node.threshold;
        if (!Plain && node.sign > sign_bit) is_first = sets_[node.sign - sign_bit - 1].holds(feature);
        const uint32_t next = node.first_child + (is_first ? 0 : 1);
        moved |= next ^ at[i];
        at[i] = next;
      }
    }
  }

  template <bool Plain>
  [[gnu::always_inline]] void cast_votes(uint32_t leaf, double* totals) const {
    for (const Vote* vote = &votes_[nodes_[leaf].sign];; ++vote) {
      double& total = totals[vote->target];
      if (Plain || aggregate_ <= Aggregate::sum) {
        total += vote->weight;
      } else {
        total = aggregate_ == Aggregate::min ? std::fmin(total, vote->weight) : std::fmax(total, vote->weight);
      }
      if (vote->is_last) return;
    }
  }

  /// The walkers take several rows through one tree, and each row that is left over through several trees.
  template <bool Plain>
  void collect_votes(const Block& block) const {
    const int64_t grouped_rows = block.rows / walkers * walkers;
    uint32_t at[walkers];
    for (const Tree& tree : std::span(trees_).first(grouped_rows > 0 ? trees_.size() : 0)) {
      for (int64_t row = 0; row < grouped_rows; row += walkers) {
        std::fill_n(at, walkers, tree.root);
        descend<Plain>(block.x + row * block.width, block.width, tree.height, at);
#pragma GCC unroll 8
        for (int i = 0; i < walkers; ++i) cast_votes<Plain>(at[i], block.totals + (row + i) * (targets_ + 1));
      }
    }
    for (int64_t row = grouped_rows; row < block.rows; ++row) {
      for (int64_t first = 0; first < std::ssize(trees_); first += walkers) {
        const int64_t count = std::min<int64_t>(walkers, std::ssize(trees_) - first);
        int64_t height = 0;
        for (int i = 0; i < walkers; ++i) {
          const Tree& tree = trees_[first + std::min<int64_t>(i, count - 1)];
          at[i] = tree.root;
          height = std::max(height, tree.height);
        }
        descend<Plain>(block.x + row * block.width, 0, height, at);
        for (int i = 0; i < count; ++i) cast_votes<Plain>(at[i], block.totals + row * (targets_ + 1));
      }
    }
  }

  /// A least or greatest vote is 0 where there was none.
  template <class Score>
  void finish(const Block& block, Score* y) const {
    const double divisor = aggregate_ == Aggregate::average ? static_cast<double>(trees_.size()) : 1;
    for (int64_t row = 0; row < block.rows; ++row) {
      for (int64_t target = 0; target < targets_; ++target) {
        const double total = block.totals[row * (targets_ + 1) + target];
        const bool is_unset = aggregate_ > Aggregate::sum && std::isnan(total);
        *y++ = static_cast<Score>((is_unset ? 0 : total / divisor) + base_[target]);
      }
    }
  }

  int64_t targets_;
  Aggregate aggregate_;
  Floats base_;
  std::vector<Node> nodes_;
  std::vector<Set> sets_;
  std::vector<Vote> votes_;
  std::vector<Tree> trees_;
  int64_t features_ = 0;
  int64_t steps_ = 1;  // for one row, at most
};

template <class T>
Run prepare_typed_forest(Prepare& p, Forest (*read)(const AttributeReader&)) {
  const auto& forest = p.shared("forest", [&] { return PackedForest<T>(read(p)); });
  return [&forest](Call& call) {
    dispatch<float, double>(call.output(0).dtype(),
                            [&]<class Score>(Score) { forest.run(call.input(0), call.out<Score>(0)); });
  };
}

}  // namespace

Run prepare_forest(Prepare& p, Forest (*read)(const AttributeReader&)) {
  return p.input(0).dtype() == DType::float32 ? prepare_typed_forest<float>(p, read)
                                              : prepare_typed_forest<double>(p, read);
}

}  // namespace tenon
