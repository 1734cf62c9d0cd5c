// A builder's inputs, outputs, scopes, queries and files.
#include <utility>

#include "core/builder/attributes.hpp"
#include "core/onnx/write.hpp"

namespace tenon {
namespace {

using namespace building;

Model empty_model() {
  auto model = std::make_shared<ir::Model>();
  model->graph = std::make_shared<ir::Graph>();
  return Model(model);
}

ir::Declaration declare(DType dtype, const std::vector<Size>& shape) {
  require(any_or_string.contains(dtype), "its type is ", dtype, ", which is not supported");
  Dims dims;
  std::vector<std::string> symbols;
  for (const Size& size : shape) {
    require(size.fixed.value_or(0) >= 0, "its size ", size.fixed.value_or(0), " on axis ", dims.size(),
            " is negative; give a free size a name instead");
    dims.push_back(size.fixed ? Dim(*size.fixed) : Dim());
    symbols.push_back(size.symbol);
  }
  return {Tensor::of_type(dtype, dims), symbols};
}

template <class List>
Builder::Names names_of(const List& values) {
  Builder::Names names;
  for (const ir::Value* value : values) {
    if (value != nullptr) names.push_back(value->name);
  }
  return names;
}

std::string new_name(const Draft& draft, const std::string& name, const char* fallback) {
  return draft.unused_name(draft.scoped(name.empty() ? fallback : name));
}

int64_t open_scope(Draft& draft, OpenScope scope) {
  const int64_t key = draft.scopes.empty() ? 0 : draft.scopes.rbegin()->first + 1;
  draft.scopes.emplace(key, std::move(scope));
  return key;
}

}  // namespace

void Builder::Scope::close() {
  if (draft_) std::exchange(draft_, nullptr)->scopes.erase(key_);
}

Builder::Builder(const BuilderOptions& options, const SourceLine& at) : Builder(empty_model(), options, at) {}

Builder::Builder(const Model& model, const BuilderOptions& options, const SourceLine& at)
    : draft_(blame(at, [&] { return std::make_shared<Draft>(model.ir(), options); })), block_(&draft_->main()) {
  if (!options.name.empty()) set_name(options.name);
}

std::string Builder::input(const std::string& name, DType dtype, const std::vector<Size>& shape,
                           const InputSettings& settings, const SourceLine& at) {
  std::string made = new_name(*draft_, name, "input");
  blame(at, [&] {
    draft_->add_input(*block_, made,
                      within([&] { return "the input '" + name + "'"; }, [&] { return declare(dtype, shape); }));
  });
  if (settings.broadcast) set_metadata("__replicated_stream_mode/" + made, "0");
  return made;
}

std::string Builder::untyped_input(const std::string& name, const SourceLine& at) {
  blame(at,
        [&] { require(block_->parent != nullptr, "the input '", name, "' needs a type, since this is no subgraph"); });
  std::string made = new_name(*draft_, name, "input");
  draft_->add_input(*block_, made, {});
  return made;
}

std::string Builder::weight(const std::string& name, const Tensor& data, const WeightSettings& settings,
                            const SourceLine& at) {
  using Group = WeightSettings::Group;
  std::string made = new_name(*draft_, name, "weight");
  within([&] { return text(at.file, ":", at.line, ": the weight '", name, "'"); },
         [&] {
           const bool is_sized = settings.group == Group::consecutive || settings.group == Group::orthogonal;
           require(!is_sized || settings.group_size >= 1, "group_size is ", settings.group_size,
                   ", but must be at least 1");
           draft_->add_weight(made, owned_copy(data), settings.feedable);
         });
  if (settings.group != Group::all || settings.retrieval != WeightSettings::Retrieval::one_per_group) {
    set_metadata("__comm_group_type/" + made, text(static_cast<int>(settings.group)));
    set_metadata("__comm_group_size/" + made, text(settings.group_size));
    set_metadata("__variable_settings/" + made, text(static_cast<int>(settings.retrieval)));
  }
  return made;
}

void Builder::output(const std::string& tensor, const SourceLine& at) {
  blame(at, [&] {
    ir::Value& value = draft_->find(*block_, tensor);
    // A subgraph's outputs go by position, and so may repeat.
    const Names listed = block_->parent == nullptr ? outputs() : Names();
    require(std::count(listed.begin(), listed.end(), tensor) == 0, "'", tensor, "' is an output already");
    block_->graph->add_output(tensor, &value);
  });
}

void Builder::remove_output(const std::string& tensor, const SourceLine& at) {
  blame(at, [&] {
    const size_t removed =
        std::erase_if(block_->graph->outputs, [&](const auto& output) { return output.name == tensor; });
    if (removed == 0) fail("'", tensor, "' is not an output", suggest(tensor, outputs()));
  });
}

Builder Builder::subgraph(const std::string& name) {
  Builder child(draft_, &draft_->add_block(*block_));
  child.set_name(name.empty() ? "subgraph" : name);
  return child;
}

Builder::Scope Builder::name_scope(const std::string& name, const SourceLine& at) {
  blame(at, [&] { require(!name.empty(), "a name scope needs a name"); });
  return {draft_, open_scope(*draft_, {name})};
}

std::string Builder::scope_name() const { return draft_->scoped(""); }

Builder::Scope Builder::annotations(const NodeAttributes& annotations, const SourceLine& at) {
  OpenScope scope;
  for (const NodeAttribute& given : annotations)
    put(scope.annotations, blame(at, [&] { return convert_annotation(given, nullptr, draft_->registry()); }));
  return {draft_, open_scope(*draft_, std::move(scope))};
}

NodeAttributes Builder::scoped_annotations() const {
  NodeAttributes all;
  for (const ir::Attribute& annotation : draft_->scoped_annotations()) all.push_back(to_node_attribute(annotation));
  return all;
}

Builder::Names Builder::inputs() const {
  Values fed = block_->graph->inputs;
  std::erase_if(fed, [](const ir::Value* input) { return input->is_constant(); });
  return names_of(fed);
}

Builder::Names Builder::outputs() const {
  Names names;
  for (const ir::Output& output : block_->graph->outputs) names.push_back(output.name);
  return names;
}

Builder::Names Builder::weights() const { return names_of(block_->graph->initializers); }

Builder::Names Builder::values() const {
  Values computed;
  for (const ir::Node* node : block_->graph->nodes)
    computed.insert(computed.end(), node->outputs.begin(), node->outputs.end());
  return names_of(computed);
}

ValueInfo Builder::info(const std::string& tensor, const SourceLine& at) const {
  return blame(at, [&] { return draft_->info(draft_->find(*block_, tensor)); });
}

Tensor Builder::data(const std::string& weight, const SourceLine& at) const {
  return blame(at, [&] { return draft_->find_weight(weight).type.clone(); });
}

void Builder::set_weights(const Tensors& weights, const SourceLine& at) {
  blame(at, [&] { draft_->set_weights(weights); });
}

std::map<std::string, int> Builder::opsets() const { return draft_->model.opsets; }

void Builder::set_opset(const std::string& domain, int version, const SourceLine& at) {
  blame(at, [&] { draft_->choose_opset(domain, version); });
}

void Builder::set_name(const std::string& graph_name) { block_->graph->name = graph_name; }
void Builder::set_metadata(const std::string& key, const std::string& value) {
  write_metadata(draft_->model, key, value);
}
std::map<std::string, std::string> Builder::metadata() const { return read_metadata(draft_->model); }

void Builder::store_externally(const Names& weights, const std::string& location, const SourceLine& at) {
  blame(at, [&] {
    const std::filesystem::path file = std::filesystem::path(location).lexically_normal();
    require(file.is_relative() && file.has_filename() && file != "." && *file.begin() != "..", "the location '",
            location, "' must name a file inside the model's folder, relative to it");
    std::map<std::string, std::string> files = draft_->external;
    for (const std::string& name : weights) {
      require(draft_->find(*block_, name).is_constant(), "'", name, "' is not a weight");
      const auto [entry, is_new] = files.emplace(name, file.string());
      require(is_new, "'", name, "' is already stored in '", entry->second, "'");
    }
    draft_->external = std::move(files);
  });
}

Model Builder::model() const { return Model(std::make_shared<ir::Model>(draft_->snapshot())); }

std::string Builder::to_text() const { return to_protobuf_text(draft_->snapshot()); }

void Builder::save(const std::filesystem::path& file, const SourceLine& at) const {
  blame(at, [&] { save_model(draft_->snapshot(), file, draft_->external); });
}

}  // namespace tenon
