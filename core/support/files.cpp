#include "tenon/support/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/support/sanitizer.hpp"
#include "core/support/weight_file.hpp"
#include "tenon/sdk/error.hpp"

namespace tenon {
namespace {

void check(bool succeeded, const char* verb, const std::filesystem::path& file) {
  if (!succeeded) fail("cannot ", verb, " '", file.string(), "': ", std::generic_category().message(errno));
}

struct Descriptor {
  Descriptor(const std::filesystem::path& file, int flags) : number(open(file.c_str(), flags | O_CLOEXEC, 0666)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number >= 0) close(number);
  }

  int number;
};

void write_parts(const Descriptor& to, std::span<const std::string_view> parts, const std::filesystem::path& file) {
  // By pieces, so that weights which lie in a mapped file are never in memory all at once.
  constexpr size_t piece = size_t{8} << 20;
  check(to.number >= 0, "write", file);
  for (std::string_view rest : parts) {
    while (!rest.empty()) {
      const ssize_t written = write(to.number, rest.data(), std::min(rest.size(), piece));
      check(written >= 0 || errno == EINTR, "write", file);
      if (written <= 0) continue;
      release_pages(rest.data(), written);
      rest.remove_prefix(written);
    }
  }
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& file) {
  const Descriptor from(file, O_RDONLY | O_NONBLOCK);
  struct stat status = {};
  check(from.number >= 0 && fstat(from.number, &status) == 0, "open", file);
  require(S_ISREG(status.st_mode), "cannot read '", file.string(), "': it is not a regular file");
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return;
  void* mapped = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, from.number, 0);
  check(mapped != MAP_FAILED, "read", file);
  // The rest of the last page is mapped too, and reading it is a fault all the same.
  const size_t tail_start = (size + 7) / 8 * 8;
  const size_t tail = -tail_start % static_cast<size_t>(sysconf(_SC_PAGESIZE));
  set_reachable(static_cast<char*>(mapped) + tail_start, tail, false);
  owner = std::shared_ptr<void>(mapped, [=](void* start) {
    set_reachable(static_cast<char*>(start) + tail_start, tail, true);
    munmap(start, size);
  });
  bytes = {static_cast<const char*>(mapped), size};
}

void write_atomically(const std::filesystem::path& file, std::span<const std::string_view> parts) {
  std::error_code ignored;
  // Renaming would replace a device or a pipe, such as /dev/stdout, instead of writing to it.
  if (std::filesystem::is_other(file, ignored)) return write_parts(Descriptor(file, O_WRONLY), parts, file);
  const std::filesystem::path partial = text(file.string(), ".", getpid(), ".partial");
  try {
    const Descriptor to(partial, O_WRONLY | O_CREAT | O_TRUNC);
    write_parts(to, parts, file);
    check(fsync(to.number) == 0 && rename(partial.c_str(), file.c_str()) == 0, "write", file);
  } catch (const Error&) {
    std::filesystem::remove(partial, ignored);
    throw;
  }
}

}  // namespace tenon
