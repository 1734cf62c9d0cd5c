// From a header and the bytes after it to a tensor, for every format but ONNX's.
#include <bit>
#include <cstring>
#include <utility>

#include "frontend/data/formats.hpp"

namespace tenon {
namespace {

static_assert(std::endian::native == std::endian::little);

// NumPy itself refuses a header of over 10,000 bytes.
constexpr size_t longest_inflated_header = size_t{16} << 10;

/// Two zero bytes, a type code, the rank, and then big-endian sizes and elements.
StoredArray parse_idx_header(std::string_view bytes) {
  static const std::map<int, DType> types = {{0x08, DType::uint8}, {0x09, DType::int8},    {0x0B, DType::int16},
                                             {0x0C, DType::int32}, {0x0D, DType::float32}, {0x0E, DType::float64}};
  require(bytes.size() >= 4 && bytes[0] == 0 && bytes[1] == 0 && types.contains(bytes[2]),
          "not an array file; expected .npy, .npz, .safetensors, .pb or IDX");
  const Tensor sizes = array_in({bytes}, {4, DType::uint32, {static_cast<uint8_t>(bytes[3])}, true});
  return {4 + sizes.bytes(), types.at(bytes[2]), sizes.to_vector<int64_t>(), true};
}

Tensor from_column_major(const Tensor& stored) {
  const Shape& shape = stored.shape();
  Tensor result(stored.dtype(), shape);
  const int64_t size = size_of(stored.dtype());
  const Strides strides = row_major(shape);
  Shape index = Shape::filled(shape.size(), 0);
  int64_t to = 0;
  for (int64_t from = 0; from < stored.count(); ++from) {
    std::memcpy(result.raw() + to * size, stored.raw() + from * size, size);
    for (int axis = 0; axis < shape.size(); ++axis) {
      to += strides[axis];
      if (++index[axis] < shape[axis]) break;
      to -= std::exchange(index[axis], 0) * strides[axis];
    }
  }
  return result;
}

}  // namespace

int64_t StoredArray::end() const {
  Dim bytes = Dim(size_of(dtype)) * std::max<int64_t>(string_width, 1);
  for (const int64_t size : shape) {
    require(size >= 0, "its shape ", shape, " has a negative size");
    bytes = bytes * size;
  }
  return (bytes + static_cast<int64_t>(offset)).raw();
}

StoredArray parse_header(std::string_view start, DType expected) {
  return start.starts_with("\x93") ? parse_npy_header(start, expected) : parse_idx_header(start);
}

Tensor array_in(const Bytes& file, const StoredArray& stored) {
  const auto& [offset, dtype, shape, big_endian, column_major, string_width] = stored;
  if (string_width > 0) {
    const Tensor strings =
        from_fixed_width(array_in(file, {offset, dtype, Shape(shape).append({string_width}), big_endian}));
    return column_major ? from_column_major(strings).owned() : strings;
  }
  require(stored.end() <= std::ssize(file.view), "it is cut short: ", dtype, shape, " ends at byte ", stored.end(),
          ", and ", file.view.size(), " are there");
  const std::string_view data = file.view.substr(offset, stored.end() - offset);
  const int64_t element = size_of(dtype);
  const bool swaps = big_endian && element > 1;
  // NumPy takes any byte but 0 for true, and kernels only 1.
  const bool has_odd_bools = dtype == DType::boolean && data.find_first_not_of({"\0\1", 2}) != std::string_view::npos;
  Tensor array = Tensor::wrap(dtype, shape, data.data(), file.owner);
  if (swaps || has_odd_bools || reinterpret_cast<uintptr_t>(data.data()) % element != 0) array = array.clone();
  auto* const bytes = reinterpret_cast<uint8_t*>(array.raw());
  for (int64_t i = 0; swaps && i < array.count(); ++i) std::reverse(bytes + i * element, bytes + (i + 1) * element);
  if (has_odd_bools) std::replace_if(bytes, bytes + array.count(), std::identity(), 1);
  return column_major && array.rank() > 1 && array.count() > 0 ? from_column_major(array) : array;
}

Tensor inflate_array(const Inflate& inflate, DType expected) {
  std::string start(longest_inflated_header, 0);
  start.resize(inflate(start.data(), start.size()));
  const StoredArray stored = parse_header(start, expected);
  const Tensor content(DType::uint8, {stored.end()});
  auto* const bytes = reinterpret_cast<char*>(content.raw());
  size_t length = start.copy(bytes, content.bytes());
  if (length < content.bytes()) length += inflate(bytes + length, content.bytes() - length);
  // A checksum is compared when a read reaches past the end.
  char beyond = 0;
  require(start.size() <= length && inflate(&beyond, 1) == 0, "it is damaged: more follows its ", stored.dtype,
          stored.shape);
  return array_in({{bytes, length}, content.owner()}, stored);
}

}  // namespace tenon
