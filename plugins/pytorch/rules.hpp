// What the files of PyTorch's two exporters show of the module from which they came.
#pragma once

#include "tenon/sdk/importer.hpp"

namespace tenon {

/// For torch.export: which initializers were parameters, and which parameters were folded into each.
void read_parameter_marks(const Import& model);

/// For the tracing exporter: names for the parameters that it calls `onnx::MatMul_12`.
void recover_names(const Import& model);

/// For both: where `detach` and `no_grad` were.
void find_lost_gradients(const Import& model);

/// For both: which initializers stand for several parameters.
void find_merged_parameters(const Import& model);

/// torch.export's node: "%add : [num_users=2] = call_function[target=aten.add.Tensor](args = (%linear, %detach), ...".
std::string fx_node(const Import& model, const Node& node);
/// The names of its arguments.
Strings fx_arguments(const std::string& fx);

}  // namespace tenon
