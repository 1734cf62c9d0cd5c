// Large constants, which may lie in a mapped file at any address.
#pragma once

#include <mutex>
#include <unordered_map>

#include "tenon/tensor.hpp"

namespace tenon {

/// A smaller constant is always in memory of its own, and is not worth sharing or dropping early.
inline constexpr size_t large_constant_bytes = size_t{16} << 10;

/// Whether its elements can be read as their type, and not only as bytes.
bool is_aligned(const Tensor& tensor);
/// Itself, or an aligned copy.
Tensor aligned(const Tensor& tensor);
/// For a constant that will not be read again soon.
void release_pages(const Tensor& tensor);

/// What the programs of one session have derived from its weights, such as their packed forms. It keeps none alive.
class ConstantPool {
 public:
  /// The same elements, in the memory of an earlier constant if one has equal bytes.
  Tensor share(const Tensor& constant);

 private:
  struct Entry {
    std::weak_ptr<const void> owner;
    const std::byte* data;
    size_t bytes;
  };

  std::mutex mutex_;
  std::unordered_multimap<uint64_t, Entry> by_hash_;
};

}  // namespace tenon
