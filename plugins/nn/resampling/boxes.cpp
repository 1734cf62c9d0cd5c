// Ops on boxes: RoiAlign, MaxRoiPool and NonMaxSuppression.
#include <cmath>

#include "tenon/pack.hpp"

namespace tenon {
namespace {

/// A pixel of a channel, or a position along one axis, and its weight.
struct Term {
  int64_t index;
  double weight;
};

using Terms = std::vector<Term>;

/// Both ways of pooling a region make each bin the sum or the maximum of weighted pixels, which are the products of
/// the terms of its row and of its column.
class RegionPooler {
 public:
  explicit RegionPooler(const AttributeReader& node)
      : mode_(node.attribute<std::string_view>("mode")),
        scale_(node.attribute<double>("spatial_scale")),
        sampling_ratio_(node.attribute<int64_t>("sampling_ratio")),
        half_pixel_(node.attribute<std::string_view>("coordinate_transformation_mode") == "half_pixel") {}

  bool averages() const { return mode_ == "avg"; }

  /// The terms of one of the `bins` into which [start, end] is cut, along an axis of `size` pixels.
  Terms terms(double start, double end, int64_t bin, int64_t bins, int64_t size) const {
    // Bounds the samples of a bin, and keeps coordinates within what an integer holds.
    constexpr double coordinate_limit = 1 << 20;
    require(std::abs(start * scale_) < coordinate_limit && std::abs(end * scale_) < coordinate_limit, "a region from ",
            start, " to ", end, " is out of range");
    if (mode_ == "whole_pixels") return whole_pixels(start * scale_, end * scale_, bin, bins, size);
    const double extent = half_pixel_ ? (end - start) * scale_ : std::max((end - start) * scale_, 1.0);
    const double width = extent / static_cast<double>(bins);
    return samples(start * scale_ - (half_pixel_ ? 0.5 : 0) + static_cast<double>(bin) * width, width, size);
  }

 private:
  static Terms whole_pixels(double start, double end, int64_t bin, int64_t bins, int64_t size) {
    const int64_t first = std::lround(start);
    const int64_t extent = std::max<int64_t>(std::lround(end) - first + 1, 1);
    const int64_t last = std::min(first + ceil_div((bin + 1) * extent, bins), size);
    Terms found;
    for (int64_t i = std::max<int64_t>(first + bin * extent / bins, 0); i < last; ++i) found.push_back({i, 1});
    return found;
  }

  /// Evenly spaced points, each between two pixels. One that is over a pixel outside the image counts as 0.
  Terms samples(double start, double width, int64_t size) const {
    const double count = sampling_ratio_ > 0 ? static_cast<double>(sampling_ratio_) : std::ceil(width);
    Terms found;
    for (int64_t i = 0; static_cast<double>(i) < count && size > 0; ++i) {
      const double x = start + (static_cast<double>(i) + 0.5) * width / count;
      const double share = x < -1 || x > static_cast<double>(size) ? 0 : averages() ? 1 / count : 1;
      const double inside = std::clamp(x, 0.0, static_cast<double>(size - 1));
      const auto below = static_cast<int64_t>(inside);
      const double fraction = inside - static_cast<double>(below);
      found.push_back({below, share * (1 - fraction)});
      found.push_back({std::min(below + 1, size - 1), share * fraction});
    }
    return found;
  }

