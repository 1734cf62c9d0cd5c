// Tensors as a pack sees them: types before a run, and views and handles during one.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "tenon/sdk/dtype.hpp"
#include "tenon/sdk/host.hpp"
#include "tenon/sdk/shape.hpp"

namespace tenon {

namespace detail {

inline DType key_type(const TenonTensor& tensor) {
  if ((tensor.flags & TENON_HAS_STRING_KEYS) != 0) return DType::string;
  return (tensor.flags & TENON_HAS_INT64_KEYS) != 0 ? DType::int64 : DType::undefined;
}

inline std::string_view string_at(const TenonTensor& tensor, int64_t index) {
  require(tensor.dtype == TENON_STRING, "a tensor of ", static_cast<DType>(tensor.dtype), " was read as string");
  const TenonString* element = static_cast<const TenonString* const*>(tensor.data)[index];
  return element != nullptr ? std::string_view(element->chars, element->length) : std::string_view();
}

}  // namespace detail

/// What is known of a value before a run. For a sequence, `dtype` and `dims` describe its items.
struct Type {
  DType dtype = DType::undefined;
  std::optional<Dims> dims = std::nullopt;  // absent if the rank is unknown
  bool sequence = false;
  bool optional = false;
  DType keys = DType::undefined;  // int64 or string, for a sequence of maps

  /// Points into this object.
  TenonTensor abi() const {
    static_assert(sizeof(Dim) == sizeof(int64_t));
    auto made = detail::sized<TenonTensor>();
    made.kind = sequence ? TENON_SEQUENCE : TENON_TENSOR;
    made.flags = optional ? TENON_IS_OPTIONAL : 0;
    if (keys != DType::undefined) made.flags |= keys == DType::string ? TENON_HAS_STRING_KEYS : TENON_HAS_INT64_KEYS;
    made.dtype = static_cast<int32_t>(dtype);
    made.rank = dims ? dims->size() : -1;
    made.shape = dims ? reinterpret_cast<const int64_t*>(dims->begin()) : nullptr;
    made.count = -1;
    return made;
  }
};

/// The type and shape of an operand, which may be absent. Asking for what is not known yet ends a shape rule, and
/// leaves its remaining outputs unknown; so a rule is written as if everything were known.
class TypeView {
 public:
  TypeView(const TenonTensor* tensor = nullptr) : tensor_(tensor) {}

  explicit operator bool() const { return tensor_ != nullptr; }
  const TenonTensor* abi() const { return tensor_; }

  DType dtype() const { return static_cast<DType>(get().dtype); }
  bool is_sequence() const { return get().kind == TENON_SEQUENCE; }
  /// An optional that holds nothing.
  bool is_none() const { return get().kind == TENON_NONE; }
  bool on_device() const { return get().device != nullptr; }
  bool has_rank() const { return get().rank >= 0; }
  int rank() const { return has_rank() ? get().rank : throw detail::NotYet(); }

  /// Sizes that may be unknown.
  Dims dims() const { return {get().shape, get().shape + rank()}; }
  Dim dim(int64_t axis) const { return get().shape[normalize_axis(axis, rank())]; }

  /// Sizes that must be known, as they are in a kernel.
  bool has_shape() const { return get().count >= 0; }
  Shape shape() const { return has_shape() ? Shape(get().shape, get().shape + rank()) : throw detail::NotYet(); }
  int64_t size(int64_t axis) const { return dim(axis).known() ? dim(axis).raw() : throw detail::NotYet(); }
  /// Elements, or the items of a sequence.
  int64_t count() const { return has_shape() ? get().count : throw detail::NotYet(); }
  size_t bytes() const { return static_cast<size_t>(count() * size_of(dtype())); }

  Type type() const {
    return {dtype(), has_rank() ? std::optional(dims()) : std::nullopt, is_sequence(),
            (get().flags & TENON_IS_OPTIONAL) != 0, detail::key_type(get())};
  }

 protected:
  const TenonTensor& get() const {
    require(tensor_ != nullptr, "an operand that is needed is absent");
    return *tensor_;
  }

 private:
  const TenonTensor* tensor_;
};

/// A place in a device's memory.
struct DevicePointer {
  void* memory = nullptr;  ///< as the device's allocate gave it
  size_t offset = 0;       ///< in bytes
};

/// An operand with its data. It owns nothing.
class TensorView : public TypeView {
 public:
  using TypeView::TypeView;

