// Telling the host how many devices there are, so that each replica can take its own.
#pragma once

#include "plugins/gpu/stream.hpp"
#include "tenon/communicator.h"
#include "tenon/pack.hpp"

namespace tenon::gpu {

/// If `count` fails, so will opening the device, which says why.
template <int (*count)()>
void offer_counter(const Pack& pack) {
  static const TenonDeviceCounter counter = {sizeof counter, [] {
                                               int32_t found = 0;
                                               detail::guarded([&] { found = count(); });
                                               return found;
                                             }};
  pack.service(text(TENON_DEVICE_COUNTER, device_name).c_str(), &counter);
}

}  // namespace tenon::gpu
