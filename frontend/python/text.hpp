#pragma once

#include <nanobind/nanobind.h>

namespace tenon::python {

/// Adds the tokenizer, and the classes on which tenon/_text.py is built.
void bind_text(nanobind::module_& module);

}  // namespace tenon::python
