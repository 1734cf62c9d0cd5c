#include "frontend/data/watched_file.hpp"

#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <utility>

#include "tenon/support/files.hpp"

namespace tenon {
namespace {

struct stat status_of(const std::filesystem::path& file) {
  struct stat status = {};
  ::stat(file.c_str(), &status);
  return status;
}

class WatchedFile {
 public:
  explicit WatchedFile(const std::filesystem::path& file) : status_(status_of(file)), mapped_(file) {
    path_ = std::filesystem::absolute(file);
  }

  std::string_view bytes() const { return mapped_.bytes; }

  /// After a fault at `address`, puts zeros in the file's place, so that the reader can go on to the check.
  bool absorb_fault(const void* address) {
    if (std::less()(address, bytes().begin()) || !std::less<const void*>()(address, bytes().end())) return false;
    faulted_ = true;
    void* start = const_cast<char*>(bytes().data());
    return ::mmap(start, bytes().size(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
  }

  void require_unchanged() const {
    const auto identity = [](const struct stat& of) { return std::pair(of.st_dev, of.st_ino); };
    const auto version = [](const struct stat& of) { return std::tuple(of.st_size, of.st_mtime, of.st_mtim.tv_nsec); };
    const struct stat now = status_of(path_);
    if (identity(now) == identity(status_) && version(now) != version(status_)) {
      fail(path_.string(), " was changed while it was in use; write new data under another name, and rename it");
    }
    if (faulted_) fail(path_.string(), " can no longer be read: it has shrunk, or its disk has failed");
  }

 private:
  struct stat status_;  ///< from before the mapping, so that no change falls between them
  MappedFile mapped_;
  std::filesystem::path path_;
  std::atomic<bool> faulted_ = false;
};

/// The deleter of an owner, by which std::get_deleter tells it from those of other memory.
struct Unwatch {
  void operator()(const void* /*owned*/) const { delete file; }
  WatchedFile* file;
};

thread_local WatchedFile* being_read = nullptr;
struct sigaction earlier_bus_action;

/// Reading a mapping past the end of its file raises SIGBUS. Any other cause is left to the program's own action.
void on_bus_error(int number, siginfo_t* cause, void* /*context*/) {
  const bool is_fault = cause->si_code > 0;
  if (is_fault && being_read != nullptr && being_read->absorb_fault(cause->si_addr)) return;
  ::sigaction(number, &earlier_bus_action, nullptr);
  if (!is_fault) std::raise(number);  // a fault comes again by itself
}

void catch_bus_errors() {
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  ::sigaction(SIGBUS, &action, &earlier_bus_action);
}

}  // namespace

Bytes map_watched(const std::filesystem::path& file) {
  static std::once_flag caught;
  std::call_once(caught, catch_bus_errors);
  auto* const watched = new WatchedFile(file);
  return {watched->bytes(), std::shared_ptr<const void>(watched, Unwatch{watched})};
}

bool is_watched(const std::shared_ptr<const void>& owner) { return std::get_deleter<Unwatch>(owner) != nullptr; }

void read_unchanged(const std::shared_ptr<const void>& owner, const std::function<void()>& read) {
  if (!is_watched(owner)) return read();
  WatchedFile* const file = std::get_deleter<Unwatch>(owner)->file;
  WatchedFile* const outer = std::exchange(being_read, file);
  std::exception_ptr failure;
  try {
    read();
  } catch (...) {
    failure = std::current_exception();
  }
  being_read = outer;
  // A change explains whatever else went wrong.
  file->require_unchanged();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tenon
