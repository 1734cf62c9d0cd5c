// The three ops that hold decision trees, and their ways to list them.
#include <cmath>
#include <map>
#include <unordered_map>

#include "plugins/ml/forest.hpp"
#include "plugins/ml/rules.hpp"

namespace tenon {
namespace {

constexpr TypeSet tree_inputs = DType::float32 | DType::float64;

/// A list of floats, or the tensor that stands for it. Empty if there is neither.
Floats precise_list(const AttributeReader& node, const std::string& name) {
  const std::string tensor = name + "_as_tensor";
  if (node.has_attribute(tensor.c_str())) return node.attribute<TensorView>(tensor.c_str()).to_vector<double>();
  return node.attribute_or(name.c_str(), Floats());
}

/// Reads lists that must all be as long as the first.
class ParallelLists {
 public:
  ParallelLists(const AttributeReader& node, const char* first)
      : node_(node), first_(first), size_(node.attribute_or(first, Ints()).size()) {}

  size_t size() const { return size_; }

  template <class List>
  List checked(const char* name, List items) const {
    require(items.size() == size_, name, " has ", items.size(), " entries, but ", first_, " has ", size_);
    return items;
  }
  Ints ints(const char* name) const { return checked(name, node_.attribute_or(name, Ints())); }
  Ints ints_or_zeros(const char* name) const {
    return node_.attribute_or(name, Ints()).empty() ? Ints(size_) : ints(name);
  }
  Floats reals(const char* name) const { return checked(name, precise_list(node_, name)); }
  Floats tensor(const char* name) const { return checked(name, node_.attribute<TensorView>(name).to_vector<double>()); }

 private:
  const AttributeReader& node_;
  const char* first_;
  size_t size_;
};

int64_t position_among(const std::string_view word, std::initializer_list<std::string_view> words, const char* name) {
  const auto* found = std::ranges::find(words, word);
  require(found != words.end(), name, " has '", word, "', but one of ", join(words), " is expected");
  return found - words.begin();
}

/// Nodes and leaves are in one list, and are known by their tree's number and their own. A tree's first is its root.
Forest read_numbered_trees(const AttributeReader& node) {
  const ParallelLists nodes(node, "nodes_treeids");
  const Ints trees = nodes.ints("nodes_treeids");
  const Ints ids = nodes.ints("nodes_nodeids");
  const Strings modes = nodes.checked("nodes_modes", node.attribute_or("nodes_modes", Strings()));
  Forest forest;
  std::map<int64_t, std::unordered_map<int64_t, Forest::Link>> links;
  for (size_t i = 0, branches = 0; i < nodes.size(); ++i) {
    const bool is_leaf = modes[i] == "LEAF";
    const Forest::Link link = is_leaf ? ~std::ssize(forest.leaves) : static_cast<int64_t>(branches++);
    if (is_leaf) forest.leaves.emplace_back();
    if (!links.contains(trees[i])) forest.roots.push_back(link);
    require(links[trees[i]].emplace(ids[i], link).second, "tree ", trees[i], " has the node ", ids[i], " twice");
  }
  const auto link_to = [&](int64_t tree, int64_t id) {
    const auto found = links[tree].find(id);
    require(found != links[tree].end(), "tree ", tree, " has no node ", id);
    return found->second;
  };

  const Ints features = nodes.ints("nodes_featureids");
  const Floats values = nodes.reals("nodes_values");
  const Ints missing = nodes.ints_or_zeros("nodes_missing_value_tracks_true");
  const Ints if_true = nodes.ints("nodes_truenodeids");
  const Ints if_false = nodes.ints("nodes_falsenodeids");
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (modes[i] == "LEAF") continue;
    const int64_t mode = position_among(
        modes[i], {"BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"}, "nodes_modes");
    forest.branches.push_back({.feature = features[i],
                               .comparison = static_cast<Comparison>(mode),
                               .values = {values[i]},
                               .missing_is_true = missing[i] != 0,
                               .if_true = link_to(trees[i], if_true[i]),
                               .if_false = link_to(trees[i], if_false[i])});
  }