  std::string_view mode_;
  double scale_;
  int64_t sampling_ratio_;
  bool half_pixel_;
};

/// Calls f(input element, output element, weight) for each term of one region that reaches the output.
template <class T, class F>
void for_region_terms(const Call& call, const RegionPooler& pooler, const Shape& pooled, int64_t region, const F& f) {
  const Shape shape = call.input(0).shape();
  const T* x = call.in<T>(0);
  const T* box = call.in<T>(1) + 4 * region;
  const int64_t image = call.in<int64_t>(2)[region];
  require(image >= 0 && image < shape[0], "region ", region, " has the batch index ", image, ", but X has the shape ",
          shape);
  Terms terms;
  for (int64_t bin = 0; bin < pooled.product(2); ++bin) {
    terms.clear();
    const Terms columns = pooler.terms(box[0], box[2], bin % pooled[3], pooled[3], shape[3]);
    for (const Term& row : pooler.terms(box[1], box[3], bin / pooled[3], pooled[2], shape[2])) {
      for (const Term& column : columns)
        terms.push_back({row.index * shape[3] + column.index, row.weight * column.weight});
    }
    for (int64_t channel = 0; channel < shape[1] && !terms.empty(); ++channel) {
      const int64_t plane = (image * shape[1] + channel) * shape.product(2);
      const int64_t output = (region * shape[1] + channel) * pooled.product(2) + bin;
      if (pooler.averages()) {
        for (const Term& term : terms) f(plane + term.index, output, term.weight);
        continue;
      }
      const Term best = *std::max_element(terms.begin(), terms.end(), [&](const Term& a, const Term& b) {
        return a.weight * x[plane + a.index] < b.weight * x[plane + b.index];
      });
      f(plane + best.index, output, best.weight);
    }
  }
}

/// X picks the maxima. What is pooled is the fourth input if there is one, and otherwise X.
template <class T>
void pool_regions(Call& call, T /*type*/) {
  const RegionPooler pooler(call);
  const T* values = call.in<T>(call.input(3) ? 3 : 0);
  T* y = call.out<T>(0);
  std::fill_n(y, call.output(0).count(), T{0});
  const Shape pooled = call.output(0).shape();
  parallel_for(pooled[0], 1, [&](int64_t begin, int64_t end) {
    for (int64_t region = begin; region < end; ++region) {
      for_region_terms<T>(call, pooler, pooled, region, [&](int64_t input, int64_t output, double weight) {
        y[output] += static_cast<T>(weight) * values[input];
      });
    }
  });
}

/// Regions overlap, so one thread sums the gradient.
template <class T>
void unpool_regions(Call& call, T /*type*/) {
  const RegionPooler pooler(call);
  const T* dy = call.in<T>(3);
  T* dx = call.out<T>(0);
  std::fill_n(dx, call.output(0).count(), T{0});
  const Shape pooled = call.input(3).shape();
  for (int64_t region = 0; region < pooled[0]; ++region) {
    for_region_terms<T>(call, pooler, pooled, region, [&](int64_t input, int64_t output, double weight) {
      dx[input] += static_cast<T>(weight) * dy[output];
    });
  }
}

/// RegionPool and RegionPoolGrad are linear in the input `linear`, and each is the other's adjoint.
void adjoint_gradient(Gradient& g, const char* adjoint, int linear) {
  g.set(linear, emit(adjoint, {g.input(0), g.input(1), g.input(2), g.output_grad(0)}, g.attributes()));
  if (linear != 0) g.zero(0);
  g.zero(1);
}

Dims region_pool_dims(const Infer& c) {
  const Dim regions = same(c.dims(1, "rois", 2)[0], c.dims(2, "batch_indices", 1)[0], "the counts of rois and indices");
  c.expect(1, "rois", {regions, 4});
  const Ints bins{c.attribute<int64_t>("output_height"), c.attribute<int64_t>("output_width")};
  require(bins[0] > 0 && bins[1] > 0, "the pooled shape must be positive, but is ", bins);
  return {regions, c.dims(0, "X", 4)[1], bins[0], bins[1]};
}

Op region_schema(Op op) {
  return op.input("X", "T")
      .input("rois", "T", param::setting)
      .input("batch_indices", DType::int64)
      .output("Y", "T")
      .type("T", floats)
      .attribute("output_height", 1)
      .attribute("output_width", 1)
      .attribute("sampling_ratio", 0)
      .attribute("spatial_scale", 1.0F);
}

Op region_kernel_schema(const Pack& pack, const char* name) {
  return region_schema(pack.op("ai.tenon", name, 1))
      .choice("mode", {"avg", "max", "whole_pixels"})
      .choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"});
}

Op roi_align_schema(const Pack& pack, int since) {
  return region_schema(pack.op("RoiAlign", since))
      .doc("Pools bilinear samples of each region into a fixed number of bins.")
      .choice("mode", {"avg", "max"})
      .example("[2, 2, 6, 6], [2, 4]{0, 1, 4, 5, 1, 1, 3, 2}, [2]{1, 0} <output_height = 2, output_width = 2>");
}

Values max_roi_pool(Rule& r) {
  const auto bins = r.attribute<Ints>("pooled_shape");
  require(bins.size() == 2, "pooled_shape is ", bins, ", but a height and a width are expected");
  const Value images = cast(squeeze(slice(r.input(1), 1, 0, 1), {1}), DType::int64);
  return emit("ai.tenon.RegionPool", {r.input(0), slice(r.input(1), 1, 1, INT64_MAX), images},
              {{"mode", "whole_pixels"},
               {"output_height", bins[0]},
               {"output_width", bins[1]},
               {"spatial_scale", r.attribute<double>("spatial_scale")}});
}

/// The lower and upper bounds along two axes.
struct Box {
  Box(const float* given, bool centered) {
    for (int axis = 0; axis < 2; ++axis) {
      const float a = centered ? given[axis] - given[axis + 2] / 2 : given[axis];
      const float b = centered ? given[axis] + given[axis + 2] / 2 : given[axis + 2];
      low[axis] = std::min(a, b);
      high[axis] = std::max(a, b);
    }
  }

  float area() const { return (high[0] - low[0]) * (high[1] - low[1]); }

  float intersection_over_union(const Box& other) const {
    float shared = 1;
    for (int axis = 0; axis < 2; ++axis) {
      shared *= std::max(std::min(high[axis], other.high[axis]) - std::max(low[axis], other.low[axis]), 0.0F);
    }
    return shared > 0 ? shared / (area() + other.area() - shared) : 0;
  }

