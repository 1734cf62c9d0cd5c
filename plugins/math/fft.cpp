// Radix 2, and for other lengths Bluestein's identity 2 k n = k^2 + n^2 - (k - n)^2, which makes them convolutions.
#include "plugins/math/fft.hpp"

#include <algorithm>
#include <bit>
#include <numbers>

namespace tenon {
namespace {

/// Without the library's care for infinities, which takes most of its time.
Fft::Complex times(Fft::Complex a, Fft::Complex b) {
  return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
}

/// exp(-2 pi i part / whole)
Fft::Complex turn(int64_t part, int64_t whole) {
  return std::polar(1.0, -2 * std::numbers::pi * static_cast<double>(part) / static_cast<double>(whole));
}

}  // namespace

Fft::Fft(int64_t length) : length_(length), size_(length) {
  if (!std::has_single_bit<uint64_t>(length)) size_ = static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * length));
  twiddles_.resize(size_ / 2);
  for (int64_t i = 0; i < size_ / 2; ++i) twiddles_[i] = turn(i, size_);
  if (size_ == length) return;

  chirp_.resize(length);
  filter_.resize(size_);
  for (int64_t n = 0; n < length; ++n) {
    chirp_[n] = turn(n * n % (2 * length), 2 * length);
    filter_[n] = filter_[(size_ - n) % size_] = std::conj(chirp_[n]) / static_cast<double>(size_);
  }
  run_power_of_two(filter_.data());
}

void Fft::run(Complex* data) const {
  if (chirp_.empty()) return run_power_of_two(data);
  std::transform(chirp_.begin(), chirp_.end(), data, data, times);
  std::fill(data + length_, data + size_, 0);
  run_power_of_two(data);
  // Conjugating before and after a transform inverts it.
  for (int64_t k = 0; k < size_; ++k) data[k] = std::conj(times(data[k], filter_[k]));
  run_power_of_two(data);
  for (int64_t k = 0; k < length_; ++k) data[k] = times(std::conj(data[k]), chirp_[k]);
}

void Fft::run_power_of_two(Complex* data) const {
  for (int64_t i = 1, reversed = 0; i < size_; ++i) {
    int64_t bit = size_ / 2;
    for (; (reversed & bit) != 0; bit /= 2) reversed ^= bit;
    reversed ^= bit;
    if (i < reversed) std::swap(data[i], data[reversed]);
  }
  for (int64_t half = 1, step = size_ / 2; half < size_; half *= 2, step /= 2) {
    for (Complex* group = data; group < data + size_; group += 2 * half) {
      for (int64_t i = 0; i < half; ++i) {
        const Complex odd = times(group[half + i], twiddles_[i * step]);
        group[half + i] = group[i] - odd;
        group[i] += odd;
      }
    }
  }
}

}  // namespace tenon