  const ParallelLists votes(node, "target_treeids");
  const Ints vote_trees = votes.ints("target_treeids");
  const Ints vote_nodes = votes.ints("target_nodeids");
  const Ints targets = votes.ints("target_ids");
  const Floats weights = votes.reals("target_weights");
  for (size_t i = 0; i < votes.size(); ++i) {
    const Forest::Link link = link_to(vote_trees[i], vote_nodes[i]);
    if (link < 0) forest.leaves[~link].push_back({targets[i], weights[i]});  // old exporters weigh branches too
  }
  const auto aggregate = node.attribute<std::string_view>("aggregate_function");
  forest.aggregate = Aggregate(position_among(aggregate, {"AVERAGE", "SUM", "MIN", "MAX"}, "aggregate_function"));
  forest.targets = node.attribute<int64_t>("n_targets");
  forest.base = precise_list(node, "base_values");
  return forest;
}

/// Branches and leaves have a list each, and are known by their positions.
Forest read_listed_trees(const AttributeReader& node) {
  Forest forest;
  const auto link_to = [](int64_t position, bool is_leaf) {
    require(position >= 0, "there is no node ", position);
    return is_leaf ? ~position : position;
  };
  for (const int64_t root : node.attribute<Ints>("tree_roots")) forest.roots.push_back(link_to(root, false));

  const ParallelLists nodes(node, "nodes_featureids");
  const Ints features = nodes.ints("nodes_featureids");
  const Floats modes = nodes.tensor("nodes_modes");
  const Floats splits = nodes.tensor("nodes_splits");
  const Ints missing = nodes.ints_or_zeros("nodes_missing_value_tracks_true");
  const Ints if_true = nodes.ints("nodes_truenodeids");
  const Ints if_false = nodes.ints("nodes_falsenodeids");
  const Ints true_is_leaf = nodes.ints("nodes_trueleafs");
  const Ints false_is_leaf = nodes.ints("nodes_falseleafs");
  const bool has_sets = node.has_attribute("membership_values");
  const Floats members = has_sets ? node.attribute<TensorView>("membership_values").to_vector<double>() : Floats();
  auto next_set = members.begin();
  for (size_t i = 0; i < nodes.size(); ++i) {
    require(modes[i] >= 0 && modes[i] <= static_cast<int>(Comparison::member), "there is no mode ", modes[i]);
    Forest::Branch branch{.feature = features[i],
                          .comparison = static_cast<Comparison>(static_cast<int>(modes[i])),
                          .values = {splits[i]},
                          .missing_is_true = missing[i] != 0,
                          .if_true = link_to(if_true[i], true_is_leaf[i] != 0),
                          .if_false = link_to(if_false[i], false_is_leaf[i] != 0)};
    if (branch.comparison == Comparison::member) {
      require(next_set != members.end(), "membership_values has no set for node ", i);
      const auto end = std::find_if(next_set, members.end(), [](double member) { return std::isnan(member); });
      branch.values.assign(next_set, end);
      next_set = end == members.end() ? end : end + 1;
    }
    forest.branches.push_back(std::move(branch));
  }

  const ParallelLists leaves(node, "leaf_targetids");
  const Ints targets = leaves.ints("leaf_targetids");
  const Floats weights = leaves.tensor("leaf_weights");
  for (size_t i = 0; i < leaves.size(); ++i) forest.leaves.push_back({{targets[i], weights[i]}});
  const auto aggregate = node.attribute<int64_t>("aggregate_function");
  require(aggregate >= 0 && aggregate <= static_cast<int>(Aggregate::max), "there is no aggregate_function ",
          aggregate);
  forest.aggregate = static_cast<Aggregate>(aggregate);
  forest.targets = node.attribute<int64_t>("n_targets");
  return forest;
}

void infer_trees(Infer& c) {
  const auto targets = c.attribute<int64_t>("n_targets");
  require(targets > 0 && targets < INT32_MAX, "n_targets is ", targets);
  c.set(0, {c.dims(0, "X", 2)[0], targets});
}

Value tree_rows(Value x) { return feature_rows(x, x.dtype() == DType::float32 ? DType::float32 : DType::float64); }

/// The kernel takes a matrix of floats, and gives the scores as they are.
Values simplify_regressor(Rule& r) {
  const Value x = tree_rows(r.input(0));
  if (x == r.input(0) && r.attribute<std::string_view>("post_transform") == "NONE") return {};
  return final_scores(r, emit("ai.onnx.ml.TreeEnsembleRegressor", {x}, r.attributes({"post_transform"})));
}

Values simplify_ensemble(Rule& r) {
  constexpr std::string_view transforms[] = {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"};
  const auto transform = r.attribute<int64_t>("post_transform");
  require(transform >= 0 && transform < std::ssize(transforms), "there is no post_transform ", transform);
  if (transform == 0) return {};
  const Value scores = emit("ai.onnx.ml.TreeEnsemble", r.inputs(), r.attributes({"post_transform"}));
  return post_transformed(scores, transforms[transform]);
}

/// The classifier's trees as a regressor's, with its votes going to `targets`.
Value class_scores(const Rule& r, int64_t count, const Ints& targets, const Floats& weights, const Floats& base) {
  Attributes attributes = r.attributes();
  std::erase_if(attributes, [](const Attribute& given) { return !given.name().starts_with("nodes_"); });
  attributes.emplace_back("n_targets", count);
  attributes.emplace_back("target_treeids", r.attribute_or("class_treeids", Ints()));
  attributes.emplace_back("target_nodeids", r.attribute_or("class_nodeids", Ints()));
  attributes.emplace_back("target_ids", targets);
  attributes.emplace_back("target_weights", weights);
  if (!base.empty()) attributes.emplace_back("base_values", base);
  return emit("ai.onnx.ml.TreeEnsembleRegressor", {tree_rows(r.input(0))}, attributes);
}

// If there are two classes and all votes go to one, they are the second's score. That is a probability where no vote is
// negative and no transform makes one, and otherwise a margin.
Values expand_tree_classifier(Rule& r) {
  const Handle labels = class_labels(r, "classlabels_int64s");
  const Ints classes = r.attribute_or("class_ids", Ints());
  const Floats weights = precise_list(r, "class_weights");
  Floats base = precise_list(r, "base_values");
  const bool is_shared = labels.count() == 2 && !classes.empty() && (classes[0] == 0 || classes[0] == 1) &&
                         std::ranges::count(classes, classes[0]) == std::ssize(classes);
  if (is_shared && base.size() == 2) base = {base[classes[0]]};
  Value scores =
      class_scores(r, is_shared ? 1 : labels.count(), is_shared ? Ints(classes.size()) : classes, weights, base);
  if (is_shared) {
    const auto transform = r.attribute<std::string_view>("post_transform");
    const bool has_negative = std::ranges::any_of(weights, [](double weight) { return weight < 0; });
    const bool is_probability = transform == "PROBIT" || (transform == "NONE" && !has_negative);
    scores = concat({is_probability ? 1 - scores : -scores, scores}, 1);
  }
  return {best_labels(labels, scores), final_scores(r, scores)};
}

Op with_branches(const Op& op) {
  return op.optional<Ints>("nodes_featureids")
      .optional<Ints>("nodes_missing_value_tracks_true")
      .optional<Ints>("nodes_truenodeids")
      .optional<Ints>("nodes_falsenodeids");
}

/// `votes` is "class" or "target". Hit rates are hints.
Op with_numbered_trees(const Op& op, const std::string& votes) {
  for (const char* list : {"_treeids", "_nodeids", "_ids"}) op.optional<Ints>((votes + list).c_str());
  for (const std::string& list : Strings{"nodes_values", "nodes_hitrates", "base_values", votes + "_weights"}) {
    op.optional<Floats>(list.c_str()).optional<TensorView>((list + "_as_tensor").c_str());
  }
  return with_post_transform(with_branches(op))
      .input("X", feature_types)
      .optional<Ints>("nodes_treeids")
      .optional<Ints>("nodes_nodeids")
      .optional<Strings>("nodes_modes");
}

}  // namespace

TENON_OPS(pack) {
  with_class_labels(with_numbered_trees(ml_op(pack, "TreeEnsembleClassifier"), "class"), "classlabels_int64s")
      .doc("Sums the votes of decision trees for each class, and gives the label of the greatest sum.")
      .output("Y", DType::string | DType::int64)
      .output("Z", DType::float32)
      .expansion(expand_tree_classifier);

  with_numbered_trees(ml_op(pack, "TreeEnsembleRegressor"), "target")
      .doc("Combines the votes of decision trees for each target.")
      .output("Y", DType::float32)
      .required<int64_t>("n_targets")
      .choice("aggregate_function", {"SUM", "AVERAGE", "MIN", "MAX"})
      .simplify(simplify_regressor)
      .shape(infer_trees)
      .kernel(tree_inputs, [](Prepare& p) { return prepare_forest(p, read_numbered_trees); })
      .example(R"([19, 2] <n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
          nodes_modes = ["BRANCH_LT", "LEAF", "LEAF"], nodes_featureids = [1, 0, 0], nodes_values = [0.0, 0.0, 0.0],
          nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0],
          target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [1.0, 2.0]>)");

