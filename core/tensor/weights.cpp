#include "core/tensor/weights.hpp"

#include <cstring>

#include "core/support/hash.hpp"
#include "core/support/weight_file.hpp"

namespace tenon {
namespace {

/// Of a few words, spread over the bytes.
uint64_t sampled_hash(const Tensor& tensor) {
  constexpr size_t samples = 61;
  uint64_t hash = tensor.bytes();
  for (size_t i = 0; i < samples; ++i) {
    uint64_t word = 0;
    std::memcpy(&word, tensor.raw() + tensor.bytes() / samples * i, sizeof word);
    hash = mix(hash, word);
  }
  return hash;
}

bool is_large(const Tensor& tensor) {
  return tensor.has_value() && tensor.has_shape() && tensor.bytes() >= large_constant_bytes;
}

}  // namespace

bool is_aligned(const Tensor& tensor) {
  return !is_large(tensor) || reinterpret_cast<uintptr_t>(tensor.raw()) % size_of(tensor.dtype()) == 0;
}

Tensor aligned(const Tensor& tensor) {
  if (is_aligned(tensor)) return tensor;
  // By pieces, so that the file's pages and the copy are never both in memory whole.
  constexpr size_t piece = size_t{8} << 20;
  Tensor copy = tensor.allocated();
  for (size_t done = 0; done < tensor.bytes(); done += piece) {
    const size_t bytes = std::min(piece, tensor.bytes() - done);
    std::memcpy(copy.raw() + done, tensor.raw() + done, bytes);
    release_pages(tensor.raw() + done, bytes);
  }
  return copy;
}

void release_pages(const Tensor& tensor) {
  if (is_large(tensor)) release_pages(tensor.raw(), tensor.bytes());
}

Tensor ConstantPool::share(const Tensor& constant) {
  if (!is_large(constant) || constant.dtype() == DType::string) return constant;
  const uint64_t hash = sampled_hash(constant);
  const std::lock_guard lock(mutex_);
  for (auto [entry, last] = by_hash_.equal_range(hash); entry != last;) {
    const auto& [weak_owner, data, bytes] = entry->second;
    std::shared_ptr<const void> owner = weak_owner.lock();
    const bool fits =
        owner && bytes == constant.bytes() && reinterpret_cast<uintptr_t>(data) % size_of(constant.dtype()) == 0;
    if (fits && (data == constant.raw() || std::memcmp(data, constant.raw(), bytes) == 0)) {
      return Tensor::wrap(constant.dtype(), constant.shape(), data, std::move(owner));
    }
    entry = owner ? std::next(entry) : by_hash_.erase(entry);
  }
  by_hash_.emplace(hash, Entry{constant.owner(), constant.raw(), constant.bytes()});
  return constant;
}

}  // namespace tenon
