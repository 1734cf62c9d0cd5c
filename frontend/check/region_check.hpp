// Checking a pack's compiler of regions against the CPU's kernels.
#pragma once

#include "frontend/check/op_check.hpp"

namespace tenon::checking {

inline constexpr const char* regions_part = "the compiler of regions";

/// Offers the pack, in `bench`, a node of each chosen op. What it claims is varied as a kernel's example
/// is, and joined into chains with other nodes.
void check_regions(const Subject& subject, const Workbench& bench, const std::function<bool(const Schema&)>& is_chosen,
                   Findings& findings);

}  // namespace tenon::checking
