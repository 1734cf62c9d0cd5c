#include "frontend/train/run_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cinttypes>
#include <cstring>
#include <utility>

#include "frontend/train/checkpoint.hpp"
#include "tenon/setting.hpp"
#include "tenon/support/log.hpp"

namespace tenon {
namespace {

namespace fs = std::filesystem;

/// The checkpoints go first, so that a run which is only half moved is never resumed.
constexpr const char* run_files[] = {"checkpoints",    "model.onnx",  "model.onnx.data", "best.onnx",
                                     "best.onnx.data", "report.html", "metrics.jsonl"};

std::string checkpoint_name(int64_t step) { return text("step-", step, ".safetensors"); }

void require_written(bool ok, const fs::path& file) {
  if (!ok) fail("cannot write ", file.string(), ": ", std::string(std::strerror(errno)));
}

fs::path made_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "cannot make the folder ", folder.string(), ": ", error.message());
  return folder;
}

/// Those that write_atomically() leaves when it is killed.
void remove_partial_files(const fs::path& folder) {
  std::error_code no_folder;
  for (const fs::path& file : fs::directory_iterator(folder, no_folder)) {
    const std::string name = file.stem().stem();
    const bool is_ours = name.starts_with("step-") || std::ranges::count(run_files, name) > 0;
    if (is_ours && file.extension() == ".partial") fs::remove(file);
  }
}

}  // namespace

RunFolder::Descriptor::Descriptor(const fs::path& file, int flags)
    : number(::open(file.c_str(), flags | O_CLOEXEC, 0666)) {
  require_written(number >= 0, file);
}

RunFolder::Descriptor::~Descriptor() { ::close(number); }

RunFolder::RunFolder(fs::path folder) : folder_(std::move(folder)), lock_(made_folder(folder_), O_RDONLY) {
  // Some network file systems have no locks; those go without.
  const bool taken = ::flock(lock_.number, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  require(!taken, "another run is writing to ", folder_.string(), "; wait for it, or set another output");
  for (const fs::path& place : {folder_, folder_ / "checkpoints"}) remove_partial_files(place);
}

std::map<int64_t, fs::path, std::greater<>> RunFolder::checkpoints() const {
  std::map<int64_t, fs::path, std::greater<>> found;
  std::error_code no_folder;
  for (const fs::path& file : fs::directory_iterator(folder_ / "checkpoints", no_folder)) {
    int64_t step = 0;
    const std::string name = file.filename();
    if (std::sscanf(name.c_str(), "step-%" SCNd64, &step) == 1 && name == checkpoint_name(step)) found[step] = file;
  }
  return found;
}

std::optional<Safetensors> RunFolder::newest_checkpoint() const {
  for (const auto& [step, file] : checkpoints()) {
    try {
      return read_checkpoint(file);
    } catch (const DamagedCheckpoint& error) {
      log::warning(error.what());
      fs::rename(file, file.string() + ".damaged");
    }
  }
  return std::nullopt;
}

void RunFolder::start(bool restart) {
  const auto is_there = [&](const char* name) { return fs::exists(folder_ / name); };
  const bool has_checkpoints = is_there("checkpoints") && !fs::is_empty(folder_ / "checkpoints");
  const bool has_results = has_checkpoints || fs::exists(model()) || fs::exists(best_model());
  if (restart ? has_results : std::ranges::any_of(run_files, is_there)) {
    fs::path aside;
    for (int n = 1; aside.empty() || fs::exists(aside); ++n) aside = text(fs::canonical(folder_).string(), ".", n);
    made_folder(aside);
    for (const char* name : run_files) {
      if (is_there(name)) fs::rename(folder_ / name, aside / name);
    }
    log::info(text("moved the earlier run to ", aside.string()));
  }
  open_log(0);
}

void RunFolder::resume(const Safetensors& checkpoint) {
  require(checkpoint.metadata.contains("logged_bytes"), "cannot resume: the checkpoint lacks logged_bytes");
  const int64_t length = Setting(checkpoint.metadata.at("logged_bytes")).as_integer();
  const bool has_all = length >= 0 && fs::exists(metrics()) && std::cmp_greater_equal(fs::file_size(metrics()), length);
  if (!has_all) log::warning(text(metrics().string(), " lacks lines that were logged, and starts afresh"));
  open_log(has_all ? length : 0);
}

void RunFolder::open_log(int64_t length) {
  log_.emplace(metrics(), O_WRONLY | O_CREAT | O_APPEND);
  require_written(::ftruncate(log_->number, length) == 0, metrics());
  logged_bytes_ = length;
}

void RunFolder::log(const std::string& line) {
  const std::string bytes = line + "\n";
  for (std::string_view rest = bytes; !rest.empty();) {
    const ssize_t written = ::write(log_->number, rest.data(), rest.size());
    require_written(written >= 0 || errno == EINTR, metrics());
    rest.remove_prefix(std::max<ssize_t>(written, 0));
  }
  logged_bytes_ += std::ssize(bytes);
}

void RunFolder::add_checkpoint(int64_t step, Safetensors content, int64_t keep) {
  require_written(::fdatasync(log_->number) == 0, metrics());
  content.metadata["logged_bytes"] = to_text(logged_bytes_);
  write_checkpoint(made_folder(folder_ / "checkpoints") / checkpoint_name(step), std::move(content));
  for (const auto& [older, file] : checkpoints()) {
    if (keep-- <= 0) fs::remove(file);
  }
}

}  // namespace tenon
