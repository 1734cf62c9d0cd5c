#include "plugins/nn/normalization/row_kernels.hpp"

#define HWY_TARGET_INCLUDE "plugins/nn/normalization/row_kernels.cpp"
#include "plugins/common/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

constexpr float minus_infinity = -__builtin_inff();

/// Folds term(i, part) over a row, in two chains so that neither waits for the other's latency.
template <class F, class Combine>
HWY_INLINE Vec fold_row(int64_t length, float identity, const Combine& combine, const F& term) {
  Vec one = splat(identity);
  Vec other = one;
  for_vectors(length, [&](int64_t i, auto part) HWY_ATTR {
    const Vec next = combine(one, part.pad(term(i, part), identity));
    one = other;
    other = next;
  });
  return combine(one, other);
}

/// One line, spread over the lanes.
struct AlongLine {
  template <class F>
  HWY_INLINE void each(const F& f) const {
    for_vectors(length, f);
  }
  template <class F>
  HWY_INLINE Vec sum(const F& term) const {
    return hn::SumOfLanes(df, fold_row(
                                  length, 0, [](Vec a, Vec b) HWY_ATTR { return a + b; }, term));
  }
  template <class F>
  HWY_INLINE Vec max(const F& term) const {
    return hn::MaxOfLanes(df, fold_row(
                                  length, minus_infinity, [](Vec a, Vec b) HWY_ATTR { return hn::Max(a, b); }, term));
  }

  int64_t length;
};

/// A line in each lane.
template <class Part>
struct AcrossLines {
  template <class F>
  HWY_INLINE void each(const F& f) const {
    for (int64_t i = 0; i < length; ++i) f(i * step, part);
  }
  template <class F>
  HWY_INLINE Vec sum(const F& term) const {
    Vec total = zeros();
    each([&](int64_t i, Part) HWY_ATTR { total += term(i, part); });
    return total;
  }
  template <class F>
  HWY_INLINE Vec max(const F& term) const {
    Vec top = splat(minus_infinity);
    each([&](int64_t i, Part) HWY_ATTR { top = hn::Max(top, term(i, part)); });
    return top;
  }

  int64_t length;
  int64_t step;
  Part part;
};

/// Calls f(first element, line) with an AlongLine or an AcrossLines.
template <class F>
HWY_INLINE void for_lines(Lines lines, const F& f) {
  if (lines.step == 1) {
    for (int64_t i = 0; i < lines.count; ++i) f(i * lines.length, AlongLine{lines.length});
  } else {
    for_vectors(lines.count, [&](int64_t i, auto part) HWY_ATTR {
      f(i, AcrossLines<decltype(part)>{lines.length, lines.step, part});
    });
  }
}

struct RowStatistics {
  HWY_INLINE RowStatistics(const RowNorm& norm, const float* x) : share(splat(1.0F / static_cast<float>(norm.length))) {
    const AlongLine line{norm.length};
    if (norm.centered) {
      // Summing the distances from one element keeps the digits that a large mean would take.
      const Vec first = splat(x[0]);
      mean = first + share * line.sum([&](int64_t i, auto part) HWY_ATTR { return part.load(x + i) - first; });
    }
    const Vec squares = line.sum([&](int64_t i, auto part) HWY_ATTR {
      const Vec deviation = part.load(x + i) - mean;
      return deviation * deviation;
    });
    gain = splat(1) / hn::Sqrt(hn::MulAdd(squares, share, splat(norm.epsilon)));
  }

  HWY_INLINE Vec normalized(Vec x) const { return (x - mean) * gain; }

  Vec share;
  Vec mean = zeros();
  Vec gain;
};

/// A ColumnNorm at one vector of columns.
struct ColumnVector {
  template <class Part>
  HWY_INLINE ColumnVector(const ColumnNorm& norm, int64_t column, Part part)
      : mean(part.load(norm.mean + column)), gain(part.load(norm.gain + column)), bias(part.load(norm.bias + column)) {}

