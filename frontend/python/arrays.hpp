// Tensors as NumPy arrays, and back, without copies.
#pragma once

#include <nanobind/nanobind.h>

#include <string_view>
#include <vector>

#include "tenon/tensor.hpp"

namespace tenon::python {

namespace nb = nanobind;

void import_numpy();

/// From NumPy's dtype to the runtime's, and back.
DType from_numpy(nb::handle dtype);
nb::object to_numpy(DType dtype);

/// An array that shares the tensor's data, a list of them for a sequence, or None.
nb::object to_python(const Tensor& tensor);
nb::dict to_python(const Tensors& tensors);

/// Lends Python's values to the runtime, and keeps them alive. It is made and destroyed with the GIL held.
class Borrower {
 public:
  /// `expected` decides whether a list is a sequence, and the element type of what is not yet an array.
  Tensor borrow(nb::handle value, std::string_view name, const Tensor& expected = {});

  enum class Others { keep, ignore };
  /// From a mapping of names to values; `others` are those that `expected` lacks.
  Tensors borrow_all(nb::handle mapping, const std::vector<ValueInfo>& expected, Others others);

 private:
  Tensor borrow_array(nb::handle value, std::string_view name, DType expected);

  std::vector<nb::object> kept_;
};

}  // namespace tenon::python
