#include "core/train/trained_model.hpp"

#include "core/packs/schema.hpp"
#include "core/train/inference_form.hpp"
#include "core/train/step.hpp"

namespace tenon {
namespace {

/// Lowering tells how the sizes of the state follow from those of the batch.
std::vector<Carried> carried_in(const ir::Graph& source, const Setting& pairs, const Context& context) {
  if (pairs.entries().empty()) return {};
  Compilation lowered(source, context);
  lowered.context.goal = Context::Goal::save;
  lowered.lower();
  lowered.add_source_outputs();
  std::vector<ValueInfo> outputs;
  for (const ir::Output& output : lowered.graph->outputs) {
    outputs.push_back(describe_value(source, output.name, output.value->type));
  }
  std::vector<Carried> carried =
      find_carried(pairs, declared_inputs(source), outputs, *lowered.graph, *context.registry);
  for (Carried& one : carried) one.join = nullptr;
  return carried;
}

/// The outputs that the loss's terms score. A metric's must exist too.
std::vector<const ir::Value*> scored_values(const ir::Graph& source, const Context& context, const Recipe& recipe) {
  const Compilation names(source, context);
  std::vector<const ir::Value*> scored;
  for (const Measure& measure : recipe.measures()) {
    scored.push_back(&names.find_source(measure.operands[0], "the " + measure.name + "'s output"));
  }
  scored.resize(recipe.losses.size());
  return scored;
}

}  // namespace

TrainedModel::TrainedModel(const Model& source, const SessionOptions& options, const TrainingOptions& training,
                           const Context& context, const Recipe& recipe, Layout& layout)
    : model_(source.ir()) {
  for (const Setting* edit : {&training.lora, &training.head}) {
    if (*edit) edit->refuse("this changes the model, so the session must come from tenon::open_training()");
  }
  model_.graph = ir::clone(*model_.graph);
  ir::Graph& graph = *model_.graph;
  const std::string missing = describe_missing_ops(graph, *context.registry);
  require(missing.empty(), missing);
  layout.groupings = keep_own_groups(model_, layout.replicas);
  if (!options.state.entries().empty() && layout.replicas.count() > 1)
    options.state.refuse("replicas cannot carry state");

  const size_t input_count = graph.inputs.size();
  const std::vector<const ir::Value*> scored = scored_values(graph, context, recipe);
  TrainingOptions chosen = training;
  // Each replica sees only its own group's part, and all must decide alike.
  if (!layout.groupings.empty()) chosen.tie_weights = false;
  prepared_ = prepare_weights(graph, *context.registry, scored, chosen, options.seed);
  // Before IR 4, every initializer had to be an input too.
  if (graph.inputs.size() < input_count) model_.ir_version = std::max<int64_t>(model_.ir_version, 4);
  for (ir::Value* initializer : graph.initializers) stored_[initializer->name] = initializer;

  lay_out(training.pipeline, context, recipe, layout);
  assign_groups(recipe, layout);
  inference_form_ = ir::clone(graph);
  switch_to_inference(*inference_form_, *context.registry);
  describe_interface(options.state, context, recipe);
  for (const ir::Graph* form : {&graph, inference_form_.get()}) {
    for (ir::Value* value : form->initializers) {
      if (!layout.holds(value->name, layout.replicas.rank())) value->drop_data();
    }
  }
}

/// The model's values that the loss and the metrics read.
std::vector<const ir::Value*> TrainedModel::loss_sources(const Context& context, const Recipe& recipe) const {
  const Compilation names(training_form(), context);
  std::vector<const ir::Value*> read;
  for (const std::string& name : recipe.operands(true)) {
    if (names.has_source(name)) read.push_back(&names.find_source(name, ""));
  }
  return read;
}

void TrainedModel::lay_out(const Setting& pipeline, const Context& context, const Recipe& recipe, Layout& layout) {
  layout.shards_optimizer = recipe.shards_optimizer;
  for (const WeightInfo& info : infos()) layout.shapes[info.value.name] = info.value.type.shape();
  for (const auto& [name, value] : stored_) layout.shapes[name] = value->type.shape();
  const std::vector<const ir::Value*> read = loss_sources(context, recipe);
  TrainedGraph graph{training_form(), nodes_for_loss(training_form(), *context.registry, read), read};
  for (const WeightInfo& info : infos()) {
    if (info.trains) graph.weights.insert(info.value.name);
  }
  stage_ = plan_stage(graph, context, pipeline, layout);
  require(!stage_ || recipe.losses.size() == 1, "a pipeline takes no list of losses; set train.pipeline to false");
}

void TrainedModel::assign_groups(const Recipe& recipe, const Layout& layout) {
  std::map<std::string, size_t> groups;
  for (const WeightInfo& info : infos()) {
    if (info.trains) groups[info.value.name] = 0;
  }
  for (size_t g = 1; g < recipe.groups.size(); ++g) {
    const Setting& pattern = recipe.groups[g].pattern;
    bool matched = false;
    for (auto& [name, group] : groups) {
      if (!matches(training_form(), pattern.key, name)) continue;
      group = g;
      matched = true;
    }
    if (!matched) pattern.refuse("the pattern '" + pattern.key + "' matches no weight that trains");
  }
  std::erase_if(groups, [&](const auto& entry) { return !layout.holds(entry.first, layout.replicas.rank()); });
  weights_ = std::move(groups);
}

void TrainedModel::describe_interface(const Setting& state, const Context& context, const Recipe& recipe) {
  const ir::Graph& graph = training_form();
  interface_.model_inputs = declared_inputs(graph);
  for (const ir::Output& output : inference_form_->outputs) {
    const ir::Declaration* declared = graph.declaration(output.name);
    interface_.model_outputs.push_back(
        describe_value(graph, output.name, declared != nullptr ? declared->type : Tensor()));
  }
  interface_.carried = carried_in(*inference_form_, state, context);

  const Compilation names(graph, context);
  std::vector<const ir::Value*> read = loss_sources(context, recipe);
  for (const Carried& carried : interface_.carried) read.push_back(&names.find_source(carried.output, ""));
  for (const ir::Node* node : nodes_for_loss(graph, *context.registry, read)) {
    read.insert(read.end(), node->inputs.begin(), node->inputs.end());
  }
  const std::set<const ir::Value*> needed(read.begin(), read.end());
  for (const ValueInfo& input : fed_inputs(interface_.model_inputs, interface_.carried)) {
    if (needed.contains(&names.find_source(input.name, ""))) interface_.batch.push_back(input);
  }
  for (const std::string& name : recipe.operands(true)) {
    if (!names.has_source(name)) interface_.batch.push_back({name});
  }
}

Tensors TrainedModel::master_weights() {
  Tensors masters;
  for (const ir::Graph* form : {model_.graph.get(), inference_form_.get()}) {
    for (ir::Value* value : form->initializers) {
      if (!weights_.contains(value->name)) continue;
      const bool is_half = halves.contains(value->type.dtype());
      if (!masters.contains(value->name)) {
        masters[value->name] = is_half ? value->type.converted(DType::float32) : value->type.clone();
        release_pages(value->type);
      }
      // A graph needs only the type from here on, so it need not hold a second copy.
      if (!is_half) value->type = masters[value->name];
    }
  }
  return masters;
}

void TrainedModel::untie(const std::string& copy, const Tensors& trained) {
  const auto found = std::ranges::find(prepared_.ties, copy, &Tie::copy);
  const Tie tie = *found;
  require(!stage_, "'", copy, "' differs from '", tie.table, "', to which it is tied; set train.tie_weights to false");
  prepared_.ties.erase(found);
  const Tensor elements = tie.copy_of(stored_.at(tie.table)->type);
  tenon::untie(*inference_form_, tie, elements);
  stored_[copy] = tenon::untie(*model_.graph, tie, elements);

  const size_t group = weights_.contains(tie.table) ? weights_.at(tie.table) : 0;
  for (WeightInfo& info : prepared_.infos) {
    const std::string& name = info.value.name;
    if (name != copy && name != tie.table) continue;
    info.trains = trained.contains(name);
    info.reason = "'" + tie.table + "' and '" + copy + "' were given values of their own";
    weights_.erase(name);
    if (info.trains) weights_[name] = group;
  }
}

Model TrainedModel::with(const Tensors& initializers) const {
  auto trained = std::make_shared<ir::Model>(model_);
  trained->graph = ir::clone(*inference_form_);
  for (ir::Value* initializer : trained->graph->initializers) initializer->type = initializers.at(initializer->name);
  for (const Tie& tie : ties()) tenon::untie(*trained->graph, tie, tie.copy_of(initializers.at(tie.table)));
  return Model(trained);
}

}  // namespace tenon
