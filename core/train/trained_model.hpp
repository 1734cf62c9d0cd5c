// The model as a training session sees it: its two forms, its weights, and what a batch must hold.
#pragma once

#include "core/session/carried.hpp"
#include "core/train/recipe.hpp"
#include "core/train/stages.hpp"
#include "core/train/weights.hpp"

namespace tenon {

struct TrainingInterface {
  std::vector<ValueInfo> batch;  ///< the model's inputs that a step needs, and then the loss's own
  std::vector<ValueInfo> model_inputs;
  std::vector<ValueInfo> model_outputs;
  std::vector<Carried> carried;
};

class TrainedModel {
 public:
  /// Also completes the layout: which replica holds which initializer.
  TrainedModel(const Model& source, const SessionOptions& options, const TrainingOptions& training,
               const Context& context, const Recipe& recipe, Layout& layout);

  const ir::Graph& training_form() const { return *model_.graph; }
  const ir::Graph& inference_form() const { return *inference_form_; }
  const TrainingInterface& interface() const { return interface_; }
  /// Null outside a pipeline.
  const Stage* stage() const { return stage_ ? &*stage_ : nullptr; }
  const std::vector<WeightInfo>& infos() const { return prepared_.infos; }
  const std::vector<Tie>& ties() const { return prepared_.ties; }
  const std::set<std::string>& stopped() const { return prepared_.stopped; }
  const std::set<std::string>& chosen_by_alias() const { return prepared_.chosen_by_alias; }
  /// Those that train on this replica, each with its optimizer's group.
  const std::map<std::string, size_t>& weights() const { return weights_; }
  /// The initializers as the file has them. Without data, if only other stages hold one.
  const std::map<std::string, ir::Value*>& stored() const { return stored_; }

  /// Gives each weight its optimizer's group. A pattern that matches none is an error, and changes nothing.
  void assign_groups(const Recipe& recipe, const Layout& layout);
  /// Copies of the weights, to be trained; those of 16 bits become float32. The graphs share them from here on.
  Tensors master_weights();
  /// Makes a tie's copy an initializer of its own again. Each of the two trains if `trained` has it.
  void untie(const std::string& copy, const Tensors& trained);
  /// The inference form with these initializers, and with the ties' copies filled in.
  Model with(const Tensors& initializers) const;

 private:
  std::vector<const ir::Value*> loss_sources(const Context& context, const Recipe& recipe) const;
  void lay_out(const Setting& pipeline, const Context& context, const Recipe& recipe, Layout& layout);
  void describe_interface(const Setting& state, const Context& context, const Recipe& recipe);

  ir::Model model_;
  std::shared_ptr<ir::Graph> inference_form_;
  PreparedWeights prepared_;
  std::map<std::string, ir::Value*> stored_;
  std::map<std::string, size_t> weights_;
  std::optional<Stage> stage_;
  TrainingInterface interface_;
};

}  // namespace tenon
