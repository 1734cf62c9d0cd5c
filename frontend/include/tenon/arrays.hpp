// Array files: .npy, .npz, .safetensors, ONNX's .pb, and IDX, gzipped or not.
#pragma once

#include <filesystem>
#include <vector>

#include "tenon/session_file.hpp"

namespace tenon {

/// The arrays of an .npz or .safetensors file.
Tensors read_arrays(const std::filesystem::path& file);

/// The arrays in `sources` that `wanted` names, in the files' own element types; no others are read. A file of one
/// unnamed array serves the only one wanted. `names`, if given, receives the names of all that the files hold.
/// .npy, .safetensors and plain IDX files are mapped, and their tensors are read-only.
Tensors read_arrays(const std::vector<ArraySource>& sources, const std::vector<ValueInfo>& wanted,
                    std::vector<std::string>* names = nullptr);

/// Writes atomically: .npz, .safetensors, or for one array .npy. A sequence's items are named `name.0`, `name.1` and
/// so on, and an empty optional is left out. Maps are the rows of `name`, with their keys in `name.keys`.
void write_arrays(const std::filesystem::path& file, const Tensors& arrays);

}  // namespace tenon
