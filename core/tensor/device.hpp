// One session's stream on a device that a pack adds.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "tenon/abi.h"

namespace tenon {

class Device : public std::enable_shared_from_this<Device> {
 public:
  /// `index` is the 1 of "cuda:1".
  Device(std::string name, const TenonDevice& functions, int index);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  const std::string& name() const { return name_; }
  void* stream() const { return stream_; }
  /// A stream serves one thread at a time.
  std::unique_lock<std::recursive_mutex> take_turn() { return std::unique_lock(mutex_); }

  /// Points at the device's handle, and keeps the stream open.
  std::shared_ptr<void> allocate(size_t bytes);
  /// At least one of the two is on this device.
  void copy(const TenonTensor& from, const TenonTensor& to, size_t bytes);
  void synchronize();

  bool can_record() const { return functions_.record != nullptr; }
  std::shared_ptr<void> record(const std::function<void()>& work);
  void replay(void* recording);

 private:
  std::string name_;
  TenonDevice functions_;
  void* stream_ = nullptr;
  std::recursive_mutex mutex_;
};

}  // namespace tenon
