// NumPy's formats, as numpy.lib.format describes them.
#include <zip.h>

#include <charconv>
#include <cstring>
#include <utility>

#include "frontend/data/formats.hpp"

namespace tenon {
namespace {

constexpr std::string_view magic = "\x93NUMPY";
constexpr size_t header_alignment = 64;

constexpr std::pair<std::string_view, DType> type_codes[] = {
    {"b1", DType::boolean}, {"i1", DType::int8},    {"i2", DType::int16},   {"i4", DType::int32},
    {"i8", DType::int64},   {"u1", DType::uint8},   {"u2", DType::uint16},  {"u4", DType::uint32},
    {"u8", DType::uint64},  {"f2", DType::float16}, {"f4", DType::float32}, {"f8", DType::float64}};

std::string_view skip(std::string_view rest, std::string_view characters) {
  return rest.substr(std::min(rest.find_first_not_of(characters), rest.size()));
}

/// The header, a Python dict, from the value of `key` on.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t at = header.find(key);
  require(at != std::string_view::npos, "the .npy header is damaged: it has no '", key, "'");
  return skip(header.substr(at + key.size()), "'\": ");
}

/// The 5 of "<U5" or "|S5", and 0 for any other type.
int64_t string_width(std::string_view descr) {
  const std::string_view code = skip(descr, "<>|=");
  int64_t width = 0;
  if (code.starts_with('U') || code.starts_with('S')) std::from_chars(code.begin() + 1, code.end(), width);
  return std::max<int64_t>(width, 0);
}

DType parse_type(std::string_view descr, DType expected) {
  require(!descr.starts_with('['), "its element type is a record; expected numbers");
  const std::string_view code = skip(descr, "<>|=");
  if (string_width(descr) > 0) return code.starts_with('U') ? DType::uint32 : DType::uint8;
  for (const auto& [known, dtype] : type_codes) {
    if (code == known) return dtype;
  }
  const bool is_raw = code == text("V", size_of(expected)) || (code == "f1" && expected == DType::float8e5m2);
  if (is_raw && expected >= DType::bfloat16) return expected;
  require(!code.starts_with('O'), "its element type is 'object', which needs pickle; expected numbers, or dtype=str");
  fail("its element type '", descr, "' is not supported; expected integers, floats, bools or strings");
}

Shape parse_shape(std::string_view rest) {
  require(rest.starts_with('('), "the .npy header is damaged: its shape is no tuple");
  Shape shape;
  // Python 2 wrote sizes as 3L.
  for (rest = skip(rest, "( "); !rest.starts_with(')'); rest = skip(rest, "L, ")) {
    int64_t size = 0;
    const auto [end, error] = std::from_chars(rest.begin(), rest.end(), size);
    require(error == std::errc(), "the .npy header is damaged: its shape holds no valid size");
    shape.push_back(size);
    rest.remove_prefix(end - rest.begin());
  }
  return shape;
}

/// libzip's account of a failure.
struct ZipError : zip_error_t {
  ZipError() { zip_error_init(this); }
  ~ZipError() { zip_error_fini(this); }
  std::string message() { return zip_error_strerror(this); }
};

}  // namespace

StoredArray parse_npy_header(std::string_view bytes, DType expected) {
  require(bytes.size() >= 12 && bytes.starts_with(magic), "not an .npy array, or cut short");
  const int version = bytes[6];
  require(version >= 1 && version <= 3, "the .npy format version is ", version, "; expected 1 to 3");
  const size_t start = version == 1 ? 10 : 12;
  size_t length = 0;
  std::memcpy(&length, &bytes[8], start - 8);
  require(length <= bytes.size() - start, "the .npy header is cut short, or too long");
  const std::string_view header = bytes.substr(start, length);

  std::string_view descr = value_of(header, "descr");
  descr = descr.substr(0, descr.find_first_of("'\""));
  return {start + length,
          parse_type(descr, expected),
          parse_shape(value_of(header, "shape")),
          descr.starts_with('>'),
          value_of(header, "fortran_order").starts_with("True"),
          string_width(descr)};
}