  with_branches(ml_op(pack, "TreeEnsemble", 5))
      .doc("Combines the votes of decision trees for each target.")
      .type("T", floats)
      .input("X", "T")
      .output("Y", "T")
      .required<Ints>("tree_roots")
      .required<Ints>("nodes_trueleafs")
      .required<Ints>("nodes_falseleafs")
      .required<TensorView>("nodes_modes")
      .required<TensorView>("nodes_splits")
      .optional<TensorView>("nodes_hitrates")
      .optional<TensorView>("membership_values")
      .required<Ints>("leaf_targetids")
      .required<TensorView>("leaf_weights")
      .required<int64_t>("n_targets")
      .attribute("aggregate_function", 1)
      .attribute("post_transform", 0)
      .simplify(simplify_ensemble)
      .shape(infer_trees)
      .kernel(tree_inputs, [](Prepare& p) { return prepare_forest(p, read_listed_trees); })
      .example(R"([19, 2] <n_targets = 1, tree_roots = [0], nodes_featureids = [1], nodes_modes = uint8[1] {0},
          nodes_splits = float[1] {0}, nodes_truenodeids = [0], nodes_trueleafs = [1], nodes_falsenodeids = [1],
          nodes_falseleafs = [1], leaf_targetids = [0, 0], leaf_weights = float[2] {1, 2}>)");
}

}  // namespace tenon