  HWY_INLINE Vec linear(Vec x) const { return hn::MulAdd(x - mean, gain, bias); }
  HWY_INLINE Vec passed_by_relu(Vec x, Vec dy) const { return hn::IfThenZeroElse(linear(x) <= zeros(), dy); }

  Vec mean, gain, bias;
};

/// The column kernels take so many rows at a time. Their vectors of the norm and their sums stay in registers
/// meanwhile.
constexpr int64_t band = 8;

/// Calls f(first element, end, column, part) for each vector of columns in each band. Its elements are `columns` apart.
template <class F>
HWY_INLINE void for_bands(int64_t rows, int64_t columns, const F& f) {
  for (int64_t first = 0; first < rows; first += band) {
    const int64_t end = HWY_MIN(first + band, rows) * columns;
    for_vectors(columns, [&](int64_t column, auto part) HWY_ATTR { f(first * columns + column, end, column, part); });
  }
}

/// Writes two rows, the sums of a and of a b, where factors(element, column, part, a, b) sets those.
template <class F>
HWY_INLINE void sum_columns(int64_t rows, int64_t columns, float* sums, const F& factors) {
  for (int64_t i = 0; i < 2 * columns; ++i) sums[i] = 0;
  for_bands(rows, columns, [&](int64_t first, int64_t end, int64_t column, auto part) HWY_ATTR {
    Vec plain = zeros();
    Vec products = zeros();
    for (int64_t i = first; i < end; i += columns) {
      Vec a, b;
      factors(i, column, part, a, b);
      plain += a;
      products = hn::MulAdd(a, b, products);
    }
    part.store(part.load(sums + column) + plain, sums + column);
    part.store(part.load(sums + columns + column) + products, sums + columns + column);
  });
}

// The bits of absolute values are in their order, with NaN last.
float largest_size(const Matrix<float>& x, int64_t rows, int64_t columns) {
  IntVec top = hn::Zero(di);
  for (int64_t row = 0; row < rows; ++row) {
    for_vectors(columns, [&](int64_t i, auto part)
                             HWY_ATTR { top = hn::Max(top, hn::BitCast(di, hn::Abs(part.load(x.at(row, 0) + i)))); });
  }
  return hn::GetLane(hn::BitCast(df, hn::MaxOfLanes(di, top)));
}

void softmax_any_lines(Lines lines, bool logarithm, const float* from, float* to) {
  for_lines(lines, [&](int64_t first, auto line) HWY_ATTR {
    const float* x = from + first;
    float* y = to + first;
    const Vec top = line.max([&](int64_t i, auto part) HWY_ATTR { return part.load(x + i); });
    const Vec total = line.sum([&](int64_t i, auto part) HWY_ATTR {
      const Vec shifted = part.load(x + i) - top;
      const Vec power = exp_bounded(shifted);
      part.store(logarithm ? shifted : power, y + i);
      return power;
    });
    const Vec factor = logarithm ? splat(1) : splat(1) / total;
    const Vec offset = logarithm ? log(total) : zeros();
    line.each([&](int64_t i, auto part) HWY_ATTR { part.store(hn::MulSub(part.load(y + i), factor, offset), y + i); });
  });
}

/// Dense lines that fit a vector, as a classifier's do, are transposed so that each has a lane.
void softmax_short_lines(Lines lines, bool logarithm, const float* from, float* to) {
  const Tail line{lines.length};
  for (int64_t first = 0; first < lines.count; first += lanes) {
    const int64_t count = HWY_MIN(lanes, lines.count - first);
    Vec square[lanes];
    for (int64_t i = 0; i < lanes; ++i) square[i] = i < count ? line.load(from + (first + i) * lines.length) : zeros();
    transpose_square(square);
    HWY_ALIGN float columns[lanes * lanes];
    for (int64_t i = 0; i < lines.length; ++i) hn::Store(square[i], df, columns + i * lanes);
    softmax_any_lines({lanes, lines.length, lanes}, logarithm, columns, columns);
    for (int64_t i = 0; i < lines.length; ++i) square[i] = hn::Load(df, columns + i * lanes);
    transpose_square(square);
    for (int64_t i = 0; i < count; ++i) line.store(square[i], to + (first + i) * lines.length);
  }
}

