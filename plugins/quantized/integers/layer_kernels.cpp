#include "plugins/quantized/integers/layer_kernels.hpp"

#include <vector>

#define HWY_TARGET_INCLUDE "plugins/quantized/integers/layer_kernels.cpp"
#include "plugins/quantized/codes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

/// Gives the codes of a run less their zero point.
template <bool Repeats>
struct CentredRun {
  HWY_INLINE explicit CentredRun(const ByteRun& run)
      : data(run.codes.data),
        flip(splat_int(run.codes.flip())),
        zero_point(splat_int(run.quantization.zero_point + run.codes.shift())),
        first(splat(static_cast<float>(run.codes[0] - run.quantization.zero_point))) {}

  template <class Part>
  HWY_INLINE Vec operator()(int64_t i, Part part) const {
    return Repeats ? first : to_floats(hn::Xor(load_bytes(data + i, part), flip) - zero_point);
  }

  const uint8_t* data;
  IntVec flip;
  IntVec zero_point;
  Vec first;
};

template <bool RepeatsA, bool RepeatsB>
void combine_runs(ByteOperation operation, const ByteRun& a, const ByteRun& b, int64_t count, const Quantization& q,
                  uint8_t* y) {
  const CentredRun<RepeatsA> left(a);
  const CentredRun<RepeatsB> right(b);
  const CodeRange to_codes(q);
  const auto write = [&](const auto& steps) HWY_ATTR {
    for_vectors(count, [&](int64_t i, auto part)
                           HWY_ATTR { store_bytes(to_codes(steps(left(i, part), right(i, part))), y + i, part); });
  };
  if (operation == ByteOperation::multiply) {
    const Vec factor = splat(a.quantization.scale / q.scale * b.quantization.scale);
    return write([&](Vec u, Vec v) HWY_ATTR { return u * v * factor; });
  }
  const Vec a_factor = splat(a.quantization.scale / q.scale);
  const Vec b_factor = splat((operation == ByteOperation::add ? 1.0F : -1.0F) * b.quantization.scale / q.scale);
  write([&](Vec u, Vec v) HWY_ATTR { return hn::MulAdd(u, a_factor, v * b_factor); });
}

void pool_maxima(const std::vector<const uint8_t*>& sources, int64_t channels, uint8_t flip, uint8_t* y) {
  const hn::ScalableTag<uint8_t> du;
  constexpr auto width = static_cast<int64_t>(hn::MaxLanes(hn::ScalableTag<uint8_t>()));
  int64_t c = 0;
  for (; c + width <= channels; c += width) {
    auto top = hn::Zero(du);
    for (const uint8_t* source : sources) top = hn::Max(top, hn::Xor(hn::LoadU(du, source + c), hn::Set(du, flip)));
    hn::StoreU(hn::Xor(top, hn::Set(du, flip)), du, y + c);
  }
  for_vectors(channels - c, [&](int64_t i, auto part) HWY_ATTR {
    IntVec top = hn::Zero(di);
    for (const uint8_t* source : sources)
      top = hn::Max(top, hn::Xor(load_bytes(source + c + i, part), splat_int(flip)));
    store_bytes(hn::Xor(top, splat_int(flip)), y + c + i, part);
  });
}

void pool_means(const BytePool& pool, const std::vector<const uint8_t*>& sources, int64_t divisor, Bytes x,
                uint8_t* y) {
  const CodeRange to_codes(pool.y_quantization);
  const Vec factor = splat(pool.x_quantization.scale / pool.y_quantization.scale);
  const IntVec zero_point = splat_int(pool.x_quantization.zero_point + x.shift());
  // So many codes add up in 32 bits.
  constexpr size_t max_terms = 1 << 23;
  for_vectors(pool.channels, [&](int64_t c, auto part) HWY_ATTR {
    Vec total = zeros();
    for (size_t first = 0; first < sources.size(); first += max_terms) {
      IntVec sum = hn::Zero(di);
      for (size_t i = first; i < std::min(first + max_terms, sources.size()); ++i)
        sum += hn::Xor(load_bytes(sources[i] + c, part), splat_int(x.flip())) - zero_point;
      total += to_floats(sum);
    }
    store_bytes(to_codes(total / splat(static_cast<float>(divisor)) * factor), y + c, part);
  });
}

/// The taps of an output pixel that lie in the image or in its padding.
int64_t padded_taps(const Window& window, int64_t pixel) {
  int64_t count = 1;
  for (auto axis = window.axes().rbegin(); axis != window.axes().rend(); pixel /= axis++->output)
    count *= axis->taps_within(pixel % axis->output, -axis->pad_before, axis->input + axis->pad_after).size();
  return count;
}

}  // namespace

void combine_bytes(ByteOperation operation, const ByteRun& a, const ByteRun& b, int64_t count, const Quantization& q,
                   uint8_t* y) {
  if (a.step == 0) {
    (b.step == 0 ? combine_runs<true, true> : combine_runs<true, false>)(operation, a, b, count, q, y);
  } else {
    (b.step == 0 ? combine_runs<false, true> : combine_runs<false, false>)(operation, a, b, count, q, y);
  }
}

void pool_bytes(const BytePool& pool, Span pixels, Bytes x, uint8_t* y) {
  std::vector<const uint8_t*> sources;
  pool.window.for_lines(pixels.begin, pixels.end, [&](const Window::Line& line) HWY_ATTR {
    for (int64_t column = line.columns.begin; column < line.columns.end; ++column) {
      const int64_t pixel = line.first_pixel + column;
      sources.clear();
      pool.window.for_taps(
          line, column, [&](int64_t /*tap*/, int64_t source) { sources.push_back(x.data + source * pool.channels); });
      if (pool.kind == BytePoolKind::maximum) {
        pool_maxima(sources, pool.channels, x.flip(), y + pixel * pool.channels);
      } else {
        const int64_t divisor =
            pool.kind == BytePoolKind::average ? std::ssize(sources) : padded_taps(pool.window, pixel);
        pool_means(pool, sources, std::max<int64_t>(divisor, 1), x, y + pixel * pool.channels);
      }
    }
  });
}

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {

void combine_bytes(ByteOperation operation, const ByteRun& a, const ByteRun& b, int64_t count,
                   const Quantization& quantization, uint8_t* y) {
  TENON_DISPATCH(combine_bytes)(operation, a, b, count, quantization, y);
}

void pool_bytes(const BytePool& pool, Span pixels, Bytes x, uint8_t* y) {
  TENON_DISPATCH(pool_bytes)(pool, pixels, x, y);
}

}  // namespace tenon
#endif
