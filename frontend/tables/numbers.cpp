#include <cmath>
#include <limits>

#include "frontend/tables/cells.hpp"
#include "frontend/tables/encoder.hpp"
#include "tenon/support/threads.hpp"

namespace tenon::tables {
namespace {

/// Windows read a row many times, so the first 128 MiB of an array are kept as they were parsed.
constexpr size_t most_kept_numbers = size_t{16} << 20;
/// Fewer are converted sooner than another thread begins.
constexpr int64_t least_parallel_numbers = 8 << 10;
/// Beyond it, a double skips whole numbers.
constexpr double largest_exact_integer = 0x1p53;

class NumbersEncoder : public Encoder {
 public:
  explicit NumbersEncoder(const EncoderSetup& setup)
      : Encoder(setup), width_(std::ssize(cells_)), lesson_(recipe.standardize ? setup.lesson : std::nullopt) {
    const DType wanted = setup.input.dtype();
    const bool is_integral = integers.contains(wanted) || wanted == DType::boolean;
    dtype_ = is_integral ? DType::int64 : wanted == DType::float64 ? wanted : DType::float32;
    require(!is_integral || !recipe.standardize, recipe.where, ": the model takes ", wanted,
            ", which cannot be standardized");
    const auto is_same = [](const std::string& a, const std::string& b) { return column_key(a) == column_key(b); };
    if (lesson_ && !std::ranges::equal(lesson_->columns, recipe.columns, is_same)) {
      fail(recipe.where, ": the run standardized the columns ", lesson_->columns, ", and these are ", recipe.columns);
    }
    if (recipe.window > 0) sample_shape_.push_back(recipe.window);
    const bool lacks_column_axis = width_ == 1 && setup.input.rank() == sample_shape_.size() + 1;
    if (!lacks_column_axis) sample_shape_.push_back(width_);
  }

  void see(const Row& row) override {
    const bool keeps = kept_.size() + width_ <= most_kept_numbers;
    for (const size_t cell : cells_) {
      const double number = parse(row, cell);
      if (keeps) kept_.push_back(number);
    }
  }

  /// Welford's method. As in scikit-learn, the deviation is the population's, and that of a constant column is 1.
  std::optional<Lesson> learn(const Table& table, std::span<const int64_t> rows) override {
    if (lesson_ || !recipe.standardize) return lesson_;
    std::vector<double> mean(width_);
    std::vector<double> squares(width_);
    std::vector<double> buffer;
    double count = 0;
    for (const int64_t row : rows) {
      const double* numbers = numbers_of(table, row, buffer);
      count += 1;
      for (int64_t i = 0; i < width_; ++i) {
        const double distance = numbers[i] - mean[i];
        mean[i] += distance / count;
        squares[i] += distance * (numbers[i] - mean[i]);
      }
    }
    for (double& sum : squares) {
      require(std::isfinite(sum), recipe.where, ": the numbers are too large to standardize");
      sum = sum / count > 0 ? std::sqrt(sum / count) : 1;
    }
    return lesson_ = Lesson{.columns = recipe.columns, .mean = mean, .deviation = squares};
  }

  std::map<std::string, int> ranks() const override { return {{recipe.name, sample_shape_.size() + 1}}; }

  bool is_slow(const Table& table) const override { return std::ssize(kept_) < table.rows() * width_; }

  void encode(const Table& table, const BatchPart& part, Tensors& arrays) const override {
    const Tensor& array = arrays[recipe.name] = Tensor(dtype_, Shape{part.count}.append(sample_shape_));
    if (dtype_ == DType::float32) fill(table, part, array.data<float>());
    if (dtype_ == DType::float64) fill(table, part, array.data<double>());
    if (dtype_ == DType::int64) fill(table, part, array.data<int64_t>());
  }

 private:
  double parse(const Row& row, size_t column) const {
    return row.read(column, [&](const std::string& cell) {
      const double number = number_in(cell, row.shard->decimal());
      if (dtype_ == DType::int64 && (number != std::trunc(number) || std::abs(number) >= largest_exact_integer)) {
        fail(in_quotes(cell), " is not a whole number below 2^53, which the model's input '", recipe.name, "' needs");
      }
      if (dtype_ == DType::float32 && std::abs(number) > std::numeric_limits<float>::max()) {
        fail(in_quotes(cell), " is too large for float32");
      }
      return number;
    });
  }

  const double* numbers_of(const Table& table, int64_t row, std::vector<double>& buffer) const {
    if (row * width_ < std::ssize(kept_)) return &kept_[row * width_];
    const Row found = table.row(row);
    buffer.clear();
    for (const size_t cell : cells_) buffer.push_back(parse(found, cell));
    return buffer.data();
  }

  template <class T>
  void fill(const Table& table, const BatchPart& part, T* array) const {
    const int64_t window = std::max<int64_t>(recipe.window, 1);
    share_work(part.count * window, ceil_div(least_parallel_numbers, width_), [&](int64_t begin, int64_t end) {
      std::vector<double> buffer;
      for (int64_t at = begin; at < end; ++at) {
        const double* numbers = numbers_of(table, part.samples()[at / window] + recipe.offset + at % window, buffer);
        for (int64_t i = 0; i < width_; ++i) {
          const double number = lesson_ ? (numbers[i] - lesson_->mean[i]) / lesson_->deviation[i] : numbers[i];
          array[at * width_ + i] = static_cast<T>(number);
        }
      }
    });
  }

  int64_t width_;
  std::optional<Lesson> lesson_;
  DType dtype_;
  Shape sample_shape_;
  std::vector<double> kept_;
};

}  // namespace

std::unique_ptr<Encoder> numbers_encoder(const EncoderSetup& setup) { return std::make_unique<NumbersEncoder>(setup); }

}  // namespace tenon::tables
