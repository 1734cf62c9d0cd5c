#pragma once

#include <nanobind/nanobind.h>

namespace tenon::python {

/// Adds what tenon/_ops.py is built on. It comes after the module's `Error`.
void bind_ops(nanobind::module_& module);

}  // namespace tenon::python
