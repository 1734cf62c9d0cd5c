// Each array format's reader and writer. Their errors leave the file's name to the caller.
#pragma once

#include <filesystem>
#include <functional>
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

/// What a header says of the array that follows it.
struct StoredArray {
  /// Where its elements end. A negative size is an error, and so is one that overflows.
  int64_t end() const;

  size_t offset;  ///< of the elements
  DType dtype;
  Shape shape;
  bool big_endian = false;
  bool column_major = false;
  int64_t string_width = 0;  ///< if positive, each element is a string of this many of `dtype`
};

/// The one way to read an array. It shares the file's bytes if they need no change and are aligned.
Tensor array_in(const Bytes& file, const StoredArray& stored);

/// Fills a buffer from a compressed stream, and returns its length, which is less only at the end.
using Inflate = std::function<size_t(char* to, size_t bytes)>;
/// Takes no more memory than the header, of .npy or IDX, calls for.
Tensor inflate_array(const Inflate& inflate, DType expected);

/// NumPy saves bfloat16 and the smaller types as raw bytes; those are read as `expected`.
StoredArray parse_npy_header(std::string_view start, DType expected);
/// Of .npy or IDX.
StoredArray parse_header(std::string_view start, DType expected);
/// The header of an .npy file, and the tensor whose bytes follow it.
std::pair<std::string, Tensor> npy_parts(const Tensor& tensor);

/// Between strings and their characters along a last axis: uint32 code points, or when reading also bytes.
Tensor from_fixed_width(const Tensor& units);
Tensor to_fixed_width(const Tensor& strings);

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
  /// The other arrays, each with what a Tensor cannot have: "its rank 20". One is an error only if it is read.
  std::map<std::string, std::string> unsupported;
};

Safetensors parse_safetensors(const Bytes& file);
void write_safetensors(const std::filesystem::path& file, const Safetensors& content);

}  // namespace tenon
