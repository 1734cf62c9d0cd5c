// Checking nodes against the schemas of their ops.
#pragma once

#include <span>
#include <string>

#include "core/graph/graph.hpp"
#include "core/packs/registry.hpp"

namespace tenon {

/// Whether ONNX itself defines the domain, as it does ai.onnx.ml.
inline bool is_standard(std::string_view domain) { return domain.empty() || domain.starts_with("ai.onnx."); }

/// The type of an operand that came after the pack's version of the interface, or null.
const Tensor* unknown_to(const LoadedPack& pack, const ir::Node& node);
/// Refuses a node that has such an operand.
void require_known(const LoadedPack& pack, const ir::Node& node);

/// Checks what needs no types: the attributes, and which operands there are.
void check_signature(const ir::Node& node);

/// Checks the counts, kinds and types of the operands, and the attributes. Returns the output types that the schema
/// implies, with one for each required output even if the node lists fewer.
std::vector<Tensor> check_against_schema(const ir::Node& node);

/// The element type that picks the node's kernel.
DType kernel_type(const ir::Node& node);

/// The first kernel in search order that has the node's type and accepts the node; null if there is none.
const KernelEntry* find_kernel(const ir::Node& node, std::string_view device);

/// The error that names every op of a source graph that no pack offers; empty if there is none. An opset that is
/// newer than the packs know is an error at once.
std::string describe_missing_ops(const ir::Graph& graph, const Registry& registry);

}  // namespace tenon
