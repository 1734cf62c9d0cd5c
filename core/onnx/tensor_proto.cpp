#include "core/onnx/tensor_proto.hpp"

#include <onnx/onnx-data_pb.h>

#include <charconv>
#include <cstring>

#include "core/tensor/weights.hpp"
#include "tenon/model.hpp"
#include "tenon/support/files.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

namespace fs = std::filesystem;

size_t packed_size(const Tensor& type) {
  const int bits = bits_of(type.dtype());
  return bits < 8 ? static_cast<size_t>(ceil_div(type.count() * bits, 8)) : type.bytes();
}

/// Elements of under 8 bits are packed from the low bits up.
Tensor unpack(const Tensor& type, std::string_view bytes) {
  require(bytes.size() == packed_size(type), "it has ", bytes.size(), " bytes of data, but ", type, " needs ",
          packed_size(type));
  Tensor tensor(type.dtype(), type.shape());
  const int bits = bits_of(type.dtype());
  auto* elements = reinterpret_cast<uint8_t*>(tensor.raw());
  if (bits >= 8) {
    bytes.copy(reinterpret_cast<char*>(elements), bytes.size());
  } else if (bits == 4 && tensor.count() % 2 == 0) {  // whole models come in this type
    for (const char pair : bytes) {
      *elements++ = pair & 15;
      *elements++ = pair >> 4 & 15;
    }
  } else {
    for (int64_t i = 0; i < tensor.count(); ++i) {
      const auto low = static_cast<uint8_t>(bytes[i * bits / 8]);
      const auto high = static_cast<uint8_t>(bytes[(i * bits + bits - 1) / 8]);  // 6 bits may straddle two bytes
      elements[i] = ((high << 8 | low) >> (i * bits % 8)) & ((1 << bits) - 1);
    }
  }
  if (type.dtype() == DType::boolean) std::replace_if(elements, elements + tensor.count(), std::identity(), 1);
  return tensor;
}

/// `bytes` are a part of the file, if there is one.
Tensor map_or_unpack(const Tensor& type, std::string_view bytes, const WeightFile* file) {
  const bool is_as_in_memory = bits_of(type.dtype()) >= 8 && type.dtype() != DType::boolean;
  if (file != nullptr && file->lasts && is_as_in_memory && bytes.size() == type.bytes() &&
      bytes.size() >= large_constant_bytes) {
    return Tensor::wrap(type.dtype(), type.shape(), bytes.data(), file->owner);
  }
  Tensor copy = unpack(type, bytes);
  release_pages(bytes.data(), bytes.size());
  return copy;
}