void softmax_lines(Lines lines, bool logarithm, const float* from, float* to) {
  const bool is_short = lines.step == 1 && lines.length < lanes;
  (is_short ? softmax_short_lines : softmax_any_lines)(lines, logarithm, from, to);
}

// A line without a finite score is NaN. Models replace it, and its gradient, which is then 0, must stay so.
void softmax_gradient_lines(Lines lines, bool logarithm, const float* y, const float* dy, float* dx) {
  for_lines(lines, [&](int64_t first, auto line) HWY_ATTR {
    const Vec total = line.sum([&](int64_t i, auto part) HWY_ATTR {
      const Vec given = part.load(dy + first + i);
      return logarithm ? given : given * part.load(y + first + i);
    });
    line.each([&](int64_t i, auto part) HWY_ATTR {
      const Vec given = part.load(dy + first + i);
      const Vec result = part.load(y + first + i);
      const Vec found = logarithm ? hn::NegMulAdd(exp_bounded(result), total, given) : result * (given - total);
      part.store(hn::IfThenZeroElse(hn::And(hn::IsNaN(result), given == zeros()), found), dx + first + i);
    });
  });
}

void normalize_rows(const RowNorm& given, int64_t rows, const float* x, float* y) {
  const RowNorm norm = given;  // a copy, which the stores cannot alias
  for (int64_t row = 0; row < rows; ++row, x += norm.length, y += norm.length) {
    const RowStatistics statistics(norm, x);
    for_vectors(norm.length, [&](int64_t i, auto part) HWY_ATTR {
      Vec result = statistics.normalized(part.load(x + i));
      if (norm.scale != nullptr) result *= part.load(norm.scale + i);
      if (norm.bias != nullptr) result += part.load(norm.bias + i);
      part.store(result, y + i);
    });
  }
}

// With n the normalized row and g = dy scale: dx = gain (g - mean(g) - n mean(g n)).
void normalize_gradient_rows(const RowNorm& given, int64_t rows, const float* x, const float* dy, float* dx,
                             float* sums) {
  const RowNorm norm = given;
  const int64_t length = norm.length;
  for (int64_t row = 0; row < rows; ++row, x += length, dy += length, dx += length) {
    const RowStatistics statistics(norm, x);
    Vec plain = zeros();
    Vec products = zeros();
    for_vectors(length, [&](int64_t i, auto part) HWY_ATTR {
      const Vec n = part.pad(statistics.normalized(part.load(x + i)), 0);
      Vec g = part.load(dy + i);
      if (sums != nullptr) {
        part.store(hn::MulAdd(g, n, part.load(sums + i)), sums + i);
        part.store(g + part.load(sums + length + i), sums + length + i);
      }
      if (norm.scale != nullptr) g *= part.load(norm.scale + i);
      part.store(g, dx + i);
      plain += g;
      products = hn::MulAdd(g, n, products);
    });
    const Vec offset = norm.centered ? hn::SumOfLanes(df, plain) * statistics.share : zeros();
    const Vec slope = hn::SumOfLanes(df, products) * statistics.share;
    for_vectors(length, [&](int64_t i, auto part) HWY_ATTR {
      const Vec n = statistics.normalized(part.load(x + i));
      part.store(statistics.gain * hn::NegMulAdd(n, slope, part.load(dx + i) - offset), dx + i);
    });
  }
}

void column_moments(int64_t rows, int64_t columns, const float* x, float* sums) {
  sum_columns(rows, columns, sums, [&](int64_t i, int64_t column, auto part, Vec& a, Vec& b) HWY_ATTR {
    a = b = part.load(x + i) - part.load(x + column);
  });
}

