#include "core/tensor/memory.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <system_error>
#include <utility>

#include "core/support/limits.hpp"
#include "core/support/sanitizer.hpp"
#include "tenon/tensor.hpp"

namespace tenon {
namespace {

/// malloc gives a few such blocks back to the system whenever they are freed.
constexpr size_t large_bytes = size_t{32} << 10;
constexpr size_t huge_page_bytes = size_t{2} << 20;
constexpr size_t most_spare_bytes = size_t{512} << 20;
/// Beside those of the commonest size, of which a decoder returns two a layer.
constexpr size_t most_spare_blocks = 32;

class SpareBlocks {
 public:
  /// Held over a fork, so that the child finds the list whole.
  std::mutex& mutex() { return mutex_; }

  void* take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(blocks_.begin(), blocks_.end(), [&](Block block) { return block.bytes == bytes; });
    if (found == blocks_.end()) return nullptr;
    void* start = found->start;
    remove(found);
    return start;
  }

  void give(void* start, size_t bytes) {
    {
      const std::lock_guard lock(mutex_);
      blocks_.push_front({start, bytes});
      bytes_ += bytes;
      ++counts_[bytes];
    }
    trim(std::min(most_spare_bytes, static_cast<size_t>(max_tensor_bytes()) / 8));
  }

  /// Unmaps the oldest.
  void trim(size_t limit) {
    const std::lock_guard lock(mutex_);
    size_t alike = 0;
    for (const auto& [bytes, count] : counts_) alike = std::max(alike, count);
    while (bytes_ > limit || blocks_.size() > most_spare_blocks + alike) {
      munmap(blocks_.back().start, blocks_.back().bytes);
      remove(blocks_.end() - 1);
    }
  }

 private:
  struct Block {
    void* start;
    size_t bytes;
  };

  void remove(const std::deque<Block>::iterator& block) {
    bytes_ -= block->bytes;
    if (--counts_[block->bytes] == 0) counts_.erase(block->bytes);
    blocks_.erase(block);
  }

  std::mutex mutex_;
  std::deque<Block> blocks_;
  std::map<size_t, size_t> counts_;  // by size
  size_t bytes_ = 0;
};

// Never destroyed, since tensors may be freed at exit.
SpareBlocks& spare() {
  static auto* const blocks = [] {
    const auto unlock = [] { spare().mutex().unlock(); };
    pthread_atfork([] { spare().mutex().lock(); }, unlock, unlock);
    return new SpareBlocks;
  }();
  return *blocks;
}

[[noreturn]] void out_of_memory(size_t bytes) { fail("out of memory: cannot allocate ", bytes, " bytes"); }

/// Huge pages need an aligned address, so this maps more and cuts the ends off.
void* map_block(size_t bytes) {
  const size_t slack = bytes >= huge_page_bytes ? huge_page_bytes : 0;
  void* mapped = mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) out_of_memory(bytes);
  if (slack == 0) return mapped;
  const size_t before = -reinterpret_cast<uintptr_t>(mapped) % huge_page_bytes;
  std::byte* start = static_cast<std::byte*>(mapped) + before;
  if (before > 0) munmap(mapped, before);
  munmap(start + bytes, slack - before);
  madvise(start, bytes, MADV_HUGEPAGE);
  return start;
}

thread_local size_t least_mapped_bytes = MappingScope::never;

/// The file's space is taken now, because a full disk would later end the process with a signal.
std::shared_ptr<void> map_new_file(size_t bytes) {
  const char* chosen = std::getenv("TMPDIR");
  const std::string folder = chosen != nullptr && *chosen != 0 ? chosen : "/var/tmp";  // /tmp is often in memory
  std::string name = folder + "/tenon-XXXXXX";
  const int file = mkostemp(name.data(), O_CLOEXEC);
  int error = file < 0 || unlink(name.c_str()) != 0 ? errno : posix_fallocate(file, 0, static_cast<off_t>(bytes));
  void* start = error == 0 ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : nullptr;
  if (start == MAP_FAILED) error = errno;
  if (file >= 0) close(file);
  require(error == 0, "memory_limit: cannot keep ", bytes, " more bytes in '", folder,
          "': ", std::generic_category().message(error), "; set TMPDIR to a folder with room");
  return {start, [bytes](void* block) { munmap(block, bytes); }};
}

}  // namespace

MappingScope::MappingScope(size_t least_bytes) : outer_(std::exchange(least_mapped_bytes, least_bytes)) {}
MappingScope::~MappingScope() { least_mapped_bytes = outer_; }

void prefetch_pages(const void* start, size_t bytes) {
  constexpr size_t piece = size_t{1} << 20;  // the system cuts a longer request short
  const size_t before = reinterpret_cast<uintptr_t>(start) % sysconf(_SC_PAGESIZE);
  std::byte* first = static_cast<std::byte*>(const_cast<void*>(start)) - before;
  for (size_t done = 0; done < before + bytes; done += piece) {
    madvise(first + done, std::min(piece, before + bytes - done), MADV_WILLNEED);
  }
}

int64_t max_tensor_bytes() {
  static const auto bytes = static_cast<int64_t>(
      std::min(static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)), ContainerLimits::own().bytes));
  return bytes;
}

std::shared_ptr<void> allocate_bytes(size_t bytes) {
  if (bytes >= large_bytes && bytes >= least_mapped_bytes) return map_new_file(bytes);
  if (bytes > static_cast<size_t>(max_tensor_bytes())) out_of_memory(bytes);
  if constexpr (has_address_sanitizer) {
    // Padding and reuse would hide overruns and stale pointers from it.
    void* exact = nullptr;
    if (posix_memalign(&exact, memory_alignment, bytes) != 0) out_of_memory(bytes);
    return {exact, std::free};
  }
  if (bytes < large_bytes) {
    // Aligning by hand keeps to malloc's fast path, which aligned_alloc leaves.
    void* block = std::malloc(bytes + memory_alignment);
    if (block == nullptr) out_of_memory(bytes);
    void* start = static_cast<std::byte*>(block) + -reinterpret_cast<uintptr_t>(block) % memory_alignment;
    return {start, [block](void*) { std::free(block); }};
  }
  // Similar sizes share blocks. Small pages take no memory until they are used, so there the steps can be wide.
  const size_t step = std::max(std::bit_floor(bytes) / (bytes < huge_page_bytes / 2 ? 2 : 16),
                               static_cast<size_t>(sysconf(_SC_PAGESIZE)));
  const size_t rounded = (bytes + step - 1) / step * step;
  void* start = spare().take(rounded);
  return {start != nullptr ? start : map_block(rounded), [rounded](void* block) { spare().give(block, rounded); }};
}

void release_spare_memory() { spare().trim(0); }

}  // namespace tenon
