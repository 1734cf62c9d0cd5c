// ONNX files.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "tenon/tensor.hpp"

namespace tenon {
namespace ir {
struct Model;
}

/// A model as its file has it. Reading one needs no pack for its ops. Copies share it, and nothing changes it.
class Model {
 public:
  /// `.onnxtxt` is ONNX's text syntax, `.textproto` is protobuf's, and anything else is binary.
  static Model load(const std::filesystem::path& file);
  static Model from_bytes(std::string_view bytes);
  static Model from_text(std::string_view onnx_text);
  explicit Model(std::shared_ptr<const ir::Model> model) : model_(std::move(model)) {}

  /// Writes the binary form, atomically. Weights go to `<file>.data` if they had been external or are too large.
  void save(const std::filesystem::path& file) const;
  std::string to_bytes() const;

  const ir::Model& ir() const { return *model_; }

 private:
  std::shared_ptr<const ir::Model> model_;
};

/// Reads one of ONNX's `.pb` files: a TensorProto, or if `like` says so a SequenceProto or an OptionalProto.
Tensor read_pb(const std::filesystem::path& file, const Tensor& like = {});

}  // namespace tenon