  /// Null if the operand is absent. A kernel writes only its outputs.
  template <class T>
  T* data() const {
    if (*this && dtype() != dtype_of<std::remove_const_t<T>>) {
      fail("a tensor of ", dtype(), " was read as ", dtype_of<std::remove_const_t<T>>);
    }
    return raw<T>();
  }

  /// The data, whatever its element type.
  template <class T = std::byte>
  T* raw() const {
    return *this ? static_cast<T*>(get().data) : nullptr;
  }

  /// Where an operand on a device is; null if it is absent.
  DevicePointer device_pointer() const { return *this ? DevicePointer{get().data, get().offset} : DevicePointer(); }

  /// A converted copy, for small tensors of any of `numbers` or bool.
  template <class T>
  [[gnu::noinline]] std::vector<T> to_vector() const {
    std::vector<T> items(static_cast<size_t>(count()));
    load_as(dtype(), get().data, count(), items.data());
    return items;
  }
  Ints ints() const { return to_vector<int64_t>(); }

  /// The only element, converted.
  template <class T>
  [[gnu::noinline]] T scalar() const {
    require(count() == 1, "expected one element, but found the shape ", dims());
    T item{};
    load_as(dtype(), get().data, 1, &item);
    return item;
  }

  /// An element of a tensor of strings.
  std::string_view string(int64_t index) const { return detail::string_at(get(), index); }

  /// An item of a sequence.
  TensorView item(int64_t index) const {
    const TenonTensor* found = detail::host->sequence_item(&get(), index);
    require(found != nullptr, "position ", index, " is out of range for a sequence of ", count());
    return found;
  }
};

/// A tensor, a sequence or an empty optional that a kernel keeps for a while: a loop's state, say.
class Handle : public TensorView {
 public:
  Handle() = default;
  /// Takes over a handle from the host.
  explicit Handle(TenonTensor* adopted) : TensorView(adopted), owner_(adopted, detail::host->release) {}

  /// Shares the data where the host can, and copies it otherwise.
  static Handle retain(TensorView tensor) { return make(detail::host->retain, tensor.abi()); }

  /// A tensor to be written.
  static Handle allocate(DType dtype, const Shape& shape) {
    const Type type{dtype, Dims(shape.begin(), shape.end())};
    const TenonTensor described = type.abi();
    return make(detail::host->new_tensor, &described);
  }

  /// A tensor with copies of `items`, which convert to std::string_view.
  template <class Items>
  static Handle strings(const Shape& shape, const Items& items) {
    const Handle borrowing = allocate(DType::string, shape);
    require(borrowing.count() == static_cast<int64_t>(items.size()), items.size(), " strings do not fill ", shape);
    std::vector<TenonString> records;
    records.reserve(items.size());
    auto* element = borrowing.raw<const TenonString*>();
    for (const std::string_view item : items) *element++ = &records.emplace_back(TenonString{item.data(), item.size()});
    return retain(borrowing);
  }

  /// A sequence of maps, one for each row of `values`. The pack must state that it needs version 1.1.
  static Handle maps(TensorView keys, TensorView values) {
    require(TENON_HAS(TenonHost, detail::host, new_maps), "this Tenon has no maps");
    return make(detail::host->new_maps, keys.abi(), values.abi());
  }

  static Handle none(DType dtype) {
    TenonTensor described = Type{dtype}.abi();
    described.kind = TENON_NONE;
    return make(detail::host->new_tensor, &described);
  }

  template <class Views>
  static Handle sequence(DType dtype, const Views& items) {
    std::vector<const TenonTensor*> raw;
    raw.reserve(items.size());
    for (const TensorView& item : items) raw.push_back(item.abi());
    return make(detail::host->new_sequence, static_cast<int32_t>(dtype), raw.data(), static_cast<int64_t>(raw.size()));
  }

 private:
  template <class F, class... Arguments>
  static Handle make(F function, Arguments... arguments) {
    TenonTensor* made = nullptr;
    detail::check(function(arguments..., &made));
    return Handle(made);
  }

  std::shared_ptr<TenonTensor> owner_;
};

namespace detail {

/// Types in the form that the host's functions take. Points into `types`.
struct TypeList {
  explicit TypeList(const std::vector<Type>& types) : count(static_cast<int32_t>(types.size())) {
    structs.reserve(types.size());
    for (const Type& type : types) pointers.push_back(&structs.emplace_back(type.abi()));
  }

  int32_t count;
  std::vector<TenonTensor> structs;
  std::vector<const TenonTensor*> pointers;
};

}  // namespace detail
}  // namespace tenon