bool is_within(const fs::path& file, const fs::path& folder) {
  const fs::path relative = file.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

/// A hub's cache links the model and its data to files in one other folder, so that folder counts as the model's too.
fs::path locate_external(const std::string& location, const fs::path& model_file) {
  // The system would read a name only up to its first NUL.
  require(location.find('\0') == std::string::npos, "its external data's name has a NUL character");
  const fs::path folder = fs::canonical(fs::absolute(model_file).parent_path());
  fs::path file = (folder / location).lexically_normal();
  std::error_code unresolved;
  const fs::path target = fs::weakly_canonical(file, unresolved);
  require(is_within(file, folder) &&
              (is_within(target, folder) || is_within(target, fs::canonical(model_file).parent_path())),
          "its external data '", location, "' is outside the model's folder");
  return file;
}

Tensor read_external(const onnx::TensorProto& proto, const Tensor& type, TensorSource& source) {
  std::map<std::string, std::string> entries;
  for (const auto& entry : proto.external_data()) entries[entry.key()] = entry.value();
  const std::string& location = entries["location"];
  require(source.model_file.has_value(), "its data is in the file '", location, "', so load the model from its path");
  const auto number = [&](const char* key, size_t value) {
    const std::string& digits = entries[key];
    const char* end = digits.data() + digits.size();
    const auto [stop, failure] = std::from_chars(digits.data(), end, value);
    require(digits.empty() || (failure == std::errc() && stop == end), "its external ", key, " '", digits,
            "' is not a number of bytes");
    return value;
  };
  const size_t offset = number("offset", 0);
  const size_t length = number("length", packed_size(type));
  const WeightFile& file =
      source.external_files.try_emplace(location, locate_external(location, *source.model_file)).first->second;
  require(offset <= file.bytes.size() && length <= file.bytes.size() - offset, "'", location, "' is too short: it has ",
          file.bytes.size(), " bytes, and ", length, " are needed from offset ", offset);
  return map_or_unpack(type, file.bytes.substr(offset, length), &file);
}

/// Each entry of a typed field holds an element, or a byte of packed ones, in its low bytes.
template <class Field>
Tensor read_field(const Field& field, const Tensor& type, bool packed) {
  constexpr size_t entry_size = sizeof(typename Field::value_type);
  const std::string_view entries(reinterpret_cast<const char*>(field.data()), field.size() * entry_size);
  const size_t width = std::min(entry_size, static_cast<size_t>(size_of(type.dtype())));
  if (packed && width < entry_size) return unpack(type, entries.substr(0, packed_size(type)));
  require(field.size() * width == packed_size(type), "it has ", field.size(), " elements, but its shape is ",
          type.dims());
  if (width == entry_size) return unpack(type, entries);
  std::string bytes;
  for (size_t at = 0; at < entries.size(); at += entry_size) bytes.append(entries.substr(at, width));
  return unpack(type, bytes);
}

/// Unlike the other small types, those of 6 bits have an entry of int32_data each.
Tensor read_six_bit_field(const onnx::TensorProto& proto, const Tensor& type) {
  const auto& field = proto.int32_data();
  require(field.size() == type.count(), "it has ", field.size(), " elements, but its shape is ", type.dims());
  Tensor tensor(type.dtype(), type.shape());
  std::transform(field.begin(), field.end(), tensor.raw(), [](int32_t code) { return std::byte(code & 0x3F); });
  return tensor;
}

Tensor tensor_type(int32_t data_type, const google::protobuf::RepeatedField<int64_t>& dims) {
  const DType dtype = to_dtype(data_type);
  require(any_or_string.contains(dtype), "tensors of type ", dtype, " are not supported");
  const Ints sizes(dims.begin(), dims.end());
  for (const int64_t size : sizes) require(size >= 0, "its shape ", sizes, " has a negative size");
  return Tensor::of_type(dtype, sizes);
}

Tensor take_sequence(onnx::SequenceProto& proto, DType dtype, TensorSource& source) {
  std::vector<Tensor> items;
  for (onnx::TensorProto& item : *proto.mutable_tensor_values()) items.push_back(take_tensor(item, source));
  if (!items.empty()) dtype = items[0].dtype();
  return Tensor::sequence(dtype, std::move(items));
}

Tensor read_maps(const onnx::TypeProto::Map& map) {
  Tensor type = Tensor::of_type(to_dtype(map.value_type().tensor_type().elem_type()));
  type.set_kind(TENON_SEQUENCE, map.key_type() == TENON_STRING ? TENON_HAS_STRING_KEYS : TENON_HAS_INT64_KEYS);
  return type;
}

template <class Proto>
Proto parse(std::string_view bytes) {
  Proto proto;
  require(bytes.size() <= INT_MAX && proto.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())),
          "it is not a valid ", proto.GetTypeName());
  return proto;
}

Tensor parse_value(std::string_view bytes, const Tensor& like, TensorSource source) {
  if (like.is_optional()) {
    auto proto = parse<onnx::OptionalProto>(bytes);
    if (proto.has_tensor_value()) return take_tensor(*proto.mutable_tensor_value(), source);
    if (proto.has_sequence_value()) return take_sequence(*proto.mutable_sequence_value(), like.dtype(), source);
    return Tensor::none(like.dtype());
  }
  if (like.is_sequence()) {
    auto proto = parse<onnx::SequenceProto>(bytes);
    return take_sequence(proto, like.dtype(), source);
  }
  auto proto = parse<onnx::TensorProto>(bytes);
  return take_tensor(proto, source);
}

}  // namespace

Tensor take_tensor(onnx::TensorProto& proto, TensorSource& source) {
  const Tensor type = tensor_type(proto.data_type(), proto.dims());
  if (type.dtype() == DType::string) {
    return {type.shape(), std::vector<std::string_view>(proto.string_data().begin(), proto.string_data().end())};
  }
  if (proto.data_location() == onnx::TensorProto::EXTERNAL) {
    source.saw_external_data = true;
    return read_external(proto, type, source);
  }
  if (const auto raw = source.embedded.extract(&proto)) return map_or_unpack(type, raw.mapped(), source.model_bytes);
  if (proto.has_raw_data()) return unpack(type, *std::unique_ptr<std::string>(proto.release_raw_data()));
  switch (type.dtype()) {
    case DType::float32: return read_field(proto.float_data(), type, false);
    case DType::float64: return read_field(proto.double_data(), type, false);
    case DType::int64: return read_field(proto.int64_data(), type, false);
    case DType::uint32:
    case DType::uint64: return read_field(proto.uint64_data(), type, source.packed_fields);
    case DType::float6e2m3:
    case DType::float6e3m2: return read_six_bit_field(proto, type);
    default: return read_field(proto.int32_data(), type, source.packed_fields);
  }
}

