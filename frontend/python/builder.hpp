#pragma once

#include <nanobind/nanobind.h>

namespace tenon::python {

/// Adds the class on which tenon/_builder.py is built.
void bind_builder(nanobind::module_& module);

}  // namespace tenon::python
