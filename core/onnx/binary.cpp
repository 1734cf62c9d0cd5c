#include "core/onnx/binary.hpp"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

namespace tenon {
namespace {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;

CodedInputStream stream_of(std::string_view bytes) {
  return CodedInputStream(reinterpret_cast<const uint8_t*>(bytes.data()), static_cast<int>(bytes.size()));
}

void require_valid(bool is_valid) {
  require(is_valid, "it is not a valid ONNX model: it is truncated or damaged, or its graphs are nested too deeply");
}

/// Merges the encoded fields into a message, but gives the contents of those with this number to `take` instead.
template <class F>
void merge_except(std::string_view bytes, google::protobuf::Message& message, int number, F take) {
  size_t merged = 0;
  const auto merge_up_to = [&](size_t end) {
    CodedInputStream others = stream_of(bytes.substr(merged, end - merged));
    require_valid(message.MergeFromCodedStream(&others) && others.ConsumedEntireMessage());
  };
  CodedInputStream fields = stream_of(bytes);
  for (size_t start = 0; start < bytes.size(); start = fields.CurrentPosition()) {
    const uint32_t tag = fields.ReadTag();
    if (tag != WireFormatLite::MakeTag(number, WireFormatLite::WIRETYPE_LENGTH_DELIMITED)) {
      require_valid(WireFormatLite::SkipField(&fields, tag));
      continue;
    }
    int length = 0;
    require_valid(fields.ReadVarintSizeAsInt(&length) && fields.Skip(length));
    if (start > merged) merge_up_to(start);
    merged = fields.CurrentPosition();
    take(bytes.substr(merged - length, length));
  }
  if (bytes.size() > merged) merge_up_to(bytes.size());
}

}  // namespace

onnx::ModelProto parse_binary(std::string_view bytes, TensorSource& source) {
  require(!bytes.starts_with("version https://git-lfs"), "it is a Git LFS pointer, not the model; run `git lfs pull`");
  require(!bytes.starts_with("PK\3\4"), "it is a zip archive, as torch.save writes, not an ONNX model");
  require(bytes.size() <= INT_MAX, "it is over protobuf's limit of 2 GB; save it with external data");
  onnx::ModelProto model;
  merge_except(bytes, model, onnx::ModelProto::kGraphFieldNumber, [&](std::string_view graph_bytes) {
    onnx::GraphProto& graph = *model.mutable_graph();
    merge_except(graph_bytes, graph, onnx::GraphProto::kInitializerFieldNumber, [&](std::string_view tensor_bytes) {
      onnx::TensorProto& tensor = *graph.add_initializer();
      merge_except(tensor_bytes, tensor, onnx::TensorProto::kRawDataFieldNumber,
                   [&](std::string_view raw) { source.embedded[&tensor] = raw; });
      release_pages(tensor_bytes.data(), tensor_bytes.size());
    });
  });
  return model;
}

}  // namespace tenon
