// Deciding which nodes run on the session's device, and copying values between it and the host.
#pragma once

#include "core/compile/emitter.hpp"
#include "core/tensor/device.hpp"

namespace tenon {

/// Places an optimized graph. A node runs on the device if it has a kernel there, or is expanded until its parts
/// have; otherwise it falls back to the CPU. Shape arithmetic stays on the host, where the graph's inputs and outputs
/// are too. With `variables_on_device`, variables other than scalars that the host sets live on the device.
/// Under a memory limit they stay on the host, like large constants, and each phase brings in those that it reads.
void place(Emitter& emitter, bool variables_on_device);

}  // namespace tenon
