// Each array format's reader and writer. Their errors leave the file's name to the caller.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tenon/tensor.hpp"

struct zip;

namespace tenon {

/// Bytes, and what keeps them alive.
struct Bytes {
  Bytes from(size_t offset) const { return {view.substr(offset), owner}; }

  std::string_view view;
  std::shared_ptr<const void> owner;
};

inline std::string_view bytes_of(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.raw()), tensor.bytes()};
}

/// The array at the start of `data`, which it shares if the bytes are aligned and little-endian.
Tensor array_in(const Bytes& data, DType dtype, const Shape& shape, bool big_endian = false);

/// NumPy saves bfloat16 and the smaller types as raw bytes; those are read as `expected`.
Tensor parse_npy(const Bytes& file, DType expected = DType::undefined);
/// What comes before the elements.
std::string npy_header(const Tensor& tensor);

class NpzReader {
 public:
  explicit NpzReader(Bytes file);

  std::vector<std::string> names() const;
  Tensor read(const std::string& name, DType expected) const;

 private:
  Bytes file_;
  std::shared_ptr<zip> archive_;
  std::map<std::string, uint64_t> entries_;
};

void write_npz(const std::filesystem::path& file, const Tensors& arrays);

struct Safetensors {
  Tensors arrays;
  std::map<std::string, std::string> metadata;
};

Safetensors parse_safetensors(const Bytes& file);
void write_safetensors(const std::filesystem::path& file, const Safetensors& content);

}  // namespace tenon
