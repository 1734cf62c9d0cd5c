// The host's side of tenon/c_api.h: objects behind handles, and statuses in place of exceptions.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tenon/c_api.h"
#include "tenon/tensor.hpp"

namespace tenon::c {

/// Every handle points at one of these, so a handle of the wrong kind is found out.
struct Object {
  virtual ~Object() = default;
  virtual const char* kind() const = 0;
};

struct TensorList : Object {
  static constexpr const char* description = "a list of tensors";
  const char* kind() const override { return description; }

  const ValueInfo& find(const std::string& name) const;

  std::vector<ValueInfo> entries;  ///< whose `type` has the data, if there is any
};

/// A parameter that must not be null.
template <class T>
T* given(T* pointer, const char* name) {
  require(pointer != nullptr, "`", name, "` is null");
  return pointer;
}

/// A parameter that receives a result. It is cleared, so it holds nothing after an error.
template <class T>
T& result(T* pointer, const char* name) {
  *given(pointer, name) = T();
  return *pointer;
}

/// The object behind a handle. T is const if the handle is.
template <class T, class Handle>
T& unwrap(Handle* handle, const char* name) {
  using Base = std::conditional_t<std::is_const_v<Handle>, const Object, Object>;
  auto* object = reinterpret_cast<Base*>(given(handle, name));
  T* found = dynamic_cast<T*>(object);
  require(found != nullptr, "`", name, "` is ", object->kind(), ", but ", T::description, " is expected");
  return *found;
}

template <class Handle>
Handle* wrap(std::unique_ptr<Object> object) {
  return reinterpret_cast<Handle*>(object.release());
}

TenonTensors* to_handle(std::vector<ValueInfo> entries);
/// The list keeps their data alive.
TenonTensors* to_handle(const Tensors& tensors);
/// In the order of `like`.
TenonTensors* to_handle(const Tensors& tensors, const std::vector<ValueInfo>& like);
Tensors tensors_of(const TenonTensors* handle, const char* name);

/// Keeps the message of the exception in flight for tenon_error().
TenonStatus report(const char* function) noexcept;

/// The body of each function of the interface.
template <class F>
TenonStatus at_boundary(const char* function, F body) noexcept {
  try {
    body();
    return TENON_OK;
  } catch (...) {
    return report(function);
  }
}

}  // namespace tenon::c
