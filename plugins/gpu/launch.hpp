// What the ops are written in: registering a kernel, launching it, and describing strided operands to it.
#pragma once

#include "plugins/gpu/stream.hpp"
#include "tenon/pack.hpp"

namespace tenon::gpu {

inline constexpr TypeSet reals = DType::float32 | DType::float64;
/// What T can be in a program.
inline constexpr TypeSet computed_types = reals | DType::int64;
/// What a kernel's load() and store() convert to and from T.
inline constexpr TypeSet convertible_types =
    floats | signed_ints | DType::uint8 | DType::uint16 | DType::uint32 | DType::boolean;

/// The T in which elements of that type are computed.
inline DType computed_as(DType dtype) {
  return dtype == DType::float64 ? dtype : floats.contains(dtype) ? DType::float32 : DType::int64;
}

/// Gives the newest version of `op` ("Add", "ai.tenon.SumLike") a kernel on this pack's device.
void add_kernel(const Pack& pack, std::string_view op, TypeSet types, std::function<Run(Prepare&)> prepare,
                std::initializer_list<int> host_inputs = {}, bool (*accepts)(const Node&) = nullptr);

/// For a rewrite that tells a kernel something: a copy of the node, with one more annotation.
Values annotated(const Node& node, const Attribute& annotation);

/// Kernels count in 32 bits, which a GPU divides several times faster than 64. This refuses what does not fit.
int narrow(int64_t count);

/// An array, a number or one of the structs of shared.h. A number takes the type of its parameter.
struct Argument {
  Argument(Array array) : pointer(array.pointer) {}
  Argument(TensorView tensor) : pointer(tensor.device_pointer()) {}
  Argument(double number) : real(number) {}
  Argument(DType dtype) : integer(static_cast<int64_t>(dtype)) {}
  template <class T>
  requires std::is_integral_v<T> || std::is_enum_v<T> Argument(T number) : integer(static_cast<int64_t>(number)) {}
  template <class T>
  requires std::is_class_v<T> && std::is_trivial_v<T> Argument(const T& fields)
      : structure(&fields), bytes(sizeof fields) {}

  DevicePointer pointer;
  int64_t integer = 0;
  double real = 0;
  const void* structure = nullptr;
  size_t bytes = 0;
};

/// A KERNEL of kernels/, with T standing for `type`. Its Fault parameter, if it has one, takes no argument.
class Kernel {
 public:
  Kernel(const Prepare& p, std::string_view name, DType type = DType::float32);

  void groups(int64_t count, std::initializer_list<Argument> arguments) const;
  /// With at least `count` items.
  void items(int64_t count, std::initializer_list<Argument> arguments) const {
    groups(ceil_div(count, GROUP), arguments);
  }

 private:
  Stream* stream_;
  const KernelSource* source_;
  void* function_;
};

/// Scratch memory on the device. It is absent if it has no elements.
class Workspace {
 public:
  Workspace() = default;
  Workspace(const Prepare& p, DType dtype, int64_t count)
      : scratch_(p.scratch<std::byte>(narrow(count) * size_of(dtype))), dtype_(count > 0 ? dtype : DType::undefined) {}

  Array operator()(const Call& call) const {
    return dtype_ == DType::undefined ? Array() : Array(scratch_.on_device(call), dtype_);
  }

 private:
  Scratch<std::byte> scratch_;
  DType dtype_ = DType::undefined;
};

/// Where up to three operands keep the positions of a shape. Axes that all step through evenly are merged.
Layout make_layout(const Shape& shape, std::initializer_list<Strides> strides);

/// A tensor seen as [outer, size, inner] around one axis.
struct Lines {
  Lines(const Shape& shape, int64_t axis)
      : size(shape[axis]),
        outer(shape.product(0, normalize_axis(axis, shape.size()))),
        inner(shape.product(normalize_axis(axis, shape.size()) + 1)) {}

  int64_t size, outer, inner;
};

/// Gives output `output` the elements of input `input`, unless it has its memory; returns the output.
Array updated_in_place(const Call& call, int output, int input);

}  // namespace tenon::gpu
