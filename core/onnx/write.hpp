// What a builder needs of ONNX files, beyond Model's own functions.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "core/graph/graph.hpp"

namespace tenon {

/// As Model::save. `external` gives some initializers a file of their own, relative to the model's folder.
void save_model(const ir::Model& model, const std::filesystem::path& file,
                const std::map<std::string, std::string>& external);

std::string to_protobuf_text(const ir::Model& model);

/// The model's metadata_props.
std::map<std::string, std::string> read_metadata(const ir::Model& model);
void write_metadata(ir::Model& model, const std::string& key, const std::string& value);

}  // namespace tenon
