#include "core/train/stops.hpp"

#include "core/train/weights.hpp"
#include "tenon/support/text.hpp"

namespace tenon {

std::set<std::string> find_stopped(const ir::Graph& source, const Setting& patterns) {
  std::vector<const ir::Value*> values(source.initializers.begin(), source.initializers.end());
  for (const ir::Node* node : source.nodes) {
    std::ranges::copy_if(node->outputs, std::back_inserter(values), std::identity());
  }
  std::set<std::string> stopped;
  for (const Setting& pattern : patterns.as_list()) {
    bool matched = false;
    std::vector<std::string> known;
    for (const ir::Value* value : values) {
      known.push_back(value->name);
      const bool by_node = value->producer != nullptr && !value->producer->name.empty() &&
                           matches(source, pattern.as_string(), value->producer->name);
      if (!by_node && !matches(source, pattern.as_string(), value->name)) continue;
      stopped.insert(value->name);
      matched = true;
    }
    if (!matched) pattern.refuse("the pattern '" + pattern.text + "' matches no value" + suggest(pattern.text, known));
  }
  return stopped;
}

bool has_only_stopped_readers(const ir::Value& value, const std::set<std::string>& stopped) {
  const auto is_stopped = [&](const ir::Value* output) { return output == nullptr || stopped.contains(output->name); };
  return std::ranges::all_of(value.uses,
                             [&](const ir::Use& use) { return std::ranges::all_of(use.node->outputs, is_stopped); });
}

}  // namespace tenon
