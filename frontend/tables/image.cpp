// Crops, resizes and normalizes pictures. The filter is Pillow's bilinear one, which widens as it shrinks.
#include <cmath>
#include <cstring>

#include "frontend/data/watched_file.hpp"
#include "frontend/tables/cells.hpp"
#include "frontend/tables/encoder.hpp"
#include "frontend/tables/picture.hpp"
#include "tenon/support/threads.hpp"

namespace tenon::tables {
namespace {

/// A JPEG that shrinks as it is decoded keeps at least this many pixels each way for one of the result.
constexpr double least_oversampling = 2;

using Pixel = float __attribute__((vector_size(Picture::channels * sizeof(float))));

/// What augmentation keeps of a picture, as shares of its sides.
struct Crop {
  double side = 1;
  double top = 0;
  double left = 0;
  bool flips = false;
};

/// For each of `count` pixels that cover `extent` from `start` on, its weights of the `size` pixels of one axis.
struct Filter {
  Filter(double start, double extent, int64_t size, int64_t count) {
    const double step = extent / static_cast<double>(count);
    const double radius = std::max(step, 1.0);
    taps = std::min(size, 2 * static_cast<int64_t>(std::ceil(radius)));
    for (int64_t i = 0; i < count; ++i) {
      const double centre = start + (static_cast<double>(i) + 0.5) * step - 0.5;
      const int64_t first = std::clamp<int64_t>(static_cast<int64_t>(std::floor(centre - radius)) + 1, 0, size - taps);
      const auto weight = [&](int64_t tap) {
        return std::max(0.0, radius - std::abs(static_cast<double>(first + tap) - centre));
      };
      double sum = 0;
      for (int64_t tap = 0; tap < taps; ++tap) sum += weight(tap);
      for (int64_t tap = 0; tap < taps; ++tap) weights.push_back(static_cast<float>(weight(tap) / sum));
      firsts.push_back(first);
    }
  }

  int64_t taps;
  std::vector<int64_t> firsts;
  std::vector<float> weights;  ///< [count, taps]
};

/// Where the pixel in a stored row and column goes in a plane of the result.
struct Placement {
  Placement(int orientation, bool flips, int64_t height, int64_t width) : is_turned(orientation >= 5) {
    const bool mirrors_across = (orientation == 2 || orientation == 3 || orientation == 6 || orientation == 7) != flips;
    const bool mirrors_down = orientation == 3 || orientation == 4 || orientation == 7 || orientation == 8;
    origin = (mirrors_down ? (height - 1) * width : 0) + (mirrors_across ? width - 1 : 0);
    row_stride = mirrors_down ? -width : width;
    column_stride = mirrors_across ? -1 : 1;
    rows = height;
    columns = width;
    if (!is_turned) return;
    std::swap(row_stride, column_stride);
    std::swap(rows, columns);
  }

  bool is_turned;
  int64_t rows;
  int64_t columns;
  int64_t origin;
  int64_t row_stride;
  int64_t column_stride;
};

void add_weighted(const uint8_t* __restrict bytes, float weight, int64_t count, float* __restrict sums) {
  for (int64_t i = 0; i < count; ++i) sums[i] += weight * static_cast<float>(bytes[i]);
}

class ImageEncoder : public Encoder {
 public:
  explicit ImageEncoder(const EncoderSetup& setup) : Encoder(setup) {
    for (size_t channel = 0; channel < 3; ++channel) {
      scale_[channel] = static_cast<float>(1 / (255 * recipe.deviation[channel]));
      shift_[channel] = static_cast<float>(-recipe.mean[channel] / recipe.deviation[channel]);
    }
  }

  void see(const Row& row) override { with_bytes(row, read_picture_header); }

  std::map<std::string, int> ranks() const override { return {{recipe.name, 4}}; }

  void encode(const Table& table, const BatchPart& part, Tensors& arrays) const override {
    const Tensor& array = arrays[recipe.name] = Tensor(DType::float32, {part.count, 3, recipe.height, recipe.width});
    share_work(part.count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t sample = part.samples()[i];
        const Crop crop = part.augmentation ? draw_crop(*part.augmentation, sample) : Crop();
        float* planes = array.data<float>() + i * 3 * recipe.height * recipe.width;
        with_bytes(table.row(sample + recipe.offset), [&](std::string_view file) { render(file, crop, planes); });
      }
    });
  }

 private:
  void with_bytes(const Row& row, const std::function<void(std::string_view)>& use) const {
    read_file(row, cells_[0], [&](const fs::path& file) {
      const Bytes bytes = map_watched(file);
      read_unchanged(bytes.owner, [&] { use(bytes.view); });
    });
  }

  /// Depends on the sample, and not on its batch or replica.
  Crop draw_crop(uint64_t seed, int64_t sample) const {
    std::seed_seq seeds{seed, seed >> 32, static_cast<uint64_t>(sample)};
    std::array<uint32_t, 4> bits{};
    seeds.generate(bits.begin(), bits.end());
    const auto uniform = [&](size_t i) { return std::ldexp(bits[i], -32); };
    const double side = std::sqrt(recipe.crop + (1 - recipe.crop) * uniform(0));
    return {side, (1 - side) * uniform(1), (1 - side) * uniform(2), recipe.flip && uniform(3) < 0.5};
  }

  void render(std::string_view file, const Crop& crop, float* planes) const {
    const PictureHeader header = read_picture_header(file);
    const Placement to(header.orientation, crop.flips, recipe.height, recipe.width);
    const auto height = static_cast<double>(header.height);
    const auto width = static_cast<double>(header.width);
    const double reduction =
        crop.side * std::min(height / static_cast<double>(to.rows), width / static_cast<double>(to.columns));
    const Picture picture = decode_picture(file, header, reduction / least_oversampling);
    const auto shrink = static_cast<double>(picture.shrink);
    const Filter down(crop.top * height / shrink, crop.side * height / shrink, picture.height, to.rows);
    const Filter across(crop.left * width / shrink, crop.side * width / shrink, picture.width, to.columns);

    const int64_t row_size = picture.width * Picture::channels;
    const int64_t plane_size = recipe.height * recipe.width;
    std::vector<float> line(row_size);
    for (int64_t y = 0; y < to.rows; ++y) {
      std::memset(line.data(), 0, line.size() * sizeof(float));
      for (int64_t tap = 0; tap < down.taps; ++tap) {
        const float weight = down.weights[y * down.taps + tap];
        if (weight > 0) add_weighted(&picture.bytes[(down.firsts[y] + tap) * row_size], weight, row_size, line.data());
      }
      for (int64_t x = 0; x < to.columns; ++x) {
        const Pixel pixel = filtered(line.data(), across, x) * scale_ + shift_;
        float* first = planes + to.origin + y * to.row_stride + x * to.column_stride;
        for (int64_t channel = 0; channel < 3; ++channel) first[channel * plane_size] = pixel[channel];
      }
    }
  }

  static Pixel filtered(const float* line, const Filter& filter, int64_t x) {
    const float* pixels = line + filter.firsts[x] * Picture::channels;
    const float* weights = &filter.weights[x * filter.taps];
    Pixel sum = {};
    for (int64_t tap = 0; tap < filter.taps; ++tap) {
      Pixel pixel;
      std::memcpy(&pixel, pixels + tap * Picture::channels, sizeof pixel);
      sum += pixel * weights[tap];
    }
    return sum;
  }

  Pixel scale_ = {};
  Pixel shift_ = {};
};

}  // namespace

std::unique_ptr<Encoder> image_encoder(const EncoderSetup& setup) { return std::make_unique<ImageEncoder>(setup); }

}  // namespace tenon::tables
