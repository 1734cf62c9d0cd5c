#include "core/compile/region_cache.hpp"

#include <xxhash.h>

#include <array>

#include "core/support/weight_file.hpp"
#include "tenon/support/log.hpp"

namespace tenon {
namespace {

namespace fs = std::filesystem;

// The key and the digest of the rest, in hexadecimal. So long a header keeps the rest aligned.
constexpr size_t header_bytes = 64;

std::string digest_of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  std::array<char, 33> digits{};
  std::snprintf(digits.data(), digits.size(), "%016lx%016lx", hash.high64, hash.low64);
  return digits.data();
}

template <class T>
std::string digest_of(const T* items, size_t count) {
  return digest_of({reinterpret_cast<const char*>(items), count * sizeof(T)});
}

/// A text that two regions share only if they are the same. Values and unknown sizes are numbered as they are met.
class RegionText {
 public:
  void add(std::string_view word) { text_.append(to_text(word.size())).append(":").append(word); }

  void add(const Tensor& type) {
    add(text(type.dtype(), " ", type.rank()));
    for (const int64_t size : type.shape()) {
      add(Dim(size).known() ? to_text(size) : text("?", symbols_.emplace(size, symbols_.size()).first->second));
    }
    if (!type.has_value()) return;
    if (type.dtype() != DType::string) return add(digest_of(type.raw(), type.bytes()));
    for (const std::string_view item : type.strings()) add(item);
  }

  void add(const ir::Attribute& attribute) {
    add(text(attribute.name, " ", attribute.type, " ", attribute.ints));
    add(digest_of(attribute.floats.data(), attribute.floats.size()));
    add(attribute.chars);
    if (attribute.tensor) add(*attribute.tensor);
  }

  void add(const ir::Value* value) {
    const auto [slot, is_new] = values_.emplace(value, values_.size());
    add(value == nullptr ? "absent" : to_text(slot->second));
    if (value == nullptr || !is_new) return;
    add(value->name);
    add(value->type);
  }

  void add(const ir::Node& node) {
    add(text(node.op->name(), " ", node.op->since, " ", node.inputs.size(), " ", node.outputs.size()));
    for (const ir::Value* input : node.inputs) add(input);
    for (const ir::Value* output : node.outputs) add(output);
    for (const ir::Attribute& attribute : node.attributes) add(attribute);
    for (const ir::Attribute& annotation : node.origin->annotations) add(annotation);
  }

  std::string digest() const { return digest_of(text_); }

 private:
  std::string text_;
  std::map<int64_t, size_t> symbols_;
  std::map<const ir::Value*, size_t> values_;
};

fs::path cache_folder() {
  const char* caches = std::getenv("XDG_CACHE_HOME");
  if (caches != nullptr && *caches != '\0') return fs::path(caches) / "tenon/regions";
  const char* home = std::getenv("HOME");
  return home != nullptr ? fs::path(home) / ".cache/tenon/regions" : "";
}

}  // namespace

RegionCache::RegionCache(const ir::Graph& region, const LoadedPack& pack, const Context& context) {
  const TenonRegionCompiler& compiler = pack.region_compiler.value();
  RegionText all;
  all.add(pack.name);
  all.add(pack.version);
  all.add(compiler.target != nullptr ? compiler.target : "");
  if (const auto options = context.options.find(&pack); options != context.options.end()) {
    for (const ir::Attribute& option : options->second) all.add(option);
  }
  for (const ir::Node* node : region.nodes) all.add(*node);
  for (const ir::Output& output : region.outputs) all.add(output.value);
  key_ = all.digest();
  if (const fs::path folder = cache_folder(); !folder.empty()) file_ = folder / key_;
}

std::string RegionCache::header_for(std::string_view bytes) const { return key_ + digest_of(bytes); }

std::optional<Tensor> RegionCache::read() const {
  std::error_code unreadable;
  if (!fs::exists(file_, unreadable)) return std::nullopt;
  const WeightFile mapped(file_);
  const std::string_view bytes = mapped.bytes.substr(std::min(header_bytes, mapped.bytes.size()));
  require(mapped.bytes.starts_with(header_for(bytes)), "it is damaged");
  const Tensor in_file = Tensor::wrap(DType::uint8, {std::ssize(bytes)}, bytes.data(), mapped.owner);
  return mapped.lasts ? in_file : in_file.clone();
}

void RegionCache::write(std::string_view bytes) const {
  if (file_.empty()) return;
  try {
    std::error_code reported_below;
    fs::create_directories(file_.parent_path(), reported_below);
    const std::string header = header_for(bytes);
    write_atomically(file_, std::array<std::string_view, 2>{header, bytes});
  } catch (const Error& error) {
    log::warning(text("a compiled region is not kept: ", error.what()));
  }
}

}  // namespace tenon
