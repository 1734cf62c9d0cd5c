// Shapes: concrete ones for kernels, and partly known ones for shape rules.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "tenon/abi.h"
#include "tenon/sdk/error.hpp"

namespace tenon {

inline constexpr int max_rank = 16;

/// One T for each axis of a tensor, stored inline.
template <class T>
class PerAxis {
 public:
  using value_type = T;

  PerAxis() = default;
  PerAxis(std::initializer_list<T> items) : PerAxis(items.begin(), items.end()) {}
  PerAxis(const std::vector<int64_t>& items) : PerAxis(items.begin(), items.end()) {}
  template <class Iterator, class = decltype(*std::declval<Iterator>())>
  PerAxis(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(T(*first));
  }
  static PerAxis filled(int64_t count, T item) {
    PerAxis made;
    for (int64_t i = 0; i < count; ++i) made.push_back(item);
    return made;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() { return items_; }
  T* end() { return items_ + size_; }
  const T* begin() const { return items_; }
  const T* end() const { return items_ + size_; }

  /// A negative axis counts from the end. An axis out of range is an error.
  T& operator[](int64_t axis) { return items_[checked(axis)]; }
  const T& operator[](int64_t axis) const { return items_[checked(axis)]; }

  /// Axes [first, last), clamped to the rank.
  PerAxis slice(int first, int last = max_rank) const {
    last = std::clamp(last, 0, size_);
    return {items_ + std::clamp(first, 0, last), items_ + last};
  }

  void push_back(T item) {
    require(size_ < max_rank, "a tensor's rank is over the limit of ", max_rank);
    items_[size_++] = item;
  }
  PerAxis& append(const PerAxis& more) & {
    for (T item : more) push_back(item);
    return *this;
  }
  PerAxis append(const PerAxis& more) && { return append(more); }
  void insert(int axis, T item) {
    push_back(item);
    std::rotate(items_ + checked(axis), end() - 1, end());
  }
  void erase(int axis) {
    T* gap = items_ + checked(axis);
    std::copy(gap + 1, end(), gap);
    --size_;
  }

  /// The product of axes [first, last).
  T product(int first = 0, int last = max_rank) const {
    T result = 1;
    for (int axis = first; axis < std::min(last, size_); ++axis) result = result * items_[axis];
    return result;
  }

  friend bool operator==(const PerAxis& a, const PerAxis& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }
  friend bool operator!=(const PerAxis& a, const PerAxis& b) { return !(a == b); }
  friend std::string to_text(const PerAxis& items) { return "[" + join(items) + "]"; }

 private:
  int64_t checked(int64_t axis) const {
    if (axis < -size_ || axis >= size_) fail("axis ", +axis, " is out of range for the shape ", *this);
    return axis < 0 ? axis + size_ : axis;
  }

  int size_ = 0;
  T items_[max_rank] = {};
};

/// A size that may be unknown. Arithmetic on an unknown size gives an unknown one, and overflow is an error.
/// Copying keeps an unknown size's identity, so that the host can tell that two sizes are the same.
class Dim {
 public:
  constexpr Dim() = default;
  constexpr Dim(int64_t size) : raw_(size) {}

  constexpr bool known() const { return raw_ > TENON_UNKNOWN; }
  /// The size, if known.
  constexpr int64_t raw() const { return raw_; }

  /// Certainly equal. Its opposite is differs(), not `!`.
  friend constexpr bool operator==(Dim a, Dim b) { return a.raw_ == b.raw_ && a.raw_ != TENON_UNKNOWN; }
  /// Certainly not equal.
  friend constexpr bool differs(Dim a, Dim b) { return a.known() && b.known() && a.raw_ != b.raw_; }

  friend Dim operator+(Dim a, Dim b) {
    if (a == 0 || b == 0) return a == 0 ? b : a;
    int64_t sum = 0;
    return a.known() && b.known() ? checked(__builtin_add_overflow(a.raw_, b.raw_, &sum), sum) : Dim();
  }
  friend Dim operator-(Dim a, Dim b) { return b.known() ? a + -b.raw_ : Dim(); }
  friend Dim operator*(Dim a, Dim b) {
    if (a == 1 || b == 1) return a == 1 ? b : a;
    int64_t product = 0;
    return a.known() && b.known() ? checked(__builtin_mul_overflow(a.raw_, b.raw_, &product), product) : Dim();
  }
  /// Rounds towards zero.
  friend Dim operator/(Dim a, Dim b) {
    if (b == 1) return a;
    require(b.raw_ != 0, "a size is divided by zero");
    return a.known() && b.known() ? Dim(a.raw_ / b.raw_) : Dim();
  }

  friend std::string to_text(Dim dim) { return dim.known() ? std::to_string(dim.raw_) : "?"; }

 private:
  static Dim checked(bool overflowed, const int64_t& result) {
    require(!overflowed && result > TENON_UNKNOWN, "a size is too large: it overflows 64 bits");
    return result;
  }

  int64_t raw_ = TENON_UNKNOWN;
};

using Shape = PerAxis<int64_t>;
using Strides = PerAxis<int64_t>;
using Dims = PerAxis<Dim>;
using Ints = std::vector<int64_t>;

inline Dims unknown_dims(int64_t rank) { return Dims::filled(rank, Dim()); }

inline bool all_known(const Dims& dims) {
  return std::all_of(dims.begin(), dims.end(), [](Dim dim) { return dim.known(); });
}

/// Certainly not equal.
inline bool differs(const Dims& a, const Dims& b) {
  return !std::equal(a.begin(), a.end(), b.begin(), b.end(), [](Dim x, Dim y) { return !differs(x, y); });
}

/// What is known of two sizes that must be equal; `what` names them in the error.
inline Dim same(Dim a, Dim b, const char* what) {
  require(!differs(a, b), what, " must match, but are ", a, " and ", b);
  return b.known() || a.raw() == TENON_UNKNOWN ? b : a;
}

/// Turns an axis in [-rank, rank) into one in [0, rank).
inline int normalize_axis(int64_t axis, int rank) {
  require(axis >= -rank && axis < rank, "axis ", axis, " is out of range for rank ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

/// NumPy's rule.
inline Dims broadcast(const Dims& a, const Dims& b) {
  Dims result = a.size() >= b.size() ? a : b;
  for (int back = -std::min(a.size(), b.size()); back < 0; ++back) {
    const Dim x = a[back];
    const Dim y = b[back];
    if (x == 1 || y == 1 || x == y) {
      result[back] = x == 1 ? y : x;
    } else {
      require(!differs(x, y), "the shapes ", a, " and ", b, " do not broadcast");
      result[back] = x.known() ? x : y.known() ? y : Dim();
    }
  }
  return result;
}

inline Strides row_major(const Shape& shape) {
  Strides strides = Strides::filled(shape.size(), 1);
  for (int axis = shape.size() - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

/// The strides that read a tensor of shape `from` as one of shape `to`.
inline Strides broadcast_strides(const Shape& from, const Shape& to) {
  const Strides dense = row_major(from);
  Strides strides = Strides::filled(to.size(), 0);
  for (int back = -from.size(); back < 0; ++back) strides[back] = from[back] == 1 ? 0 : dense[back];
  return strides;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace tenon