void normalize_columns(const ColumnNorm& given, int64_t rows, const float* x, float* y) {
  const ColumnNorm norm = given;
  const auto apply = [&](const auto& f) HWY_ATTR {
    for_bands(rows, norm.columns, [&](int64_t first, int64_t end, int64_t column, auto part) HWY_ATTR {
      const ColumnVector vector(norm, column, part);
      for (int64_t i = first; i < end; i += norm.columns) part.store(f(vector.linear(part.load(x + i))), y + i);
    });
  };
  switch (norm.activation) {
    case Activation::relu: return apply([](Vec v) HWY_ATTR { return relu(v); });
    case Activation::swish: return apply([](Vec v) HWY_ATTR { return swish(v); });
    case Activation::gelu: return apply([](Vec v) HWY_ATTR { return gelu(v); });
    default: return apply([](Vec v) HWY_ATTR { return v; });
  }
}

bool is_smooth(Activation activation) { return activation == Activation::swish || activation == Activation::gelu; }

void column_gradient_sums(const ColumnNorm& given, int64_t rows, const float* x, const float* dy, float* dx,
                          float* sums) {
  const ColumnNorm norm = given;
  const auto sum_with_slope = [&](const auto& slope) HWY_ATTR {
    sum_columns(rows, norm.columns, sums, [&](int64_t i, int64_t column, auto part, Vec& a, Vec& b) HWY_ATTR {
      const ColumnVector vector(norm, column, part);
      a = part.load(dy + i) * slope(vector.linear(part.load(x + i)));
      b = part.load(x + i) - vector.mean;
      part.store(a, dx + i);
    });
  };
  if (norm.activation == Activation::swish) return sum_with_slope([](Vec v) HWY_ATTR { return swish_slope(v); });
  if (norm.activation == Activation::gelu) return sum_with_slope([](Vec v) HWY_ATTR { return gelu_slope(v); });
  sum_columns(rows, norm.columns, sums, [&](int64_t i, int64_t column, auto part, Vec& a, Vec& b) HWY_ATTR {
    const ColumnVector vector(norm, column, part);
    a = part.load(dy + i);
    if (norm.activation == Activation::relu) a = vector.passed_by_relu(part.load(x + i), a);
    b = part.load(x + i) - vector.mean;
  });
}

void normalize_gradient_columns(const ColumnNorm& given, int64_t rows, const float* x, const float* dy,
                                const float* fit, float* dx) {
  const ColumnNorm norm = given;
  if (is_smooth(norm.activation)) dy = dx;
  for_bands(rows, norm.columns, [&](int64_t first, int64_t end, int64_t column, auto part) HWY_ATTR {
    const ColumnVector vector(norm, column, part);
    const Vec offset = part.load(fit + column);
    const Vec slope = part.load(fit + norm.columns + column);
    for (int64_t i = first; i < end; i += norm.columns) {
      const Vec input = part.load(x + i);
      Vec g = part.load(dy + i);
      if (norm.activation == Activation::relu) g = vector.passed_by_relu(input, g);
      part.store(hn::MulSub(vector.gain, g, hn::MulAdd(input - vector.mean, slope, offset)), dx + i);
    }
  });
}

constexpr RowKernels kernels{.softmax = softmax_lines,
                             .softmax_gradient = softmax_gradient_lines,
                             .largest_size = largest_size,
                             .normalize_rows = normalize_rows,
                             .normalize_gradient_rows = normalize_gradient_rows,
                             .column_moments = column_moments,
                             .normalize_columns = normalize_columns,
                             .column_gradient_sums = column_gradient_sums,
                             .normalize_gradient_columns = normalize_gradient_columns};

}  // namespace
}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {

const RowKernels& row_kernels() { return *TENON_DISPATCH(kernels); }

}  // namespace tenon
#endif
