#include "core/device/device.hpp"

#include "core/packs/host.hpp"
#include "core/support/text.hpp"
#include "tenon/setting.hpp"

namespace tenon {

Device::Device(const Registry& registry, const std::string& spelling) {
  constexpr int64_t most_devices = 1024;
  const size_t colon = spelling.find(':');
  const std::string wanted = spelling.substr(0, colon);
  entry_ = registry.device(lowercase(wanted));
  require(entry_ != nullptr, "no pack offers the device '", wanted, "'", suggest(wanted, registry.devices()));
  within([&] { return "the device '" + spelling + "'"; },
         [&] {
           const int64_t index = colon == std::string::npos ? 0 : Setting(spelling.substr(colon + 1)).as_integer();
           require(index >= 0 && index < most_devices, "there is no number ", index);
           check(entry_->functions.open(entry_->functions.user, static_cast<int32_t>(index), &stream_));
         });
}

Device::~Device() { entry_->functions.close(stream_); }

std::shared_ptr<void> Device::allocate(size_t bytes) {
  const auto turn = take_turn();
  void* memory = nullptr;
  within([&] { return text("cannot allocate ", bytes, " bytes on the device ", name()); },
         [&] { check(entry_->functions.allocate(stream_, std::max<size_t>(bytes, 1), &memory)); });
  return {memory, [self = shared_from_this()](void* handle) {
            const auto own_turn = self->take_turn();
            self->entry_->functions.release(self->stream_, handle);
          }};
}

void Device::copy(const TenonTensor& from, const TenonTensor& to, size_t bytes) {
  const auto turn = take_turn();
  const TenonDevice& functions = entry_->functions;
  if (from.device == nullptr) return check(functions.upload(stream_, from.data, to.data, to.offset, bytes));
  if (to.device == nullptr) return check(functions.download(stream_, from.data, from.offset, to.data, bytes));
  check(functions.copy(stream_, from.data, from.offset, to.data, to.offset, bytes));
}

void Device::synchronize() { check(entry_->functions.synchronize(stream_)); }

std::shared_ptr<void> Device::record(const std::function<void()>& work) {
  const auto call = [](void* user) { return guarded(*static_cast<const std::function<void()>*>(user)); };
  void* recording = nullptr;
  check(entry_->functions.record(stream_, call, const_cast<std::function<void()>*>(&work), &recording));
  return {recording, [self = shared_from_this()](void* handle) {
            const auto turn = self->take_turn();
            self->entry_->functions.release_recording(self->stream_, handle);
          }};
}

void Device::replay(void* recording) { check(entry_->functions.replay(stream_, recording)); }

}  // namespace tenon
