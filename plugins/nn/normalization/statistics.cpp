#include "plugins/nn/normalization/statistics.hpp"

#include <cmath>

#include "plugins/nn/normalization/row_kernels.hpp"

namespace tenon {
namespace {

/// The images as matrices with a column for each channel: one for the batch, or one for each image. A matrix is cut
/// into parts, whose sums are taken in float and combined in double. The parts do not depend on the threads.
class Columns {
 public:
  explicit Columns(Prepare& p)
      : channels_(p.input(0).size(-1)),
        groups_(p.attribute_or("groups", channels_)),
        width_(channels_ / std::max<int64_t>(groups_, 1)),
        matrices_(p.has_attribute("groups") ? p.input(0).size(0) : 1),
        rows_(p.input(0).shape().product(p.has_attribute("groups") ? 1 : 0, p.input(0).rank() - 1)),
        parts_(ceil_div(rows_, std::clamp(matrices_ * rows_ / usual_parts, min_part_rows, max_part_rows))),
        part_rows_(ceil_div(rows_, std::max<int64_t>(parts_, 1))),
        epsilon_(p.attribute<double>("epsilon")),
        activation_(norm_activation(p)),
        sums_(p.scratch<float>(matrices_ * parts_ * 2 * channels_)),
        by_channel_(p.scratch<float>(matrices_ * vector_count * channels_)) {}

  void forward(const Call& call) const {
    const float* x = call.in<float>(0);
    for_parts([&](const Part& part) {
      row_kernels().column_moments(part.rows, channels_, x + part.first, sums(call, part.matrix, part.index));
    });
    for_groups([&](int64_t matrix, int64_t group) {
      const int64_t at = matrix * groups_ + group;
      take_statistics(call, matrix, group, call.out<float>(1)[at], call.out<float>(2)[at]);
      spread(call, matrix, group, call.out<float>(1)[at], call.out<float>(2)[at]);
    });
    for_parts([&](const Part& part) {
      row_kernels().normalize_columns(norm(call, part.matrix), part.rows, x + part.first,
                                      call.out<float>(0) + part.first);
    });
  }

  void backward(const Call& call) const {
    const float* x = call.in<float>(0);
    const float* dy = call.in<float>(5);
    float* dx = call.out<float>(0);
    for (int64_t at = 0; at < matrices_ * groups_; ++at) {
      spread(call, at / groups_, at % groups_, call.in<float>(3)[at], call.in<float>(4)[at]);
    }
    for_parts([&](const Part& part) {
      row_kernels().column_gradient_sums(norm(call, part.matrix), part.rows, x + part.first, dy + part.first,
                                         dx + part.first, sums(call, part.matrix, part.index));
    });
    for_groups([&](int64_t matrix, int64_t group) { fit_gradient(call, matrix, group); });
    for_parts([&](const Part& part) {
      row_kernels().normalize_gradient_columns(norm(call, part.matrix), part.rows, x + part.first, dy + part.first,
                                               vector(call, part.matrix, offsets), dx + part.first);
    });
    for (const int output : {1, 2}) {
      float* total = call.out<float>(output);
      std::fill_n(total, channels_, 0.0F);
      for (int64_t matrix = 0; matrix < matrices_; ++matrix) {
        const float* own = vector(call, matrix, output == 1 ? scale_gradients : bias_gradients);
        std::transform(total, total + channels_, own, total, std::plus());
      }
    }
  }

 private:
  static constexpr int64_t usual_parts = 32;      // enough for the threads
  static constexpr int64_t min_part_rows = 64;    // beside which the two rows of sums are small
  static constexpr int64_t max_part_rows = 1024;  // whose sums lose few digits in float

  /// What is kept for each channel of each matrix.
  enum Vector { means, gains, offsets, slopes, scale_gradients, bias_gradients, vector_count };

  struct Part {
    int64_t matrix, index;
    int64_t first;  // element
    int64_t rows;
  };

  Part part_at(int64_t matrix, int64_t index) const {
    const int64_t row = std::min(index * part_rows_, rows_ - 1);
    const int64_t rows = std::clamp<int64_t>(rows_ - index * part_rows_, 0, part_rows_);
    return {matrix, index, (matrix * rows_ + row) * channels_, rows};
  }
  float* sums(const Call& call, int64_t matrix, int64_t part) const {
    return sums_(call) + (matrix * parts_ + part) * 2 * channels_;
  }
  float* vector(const Call& call, int64_t matrix, Vector which) const {
    return by_channel_(call) + (matrix * vector_count + which) * channels_;
  }
  ColumnNorm norm(const Call& call, int64_t matrix) const {
    return {channels_, vector(call, matrix, means), vector(call, matrix, gains), call.in<float>(2), activation_};
  }
  double inverse_deviation(float variance) const { return 1 / std::sqrt(variance + epsilon_); }

