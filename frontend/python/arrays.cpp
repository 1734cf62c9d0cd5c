#include "frontend/python/arrays.hpp"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <nanobind/stl/string.h>
#include <numpy/arrayobject.h>

#include <array>

namespace tenon::python {
namespace {

// clang-format off
/// By DType. NumPy lacks those from bfloat16 on, and ml_dtypes has them.
constexpr std::array<const char*, dtype_count> dtype_names = {
    nullptr, "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool", "float16", "float64",
    "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2",
    "float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn",
    "float6_e3m2fn"};
// clang-format on

/// Those looked up so far. They are never released.
std::array<PyArray_Descr*, dtype_count> descriptors = {};

nb::object checked(PyObject* made) {
  if (made == nullptr) throw nb::python_error();
  return nb::steal(made);
}

PyArrayObject* as_array(nb::handle object) { return reinterpret_cast<PyArrayObject*>(object.ptr()); }

/// A new reference, as NumPy's constructors take.
PyArray_Descr* descriptor_of(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  if (descriptors[index] == nullptr) {
    require(dtype_names[index] != nullptr, "the element type ", dtype, " is not supported");
    if (dtype >= DType::bfloat16) nb::module_::import_("ml_dtypes");
    nb::object made = nb::module_::import_("numpy").attr("dtype")(dtype_names[index]);
    descriptors[index] = reinterpret_cast<PyArray_Descr*>(made.release().ptr());
  }
  Py_INCREF(descriptors[index]);
  return descriptors[index];
}

DType element_type(nb::handle array, std::string_view name) {
  if (std::string_view("OUST").find(PyArray_DESCR(as_array(array))->kind) != std::string_view::npos)
    return DType::string;
  const auto known = std::ranges::find(descriptors, PyArray_DESCR(as_array(array)));
  if (known != descriptors.end()) return static_cast<DType>(known - descriptors.begin());
  const auto dtype_name = nb::cast<std::string>(array.attr("dtype").attr("name"));
  const auto found = std::ranges::find_if(dtype_names, [&](const char* each) { return each && dtype_name == each; });
  require(found != dtype_names.end(), "'", name, "' has the element type ", dtype_name, ", which is not supported");
  return static_cast<DType>(found - dtype_names.begin());
}

/// Of another framework's tensor, a scalar or nested lists.
nb::object make_array(nb::handle value, std::string_view name) {
  try {
    const bool only_dlpack = nb::hasattr(value, "__dlpack__") && !nb::hasattr(value, "__array__");
    return nb::module_::import_("numpy").attr(only_dlpack ? "from_dlpack" : "asarray")(value);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail("'", name, "' is not an array: ", std::string(nb::str(error.value()).c_str()));
  }
}

/// Bytes that are not UTF-8 make the round trip as surrogates, as in file names.
nb::object to_str(std::string_view chars) {
  return checked(PyUnicode_DecodeUTF8(chars.data(), std::ssize(chars), "surrogateescape"));
}

nb::object to_object_array(const Tensor& strings) {
  const auto* sizes = reinterpret_cast<const npy_intp*>(strings.shape().begin());
  nb::object array = checked(PyArray_Empty(strings.rank(), sizes, descriptor_of(DType::string), 0));
  auto* element = static_cast<PyObject**>(PyArray_DATA(as_array(array)));
  for (const std::string_view item : strings.strings())
    Py_XDECREF(std::exchange(*element++, to_str(item).release().ptr()));
  return array;
}

/// Copies an array, or nested lists, of str or bytes.
Tensor from_object_array(nb::handle value, std::string_view name) {
  const nb::object array =
      checked(PyArray_FromAny(value.ptr(), descriptor_of(DType::string), 0, max_rank, NPY_ARRAY_IN_ARRAY, nullptr));
  const auto* elements = static_cast<PyObject**>(PyArray_DATA(as_array(array)));
  std::vector<std::string> items;
  for (const nb::handle item : std::span(elements, PyArray_SIZE(as_array(array)))) {
    const bool is_str = PyUnicode_Check(item.ptr());
    if (!is_str && !PyBytes_Check(item.ptr())) {
      fail("'", name, "' holds an object of type ", std::string(nb::inst_name(item).c_str()),
           "; expected numbers, or only strings");
    }
    const auto bytes = nb::borrow<nb::bytes>(
        is_str ? checked(PyUnicode_AsEncodedString(item.ptr(), "utf-8", "surrogateescape")) : nb::borrow(item));
    items.emplace_back(bytes.c_str(), bytes.size());
  }
  const npy_intp* sizes = PyArray_DIMS(as_array(array));
  return {Shape(sizes, sizes + PyArray_NDIM(as_array(array))), items};
}

/// A list of dicts.
nb::object to_dicts(const Tensor& maps) {
  const nb::list keys(to_python(maps.keys()).attr("tolist")());
  const std::vector<double> values = maps.values().to_vector<double>();
  auto value = values.begin();
  nb::list dicts;
  for (int64_t row = 0; row < maps.count(); ++row) {
    nb::dict dict;
    for (const nb::handle key : keys) dict[key] = *value++;
    dicts.append(dict);
  }
  return dicts;
}

bool is_list(nb::handle value) { return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()); }

}  // namespace

