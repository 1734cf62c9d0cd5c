// The runtime's values: tensors, sequences of them, and empty optionals.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tenon/abi.h"
#include "tenon/sdk/dtype.hpp"
#include "tenon/sdk/shape.hpp"

namespace tenon {

class Device;

/// The most bytes that one tensor may have: this machine's memory, or its container's.
int64_t max_tensor_bytes();

/// A dense, row-major array. Copies share the data. Inside the runtime the same class describes a value before a
/// run, when it has no data, and its sizes or rank may be unknown.
class Tensor {
 public:
  Tensor() = default;
  /// Uninitialized. A negative size, or more than max_tensor_bytes(), is an error.
  Tensor(DType dtype, const Shape& shape);
  template <class T>
  Tensor(const Shape& shape, const std::vector<T>& items) : Tensor(dtype_of<T>, shape) {
    require(count() == std::ssize(items), items.size(), " elements do not fill the shape ", shape);
    std::copy(items.begin(), items.end(), data<T>());
  }
  /// A tensor of strings, which are copied.
  Tensor(const Shape& shape, const std::vector<std::string_view>& items);
  Tensor(const Shape& shape, const std::vector<std::string>& items);

  Tensor(const Tensor& other) { *this = other; }
  Tensor(Tensor&& other) noexcept { *this = std::move(other); }
  Tensor& operator=(const Tensor& other);
  Tensor& operator=(Tensor&& other) noexcept;
  ~Tensor() = default;

  static Tensor filled(DType dtype, const Shape& shape, double value);
  /// Uses the caller's memory, which is aligned for the element type. Without an `owner` that keeps it alive, it must
  /// outlast the tensor and its copies.
  static Tensor wrap(DType dtype, const Shape& shape, const void* data, std::shared_ptr<const void> owner = nullptr);
  static Tensor sequence(DType dtype, std::vector<Tensor> items);
  /// A sequence of maps, one for each row of `values` [N, K], which all have the `keys` [K]. Its items are the rows.
  static Tensor maps(const Tensor& keys, const Tensor& values);
  /// An optional that holds nothing.
  static Tensor none(DType dtype = DType::undefined);
  /// Only a description. Without dims, the rank is unknown.
  static Tensor of_type(DType dtype);
  static Tensor of_type(DType dtype, const Dims& dims);
  static Tensor of_type(const TenonTensor& described);

  DType dtype() const { return static_cast<DType>(abi_.dtype); }
  /// -1 if unknown.
  int rank() const { return abi_.rank; }
  const Shape& shape() const { return shape_; }
  Dims dims() const { return {shape_.begin(), shape_.end()}; }
  /// Elements, or the items of a sequence; -1 if unknown.
  int64_t count() const { return abi_.count; }
  size_t bytes() const { return static_cast<size_t>(count() * size_of(dtype())); }

  bool is_sequence() const { return abi_.kind == TENON_SEQUENCE; }
  bool is_none() const { return abi_.kind == TENON_NONE; }
  bool is_optional() const { return (abi_.flags & TENON_IS_OPTIONAL) != 0; }
  /// A tensor, neither optional nor a sequence, whose sizes are all known.
  bool has_shape() const { return abi_.kind == TENON_TENSOR && abi_.flags != TENON_IS_OPTIONAL && count() >= 0; }
  /// Its elements are all known, and on the host.
  bool has_value() const { return abi_.data != nullptr && (abi_.flags & TENON_IS_PARTIAL) == 0 && device() == nullptr; }
  std::span<const Tensor> items() const;
  bool is_maps() const { return (abi_.flags & (TENON_HAS_INT64_KEYS | TENON_HAS_STRING_KEYS)) != 0; }
  /// What maps() was given.
  const Tensor& keys() const;
  const Tensor& values() const;

  std::byte* raw() const { return static_cast<std::byte*>(abi_.data); }
  template <class T>
  T* data() const {
    require(dtype() == dtype_of<std::remove_const_t<T>>, "a tensor of ", dtype(), " was read as ",
            dtype_of<std::remove_const_t<T>>);
    return static_cast<T*>(abi_.data);
  }
  /// A converted copy of the elements.
  template <class T>
  std::vector<T> to_vector() const {
    std::vector<T> converted(static_cast<size_t>(count()));
    load_as(dtype(), abi_.data, count(), converted.data());
    return converted;
  }
  /// The elements of a tensor of strings. They last as long as its data.
  std::vector<std::string_view> strings() const;

  /// Whatever keeps the data alive; null for borrowed memory.
  const std::shared_ptr<const void>& owner() const { return owner_; }
  /// Uninitialized, with this one's type, shape and device.
  Tensor allocated() const;
  /// Overwrites the elements with those of a tensor of as many bytes, wherever either is.
  void copy_from(const Tensor& other) const;
  /// With data of its own.
  Tensor clone() const;
  /// Itself if it keeps its data alive, its strings' characters included, and otherwise a clone.
  Tensor owned() const { return (owner_ && !borrows_strings()) || is_none() ? *this : clone(); }
  /// Shares the bytes from `offset` on.
  Tensor view(DType dtype, const Shape& shape, size_t offset = 0) const;
  /// Floats convert to any float type, and integers and bools to any number type in which every value fits.
  Tensor converted(DType dtype) const;

  /// Null for the host, where all tensors are that sessions take and give.
  Device* device() const { return static_cast<Device*>(abi_.device); }
  /// Itself, or a copy on that device.
  Tensor on(Device* target) const;
  /// Of a tensor without data.
  void set_device(Device* target) { abi_.device = target; }

  /// What packs see. Every tensor that the host hands them is a Tensor's, and from_abi() leads back to it.
  const TenonTensor* abi() const { return &abi_; }
  static const Tensor& from_abi(const TenonTensor* described);
  /// Points it at memory that it does not own.
  void bind(const void* data) { abi_.data = const_cast<void*>(data); }
  void bind(const Tensor& memory, size_t offset) {
    const bool on_host = memory.device() == nullptr;
    abi_.data = memory.raw() + (on_host ? offset : 0);
    abi_.offset = on_host ? 0 : memory.abi_.offset + offset;
  }
  void set_kind(int32_t kind, uint32_t flags);

 private:
  void set_shape(const Shape& shape);
  bool borrows_strings() const;

  TenonTensor abi_ = {sizeof(TenonTensor), TENON_TENSOR, 0, 0, -1, nullptr, -1, nullptr, 0, nullptr};
  std::shared_ptr<const void> owner_;
  Shape shape_;
};

/// "float32[?, 3]"
std::string to_text(const Tensor& tensor);

using Tensors = std::map<std::string, Tensor, std::less<>>;

/// An input or output of a model.
struct ValueInfo {
  std::string name;
  Tensor type;                       ///< without data; the element type of a loss's target is undefined
  std::vector<std::string> symbols;  ///< the file's name for each size, or ""; may be shorter than the rank
};

}  // namespace tenon