  float low[2], high[2];
};

template <class T>
T setting(const Call& call, int input, T fallback) {
  return call.input(input) && call.input(input).count() > 0 ? call.input(input).scalar<T>() : fallback;
}

void non_max_suppression(Call& call) {
  const Shape shape = call.input(1).shape();
  const auto limit = setting<int64_t>(call, 2, 0);
  const auto iou_threshold = setting<float>(call, 3, 0);
  const auto score_threshold = setting<float>(call, 4, -INFINITY);
  require(iou_threshold >= 0 && iou_threshold <= 1, "iou_threshold is ", iou_threshold, ", but must be in [0, 1]");
  const bool centered = call.attribute<bool>("center_point_box");

  Ints selected;
  Ints candidates;
  std::vector<Box> kept;
  for (int64_t list = 0; list < shape.product(0, 2); ++list) {
    const int64_t image = list / shape[1];
    const float* scores = call.in<float>(1) + list * shape[2];
    candidates.clear();
    for (int64_t i = 0; i < shape[2]; ++i) {
      if (scores[i] > score_threshold) candidates.push_back(i);
    }
    std::sort(candidates.begin(), candidates.end(),
              [&](int64_t a, int64_t b) { return scores[a] != scores[b] ? scores[a] > scores[b] : a < b; });
    kept.clear();
    for (const int64_t candidate : candidates) {
      if (std::ssize(kept) >= limit) break;
      const Box box(call.in<float>(0) + (image * shape[2] + candidate) * 4, centered);
      const auto suppresses = [&](const Box& other) { return box.intersection_over_union(other) > iou_threshold; };
      if (std::any_of(kept.begin(), kept.end(), suppresses)) continue;
      kept.push_back(box);
      for (const int64_t index : {image, list % shape[1], candidate}) selected.push_back(index);
    }
  }
  std::copy(selected.begin(), selected.end(), call.allocate(0, {std::ssize(selected) / 3, 3}).data<int64_t>());
}

}  // namespace

TENON_OPS(pack) {
  region_kernel_schema(pack, "RegionPool")
      .doc("RoiAlign, or in the mode whole_pixels MaxRoiPool. As in torchvision, the regions get no gradient.")
      .input("values", "T", param::optional)
      .shape([](Infer& c) {
        c.set(0, region_pool_dims(c));
        c.expect(3, "values", c.input(0).dims());
      })
      .gradient([](Gradient& g) { adjoint_gradient(g, "ai.tenon.RegionPoolGrad", g.input(3) ? 3 : 0); })
      .kernel<float, double>([](Call& call, auto type) { pool_regions(call, type); });

  region_kernel_schema(pack, "RegionPoolGrad")
      .doc("The gradient of RegionPool.")
      .input("dY", "T")
      .shape([](Infer& c) {
        c.expect(3, "dY", region_pool_dims(c));
        like_input(c);
      })
      .gradient([](Gradient& g) { adjoint_gradient(g, "ai.tenon.RegionPool", 3); })
      .kernel<float, double>([](Call& call, auto type) { unpool_regions(call, type); });

  roi_align_schema(pack, 16)
      .choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"})
      .expansion([](Rule& r) { return emit("ai.tenon.RegionPool", r.inputs(), r.attributes()); });
  roi_align_schema(pack, 10).expansion([](Rule& r) {
    Attributes attributes = r.attributes();
    attributes.emplace_back("coordinate_transformation_mode", "output_half_pixel");
    return emit("RoiAlign", r.inputs(), attributes);
  });

  pack.op("MaxRoiPool", 1)
      .doc("The maximum over each bin of each region, whose rows are (image, x1, y1, x2, y2).")
      .input("X", "T")
      .input("rois", "T", param::setting)
      .output("Y", "T")
      .type("T", floats)
      .required<Ints>("pooled_shape")
      .attribute("spatial_scale", 1.0F)
      .expansion(max_roi_pool)
      .example("[1, 2, 6, 6], [1, 5]{0, 0, 1, 4, 5} <pooled_shape = [2, 2]>");

  pack.op("NonMaxSuppression", 10)
      .doc("Picks boxes by falling score, skipping those that overlap a picked one too much.")
      .input("boxes", DType::float32)
      .input("scores", DType::float32)
      .input("max_output_boxes_per_class", DType::int64, param::optional)
      .input("iou_threshold", DType::float32, param::optional | param::setting)
      .input("score_threshold", DType::float32, param::optional | param::setting)
      .output("selected_indices", DType::int64)
      .attribute("center_point_box", 0)
      .shape([](Infer& c) {
        const Dims scores = c.dims(1, "scores", 3);
        c.expect(0, "boxes", {scores[0], scores[2], 4});
        c.set(0, {Dim(), 3});
      })
      .kernel<float>(non_max_suppression)
      .example("[1, 9, 4], [1, 2, 9], [1]{3}, [1]{0.3}");
}

}  // namespace tenon
