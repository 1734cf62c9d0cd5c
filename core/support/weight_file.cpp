#include "core/support/weight_file.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include <utility>
#include "tenon/sdk/error.hpp"
#include "tenon/support/log.hpp"

namespace tenon {
namespace {

constexpr size_t least_leased_bytes = size_t{1} << 20;
constexpr int most_leases = 128;      // each takes a descriptor, and a model may have a file for each weight
constexpr int lease_signal = SIGURG;  // goes to the watcher alone, and is harmless elsewhere

struct Mapping {
  /// Puts another file of the same size behind the same addresses.
  bool move_to(int file) const {
    struct stat status = {};
    return fstat(file, &status) == 0 && static_cast<size_t>(status.st_size) == bytes &&
           mmap(start, bytes, PROT_READ, MAP_PRIVATE | MAP_FIXED, file, 0) != MAP_FAILED;
  }

  void move_to_copy_of(int file) const {
    const int copy = memfd_create("weights", MFD_CLOEXEC);
    for (off_t done = 0; sendfile(copy, file, &done, bytes - done) > 0;) continue;
    if (!move_to(copy)) log::warning("a model's file is being written to, and there is no memory to keep its weights");
    close(copy);
  }

  void* start;
  size_t bytes;
  int leased = -1;  ///< a descriptor
};

class Mappings {
 public:
  /// Never destroyed, since weights may be freed at exit.
  static Mappings& all() {
    static Mappings* const mappings = [] {
      pthread_atfork([] { all().mutex_.lock(); }, [] { all().mutex_.unlock(); }, [] { all().restart_in_child(); });
      return new Mappings;
    }();
    return *mappings;
  }

  /// Returns whether it is leased.
  bool add(std::string_view bytes, const std::filesystem::path& file) {
    const std::lock_guard lock(mutex_);
    Mapping& mapping = by_start_[bytes.data()] = {const_cast<char*>(bytes.data()), bytes.size()};
    return bytes.size() >= least_leased_bytes && leases_ < most_leases && take_lease(mapping, file);
  }

  void remove(const char* start) {
    const std::lock_guard lock(mutex_);
    end_lease(by_start_.extract(start).mapped());
  }

  void release_pages(const char* start, size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto later = by_start_.upper_bound(start);
    if (later == by_start_.begin()) return;
    const auto& [first, mapping] = *std::prev(later);
    if (start >= first + mapping.bytes) return;
    // Reading a page maps its neighbours too, and it does no harm to release more.
    constexpr size_t reach = size_t{2} << 20;
    const size_t begin = static_cast<size_t>(start - first) / reach * reach;
    const size_t end = std::min(static_cast<size_t>(start - first) + bytes + reach, mapping.bytes);
    madvise(static_cast<char*>(mapping.start) + begin, end - begin, MADV_DONTNEED);
  }

 private:
  bool take_lease(Mapping& mapping, const std::filesystem::path& file) {
    const f_owner_ex owner = {F_OWNER_TID, watcher()};
    const int opened = open(file.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (owner.pid == 0 || fcntl(opened, F_SETSIG, lease_signal) != 0 || fcntl(opened, F_SETOWN_EX, &owner) != 0 ||
        fcntl(opened, F_SETLEASE, F_RDLCK) != 0 || !mapping.move_to(opened)) {
      close(opened);
      return false;
    }
    mapping.leased = opened;
    ++leases_;
    return true;
  }

  void end_lease(Mapping& mapping) {
    if (mapping.leased < 0) return;
    fcntl(mapping.leased, F_SETLEASE, F_UNLCK);
    close(std::exchange(mapping.leased, -1));
    --leases_;
  }

  /// The thread's id, or 0 if the system allows no more threads.
  pid_t watcher() {
    if (watcher_ != 0) return watcher_;
    std::promise<pid_t> started;
    std::future<pid_t> id = started.get_future();
    try {
      std::thread(&Mappings::watch, this, std::move(started)).detach();
    } catch (const std::system_error&) {
      return 0;
    }
    return watcher_ = id.get();
  }

  [[noreturn]] void watch(std::promise<pid_t> started) {
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    sigemptyset(&signals);
    sigaddset(&signals, lease_signal);
    started.set_value(gettid());
    while (true) {
      sigwaitinfo(&signals, nullptr);
      const std::lock_guard lock(mutex_);
      for (auto& [start, mapping] : by_start_) {
        if (mapping.leased < 0 || fcntl(mapping.leased, F_GETLEASE) == F_RDLCK) continue;
        mapping.move_to_copy_of(mapping.leased);
        end_lease(mapping);
      }
    }
  }

  /// The leases and the watcher stay the parent's.
  void restart_in_child() {
    watcher_ = 0;
    leases_ = 0;
    for (auto& [start, mapping] : by_start_) {
      const int inherited = std::exchange(mapping.leased, -1);
      if (inherited < 0) continue;
      if (!take_lease(mapping, text("/proc/self/fd/", inherited))) mapping.move_to_copy_of(inherited);
      close(inherited);
    }
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::map<const char*, Mapping> by_start_;
  int leases_ = 0;
  pid_t watcher_ = 0;
};

}  // namespace

WeightFile::WeightFile(const std::filesystem::path& file) : MappedFile(file) {
  if (bytes.empty()) return;
  owner = std::shared_ptr<const char>(bytes.data(), [mapped = owner](const char* start) mutable {
    Mappings::all().remove(start);
    mapped.reset();
  });
  lasts = Mappings::all().add(bytes, file);
}

void release_pages(const void* start, size_t bytes) {
  Mappings::all().release_pages(static_cast<const char*>(start), bytes);
}

}  // namespace tenon
