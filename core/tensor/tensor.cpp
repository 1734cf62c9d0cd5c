#include "tenon/tensor.hpp"

#include <cstring>
#include <limits>
#include <utility>

#include "core/tensor/device.hpp"
#include "core/tensor/memory.hpp"
#include "core/tensor/weights.hpp"

namespace tenon {
namespace {

template <class To>
bool fits(auto number) {
  if constexpr (std::is_same_v<To, bool>) {
    return number == 0 || number == 1;
  } else if constexpr (std::is_integral_v<To>) {
    return std::in_range<To>(number);
  } else {
    constexpr double largest_float16 = 65504;
    return !std::is_same_v<To, Float16> || std::abs(static_cast<double>(number)) <= largest_float16;
  }
}

/// Through Wide, which holds every value of the source's type.
template <class Wide>
void convert(const Tensor& from, const Tensor& to) {
  constexpr int64_t chunk = 1024;
  Wide wide[chunk];
  for (int64_t done = 0; done < from.count(); done += chunk) {
    const int64_t count = std::min(chunk, from.count() - done);
    load_as(from.dtype(), from.raw() + done * size_of(from.dtype()), count, wide);
    if constexpr (std::is_integral_v<Wide>) {
      const auto [least, most] = std::minmax_element(wide, wide + count);
      for (const Wide extreme : {*least, *most}) {
        dispatch_numbers(to.dtype(), [&](auto zero) {
          require(fits<decltype(zero)>(extreme), "the ", from.dtype(), " value ", extreme, " does not fit ",
                  to.dtype());
        });
      }
    }
    store_as(to.dtype(), wide, count, to.raw() + done * size_of(to.dtype()));
  }
}

}  // namespace

Tensor::Tensor(DType dtype, const Shape& shape) {
  abi_.dtype = static_cast<int32_t>(dtype);
  set_shape(shape);
  require(count() >= 0, "a tensor cannot have the shape ", shape);
  require(size_of(dtype) > 0, "tensors of type ", dtype, " are not supported");
  require(count() <= max_tensor_bytes() / size_of(dtype), "a tensor of ", *this, " is too large for this machine's ",
          max_tensor_bytes(), " bytes of memory");
  std::shared_ptr<void> block = allocate_bytes(bytes());
  abi_.data = block.get();
  owner_ = std::move(block);
  if (dtype == DType::string) std::memset(raw(), 0, bytes());
}

Tensor& Tensor::operator=(const Tensor& other) {
  if (this == &other) return *this;
  abi_ = other.abi_;
  shape_ = other.shape_;
  abi_.shape = shape_.begin();
  owner_ = other.owner_;
  return *this;
}

Tensor& Tensor::operator=(Tensor&& other) noexcept {
  abi_ = other.abi_;
  shape_ = other.shape_;
  abi_.shape = shape_.begin();
  owner_ = std::move(other.owner_);
  return *this;
}

void Tensor::set_shape(const Shape& shape) {
  // Without its zeros too, the product must fit, so that no kernel's partial product overflows.
  constexpr int64_t most_elements = std::numeric_limits<int64_t>::max() / 16;
  shape_ = shape;
  abi_.shape = shape_.begin();
  abi_.rank = shape.size();
  int64_t product = 1;
  bool empty = false;
  bool known = true;
  for (const int64_t size : shape) {
    known = known && Dim(size).known();
    empty = empty || size == 0;
    if (size == 0 || !Dim(size).known()) continue;
    if (size < 0) fail("the shape ", dims(), " has a negative size");
    if (__builtin_mul_overflow(product, size, &product) || product > most_elements) {
      fail("the shape ", dims(), " is too large: its number of elements overflows");
    }
  }
  abi_.count = !known ? -1 : empty ? 0 : product;
}

void Tensor::set_kind(int32_t kind, uint32_t flags) {
  abi_.kind = kind;
  abi_.flags = flags;
  if (kind != TENON_TENSOR) abi_.count = -1;
}

Tensor Tensor::filled(DType dtype, const Shape& shape, double value) {
  Tensor made(dtype, shape);
  if (value == 0) {
    std::memset(made.raw(), 0, made.bytes());
  } else {
    for (int64_t i = 0; i < made.count(); ++i) store_as(dtype, &value, 1, made.raw() + i * size_of(dtype));
  }
  return made;
}

Tensor Tensor::wrap(DType dtype, const Shape& shape, const void* data, std::shared_ptr<const void> owner) {
  static const std::max_align_t nothing = {};
  Tensor made = of_type(dtype);
  made.set_shape(shape);
  require(made.count() == 0 || (made.count() > 0 && data != nullptr), "a tensor of ", made, " was given no data");
  made.bind(data != nullptr ? data : &nothing);
  made.owner_ = std::move(owner);
  return made;
}

Tensor Tensor::sequence(DType dtype, std::vector<Tensor> items) {
  for (Tensor& item : items) {
    require(item.has_shape() && item.dtype() == dtype, "a sequence of ", dtype, " cannot hold ", item);
    if (!item.owner_ || item.borrows_strings()) item = item.clone();
  }
  Tensor made = of_type(dtype);
  made.abi_.kind = TENON_SEQUENCE;
  made.abi_.count = std::ssize(items);
  made.owner_ = std::make_shared<const std::vector<Tensor>>(std::move(items));
  return made;
}

Tensor Tensor::none(DType dtype) {
  Tensor made = of_type(dtype);
  made.abi_.kind = TENON_NONE;
  return made;
}

Tensor Tensor::of_type(DType dtype) {
  Tensor made;
  made.abi_.dtype = static_cast<int32_t>(dtype);
  return made;
}

Tensor Tensor::of_type(DType dtype, const Dims& dims) {
  Tensor made = of_type(dtype);
  Shape sizes;
  for (const Dim dim : dims) sizes.push_back(dim.raw());
  made.set_shape(sizes);
  return made;
}

Tensor Tensor::of_type(const TenonTensor& described) {
  Tensor made = of_type(described.dtype == 0 ? DType::undefined : to_dtype(described.dtype));
  if (described.rank >= 0) made.set_shape(Shape(described.shape, described.shape + described.rank));
  made.set_kind(described.kind, described.flags & ~TENON_IS_PARTIAL);
  made.abi_.device = described.device;
  return made;
}

const Tensor& Tensor::from_abi(const TenonTensor* described) {
  static_assert(std::is_standard_layout_v<Tensor>);
  return *reinterpret_cast<const Tensor*>(described);
}

std::span<const Tensor> Tensor::items() const {
  if (!is_sequence() || !owner_) return {};
  return {static_cast<const std::vector<Tensor>*>(owner_.get())->data(), static_cast<size_t>(count())};
}

Tensor Tensor::clone() const {
  if (is_none()) return *this;
  if (is_maps()) return maps(keys().clone(), values().clone());
  if (is_sequence()) {
    std::vector<Tensor> copies;
    for (const Tensor& item : items()) copies.push_back(item.clone());
    return sequence(dtype(), std::move(copies));
  }
  require(raw() != nullptr, "a tensor of ", *this, " has no data");
  if (dtype() == DType::string) return {shape_, strings()};
  Tensor made = allocated();
  made.copy_from(*this);
  return made;
}

Tensor Tensor::allocated() const {
  if (device() == nullptr) return {dtype(), shape_};
  Tensor made = of_type(abi_);
  std::shared_ptr<void> memory = device()->allocate(bytes());
  made.abi_.data = memory.get();
  made.owner_ = std::move(memory);
  return made;
}

void Tensor::copy_from(const Tensor& other) const {
  require(other.bytes() == bytes(), "a tensor of ", other, " cannot be copied into one of ", *this);
  require(dtype() != DType::string, "a tensor of ", *this, " cannot be overwritten");
  if (device() == nullptr && other.device() == nullptr) {
    std::memmove(raw(), other.raw(), bytes());
  } else if (bytes() > 0) {
    (device() != nullptr ? device() : other.device())->copy(*other.abi(), abi_, bytes());
  }
}

Tensor Tensor::on(Device* target) const {
  if (target == device()) return *this;
  Tensor made = of_type(abi_);
  made.set_device(target);
  made = made.allocated();
  made.copy_from(*this);
  return made;
}

Tensor Tensor::view(DType dtype, const Shape& shape, size_t offset) const {
  Tensor made = wrap(dtype, shape, raw(), owner_);
  made.set_device(device());
  made.bind(*this, offset);
  require(offset + made.bytes() <= bytes(), "a view of ", made, " at byte ", offset, " reaches outside ", *this);
  return made;
}

Tensor Tensor::converted(DType dtype) const {
  if (dtype == this->dtype()) return *this;
  require(dtype != DType::string && this->dtype() != DType::string, "the type is ", this->dtype(), ", but ", dtype,
          " is expected");
  if (!is_aligned(*this)) return aligned(*this).converted(dtype);
  const bool from_float = floats.contains(this->dtype());
  require(!from_float || floats.contains(dtype), "the type is ", this->dtype(), ", but ", dtype,
          " is expected, and floats do not convert to integers");
  Tensor made(dtype, shape_);
  if (from_float) {
    convert<double>(*this, made);
  } else if (this->dtype() == DType::uint64) {
    convert<uint64_t>(*this, made);
  } else {
    convert<int64_t>(*this, made);
  }
  return made;
}

std::string to_text(const Tensor& tensor) {
  if (tensor.is_none()) return "none";
  std::string described = to_text(tensor.dtype()) + (tensor.rank() < 0 ? "" : to_text(tensor.dims()));
  if (tensor.is_maps()) described = "maps to " + described;
  if (tensor.is_sequence()) described = "sequence of " + described;
  return tensor.is_optional() ? "optional " + described : described;
}

}  // namespace tenon
