// Launches that several ops are made of. Each is planned for one set of shapes.
#pragma once

#include <optional>

#include "plugins/gpu/launch.hpp"

namespace tenon::gpu {

/// Copies a box of elements between two strided places.
class BoxCopy {
 public:
  BoxCopy(const Prepare& p, const Shape& box, const Strides& to, const Strides& from);
  /// Between dense tensors.
  BoxCopy(const Prepare& p, int64_t count) : BoxCopy(p, {count}, {1}, {1}) {}

  /// Without a source, it writes zeros.
  void operator()(Array to, Array from = {}) const;

 private:
  Layout layout_;
  int source_axis_;  // along which the source runs, if the destination does not; otherwise 0
  Kernel copy_;
  Kernel transpose_;
};

/// Combines the elements of a strided tensor along the axes on which `kept` is 1, into a dense one.
class Reduction {
 public:
  Reduction(const Prepare& p, DType dtype, int how, const Shape& shape, const Strides& strides, const Shape& kept,
            bool averages = false);

  void operator()(const Call& call, Array to, Array from) const;

 private:
  struct Pass {
    Pass(const Layout& kept_axes, const Layout& reduced_axes, bool may_split);

    Layout kept;
    Layout reduced;
    bool along;
    int64_t lanes;
    int64_t groups;
    int64_t parts;
  };

  int how_;
  Pass first_;
  Pass second_;  // joins the first's parts
  int64_t divisor_;
  Workspace partial_;
  Kernel kernel_;
};

/// Marks a node whose products may round their operands to TF32.
inline constexpr const char* tf32_annotation = "__tf32";

Rounding allowed_rounding(const AttributeReader& node);

/// Matrix products, by the vendor's BLAS where they are large.
class Multiply {
 public:
  Multiply(const Prepare& p, DType dtype, const Products& products);
  /// Operands 0 and 1 of `batch` are the matrices of a and b.
  Multiply(const Prepare& p, DType dtype, const Products& products, const Layout& batch);

  void operator()(Array a, Array b, Array c) const;

 private:
  Products products_;
  Layout batch_;
  Stream* stream_;
  std::optional<Kernel> kernel_;  // absent where the BLAS serves
};

/// A node's window over channels-last images. `image`, `positions` and `kernel` are sizes of the spatial axes.
Window make_window(const AttributeReader& node, const Shape& image, const Shape& positions, const Shape& kernel,
                   int64_t channels);

/// Of a channels-last tensor.
inline Shape spatial_shape(TypeView x) { return x.shape().slice(1, x.rank() - 1); }

}  // namespace tenon::gpu
