#include "core/onnx/importers.hpp"

#include "core/onnx/fields.hpp"
#include "core/packs/loader.hpp"
#include "core/support/status.hpp"

namespace tenon {
namespace {

const char* value_for(const Metadata& metadata, const char* key) {
  const auto found = metadata.find(key);
  return found != metadata.end() ? found->second.c_str() : "";
}

/// The host's side of a TenonImport.
struct ImportedGraph : TenonImport {
  static ImportedGraph& of(TenonImport* self) { return *static_cast<ImportedGraph*>(self); }
  static const std::string& name_of(const TenonValue* value) { return static_cast<const ir::Value*>(value)->name; }

  explicit ImportedGraph(ir::Graph& source) : TenonImport{sizeof(TenonImport)}, graph(source) {
    node_name = [](TenonImport*, const TenonNode* node) { return static_cast<const ir::Node*>(node)->name.c_str(); };
    graph_metadata = [](TenonImport* self, const char* key) { return value_for(of(self).graph.metadata, key); };
    node_metadata = [](TenonImport* self, const TenonNode* node, const char* key) {
      of(self).last_read = read_metadata(static_cast<const ir::Node*>(node)->other_fields, node_metadata_field);
      return value_for(of(self).last_read, key);
    };
    value_metadata = [](TenonImport* self, const TenonValue* value, const char* key) {
      const ir::Declaration* declared = of(self).graph.declaration(name_of(value));
      return declared != nullptr ? value_for(declared->metadata, key) : "";
    };
    add_alias = [](TenonImport* self, const TenonValue* initializer, const char* alias) {
      std::vector<std::string>& aliases = of(self).graph.aliases[name_of(initializer)];
      if (std::ranges::count(aliases, alias) == 0) aliases.emplace_back(alias);
    };
    mark = [](TenonImport* self, const TenonValue* value, int32_t kind, const char* reason) {
      const auto* marked = static_cast<const ir::Value*>(value);
      if (kind == TENON_MARK_NO_WEIGHT) of(self).marks.no_weight.emplace(marked, reason);
      if (kind == TENON_MARK_LOST_GRADIENT) of(self).marks.lost_gradient.emplace(marked, reason);
      if (kind == TENON_MARK_MERGED) of(self).marks.merged.emplace(marked, reason);
    };
  }

  ir::Graph& graph;
  ImportMarks marks;
  Metadata last_read;
};

}  // namespace

std::vector<const TenonImporter*> importers_of(const std::vector<const LoadedPack*>& packs) {
  std::vector<const TenonImporter*> importers;
  for (const LoadedPack* pack : packs) {
    const auto service = pack->services.find(TENON_IMPORTER);
    if (service != pack->services.end()) importers.push_back(static_cast<const TenonImporter*>(service->second));
  }
  return importers;
}

TenonDialect dialect_of(const Metadata& metadata) {
  std::vector<const char*> keys;
  std::vector<const char*> values;
  for (const auto& [key, value] : metadata) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  TenonDialect dialect = {sizeof dialect, static_cast<int32_t>(keys.size()), keys.data(), values.data()};
  for (const TenonImporter* importer : importers_of(load_packs({}))) {
    if (importer->dialect != nullptr) check(importer->dialect(importer->user, &dialect));
  }
  return {.packed_fields = dialect.packed_fields, .default_opset = dialect.default_opset};
}

ImportMarks apply_import_rules(ir::Graph& source, const Registry& registry) {
  std::vector<const TenonNode*> nodes;
  source.visit([&](const ir::Node& node) { nodes.push_back(&node); });
  const std::vector<TenonValue*> initializers(source.initializers.begin(), source.initializers.end());
  ImportedGraph model(source);
  model.node_count = static_cast<int32_t>(nodes.size());
  model.nodes = nodes.data();
  model.initializer_count = static_cast<int32_t>(initializers.size());
  model.initializers = initializers.data();
  for (const TenonImporter* importer : importers_of(registry.used())) {
    if (importer->import_rule != nullptr) check(importer->import_rule(importer->user, &model));
  }
  return std::move(model.marks);
}

}  // namespace tenon
