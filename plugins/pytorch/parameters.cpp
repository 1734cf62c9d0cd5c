// What torch.export writes in the metadata of its initializers.
#include <algorithm>

#include "rules.hpp"

namespace tenon {
namespace {

constexpr const char* kind_key = "pkg.torch.export.graph_signature.InputSpec.kind";
constexpr const char* folded_key = "pkg.onnxscript.optimizer.folded_from";
constexpr const char* signature_key = "pkg.torch.export.ExportedProgram.graph_signature";

/// The names in a list that Python printed: "['fc.weight', 'val_3']".
Strings quoted_names(const std::string& list) {
  Strings names;
  for (size_t open = list.find('\''); open != std::string::npos;) {
    const size_t close = list.find('\'', open + 1);
    if (close == std::string::npos) break;
    names.push_back(list.substr(open + 1, close - open - 1));
    open = list.find('\'', close + 1);
  }
  return names;
}

}  // namespace

void read_parameter_marks(const Import& model) {
  const std::string signature = model.metadata(signature_key);
  // Without the signature, a parameter is what has a module's dotted name; the exporter's own values have none.
  const auto is_parameter = [&](const std::string& name) {
    if (signature.empty()) return name.find('.') != std::string::npos;
    return signature.find("PARAMETER target='" + name + "'") != std::string::npos;
  };
  for (const Value initializer : model.initializers()) {
    const std::string kind = model.metadata(initializer, kind_key);
    const std::string folded = model.metadata(initializer, folded_key);
    const Strings parts = quoted_names(folded);
    for (const std::string& part : parts) model.add_alias(initializer, part);
    const bool may_train =
        !kind.empty() ? kind == "PARAMETER" : folded.empty() || std::ranges::any_of(parts, is_parameter);
    if (!may_train) model.mark_no_weight(initializer, "the exporter marks it as no parameter");
  }
}

}  // namespace tenon
