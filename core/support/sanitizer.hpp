// Telling AddressSanitizer about memory that is not handed out by malloc.
#pragma once

#include <cstddef>
#include <cstdint>

// GCC defines this itself.
#if !defined(__SANITIZE_ADDRESS__) && defined(__has_feature)
#if __has_feature(address_sanitizer)
#define TENON_CLANG_SANITIZES_ADDRESSES
#endif
#endif

#if defined(__SANITIZE_ADDRESS__) || defined(TENON_CLANG_SANITIZES_ADDRESSES)
#include <sanitizer/asan_interface.h>

namespace tenon {

inline constexpr bool has_address_sanitizer = true;

/// The sanitizer reports any access to bytes that are not reachable.
inline void set_reachable(const void* start, size_t bytes, bool reachable) {
  // It keeps one state for each 8 bytes, in which only a prefix can be reachable.
  const size_t before = reinterpret_cast<uintptr_t>(start) % 8;
  (reachable ? __asan_unpoison_memory_region : __asan_poison_memory_region)(static_cast<const char*>(start) - before,
                                                                            before + bytes);
}

}  // namespace tenon
#else
namespace tenon {

inline constexpr bool has_address_sanitizer = false;
inline void set_reachable(const void* /*start*/, size_t /*bytes*/, bool /*reachable*/) {}

}  // namespace tenon
#endif
