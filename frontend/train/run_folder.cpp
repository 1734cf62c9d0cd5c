#include "frontend/train/run_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "frontend/train/checkpoint.hpp"
#include "tenon/setting.hpp"
#include "tenon/support/log.hpp"

namespace tenon {
namespace {

namespace fs = std::filesystem;

void require_written(bool ok, const fs::path& file) {
  if (!ok) fail("cannot write ", file.string(), ": ", std::string(std::strerror(errno)));
}

fs::path made_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "cannot make the folder ", folder.string(), ": ", error.message());
  return folder;
}

/// The output folder, or its checkpoints, may be on a file system of their own.
void move_file(const fs::path& from, const fs::path& to) {
  made_folder(to.parent_path());
  std::error_code error;
  fs::rename(from, to, error);
  if (!error) return;
  fs::copy_file(from, to);
  fs::remove(from);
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
  files_of_run(folder_);  // refuses the folder before anything in it changes
  remove_partial_files(folder_);
}

std::optional<Safetensors> RunFolder::newest_checkpoint() const {
  const auto found = list_checkpoints(folder_);
  for (auto newest = found.rbegin(); newest != found.rend(); ++newest) {
    const fs::path& file = newest->second;
    try {
      return read_checkpoint(file);
    } catch (const DamagedCheckpoint& error) {
      log::warning(error.what());
      fs::rename(file, run_file::damaged(file));
    }
  }
  return std::nullopt;
}

void RunFolder::start(bool restart) {
  const std::vector<fs::path> earlier = files_of_run(folder_);
  const auto is_result = [](const fs::path& name) {
    return name != run_file::metrics && name != run_file::report && name != run_file::learned &&
           name != run_file::events;
  };
  if (restart ? std::ranges::any_of(earlier, is_result) : !earlier.empty()) {
    fs::path aside;
    for (int n = 1; aside.empty() || fs::exists(aside); ++n) aside = text(fs::canonical(folder_).string(), ".", n);
    // In this order, a run that is only half moved either resumes from its newest checkpoint, or not at all.
    for (const fs::path& name : earlier) move_file(folder_ / name, aside / name);
    log::info(text("moved the earlier run to ", aside.string()));
  }
  fs::remove(learned());
  fs::remove(events());
  open_log(0);
}

void RunFolder::resume(const Safetensors& checkpoint) {
  const int64_t length =
      within([] { return "cannot resume"; }, [&] { return saved(checkpoint, "logged_bytes"); }).as_integer();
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

void RunFolder::add_checkpoint(int64_t step, Safetensors content) {
  require_written(::fdatasync(log_->number) == 0, metrics());
  content.metadata["logged_bytes"] = to_text(logged_bytes_);
  made_folder(folder_ / run_file::checkpoints);
  write_checkpoint(folder_ / run_file::checkpoint(step), std::move(content));
}

void RunFolder::keep_checkpoints(int64_t count) const {
  auto found = list_checkpoints(folder_);
  for (; std::ssize(found) > count; found.erase(found.begin())) fs::remove(found.begin()->second);
}

}  // namespace tenon
