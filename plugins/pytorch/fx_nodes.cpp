// The nodes of torch.export's graph, which the exporter prints into the metadata of those that it makes of them.
#include "rules.hpp"

namespace tenon {

std::string fx_node(const Import& model, const Node& node) {
  return node ? model.metadata(node, "pkg.torch.onnx.fx_node") : "";
}

Strings fx_arguments(const std::string& fx) {
  Strings names;
  for (size_t at = fx.find('%', 1); at != std::string::npos; at = fx.find('%', at + 1)) {
    names.push_back(fx.substr(at + 1, fx.find_first_of(",)]} ", at) - at - 1));
  }
  return names;
}

}  // namespace tenon
