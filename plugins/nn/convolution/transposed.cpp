// The adjoint of a convolution: ConvTranspose, and the gradient of a strided Conv for its input.
//
// Along each axis, the pixels that leave the same remainder by the stride are reached by the same taps. Each such phase
// of the result is a plain convolution by those taps, mirrored, so no product with a zero is computed.
#include <numeric>

#include "plugins/common/thread_work.hpp"
#include "plugins/nn/convolution/channels_last.hpp"
#include "plugins/nn/convolution/winograd.hpp"
#include "plugins/nn/workspace.hpp"

namespace tenon {
namespace {

/// The taps first, first + step, ... along one axis.
struct PhaseTaps {
  int64_t first, step, count;
};

/// The filters of a phase, as those of a plain convolution.
struct Phase {
  std::vector<PhaseTaps> axes;
  FilterShape filter;
  int64_t offset;  // among the packed filters
};

/// How a node's filters are packed.
class PhasedFilter {
 public:
  PhasedFilter(const AttributeReader& node, const Dims& dims)
      : filter(filter_shape(node, dims)), bf16(node.attribute_or("bf16", node.allows_bf16())) {
    if (filter.form.axes > 0) {
      filter.form.adjoint = true;
      size = winograd_method().packed_size(filter);
      return;
    }
    const Dims kernel = dims.slice(2);
    const Window window = make_window(node, 1, Dims::filled(kernel.size(), 1), kernel, Dims::filled(kernel.size(), 1));
    axes_ = window.axes();
    phases.push_back({{}, {filter.groups, filter.inputs, filter.outputs, 1}, 0});
    for (const WindowAxis& axis : axes_) refine(axis);
    for (Phase& phase : phases) {
      phase.offset = size;
      size += method().packed_size(phase.filter);
    }
  }

  const ConvMethod& method() const { return plain_method(filter, bf16); }

  void pack(const float* weights, float* packed) const {
    if (filter.form.axes > 0) return winograd_method().pack(filter, weights, packed);
    std::vector<float> gathered;
    for (const Phase& phase : phases) {
      const Ints taps = mirrored_taps(phase);
      gathered.resize(filter.input_channels() * filter.outputs * phase.filter.taps);
      const int64_t grain = ceil_div(min_thread_reordering, filter.outputs * phase.filter.taps + 1);
      parallel_for(filter.input_channels(), grain, [&](int64_t begin, int64_t end) {
        float* to = gathered.data() + begin * filter.outputs * phase.filter.taps;
        for (int64_t channel = begin; channel < end; ++channel) {
          const int64_t first = channel / filter.inputs * filter.outputs * filter.inputs + channel % filter.inputs;
          for (int64_t output = 0; output < filter.outputs; ++output) {
            for (const int64_t tap : taps) *to++ = weights[(first + output * filter.inputs) * filter.taps + tap];
          }
        }
      });
      method().pack(phase.filter, gathered.data(), packed + phase.offset);
    }
  }

  FilterShape filter;
  bool bf16;
  std::vector<Phase> phases;  // those that have taps; none for Winograd's method
  int64_t size = 0;

 private:
  void refine(const WindowAxis& axis) {
    const int64_t step = axis.stride / std::gcd(axis.stride, axis.dilation);
    std::vector<Phase> refined;
    for (const Phase& phase : phases) {
      for (int64_t first = 0; first < std::min(step, axis.size); ++first) {
        Phase& made = refined.emplace_back(phase);
        made.axes.push_back({first, step, ceil_div(axis.size - first, step)});
        made.filter.taps *= made.axes.back().count;
      }
    }
    phases = std::move(refined);
  }

  Ints mirrored_taps(const Phase& phase) const {
    Ints taps{0};
    for (size_t axis = 0; axis < axes_.size(); ++axis) {
      const PhaseTaps& own = phase.axes[axis];
      Ints longer;
      for (const int64_t outer : taps) {
        for (int64_t i = own.count - 1; i >= 0; --i)
          longer.push_back(outer * axes_[axis].size + own.first + i * own.step);
      }
      taps = std::move(longer);
    }
    return taps;
  }