  template <class F>
  void for_parts(const F& f) const {
    parallel_for(matrices_ * parts_, ceil_div(row_grain, part_rows_ * channels_ + 1), [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) f(part_at(task / parts_, task % parts_));
    });
  }

  template <class F>
  void for_groups(const F& f) const {
    parallel_for(matrices_ * groups_, ceil_div(row_grain / 4, parts_ * width_ + 1), [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) f(task / groups_, task % groups_);
    });
  }

  /// Each part's moments are about its own first row. This moves them to the group's first element.
  void take_statistics(const Call& call, int64_t matrix, int64_t group, float& mean, float& variance) const {
    mean = variance = 0;
    if (rows_ * width_ == 0) return;
    const float* x = call.in<float>(0);
    const double origin = x[matrix * rows_ * channels_ + group * width_];
    double sum = 0;
    double squares = 0;
    for (int64_t index = 0; index < parts_; ++index) {
      const Part part = part_at(matrix, index);
      const float* own = sums(call, matrix, index);
      for (int64_t c = group * width_; c < (group + 1) * width_; ++c) {
        const double shift = x[part.first + c] - origin;
        const double moved = own[c] + shift * static_cast<double>(part.rows);
        sum += moved;
        squares += own[channels_ + c] + shift * (own[c] + moved);
      }
    }
    const auto count = static_cast<double>(rows_ * width_);
    mean = static_cast<float>(origin + sum / count);
    variance = static_cast<float>(std::max((squares - sum * sum / count) / count, 0.0));
  }

  /// Gives a group's statistics to its channels.
  void spread(const Call& call, int64_t matrix, int64_t group, float mean, float variance) const {
    const double inverse = inverse_deviation(variance);
    for (int64_t c = group * width_; c < (group + 1) * width_; ++c) {
      vector(call, matrix, means)[c] = mean;
      vector(call, matrix, gains)[c] = static_cast<float>(call.in<float>(1)[c] * inverse);
    }
  }

  // With n the normalized input and h = g scale: dx = (h - mean(h) - n mean(h n)) / deviation.
  void fit_gradient(const Call& call, int64_t matrix, int64_t group) const {
    const double inverse = inverse_deviation(call.in<float>(4)[matrix * groups_ + group]);
    double of_h = 0;
    double of_h_n = 0;
    for (int64_t c = group * width_; c < (group + 1) * width_; ++c) {
      double plain = 0;
      double products = 0;
      for (int64_t index = 0; index < parts_; ++index) {
        plain += sums(call, matrix, index)[c];
        products += sums(call, matrix, index)[channels_ + c];
      }
      vector(call, matrix, bias_gradients)[c] = static_cast<float>(plain);
      vector(call, matrix, scale_gradients)[c] = static_cast<float>(products * inverse);
      of_h += call.in<float>(1)[c] * plain;
      of_h_n += call.in<float>(1)[c] * products * inverse;
    }
    const double share = inverse / static_cast<double>(rows_ * width_);
    std::fill_n(vector(call, matrix, offsets) + group * width_, width_, static_cast<float>(of_h * share));
    std::fill_n(vector(call, matrix, slopes) + group * width_, width_, static_cast<float>(of_h_n * inverse * share));
  }

  int64_t channels_, groups_, width_, matrices_, rows_, parts_, part_rows_;
  double epsilon_;
  Activation activation_;
  Scratch<float> sums_, by_channel_;
};

}  // namespace

Activation norm_activation(const AttributeReader& node) {
  if (node.attribute<bool>("relu")) return Activation::relu;
  const auto name = node.attribute<std::string_view>("smooth");
  return name == "swish" ? Activation::swish : name == "gelu" ? Activation::gelu : Activation::none;
}

Run prepare_normalize_columns(Prepare& p) {
  p.may_overwrite(0, 0);
  return [columns = Columns(p)](Call& call) { columns.forward(call); };
}

Run prepare_normalize_columns_gradient(Prepare& p) {
  p.may_overwrite(0, 5);
  return [columns = Columns(p)](Call& call) { columns.backward(call); };
}

}  // namespace tenon
