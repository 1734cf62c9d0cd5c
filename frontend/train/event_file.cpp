// Each event is an `Event` message of TensorBoard's event.proto, framed as in a TFRecord file: its length in 8 bytes, a
// checksum of those, the message, and a checksum of that.
#include "frontend/train/event_file.hpp"

#include <bit>
#include <boost/crc.hpp>
#include <chrono>
#include <cstring>

#include "tenon/support/files.hpp"

namespace tenon {
namespace {

constexpr std::string_view events_version = "brain.Event:2";
constexpr size_t frame_bytes = 16;

enum WireType : uint8_t { varying = 0, fixed64 = 1, delimited = 2, fixed32 = 5 };

template <class T>
std::string little_endian(T number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

std::string field(int number, WireType type, std::string_view content) {
  return varint(number << 3 | type) + (type == delimited ? varint(content.size()) : "") + std::string(content);
}

std::string masked_crc32c(std::string_view bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return little_endian(std::rotr(static_cast<uint32_t>(crc.checksum()), 15) + 0xA282EAD8U);
}

/// A run that was killed may have left a part of an event after them.
size_t bytes_of_whole_events(std::string_view file) {
  size_t end = 0;
  while (file.size() - end >= frame_bytes) {
    uint64_t length = 0;
    std::memcpy(&length, &file[end], sizeof length);
    if (length > file.size() - end - frame_bytes) break;
    if (file.substr(end + 12 + length, 4) != masked_crc32c(file.substr(end + 12, length))) break;
    end += length + frame_bytes;
  }
  return end;
}

}  // namespace

bool is_event_file(std::string_view start) {
  constexpr size_t first_event_bytes = 42;
  return start.size() < first_event_bytes || start.find(events_version) != std::string_view::npos;
}

EventFile::EventFile(std::filesystem::path file, int64_t steps_done) : file_(std::move(file)) {
  const size_t kept = std::filesystem::exists(file_) ? bytes_of_whole_events(MappedFile(file_).bytes) : 0;
  stream_.open(file_, std::ios::binary | std::ios::app);
  std::filesystem::resize_file(file_, kept);
  constexpr int file_version = 3;
  constexpr int session_log = 7;
  constexpr int status = 1;
  constexpr int start = 1;
  if (kept == 0) write(0, field(file_version, delimited, events_version));
  write(steps_done + 1, field(session_log, delimited, field(status, varying, varint(start))));
  flush();
}

void EventFile::add(const Record& record) {
  constexpr int summary = 5;
  constexpr int value = 1;
  constexpr int tag = 1;
  constexpr int simple_value = 2;
  std::string values;
  for (const auto& [name, number] : record.values) {
    const std::string scalar = field(simple_value, fixed32, little_endian(static_cast<float>(number)));
    values += field(value, delimited, field(tag, delimited, name) + scalar);
  }
  write(record.step, field(summary, delimited, values));
}

void EventFile::flush() { require(stream_.flush().good(), "cannot write ", file_.string()); }

void EventFile::write(int64_t step, const std::string& content) {
  constexpr int wall_time = 1;
  constexpr int step_number = 2;
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::string event =
      field(wall_time, fixed64, little_endian(now.count())) + field(step_number, varying, varint(step)) + content;
  const std::string length = little_endian(uint64_t{event.size()});
  stream_ << length << masked_crc32c(length) << event << masked_crc32c(event);
}

}  // namespace tenon
