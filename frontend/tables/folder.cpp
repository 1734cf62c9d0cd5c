// A folder with a subfolder of files per class, as a table with the columns `file` and `class`.
#include <algorithm>
#include <set>

#include "frontend/data/samples.hpp"
#include "frontend/tables/cells.hpp"
#include "tenon/support/log.hpp"

namespace tenon::tables {
namespace {

/// Links may lead in a circle.
constexpr int max_folder_depth = 16;

/// What file managers and archivers leave behind.
bool is_litter(const std::string& name) {
  return name.starts_with('.') || name == "__MACOSX" || name == "@eaDir" || name == "Thumbs.db" ||
         name == "desktop.ini";
}

/// Formats that cannot be decoded count too, so that they are refused and not passed over.
bool is_media(const fs::path& file) {
  static const std::set<std::string> extensions = {".jpg",  ".jpeg", ".jfif", ".png",  ".bmp", ".gif",  ".tif",
                                                   ".tiff", ".webp", ".heic", ".avif", ".wav", ".flac", ".mp3",
                                                   ".ogg",  ".opus", ".m4a",  ".aif",  ".aiff"};
  return extensions.contains(lowercase(file.extension().string()));
}

class FolderShard : public Shard {
 public:
  FolderShard(const fs::path& folder, Strings wanted) : Shard(folder, std::move(wanted)) {
    for (const std::string& column : columns) {
      const std::string key = column_key(column);
      require(key == "file" || key == "class", folder.string(), ": there is no column '", column,
              "'; a folder has the columns 'file' and 'class'");
      is_class_.push_back(key == "class");
    }
  }

  void index(const Visit& visit) override {
    try {
      list();
    } catch (const fs::filesystem_error& error) {
      fail("cannot list ", path.string(), ": ", error.code().message());
    }
    for (int64_t i = 0; i < rows(); ++i) visit(row(i));
  }

  int64_t rows() const override { return std::ssize(files_); }

  Row row(int64_t index) const override {
    const std::string& file = files_[index];
    const size_t slash = file.find('/');
    Row found{this, index};
    for (const bool is_class : is_class_) {
      if (is_class && slash == std::string::npos) fail((path / file).string(), " is in no class's subfolder");
      found.cells.push_back(is_class ? file.substr(0, slash) : file);
    }
    return found;
  }

  std::string label(int64_t index) const override { return files_[index]; }
  bool is_folder() const override { return true; }

  std::string checksum() const override {
    const std::string names = join(files_, "\n");
    return checksum_of(Tensor::wrap(DType::uint8, {std::ssize(names)}, names.data()));
  }

 private:
  void list() {
    Strings others;
    const size_t prefix = (path / "").native().size();
    for (fs::recursive_directory_iterator entry(path, fs::directory_options::follow_directory_symlink), end;
         entry != end; ++entry) {
      require(entry.depth() < max_folder_depth, entry->path().string(), " is more than ", max_folder_depth,
              " folders deep");
      if (is_litter(entry->path().filename())) {
        entry.disable_recursion_pending();
      } else if (!entry->is_directory() && is_media(entry->path())) {
        require(entry->is_regular_file(), entry->path().string(), " is no regular file, or links to none");
        files_.push_back(entry->path().native().substr(prefix));
      } else if (!entry->is_directory() && entry.depth() > 0) {
        others.push_back(entry->path());
      }
    }
    std::ranges::sort(files_);
    if (others.empty()) return;
    log::warning(text("files that are neither images nor sounds are left out: ", std::ranges::min(others),
                      others.size() > 1 ? text(" and ", others.size() - 1, " more") : ""));
  }

  std::vector<bool> is_class_;
  Strings files_;  ///< relative to the folder
};

}  // namespace

std::unique_ptr<Shard> open_folder(const fs::path& folder, const Strings& columns) {
  return std::make_unique<FolderShard>(folder, columns);
}

}  // namespace tenon::tables