Tensor take_tensor(onnx::SparseTensorProto& proto, TensorSource& source) {
  const Tensor values = take_tensor(*proto.mutable_values(), source);
  const Tensor indices = take_tensor(*proto.mutable_indices(), source);
  const Shape shape = tensor_type(proto.values().data_type(), proto.dims()).shape();
  // An index is a position in the flattened tensor, or a row of coordinates.
  const Shape bounds = indices.rank() == 1 ? Shape{shape.product()} : shape;
  require(indices.count() == values.count() * bounds.size(), "its indices have the shape ", indices.dims(), " for ",
          values.count(), " values");
  const Ints coordinates = indices.to_vector<int64_t>();
  Tensor dense = Tensor::filled(values.dtype(), shape, 0);
  const int64_t width = size_of(values.dtype());
  for (int64_t i = 0; i < values.count(); ++i) {
    int64_t position = 0;
    for (int axis = 0; axis < bounds.size(); ++axis) {
      const int64_t index = coordinates[i * bounds.size() + axis];
      require(index >= 0 && index < bounds[axis], "its index ", index, " is out of range for the shape ", shape);
      position = position * bounds[axis] + index;
    }
    std::memcpy(dense.raw() + position * width, values.raw() + i * width, width);
  }
  return dense.owned();
}

std::string_view raw_bytes(const Tensor& tensor, std::string& storage) {
  const auto* elements = reinterpret_cast<const char*>(tensor.raw());
  const int bits = bits_of(tensor.dtype());
  if (bits >= 8) return {elements, tensor.bytes()};
  storage.assign(packed_size(tensor), '\0');
  for (int64_t i = 0; i < tensor.count(); ++i) {
    const int shifted = (elements[i] & ((1 << bits) - 1)) << (i * bits % 8);
    char* at = &storage[i * bits / 8];
    at[0] = static_cast<char>(at[0] | shifted);
    if (shifted > 0xFF) at[1] = static_cast<char>(shifted >> 8);
  }
  return storage;
}

void describe_tensor(const Tensor& tensor, onnx::TensorProto& proto) {
  proto.set_data_type(static_cast<int32_t>(tensor.dtype()));
  for (const int64_t size : tensor.shape()) proto.add_dims(size);
}

ir::Declaration read_type(const onnx::TypeProto& proto) {
  if (proto.sequence_type().elem_type().has_map_type())
    return {read_maps(proto.sequence_type().elem_type().map_type())};
  if (proto.has_sequence_type() || proto.has_optional_type()) {
    const bool optional = proto.has_optional_type();
    ir::Declaration inner = read_type(optional ? proto.optional_type().elem_type() : proto.sequence_type().elem_type());
    require(!inner.type.is_maps(), "nested sequences of maps are not supported");
    require(!inner.type.is_optional() && (optional || !inner.type.is_sequence()), "nested sequences are not supported");
    inner.type.set_kind(optional ? inner.type.abi()->kind : TENON_SEQUENCE, optional ? TENON_IS_OPTIONAL : 0);
    return inner;
  }
  require(!proto.has_map_type(), "it is a map; only the sequences of maps that ZipMap makes are supported");
  require(!proto.has_sparse_tensor_type(), "sparse inputs are not supported");
  const onnx::TypeProto::Tensor& tensor = proto.tensor_type();
  const DType dtype = tensor.elem_type() == 0 ? DType::undefined : to_dtype(tensor.elem_type());
  if (!tensor.has_shape()) return {Tensor::of_type(dtype)};
  Dims dims;
  std::vector<std::string> symbols;
  for (const auto& dim : tensor.shape().dim()) {
    dims.push_back(dim.has_dim_value() && dim.dim_value() >= 0 ? Dim(dim.dim_value()) : Dim());
    symbols.push_back(dim.dim_param());
  }
  return {Tensor::of_type(dtype, dims), symbols};
}

void write_type(const Tensor& type, const std::vector<std::string>& symbols, onnx::TypeProto& proto) {
  onnx::TypeProto* inner = &proto;
  if (type.is_optional()) inner = inner->mutable_optional_type()->mutable_elem_type();
  if (type.is_sequence()) inner = inner->mutable_sequence_type()->mutable_elem_type();
  if (type.is_maps()) {
    inner->mutable_map_type()->set_key_type((type.abi()->flags & TENON_HAS_STRING_KEYS) != 0 ? TENON_STRING
                                                                                             : TENON_INT64);
    inner = inner->mutable_map_type()->mutable_value_type();
  }
  inner->mutable_tensor_type()->set_elem_type(static_cast<int32_t>(type.dtype()));
  if (type.rank() < 0) return;
  onnx::TensorShapeProto& shape = *inner->mutable_tensor_type()->mutable_shape();
  for (int axis = 0; axis < type.rank(); ++axis) {
    auto& dim = *shape.add_dim();
    if (Dim(type.shape()[axis]).known()) {
      dim.set_dim_value(type.shape()[axis]);
    } else if (axis < std::ssize(symbols) && !symbols[axis].empty()) {
      dim.set_dim_param(symbols[axis]);
    }
  }
}

Tensor read_pb(const fs::path& file, const Tensor& like) {
  const MappedFile mapped(file);
  return within([&] { return "'" + file.string() + "'"; }, [&] { return parse_value(mapped.bytes, like, {file}); });
}

}  // namespace tenon
