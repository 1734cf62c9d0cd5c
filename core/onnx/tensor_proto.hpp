// Tensors and types, from and to ONNX's messages. Protobuf stays inside core/onnx.
#pragma once

#include <onnx/onnx_pb.h>

#include <filesystem>
#include <optional>

#include "core/graph/graph.hpp"
#include "core/support/weight_file.hpp"

namespace tenon {

struct TensorSource {
  std::optional<std::filesystem::path> model_file;  ///< beside which external data lies
  bool packed_fields = false;                       ///< typed fields hold raw bytes, as PopART's Builder writes them
  bool saw_external_data = false;
  const WeightFile* model_bytes = nullptr;                                  ///< if they are a file's
  std::unordered_map<const onnx::TensorProto*, std::string_view> embedded;  ///< raw data that lies in those bytes
  std::map<std::string, WeightFile> external_files;                         ///< by location
};

/// Takes the message's data, so that weights are not held twice. A large tensor stays in a file that lasts.
Tensor take_tensor(onnx::TensorProto& proto, TensorSource& source);
Tensor take_tensor(onnx::SparseTensorProto& proto, TensorSource& source);

/// The elements as raw_data has them; `storage` holds them if they had to be packed.
std::string_view raw_bytes(const Tensor& tensor, std::string& storage);
/// Sets all but the name and the data.
void describe_tensor(const Tensor& tensor, onnx::TensorProto& proto);

ir::Declaration read_type(const onnx::TypeProto& proto);
void write_type(const Tensor& type, const std::vector<std::string>& symbols, onnx::TypeProto& proto);

}  // namespace tenon
