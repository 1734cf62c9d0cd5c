// A run's records as TensorBoard's scalars.
#pragma once

#include <filesystem>
#include <fstream>

#include "frontend/train/record.hpp"

namespace tenon {

class EventFile {
 public:
  /// Goes on after the whole events that the file has. TensorBoard then forgets those that came after `steps_done`.
  EventFile(std::filesystem::path file, int64_t steps_done);

  void add(const Record& record);
  void flush();

 private:
  void write(int64_t step, const std::string& content);

  std::filesystem::path file_;
  std::ofstream stream_;
};

/// Whether a file that starts so is one of these, or was cut within its first event.
bool is_event_file(std::string_view start);

}  // namespace tenon
