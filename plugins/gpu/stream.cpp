#include "plugins/gpu/stream.hpp"

namespace tenon::gpu {
namespace {

std::string describe(const Fault& fault, const std::vector<std::string>& subjects) {
  const auto [kind, position, value, limit] = fault;
  const auto bad_length = [&fault](const char* name) {
    return text(name, "[", fault.position, "] is ", fault.value, ", but must be between 0 and ", fault.limit);
  };
  switch (kind) {
    case fault_index: return text("the index ", value, " is out of range for an axis of size ", limit);
    case fault_range: return text(subjects.at(position), " ", value, " is out of range [0, ", limit, ")");
    case fault_division: return text("the integer ", value, " is divided by zero");
    case fault_label:
      return text("the target holds the label ", value, " at position ", position, ", which is out of range for ",
                  limit, " classes");
    case fault_fractional_label:
      return text("the target holds ", bit_cast<double>(value), " at position ", position,
                  ", but a label is a whole number");
    case fault_ctc_label:
      return text("target ", position, " holds the label ", value, ", which is out of range for ", limit, " classes");
    case fault_ctc_blank:
      return text("target ", position, " holds the blank, ", value, ", within its length of ", limit);
    case fault_sequence_length: return bad_length("sequence_lens");
    case fault_input_length: return bad_length("input_lengths");
    case fault_target_length: return bad_length("target_lengths");
    default: return text("a kernel reported the unknown fault ", kind);
  }
}

}  // namespace

void Stream::download(DevicePointer from, void* to, size_t bytes) {
  read(from, to, bytes);
  synchronize();
}

void Stream::synchronize() {
  Fault found{};
  read(fault_, &found, sizeof found);
  if (found.kind == fault_none) return;
  clear_fault();
  fail("on the device ", device_name, ", ", describe(found, subjects_));
}

int Stream::subject(const std::string& words) {
  const auto number = std::find(subjects_.begin(), subjects_.end(), words) - subjects_.begin();
  if (number == std::ssize(subjects_)) subjects_.push_back(words);
  return static_cast<int>(number);
}

void Stream::clear_fault() {
  const Fault none{};
  upload(&none, fault_, sizeof none);
}

void* Stream::function(const KernelSource& kernel, DType type) {
  void*& found = functions_[{&kernel, type}];
  if (found == nullptr) found = load(kernel, type);
  return found;
}

}  // namespace tenon::gpu
