// The table of functions that packs are given.
#pragma once

#include "core/support/status.hpp"

namespace tenon {

const TenonHost& host();

/// Each layer fills in the functions that it serves, by defining one of these. That happens as the library loads.
struct HostFunctions {
  explicit HostFunctions(void (*serve)(TenonHost& table));
};

}  // namespace tenon