  std::vector<WindowAxis> axes_;
};

class TransposedConv {
 public:
  TransposedConv(const Prepare& p, const Dims& filter)
      : filter(p, filter),
        whole_{make_window(p, p.input(0).size(0), p.value(2).ints(), filter.slice(2), spatial_dims(p.input(0))),
               this->filter.filter} {
    int64_t covered = 0;
    for (const Phase& phase : this->filter.phases) {
      parts_.push_back(make_part(phase));
      covered += parts_.back().conv.window.output_pixels();
      most_pixels_ = std::max(most_pixels_, parts_.back().conv.pixels());
    }
    has_gaps_ = covered < whole_.window.input_pixels();
  }

  void run(const float* x, const float* packed, float* y) const {
    if (whole_.filter.form.axes > 0) return winograd_method().run(whole_, {x, packed, nullptr, nullptr, y});
    const int64_t pixels = whole_.window.images() * whole_.window.input_pixels();
    if (has_gaps_) std::fill_n(y, pixels * whole_.filter.input_channels(), 0.0F);
    // The phases of one stretch of the images follow each other, since they read and write the same cache lines.
    const int64_t phases = std::ssize(parts_);
    const int64_t stretches =
        round_up(ceil_div(most_pixels_, stretch), most_pixels_ > stretch / 4 ? thread_count() : 1);
    const int64_t work = std::min(most_pixels_, stretch) * whole_.filter.depth() * whole_.filter.output_channels();
    parallel_for(stretches * phases, ceil_div(min_thread_work * phases, work + 1), [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const Part& part = parts_[task % phases];
        const int64_t index = task / phases;
        run_part(part, {part.conv.pixels() * index / stretches, part.conv.pixels() * (index + 1) / stretches}, x,
                 packed, y);
      }
    });
  }

  PhasedFilter filter;

 private:
  /// Pixels of a phase that are computed at once: enough to pay for loading its filters.
  static constexpr int64_t stretch = 192;

  struct Part {
    Convolution conv;
    Ints first_pixels;  // of the result, along each axis
    int64_t offset;
  };

  // Tap t of position u adds to pixel u * stride + t * dilation - pad_before.
  Part make_part(const Phase& phase) const {
    std::vector<WindowAxis> axes;
    Ints first_pixels;
    for (size_t i = 0; i < phase.axes.size(); ++i) {
      const WindowAxis& axis = whole_.window.axes()[i];
      const PhaseTaps& taps = phase.axes[i];
      const int64_t by_last_tap = axis.source(0, taps.first + (taps.count - 1) * taps.step);
      const int64_t first = (by_last_tap % axis.stride + axis.stride) % axis.stride;
      first_pixels.push_back(first);
      axes.push_back({.input = axis.output,
                      .output = ceil_div(std::max<int64_t>(axis.input - first, 0), axis.stride),
                      .size = taps.count,
                      .dilation = taps.step * axis.dilation / axis.stride,
                      .pad_before = (by_last_tap - first) / axis.stride});
    }
    return {{.window = {whole_.window.images(), axes}, .filter = phase.filter, .bf16 = filter.bf16},
            first_pixels,
            phase.offset};
  }

  /// The pixel of the result that a pixel of the phase is.
  int64_t result_pixel(const Part& part, int64_t pixel) const {
    int64_t found = 0;
    int64_t scale = 1;
    for (auto i = std::ssize(part.first_pixels) - 1; i >= 0; --i) {
      const WindowAxis& axis = whole_.window.axes()[i];
      const int64_t positions = part.conv.window.axes()[i].output;
      found += (part.first_pixels[i] + pixel % positions * axis.stride) * scale;
      pixel /= positions;
      scale *= axis.input;
    }
    return found + pixel * scale;
  }

  void run_part(const Part& part, Span pixels, const float* x, const float* packed, float* y) const {
    if (pixels.size() == 0) return;
    const int64_t channels = whole_.filter.input_channels();
    float* results = thread_workspace<float, TransposedConv>(pixels.size() * channels);
    const ConvOperands operands{x, packed + part.offset, nullptr, nullptr, results};
    if (whole_.filter.is_depthwise()) {
      convolve_depthwise_pixels(part.conv, operands, pixels, 0);
    } else {
      convolve_pixels(part.conv, operands, pixels);
    }
    const int64_t step = whole_.window.columns().stride * channels;
    part.conv.window.for_lines(pixels.begin, pixels.end, [&](const Window::Line& line) {
      float* to = y + result_pixel(part, line.first_pixel + line.columns.begin) * channels;
      for (int64_t i = 0; i < line.columns.size(); ++i, results += channels)
        std::copy_n(results, channels, to + i * step);
    });
  }