void import_numpy() {
  if (_import_array() < 0) throw nb::python_error();
}

DType from_numpy(nb::handle dtype) {
  return element_type(nb::module_::import_("numpy").attr("empty")(0, dtype), "dtype");
}
nb::object to_numpy(DType dtype) { return nb::steal(reinterpret_cast<PyObject*>(descriptor_of(dtype))); }

nb::object to_python(const Tensor& tensor) {
  if (tensor.is_none()) return nb::none();
  if (tensor.is_maps()) return to_dicts(tensor);
  if (tensor.is_sequence()) {
    nb::list items;
    for (const Tensor& item : tensor.items()) items.append(to_python(item));
    return items;
  }
  if (tensor.dtype() == DType::string) return to_object_array(tensor);
  if (!tensor.owner() && tensor.count() > 0) return to_python(tensor.clone());
  static_assert(sizeof(npy_intp) == sizeof(int64_t));
  const auto* sizes = reinterpret_cast<const npy_intp*>(tensor.shape().begin());
  nb::object array = checked(PyArray_NewFromDescr(&PyArray_Type, descriptor_of(tensor.dtype()), tensor.rank(), sizes,
                                                  nullptr, tensor.raw(), tensor.raw() ? NPY_ARRAY_CARRAY : 0, nullptr));
  using Owner = std::shared_ptr<const void>;
  nb::capsule owner(new Owner(tensor.owner()), [](void* kept) noexcept { delete static_cast<Owner*>(kept); });
  if (PyArray_SetBaseObject(as_array(array), owner.release().ptr()) < 0) throw nb::python_error();
  return array;
}

nb::dict to_python(const Tensors& tensors) {
  nb::dict arrays;
  for (const auto& [name, tensor] : tensors) arrays[nb::cast(name)] = to_python(tensor);
  return arrays;
}

Tensor Borrower::borrow_array(nb::handle value, std::string_view name, DType expected) {
  const bool is_array = PyArray_Check(value.ptr());
  if (!is_array && expected == DType::string) return from_object_array(value, name);
  nb::object array = is_array ? nb::borrow(value) : make_array(value, name);
  const DType dtype = element_type(array, name);
  if (dtype == DType::string) return from_object_array(array, name);
  if (!PyArray_ISCARRAY_RO(as_array(array)) || descriptors[static_cast<size_t>(dtype)] == nullptr) {
    array = checked(PyArray_FromArray(as_array(array), descriptor_of(dtype), NPY_ARRAY_IN_ARRAY));
  }
  const npy_intp* sizes = PyArray_DIMS(as_array(array));
  const int rank = PyArray_NDIM(as_array(array));
  require(rank <= max_rank, "'", name, "' has rank ", rank, ", over the limit of ", max_rank);
  Tensor tensor = Tensor::wrap(dtype, {sizes, sizes + rank}, PyArray_DATA(as_array(array)));
  kept_.push_back(std::move(array));

  const bool has_own_type = is_array || nb::hasattr(value, "dtype");
  if (has_own_type || expected == DType::undefined) return tensor;
  try {
    return tensor.count() == 0 ? Tensor(expected, tensor.shape()) : tensor.converted(expected);
  } catch (const Error& error) {
    fail("'", name, "': ", error.what());
  }
}

Tensor Borrower::borrow(nb::handle value, std::string_view name, const Tensor& expected) {
  if (value.is_none()) return Tensor::none(expected.dtype());
  if (!expected.is_sequence() || !is_list(value)) return borrow_array(value, name, expected.dtype());
  std::vector<Tensor> items;
  for (nb::handle item : value) {
    items.push_back(borrow_array(item, name, expected.dtype()));
    require(items.back().dtype() == expected.dtype(), "an item of '", name, "' is ", items.back().dtype(),
            "; expected ", expected.dtype());
  }
  return Tensor::sequence(expected.dtype(), std::move(items));
}

Tensors Borrower::borrow_all(nb::handle mapping, const std::vector<ValueInfo>& expected, Others others) {
  require(PyDict_Check(mapping.ptr()) || nb::hasattr(mapping, "keys"), "found a value of type ",
          std::string(nb::inst_name(mapping).c_str()), "; expected a mapping of names to arrays");
  Tensors tensors;
  for (nb::handle key : mapping) {
    const std::string name = nb::str(key).c_str();
    const auto input = std::ranges::find(expected, name, &ValueInfo::name);
    if (input == expected.end() && others == Others::ignore) continue;
    const nb::object value = mapping[key];
    tensors.emplace(name, borrow(value, name, input == expected.end() ? Tensor() : input->type));
  }
  return tensors;
}

}  // namespace tenon::python
