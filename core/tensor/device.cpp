#include "core/tensor/device.hpp"

#include "core/support/status.hpp"
#include "tenon/support/text.hpp"

namespace tenon {

Device::Device(std::string name, const TenonDevice& functions, int index)
    : name_(std::move(name)), functions_(functions) {
  check(functions_.open(functions_.user, index, &stream_));
}

Device::~Device() { functions_.close(stream_); }

std::shared_ptr<void> Device::allocate(size_t bytes) {
  const auto turn = take_turn();
  void* memory = nullptr;
  within([&] { return text("cannot allocate ", bytes, " bytes on the device ", name()); },
         [&] { check(functions_.allocate(stream_, std::max<size_t>(bytes, 1), &memory)); });
  return {memory, [self = shared_from_this()](void* handle) {
            const auto own_turn = self->take_turn();
            self->functions_.release(self->stream_, handle);
          }};
}

void Device::copy(const TenonTensor& from, const TenonTensor& to, size_t bytes) {
  const auto turn = take_turn();
  if (from.device == nullptr) return check(functions_.upload(stream_, from.data, to.data, to.offset, bytes));
  if (to.device == nullptr) return check(functions_.download(stream_, from.data, from.offset, to.data, bytes));
  check(functions_.copy(stream_, from.data, from.offset, to.data, to.offset, bytes));
}

void Device::synchronize() { check(functions_.synchronize(stream_)); }

std::shared_ptr<void> Device::record(const std::function<void()>& work) {
  const auto call = [](void* user) { return guarded(*static_cast<const std::function<void()>*>(user)); };
  void* recording = nullptr;
  check(functions_.record(stream_, call, const_cast<std::function<void()>*>(&work), &recording));
  return {recording, [self = shared_from_this()](void* handle) {
            const auto turn = self->take_turn();
            self->functions_.release_recording(self->stream_, handle);
          }};
}

void Device::replay(void* recording) { check(functions_.replay(stream_, recording)); }

}  // namespace tenon
