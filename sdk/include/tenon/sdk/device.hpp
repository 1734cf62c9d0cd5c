// Devices. A pack describes one by the class of its streams, whose functions throw on failure and mean what those of
// TenonDevice do:
//
//   struct Stream {
//     explicit Stream(int index);
//     void* allocate(size_t bytes);
//     void release(void* memory);
//     void upload(const void* from, DevicePointer to, size_t bytes);
//     void download(DevicePointer from, void* to, size_t bytes);
//     void copy(DevicePointer from, DevicePointer to, size_t bytes);
//     void synchronize();
//
//     // Optional, for replaying launches:
//     Recording record(const std::function<void()>& work);
//     void replay(Recording& recording);
//   };
//
// A kernel reaches its stream as static_cast<Stream*>(call.stream()).
#pragma once

#include <functional>
#include <type_traits>

#include "tenon/sdk/tensor_view.hpp"

namespace tenon::detail {

template <class S, class = void>
inline constexpr bool records = false;
template <class S>
inline constexpr bool records<S, std::void_t<decltype(&S::record)>> = true;

template <class S>
void describe_recording(TenonDevice& device) {
  using Recording = decltype(std::declval<S&>().record({}));
  device.record = [](void* stream, TenonStatus (*work)(void*), void* user, void** made) {
    return guarded([&] { *made = new Recording(static_cast<S*>(stream)->record([&] { check(work(user)); })); });
  };
  device.replay = [](void* stream, void* recording) {
    return guarded([&] { static_cast<S*>(stream)->replay(*static_cast<Recording*>(recording)); });
  };
  device.release_recording = [](void*, void* recording) { delete static_cast<Recording*>(recording); };
}

template <class S>
TenonDevice describe_device(const char* name) {
  auto device = sized<TenonDevice>();
  device.name = name;
  device.open = [](void*, int32_t index, void** stream) { return guarded([&] { *stream = new S(index); }); };
  device.close = [](void* stream) { delete static_cast<S*>(stream); };
  device.allocate = [](void* stream, size_t bytes, void** memory) {
    return guarded([&] { *memory = static_cast<S*>(stream)->allocate(bytes); });
  };
  device.release = [](void* stream, void* memory) { guarded([&] { static_cast<S*>(stream)->release(memory); }); };
  device.upload = [](void* stream, const void* from, void* to, size_t offset, size_t bytes) {
    return guarded([&] { static_cast<S*>(stream)->upload(from, {to, offset}, bytes); });
  };
  device.download = [](void* stream, void* from, size_t offset, void* to, size_t bytes) {
    return guarded([&] { static_cast<S*>(stream)->download({from, offset}, to, bytes); });
  };
  device.copy = [](void* stream, void* from, size_t from_offset, void* to, size_t to_offset, size_t bytes) {
    return guarded([&] { static_cast<S*>(stream)->copy({from, from_offset}, {to, to_offset}, bytes); });
  };
  device.synchronize = [](void* stream) { return guarded([&] { static_cast<S*>(stream)->synchronize(); }); };
  if constexpr (records<S>) describe_recording<S>(device);
  return device;
}

}  // namespace tenon::detail
