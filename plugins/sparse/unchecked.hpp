// Expansions that leave out the checks of their op's kernel.
#pragma once

#include "tenon/pack.hpp"

namespace tenon {

/// Such an expansion serves conversion to standard ops. A device declines it for the `types` that have a kernel, and
/// so falls back to that, rather than give a wrong number for a bad index.
inline Replacement unchecked(Values (*expand)(Rule&), TypeSet types = any_type) {
  return [expand, types](Rule& r) {
    require(r.device() == "cpu" || !types.contains(r.input(0).dtype()), "only the CPU's kernel checks its operands");
    return expand(r);
  };
}

}  // namespace tenon
