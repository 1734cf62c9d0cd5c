// Pooling of channels-last images, on the calling thread.
#pragma once

#include "plugins/common/window.hpp"

namespace tenon {

enum class PoolKind { maximum, average, average_with_padding, sum };

struct Pool {
  Window window;
  int64_t channels;
  PoolKind kind;
};

template <class T>
struct PoolKernels {
  void (*forward)(const Pool&, Span pixels, const T* x, T* y);
  /// For some channels of one image. Only a maximum reads x and y, and gives each gradient to the first tap that has
  /// it.
  void (*backward)(const Pool&, int64_t image, Span channels, const T* x, const T* y, const T* dy, T* dx);
};

const PoolKernels<float>& pool_kernels(float type);
const PoolKernels<double>& pool_kernels(double type);

}  // namespace tenon
