#include "tenon/arrays.hpp"

#include <zlib.h>

#include <bit>
#include <cstring>
#include <optional>

#include "core/support/files.hpp"
#include "core/support/text.hpp"
#include "frontend/data/formats.hpp"

namespace tenon {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);

Bytes gunzip(const fs::path& file) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> stream(gzopen(file.c_str(), "rb"), gzclose);
  require(stream != nullptr, "cannot open it: ", std::string(std::strerror(errno)));
  constexpr int chunk = 1 << 20;
  const auto content = std::make_shared<std::string>();
  for (int got = chunk; got == chunk;) {
    const size_t size = content->size();
    // A string that grows holds its old bytes and twice as many new ones.
    require(std::ssize(*content) < max_tensor_bytes() / 3, "unpacked, it is too large for this machine's memory");
    content->resize(size + chunk);
    got = gzread(stream.get(), content->data() + size, chunk);
    int status = Z_OK;
    gzerror(stream.get(), &status);
    require(got >= 0 && status == Z_OK, "the gzip data is damaged or cut short");
    content->resize(size + got);
  }
  return {*content, content};
}

/// Two zero bytes, a type code, the rank, and then big-endian sizes and elements.
Tensor parse_idx(const Bytes& file) {
  static const std::map<int, DType> types = {{0x08, DType::uint8}, {0x09, DType::int8},    {0x0B, DType::int16},
                                             {0x0C, DType::int32}, {0x0D, DType::float32}, {0x0E, DType::float64}};
  const std::string_view bytes = file.view;
  require(bytes.size() >= 4 && bytes[0] == 0 && bytes[1] == 0 && types.contains(bytes[2]),
          "not an array file; expected .npy, .npz, .safetensors, .pb or IDX");
  const Tensor sizes = array_in(file.from(4), DType::uint32, {static_cast<uint8_t>(bytes[3])}, true);
  return array_in(file.from(4 + sizes.bytes()), types.at(bytes[2]), sizes.to_vector<int64_t>(), true);
}

std::string extension_of(const fs::path& file) { return lowercase(file.extension().string()); }

/// A file in any of the formats, which its first bytes tell apart where they can.
class ArrayFile {
 public:
  explicit ArrayFile(fs::path file) : file_(std::move(file)) {
    const MappedFile mapped(file_);
    bytes_ = {mapped.bytes, mapped.owner};
    within([&] { return file_.string(); }, [&] { open(); });
  }

  /// Nothing for a format that holds one array with no name.
  const std::optional<std::vector<std::string>>& names() const { return names_; }

  /// A file of one array gives it under any name.
  Tensor read(std::string name, const Tensor& like = {}) const {
    if (extension_of(file_) == ".pb") return read_pb(file_, like);
    if (names_ && names_->size() == 1) name = names_->front();
    if (names_ && std::ranges::count(*names_, name) == 0) {
      fail(file_.string(), " has no array '", name, "'", suggest(name, *names_));
    }
    return within([&] { return names_ ? text(file_.string(), ": array '", name, "'") : file_.string(); },
                  [&] {
                    if (names_) return npz_ ? npz_->read(name, like.dtype()) : parsed_.at(name);
                    return bytes_.view.starts_with("\x93") ? parse_npy(bytes_, like.dtype()) : parse_idx(bytes_);
                  });
  }

 private:
  void open() {
    if (extension_of(file_) == ".pb") return;
    require(!bytes_.view.empty(), "the file is empty");
    require(!bytes_.view.starts_with("version https://git-lfs"), "it is a Git LFS pointer; run `git lfs pull`");
    if (extension_of(file_) == ".safetensors") {
      parsed_ = parse_safetensors(bytes_).arrays;
      names_.emplace();
      for (const auto& [name, tensor] : parsed_) names_->push_back(name);
      return;
    }
    if (bytes_.view.starts_with("\x1f\x8b")) bytes_ = gunzip(file_);
    if (bytes_.view.starts_with("PK")) names_ = npz_.emplace(bytes_).names();
  }

  fs::path file_;
  Bytes bytes_;
  std::optional<NpzReader> npz_;
  Tensors parsed_;
  std::optional<std::vector<std::string>> names_;
};

Tensors flatten(const Tensors& values) {
  Tensors arrays;
  const auto add = [&](const std::string& name, const Tensor& array) {
    require(arrays.emplace(name, array).second, "two arrays would be named '", name, "'");
  };
  for (const auto& [name, value] : values) {
    if (value.is_sequence()) {
      for (size_t i = 0; i < value.items().size(); ++i) add(text(name, ".", i), value.items()[i]);
    } else if (!value.is_none()) {
      add(name, value);
    }
  }
  return arrays;
}

}  // namespace

Tensor array_in(const Bytes& data, DType dtype, const Shape& shape, bool big_endian) {
  const int64_t element = size_of(dtype);
  Dim bytes = element;
  for (const int64_t size : shape) {
    require(size >= 0, "its shape ", shape, " has a negative size");
    bytes = bytes * size;
  }
  require(bytes.raw() <= std::ssize(data.view), "it is cut short: ", dtype, shape, " takes ", bytes, " bytes, and ",
          data.view.size(), " are there");
  const bool swaps = big_endian && element > 1;
  if (!swaps && reinterpret_cast<uintptr_t>(data.view.data()) % element == 0) {
    return Tensor::wrap(dtype, shape, data.view.data(), data.owner);
  }
  Tensor copy(dtype, shape);
  std::copy_n(reinterpret_cast<const std::byte*>(data.view.data()), copy.bytes(), copy.raw());
  for (int64_t i = 0; swaps && i < copy.count(); ++i) {
    std::reverse(copy.raw() + i * element, copy.raw() + (i + 1) * element);
  }
  return copy;
}

Tensors read_arrays(const fs::path& file) {
  const ArrayFile content(file);
  require(content.names().has_value(), file.string(), " holds one array with no name; expected .npz or .safetensors");
  Tensors arrays;
  for (const std::string& name : *content.names()) arrays[name] = content.read(name);
  return arrays;
}

Tensors read_arrays(const std::vector<ArraySource>& sources, const std::vector<ValueInfo>& wanted,
                    std::vector<std::string>* names) {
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
      const auto input = std::ranges::find(wanted, name, &ValueInfo::name);
      if (input == wanted.end()) continue;
      require(!arrays.contains(name), "'", name, "' is given twice, the second time by ", source.file.string());
      arrays[name] = content.read(name, input->type);
    }
  }
  return arrays;
}

Tensor read_array(const fs::path& file) {
  const ArrayFile content(file);
  require(!content.names() || content.names()->size() == 1, file.string(), " does not hold exactly one array");
  return content.read("");
}

void write_arrays(const fs::path& file, const Tensors& arrays) {
  const Tensors flat = flatten(arrays);
  const std::string extension = extension_of(file);
  if (extension == ".npz") return write_npz(file, flat);
  if (extension == ".safetensors") return write_safetensors(file, {flat});
  require(extension == ".npy", "cannot write ", file.string(), ": expected a name in .npz, .npy or .safetensors");
  require(flat.size() == 1, file.string(), " can hold one array, and there are ", flat.size(), "; use .npz");
  const std::string header = npy_header(flat.begin()->second);
  const std::string_view parts[] = {header, bytes_of(flat.begin()->second)};
  write_atomically(file, parts);
}

}  // namespace tenon