std::pair<std::string, Tensor> npy_parts(const Tensor& tensor) {
  const bool has_strings = tensor.dtype() == DType::string;
  const Tensor elements = has_strings ? to_fixed_width(tensor) : tensor;
  std::string descr = has_strings ? text("<U", elements.shape()[-1]) : text("|V", size_of(tensor.dtype()));
  for (const auto& [code, dtype] : type_codes) {
    if (dtype == tensor.dtype()) descr = text(size_of(dtype) == 1 ? "|" : "<", code);
  }
  std::string dict = text("{'descr': '", descr, "', 'fortran_order': False, 'shape': (", join(tensor.shape()),
                          tensor.rank() == 1 ? "," : "", "), }");
  const size_t length = round_up(10 + dict.size() + 1, header_alignment) - 10;
  dict.resize(length - 1, ' ');
  const char version_and_length[] = {1, 0, static_cast<char>(length & 0xff), static_cast<char>(length >> 8)};
  return {text(magic, std::string_view(version_and_length, 4), dict, "\n"), elements};
}

NpzReader::NpzReader(Bytes file) : file_(std::move(file)) {
  ZipError error;
  zip_source_t* source = zip_source_buffer_create(file_.view.data(), file_.view.size(), 0, &error);
  zip_t* archive = source != nullptr ? zip_open_from_source(source, ZIP_RDONLY, &error) : nullptr;
  if (archive == nullptr) {
    zip_source_free(source);
    fail("the .npz archive is damaged or cut short: ", error.message());
  }
  archive_.reset(archive, zip_discard);
  for (int64_t i = 0; i < zip_get_num_entries(archive, 0); ++i) {
    const char* entry = zip_get_name(archive, i, 0);
    const std::string_view name = entry != nullptr ? entry : "";
    if (name.ends_with(".npy")) entries_[std::string(name.substr(0, name.size() - 4))] = i;
  }
}

std::vector<std::string> NpzReader::names() const {
  std::vector<std::string> names;
  for (const auto& [name, index] : entries_) names.push_back(name);
  return names;
}

Tensor NpzReader::read(const std::string& name, DType expected) const {
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> entry(zip_fopen_index(archive_.get(), entries_.at(name), 0),
                                                                zip_fclose);
  if (!entry) fail("the .npz archive is damaged: ", zip_strerror(archive_.get()));
  const auto inflate = [&](char* to, size_t bytes) {
    const int64_t length = zip_fread(entry.get(), to, bytes);
    if (length < 0) fail("the .npz archive is damaged: ", zip_file_strerror(entry.get()));
    return static_cast<size_t>(length);
  };
  return inflate_array(inflate, expected);
}

void write_npz(const std::filesystem::path& file, const Tensors& arrays) {
  require(!arrays.empty(), "cannot write ", file.string(), ": there are no arrays");
  int code = 0;
  std::unique_ptr<zip_t, void (*)(zip_t*)> archive(zip_open(file.c_str(), ZIP_CREATE | ZIP_TRUNCATE, &code),
                                                   zip_discard);
  if (!archive) {
    ZipError error;
    zip_error_init_with_code(&error, code);
    fail("cannot write ", file.string(), ": ", error.message());
  }
  const auto check = [&](bool ok) {
    if (!ok) fail("cannot write ", file.string(), ": ", std::string(zip_strerror(archive.get())));
  };
  std::vector<std::pair<std::string, Tensor>> kept;
  kept.reserve(arrays.size());
  for (const auto& [name, array] : arrays) {
    auto& [header, tensor] = kept.emplace_back(npy_parts(array));
    const zip_buffer_fragment_t parts[] = {{reinterpret_cast<uint8_t*>(header.data()), header.size()},
                                           {reinterpret_cast<uint8_t*>(tensor.raw()), tensor.bytes()}};
    zip_source_t* source = zip_source_buffer_fragment(archive.get(), parts, tensor.count() == 0 ? 1 : 2, 0);
    check(source != nullptr);
    const int64_t index = zip_file_add(archive.get(), (name + ".npy").c_str(), source, ZIP_FL_ENC_GUESS);
    if (index < 0) zip_source_free(source);
    check(index >= 0 && zip_set_file_compression(archive.get(), index, ZIP_CM_STORE, 0) == 0);
  }
  // This writes a temporary file and renames it, and on success frees the archive.
  check(zip_close(archive.get()) == 0);
  static_cast<void>(archive.release());
}

}  // namespace tenon