  Convolution whole_;  // of which this is the adjoint
  std::vector<Part> parts_;
  int64_t most_pixels_ = 0;
  bool has_gaps_;
};

void infer_transposed(Infer& c) {
  const Dims filter = filter_dims(c);
  const Dims image = c.sizes(2);
  const Dims x = c.dims(0, "X", image.size() + 2);
  require(filter.size() == x.size(), "W has the shape ", filter, ", but X has rank ", x.size());
  check_groups(c, filter);
  require(!differs(x[-1], filter[0]), "X has ", x[-1], " channels, but W takes ", filter[0]);
  window_positions(c, unknown_dims(image.size()), filter.slice(2));
  for (const Dim size : image) require(!size.known() || size.raw() >= 0, "the image would have the sizes ", image);
  c.set(0, Dims{x[0]}.append(image).append({filter[1] * c.attribute<int64_t>("group")}));
}

Run prepare_transposed(Prepare& p) {
  const TransposedConv conv(p, filter_dims(p));
  const auto packed = p.scratch<float>(conv.filter.size);
  return [=](Call& call) {
    conv.filter.pack(call.in<float>(1), packed(call));
    conv.run(call.in<float>(0), packed(call), call.out<float>(0));
  };
}

Values pack_transposed_filter(Rule& r) {
  if (r.device() != "cpu" || r.input(0).dtype() != DType::float32 || !r.input(1).has_shape()) return {};
  if (!r.input(0).has_rank() || r.input(1).count() == 0) return {};
  const Shape shape = r.input(1).shape();
  Attributes attributes = r.attributes();
  attributes.emplace_back("winograd", suits_winograd(r, r.input(0).dims()));
  attributes.emplace_back("bf16", r.allows_bf16());
  const Value packed = emit("ai.tenon.PackTransposedFilter", {r.input(1)}, attributes);
  attributes.emplace_back("filter_shape", Ints(shape.begin(), shape.end()));
  return emit("ai.tenon.PackedConvTranspose", {r.input(0), packed, r.input(2)}, attributes);
}

Op transposed_schema(const Pack& pack, const char* name) {
  return with_window(pack.op("ai.tenon", name, 1)).optional<Ints>("output_padding").attribute("group", 1);
}

}  // namespace

TENON_OPS(pack) {
  transposed_schema(pack, "ChannelsLastConvTranspose")
      .doc("The adjoint of ChannelsLastConv, into images of that size.")
      .input("X", "T")
      .input("W", "T")
      .input("size", DType::int64)
      .output("Y", "T")
      .type("T", floats)
      .shape(infer_transposed)
      .expansion([](Rule& r) { return fold_products(r, r.input(0), r.input(1), r.input(2), r.attributes({"group"})); })
      .kernel<float>(prepare_transposed)
      .example("[2, 3, 4, 5], [5, 9, 3, 2], [2]{7, 8} <strides = [2, 2]>");

  transposed_schema(pack, "PackTransposedFilter")
      .doc("Lays filters out for PackedConvTranspose on this processor.")
      .input("W", DType::float32)
      .output("packed", DType::float32)
      .attribute("winograd", 0)
      .attribute("bf16", 0)
      .shape([](Infer& c) { c.set(0, {c.input(0).has_shape() ? PhasedFilter(c, c.input(0).dims()).size : Dim()}); })
      .kernel<float>([](Prepare& p) -> Run {
        return [filter = PhasedFilter(p, p.input(0).dims())](Call& call) {
          filter.pack(call.in<float>(0), call.out<float>(0));
        };
      });

  transposed_schema(pack, "PackedConvTranspose")
      .doc("ChannelsLastConvTranspose with filters from PackTransposedFilter.")
      .input("X", DType::float32)
      .input("packed", DType::float32)
      .input("size", DType::int64)
      .output("Y", DType::float32)
      .required<Ints>("filter_shape")
      .attribute("winograd", 0)
      .attribute("bf16", 0)
      .shape([](Infer& c) {
        infer_transposed(c);
        c.expect(1, "packed", {PhasedFilter(c, filter_dims(c)).size});
      })
      .kernel<float>([](Prepare& p) -> Run {
        return [conv = TransposedConv(p, filter_dims(p))](Call& call) {
          conv.run(call.in<float>(0), call.in<float>(1), call.out<float>(0));
        };
      });

  pack.rewrite("packed transposed filters", "ai.tenon.ChannelsLastConvTranspose", Stage::fuse, pack_transposed_filter);
}

}  // namespace tenon
