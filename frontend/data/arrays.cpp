#include "tenon/arrays.hpp"

#include <zlib.h>

#include <cstring>
#include <optional>

#include "frontend/data/formats.hpp"
#include "frontend/data/watched_file.hpp"
#include "tenon/support/files.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

namespace fs = std::filesystem;

Tensor gunzip_array(const fs::path& file, DType expected) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> stream(gzopen(file.c_str(), "rb"), gzclose);
  require(stream != nullptr, "cannot open it: ", std::string(std::strerror(errno)));
  const auto inflate = [&](char* to, size_t bytes) {
    const size_t length = gzfread(to, 1, bytes, stream.get());
    int status = Z_OK;
    gzerror(stream.get(), &status);
    require(status == Z_OK, "the gzip data is damaged or cut short");
    return length;
  };
  return inflate_array(inflate, expected);
}

std::string extension_of(const fs::path& file) { return lowercase(file.extension().string()); }

/// A file in any of the formats, which its first bytes tell apart where they can.
class ArrayFile {
 public:
  explicit ArrayFile(fs::path file) : file_(std::move(file)), bytes_(map_watched(file_)) {
    read_unchanged(bytes_.owner, [&] { within([&] { return file_.string(); }, [&] { open(); }); });
  }

  /// Sorted. Nothing for a format that holds one array with no name.
  const std::optional<std::vector<std::string>>& names() const { return names_; }

  /// A file of one array gives it under any name.
  Tensor read(std::string name, const Tensor& like = {}) const {
    if (extension_of(file_) == ".pb") return read_pb(file_, like);
    if (names_ && names_->size() == 1) name = names_->front();
    if (names_ && !std::ranges::binary_search(*names_, name)) {
      fail(file_.string(), " has no array '", name, "'", suggest(name, *names_));
    }
    const auto place = [&] { return names_ ? text(file_.string(), ": array '", name, "'") : file_.string(); };
    Tensor array;
    read_unchanged(bytes_.owner, [&] { array = within(place, [&] { return decode(name, like.dtype()); }); });
    return array;
  }

 private:
  void open() {
    if (extension_of(file_) == ".pb") return;
    require(!bytes_.view.empty(), "the file is empty");
    require(!bytes_.view.starts_with("version https://git-lfs"), "it is a Git LFS pointer; run `git lfs pull`");
    if (extension_of(file_) == ".safetensors") {
      parsed_ = parse_safetensors(bytes_);
      names_.emplace();
      for (const auto& [name, tensor] : parsed_.arrays) names_->push_back(name);
      for (const auto& [name, trait] : parsed_.unsupported) names_->push_back(name);
      std::ranges::sort(*names_);
      return;
    }
    if (bytes_.view.starts_with("PK")) names_ = npz_.emplace(bytes_).names();
  }

  Tensor decode(const std::string& name, DType expected) const {
    if (npz_) return npz_->read(name, expected);
    if (parsed_.unsupported.contains(name)) fail(parsed_.unsupported.at(name), " is not supported");
    if (names_) return parsed_.arrays.at(name);
    if (bytes_.view.starts_with("\x1f\x8b")) return gunzip_array(file_, expected);
    return array_in(bytes_, parse_header(bytes_.view, expected));
  }

  fs::path file_;
  Bytes bytes_;
  std::optional<NpzReader> npz_;
  Safetensors parsed_;
  std::optional<std::vector<std::string>> names_;
};

Tensors flatten(const Tensors& values) {
  Tensors arrays;
  const auto add = [&](const std::string& name, const Tensor& array) {
    require(arrays.emplace(name, array).second, "two arrays would be named '", name, "'");
  };
  for (const auto& [name, value] : values) {
    if (value.is_maps()) {
      add(name, value.values());
      add(name + ".keys", value.keys());
    } else if (value.is_sequence()) {
      for (size_t i = 0; i < value.items().size(); ++i) add(text(name, ".", i), value.items()[i]);
    } else if (!value.is_none()) {
      add(name, value);
    }
  }
  return arrays;
}

}  // namespace

Tensors read_arrays(const fs::path& file) {
  const ArrayFile content(file);
  require(content.names().has_value(), file.string(), " holds one array with no name; expected .npz or .safetensors");
  Tensors arrays;
  for (const std::string& name : *content.names()) arrays[name] = content.read(name);
  return arrays;
}

Tensors read_arrays(const std::vector<ArraySource>& sources, const std::vector<ValueInfo>& wanted,
                    std::vector<std::string>* names) {
  std::map<std::string_view, const Tensor*> types;
  for (const ValueInfo& input : wanted) types.emplace(input.name, &input.type);
  Tensors arrays;
  for (const ArraySource& source : sources) {
    const ArrayFile content(source.file);
    std::vector<std::string> offered = {source.name};
    if (source.name.empty()) {
      require(content.names() || wanted.size() == 1, source.file.string(),
              " holds one array with no name; say which input it is for");
      offered = content.names() ? *content.names() : std::vector{wanted[0].name};
    }
    for (const std::string& name : offered) {
      if (names != nullptr) names->push_back(name);
      if (!types.contains(name)) continue;
      require(!arrays.contains(name), "'", name, "' is given twice, the second time by ", source.file.string());
      arrays[name] = content.read(name, *types[name]);
    }
  }
  return arrays;
}

void write_arrays(const fs::path& file, const Tensors& arrays) {
  const Tensors flat = flatten(arrays);
  const std::string extension = extension_of(file);
  if (extension == ".npz") return write_npz(file, flat);
  if (extension == ".safetensors") return write_safetensors(file, {flat});
  require(extension == ".npy", "cannot write ", file.string(), ": expected a name in .npz, .npy or .safetensors");
  require(flat.size() == 1, file.string(), " can hold one array, and there are ", flat.size(), "; use .npz");
  const auto [header, elements] = npy_parts(flat.begin()->second);
  const std::string_view parts[] = {header, bytes_of(elements)};
  write_atomically(file, parts);
}

}  // namespace tenon
