// The header's length in 8 bytes, the header in JSON, and then the tensors' bytes, with no gaps.
#include <cstring>

#include "frontend/data/formats.hpp"
#include "frontend/data/json.hpp"
#include "tenon/support/files.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

// The format's own limit.
constexpr uint64_t max_header_bytes = 100'000'000;
constexpr const char* metadata_key = "__metadata__";

using TypeName = std::pair<std::string_view, DType>;
constexpr TypeName type_names[] = {{"BOOL", DType::boolean},
                                   {"U8", DType::uint8},
                                   {"I8", DType::int8},
                                   {"U16", DType::uint16},
                                   {"I16", DType::int16},
                                   {"U32", DType::uint32},
                                   {"I32", DType::int32},
                                   {"U64", DType::uint64},
                                   {"I64", DType::int64},
                                   {"F16", DType::float16},
                                   {"BF16", DType::bfloat16},
                                   {"F32", DType::float32},
                                   {"F64", DType::float64},
                                   {"F8_E4M3", DType::float8e4m3fn},
                                   {"F8_E5M2", DType::float8e5m2},
                                   {"F8_E4M3FNUZ", DType::float8e4m3fnuz},
                                   {"F8_E5M2FNUZ", DType::float8e5m2fnuz},
                                   {"F8_E8M0", DType::float8e8m0}};

const TypeName* type_of(const Setting& entry) {
  return std::ranges::find(type_names, entry["dtype"].as_string(), &TypeName::first);
}

/// What a Tensor cannot have; empty if there is nothing.
std::string unsupported_trait(const Setting& entry) {
  require(entry["dtype"] && entry["shape"] && entry["data_offsets"].as_list().size() == 2,
          "expected a dtype, a shape and two data_offsets");
  if (type_of(entry) == std::end(type_names)) return "its element type " + entry["dtype"].text;
  const size_t rank = entry["shape"].as_list().size();
  return rank > max_rank ? text("its rank ", rank) : "";
}

/// `unclaimed` counts the bytes that no array has yet, so that small files cannot stand for many large copies.
Tensor parse_entry(const Setting& entry, const Bytes& data, int64_t& unclaimed) {
  const std::vector<Setting> offsets = entry["data_offsets"].as_list();
  Shape shape;
  for (const Setting& size : entry["shape"].as_list()) shape.push_back(size.as_integer());
  const int64_t first = offsets[0].as_integer();
  const int64_t last = offsets[1].as_integer();
  require(first >= 0 && first <= last && last <= std::ssize(data.view), "the file is damaged or cut short: bytes ",
          first, " to ", last, " are not among its ", data.view.size());
  const StoredArray stored{static_cast<size_t>(first), type_of(entry)->second, shape};
  require(stored.end() == last, "it has ", last - first, " bytes; ", stored.dtype, shape, " takes ",
          stored.end() - first);
  unclaimed -= last - first;
  require(unclaimed >= 0, "the file is damaged: its arrays overlap");
  return array_in(data, stored);
}

}  // namespace

Safetensors parse_safetensors(const Bytes& file) {
  uint64_t length = 0;
  require(file.view.size() > sizeof length, "not a .safetensors file, or cut short");
  std::memcpy(&length, file.view.data(), sizeof length);
  require(length <= std::min<uint64_t>(file.view.size() - sizeof length, max_header_bytes),
          "not a .safetensors file, or cut short: its header would take ", length, " bytes");
  const Setting header = parse_json(file.view.substr(sizeof length, length));
  const Bytes data = file.from(sizeof length + length);
  Safetensors content;
  int64_t unclaimed = std::ssize(data.view);
  for (const Setting& entry : header.entries()) {
    if (entry.key == metadata_key) {
      for (const Setting& item : entry.entries()) content.metadata[item.key] = item.as_string();
      continue;
    }
    require(!content.arrays.contains(entry.key) && !content.unsupported.contains(entry.key),
            "the file is damaged: it has two arrays named '", entry.key, "'");
    const auto place = [&] { return text("array '", entry.key, "'"); };
    const std::string trait = within(place, [&] { return unsupported_trait(entry); });
    if (trait.empty()) {
      content.arrays[entry.key] = within(place, [&] { return parse_entry(entry, data, unclaimed); });
    } else {
      content.unsupported[entry.key] = trait;
    }
  }
  return content;
}

void write_safetensors(const std::filesystem::path& file, const Safetensors& content) {
  Json::Members header;
  if (!content.metadata.empty()) {
    header.emplace_back(metadata_key, Json::object({content.metadata.begin(), content.metadata.end()}));
  }
  std::vector<std::string_view> parts(2);
  size_t offset = 0;
  // With the widest elements first, each tensor is aligned.
  for (const int64_t size : {16, 8, 4, 2, 1}) {
    for (const auto& [name, tensor] : content.arrays) {
      if (size_of(tensor.dtype()) != size) continue;
      const auto* type = std::ranges::find(type_names, tensor.dtype(), &TypeName::second);
      require(type != std::end(type_names), file.string(), " cannot hold '", name, "', which is ", tensor.dtype());
      require(name != metadata_key, file.string(), " cannot hold '", name, "': the format keeps that name for itself");
      header.emplace_back(name,
                          Json::object({{"dtype", type->first},
                                        {"shape", Json::array(tensor.shape())},
                                        {"data_offsets", Json::array(std::vector{offset, offset + tensor.bytes()})}}));
      offset += parts.emplace_back(bytes_of(tensor)).size();
    }
  }
  std::string json = to_text(Json::object(header));
  const uint64_t length = round_up(std::ssize(json), 8);
  json.resize(length, ' ');
  parts[0] = {reinterpret_cast<const char*>(&length), sizeof length};
  parts[1] = json;
  write_atomically(file, parts);
}

}  // namespace tenon
