// Tensors of strings. An element is a pointer, so kernels move it as they move numbers.
#include "tenon/sdk/tensor_view.hpp"
#include "tenon/tensor.hpp"

namespace tenon {
namespace {

/// Owns the elements and what they point to. As a deleter, it marks the tensors that need no other memory.
struct StringStorage {
  void operator()(const void* /*elements*/) const {}

  std::vector<const TenonString*> elements;
  std::vector<TenonString> records;
  std::unique_ptr<char[]> chars;  // so that the storage can only be moved
};

}  // namespace

Tensor::Tensor(const Shape& shape, const std::vector<std::string_view>& items) {
  *this = of_type(DType::string);
  set_shape(shape);
  require(count() == std::ssize(items), items.size(), " elements do not fill the shape ", shape);
  int64_t length = 0;
  for (const std::string_view item : items) length += std::ssize(item);
  require(length <= max_tensor_bytes(), "the ", length, " characters of a tensor of ", *this,
          " are too many for this machine's ", max_tensor_bytes(), " bytes of memory");

  StringStorage storage;
  storage.elements.reserve(items.size() + 1);  // even an empty tensor has an address
  storage.records.reserve(items.size());
  storage.chars = std::make_unique<char[]>(length);
  char* next = storage.chars.get();
  for (const std::string_view item : items) {
    storage.elements.push_back(&storage.records.emplace_back(TenonString{next, item.size()}));
    next = std::copy(item.begin(), item.end(), next);
  }
  bind(storage.elements.data());
  owner_ = std::shared_ptr<const void>(abi_.data, std::move(storage));
}

Tensor::Tensor(const Shape& shape, const std::vector<std::string>& items)
    : Tensor(shape, std::vector<std::string_view>(items.begin(), items.end())) {}

std::vector<std::string_view> Tensor::strings() const {
  require(has_value(), "a tensor of ", *this, " has no data");
  std::vector<std::string_view> items(count());
  for (int64_t i = 0; i < count(); ++i) items[i] = detail::string_at(abi_, i);
  return items;
}

bool Tensor::borrows_strings() const {
  return dtype() == DType::string && !is_sequence() && std::get_deleter<StringStorage>(owner_) == nullptr;
}

}  // namespace tenon
