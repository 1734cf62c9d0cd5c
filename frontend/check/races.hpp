// Races, found by making them happen: one thread is stopped in mid-work while the others do all of theirs. The host's
// threads could run in just that order, so a kernel that uses locks or atomics rightly gives its usual result.
#pragma once

#include "frontend/check/fenced_call.hpp"

namespace tenon::checking {

/// It is a Fault if the ranges of a parallel_for, or two calls, disturb each other. Ranges that change the same bytes
/// are always put to the test. The search for memory that they share elsewhere takes a few dozen runs, so it is made
/// only if `is_new` says so of the kernel and its operands.
void check_races(const Task& task, const std::function<bool(const std::string& configuration)>& is_new);

}  // namespace tenon::checking
